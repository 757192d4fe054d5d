"""Numerical checks of an objective, for the errors that training would not reveal."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.graphs.lang import Lang
from fsa_train.objectives.loss import SequenceLoss, select_utterances
from fsa_train.objectives.registry import Objective

_DEFAULT_TRANSCRIPTS = ("ab b", "a", "b a a")
_FINITE_DIFFERENCE_STEP = 1e-6
_DIRECTION_COUNT = 3
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6


def check_objective(
    objective: Objective | Mapping[Any, float],
    lang: Lang | None = None,
    transcripts: Sequence[str] = _DEFAULT_TRANSCRIPTS,
    extras: Mapping[str, Any] | None = None,
    check_gradient: bool = True,
    **options: Any,
) -> str:
    """Test an objective on random float64 scores, on the CPU and in evaluation mode.

    The gradient must match central finite differences, padding must affect neither the losses nor
    the gradient, and each utterance must have the same loss and gradient alone as in a batch.

    Args:
        objective: One objective, or a dict from objectives to weights, as for `SequenceLoss`.
        lang: The default has the characters of `transcripts` as units, and the CTC topology.
        transcripts: The text of each test utterance.
        extras: The contents of `batch.extras`.
        check_gradient: Whether to compare with finite differences. Disable it for an objective
            that intentionally detaches a tensor or samples.
        **options: The options of the objective, as for `SequenceLoss`.

    Returns:
        A sentence that names the checks that passed.

    Raises:
        InputError: The losses are not finite or not differentiable, or a check failed. The message
            describes each failed check.
    """
    lang = lang or Lang.build(transcripts)
    loss = SequenceLoss(lang, objective, **options).double().eval()
    checker = _ObjectiveChecker(loss, list(transcripts), extras or {})
    results = {}
    if check_gradient:
        results["gradient"] = checker.find_gradient_error()
    results["padding"] = checker.find_padding_error()
    results["batch"] = checker.find_batch_error()
    if failures := [f"the {name} check: {error}" for name, error in results.items() if error]:
        raise InputError("the objective failed " + "; and ".join(failures))
    prefix = "gradient, " if check_gradient else ""
    return prefix + "padding and batch independence are right"


class _ObjectiveChecker:
    """A random batch with its losses and gradient. Each check returns a description or None."""

    def __init__(
        self, loss: SequenceLoss, transcripts: list[str], extras: Mapping[str, Any]
    ) -> None:
        self.loss = loss
        self.transcripts = transcripts
        self.extras = extras
        self.generator = torch.Generator().manual_seed(0)
        lang = loss.lang
        batch_size = len(transcripts)
        self.all_indices = list(range(batch_size))
        # The utterances have different numbers of spare frames, and all have padding.
        numerators = lang.expand_transcripts([lang.word_ids(text) for text in transcripts])
        self.lengths = torch.from_numpy(numerators.min_frames) + 3 + torch.arange(batch_size)
        frame_count = int(self.lengths.max()) + 2
        # Unequal weights reveal a backward pass that ignores its incoming gradient.
        self.weights = 1 + self.sample_noise(batch_size).abs()
        self.scores = self.sample_noise(batch_size, frame_count, lang.num_classes).log_softmax(-1)
        self.losses, self.gradient = self.evaluate_loss(self.scores, self.all_indices)
        if not (self.losses.isfinite().all() and self.gradient.isfinite().all()):
            raise InputError("the objective's losses or their gradient are not finite")

    def sample_noise(self, *shape: int) -> Tensor:
        """Return float64 samples of the standard normal distribution."""
        return torch.randn(*shape, generator=self.generator, dtype=torch.float64)

    def evaluate_loss(self, scores: Tensor, indices: list[int]) -> tuple[Tensor, Tensor]:
        """Return the losses of the utterances `indices`, and the gradient of their weighted sum."""
        selected_scores = scores[indices].clone().requires_grad_()
        transcripts = [self.transcripts[index] for index in indices]
        extras = {
            name: select_utterances(value, indices, len(self.transcripts))
            for name, value in self.extras.items()
        }
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            losses = self.loss(selected_scores, self.lengths[indices], transcripts, **extras)
        if not losses.requires_grad:
            raise InputError("the objective's losses have no gradient: they must use batch.scores")
        (gradient,) = torch.autograd.grad(
            losses.double() @ self.weights[indices], selected_scores, materialize_grads=True
        )
        return losses.detach().double(), gradient

    def find_gradient_error(self) -> str | None:
        """Compare the gradient with central differences along random directions."""
        for direction in self.sample_noise(_DIRECTION_COUNT, *self.scores.shape):
            step = _FINITE_DIFFERENCE_STEP * direction
            upper_losses, _ = self.evaluate_loss(self.scores + step, self.all_indices)
            lower_losses, _ = self.evaluate_loss(self.scores - step, self.all_indices)
            numerical = (upper_losses - lower_losses) @ self.weights / (2 * _FINITE_DIFFERENCE_STEP)
            analytical = (self.gradient * direction).sum()
            if not _is_close(numerical, analytical):
                return (
                    f"autograd gives the directional derivative {analytical:.6g}, but finite "
                    f"differences give {numerical:.6g}"
                )
        return None

    def find_padding_error(self) -> str | None:
        """Check that padding has no gradient, and that its values and length do not matter."""
        mask = (torch.arange(self.scores.shape[1]) < self.lengths[:, None])[..., None]
        noisy_scores = self.scores.where(mask, 9 * self.sample_noise(*self.scores.shape))
        longer_scores = torch.cat([noisy_scores, self.scores[:, :3]], 1)
        losses, _ = self.evaluate_loss(longer_scores, self.all_indices)
        if not _is_close(losses, self.losses) or self.gradient.where(~mask, 0).any():
            return "frames beyond an utterance's length affect its loss; use batch.mask"
        return None

    def find_batch_error(self) -> str | None:
        """Compare each utterance's loss and gradient alone with those in the full batch."""
        for index in self.all_indices:
            # The utterance is first in both calls, so that it gets the same random numbers.
            other_indices = [other for other in self.all_indices if other != index]
            single_results = self.evaluate_loss(self.scores, [index])
            batch_results = self.evaluate_loss(self.scores, [index, *other_indices])
            for single_result, batch_result in zip(single_results, batch_results, strict=True):
                if not _is_close(single_result[0], batch_result[0]):
                    return f"utterance {index} has a different loss or gradient when it is alone"
        return None


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)
