"""Fixtures and settings that all the tests share."""

import os

import hypothesis
import pytest
import torch

# Triton reads this when it is imported, so it must be set before the imports below.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tone_corpus import run_command, write_corpus

import fsa_train as ft

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    """Run each test that takes `device` on the CPU back end, and then on the GPU back end.

    A test marked `gpu` skips the CPU back end. Small test graphs reach only the GPU's register
    forward-backward, so a module can request the others in `EXTRA_GPU_IMPLEMENTATIONS`: "sparse"
    for sparse matrices, and "dense" for matrix products.
    """
    if "device" in metafunc.fixturenames:
        implementations = "triton", *getattr(metafunc.module, "EXTRA_GPU_IMPLEMENTATIONS", ())
        gpu_parameters = [pytest.param(name, marks=pytest.mark.gpu) for name in implementations]
        cpu_parameters = [] if metafunc.definition.get_closest_marker("gpu") else ["cpu"]
        metafunc.parametrize("device", cpu_parameters + gpu_parameters, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Select a back end for the test, and yield the device on which to put its tensors."""
    if request.param == "cpu":
        yield "cpu"
        return
    pytest.importorskip("triton")
    if request.param == "sparse":
        monkeypatch.setattr("fsa_train.engine.gpu.register_forward_backward._MAX_TILE_SIZE", 0)
    if request.param == "dense":
        monkeypatch.setattr("fsa_train.engine.gpu.matmul_forward_backward._MIN_ARC_COUNT", 0)
    with ft.use_engine("triton"):
        yield "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def fast_device(device, request):
    """Return `device`, but skip the test where it would run in Triton's slow interpreter."""
    if request.node.get_closest_marker("gpu") and device == "cpu":
        pytest.skip("requires a GPU")
    return device


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Return the directory of a small corpus of synthetic tones, with its `recipe.toml`."""
    return write_corpus(tmp_path_factory.mktemp("tones"))


@pytest.fixture(scope="session")
def trained(corpus):
    """Return the run directory of a model that was trained on `corpus`."""
    assert run_command("run", corpus / "recipe.toml", "--out", corpus / "out") == 0
    return corpus / "out"
