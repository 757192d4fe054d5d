"""The check that keeps `fsa-train lm` from replacing a user's file."""

import gzip
from contextlib import suppress
from pathlib import Path

from fsa_train.common.errors import InputError


def check_lm_output(path: Path) -> None:
    """Raise an InputError if `path` is a non-empty file that is not an ARPA model.

    This protects a text file that the shell passes as the first match of `--out *.txt`.
    """
    if not path.exists() or not path.stat().st_size:
        return
    open_file = gzip.open if path.suffix == ".gz" else open
    with suppress(OSError, EOFError), open_file(path, "rb") as file:
        if file.read(256).lstrip().startswith(b"\\data\\"):
            return
    raise InputError(f"{path}: refusing to replace a file that is not an ARPA model")
