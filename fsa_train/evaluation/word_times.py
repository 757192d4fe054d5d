"""Words and phones with their times, and writers for CTM files and Praat TextGrids."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fsa_train.common.files import write_atomically, write_text
from fsa_train.lattice.host.confusion_network import ConfusionNetwork
from fsa_train.lattice.hypothesis import Hypothesis
from fsa_train.lattice.lattice import Lattice


class TimedWord(NamedTuple):
    """A word or phone, and its interval.

    Attributes:
        text: Its symbol.
        start: Its start, in seconds from the start of the utterance.
        end: Its end, in seconds from the start of the utterance.
        confidence: Its posterior probability, or None if that was not computed.
    """

    text: str
    start: float
    end: float
    confidence: float | None = None


def get_path_word_times(lattice: Lattice, path: Hypothesis) -> list[TimedWord]:
    """Return the label and interval of each arc of `path` that has a symbol.

    Args:
        lattice: A word-aligned or phone-aligned lattice.
        path: A path through `lattice`.
    """
    labels = lattice.labels[path.arcs].tolist()
    start_frames = lattice.start[path.arcs].tolist()
    end_frames = lattice.end[path.arcs].tolist()
    frame_shift = lattice.frame_shift
    symbols = lattice.label_symbols
    return [
        TimedWord(symbols[label], start_frame * frame_shift, end_frame * frame_shift)
        for label, start_frame, end_frame in zip(labels, start_frames, end_frames, strict=True)
        if label > 0
    ]


def get_network_word_times(network: ConfusionNetwork, frame_shift: float) -> list[TimedWord]:
    """Return the hypothesis words of a confusion network, with their times and posteriors.

    The network's times are means, which can overlap, so each word's start is clamped to the end of
    the previous word.

    Args:
        network: The confusion network of one utterance.
        frame_shift: The duration of a frame, in seconds.
    """
    timed_words = []
    previous_end = 0.0
    for word_id, posterior, start_frame, end_frame in network.best_choices:
        start = max(start_frame * frame_shift, previous_end)
        end = max(end_frame * frame_shift, start)
        timed_words.append(TimedWord(get_word_symbol(word_id, network), start, end, posterior))
        previous_end = end
    return timed_words


def get_word_symbol(word_id: int, network: ConfusionNetwork) -> str:
    """Return the symbol of `word_id`, or its digits if the network has no symbol table."""
    return str(word_id) if network.table is None else network.table[word_id]


def write_ctm(path: Path, words_by_id: Mapping[str, Sequence[TimedWord]]) -> None:
    """Write a line `ID 1 START DURATION WORD [CONFIDENCE]` for each word, in order of id."""
    lines = []
    for utterance_id in sorted(words_by_id):
        for text, start, end, confidence in words_by_id[utterance_id]:
            confidence_field = "" if confidence is None else f" {confidence:.3f}"
            times = f"{start:.3f} {end - start:.3f}"
            lines.append(f"{utterance_id} 1 {times} {text}{confidence_field}\n")
    write_text(path, "".join(lines))


def write_textgrid(path: Path, duration: float, tiers: Mapping[str, Sequence[TimedWord]]) -> None:
    """Write a TextGrid with one interval tier for each entry of `tiers`.

    Args:
        path: The output file.
        duration: The duration of the audio in seconds. It is extended if a word ends later.
        tiers: The words or phones by tier name.
    """
    from praatio import textgrid

    grid = textgrid.Textgrid()
    duration = max([duration, *(word.end for words in tiers.values() for word in words)])
    for name, words in tiers.items():
        entries = [
            (round(word.start, 6), min(round(word.end, 6), duration), word.text) for word in words
        ]
        grid.addTier(textgrid.IntervalTier(name, entries, 0, duration))
    with write_atomically(path) as temporary_path:
        grid.save(str(temporary_path), "long_textgrid", includeBlankSpaces=True)
