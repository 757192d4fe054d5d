"""Calls of the drivers: the C++ programs, built by `make bench`, that time Kaldi's libraries."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fsa_train as ft
from benchmarks.k2_process import ROOT

ARC_FIELD_COUNT = 5  # the 32-bit fields of `ArcRecord` in kaldi_arcs.h


def serialize_arcs(fsa: ft.Fsa, labels: Tensor, words: Tensor) -> bytes:
    """Return `fsa` in the format of kaldi_arcs.h, with these (num_arcs,) labels and words."""
    columns = [fsa.src, fsa.dst, labels.int(), words.int(), fsa.scores.view(torch.int32)]
    return np.int32(fsa.num_arcs).tobytes() + torch.stack(columns, 1).numpy().tobytes()


def run_driver(driver: str, input_files: dict[str, bytes], *arguments: object) -> list[float]:
    """Run a driver on one thread.

    Args:
        driver: "denominator", "decoder" or "lattices".
        input_files: The contents of temporary files, whose names are the first arguments.
        *arguments: The remaining command-line arguments.

    Returns:
        The numbers that the driver prints.
    """
    # Some machines set OPENBLAS variables that restrict it to an older processor's kernels.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")
    }
    environment |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        for name, contents in input_files.items():
            Path(directory, name).write_bytes(contents)
        command = [str(ROOT / ".envs" / "kaldi" / driver), *input_files, *map(str, arguments)]
        output = subprocess.check_output(command, cwd=directory, env=environment)
    return [float(field) for field in output.split()]
