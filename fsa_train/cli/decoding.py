"""The implementation of the commands `decode`, `align` and `analyze`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fsa_train.common import distributed
from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.corpus.reading import read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.engine.backends import use_engine
from fsa_train.evaluation.analysis import Analysis
from fsa_train.graphs.lang import Lang
from fsa_train.inference import input_files
from fsa_train.inference.adaptation import can_adapt
from fsa_train.inference.decoder import GREEDY, Decoder, DecodingOptions
from fsa_train.inference.diagnostics import ScorerDiagnostics
from fsa_train.inference.recognizer import Recognizer
from fsa_train.lm.language_model import LanguageModel
from fsa_train.recipe import decoding, run_directory
from fsa_train.recipe.devices import find_rank_device

_METHODS = ("best-path", "consensus")
_ADAPTATION_MODES = ("on", "off")


@dataclass(frozen=True, kw_only=True)
class DecodeArguments:
    """The arguments of `decode`, which its help describes. None means not given."""

    output_directory: Path
    model_directory: Path | None
    corpus_path: Path | None
    scores_path: Path | None
    lang_directory: Path | None
    graph_path: Path | None
    frame_shift: float | None
    references_path: Path | None
    rescoring_lm_path: Path | None
    lm_scale: float | None
    word_penalty: float | None
    search_beam: float | None
    output_beam: float | None
    max_active: int | None
    method: str | None
    adaptation: str | None
    lattice_format: str
    scorer: str | None
    engine: str
    device: str

    def list_input_paths(self) -> list[Path | None]:
        """Return the paths that the command reads, and so must never replace."""
        return [
            self.model_directory,
            self.corpus_path,
            self.scores_path,
            self.lang_directory,
            self.graph_path,
            self.references_path,
            self.rescoring_lm_path,
        ]

    def apply_overrides(self, defaults: DecodingOptions) -> DecodingOptions:
        """Return `defaults` with the options that the arguments give."""
        method = self.method or defaults.method
        graph_arguments = (self.graph_path, self.lm_scale, self.word_penalty)
        if method == GREEDY and any(argument is not None for argument in graph_arguments):
            method = "best-path"  # Greedy decoding would ignore those arguments.
        return DecodingOptions(
            lm_scale=_get_or_default(self.lm_scale, defaults.lm_scale),
            word_penalty=_get_or_default(self.word_penalty, defaults.word_penalty),
            search_beam=_get_or_default(self.search_beam, defaults.search_beam),
            output_beam=_get_or_default(self.output_beam, defaults.output_beam),
            max_active=_get_or_default(self.max_active, defaults.max_active),
            method=method,
            adaptation=self.adaptation == "on" if self.adaptation else defaults.adaptation,
        )


def _get_or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value


class _CorpusInput:
    """The input of `decode DIR CORPUS`: a trained model, and a corpus for it to score."""

    def __init__(
        self, model_directory: Path, corpus_path: Path, arguments: DecodeArguments
    ) -> None:
        self.path = corpus_path
        self._recognizer = _load_recognizer(model_directory, arguments.scorer, arguments.device)
        if arguments.adaptation == "on" and not can_adapt(self._recognizer.scorer):
            scorer_name = self._recognizer.model_config.scorer
            raise InputError(f"--adaptation on is not supported for the scorer {scorer_name}")
        self._split = CorpusSplit.from_cuts(read_corpus(corpus_path, transcribed=False))
        self.decoder = self._recognizer.decoder
        if arguments.graph_path:
            graph = input_files.read_graph(arguments.graph_path, self.decoder.lang)
            self.decoder.graph = graph.to(self._recognizer.device)
        self.has_references = bool(decoding.get_references(self._split))
        self.has_speakers = bool(decoding.get_speakers(self._split))

    def decode_utterances(
        self, references: Mapping[str, str] | None, rescoring_lm: LanguageModel | None
    ) -> tuple[Analysis, ScorerDiagnostics]:
        """Score and decode the corpus. Every rank must make the call."""
        return decoding.decode_corpus(self._recognizer, self._split, references, rescoring_lm)


class _ScoresInput:
    """The input of `decode --scores`: another system's scores, and a Lang and graph for them."""

    has_references = False
    has_speakers = False

    def __init__(
        self,
        scores_path: Path,
        lang_directory: Path,
        graph_path: Path,
        frame_shift: float,
        device_name: str,
    ) -> None:
        self.path = scores_path
        lang = Lang.load(lang_directory)
        device = find_rank_device(device_name)
        self._batches, self._utterance_count = input_files.read_scores(
            scores_path, lang.num_classes, device, distributed
        )
        graph = input_files.read_graph(graph_path, lang).to(device)
        self.decoder = Decoder(lang, graph, DecodingOptions(), frame_shift)

    def decode_utterances(
        self, references: Mapping[str, str] | None, rescoring_lm: LanguageModel | None
    ) -> tuple[Analysis, ScorerDiagnostics]:
        """Decode the scores, which come with no diagnostics. Every rank must make the call."""
        batches = decoding.track_batches(self._batches, self._utterance_count)
        analysis = decoding.decode_scores(self.decoder, batches, references, {}, rescoring_lm)
        return analysis, ScorerDiagnostics()


