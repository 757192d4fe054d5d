"""Runs Kaldi's programs as reference implementations. `make test-kaldi` installs them."""

import os
import subprocess
from pathlib import Path

import pytest

needs_kaldi = [
    pytest.mark.kaldi,
    pytest.mark.skipif("KALDI_BIN" not in os.environ, reason="needs KALDI_BIN"),
]


def run_kaldi(program, *arguments):
    """Run a program from the directory `KALDI_BIN`, and return its standard output."""
    result = subprocess.run(
        [Path(os.environ["KALDI_BIN"], program), *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def parse_table(text):
    """Parse a text archive with one line for each utterance into lists of fields, by id."""
    return {id: fields for id, *fields in map(str.split, text.strip().splitlines())}


def parse_posteriors(fields):
    """Parse the fields `[ ID WEIGHT ... ] [ ... ]` into a dict of weights for each bracket."""
    posteriors = []
    for bracket in " ".join(fields).split("]")[:-1]:
        values = bracket.strip("[ ").split()
        posteriors.append(dict(zip(map(int, values[::2]), map(float, values[1::2]), strict=True)))
    return posteriors
