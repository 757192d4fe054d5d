"""Greedy CTC decoding, which reads words from each frame's best class without using a graph."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.text import is_unspaced
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.graphs.lang import Lang
from fsa_train.graphs.tokenizers import WORD_MARK
from fsa_train.lattice.arcs import get_utterance_indices, with_scores
from fsa_train.lattice.hypothesis import Hypothesis
from fsa_train.lattice.lattice import Lattice

# The greedy path outscores the search's best path by the sum of these margins. The relative one
# keeps the difference above the rounding error of large scores.
_ABSOLUTE_MARGIN = 0.01
_RELATIVE_MARGIN = 1e-5


class GreedyWord(NamedTuple):
    """A word or unit that covers the frames from `start` up to, but not including, `end`."""

    text: str
    start: int
    end: int


class _GreedyArc(NamedTuple):
    """An arc of a linear word lattice. `word_id` is 0 between words, and -1 on the final arc."""

    word_id: int
    start: int
    end: int
    acoustic_score: float
    lm_score: float


def can_decode_greedily(lang: Lang) -> bool:
    """Return whether a sequence of the Lang's classes can be converted to text without a graph."""
    return lang.topology == "ctc" and lang.lexicon.is_open_vocabulary


def find_greedy_words(lang: Lang, classes: list[int]) -> list[GreedyWord]:
    """Collapse a CTC class sequence into words.

    Args:
        lang: A Lang for which `can_decode_greedily` is true.
        classes: The class of each frame.

    Returns:
        The words in order, with their frame ranges.
    """
    lexicon = lang.lexicon
    assert lexicon.tokenizer is not None
    has_character_units = lexicon.tokenizer_kind == "characters"
    units_by_word: list[list[GreedyWord]] = [[]]
    end = 0
    for class_id, repeats in itertools.groupby(classes):
        start = end
        end += len(list(repeats))
        unit_id = lang.class_units[class_id]
        if unit_id in (0, lang.silence):
            continue
        symbol = lang.units[unit_id]
        if has_character_units:
            # In a script without spaces, each character is a word.
            starts_word = is_unspaced(symbol)
            ends_word = starts_word or symbol == WORD_MARK
        else:
            starts_word = symbol.startswith(WORD_MARK)
            ends_word = False
        if starts_word:
            units_by_word.append([])
        units_by_word[-1].append(GreedyWord(symbol, start, end))
        if ends_word:
            units_by_word.append([])

    words: list[GreedyWord] = []
    for units in filter(None, units_by_word):
        # A group of pieces can contain several words, in a script without spaces or around a dash.
        # Those words divide the group's frames equally.
        texts = lexicon.split_transcript(
            lexicon.tokenizer.join_units([unit.text for unit in units])
        )
        boundaries = np.linspace(units[0].start, units[-1].end, len(texts) + 1).astype(int).tolist()
        words += map(GreedyWord, map(lexicon.format_word, texts), boundaries, boundaries[1:])
    return words


def add_greedy_paths(lattice: Lattice, lang: Lang, scores: Tensor, lengths: Tensor) -> Lattice:
    """Make the greedy output the best path of each word lattice.

    If a lattice's best path has other words, the greedy path is added, with an LM score that makes
    it the best by a small margin. The other paths remain, so word confidences are low where the
    two outputs disagree.

    Args:
        lattice: B word lattices on the CPU.
        lang: A Lang for which `can_decode_greedily` is true.
        scores: (B, T, C) The scaled scores that the lattices were generated from.
        lengths: (B,) The number of frames of each utterance.

    Returns:
        B word lattices, whose symbol table is extended with the greedy output's new words.
    """
    word_symbols = lattice.word_symbols.make_extension()
    max_scores, best_classes = (values.cpu() for values in scores.max(2))
    paths = []
    arc_classes = []
    for index, best_path in enumerate(lattice.best_path()):
        length = int(lengths[index])
        classes = best_classes[index, :length].tolist()
        path = _make_greedy_path(
            find_greedy_words(lang, classes),
            max_scores[index, :length],
            best_path,
            lattice.scales[index].word_penalty,
            word_symbols,
        )
        paths.append(path)
        arc_classes += [classes[arc.start : arc.end] for arc in path]

    def make_lattice(fsa: Fsa) -> Lattice:
        fsa = fsa.replace(label_symbols=word_symbols, word_symbols=word_symbols)
        return dataclasses.replace(lattice, fsa=fsa)

    greedy_lattice = make_lattice(_make_linear_fsas(lattice, paths, arc_classes))
    # The infinite beam removes only the paths whose score is -inf.
    return make_lattice(lattice.fsa).union(greedy_lattice).prune(torch.inf)


