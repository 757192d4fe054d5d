"""The stored model of a run, and the `Recognizer` that transcribes audio with it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.common import plugins, storage
from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.corpus.audio import open_recording
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.batches import InputBatch, SpeechDataset
from fsa_train.data.features import FRAME_SHIFT, FeatureExtractor
from fsa_train.data.settings import Normalization
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.inference.adaptation import adapt_scorer, can_adapt, group_by_speaker
from fsa_train.inference.decoder import Decoder, DecodingOptions, ScoredBatch
from fsa_train.inference.diagnostics import ScorerDiagnostics, is_relation_graph
from fsa_train.inference.process_group import SINGLE_PROCESS, ProcessGroup
from fsa_train.inference.silence_scores import (
    FramePositions,
    find_frame_positions,
    make_silence_scores,
    restore_silence,
)
from fsa_train.lattice.lattice import Lattice
from fsa_train.scorers.interface import Scorer, ScorerOutput
from fsa_train.scorers.registry import find_scorer

MODEL_FILE = "model.safetensors"
GRAPH_FILE = "graph.safetensors"
DECODING_BATCH_SECONDS = 200.0  # The maximum duration of audio in a batch that is not trained on.

# These keys are part of the model format, and must not change when a field is renamed.
_LOG_PRIORS_KEY = "/log_priors"  # The slash keeps it distinct from every state_dict key.
_MODEL_CONFIG_KEY = "blueprint"
_DECODING_OPTIONS_KEY = "search"
_MODEL_CONFIG_FIELDS_BY_KEY = {
    "scorer": "scorer",
    "options": "options",
    "sampling_rate": "sampling_rate",
    "num_bins": "num_bins",
    "num_classes": "num_classes",
    "normalization": "normalization",
}


class Weights(NamedTuple):
    """The trained values of a model.

    Attributes:
        state_dict: The scorer's parameters and buffers.
        log_priors: (C,) The log class priors that decoding subtracts from the scorer's output.
    """

    state_dict: dict[str, Tensor]
    log_priors: Tensor


class ModelConfig(NamedTuple):
    """The settings from which a scorer (an acoustic model) and its feature extractor are built.

    Attributes:
        scorer: The name of a built-in scorer, or `FILE.py:NAME` or `module:NAME`.
        options: The keyword arguments of the scorer's constructor.
        sampling_rate: The rate that audio is resampled to, in hertz.
        num_bins: The number of mel filters.
        num_classes: The number of columns of the scores.
        normalization: How each utterance's features are normalized.
    """

    scorer: str
    options: dict[str, Any]
    sampling_rate: int
    num_bins: int
    num_classes: int
    normalization: Normalization = "mean"

    @staticmethod
    def from_header(header: Mapping[str, Any]) -> "ModelConfig":
        """Return the configuration that `to_header` stored."""
        return ModelConfig(
            **{field: header[key] for key, field in _MODEL_CONFIG_FIELDS_BY_KEY.items()}
        )

    def to_header(self) -> dict[str, Any]:
        """Return the fields under their storage keys."""
        return {key: getattr(self, field) for key, field in _MODEL_CONFIG_FIELDS_BY_KEY.items()}

    def build_model(self, weights: Weights | None = None) -> tuple[Scorer, FeatureExtractor]:
        """Build the scorer and its feature extractor.

        Args:
            weights: The weights to load. If None, the scorer keeps its initial ones.

        Raises:
            InputError: If the scorer requires another sampling rate, or the weights do not match.
        """
        scorer_class, options = find_scorer(self.scorer, self.options)
        input_dim = self.num_bins if scorer_class.input_kind == "features" else 1
        scorer = scorer_class(input_dim, self.num_classes, **options)
        if scorer.sampling_rate not in (None, self.sampling_rate):
            raise InputError(
                f"the scorer {self.scorer} needs features.sampling_rate = {scorer.sampling_rate}, "
                f"not {self.sampling_rate}"
            )
        if weights is not None:
            try:
                scorer.load_state_dict(weights.state_dict)
            except RuntimeError as error:
                raise InputError(
                    f"the stored weights do not match the scorer {self.scorer}: {error}"
                ) from None
        feature_extractor = FeatureExtractor(
            self.sampling_rate, self.num_bins, normalization=self.normalization
        )
        return scorer, feature_extractor


class StoredModel(NamedTuple):
    """The contents of a run's `model.safetensors`."""

    config: ModelConfig
    weights: Weights
    decoding_options: DecodingOptions


