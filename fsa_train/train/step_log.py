"""The accounting of training steps: loss totals, curves, skipped steps and divergence."""

import logging
import math
from typing import NamedTuple

from torch import Tensor

from fsa_train.common import distributed
from fsa_train.common.errors import InputError, format_name_list
from fsa_train.train.curves import CurveWriter
from fsa_train.train.statistics import LossTotals, Scalar, read_scalars

log = logging.getLogger(__name__)

# Training has diverged when a running count reaches the maximum. A step whose loss or gradient is
# not finite raises the count by 1, and any other step lowers it by the decay.
_MAX_NONFINITE_COUNT = 10
_NONFINITE_COUNT_DECAY = 0.1


class StepRecord(NamedTuple):
    """The results of one step, whose tensors are still on the device.

    Attributes:
        totals: The loss totals of all ranks.
        metrics: The values to plot by name, which are the same on all ranks.
        ids: The ids of this rank's B utterances.
        utterance_losses: (B,) their losses, or None if B is 0.
        curve_position: The seconds of audio at which to plot `metrics`, or None to omit them.
    """

    totals: LossTotals
    metrics: dict[str, Scalar]
    ids: list[str]
    utterance_losses: Tensor | None
    curve_position: int | None


class StepLog:
    """Queues the records of steps, so that one host read serves many of them.

    Args:
        curves: It receives the metrics of the finite steps.
    """

    def __init__(self, curves: CurveWriter) -> None:
        self._curves = curves
        self._totals = LossTotals()
        self._unread_records: list[StepRecord] = []
        self._unreported_records: list[StepRecord] = []  # Those of steps that were not finite.
        self._nonfinite_count = 0.0
        self._has_diverged = False

    def start_epoch(self, totals: LossTotals) -> None:
        """Start summing an epoch from the `totals` of its steps before the resumed checkpoint."""
        self._totals = totals

    def add_step(self, record: StepRecord) -> None:
        """Queue `record` without reading its tensors."""
        self._unread_records.append(record)

    def read_totals(self) -> LossTotals:
        """Read the queued records, and return the totals of the epoch's finite steps.

        A rank may call this without the others.
        """
        records = self._unread_records
        self._unread_records = []
        groups = [group for record in records for group in (record.totals.losses, record.metrics)]
        values = read_scalars(groups)
        for record, losses, metrics in zip(records, values[::2], values[1::2], strict=True):
            if not math.isfinite(sum(losses.values()) + sum(metrics.values())):
                self._unreported_records.append(record)
                self._nonfinite_count += 1
                self._has_diverged |= self._nonfinite_count >= _MAX_NONFINITE_COUNT
                continue
            self._nonfinite_count = max(0, self._nonfinite_count - _NONFINITE_COUNT_DECAY)
            totals = record.totals
            self._totals += LossTotals(dict(losses), totals.frame_count, totals.skipped_count)
            if record.curve_position is not None:
                scalars = {f"seconds_of_audio/{name}": metrics[name] for name in metrics}
                self._curves.add_scalars(scalars, record.curve_position)
        return self._totals

    def report_skipped_steps(self) -> None:
        """Log the utterances of each new step that was not finite. Every rank must call this.

        Raises:
            InputError: Too many recent steps were not finite.
        """
        self.read_totals()
        for record in self._unreported_records:
            nonfinite_ids = _gather_ids(_find_nonfinite_ids(record))
            batch_ids = _gather_ids(record.ids)
            if distributed.get_rank() == 0:
                # If only the gradient is not finite, the utterance that caused it is unknown.
                names = format_name_list(nonfinite_ids or batch_ids, 1000)
                log.warning("skipping a step whose loss or gradient is not finite: %s", names)
        self._unreported_records = []
        if self._has_diverged:
            raise _make_divergence_error()

    def finish_epoch(self, epoch: int) -> LossTotals:
        """Report any skipped steps, and return the totals of `epoch`. Every rank must call this.

        Raises:
            InputError: Training has diverged, or every utterance of the epoch was too short.
        """
        self.report_skipped_steps()
        if self._totals.frame_count:
            return self._totals
        if self._nonfinite_count:
            raise _make_divergence_error()
        raise InputError(
            f"epoch {epoch} trained on no frames; {self._totals.skipped_count} utterances were too "
            "short for their transcripts: lower scorer.subsampling, or choose another topology"
        )


def _find_nonfinite_ids(record: StepRecord) -> list[str]:
    losses = [] if record.utterance_losses is None else record.utterance_losses.tolist()
    return [name for name, loss in zip(record.ids, losses, strict=True) if not math.isfinite(loss)]


def _gather_ids(local_ids: list[str]) -> list[str]:
    """Return the concatenation of all ranks' `local_ids`."""
    return [cut_id for ids in distributed.all_gather_objects(local_ids) for cut_id in ids]


def _make_divergence_error() -> InputError:
    return InputError("training has diverged: lower train.learning_rate")
