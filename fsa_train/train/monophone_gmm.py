"""A quickly trained monophone GMM.

It aligns the data from which a Lang's decision trees are built, and initializes a GMM of that Lang.
"""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.progress import track_progress
from fsa_train.corpus.split import CorpusSplit, get_original_id
from fsa_train.data.batches import InputBatch, SpeechDataset
from fsa_train.data.features import FeatureExtractor
from fsa_train.engine.intersection import find_best_path_labels, frame_posteriors
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.alignment_estimates import ALIGNMENT_STATE_COUNT, FrameAlignment
from fsa_train.graphs.lang import Lang
from fsa_train.scorers.gmm import Gmm
from fsa_train.train import gmm_updates
from fsa_train.train.gmm_statistics import (
    accumulate_statistics,
    get_gmm_parameters,
    set_gmm_parameters,
)

log = logging.getLogger(__name__)

_MAX_TRAINING_SECONDS = 15 * 60
_MAX_ALIGNED_SECONDS = 5 * 3600
_BATCH_SECONDS = 30.0
_GAUSSIAN_COUNTS = (1,) * 8 + (2,) * 3 + (4,) * 3  # per class, in each iteration of EM
_CEPSTRUM_COUNT = 13


@torch.no_grad()
def train_monophone_gmm(
    split: CorpusSplit,
    feature_extractor: FeatureExtractor,
    lang: Lang,
    cepstra: int,
    max_gaussians: int,
) -> tuple[Gmm, Tensor]:
    """Train a GMM from a flat start, on the CPU and on a bounded subset. No seed affects it.

    Args:
        split: The training utterances.
        feature_extractor: It computes the features, if `split` does not store them.
        lang: A Lang with C classes, and with the topology "hmm".
        cepstra: The number of cepstral coefficients.
        max_gaussians: The GMM's capacity for each class, of which it uses at most four.

    Returns:
        The GMM, whose scale is 1; and (C,) its class for each class of `lang`. It has one for each
        HMM state of each unit, whatever the context.
    """
    class_states = np.empty(lang.num_classes, np.int64)
    class_states[lang.topology_classes.forward_classes[1:]] = range(ALIGNMENT_STATE_COUNT)
    gmm_classes = torch.from_numpy((lang.class_units - 1) * ALIGNMENT_STATE_COUNT + class_states)
    class_count = int(gmm_classes.max()) + 1
    gmm = Gmm(feature_extractor.num_bins, class_count, max_gaussians, cepstra, scale=1)

    split = _remove_speed_copies(split)
    if split.durations.sum() > 2 * _MAX_TRAINING_SECONDS:
        # A flat start converges sooner on short utterances, which also cost less for each frame.
        split = split.select_utterances(split.durations <= np.median(split.durations))
    split = _sample_utterances(split, _MAX_TRAINING_SECONDS)
    log.info("training a monophone GMM on %.1f minutes", split.durations.sum() / 60)
    examples = []
    dataset = SpeechDataset(split, feature_extractor, gmm, _BATCH_SECONDS)
    for batch in dataset.load_longest_first(sharded=False):
        graphs = lang.numerator(batch.texts)
        labels = gmm_classes[graphs.labels].to(graphs.labels).where(graphs.labels >= 0, -1)
        examples.append((batch, graphs.replace(labels=labels, label_symbols=None)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _run_em(gmm, examples)
    return gmm, gmm_classes


@torch.no_grad()
def align_training_data(
    split: CorpusSplit, feature_extractor: FeatureExtractor, lang: Lang
) -> Iterator[FrameAlignment]:
    """Align a bounded subset of `split` with a new monophone GMM, as the `aligner` of `Lang.build`.

    The arguments are those of `train_monophone_gmm`. An utterance with too few frames for its
    transcript is skipped.
    """
    cepstra = min(_CEPSTRUM_COUNT, feature_extractor.num_bins)
    gmm, gmm_classes = train_monophone_gmm(
        split, feature_extractor, lang, cepstra, _GAUSSIAN_COUNTS[-1]
    )
    aligned_split = _sample_utterances(_remove_speed_copies(split), _MAX_ALIGNED_SECONDS)
    log.info("aligning %.1f minutes", aligned_split.durations.sum() / 60)
    dataset = SpeechDataset(aligned_split, feature_extractor, gmm, _BATCH_SECONDS)
    with track_progress("aligning", len(aligned_split)) as advance:
        for batch in dataset.load_longest_first(sharded=False):
            word_ids = [lang.word_ids(text) for text in batch.texts]
            graphs, _, min_frames = lang.expand_transcripts(word_ids)
            scores = gmm(batch.inputs, batch.lengths).scores.index_select(2, gmm_classes)
            classes = find_best_path_labels(graphs, scores, batch.lengths).numpy()
            observations = gmm.compute_observations(batch.inputs, batch.lengths).numpy()
            for index, length in enumerate(batch.lengths.tolist()):
                if length >= min_frames[index]:
                    yield FrameAlignment(
                        word_ids[index], classes[index, :length], observations[index, :length]
                    )
            advance(len(word_ids))


def _remove_speed_copies(split: CorpusSplit) -> CorpusSplit:
    """Select one copy of each utterance, which is the unperturbed one if `split` has it."""
    ids = [(get_original_id(cut), cut.id) for cut in split]
    selected_ids: dict[str, str] = {}
    for original_id, cut_id in ids:
        if original_id == cut_id or original_id not in selected_ids:
            selected_ids[original_id] = cut_id
    return split.select_utterances(selected_ids[original] == cut_id for original, cut_id in ids)


def _sample_utterances(split: CorpusSplit, max_seconds: float) -> CorpusSplit:
    """Select a fixed random subset, which exceeds `max_seconds` by at most one utterance."""
    order = np.random.default_rng(0).permutation(len(split))
    durations = split.durations[order]
    is_selected = np.empty(len(split), bool)
    is_selected[order] = durations.cumsum() - durations < max_seconds
    return split.select_utterances(is_selected)


def _run_em(gmm: Gmm, examples: list[tuple[InputBatch, Fsa]]) -> None:
    """Train a new `gmm`, whose classes are all equal, by EM on batches with their numerators."""

    def compute_statistics(batch: InputBatch, graphs: Fsa) -> Tensor:
        occupancies = frame_posteriors(
            graphs, gmm(batch.inputs, batch.lengths).scores, batch.lengths
        )
        return accumulate_statistics(gmm, batch.inputs, batch.lengths, [occupancies])[0]

    with track_progress("monophone GMM", len(_GAUSSIAN_COUNTS)) as advance:
        for iteration, next_count in enumerate([*_GAUSSIAN_COUNTS[1:], 0]):
            parameters = get_gmm_parameters(gmm)
            statistics = torch.zeros_like(parameters.compute_moments())
            for example in examples:
                statistics += compute_statistics(*example)
            if iteration == 0:  # A class with too few frames keeps the global mean and variance.
                global_statistics = statistics.sum(0).expand_as(statistics)
                parameters = gmm_updates.maximize_likelihood(parameters, global_statistics)
            parameters = gmm_updates.maximize_likelihood(parameters, statistics)
            target_count = min(next_count, gmm.weights.shape[1])
            class_counts = statistics[..., 0].sum(1)
            set_gmm_parameters(
                gmm, gmm_updates.split_gaussians(parameters, class_counts, target_count)
            )
            advance()