class Recognizer:
    """A trained speech recogniser, which converts audio files to text or to word lattices.

    It combines a feature extractor, a scorer (an acoustic model), a `Lang`, a decoding graph, and
    the decoding weights that were tuned on the dev set. Use `Recognizer.load` to create one from
    the output directory of `fsa-train run`. Inside your own process group it neither shards nor
    gathers, so each rank transcribes the files that it is given.

    Args:
        model_config: The settings of the scorer and of its features.
        weights: The trained weights. If None, the scorer keeps its initial ones.
        lang: The Lang whose classes the scorer predicts.
        graph: The decoding graph, with class ids as labels and word ids as `aux_labels`.
        decoding_options: The weights, beams and decision rule of decoding.
        device: The device that scoring and the search run on.

    Attributes:
        scorer: The acoustic model, a `Scorer` in evaluation mode.
        lang: The `Lang`, which has the lexicon and the symbol tables.
        device: The device of the scorer and of the decoding graph.
    """

    def __init__(
        self,
        model_config: ModelConfig,
        weights: Weights | None,
        lang: Lang,
        graph: Fsa,
        decoding_options: DecodingOptions,
        device: torch.device,
    ) -> None:
        self.lang = lang
        self.device = device
        self.scorer, self.feature_extractor = model_config.build_model(weights)
        self.model_config = model_config._replace(
            options=model_config.options | self.scorer.get_stored_options()
        )
        self.scorer.to(device).eval()
        log_priors = torch.zeros(lang.num_classes) if weights is None else weights.log_priors
        self._log_priors = log_priors.to(device)
        has_features = self.scorer.input_kind == "features"
        input_shift = FRAME_SHIFT if has_features else 1 / model_config.sampling_rate
        frame_shift = input_shift * self.scorer.subsampling
        self.decoder = Decoder(lang, graph.to(device), decoding_options, frame_shift)

    @staticmethod
    def load(folder: PathLike, scorer: str | None = None, device: str = "auto") -> "Recognizer":
        """Load the model that a run or `save` wrote.

        Args:
            folder: A directory with `model.safetensors`, `graph.safetensors` and `lang/`.
            scorer: The scorer's class, as `FILE.py:NAME` or `module:NAME`. It is required if the
                model was trained with a plug-in, because loading never imports code that only the
                model file names. By default, the stored name of a built-in scorer is used.
            device: "cpu", "cuda", "cuda:N", or "auto", which selects a GPU if there is one.

        Returns:
            The recogniser, on that device.

        Raises:
            InputError: If a file is missing or damaged, the model needs `scorer` and it is not
                given, or the device is not available.
        """
        directory = Path(folder)
        model_config, weights, decoding_options = read_model(directory)
        if scorer is None and plugins.is_import_path(model_config.scorer):
            raise InputError(
                f"{directory}: the scorer is the plug-in {model_config.scorer}, and a model file "
                "may not import code by itself. If you trust the plug-in, name it with --scorer"
            )
        model_config = model_config._replace(scorer=scorer or model_config.scorer)
        lang = Lang.load(directory / "lang")
        graph = Fsa.load(directory / GRAPH_FILE)
        return Recognizer(model_config, weights, lang, graph, decoding_options, find_device(device))

    def save(self, folder: PathLike) -> None:
        """Write `model.safetensors`, `graph.safetensors` and `lang/`, which `load` reads.

        Args:
            folder: The output directory, which is created if necessary. A model that fsa-train
                saved there earlier is replaced.

        Raises:
            InputError: If saving would replace a file that another program wrote.
        """
        directory = Path(folder)
        for name, kind in ((MODEL_FILE, "model"), (GRAPH_FILE, "graph")):
            if (directory / name).exists():
                try:
                    storage.load_tensors(directory / name, kind)
                except InputError as error:
                    raise InputError(f"refusing to replace {error}") from None
        self.lang.save(directory / "lang")
        self.decoder.graph.save(directory / GRAPH_FILE)
        tensors = {**self.scorer.state_dict(), _LOG_PRIORS_KEY: self._log_priors}
        header = {
            _MODEL_CONFIG_KEY: self.model_config.to_header(),
            _DECODING_OPTIONS_KEY: self.decoder.options.to_header(),
        }
        storage.save_tensors(directory / MODEL_FILE, "model", tensors, header)

    def lattices(
        self, paths: Iterable[PathLike], conversation: bool = False, same_speaker: bool = False
    ) -> Lattice:
        """Decode audio files into word lattices.

        Args:
            paths: The B audio files, each of which is one utterance. The audio is mixed down to
                one channel and resampled as the model requires.
            conversation: Whether the files are consecutive utterances of one conversation. If so,
                a scorer that uses history receives the preceding files with each one.
            same_speaker: Whether all the files have one speaker. If so, and they total two minutes
                or more, a model whose run selected adaptation adapts to that speaker.

        Returns:
            A stack of B word lattices on the CPU, in the order of `paths`. The id of each is its
            file's path.

        Raises:
            InputError: If `paths` is empty or is a single path, or a file cannot be read as audio.
        """
        utterance_ids = _list_paths(paths)
        if not utterance_ids:
            raise InputError("paths is empty: there are no audio files to decode")
        cuts = [open_recording(path, path).to_cut() for path in dict.fromkeys(utterance_ids)]
        if same_speaker:
            for cut in cuts:
                cut.custom = {"speaker": "speaker"}
        split = CorpusSplit.from_cuts(cuts)
        if conversation:
            # Put all files into one session, in which each ends before the next one does.
            split.times["previous"] = split.selected_indices - 1
            split.times["end"] = split.selected_indices
        lattice = self.decoder.generate_lattices(self.compute_decoding_scores(split))
        index_by_id = {utterance_id: index for index, utterance_id in enumerate(lattice.ids)}
        return lattice[[index_by_id[utterance_id] for utterance_id in utterance_ids]]

    def transcribe(
        self, paths: Iterable[PathLike], conversation: bool = False, same_speaker: bool = False
    ) -> list[str]:
        """Transcribe audio files.

        Args:
            paths: The B audio files, each of which is one utterance. The audio is mixed down to
                one channel and resampled as the model requires.
            conversation: Whether the files are consecutive utterances of one conversation. If so,
                a scorer that uses history receives the preceding files with each one.
            same_speaker: Whether all the files have one speaker. If so, and they total two minutes
                or more, a model whose run selected adaptation adapts to that speaker.

        Returns:
            The B hypotheses, in the order of `paths`. A hypothesis without words is "".

        Raises:
            InputError: If `paths` is a single path, or a file cannot be read as audio.
        """
        utterance_ids = _list_paths(paths)
        if not utterance_ids:
            return []
        hypotheses = self.decoder.select_hypotheses(
            self.lattices(utterance_ids, conversation, same_speaker)
        )
        return [hypotheses[utterance_id] for utterance_id in utterance_ids]

    def compute_decoding_scores(
        self,
        split: CorpusSplit,
        diagnostics: ScorerDiagnostics | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[ScoredBatch]:
        """Yield the batches of `compute_scores`, but with adaptation if the options select it.

        Each speaker with enough audio is then scored by an adapted copy of the scorer, on one rank.

        Args:
            split: The utterances to score.
            diagnostics: If given, the scorer's diagnostic tensors are added to it.
            process_group: The ranks of an `fsa-train` command, among which the work is divided.
        """
        if self.decoder.options.adaptation and can_adapt(self.scorer):
            groups, split = group_by_speaker(split)
            for group in process_group.shard_items(groups):
                scorer = adapt_scorer(
                    self.scorer, self._log_priors, self.feature_extractor, self.decoder, group
                )
                yield from self._run_scorer(scorer, group, diagnostics, sharded=False)
        yield from self.compute_scores(split, diagnostics, process_group is not SINGLE_PROCESS)

    def compute_scores(
        self, split: CorpusSplit, diagnostics: ScorerDiagnostics | None = None, sharded: bool = True
    ) -> Iterator[ScoredBatch]:
        """Run the scorer on a corpus, in batches from the longest utterances to the shortest.

        The log priors are subtracted from the scores. The frames of long silences, which the
        scorer does not receive, are restored with fixed scores, so that frame indices correspond
        to times in the audio.

        Args:
            split: The utterances to score.
            diagnostics: If given, the scorer's diagnostic tensors are added to it.
            sharded: Whether each rank of an `fsa-train` command under `torchrun` gets only its
                own shard of the batches.

        Returns:
            For each batch, its B utterance ids, its scores (B, T, C) on `device`, and its lengths
            (B,) in frames.
        """
        return self._run_scorer(self.scorer, split, diagnostics, sharded)

    @torch.no_grad()
    def _run_scorer(
        self,
        scorer: Scorer,
        split: CorpusSplit,
        diagnostics: ScorerDiagnostics | None,
        sharded: bool,
    ) -> Iterator[ScoredBatch]:
        """Yield the batches of `compute_scores` from `scorer`, which may be an adapted copy."""
        # Each utterance brings its history into the batch, which takes memory too.
        max_duration = DECODING_BATCH_SECONDS / (1 + self.scorer.history / 3)
        dataset = SpeechDataset(split, self.feature_extractor, self.scorer, max_duration)
        silence_scores = make_silence_scores(self.lang).to(self.device)
        for batch in dataset.load_longest_first(sharded):
            output = batch.run_scorer(scorer, self.device)
            positions = [
                find_frame_positions(mask, length, self.scorer.subsampling)
                for mask, length in zip(batch.speech_masks, output.lengths.tolist(), strict=True)
            ]
            if diagnostics is not None and output.diagnostics:
                self._record_diagnostics(diagnostics, split, batch, output, positions)
            scores = restore_silence(output.scores - self._log_priors, positions, silence_scores)
            lengths = output.lengths.new_tensor([frame_count for _, frame_count in positions])
            yield batch.ids, scores, lengths

    def _record_diagnostics(
        self,
        diagnostics: ScorerDiagnostics,
        split: CorpusSplit,
        batch: InputBatch,
        output: ScorerOutput,
        positions: Sequence[FramePositions],
    ) -> None:
        """Add to `diagnostics` the tensors of `output` that have one row for each utterance."""
        batch_arrays = {
            name: values.float().cpu().numpy()
            for name, values in output.diagnostics.items()
            if values.shape[:1] == (len(batch.ids),)
        }
        for row, cut_index in enumerate(batch.indices):
            frame_indices, frame_count = positions[row]
            history = split.get_history_indices(cut_index, self.scorer.history)
            node_ids = [split.cuts[index].id for index in (*history, cut_index)]
            # A curve keeps its last value through the silence that the scorer did not receive.
            source_frames = np.searchsorted(frame_indices, np.arange(frame_count), "right") - 1
            arrays = {}
            for name, values in batch_arrays.items():
                if values.ndim == 3 and not is_relation_graph(name):
                    arrays[name] = values[row].take(source_frames, 0, mode="clip")
                else:
                    arrays[name] = values[row]
            diagnostics.add_utterance(batch.ids[row], node_ids, frame_count, arrays)


def _list_paths(paths: Iterable[PathLike]) -> list[str]:
    """Return the paths as strings. A single path is an error, since a string is iterable too."""
    if isinstance(paths, str | os.PathLike):
        raise InputError(f"paths must be a list of audio files, not the one path {str(paths)!r}")
    return [os.fspath(path) for path in paths]


def read_model(directory: Path) -> StoredModel:
    """Read the `model.safetensors` in `directory`, without building the scorer."""
    state_dict, header = storage.load_tensors(directory / MODEL_FILE, "model")
    log_priors = state_dict.pop(_LOG_PRIORS_KEY)
    return StoredModel(
        ModelConfig.from_header(header[_MODEL_CONFIG_KEY]),
        Weights(state_dict, log_priors),
        DecodingOptions.from_header(header[_DECODING_OPTIONS_KEY]),
    )


def find_device(name: str) -> torch.device:
    """Return the device "cpu", "cuda" or "cuda:N". The name "auto" selects a GPU if there is one.

    Raises:
        InputError: If this machine has no such device.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    available_names = ["cpu"]
    if gpu_count := torch.cuda.device_count():
        available_names += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if name not in available_names:
        raise InputError(f"there is no device {name!r} (available: {', '.join(available_names)})")
    return torch.device(name)
