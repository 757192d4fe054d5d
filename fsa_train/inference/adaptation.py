"""Unsupervised adaptation of a scorer to one speaker, from that speaker's audio alone.

A first pass of decoding gives the posterior of each class at each frame. A copy of the scorer is
then trained by lattice-free MMI, with those posteriors in place of a transcript's. The targets
include the language model and come from clean features, whereas the copy is trained with dropout
on masked features, so it learns more than its own output.
"""

import copy
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fsa_train.corpus.split import CorpusSplit, get_field
from fsa_train.corpus.tracks import get_speech_cut
from fsa_train.data.augmentation import augment_features
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.features import FeatureExtractor
from fsa_train.data.settings import AugmentSettings
from fsa_train.engine.intersection import frame_posteriors
from fsa_train.inference.decoder import Decoder
from fsa_train.scorers.gmm import Gmm
from fsa_train.scorers.interface import Scorer
from fsa_train.scorers.mixture import Mixture

MIN_GROUP_SECONDS = 120.0  # With less audio, adaptation gains too little, and is skipped.
_MAX_GROUP_SECONDS = 900.0  # More audio is divided, which bounds the memory and the step count.
_MAX_UTTERANCE_SECONDS = 60.0  # A longer utterance is decoded, but is too large to train on.
_BATCH_SECONDS = 20.0
_EPOCH_COUNT = 2
_WARMUP_STEP_COUNT = 5
_LEARNING_RATE_FACTOR = 1 / 3  # The peak rate, as a fraction of `Scorer.learning_rate`.
_FREQUENCY_MASK_FRACTION = 0.2  # The maximum width of a mask, as a fraction of the mel bins.
_TIME_MASK_SHARE = 0.3


def can_adapt(scorer: Scorer) -> bool:
    """Return whether `scorer` is a trainable network of features, and not pretrained or mixed."""
    return (
        scorer.input_kind == "features"
        and not scorer.is_pretrained
        and not isinstance(scorer, Gmm | Mixture)
        and any(parameter.requires_grad for parameter in scorer.parameters())
    )


def group_by_speaker(split: CorpusSplit) -> tuple[list[CorpusSplit], CorpusSplit]:
    """Divide a corpus into the groups of utterances that are adapted to together.

    Utterances with no speaker are grouped by recording. The groups do not depend on the order of
    the corpus, and those of one speaker do not depend on the other speakers.

    Returns:
        The groups that have enough audio, each sorted by utterance id, and all other utterances.
    """
    members_by_source = defaultdict(list)
    for index, cut in zip(split.selected_indices, split, strict=True):
        speaker = get_field(cut, "speaker")
        recording_id = get_speech_cut(cut).recording_id or cut.id
        source = ("speaker", speaker) if speaker else ("recording", recording_id)
        members_by_source[source].append((cut.id, index))
    groups = []
    ungrouped_mask = np.ones(len(split.cuts), bool)
    for _, members in sorted(members_by_source.items()):
        source_indices = np.array([index for _, index in sorted(members)])
        duration = split.times["duration"][source_indices].sum()
        for indices in np.array_split(source_indices, 1 + int(duration // _MAX_GROUP_SECONDS)):
            group = dataclasses.replace(split, selected_indices=indices)
            if _select_training_utterances(group).durations.sum() >= MIN_GROUP_SECONDS:
                groups.append(group)
                ungrouped_mask[indices] = False
    return groups, split.select_utterances(ungrouped_mask[split.selected_indices])


def _select_training_utterances(group: CorpusSplit) -> CorpusSplit:
    return group.select_utterances(group.durations <= _MAX_UTTERANCE_SECONDS)


def adapt_scorer(
    scorer: Scorer,
    log_priors: Tensor,
    feature_extractor: FeatureExtractor,
    decoder: Decoder,
    group: CorpusSplit,
) -> Scorer:
    """Train a copy of a scorer on its own decoding of some utterances.

    Args:
        scorer: The scorer, in evaluation mode. It is not modified.
        log_priors: (C,) The values that decoding subtracts from the scores, on the scorer's device.
        feature_extractor: Computes the features that `group` does not store.
        decoder: The graph and the weights of the first pass.
        group: A group from `group_by_speaker`. Its transcripts are not used.

    Returns:
        The adapted copy, in evaluation mode. The caller's random generators neither affect it nor
        are advanced.
    """
    device = log_priors.device
    dataset = SpeechDataset(
        _select_training_utterances(group), feature_extractor, scorer, _BATCH_SECONDS
    )
    masking = AugmentSettings(
        frequency_mask_bins=1 + round(_FREQUENCY_MASK_FRACTION * feature_extractor.num_bins),
        frequency_masks=2,
        time_mask_frames=11,
        time_mask_share=_TIME_MASK_SHARE,
    )
    # A caller's `inference_mode` or `no_grad` would prevent training.
    with torch.inference_mode(False), torch.enable_grad(), _seed_generators(device):
        batches = list(dataset.load_longest_first(sharded=False))
        targets = []
        with torch.no_grad():
            for batch in batches:
                output = batch.run_scorer(scorer, device)
                scored_batch = (batch.ids, output.scores - log_priors, output.lengths)
                targets.append(decoder.estimate_class_posteriors(scored_batch))

        adapted_scorer = copy.deepcopy(scorer).train()
        parameters = [tensor for tensor in adapted_scorer.parameters() if tensor.requires_grad]
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.98), fused=True)
        denominator = decoder.lang.get_denominator(device)
        order = torch.cat([torch.randperm(len(batches)) for _ in range(_EPOCH_COUNT)]).tolist()
        for step, index in enumerate(order):
            mask_inputs = functools.partial(augment_features, seed=step, settings=masking)
            batch = dataclasses.replace(batches[index], augment_inputs=mask_inputs)
            output = batch.run_scorer(adapted_scorer, device)
            scores = output.scores - log_priors
            # The gradient of the MMI loss is the denominator's posteriors minus the numerator's.
            gradient = frame_posteriors(denominator, scores.detach(), output.lengths)
            gradient -= targets[index]
            loss = (gradient * scores.where(gradient != 0, 0)).sum()
            loss = loss + sum(term.sum() for term in output.losses.values())
            optimizer.zero_grad()
            (loss / output.lengths.sum().clamp(min=1)).backward()
            gradients = [tensor.grad for tensor in parameters if tensor.grad is not None]
            if math.isfinite(torch.nn.utils.get_total_norm(gradients)):
                rate_fraction = min((step + 1) / _WARMUP_STEP_COUNT, 1) * (1 - step / len(order))
                peak_rate = _LEARNING_RATE_FACTOR * scorer.learning_rate
                optimizer.param_groups[0]["lr"] = rate_fraction * peak_rate
                optimizer.step()
    return adapted_scorer.eval()


@contextmanager
def _seed_generators(device: torch.device) -> Iterator[None]:
    """Give the generators of the CPU and of `device` a fixed seed during the block."""
    is_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if is_gpu else []):
        torch.default_generator.manual_seed(0)
        if is_gpu:
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield
