"""Hypotheses, which are paths through a graph or a lattice, and their word errors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import kaldialign
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.common.text import get_word_key, split_words
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged
from fsa_train.fsa.symbols import HashedId


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """One path through a graph or a lattice: a word sequence and its alignment.

    Attributes:
        score: A scalar tensor with the sum of the path's acoustic and graph scores. It is
            differentiable, and is -inf if there is no path.
        labels: The class of each frame.
        words: The word ids, without epsilons.
        text: The words separated by spaces, or None if the graph has no word table.
        partial: Whether the path ends before the graph's final state.
        arcs: (N,) the indices of the path's arcs in the graph or lattice that it came from.
    """

    score: Tensor
    labels: list[int]
    words: list[int]
    text: str | None = None
    partial: bool = False
    arcs: Tensor | None = field(default=None, repr=False)


def make_hypotheses(
    fsa: Fsa, paths: Ragged, scores: Tensor, partial: Sequence[bool] | None = None
) -> list[Hypothesis]:
    """Make a hypothesis of each of N paths.

    Args:
        fsa: The graphs or lattices that the paths go through.
        paths: N rows of arc indices into `fsa`.
        scores: (N,) the score of each path.
        partial: Whether each path is partial. By default, none is.

    Returns:
        N hypotheses.
    """
    required_attributes = {
        name: column for name, column in fsa.attributes.items() if name in ("aux_labels", "classes")
    }
    path_arcs = fsa.replace(attributes=required_attributes).take_arcs(paths.values)
    classes = path_arcs.attributes.get("classes")
    if not isinstance(classes, Ragged):  # In a graph or a frame lattice, the labels are classes.
        classes = Ragged.from_mask(path_arcs.labels, path_arcs.labels >= 0)
    labels = classes.merge_rows(paths.offsets).tolist()
    words = path_arcs.get_arc_words().merge_rows(paths.offsets).tolist()
    table = fsa.word_symbols if fsa.aux_labels is not None else None
    texts = [None if table is None else " ".join(table.get_symbols(ids)) for ids in words]
    arc_indices = paths.values.split(paths.offsets.diff().tolist())
    partial = partial or [False] * len(paths)
    return list(map(Hypothesis, scores, labels, words, texts, partial, arc_indices))


def get_word_symbols(hypothesis: Hypothesis) -> list[str]:
    """Return the words of `hypothesis.text`, or an empty list if it has no text."""
    return hypothesis.text.split(" ") if hypothesis.text else []


type Words = Hypothesis | str | Sequence[int] | Sequence[str] | Tensor


def edit_distance(hypotheses: Sequence[Words], references: Sequence[Words]) -> Tensor:
    """Count the word errors (substitutions, insertions and deletions) of each hypothesis.

    Each word sequence can be a `Hypothesis`, a string, a list of words, or a list or tensor of word
    ids. A comparison with a string or a list of words ignores case and punctuation.

    Args:
        hypotheses: N word sequences.
        references: N word sequences, or one that serves for all the hypotheses.

    Returns:
        (N,) int64, on the CPU: the Levenshtein distance of each hypothesis from its reference.

    Raises:
        InputError: An argument is a string, the numbers of sequences differ, or one sequence of a
            pair has only words and the other only word ids.
    """
    if isinstance(hypotheses, str) or isinstance(references, str):
        raise InputError("hypotheses and references must be lists of word sequences, not strings")
    if len(references) not in (1, len(hypotheses)):
        raise InputError(
            f"len(references) is {len(references)}, but {len(hypotheses)} hypotheses need "
            "as many references, or one"
        )

    @functools.cache  # Sampled hypotheses often repeat.
    def count_errors(hypothesis: tuple[object, ...], reference: tuple[object, ...]) -> int:
        if not reference:
            return len(hypothesis)
        if hypothesis and isinstance(hypothesis[0], str) != isinstance(reference[0], str):
            raise InputError(
                "edit_distance cannot compare words with word ids: a hypothesis starts with "
                f"{hypothesis[0]!r}, and its reference with {reference[0]!r}"
            )
        return kaldialign.edit_distance(reference, hypothesis)["total"]

    if len(references) == 1:
        references = list(references) * len(hypotheses)
    error_counts = [
        count_errors(_get_word_keys(hypothesis, reference), _get_word_keys(reference, hypothesis))
        for hypothesis, reference in zip(hypotheses, references, strict=True)
    ]
    return torch.tensor(error_counts, dtype=torch.int64)


def _get_word_keys(words: Words, other: Words) -> tuple[object, ...]:
    """Return `words` as the strings or ids with which to compare it to `other`.

    A `Hypothesis` is compared by its text if `other` has text too, as their word tables may differ.
    """
    if isinstance(words, Hypothesis):
        if isinstance(other, Hypothesis) and None not in (words.text, other.text):
            return tuple(get_word_symbols(words))
        if words.text is None or not isinstance(other, Sequence):
            return tuple(words.words)
        if not all(isinstance(word, str) for word in other):
            if hashed_ids := {id.symbol: id for id in other if type(id) is HashedId}:
                return tuple(map(hashed_ids.get, get_word_symbols(words), words.words))
            return tuple(words.words)
        words = words.text
    if isinstance(words, str):
        words = split_words(words)
    word_list = words.tolist() if isinstance(words, Tensor) else words
    return tuple(get_word_key(word) if isinstance(word, str) else word for word in word_list)
