"""Padded and augmented batches of utterances of similar duration, with their histories.

B is the batch size, T the number of frames, F the number of mel bins and N the number of samples.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from fsa_train.common import distributed
from fsa_train.common.transfers import upload_lengths, upload_tensor
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.audio_augmentation import AudioAugmenter
from fsa_train.data.augmentation import augment_features
from fsa_train.data.features import FeatureExtractor, SampleTransform
from fsa_train.data.settings import AugmentSettings
from fsa_train.scorers.interface import Context, Scorer, ScorerOutput

# Durations are scaled by up to 1 plus this fraction before sorting, so that batches vary by epoch.
_DURATION_JITTER = 0.2
# An utterance counts as at least the longest one's duration over this ratio, which limits padding.
_MAX_PADDING_RATIO = 1.5

type BatchRequest = tuple[list[int], int]  # The utterance indices, and the seed for augmentation.
# Maps a batch's transcripts and ids to an object with a method `pin_memory`. It must be picklable.
type TextCompiler = Callable[[list[str], list[str]], Any]


@dataclass(frozen=True)
class InputBatch:
    """The input of a scorer for B utterances. With several ranks, B may be 0.

    Attributes:
        indices: The index of each utterance in its split's `cuts`.
        ids: The utterance ids.
        texts: The transcripts.
        inputs: (B, T, F) features or (B, N) samples, without long silences and padded with zeros.
        lengths: (B,) numbers of frames or samples.
        context: The utterances' histories, or None if the scorer takes none.
        speech_masks: For each utterance, which of its original frames or samples are speech or its
            margins. Only those are in `inputs`. An utterance with none is all zeros instead.
        compiled_texts: The result of the loader's `TextCompiler`, or None.
        augment_inputs: `augment_features` with this batch's seed and settings, or None.
            `run_scorer` applies it on the device, so `inputs` and `lengths` do not show it.
    """

    indices: list[int]
    ids: list[str]
    texts: list[str]
    inputs: Tensor
    lengths: Tensor
    context: Context | None
    speech_masks: Sequence[np.ndarray] = ()
    compiled_texts: Any = None
    augment_inputs: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def pin_memory(self) -> "InputBatch":
        """Return a copy whose large tensors are in pinned memory. A DataLoader calls this."""
        if not self.ids:
            return self
        context = self.context
        if context is not None:
            context = context._replace(inputs=context.inputs.pin_memory())
        compiled_texts = None if self.compiled_texts is None else self.compiled_texts.pin_memory()
        return dataclasses.replace(
            self, inputs=self.inputs.pin_memory(), context=context, compiled_texts=compiled_texts
        )

    def run_scorer(self, scorer: Scorer, device: torch.device) -> ScorerOutput:
        """Copy the batch to `device`, augment it, and return the output of `scorer` for it."""
        context = None
        if self.context is not None:
            context_inputs = upload_tensor(self.context.inputs, device)
            context = Context(context_inputs, upload_lengths(self.context.lengths, device))
        inputs = upload_tensor(self.inputs, device)
        lengths = self.lengths
        if self.augment_inputs is not None:
            inputs, lengths = self.augment_inputs(inputs, lengths)
        return ScorerOutput(*scorer(inputs, upload_lengths(lengths, device), context))


class SpeechDataset(Dataset[InputBatch]):
    """A dataset that maps a `BatchRequest` to an `InputBatch`.

    Args:
        split: The utterances.
        feature_extractor: Computes any input that `split` does not store.
        scorer: Its `input_kind` selects features or samples, and its `history` is the number of
            preceding utterances that each utterance receives.
        max_duration: The maximum total duration of a batch, in seconds.
        augment: The augmentation, or None. Features get that of `augment_features`, and samples
            get that of `AudioAugmenter`. Histories get none.
        num_workers: The number of DataLoader worker processes.
    """

    def __init__(
        self,
        split: CorpusSplit,
        feature_extractor: FeatureExtractor,
        scorer: Scorer,
        max_duration: float,
        augment: AugmentSettings | None = None,
        num_workers: int = 0,
    ) -> None:
        self.split = split
        self.feature_extractor = feature_extractor
        self.input_kind = scorer.input_kind
        self.history_length = scorer.history
        self.max_duration = max_duration
        self.num_workers = num_workers
        self._feature_augmentation = augment if self.input_kind == "features" else None
        self._audio_augmenter = None
        if augment is not None and self.input_kind == "waveform":
            self._audio_augmenter = AudioAugmenter(augment, feature_extractor.sampling_rate)

    def make_epoch_requests(self, seed: list[int]) -> list[BatchRequest]:
        """Return the shuffled batches of one epoch for all ranks. They depend only on `seed`."""
        rng = np.random.default_rng(seed)
        durations = self.split.durations
        jittered_durations = durations * (1 + _DURATION_JITTER * rng.random(len(durations)))
        groups = self._group_utterances(np.argsort(-jittered_durations))
        return [(groups[index], int(rng.integers(2**62))) for index in rng.permutation(len(groups))]

    def load_longest_first(self, sharded: bool = True) -> Iterable[InputBatch]:
        """Return the batches in order of decreasing duration: this rank's, if `sharded`."""
        groups = self._group_utterances(np.argsort(-self.split.durations, kind="stable"))
        requests = [(group, 0) for group in groups]
        return self.load_batches(distributed.shard_items(requests) if sharded else requests)

    def load_batches(
        self,
        requests: list[BatchRequest],
        compile_texts: TextCompiler | None = None,
        pin_memory: bool = False,
    ) -> Iterable[InputBatch]:
        """Return a loader that yields one batch for each of `requests`, in order.

        Args:
            requests: The batches to load.
            compile_texts: It computes each batch's `compiled_texts`, in the worker that loads it.
            pin_memory: Whether to put the batches in pinned memory, which needs a GPU.
        """
        return DataLoader(
            self,
            batch_size=None,
            sampler=requests,
            num_workers=self.num_workers,
            collate_fn=functools.partial(_add_compiled_texts, compile_texts),
            pin_memory=pin_memory,
            generator=torch.Generator(),  # Otherwise the loader advances the model's generator.
        )

    def _group_utterances(self, order: np.ndarray) -> list[list[int]]:
        """Divide the selected utterances, permuted by `order`, into consecutive batches.

        A batch has at most `max_duration` seconds of audio, or else a single utterance.
        """
        indices = self.split.selected_indices[order].tolist()
        durations = self.split.durations[order].tolist()
        groups: list[list[int]] = []
        remaining_seconds = 0.0
        longest_duration = 0.0
        for index, duration in zip(indices, durations, strict=True):
            longest_duration = max(longest_duration, duration)
            remaining_seconds -= max(duration, longest_duration / _MAX_PADDING_RATIO)
            if remaining_seconds < 0 or not groups:
                groups.append([])
                remaining_seconds = self.max_duration - duration
                longest_duration = duration
            groups[-1].append(index)
        return groups

    def __getitem__(self, request: BatchRequest) -> InputBatch:
        indices, seed = request
        if not indices:
            return InputBatch([], [], [], torch.zeros(0), torch.zeros(0), None)
        cuts = [self.split.cuts[index] for index in indices]
        transform = None
        if self._audio_augmenter is not None:
            transform = functools.partial(self._audio_augmenter.augment_samples, seed=seed)
        inputs_and_masks = [self._load_input(index, transform) for index in indices]
        inputs = [values for values, _ in inputs_and_masks]
        augment_inputs = None
        if (settings := self._feature_augmentation) is not None:
            augment_inputs = functools.partial(
                augment_features,
                seed=seed,
                settings=settings,
                sampling_rate=self.feature_extractor.sampling_rate,
            )
        context = None
        if self.history_length:
            context = self._load_context(indices, empty_input=inputs[0][:0])
        padded_inputs, lengths = _pad_inputs(inputs)
        return InputBatch(
            indices=indices,
            ids=[cut.id for cut in cuts],
            texts=[cut.supervisions[0].text if cut.supervisions else "" for cut in cuts],
            inputs=padded_inputs,
            lengths=lengths,
            context=context,
            speech_masks=[mask for _, mask in inputs_and_masks],
            augment_inputs=augment_inputs,
        )

    def _load_input(
        self, index: int, transform: SampleTransform | None = None
    ) -> tuple[Tensor, np.ndarray]:
        """Return an utterance's input without its long silences, and its speech mask."""
        if self.input_kind == "waveform":
            values = self.feature_extractor.mask_silent_samples(self.split.cuts[index], transform)
        elif self.split.features is None:
            values = self.feature_extractor.compute_features(self.split.cuts[index])
        else:
            values = self.split.features[index]
        is_speech = np.isfinite(values if values.ndim == 1 else values[:, 0])
        speech_values = values[is_speech] if is_speech.any() else np.zeros_like(values)
        return torch.from_numpy(speech_values), is_speech

    def _load_context(self, indices: list[int], empty_input: Tensor) -> Context:
        """Load each utterance's history, padded at its start with `empty_input` of length 0."""
        histories = [
            self.split.get_history_indices(index, self.history_length) for index in indices
        ]
        input_by_index = {index: self._load_input(index)[0] for index in set().union(*histories)}
        inputs = []
        for history in histories:
            inputs += [empty_input] * (self.history_length - len(history))
            inputs += [input_by_index[index] for index in history]
        padded_inputs, lengths = _pad_inputs(inputs)
        batch_shape = (len(indices), self.history_length)
        return Context(padded_inputs.unflatten(0, batch_shape), lengths.unflatten(0, batch_shape))


def _add_compiled_texts(compile_texts: TextCompiler | None, batch: Any) -> InputBatch:
    if compile_texts is None or not batch.ids:
        return batch
    return dataclasses.replace(batch, compiled_texts=compile_texts(batch.texts, batch.ids))


def _pad_inputs(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `inputs` padded with zeros into one tensor, and their lengths."""
    lengths = torch.tensor([len(values) for values in inputs])
    return pad_sequence(inputs, batch_first=True), lengths
