"""The trie of pronunciations with which `parse_paths` finds word boundaries."""

from typing import NamedTuple

import numpy as np

from fsa_train.jit.decorators import compile_inline, compile_inline_without_refcount

# These trie nodes always exist. The first three are the states of `make_word_transitions`, which
# accepts the units of an open-vocabulary word.
UNKNOWN_ROOT, UNKNOWN_INCOMPLETE, UNKNOWN_COMPLETE = range(3)
ROOT = 3  # between words
GAP = 4  # in a run of blanks between words
TRUNCATED = 5  # in the last word of a partial path, which the graph has not output
_RESERVED_NODE_COUNT = 6

# The values of `Vocabulary.unit_start_types`.
STARTS_NEVER, STARTS_AFTER_OTHER_CLASS, STARTS_ALWAYS = range(3)


class Vocabulary(NamedTuple):
    """The C classes, U units and P pronunciations with which paths are parsed, and the options.

    To align phones, each unit is given as a word whose pronunciation is that unit.

    Attributes:
        class_units: (C,) the unit of each class, or 0 for the blank.
        unit_start_types: (C,) whether a frame of each class starts a unit: never, only after a
            frame of another class, or always.
        row_splits, units: (P + 1,) and (L,): the pronunciations, as a ragged array of unit ids.
        words: (P,) the word of each pronunciation, or 0 for silence, which no graph outputs.
        unknown_transitions: (3, U + 1) from `make_word_transitions`, or zeros.
        unknown_word: The id that the graph outputs for any open-vocabulary word, or 0.
        optional_final_unit: The word delimiter that the last word of a path can omit, or 0.
        checks_words: Whether the parsed words must equal the words that the graph outputs.
        merges_blanks: Whether blanks belong to the preceding word instead of to a gap.
        outputs_on_last_unit: Whether the graph is known to output each word where its last unit
            starts.
    """

    class_units: np.ndarray
    unit_start_types: np.ndarray
    row_splits: np.ndarray
    units: np.ndarray
    words: np.ndarray
    unknown_transitions: np.ndarray
    unknown_word: int
    optional_final_unit: int
    checks_words: bool
    merges_blanks: bool
    outputs_on_last_unit: bool = False


@compile_inline_without_refcount
def is_unit_start(unit_start_types: np.ndarray, label: int, previous_label: int) -> bool:
    """Return whether a frame of class `label` starts a unit, after one of `previous_label`."""
    # A change of class promotes STARTS_AFTER_OTHER_CLASS to STARTS_ALWAYS, with no branch.
    return unit_start_types[label] + (label != previous_label) >= STARTS_ALWAYS


@compile_inline
def build_trie(
    vocabulary: Vocabulary,
) -> tuple[dict[int, int], list[int], list[tuple[int, int]], list[bool]]:
    """Build the trie of the pronunciations. The words that end at a node form a linked list.

    Returns:
        The children, with the key `node * (U + 1) + unit`; for each node, its first list entry or
        -1; the list entries, each a word and the next entry or -1; and for each node, whether a
        word can continue from it.
    """
    transitions = vocabulary.unknown_transitions
    unit_count = transitions.shape[1]
    children = {-1: 0}
    word_entries = [(0, -1), (vocabulary.unknown_word, -1)]
    first_entries = [-1] * _RESERVED_NODE_COUNT
    first_entries[GAP] = 0
    first_entries[UNKNOWN_COMPLETE] = 1
    can_continue = [True] * _RESERVED_NODE_COUNT
    can_continue[UNKNOWN_COMPLETE] = bool(transitions[UNKNOWN_COMPLETE].any())
    for node in range(len(transitions)):
        for unit in range(unit_count):
            if transitions[node, unit]:
                children[node * unit_count + unit] = transitions[node, unit]
    row_splits = vocabulary.row_splits
    for index, word in enumerate(vocabulary.words):
        node = ROOT
        for unit in vocabulary.units[row_splits[index] : row_splits[index + 1]]:
            can_continue[node] = True
            node = children.setdefault(node * unit_count + unit, len(first_entries))
            if node == len(first_entries):
                first_entries.append(-1)
                can_continue.append(False)
        word_entries.append((word, first_entries[node]))
        first_entries[node] = len(word_entries) - 1
    return children, first_entries, word_entries, can_continue


@compile_inline
def find_child(children: dict[int, int], key: int) -> int:
    """Return the trie node with this key in the `children` of `build_trie`, or -1."""
    child = children.get(key)
    return -1 if child is None else child + 0  # numba unwraps an optional only in arithmetic.
