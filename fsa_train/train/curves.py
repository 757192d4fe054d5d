"""Training curves, stored as scalars in TensorBoard event files."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fsa_train.common import distributed


class CurveWriter:
    """Appends scalars to a new event file in `directory`. Only rank 0 writes."""

    def __init__(self, directory: Path) -> None:
        # A run directory recognises its event files by this name, and TensorBoard sorts by it.
        self._path = directory / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        """Write `values` by tag at `step`, before returning.

        Raises:
            OSError: The file cannot be written, for example because the disk is full.
        """
        if distributed.get_rank() != 0:
            return
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # This is the record writer beneath `SummaryWriter`, without its background thread. On a
        # full disk that thread dies and prints a traceback, which the caller cannot catch.
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def read_curves(directory: Path) -> dict[str, dict[int, float]]:
    """Read the per-epoch scalars from all event files in `directory`.

    Returns:
        The values by curve name, such as "dev objective", and then by epoch. An epoch that was
        repeated after a resume has its last value. The result is empty if `directory` is missing.
    """
    if not directory.exists():
        return {}
    # Epochs and seconds of audio are both steps, so a step that decreases is not a restart.
    accumulator = EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
    curves = {}
    for tag in accumulator.Tags()["scalars"]:
        if tag.startswith("epoch/"):
            name = tag.removeprefix("epoch/").replace("_", " ")
            curves[name] = {event.step: event.value for event in accumulator.Scalars(tag)}
    return curves
