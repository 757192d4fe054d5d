"""Decoding and alignment of a corpus by all ranks, and the result files that the commands write."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from fsa_train.common import distributed
from fsa_train.common.files import make_file_names, write_text
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.common.progress import track_progress
from fsa_train.common.text import split_words
from fsa_train.corpus.reading import get_transcript
from fsa_train.corpus.split import CorpusSplit, get_field
from fsa_train.evaluation.analysis import Analysis
from fsa_train.evaluation.result_files import list_result_files, write_results
from fsa_train.evaluation.wer import WordErrors
from fsa_train.evaluation.word_times import write_ctm, write_textgrid
from fsa_train.inference.adaptation import MIN_GROUP_SECONDS, can_adapt, group_by_speaker
from fsa_train.inference.decoder import Alignment, Decoder, DecodingOptions, ScoredBatch
from fsa_train.inference.diagnostics import ScorerDiagnostics
from fsa_train.inference.input_files import LATTICE_FILES
from fsa_train.inference.recognizer import Recognizer
from fsa_train.inference.settings import DecodeSettings
from fsa_train.inference.silence_scores import make_silence_scores
from fsa_train.inference.tuning import tune_decoder
from fsa_train.lm.language_model import LanguageModel
from fsa_train.report.page import write_report
from fsa_train.report.plots import TrainingCurves

log = logging.getLogger(__name__)

ANALYSIS_FILES = ("measures.json", "report.html")
_ALIGNMENT_TIERS = ("words", "phones")


def list_decoding_files(lattice_format: str, has_references: bool, has_speakers: bool) -> list[str]:
    """Return the names of the files that `write_decoding` and `write_analysis` write."""
    names = [LATTICE_FILES[lattice_format], "words.txt", "hyp.txt", "hyp.ctm", *ANALYSIS_FILES]
    if has_references:
        names += ["ref.txt", *list_result_files("test")]
    if has_speakers:
        names.append("utt2spk")
    return names


def list_alignment_files(split: CorpusSplit) -> list[str]:
    """Return the relative paths that `align_corpus` writes if it aligns every utterance."""
    return [*(f"{tier}.ctm" for tier in _ALIGNMENT_TIERS), *_make_textgrid_paths(split).values()]


def _make_textgrid_paths(split: CorpusSplit) -> dict[str, str]:
    """Return the relative path of each utterance's TextGrid, by utterance id."""
    names = make_file_names((cut.id for cut in split), ".TextGrid")
    return {utterance_id: f"textgrids/{name}" for utterance_id, name in names.items()}


def get_references(split: CorpusSplit) -> dict[str, str] | None:
    """Return the transcripts by utterance id, or None if any utterance lacks one."""
    references = {cut.id: get_transcript(cut) for cut in split}
    return None if None in references.values() else references


def get_speakers(split: CorpusSplit) -> dict[str, str]:
    """Return the speakers by utterance id, for the utterances whose speaker is known."""
    speakers = {cut.id: cut.supervisions[0].speaker for cut in split}
    return {utterance_id: speaker for utterance_id, speaker in speakers.items() if speaker}


def track_batches(batches: Iterable[ScoredBatch], utterance_count: int) -> Iterator[ScoredBatch]:
    """Yield this rank's `batches`, with a progress bar over the `utterance_count` of all ranks."""
    with track_progress("decoding", utterance_count) as advance:
        for batch in batches:
            yield batch
            utterance_ids, _, _ = batch
            advance(len(utterance_ids) * distributed.get_world_size())


def count_dev_errors(recognizer: Recognizer, split: CorpusSplit, settings: DecodeSettings) -> int:
    """Return the word errors of a fast search with tuned weights, to compare models.

    The arguments are those of `tune_recognizer`, and every rank must make the call.
    """
    decoder = recognizer.decoder
    decoder.options = decoder.options._replace(**decoder.options.get_beams(fast=True))
    settings = settings.model_copy(update={"method": "best-path", "adaptation": "off"})
    errors_by_options = tune_recognizer(recognizer, split, settings)
    return errors_by_options[decoder.options].errors


