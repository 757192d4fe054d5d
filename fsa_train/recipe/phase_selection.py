"""The choice, after each phase, between its result and the model that it started from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from fsa_train.inference.recognizer import Weights
from fsa_train.recipe.phases import TrainingJob, list_phases

log = logging.getLogger(__name__)


@dataclass
class PhaseSelector:
    """Discards each phase that increases the word errors on dev, if `train.keep_best` is set.

    A resumed run makes the same choices again. Every rank must make each call.

    Attributes:
        job: The job whose checkpoints hold the phases' results.
        initial_weights: The trained weights before the first phase, or None if there are none.
        count_errors: Returns the word errors of some weights on dev.
    """

    job: TrainingJob
    initial_weights: Weights | None
    count_errors: Callable[[Weights], int]
    _error_counts: dict[int, int] = field(default_factory=dict, init=False)

    def load_result(self, phase_count: int) -> tuple[Weights, dict[str, Tensor]]:
        """Return the weights after `phase_count` phases, and the state_dict of their objective."""
        return self._load_output(self._select_output(phase_count))

    def _select_output(self, phase_count: int) -> int:
        """Return the number of the last of `phase_count` phases that is kept, or 0 for none."""
        if not self.job.config.train.keep_best or phase_count <= (self.initial_weights is None):
            return phase_count
        previous_number = self._select_output(phase_count - 1)
        is_new = phase_count not in self._error_counts
        previous_errors, errors = map(self._count_output_errors, (previous_number, phase_count))
        is_kept = errors <= previous_errors
        if is_new:
            log.log(
                logging.INFO if is_kept else logging.WARNING,
                "phase %d is %s: a fast search of dev has %d errors after it, and %d before",
                phase_count,
                "kept" if is_kept else "discarded",
                errors,
                previous_errors,
            )
        return phase_count if is_kept else previous_number

    def _count_output_errors(self, phase_number: int) -> int:
        if phase_number not in self._error_counts:
            weights, _ = self._load_output(phase_number)
            self._error_counts[phase_number] = self.count_errors(weights)
        return self._error_counts[phase_number]

    def _load_output(self, phase_number: int) -> tuple[Weights, dict[str, Tensor]]:
        if phase_number:
            return self.job.load_phase_result(list_phases(self.job.config)[phase_number - 1])
        assert self.initial_weights is not None
        return self.initial_weights, {}
