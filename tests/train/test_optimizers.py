"""Tests of Muon, of the choice of an optimizer, and of the learning-rate schedules."""

import copy
from typing import get_args

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.train.checkpoints import Checkpoints
from fsa_train.train.muon import Muon, orthogonalize_matrices
from fsa_train.train.optimizers import compute_learning_rate, make_optimizer, step_if_finite
from fsa_train.train.settings import TrainSettings

OPTIMIZERS = get_args(TrainSettings.model_fields["optimizer"].annotation)


@pytest.mark.parametrize("shape", [(3, 32, 80), (2, 70, 40)])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_orthogonalization_keeps_the_singular_vectors(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = scale * torch.logspace(0, -2, min(shape[1:]))
    result = left.mT @ orthogonalize_matrices(left * singular_values @ right) @ right.mT
    new_values = result.diagonal(dim1=1, dim2=2)
    assert_close(result, new_values.diag_embed(), atol=2e-3, rtol=0)
    assert 0.65 < new_values.min() < new_values.max() < 1.25


def test_muon_agrees_with_that_of_torch():
    initial_weight = torch.randn(40, 64)
    weight, peer_weight = (nn.Parameter(initial_weight.clone()) for _ in range(2))
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizer = Muon([{"params": [weight], "orthogonalize": True}], **options)
    peer = torch.optim.Muon([peer_weight], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options)
    for _ in range(5):
        weight.grad = torch.randn(40, 64)
        peer_weight.grad = weight.grad.clone()
        optimizer.step()
        peer.step()
    change, peer_change = (value.detach() - initial_weight for value in (weight, peer_weight))
    # The two scale a matrix differently before the iteration, which leaves other singular values.
    assert torch.cosine_similarity(change.flatten(), peer_change.flatten(), 0) > 0.97
    assert change.norm() / peer_change.norm() == pytest.approx(1, abs=0.15)


def test_muon_orthogonalizes_only_the_hidden_matrices():
    model = ft.Conformer(160, 50, width=32, depth=1)
    optimizer = make_optimizer(model, TrainSettings(optimizer="muon"))
    hidden_matrices = set(optimizer.param_groups[2]["params"])
    names = {name for name, value in model.named_parameters() if value in hidden_matrices}
    assert {"convolutions.1.weight", "blocks.0.1.query_key_value.weight"} <= names
    assert not [name for name in names if "norm" in name or "depthwise" in name or "output" in name]


def train_model(model, optimizer, targets):
    for target in targets:
        optimizer.zero_grad()
        loss = (model(torch.eye(32)) - target).square().mean()
        loss.backward()
        step_if_finite(optimizer, loss.detach())
    return loss.item()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_learns_skips_nonfinite_steps_and_resumes_exactly(name, tmp_path):
    settings = TrainSettings(optimizer=name, weight_decay=0.001)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    interrupted_model = copy.deepcopy(model)
    optimizer = make_optimizer(model, settings)
    first_loss = train_model(model, optimizer, [1.0])
    assert train_model(model, optimizer, [1.0] * 3) < first_loss

    optimizer = make_optimizer(interrupted_model, settings)
    train_model(interrupted_model, optimizer, [torch.nan, 1.0, torch.nan, 1.0])
    Checkpoints(tmp_path).save_latest(interrupted_model, optimizer, {}, {})
    optimizer = make_optimizer(interrupted_model, settings)
    Checkpoints(tmp_path).restore_latest(interrupted_model, optimizer)
    train_model(interrupted_model, optimizer, [1.0, 1.0])
    assert_close(interrupted_model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_optimizer_options_reach_the_optimizer_and_are_validated():
    model = nn.Linear(2, 2)
    settings = TrainSettings(optimizer="sgd", optimizer_options={"momentum": 0.5})
    assert make_optimizer(model, settings).defaults["momentum"] == 0.5
    with pytest.raises(ft.InputError, match=r"train\.optimizer_options.*momentum"):
        make_optimizer(model, TrainSettings(optimizer_options={"momentum": 0.5}))


@pytest.mark.parametrize(
    ("schedule", "expected_rates"),
    [
        ("cosine", [1, 2, 1.05, 0.1]),
        ("linear", [1, 2, 1, 0]),
        ("trapezoid", [1, 2, 2, 0]),
        ("constant", [1, 2, 2, 2]),
    ],
)
def test_schedules(schedule, expected_rates):
    settings = TrainSettings(schedule=schedule, learning_rate=2, warmup=0.2)
    rates = [compute_learning_rate(settings, fraction) for fraction in (0.1, 0.2, 0.6, 1)]
    assert rates == pytest.approx(expected_rates)