def _open_decoding_input(arguments: DecodeArguments) -> _CorpusInput | _ScoresInput:
    """Load the input that the arguments name, or raise an InputError if they name neither kind."""
    if arguments.model_directory:
        has_scores_arguments = (
            arguments.scores_path or arguments.lang_directory or arguments.frame_shift
        )
        if arguments.corpus_path and not has_scores_arguments:
            return _CorpusInput(arguments.model_directory, arguments.corpus_path, arguments)
    elif (
        arguments.scores_path
        and arguments.lang_directory
        and arguments.graph_path
        and arguments.frame_shift is not None
        and arguments.frame_shift > 0
    ):
        return _ScoresInput(
            arguments.scores_path,
            arguments.lang_directory,
            arguments.graph_path,
            arguments.frame_shift,
            arguments.device,
        )
    raise InputError(
        "give either DIR and CORPUS, or --scores, --lang, --graph and a positive --frame-shift"
    )


def _validate_decode_arguments(arguments: DecodeArguments) -> None:
    if arguments.lattice_format not in input_files.LATTICE_FILES:
        raise make_unknown_name_error(
            "lattice format", arguments.lattice_format, input_files.LATTICE_FILES
        )
    if arguments.method is not None and arguments.method not in _METHODS:
        raise make_unknown_name_error("method", arguments.method, _METHODS)
    if arguments.adaptation is not None and arguments.adaptation not in _ADAPTATION_MODES:
        raise make_unknown_name_error("adaptation mode", arguments.adaptation, _ADAPTATION_MODES)
    if arguments.adaptation == "on" and arguments.scores_path:
        raise InputError("--adaptation on trains a model, so it needs DIR and CORPUS, not --scores")
    if arguments.lm_scale is not None and not arguments.lm_scale > 0:
        raise InputError(f"--lm-scale must be positive, not {arguments.lm_scale}")


@distributed.open_process_group()
def run_decoding(arguments: DecodeArguments) -> None:
    """Decode a corpus or a file of scores, write the results, and print a summary of them."""
    directory = arguments.output_directory
    lattice_format = arguments.lattice_format
    run_directory.check_not_run_directory(directory)
    _validate_decode_arguments(arguments)
    outputs = OutputDirectory(directory, arguments.list_input_paths())
    # The files that are always written are checked before anything is loaded. Whether the others
    # are written depends on the corpus.
    required_names = decoding.list_decoding_files(
        lattice_format, has_references=False, has_speakers=False
    )
    distributed.run_on_rank_zero(lambda: outputs.check_writable(required_names))

    rescoring_lm = None
    if arguments.rescoring_lm_path:
        rescoring_lm = LanguageModel.load(arguments.rescoring_lm_path)
    decoding_input = _open_decoding_input(arguments)
    decoder = decoding_input.decoder
    decoder.options = arguments.apply_overrides(decoder.options)
    references = input_files.read_labels(arguments.references_path)
    output_names = decoding.list_decoding_files(
        lattice_format,
        has_references=bool(references) or decoding_input.has_references,
        has_speakers=decoding_input.has_speakers,
    )
    # If --text is the output directory's ref.txt, that file is an input and is not written.
    is_ref_file_input = (
        bool(references)
        and arguments.references_path is not None
        and arguments.references_path.resolve() == (directory / "ref.txt").resolve()
    )
    if is_ref_file_input:
        output_names.remove("ref.txt")

    with _lock_output_directory(outputs, output_names), use_engine(arguments.engine):
        analysis, diagnostics = decoding_input.decode_utterances(references, rescoring_lm)
        if distributed.get_rank() == 0:
            title = f"Decoding of {decoding_input.path.resolve().name}"
            with outputs.replace_group("decode") as staging_directory:
                options_name = str(decoder.options)
                decoding.write_decoding(staging_directory, analysis, options_name, lattice_format)
                decoding.write_analysis(staging_directory, title, analysis, {}, diagnostics)
                if is_ref_file_input:
                    (staging_directory / "ref.txt").unlink()
            _print_summary(directory, analysis)


