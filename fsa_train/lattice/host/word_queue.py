"""Matching the words that the parser finds with the words that the graph outputs.

Either side can be some words in front of the other. Those pending words form a queue, which is
interned as an integer id. A signed id is positive if the graph has output words that the parser has
not ended yet, negative if the parser has ended words that the graph has not output yet, and 0 if no
word is pending.
"""

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.jit.decorators import compile_inline
from fsa_train.lattice.host.transfer import ArcWords, get_state_range

MAX_LOOKAHEAD = 6  # The parser can end this many words before the graph outputs them.
MISMATCH = 2**62  # the queue id after the two sides give different words
GRAPH_SIDE = 1
PARSER_SIDE = -1
END_OF_PATH_BIT = 1

# A queue is the id of the queue without its newest word, that word, its oldest word and its length.
type Queue = tuple[int, int, int, int]


@compile_inline
def push_word(
    queues: list[Queue], queue_ids: dict[tuple[int, int], int], queue: int, word: int, side: int
) -> int:
    """Update a queue for a word from one side, which is either appended or matched.

    Args:
        queues: The interned queues, by id. New ones are appended.
        queue_ids: The id of each queue, by its first two fields. New ones are added.
        queue: The signed id of the current queue.
        word: The word id.
        side: `GRAPH_SIDE` or `PARSER_SIDE`.

    Returns:
        The signed id of the new queue, or `MISMATCH`.
    """
    if queue * side >= 0:
        return side * _append_word(queues, queue_ids, abs(queue), word)
    _, _, oldest_word, length = queues[abs(queue)]
    if oldest_word != word:
        return MISMATCH
    if length == 1:
        return 0
    remaining_words = np.empty(length - 1, np.int64)
    queue = abs(queue)
    for index in range(length - 2, -1, -1):
        queue, remaining_words[index], _, _ = queues[queue]
    new_queue = 0
    for remaining_word in remaining_words:
        new_queue = _append_word(queues, queue_ids, new_queue, int(remaining_word))
    return -side * new_queue


@compile_inline
def _append_word(
    queues: list[Queue], queue_ids: dict[tuple[int, int], int], queue: int, word: int
) -> int:
    """Return the id of the queue with unsigned id `queue`, followed by `word`."""
    new_queue = queue_ids.setdefault((queue, word), len(queues))
    if new_queue == len(queues):
        _, _, oldest_word, length = queues[queue]
        queues.append((queue, word, oldest_word if queue else word, length + 1))
    return new_queue


@compile_inline
def get_word_bit(word: int) -> np.uint64:
    """Return the bit of `word` in a lookahead mask. Several words share each bit."""
    return np.uint64(1) << np.uint64(1 + word % 63)


@compile_inline
def compute_lookahead_masks(graph: CsrGraph, words: ArcWords) -> np.ndarray:
    """Compute which words can follow each state, so that the parser can reject the others early.

    Entry (s, k) is the union, over the arcs out of s, of the bit of the arc's word k or, if it has
    only n <= k words, of entry (dst, k - n). Entry (final state, 0) is `END_OF_PATH_BIT`.

    Args:
        graph, words: Lattices with S states.

    Returns:
        (S, MAX_LOOKAHEAD) uint64: a mask of the words that can be output first after each state,
        one of those that can be output second, and so on.
    """
    masks = np.zeros((len(graph.row_splits) - 1, MAX_LOOKAHEAD), np.uint64)
    for lattice in range(len(graph.starts)):
        _, end = get_state_range(graph, lattice)
        masks[end - 1, 0] = END_OF_PATH_BIT
    for state in range(len(masks) - 1, -1, -1):
        for arc in range(graph.row_splits[state], graph.row_splits[state + 1]):
            first_word = words.row_splits[arc]
            word_count = words.row_splits[arc + 1] - first_word
            for position in range(MAX_LOOKAHEAD):
                if position < word_count:
                    masks[state, position] |= get_word_bit(words.ids[first_word + position])
                else:
                    masks[state, position] |= masks[graph.dst[arc], position - word_count]
    return masks
