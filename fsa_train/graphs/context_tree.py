"""Decision-tree tying of left biphones (Young, Odell and Woodland, 1994).

Each class of a context-independent unit is the root of a tree. Leaves are split greedily, by the
gain in the likelihood of aligned frames under one diagonal Gaussian for each HMM state. A question
asks for a cluster of left units, or for the position in the word.

U is the number of units, and L that of labels: U, or 2 U with `mark_word_ends`. The statistics of
a set of frames are 1 + 2 D numbers: their count, their sum and the sum of their squares.
"""

import heapq
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# The states of the alignment's three-state HMMs that each class of a unit models, by topology.
STATES_BY_TOPOLOGY = {"ctc": [[0, 1, 2]], "chain": [[0], [1, 2]], "hmm": [[0], [1], [2]]}
_MIN_LEAF_FRAMES = 100
_MIN_GAIN = 200.0  # In nats. Splitting frames at random gains about D.
_RELATIVE_VARIANCE_FLOOR = 0.01


class _Split(NamedTuple):
    """The best split of a leaf. The order of the fields is that of the priority queue."""

    negative_gain: float
    leaf: int
    question: int


class _Leaf(NamedTuple):
    """A set of contexts of one class of `unit`. A context is an index into a row of questions.

    Attributes:
        unit: The unit.
        root: The index of the class among those of a context-independent unit.
        contexts: All contexts of the leaf.
        seen_contexts: (N,) those that have frames.
        statistics: (N, K, 1 + 2 D) their statistics, for the root's K HMM states.
    """

    unit: int
    root: int
    contexts: np.ndarray
    seen_contexts: np.ndarray
    statistics: np.ndarray


def build_context_trees(
    statistics_by_biphone: Mapping[tuple[int, int], np.ndarray],
    unit_count: int,
    word_position: bool,
    silence: int,
    topology: str,
    max_leaf_count: int,
) -> np.ndarray:
    """Grow the trees until they have `max_leaf_count` leaves, or no split is supported by the data.

    Args:
        statistics_by_biphone: (3, 1 + 2 D) statistics for each pair of a left label and a label
            that was aligned. There must be at least one. The left label is 0 at the start.
        unit_count: U.
        word_position: Whether the labels mark the ends of words.
        silence: The silence unit, which stays context-independent, or 0 for none.
        topology: The name of the topology, whose units have R classes each.
        max_leaf_count: The maximum number of leaves, at least U R.

    Returns:
        (L + 1, L, R) the leaf for each left label, label from 1, and root. The leaves are numbered
        from 0 in order of unit and root.
    """
    label_count = unit_count * (2 if word_position else 1)
    left_labels, labels = np.array(list(statistics_by_biphone)).T
    statistics = np.stack(list(statistics_by_biphone.values()))
    is_word_end, unit_indices = np.divmod(labels - 1, unit_count)
    contexts = is_word_end * (label_count + 1) + left_labels
    _, global_variances = _compute_counts_and_variances(statistics.sum((0, 1)))
    variance_floor = np.maximum(_RELATIVE_VARIANCE_FLOOR * global_variances, 1e-10)
    unit_statistics = np.zeros((unit_count, *statistics.shape[1:]))
    np.add.at(unit_statistics, unit_indices, statistics)
    questions = _make_questions(unit_statistics, variance_floor, word_position, silence)

    leaves: dict[int, _Leaf] = {}
    leaf_ids = itertools.count()
    queue: list[_Split] = []

    def add_leaf(leaf: _Leaf) -> None:
        leaf_id = next(leaf_ids)
        leaves[leaf_id] = leaf
        if leaf.unit != silence and len(leaf.seen_contexts) > 1:
            gains = _compute_gains(
                questions[:, leaf.seen_contexts], leaf.statistics, variance_floor
            )
            if gains.max() >= _MIN_GAIN:
                heapq.heappush(queue, _Split(-gains.max(), leaf_id, int(gains.argmax())))

    all_contexts = np.arange(questions.shape[1])
    root_states = STATES_BY_TOPOLOGY[topology]
    for unit in range(1, unit_count + 1):
        rows = unit_indices == unit - 1
        for root, states in enumerate(root_states):
            add_leaf(_Leaf(unit, root, all_contexts, contexts[rows], statistics[rows][:, states]))
    while queue and len(leaves) < max_leaf_count:
        split = heapq.heappop(queue)
        parent = leaves.pop(split.leaf)
        for answers in (questions[split.question], ~questions[split.question]):
            rows = answers[parent.seen_contexts]
            add_leaf(
                parent._replace(
                    contexts=parent.contexts[answers[parent.contexts]],
                    seen_contexts=parent.seen_contexts[rows],
                    statistics=parent.statistics[rows],
                )
            )

    table = np.empty((label_count + 1, label_count, len(root_states)), np.int32)
    for index, leaf in enumerate(sorted(leaves.values(), key=lambda leaf: (leaf.unit, leaf.root))):
        is_word_end, left_labels = np.divmod(leaf.contexts, label_count + 1)
        table[left_labels, is_word_end * unit_count + leaf.unit - 1, leaf.root] = index
    return table


