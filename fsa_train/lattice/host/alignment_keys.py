"""Alignment keys: integers that are equal for arcs that represent the same alignments.

Rescoring uses them to recognise paths that differ only in their route through the first-pass LM.
"""

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged
from fsa_train.jit.decorators import compile_inline_without_refcount, compile_kernel
from fsa_train.lattice.host.lexicon_trie import is_unit_start
from fsa_train.lattice.host.transfer import ArcWords, to_numpy

# This attribute of word lattices holds the result of `hash_units`. With an arc's times, it
# identifies the alignments that the arc sums, even if several tie for the best. It is stored in
# lattice files, so neither its name nor the hash function may change.
ALIGNMENT_KEYS = "alignment_keys"
EPSILON_KEY = -1  # the key of an arc with no frames, no words and no acoustic score


def compute_alignment_keys(fsa: Fsa, graph: CsrGraph, words: ArcWords) -> np.ndarray:
    """Compute the alignment key of each arc. The keys do not depend on the word ids.

    Args:
        fsa: Frame or word lattices with A arcs.
        graph, words: The same lattices, from `copy_arcs_to_host`.

    Returns:
        (A,) int64: `EPSILON_KEY`, or a key that is not negative.
    """
    start_frames = to_numpy(fsa.start.long())
    end_frames = to_numpy(fsa.end.long())
    classes = fsa.attributes.get("classes")
    if not isinstance(classes, Ragged):  # In a frame lattice, the class and the frame suffice.
        return (graph.labels + 1) * (end_frames.max(initial=0) + 1) + end_frames
    class_splits = to_numpy(classes.offsets)
    if ALIGNMENT_KEYS in fsa.attributes:
        class_hashes = to_numpy(getattr(fsa, ALIGNMENT_KEYS).long())
    else:
        class_hashes = _hash_rows(class_splits, to_numpy(classes.values.long()))
    # An arc with no alignment, as in other toolkits' SLF, is identified by the bits of its acoustic
    # score. Adding 0.0 turns -0.0 into 0.0.
    acoustic_scores = to_numpy(fsa.acoustic_scores).astype(np.float64) + 0.0
    has_classes = np.diff(class_splits) > 0
    identifiers = np.where(has_classes, class_hashes, acoustic_scores.view(np.int64))
    is_final_arc = graph.labels < 0
    rows = np.stack([identifiers, end_frames, is_final_arc], 1)
    keys = _hash_rows(rows.shape[1] * np.arange(len(rows) + 1), rows.ravel())
    has_frames = has_classes | (start_frames != end_frames)
    has_words = np.diff(words.row_splits) > 0
    is_epsilon = ~(has_frames | has_words | is_final_arc) & (acoustic_scores == 0)
    return np.where(is_epsilon, EPSILON_KEY, keys)


@compile_inline_without_refcount
def mix_hash(seed: int, value: int) -> int:
    """Return a 62-bit hash that combines the hash `seed` with `value`."""
    mixed = (seed + value + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 31) ^ seed) * 0x369DEA0F31A53F85
    return (mixed ^ (mixed >> 29)) & 0x3FFFFFFFFFFFFFFF


@compile_kernel
def hash_units(
    class_splits: np.ndarray, classes: np.ndarray, unit_start_types: np.ndarray
) -> np.ndarray:
    """Hash the unit sequence of each alignment, ignoring the durations of the units.

    Args:
        class_splits, classes: N alignments, as a ragged array with the class of each frame.
        unit_start_types: (C,) as in `Vocabulary`.

    Returns:
        (N,) int32: a hash of the classes that start a unit, and of the last class.
    """
    keys = np.empty(len(class_splits) - 1, np.int32)
    for row in range(len(keys)):
        key = 0
        previous_label = -1
        for index in range(class_splits[row], class_splits[row + 1]):
            label = classes[index]
            if is_unit_start(unit_start_types, label, previous_label):
                key = mix_hash(key, label)
            previous_label = label
        keys[row] = mix_hash(key, previous_label) & 0x7FFFFFFF
    return keys


@compile_kernel
def _hash_rows(row_splits: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (N,) a hash, which is not negative, of each of the N rows of a ragged array."""
    hashes = np.zeros(len(row_splits) - 1, np.int64)
    for row in range(len(hashes)):
        for index in range(row_splits[row], row_splits[row + 1]):
            hashes[row] = mix_hash(hashes[row], values[index])
    return hashes