def tune_recognizer(
    recognizer: Recognizer, split: CorpusSplit, settings: DecodeSettings
) -> dict[DecodingOptions, WordErrors]:
    """Tune a model's decoder in place. Every rank must make the call.

    Args:
        recognizer: The model.
        split: The dev utterances of all ranks.
        settings: The `[decode]` table.

    Returns:
        The result of `tune_decoder`.
    """
    decoder = recognizer.decoder
    references = {cut.id: get_transcript(cut) for cut in split}
    batches = list(track_batches(recognizer.compute_scores(split), len(split)))

    def compute_adapted_scores() -> Iterator[ScoredBatch]:
        with decoder.override_options(adaptation=True):
            scores = recognizer.compute_decoding_scores(split, process_group=distributed)
            yield from track_batches(scores, len(split))

    tries_adaptation = _should_try_adaptation(recognizer, split, settings)
    score_function = compute_adapted_scores if tries_adaptation else None
    return tune_decoder(decoder, batches, references, settings, distributed, score_function)


def _should_try_adaptation(
    recognizer: Recognizer, split: CorpusSplit, settings: DecodeSettings
) -> bool:
    """Return whether tuning adapts to the speakers of `split`, and log any reason why it cannot."""
    if settings.adaptation == "off":
        return False
    if not can_adapt(recognizer.scorer):
        level = logging.WARNING if settings.adaptation == "on" else logging.INFO
        name = recognizer.model_config.scorer
        log.log(level, "speaker adaptation is off: the scorer %s does not support it", name)
        return False
    groups, _ = group_by_speaker(split)
    if settings.adaptation == "auto" and not groups:
        log.info("speaker adaptation is off: no dev speaker has %g s of audio", MIN_GROUP_SECONDS)
        return False
    return True


def decode_scores(
    decoder: Decoder,
    batches: Iterable[ScoredBatch],
    references: Mapping[str, str] | None,
    speakers: Mapping[str, str],
    rescoring_lm: LanguageModel | None = None,
) -> Analysis:
    """Decode scores into lattices, and gather those of all ranks. Every rank must make the call.

    Args:
        decoder: The graph and the options to decode with.
        batches: The scores of this rank. They are iterated once, and not kept in memory.
        references: The transcripts of all ranks' utterances by id, or None if there are none.
        speakers: The known speakers, by utterance id.
        rescoring_lm: A language model to rescore the lattices with.

    Returns:
        The analysis of the lattices. For comparison, it also has the greedy hypotheses if the Lang
        allows them, and the hypotheses before any rescoring.
    """
    local_greedy_hypotheses: dict[str, str] = {}

    def record_greedy_hypotheses(batch: ScoredBatch) -> ScoredBatch:
        local_greedy_hypotheses.update(decoder.decode_greedily(batch))
        return batch

    lattice = decoder.generate_lattices(map(record_greedy_hypotheses, batches), distributed)
    baseline_hypotheses = {}
    if greedy_hypotheses := distributed.all_gather_dicts(local_greedy_hypotheses):
        baseline_hypotheses["greedy"] = greedy_hypotheses
    if rescoring_lm is not None:
        baseline_hypotheses["before rescoring"] = decoder.select_hypotheses(lattice)
        lattice = lattice.rescore(rescoring_lm)
    return Analysis(
        lattice,
        references,
        speakers,
        decoder.options.method,
        baseline_hypotheses,
        decoder.lang.keep_case,
    )


def decode_corpus(
    recognizer: Recognizer,
    split: CorpusSplit,
    references: Mapping[str, str] | None = None,
    rescoring_lm: LanguageModel | None = None,
) -> tuple[Analysis, ScorerDiagnostics]:
    """Score and decode a corpus, divided among the ranks. Every rank must make the call.

    Args:
        recognizer: The model.
        split: The utterances of all ranks.
        references: The transcripts by id. By default, those of the corpus are used, if it has any.
        rescoring_lm: A language model to rescore the lattices with.

    Returns:
        The analysis of the lattices, and the scorer's diagnostics, which are complete on rank 0.
    """
    decoder = recognizer.decoder
    speakers = get_speakers(split)
    groups = {cut.id: get_field(cut, "domain") or speakers.get(cut.id, "all") for cut in split}
    diagnostics = ScorerDiagnostics(recognizer.scorer.legend, decoder.frame_shift, groups=groups)
    scores = recognizer.compute_decoding_scores(split, diagnostics, distributed)
    batches = track_batches(scores, len(split))
    references = references or get_references(split)
    analysis = decode_scores(decoder, batches, references, speakers, rescoring_lm)
    for rank_diagnostics in distributed.all_gather_objects(diagnostics)[1:]:
        diagnostics.merge_from(rank_diagnostics)
    return analysis, diagnostics


