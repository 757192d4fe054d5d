"""Feature extraction for a whole split, in worker processes or in batches on a device."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from lhotse.cut import Cut

from fsa_train.common.progress import track_progress
from fsa_train.corpus.audio import has_audio
from fsa_train.corpus.workers import map_in_workers
from fsa_train.data.features import FeatureExtractor, SampleTransform

_MAX_BATCH_SECONDS = 600  # This includes padding, and takes about 1 GB of the device's memory.


def extract_features(
    extractor: FeatureExtractor,
    cuts: Sequence[Cut],
    transform: SampleTransform | None,
    num_workers: int,
    device: torch.device | None,
    title: str,
) -> Iterator[np.ndarray]:
    """Yield the (T, F) features of each cut in order, and show a progress bar.

    Args:
        extractor: Computes the features.
        cuts: The utterances.
        transform: The augmentation of their samples, or None.
        num_workers: The number of worker processes, or 0 to run in this process.
        device: The device that computes the filterbanks in batches, or None. It is unused if there
            are workers, which are faster because they also divide decoding and speech detection.
        title: The label of the progress bar.
    """
    if (
        device is None
        or num_workers
        or not (extractor.supports_batches and all(map(has_audio, cuts)))
    ):
        compute_features = functools.partial(extractor.compute_features, transform=transform)
        yield from map_in_workers(compute_features, cuts, num_workers, title)
        return
    with track_progress(title, len(cuts)) as advance_progress:
        for batch in _group_consecutive_cuts(cuts):
            yield from extractor.compute_batch_features(batch, device, transform)
            advance_progress(len(batch))


def _group_consecutive_cuts(cuts: Sequence[Cut]) -> Iterator[list[Cut]]:
    """Yield batches of at most `_MAX_BATCH_SECONDS` with their padding, or else of one cut."""
    batch: list[Cut] = []
    max_duration = 0.0
    for cut in cuts:
        max_duration = max(max_duration, cut.duration)
        if batch and max_duration * (len(batch) + 1) > _MAX_BATCH_SECONDS:
            yield batch
            batch = []
            max_duration = cut.duration
        batch.append(cut)
    if batch:
        yield batch
