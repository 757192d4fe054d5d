"""One pass over all of a corpus's audio, which finds damaged data and hashes the samples."""

import hashlib
from collections.abc import Sequence

import numpy as np
from lhotse.cut import Cut

from fsa_train.common.errors import InputError
from fsa_train.corpus.audio import has_audio, read_samples, read_stored_features
from fsa_train.corpus.validation_report import ValidationReport
from fsa_train.corpus.workers import map_in_workers


def validate_audio(
    cuts: Sequence[Cut], num_workers: int, report: ValidationReport
) -> dict[str, bytes]:
    """Read and hash every cut's audio or, if it has none, its stored features.

    Args:
        cuts: One corpus.
        num_workers: The number of worker processes, or 0 to read in this process.
        report: Receives an error for each unreadable cut.

    Returns:
        The digest of each cut's data by cut id. It is empty if the data is unreadable or all zeros.
    """
    results = list(map_in_workers(_hash_cut, cuts, num_workers, "checking audio"))
    report.errors += [error for _, error in results if error]
    return {cut.id: digest for cut, (digest, _) in zip(cuts, results, strict=True)}


def _hash_cut(cut: Cut) -> tuple[bytes, str | None]:
    """Return the digest of the cut's data, and an error message if the data is unreadable."""
    try:
        if cut.has_features and not has_audio(cut):
            values = read_stored_features(cut)
        else:
            values = read_samples(cut, cut.sampling_rate)
    except InputError as error:
        return b"", str(error)
    if not values.any():
        return b"", None
    return hashlib.sha256(np.ascontiguousarray(values)).digest(), None
