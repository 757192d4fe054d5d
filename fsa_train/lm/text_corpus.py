"""Estimating and pruning an ARPA model from plain text files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kaldingram import prune

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import PathLike, read_text, write_text
from fsa_train.common.text import normalize_word, split_words
from fsa_train.lm.estimation import discard_progress_bars, estimate_arpa

# Sentence-final punctuation, except after a title such as "Mr.", or a blank line.
_SENTENCE_END = re.compile(
    r"((?<!\bmr)(?<!\bmrs)(?<!\bdr)(?<!\bst)[.!?]+[\"'\u2019\u201d)]*(?=\W|$)|\u3002|\n\s*\n)",
    re.IGNORECASE,
)
_ASCII_PUNCTUATION = re.compile(r"[!-&(-/:-@\[-`{-~]")  # All of it except the apostrophe.


def split_sentences(text: str, prose: bool, keep_case: bool = False) -> Iterator[list[str]]:
    """Iterate over the non-empty sentences of `text`, as lists of normalized words.

    `make_lm` describes `prose` and `keep_case`.
    """
    if prose:
        # The parts alternate between the body of a sentence and its terminator.
        parts = [*_SENTENCE_END.split(text), ""]
        sentences = [body + end for body, end in zip(parts[::2], parts[1::2], strict=True)]
        if not keep_case:
            sentences = [_ASCII_PUNCTUATION.sub(" ", sentence) for sentence in sentences]
    else:
        sentences = text.split("\n")
    word_lists = (split_words(sentence, keep_case=keep_case) for sentence in sentences)
    return ([normalize_word(word, keep_case) for word in words] for words in word_lists if words)


def make_lm(
    texts: Sequence[PathLike],
    out: PathLike,
    order: int = 3,
    threshold: float = 0.0,
    prose: bool = False,
    keep_case: bool = False,
) -> None:
    """Estimate an interpolated Kneser-Ney model from text files, and write it in ARPA format.

    Args:
        texts: The paths of UTF-8 text files, each gzipped if its name ends in `.gz`.
        out: The path of the model, which is gzipped if its name ends in `.gz`.
        order: The length of the longest n-grams.
        threshold: The entropy pruning threshold, in [0, 1). An n-gram is pruned if removing it
            raises the perplexity by less than this fraction, so 0 prunes nothing.
        prose: Whether sentences end at full stops, question marks, exclamation marks and blank
            lines. Otherwise each line is a sentence.
        keep_case: Whether words keep their case and punctuation. Otherwise they are converted to
            lower case and stripped of punctuation.

    Raises:
        InputError: `order` or `threshold` is out of range, `out` is one of `texts`, or the texts
            are unreadable or have no words.
    """
    if not 0 <= threshold < 1:
        raise InputError(f"the pruning threshold must be in [0, 1), not {threshold}")
    if Path(out).resolve() in {Path(path).resolve() for path in texts}:
        raise InputError(f"{out} is one of the texts; write the model to another file")
    sentences = [
        words for path in texts for words in split_sentences(read_text(path), prose, keep_case)
    ]
    if not sentences:
        raise InputError(f"the texts have no words: {format_name_list(map(str, texts))}")
    arpa_text = estimate_arpa(sentences, (), order)
    if threshold:
        arpa_text = _prune_arpa(arpa_text, threshold)
    write_text(out, arpa_text)


def _prune_arpa(arpa_text: str, threshold: float) -> str:
    with discard_progress_bars():
        parser = prune.ArpaParser()
        (model,) = parser.loads(arpa_text)
        prune.prune(model, threshold, 1)
        arpa_text = parser.dumps(model)
    # kaldingram leaves the old count in the header when it prunes every n-gram of an order.
    for empty_order in re.findall(r"^\\(\d+)-grams:\n\n", arpa_text, re.MULTILINE):
        arpa_text = re.sub(
            rf"ngram {empty_order}=\d+", f"ngram {empty_order}=0", arpa_text, count=1
        )
    return arpa_text