def _make_greedy_path(
    words: list[GreedyWord],
    frame_scores: Tensor,
    best_path: Hypothesis,
    word_penalty: float,
    word_symbols: SymbolTable,
) -> list[_GreedyArc]:
    """Return the arcs of one utterance's greedy path, and add its words to `word_symbols`.

    Args:
        words: The greedy output.
        frame_scores: (T,) The score of each frame's best class.
        best_path: The best path of the utterance's lattice, which the result must outscore.
        word_penalty: The cost that the lattice gives to each word.
        word_symbols: The table that assigns the word ids.
    """
    frame_count = len(frame_scores)
    cumulative_scores = [0.0, *frame_scores.double().cumsum(0).tolist()]

    def make_arc(word_id: int, start: int, end: int) -> _GreedyArc:
        return _GreedyArc(word_id, start, end, cumulative_scores[end] - cumulative_scores[start], 0)

    arcs = []
    previous_end = 0
    for text, start, end in words:
        if previous_end < start:
            arcs.append(make_arc(0, previous_end, start))
        arcs.append(make_arc(word_symbols.add(text), start, end))
        previous_end = end
    if previous_end < frame_count:
        arcs.append(make_arc(0, previous_end, frame_count))

    if not best_path.score.isfinite():
        lm_score = 0.0
    elif " ".join(word.text for word in words) == best_path.text:
        lm_score = -np.inf  # The best path already has these words, so this path is to be pruned.
    else:
        best_score = float(best_path.score)
        target_score = best_score + _ABSOLUTE_MARGIN + _RELATIVE_MARGIN * abs(best_score)
        lm_score = target_score - cumulative_scores[-1] + word_penalty * len(words)
    return [*arcs, _GreedyArc(-1, frame_count, frame_count, 0, lm_score)]


def _make_linear_fsas(
    lattice: Lattice, paths: list[list[_GreedyArc]], arc_classes: list[list[int]]
) -> Fsa:
    """Return a stack of one linear FSA for each path, with the arc attributes of `lattice`.

    `arc_classes` has the class of each frame of each arc, for the arcs of all paths in order.
    """
    arc_counts = [len(path) for path in paths]
    columns = torch.tensor([arc for path in paths for arc in path], dtype=torch.float64).T
    labels, starts, ends = columns[:3].int().contiguous()
    acoustic_scores, lm_scores = columns[3:].to(lattice.scores.dtype).contiguous()
    src = torch.cat([torch.arange(count, dtype=torch.int32) for count in arc_counts])
    # Taking the arc index -1 gives an arc that has every attribute of the lattice, set to zero.
    fsa = lattice.fsa.take_arcs(torch.full((sum(arc_counts),), -1)).replace(
        src=src,
        dst=src + 1,
        labels=labels,
        arc_offsets=compute_host_row_splits(arc_counts),
        num_states=np.array(arc_counts) + 1,
    )
    word_penalties = lm_scores.new_tensor([scales.word_penalty for scales in lattice.scales])
    is_word_arc = labels > 0
    graph_scores = lm_scores - word_penalties[get_utterance_indices(fsa)] * is_word_arc
    return with_scores(
        fsa,
        acoustic_scores,
        graph_scores,
        classes=Ragged.from_lists(arc_classes),
        aux_labels=labels,
        start=starts,
        end=ends,
        lm_scores=lm_scores,
    )
