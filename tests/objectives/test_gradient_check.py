"""Tests of `check_objective`, on the built-in objectives and on incorrect ones."""

import pytest

import fsa_train as ft
from fsa_train.objectives.registry import OBJECTIVES


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_passes_the_check(name):
    assert "are right" in ft.check_objective(name)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda batch: batch.scores[:, 0, 0] * batch.scores[:, 0, 1].detach(), "gradient check"),
        (lambda batch: batch.scores.sum((1, 2)), "padding check"),
        (lambda batch: batch.scores[:, 0, 0] / len(batch.lengths), "batch check"),
        (lambda batch: batch.scores[:, 0, 0].log(), "not finite"),
        (lambda batch: batch.lengths.double(), "no gradient"),
        (lambda batch: batch.scores.sum(), r"one loss per utterance, shape \(3,\)"),
        (lambda scores, lengths: scores, "takes a batch"),
    ],
)
def test_only_the_failed_check_is_reported(objective, message):
    with pytest.raises(ft.InputError, match=message) as error_info:
        ft.check_objective(objective)
    assert "; and the" not in str(error_info.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def custom(batch) return 1", "SyntaxError.*Expected Python code that defines custom"),
        ("x = 1\ny = x / 0", r"ZeroDivisionError.*\(line 2\)"),
        ("custom = 3", "must be a function or an nn.Module"),
        ("def cutsom(batch): pass", "did you mean 'cutsom'"),
    ],
)
def test_a_plugin_that_fails_to_load_is_reported(tmp_path, code, message):
    (tmp_path / "plugin.py").write_text(code)
    with pytest.raises(ft.InputError, match=message):
        ft.check_objective(f"{tmp_path}/plugin.py:custom")


def test_an_option_of_the_wrong_type_is_rejected():
    with pytest.raises(ft.InputError, match="silence = 'none'"):
        ft.check_objective("smbr", silence="none")
