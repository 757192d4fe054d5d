"""Checks of the training transcripts against the lexicon and against the durations of the audio."""

import itertools
import math
from collections import defaultdict

from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.corpus.reading import get_transcript
from fsa_train.corpus.validation_report import ValidationReport
from fsa_train.data.features import FRAME_SHIFT
from fsa_train.graphs.lang import Lang
from fsa_train.graphs.lexicon import UNKNOWN
from fsa_train.recipe import model
from fsa_train.recipe.config import Config

MAX_LISTED_NAMES = 1000  # The number of utterances or words that a validation message may list.
_NUMERATOR_BATCH_SIZE = 256  # The number of transcripts that are compiled in one call.


def check_transcripts(config: Config, cuts: list[Cut], report: ValidationReport) -> None:
    """Report unknown words, and utterances that have too few frames for their transcripts.

    Args:
        config: The resolved settings of the run.
        cuts: The training utterances.
        report: The report that the errors and warnings are added to.
    """
    if not cuts:
        return
    lang = model.build_lang(config, [get_transcript(cut) for cut in cuts], lexicon_only=True)
    cut_ids_by_unknown_word = defaultdict[str, list[str]](list)
    cuts_with_word_ids = []
    for cut in cuts:
        transcript = get_transcript(cut)
        for word in dict.fromkeys(lang.lexicon.split_transcript(transcript)):
            if not lang.lexicon.find_word(word):
                cut_ids_by_unknown_word[word].append(cut.id)
        try:
            cuts_with_word_ids.append((cut, lang.word_ids(transcript)))
        except InputError:
            continue  # Its unknown words are reported below.
    if cut_ids_by_unknown_word:
        descriptions = [
            f"{word} (in {format_name_list(cut_ids, 3)})"
            for word, cut_ids in cut_ids_by_unknown_word.items()
        ]
        word_list = format_name_list(descriptions, MAX_LISTED_NAMES)
        if lang.lexicon.find_word(UNKNOWN):
            report.warnings.append(
                f"{len(descriptions)} unknown words train as {UNKNOWN}: {word_list}"
            )
        else:
            report.errors.append(
                f"the Lang of train.init or experts.runs has no {UNKNOWN}, and cannot spell these "
                f"words: {word_list}"
            )
    _check_frame_counts(config, lang, cuts_with_word_ids, report)


def _check_frame_counts(
    config: Config,
    lang: Lang,
    cuts_with_word_ids: list[tuple[Cut, list[int]]],
    report: ValidationReport,
) -> None:
    """Warn of utterances with fewer frames than the shortest path of their numerator graph."""
    scorer, _ = model.make_model_config(config, lang).build_model()
    has_features = scorer.input_kind == "features"
    inputs_per_second = 1 / FRAME_SHIFT if has_features else config.features.sampling_rate
    descriptions = []
    for batch in itertools.batched(cuts_with_word_ids, _NUMERATOR_BATCH_SIZE):
        cuts, word_ids = zip(*batch, strict=True)
        min_frame_counts = lang.expand_transcripts(word_ids).min_frames
        for cut, min_frame_count in zip(cuts, min_frame_counts, strict=True):
            frame_count = math.ceil(round(cut.duration * inputs_per_second) / scorer.subsampling)
            if frame_count < min_frame_count:
                descriptions.append(f"{cut.id} ({frame_count} frames of {min_frame_count})")
    if descriptions:
        report.warnings.append(
            "these utterances have fewer frames than their transcripts require, and are skipped: "
            + format_name_list(descriptions, MAX_LISTED_NAMES)
        )