@distributed.open_process_group()
def run_alignment(
    *,
    model_directory: Path,
    corpus_path: Path,
    output_directory: Path,
    scorer: str | None,
    engine: str,
    device: str,
) -> None:
    """Align a corpus, write the times, and print the utterances that could not be aligned.

    The help of `align` describes the arguments.

    Raises:
        InputError: If no utterance could be aligned.
    """
    recognizer = _load_recognizer(model_directory, scorer, device)
    split = CorpusSplit.from_cuts(read_corpus(corpus_path))
    outputs = OutputDirectory(output_directory, [model_directory, corpus_path])
    with _lock_output_directory(outputs, decoding.list_alignment_files(split)), use_engine(engine):
        error_messages = decoding.align_corpus(recognizer, split, outputs)
    if distributed.get_rank() != 0:
        return
    for utterance_id, message in error_messages.items():
        print(f"{utterance_id} is not aligned: {message}", file=sys.stderr)
    aligned_count = len(split) - len(error_messages)
    if aligned_count == 0:
        raise InputError("no utterance could be aligned")
    print(f"Aligned {aligned_count} of {len(split)} utterances into {output_directory}")


def run_analysis(
    *,
    lattice_paths: Sequence[Path],
    output_directory: Path,
    references_path: Path | None,
    words_path: Path | None,
    speakers_path: Path | None,
    acoustic_scale: float,
    frame_shift: float,
    keep_case: bool,
) -> None:
    """Measure stored lattices, write the measures and a report, and print a summary.

    The help of `analyze` describes the arguments.
    """
    run_directory.check_not_run_directory(output_directory)
    if not acoustic_scale > 0:
        raise InputError(f"--acoustic-scale must be positive, not {acoustic_scale}")
    first_path = lattice_paths[0]
    input_paths = [*lattice_paths, references_path, words_path, speakers_path]
    outputs = OutputDirectory(output_directory, input_paths)
    with _lock_output_directory(outputs, decoding.ANALYSIS_FILES):
        lattice = input_files.read_lattices(lattice_paths, words_path, frame_shift)
        references = input_files.read_labels(
            references_path or input_files.find_sibling_file(first_path, "ref.txt")
        )
        speakers = input_files.read_labels(
            speakers_path or input_files.find_sibling_file(first_path, "utt2spk")
        )
        analysis = Analysis(
            lattice.scale(acoustic_scale), references, speakers or {}, keep_case=keep_case
        )
        title = f"Lattices of {first_path.resolve().name}"
        with outputs.replace_group("analyze") as staging_directory:
            decoding.write_analysis(staging_directory, title, analysis, {}, ScorerDiagnostics())
    _print_summary(output_directory, analysis)


def _load_recognizer(directory: Path, scorer: str | None, device_name: str) -> Recognizer:
    """Load a model onto this rank's device."""
    return Recognizer.load(directory, scorer, str(find_rank_device(device_name)))


@contextmanager
def _lock_output_directory(outputs: OutputDirectory, names: Iterable[str]) -> Iterator[None]:
    """Lock the directory on rank 0, after checking that writing `names` replaces no user's file."""
    with ExitStack() as exit_stack:

        def acquire_lock() -> None:
            outputs.check_writable(names)
            exit_stack.enter_context(outputs.lock())

        distributed.run_on_rank_zero(acquire_lock)
        yield


def _print_summary(output_directory: Path, analysis: Analysis) -> None:
    for name, value in analysis.compute_measures().items():
        print(f"{name}: {value}")
    if analysis.unscored:
        print(f"references with no lattice, which are not counted: {len(analysis.unscored)}")
    if analysis.errors is not None:
        print(analysis.errors)
    print(f"Results are in {output_directory}")
