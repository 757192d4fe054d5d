"""Time and memory measurement, and the table of results.

A job is a function without arguments whose running time is measured. A peer is another
implementation with which fsa-train is compared. This file keeps to Python 3.11, because the k2
process imports it too.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The keys "seconds", "added_mib" and "peak_mib" of `measure_time_and_memory`, and any results of
# the job. It is a plain dictionary so that `torch.load` can read it in another process.
Measurement = dict[str, Any]

# A job can reuse freed pages that are still resident, so a smaller "added_mib" is not meaningful.
MIN_MEASURABLE_MIB = 8


def time_job(job: Callable[[], object], budget_seconds: float = 2.0) -> float:
    """Repeat `job` for `budget_seconds`, and at least twice, and return its minimum seconds."""
    return time_interleaved(job, budget_seconds=budget_seconds)[0]


def time_job_on_processor(job: Callable[[], object]) -> float:
    """Return the same as `time_job` in processor time, which other processes affect less."""
    return time_interleaved(job, budget_seconds=1, clock=time.process_time)[0]


def time_interleaved(
    *jobs: Callable[[], object],
    budget_seconds: float = 3.0,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return the same as `time_job` for each job, with one budget for all of them.

    The jobs run alternately, so that variation in the machine's speed affects them equally.
    """
    durations: list[list[float]] = [[] for _ in jobs]
    while len(durations[0]) < 2 or sum(map(sum, durations)) < budget_seconds:
        for job, job_durations in zip(jobs, durations, strict=True):
            start = clock()
            job()
            job_durations.append(clock() - start)
    return [min(job_durations) for job_durations in durations]


def measure_time_and_memory(job: Callable[[], object]) -> Measurement:
    """Measure a job's running time and resident memory. This works only on Linux.

    Returns:
        "seconds" from `time_job`, "peak_mib" for the process's peak resident size during the job,
        and "added_mib" for that peak minus the resident size before the job.
    """
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, VmHWM.
    initial_mib = _read_memory_mib("VmRSS")
    seconds = time_job(job)
    peak_mib = _read_memory_mib("VmHWM")
    return {"seconds": seconds, "added_mib": peak_mib - initial_mib, "peak_mib": peak_mib}


def _read_memory_mib(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


class Table:
    """A Markdown table that prints its headings when it is created, and each row when added."""

    def __init__(self) -> None:
        print("| Job | Peer | Peer's | Ours | Ratio | Target |\n|---|---|--:|--:|--:|--:|")

    def add_row(
        self,
        title: str,
        peer: str,
        peer_value: float,
        fsa_train_value: float,
        target: float | None = None,
        unit: str = "ms",
    ) -> None:
        """Print two measurements, and their ratio, which is above 1 if fsa-train is better.

        Args:
            title: The description of the job.
            peer: The name of the peer.
            peer_value: The peer's measurement, in seconds if `unit` is "ms" and else in `unit`.
            fsa_train_value: The same for fsa-train.
            target: The minimum ratio, below which the row is marked as missed.
            unit: The unit that is printed.
        """
        scale = 1000 if unit == "ms" else 1
        ratio = peer_value / fsa_train_value
        target_cell = ""
        if target is not None:
            target_cell = f"{target:.3g}, missed" if ratio < target else f"{target:.3g}"
        cells = [
            title,
            peer,
            f"{scale * peer_value:,.1f} {unit}",
            f"{scale * fsa_train_value:,.1f} {unit}",
            f"{ratio:,.2f}" if ratio < 10 else f"{ratio:,.1f}",
            target_cell,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def add_job_memory_row(
    table: Table, title: str, peer: str, peer_mib: float, fsa_train_mib: float, target: float
) -> None:
    """Add a row for the memory that a job adds, unless a value is below `MIN_MEASURABLE_MIB`."""
    if min(peer_mib, fsa_train_mib) >= MIN_MEASURABLE_MIB:
        table.add_row(title, peer, peer_mib, fsa_train_mib, target, unit="MiB")


def add_memory_rows(
    table: Table, name: str, k2_result: Measurement, fsa_train_result: Measurement, target: float
) -> None:
    """Call `add_job_memory_row` with `target`, and add a row for the process's peak memory."""
    add_job_memory_row(
        table,
        f"Memory that it adds, {name}",
        "k2",
        k2_result["added_mib"],
        fsa_train_result["added_mib"],
        target,
    )
    table.add_row(
        f"Peak of the whole process, {name}",
        "k2",
        k2_result["peak_mib"],
        fsa_train_result["peak_mib"],
        unit="MiB",
    )
