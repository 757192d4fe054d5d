"""Result files with the names and formats of icefall's, so that its users' scripts read them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from fsa_train.common.files import write_text
from fsa_train.evaluation.wer import (
    HYPOTHESIS,
    REFERENCE,
    WordErrors,
    WordPair,
    get_side_words,
    is_correct,
)


def list_result_files(name: str) -> list[str]:
    """Return the names of the files that `write_results` writes for the split `name`."""
    return [f"{kind}-{name}.txt" for kind in ("recogs", "errs", "wer-summary")]


def write_results(
    directory: Path, name: str, errors: WordErrors, wer_by_setting: Mapping[str, float]
) -> None:
    """Write `recogs-NAME.txt`, `errs-NAME.txt` and `wer-summary-NAME.txt`.

    Args:
        directory: The output directory.
        name: The name of the split, such as "test".
        errors: The alignments for the first two files.
        wer_by_setting: The error rate in percent of each decoding setting, for the summary.
    """
    recognition_lines = []
    for utterance_id, pairs in errors.alignments.items():
        recognition_lines.append(f"{utterance_id}:\tref={get_side_words(REFERENCE, pairs)}")
        recognition_lines.append(f"{utterance_id}:\thyp={get_side_words(HYPOTHESIS, pairs)}")
    summary_lines = ["settings\tWER"]
    for setting in sorted(wer_by_setting, key=wer_by_setting.__getitem__):
        summary_lines.append(f"{setting}\t{round(float(wer_by_setting[setting]), 2)}")
    contents = (recognition_lines, _format_error_details(errors), summary_lines)
    for file_name, lines in zip(list_result_files(name), contents, strict=True):
        write_text(directory / file_name, "".join(f"{line}\n" for line in lines))


def _format_error_details(errors: WordErrors) -> Iterator[str]:
    """Yield the lines of `errs-NAME.txt`."""
    yield f"%WER = {errors.percent:.2f}"
    yield (
        f"Errors: {errors.insertions} insertions, {errors.deletions} deletions, "
        f"{errors.substitutions} substitutions, over {errors.words} reference words "
        f"({len(errors.pairs) - errors.errors} correct)"
    )
    yield (
        "Search below for sections starting with PER-UTT DETAILS:, SUBSTITUTIONS:, DELETIONS:, "
        "INSERTIONS:, PER-WORD STATS:"
    )
    yield "\nPER-UTT DETAILS: corr or (ref->hyp)  "
    yield from (
        f"{utterance_id}:\t{_format_alignment(pairs)}"
        for utterance_id, pairs in errors.alignments.items()
    )
    error_counts = Counter(pair for pair in errors.pairs if not is_correct(pair)).most_common()
    yield "\nSUBSTITUTIONS: count ref -> hyp"
    yield from (
        f"{count}   {reference} -> {hypothesis}"
        for (reference, hypothesis), count in error_counts
        if reference and hypothesis
    )
    yield "\nDELETIONS: count ref"
    yield from (
        f"{count}   {reference}"
        for (reference, hypothesis), count in error_counts
        if not hypothesis
    )
    yield "\nINSERTIONS: count hyp"
    yield from (
        f"{count}   {hypothesis}"
        for (reference, hypothesis), count in error_counts
        if not reference
    )
    yield "\nPER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp"
    word_counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    for reference, hypothesis in errors.pairs:
        if is_correct((reference, hypothesis)):
            word_counts[reference].update(["correct", "ref", "hyp"])
        else:
            word_counts[reference].update(["errors", "ref"])
            word_counts[hypothesis].update(["errors", "hyp"])
    word_counts.pop(None, None)
    for word, counts in sorted(word_counts.items(), key=lambda item: -item[1]["errors"]):
        yield f"{word}   {counts['correct']} {counts['errors']} {counts['ref']} {counts['hyp']}"


def _format_alignment(pairs: list[WordPair]) -> str:
    """Return the words of an utterance, with each run of errors as `(REFERENCE->HYPOTHESIS)`."""
    parts = []
    for is_correct_run, run in itertools.groupby(pairs, is_correct):
        run_pairs = list(run)
        reference = " ".join(get_side_words(REFERENCE, run_pairs)) or "*"
        hypothesis = " ".join(get_side_words(HYPOTHESIS, run_pairs)) or "*"
        parts.append(reference if is_correct_run else f"({reference}->{hypothesis})")
    return " ".join(parts)
