"""Back-off n-gram models: parsing the ARPA format, and building a model's graph (Kaldi's G).

The history of an n-gram is all its words but the last.
"""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike, read_text
from fsa_train.common.text import split_fields
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.ragged import compute_host_row_splits

SENTENCE_START = "<s>"
SENTENCE_END = "</s>"

# Maps each n-gram to its log-probability and its back-off weight, as natural logarithms.
type Ngrams = dict[tuple[str, ...], tuple[float, float]]

# A preamble may quote the `\data\` marker, so the real one is recognized by the count after it.
_DATA_MARKER = re.compile(r"^\s*\\data\\\s+(?=ngram\s+1\s*=\s*\d)", re.IGNORECASE | re.MULTILINE)
_COUNT_LINE = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)", re.IGNORECASE)
_SECTION_LINE = re.compile(r"\\(\d+)-grams:", re.IGNORECASE)
_BINARY_FORMATS = {b"mmap lm http://kheafield.com": "KenLM", b"Trie Language Model": "CMU Sphinx"}


def read_arpa(path: PathLike) -> Ngrams:
    """Read the ARPA file at `path`, which is gzipped if its name ends in `.gz`.

    Raises:
        InputError: The file is unreadable, malformed or truncated, or is a binary model.
    """
    # read_text reports an unreadable file. A pipe can be read only once, so it is not probed.
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with open(path, "rb") as file:
                header = file.read(64)
            for magic, toolkit in _BINARY_FORMATS.items():
                if header.startswith(magic):
                    raise InputError(
                        f"{path}: this is a {toolkit} binary model; give the ARPA file that it "
                        "was built from"
                    )
    return parse_arpa(read_text(path), str(path))


def parse_arpa(text: str, source_name: str) -> Ngrams:
    """Parse a model in ARPA format, converting its base-10 logarithms to natural ones.

    Args:
        text: The contents of an ARPA file.
        source_name: Identifies the text in error messages, as its path does.

    Raises:
        InputError: The text is malformed, or has fewer n-grams than its header declares.
    """
    data_marker = _DATA_MARKER.search(text)
    if data_marker is None:
        raise InputError(
            f"{source_name}: not an ARPA model: no \\data\\ line followed by 'ngram 1=N'"
        )
    first_line_number = 1 + text.count("\n", 0, data_marker.end())
    ngrams: Ngrams = {}
    declared_counts = {}
    parsed_counts = {}
    order = 0  # The order of the current section, or 0 in the header.
    lines = text[data_marker.end() :].split("\n")
    for line_number, raw_line in enumerate(lines, first_line_number):
        line = raw_line.strip()
        if not line:
            continue
        try:
            if line.lower() == "\\end\\":
                break
            if line[0] == "\\" and (section_match := _SECTION_LINE.fullmatch(line)):
                order = int(section_match[1])
                parsed_counts[order] = 0
            elif order:
                # The unstripped line is parsed, because a word may end in a non-ASCII space.
                words, weights = _parse_ngram(raw_line, order)
                if words in ngrams:
                    raise ValueError(f"{' '.join(words)!r} is listed twice")
                ngrams[words] = weights
                parsed_counts[order] += 1
            elif count_match := _COUNT_LINE.fullmatch(line):
                declared_counts[int(count_match[1])] = int(count_match[2])
            else:
                raise ValueError(f"expected 'ngram N=COUNT' or '\\1-grams:', not {line!r}")
        except ValueError as error:
            raise InputError(f"{source_name}:{line_number}: {error}") from None
    for order, declared_count in declared_counts.items():
        parsed_count = parsed_counts.get(order, 0)
        if parsed_count < declared_count:
            raise InputError(
                f"{source_name}: has {parsed_count} of the {declared_count} {order}-grams that its "
                "header declares; the file may be truncated"
            )
    return ngrams


def _parse_ngram(line: str, order: int) -> tuple[tuple[str, ...], tuple[float, float]]:
    """Return the words of one n-gram line, and its log-probability and back-off weight."""
    fields = split_fields(line)
    backoff_fields = fields[order + 1 :] or ["0"]
    try:
        # Unpacking also raises ValueError if the line has surplus fields.
        score, backoff = map(float, [fields[0], *backoff_fields])
    except ValueError:
        score = backoff = math.nan
    if len(fields) <= order or not (score < math.inf and backoff < math.inf):
        raise ValueError(
            f"expected LOG10-PROBABILITY, {order} word(s), [BACK-OFF], not {line.strip()!r}"
        )
    words = tuple(
        word.lower() if word in ("<S>", "</S>") else word for word in fields[1 : order + 1]
    )
    return words, (score * math.log(10), backoff * math.log(10))


def make_ngram_graph(ngrams: Ngrams, find_label: Callable[[str], int | None]) -> CsrGraph:
    """Build the graph of a model, with a state for each history and an epsilon arc to back off.

    Args:
        ngrams: The model.
        find_label: Returns the label of a word, or None to omit the n-grams that contain it.

    Returns:
        One graph whose rows are sorted by label. States are in order of history length, so state 0
        is the empty history. The start state is the history `<s>`, and `</s>` is a final weight.
    """
    vocabulary = dict.fromkeys(word for ngram in ngrams for word in ngram)
    labels = {word: find_label(word) for word in vocabulary}
    labels |= {SENTENCE_START: 0, SENTENCE_END: -1}
    arc_ngrams = [
        ngram
        for ngram in ngrams
        if ngram[-1] != SENTENCE_START
        and SENTENCE_END not in ngram[:-1]
        and all(labels[word] is not None for word in ngram)
    ]
    start_history = (SENTENCE_START,)
    histories = sorted(
        dict.fromkeys([(), start_history, *(ngram[:-1] for ngram in arc_ngrams)]), key=len
    )
    states = {history: state for state, history in enumerate(histories)}
    max_history_length = max(map(len, ngrams), default=1) - 1

    def get_backoff_weight(history: tuple[str, ...]) -> float:
        if history in ngrams and len(history) <= max_history_length:
            return ngrams[history][1]
        return 0.0

    def find_destination(history: tuple[str, ...], score: float) -> tuple[int, float]:
        """Return the state and score of an arc into `history`.

        A history that no n-gram continues has no state, so the arc backs off from it at once.
        """
        while history not in states:
            score += get_backoff_weight(history)
            history = history[1:]
        return states[history], score

    arcs = []
    for history in histories[1:]:
        dst_state, score = find_destination(history[1:], get_backoff_weight(history))
        arcs.append((states[history], 0, dst_state, score))
    for ngram in arc_ngrams:
        label = labels[ngram[-1]]
        assert label is not None
        score = ngrams[ngram][0]
        dst_state = 0  # A final weight has no destination.
        if label >= 0:
            dst_state, score = find_destination(ngram, score)
        arcs.append((states[ngram[:-1]], label, dst_state, score))
    arcs.sort()
    src, arc_labels, dst, scores = map(np.array, zip(*arcs, strict=True))
    row_splits = compute_host_row_splits(np.bincount(src, minlength=len(states)))
    return CsrGraph(np.array([states[start_history]]), row_splits, dst, arc_labels, scores)
