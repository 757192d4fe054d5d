"""Tests that a compiled kernel is reused only while all of its source is unchanged."""

import importlib
import sys

import pytest
from numba.core import caching

from fsa_train.jit import kernel_cache

KERNELS_SOURCE = """
from fsa_train.jit.decorators import compile_kernel
from sample_package import helpers

@compile_kernel
def compute_result(value):
    return helpers.apply_offset(value)
"""
HELPERS_SOURCE = """
from fsa_train.jit.decorators import compile_inline
from sample_package.constants import (
    OFFSET,
)

@compile_inline
def apply_offset(value):
    return value + OFFSET
"""


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """An importable package whose kernel uses a function and a constant from other modules."""
    directory = tmp_path / "sample_package"
    directory.mkdir()
    sources = {
        "__init__": "",
        "kernels": KERNELS_SOURCE,
        "helpers": HELPERS_SOURCE,
        "constants": "OFFSET = 1",
    }
    for module_name, source in sources.items():
        (directory / f"{module_name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return directory


def run_kernel():
    """Import the kernel as a new process would; return its result for 10, and its cache hits."""
    kernel_cache._hash_dependencies.cache_clear()
    kernel_cache._scan_module.cache_clear()
    for name in [name for name in sys.modules if name.startswith("sample_package")]:
        del sys.modules[name]
    kernel = importlib.import_module("sample_package.kernels").compute_result
    return kernel(10), sum(kernel.stats.cache_hits.values())


def test_changing_an_imported_function_or_constant_recompiles_the_kernel(package_directory):
    assert run_kernel() == (11, 0)
    assert run_kernel() == (11, 1)
    (package_directory / "helpers.py").write_text(HELPERS_SOURCE.replace("+", "-"))
    assert run_kernel() == (9, 0)
    (package_directory / "constants.py").write_text("OFFSET = 3")
    assert run_kernel() == (7, 0)
    assert run_kernel() == (7, 1)


def test_kernels_run_uncached_if_no_directory_is_writable(package_directory, monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert run_kernel() == (11, 0)
    assert run_kernel() == (11, 0)


def test_a_kernel_runs_after_the_class_of_its_argument_is_renamed(package_directory):
    source = """
from typing import NamedTuple
from fsa_train.jit.decorators import compile_kernel

class OldRecord(NamedTuple):
    value: int

@compile_kernel
def read_value(record):
    return record.value

def compute_result(value):
    return read_value(OldRecord(value))

compute_result.stats = read_value.stats
"""
    for class_name in ("OldRecord", "NewRecord"):
        (package_directory / "kernels.py").write_text(source.replace("OldRecord", class_name))
        assert run_kernel() == (10, 0)