def _make_questions(
    unit_statistics: np.ndarray, variance_floor: np.ndarray, word_position: bool, silence: int
) -> np.ndarray:
    """Return (Q, contexts) the answer to each question in each context.

    A context is the left label, plus L + 1 if the unit ends a word. `unit_statistics` is
    (U, 3, 1 + 2 D). Units are clustered by their last state, which is next to the following unit,
    and again by their middle state.
    """
    unit_count = len(unit_statistics)
    clusters = np.concatenate(
        [_cluster_units(unit_statistics[:, state], variance_floor) for state in (2, 1)]
    )
    # The start of an utterance resembles a silence.
    start_column = clusters[:, silence - 1] if silence else np.zeros(len(clusters), bool)
    is_start = np.arange(unit_count + 1) == 0
    questions = np.vstack([np.column_stack([start_column, clusters]), is_start])
    if not word_position:
        return questions
    left_labels = np.arange(2 * unit_count + 1)
    begins_word = (left_labels > unit_count) | (left_labels == 0) | (left_labels == silence)
    questions = np.vstack([np.hstack([questions, questions[:, 1:]]), begins_word])
    ends_word = np.repeat([False, True], len(left_labels))
    return np.vstack([np.tile(questions, 2), ends_word])


def _cluster_units(statistics: np.ndarray, variance_floor: np.ndarray) -> np.ndarray:
    """Cluster units bottom-up by their `statistics` (U, 1 + 2 D), with the least loss per merge.

    Returns:
        (2 U - 1, U) whether each cluster of the hierarchy, with the single units, has each unit.
    """
    statistics = statistics.copy()
    unit_count = len(statistics)
    members = np.eye(unit_count, dtype=bool)
    clusters = list(members.copy())
    is_active = np.ones(unit_count, bool)
    likelihoods = _compute_likelihoods(statistics, variance_floor)
    losses = np.empty((unit_count, unit_count))

    def update_losses(index: int) -> None:
        merged = _compute_likelihoods(statistics + statistics[index], variance_floor)
        row = np.where(is_active, likelihoods + likelihoods[index] - merged, np.inf)
        row[index] = np.inf
        losses[index] = losses[:, index] = row

    for index in range(unit_count):
        update_losses(index)
    for _ in range(unit_count - 1):
        kept, removed = divmod(int(losses.argmin()), unit_count)
        statistics[kept] += statistics[removed]
        likelihoods[kept] = _compute_likelihoods(statistics[kept], variance_floor)
        members[kept] |= members[removed]
        clusters.append(members[kept].copy())
        is_active[removed] = False
        losses[removed] = losses[:, removed] = np.inf
        update_losses(kept)
    return np.array(clusters)


def _compute_gains(
    answers: np.ndarray, statistics: np.ndarray, variance_floor: np.ndarray
) -> np.ndarray:
    """Return (Q,) the gain of splitting N contexts by each row of `answers` (Q, N).

    `statistics` is (N, K, 1 + 2 D). A split that leaves too few frames on a side gains -inf.
    """
    total = statistics.sum(0)
    yes_statistics = np.tensordot(answers.astype(float), statistics, 1)
    sides = np.stack([yes_statistics, total - yes_statistics])
    gains = _compute_likelihoods(sides, variance_floor).sum((0, 2))
    gains -= _compute_likelihoods(total, variance_floor).sum()
    return np.where(sides[..., 0].sum(2).min(0) >= _MIN_LEAF_FRAMES, gains, -np.inf)


def _compute_counts_and_variances(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts (...) and the variances (..., D) for `statistics` (..., 1 + 2 D)."""
    counts = statistics[..., 0]
    means, mean_squares = np.split(statistics[..., 1:] / np.maximum(counts, 1)[..., None], 2, -1)
    return counts, mean_squares - means**2


def _compute_likelihoods(statistics: np.ndarray, variance_floor: np.ndarray) -> np.ndarray:
    """Return the log-likelihood (...) of each set of frames, up to a constant for each frame."""
    counts, variances = _compute_counts_and_variances(statistics)
    return -0.5 * counts * np.log(np.maximum(variances, variance_floor)).sum(-1)