def write_decoding(
    directory: Path, analysis: Analysis, options_name: str, lattice_format: str = "native"
) -> None:
    """Write the lattices, the hypotheses and the WER files, with all that `analyze` reads.

    Args:
        directory: The directory to write into.
        analysis: The result of decoding.
        options_name: The name of the decoding options in the WER summary.
        lattice_format: A key of `LATTICE_FILES`.
    """
    analysis.lattice.save(directory / LATTICE_FILES[lattice_format])
    write_text(directory / "words.txt", analysis.lattice.word_symbols.to_str())
    write_ctm(directory / "hyp.ctm", analysis.timed_words)
    tables = {
        "hyp.txt": analysis.hypotheses,
        "ref.txt": analysis.references,
        "utt2spk": analysis.speakers,
    }
    for name, table in tables.items():
        if table:
            lines = (f"{key} {' '.join(table[key].split())}\n" for key in sorted(table))
            write_text(directory / name, "".join(lines))
    if analysis.errors is not None:
        write_results(directory, "test", analysis.errors, {options_name: analysis.errors.percent})


def write_analysis(
    directory: Path,
    title: str,
    analysis: Analysis,
    curves_by_phase: Mapping[str, TrainingCurves],
    diagnostics: ScorerDiagnostics,
) -> None:
    """Write `measures.json` and `report.html`. `write_report` describes the other arguments."""
    write_text(
        directory / "measures.json", json.dumps(analysis.compute_measures(), indent=2) + "\n"
    )
    write_report(directory / "report.html", title, analysis, curves_by_phase, diagnostics)


def align_corpus(
    recognizer: Recognizer, split: CorpusSplit, outputs: OutputDirectory
) -> dict[str, str]:
    """Align a corpus with its transcripts, and write CTM and TextGrid files from rank 0.

    Args:
        recognizer: The model.
        split: The utterances of all ranks. Every rank must make the call.
        outputs: The output directory, which rank 0 has locked.

    Returns:
        An error message for each utterance that could not be aligned, by id.
    """
    transcripts = {cut.id: get_transcript(cut) for cut in split}
    silence_scores = make_silence_scores(recognizer.lang).to(recognizer.device)
    local_results: dict[str, Alignment | str] = {}
    for batch in track_batches(recognizer.compute_scores(split), len(split)):
        local_results.update(recognizer.decoder.compute_alignments([batch], transcripts))
        utterance_ids, batch_scores, lengths = batch
        for utterance_id, scores, length in zip(
            utterance_ids, batch_scores, lengths.tolist(), strict=True
        ):
            # The silence scores are finite, so the search aligns words even with pure silence.
            if split_words(transcripts[utterance_id]) and (scores[:length] == silence_scores).all():
                local_results[utterance_id] = "its audio has no speech"

    alignments = {}
    error_messages = {}
    for utterance_id, result in distributed.all_gather_dicts(local_results).items():
        if isinstance(result, str):
            error_messages[utterance_id] = result
        else:
            alignments[utterance_id] = result
    if distributed.get_rank() == 0:
        with outputs.replace_group("align") as staging_directory:
            _write_alignments(staging_directory, split, alignments)
    return error_messages


def _write_alignments(
    directory: Path, split: CorpusSplit, alignments: Mapping[str, Alignment]
) -> None:
    """Write a TextGrid for each aligned utterance, and a CTM file for each tier."""
    paths = _make_textgrid_paths(split)
    durations = {cut.id: cut.duration for cut in split}
    for utterance_id, alignment in alignments.items():
        write_textgrid(directory / paths[utterance_id], durations[utterance_id], alignment)
    for tier in _ALIGNMENT_TIERS:
        times = {utterance_id: alignment[tier] for utterance_id, alignment in alignments.items()}
        write_ctm(directory / f"{tier}.ctm", times)
