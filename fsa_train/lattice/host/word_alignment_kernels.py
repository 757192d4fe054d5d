"""Parsing the paths of frame lattices into segments: words, or gaps between words.

A graph can output a word before, during or after its units, so its output labels do not give the
word boundaries. Instead, a word can end wherever the units since the last boundary are one of its
pronunciations, and a parse is valid if the graph outputs the same words in the same order.
"""

from typing import NamedTuple

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.jit.decorators import compile_inline, compile_kernel
from fsa_train.jit.hash_table import compute_hash_bucket
from fsa_train.lattice.host.lexicon_trie import (
    GAP,
    ROOT,
    TRUNCATED,
    UNKNOWN_ROOT,
    Vocabulary,
    build_trie,
    find_child,
    is_unit_start,
)
from fsa_train.lattice.host.transfer import ArcWords, get_state_range
from fsa_train.lattice.host.word_queue import (
    END_OF_PATH_BIT,
    GRAPH_SIDE,
    MAX_LOOKAHEAD,
    MISMATCH,
    PARSER_SIDE,
    compute_lookahead_masks,
    get_word_bit,
    push_word,
)

NO_ARC = -1
EDGE_SRC, EDGE_DST, EDGE_ARC, EDGE_WORD = range(4)  # the rows of `Parse.edges`
_MIN_BUCKET_COUNT = 1 << 14
# A node has one of these instead of a previous class at either end of a path, or after a word that
# the end of a partial path truncates.
_NO_CLASS = -1
_AFTER_TRUNCATION = -2


class Parse(NamedTuple):
    """The valid parses of B lattices, as N nodes in topological order and E edges between them.

    A node is a lattice state together with the parser's state. A boundary node is one between two
    segments. An edge either follows an arc of the lattice, or ends a segment.

    Attributes:
        node_offsets: (B + 1,) each lattice's start node. Its last node is its final node.
        origins: (N,) the boundary node at which each node's segment began. A boundary node is its
            own origin.
        edges: (4, E) each edge's source node, in ascending order; its destination node; its arc, or
            `NO_ARC` if it ends a segment; and that segment's word. The word is 0 for a gap or an
            arc, and -1 for a final arc.
    """

    node_offsets: np.ndarray
    origins: np.ndarray
    edges: np.ndarray


@compile_inline
def _find_trailing_states(graph: CsrGraph, class_units: np.ndarray) -> np.ndarray:
    """Return (S,) whether each state can reach the final state through blanks alone."""
    is_trailing = np.zeros(len(graph.row_splits) - 1, np.bool_)
    for state in range(len(is_trailing) - 1, -1, -1):
        for arc in range(graph.row_splits[state], graph.row_splits[state + 1]):
            label = graph.labels[arc]
            if label < 0 or (class_units[label] == 0 and is_trailing[graph.dst[arc]]):
                is_trailing[state] = True
    return is_trailing


@compile_kernel
def parse_paths(
    graph: CsrGraph, words: ArcWords, vocabulary: Vocabulary, partial: np.ndarray
) -> Parse:
    """Parse every path of the lattices, visiting their states in topological order.

    A node is a tuple (trie node, word queue, previous class, origin, state). An arc pushes its
    words to the queue and, if it starts a unit, moves to a child in the trie. Where a pronunciation
    is complete, an edge with no arc pushes that word to the queue, and returns to the trie's root.

    Args:
        graph, words: B frame lattices.
        vocabulary: The pronunciations and options.
        partial: (B,) whether each lattice's paths can end within a word.

    Returns:
        The parses, with only the edges that are on a complete one.
    """
    starts, row_splits, dst, labels, _ = graph
    word_splits, word_ids = words
    class_units = vocabulary.class_units
    unit_start_types = vocabulary.unit_start_types
    unknown_word = vocabulary.unknown_word
    final_unit = vocabulary.optional_final_unit
    checks_words = vocabulary.checks_words
    merges_blanks = vocabulary.merges_blanks
    outputs_on_last_unit = vocabulary.outputs_on_last_unit
    unit_count = vocabulary.unknown_transitions.shape[1]
    children, first_entries, word_entries, can_continue = build_trie(vocabulary)
    lookahead_masks = compute_lookahead_masks(graph, words)
    is_trailing = _find_trailing_states(graph, class_units)
    queues = [(0, 0, 0, 0)]
    queue_ids = {(-1, -1): 0}

    # The nodes of a state form a linked list, from the oldest. The nodes of a hash bucket form
    # another, from the newest, so a lookup can stop at the state's oldest node.
    nodes = [(0, 0, 0, 0, 0)][:0]
    next_in_state = [0][:0]
    next_in_bucket = [0][:0]
    oldest_nodes, newest_nodes = np.full((2, len(row_splits) - 1), -1)
    buckets = np.full(_MIN_BUCKET_COUNT + len(dst) // 8, -1)
    node_order = [0][:0]
    node_offsets = np.zeros(len(starts) + 1, np.int64)
    edges = [(0, 0, 0, 0)][:0]

    def ensure_node(state: int, trie_node: int, queue: int, last_class: int, origin: int) -> int:
        """Return the index of this node, after adding it if it is new."""
        key = trie_node, queue, last_class, origin, state
        bucket = compute_hash_bucket(
            state + 1021 * trie_node + 65599 * queue, origin + 8191 * last_class, len(buckets)
        )
        min_node = oldest_nodes[state] if oldest_nodes[state] >= 0 else len(nodes)
        node = buckets[bucket]
        while node >= min_node and nodes[node] != key:
            node = next_in_bucket[node]
        if node < min_node:
            node = len(nodes)
            nodes.append(key)
            next_in_state.append(-1)
            next_in_bucket.append(buckets[bucket])
            buckets[bucket] = node
            if oldest_nodes[state] < 0:
                oldest_nodes[state] = node
            else:
                next_in_state[newest_nodes[state]] = node
            newest_nodes[state] = node
        return node

    for lattice in range(len(starts)):
        start, end = get_state_range(graph, lattice)
        is_partial = partial[lattice]
        ensure_node(start, ROOT, 0, _NO_CLASS, -1)
        final_node = ensure_node(end - 1, ROOT, 0, _NO_CLASS, -1)
        for state in range(start, end):
            node = oldest_nodes[state]
            while node >= 0:
                trie_node, queue, last_class, origin, _ = nodes[node]
                if trie_node == ROOT:
                    origin = node
                is_after_blank = last_class >= 0 and class_units[last_class] == 0
                can_end_segment = False  # whether any arc can be the first of the next segment
                has_final_arc = False

                for arc in range(row_splits[state], row_splits[state + 1]):
                    label = labels[arc]
                    unit = class_units[label] if label >= 0 else 0
                    starts_unit = label >= 0 and is_unit_start(unit_start_types, label, last_class)
                    has_final_arc |= label < 0
                    can_end_segment |= (
                        starts_unit or label < 0 or not (unit or is_after_blank or merges_blanks)
                    )
                    next_queue = queue
                    for index in range(word_splits[arc], word_splits[arc + 1]):
                        if next_queue != MISMATCH:
                            next_queue = push_word(
                                queues, queue_ids, next_queue, word_ids[index], GRAPH_SIDE
                            )
                    if next_queue == MISMATCH:
                        continue
                    if outputs_on_last_unit and starts_unit and queue > 0:
                        continue  # The word that the graph has output cannot have another unit.

                    # An arc leads to up to three trie nodes: one in a word of the lexicon or a gap,
                    # one in an open-vocabulary word, and one in a truncated word.
                    lexicon_child = -1
                    unknown_child = -1
                    truncated_child = -1
                    if label < 0:
                        if trie_node == ROOT and (
                            not next_queue or not checks_words or (is_partial and next_queue > 0)
                        ):
                            edges.append((node, final_node, arc, -1))
                    elif not unit and merges_blanks:
                        if trie_node != ROOT:
                            lexicon_child = trie_node
                        elif last_class == _NO_CLASS:  # Leading blanks have no word to join.
                            lexicon_child = GAP
                    elif not unit:
                        if can_continue[trie_node] and not (trie_node == ROOT and is_after_blank):
                            lexicon_child = GAP if trie_node == ROOT else trie_node
                    elif trie_node == TRUNCATED or not (starts_unit or trie_node in (ROOT, GAP)):
                        lexicon_child = trie_node
                    elif starts_unit and trie_node != GAP:
                        lexicon_child = find_child(children, trie_node * unit_count + unit)
                        if trie_node == ROOT and checks_words:
                            lookahead = queues[-queue][3] if queue < 0 else 0
                            next_words = lookahead_masks[state, min(lookahead, MAX_LOOKAHEAD - 1)]
                            if queue > 0:
                                next_words = get_word_bit(queues[queue][2])
                            if unknown_word and next_words & get_word_bit(unknown_word):
                                child_key = UNKNOWN_ROOT * unit_count + unit
                                unknown_child = find_child(children, child_key)
                            entry = first_entries[lexicon_child] if lexicon_child >= 0 else -1
                            is_silence = entry >= 0 and word_entries[entry][0] == 0
                            can_end_path = next_words & np.uint64(END_OF_PATH_BIT) != 0
                            if is_partial and not queue and can_end_path and not is_silence:
                                truncated_child = TRUNCATED
                    for child in (lexicon_child, unknown_child, truncated_child):
                        if child >= 0 and not (child == TRUNCATED and next_queue):
                            dst_node = ensure_node(dst[arc], child, next_queue, label, origin)
                            edges.append((node, dst_node, arc, 0))

                # End the segment as each word whose pronunciation is complete.
                entry = first_entries[trie_node] if can_end_segment else -1
                if final_unit and can_end_segment and entry < 0 and is_trailing[state]:
                    delimiter_child = find_child(children, trie_node * unit_count + final_unit)
                    entry = first_entries[delimiter_child] if delimiter_child >= 0 else -1
                has_matched_word = False
                while entry >= 0:
                    word, entry = word_entries[entry]
                    next_queue = queue if checks_words else 0
                    if word and checks_words:
                        lookahead = queues[-queue][3] if queue < 0 else 0
                        can_predict_word = lookahead < MAX_LOOKAHEAD and not outputs_on_last_unit
                        if queue <= 0 and not (
                            can_predict_word
                            and lookahead_masks[state, lookahead] & get_word_bit(word)
                        ):
                            continue
                        next_queue = push_word(queues, queue_ids, queue, word, PARSER_SIDE)
                    if next_queue == MISMATCH:
                        continue
                    has_matched_word = True
                    # Unless blanks are merged, a word ends before them, and they form a gap.
                    if trie_node == GAP or merges_blanks or not is_after_blank:
                        dst_node = ensure_node(state, ROOT, next_queue, last_class, -1)
                        edges.append((node, dst_node, NO_ARC, word))
                is_truncated = (
                    has_final_arc and is_partial and trie_node != ROOT and not has_matched_word
                )
                if is_truncated and (trie_node == TRUNCATED or queue > 0):
                    word = queues[queue][2] if checks_words else 0
                    dst_node = ensure_node(state, ROOT, 0, _AFTER_TRUNCATION, -1)
                    edges.append((node, dst_node, NO_ARC, word))
                node_order.append(node)
                node = next_in_state[node]
        node_offsets[lattice + 1] = len(node_order)
    return _connect_parse(nodes, node_order, node_offsets, edges)


@compile_inline
def _connect_parse(
    nodes: list[tuple[int, int, int, int, int]],
    node_order: list[int],
    node_offsets: np.ndarray,
    edges: list[tuple[int, int, int, int]],
) -> Parse:
    """Number the nodes as in `node_order`, and remove the edges that reach no final node."""
    new_indices, origins = np.empty((2, len(nodes)), np.int64)
    for index, node in enumerate(node_order):
        trie_node, _, _, origin, _ = nodes[node]
        new_indices[node] = index
        origins[index] = index if trie_node == ROOT else new_indices[origin]
    is_coaccessible = np.zeros(len(nodes), np.bool_)
    is_coaccessible[node_offsets[1:] - 1] = True
    columns = np.empty((4, len(edges)), np.int64)
    first_edge = len(edges)
    for edge in range(len(edges) - 1, -1, -1):
        src_node, dst_node, arc, word = edges[edge]
        if is_coaccessible[new_indices[dst_node]]:
            is_coaccessible[new_indices[src_node]] = True
            first_edge -= 1
            columns[EDGE_SRC, first_edge] = new_indices[src_node]
            columns[EDGE_DST, first_edge] = new_indices[dst_node]
            columns[EDGE_ARC, first_edge] = arc
            columns[EDGE_WORD, first_edge] = word
    return Parse(node_offsets, origins, columns[:, first_edge:].copy())


@compile_kernel
def find_best_alignments(
    parse: Parse, scores: np.ndarray, end_edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the best path within each segment, by the Viterbi algorithm.

    A boundary node has the score 0. Any other has the maximum, over the edges into it, of the score
    of the edge's source plus that of its arc.

    Args:
        parse: The parse of lattices with A arcs.
        scores: (A,) the scores of the arcs.
        end_edges: (W,) the edge that ends each segment.

    Returns:
        (W + 1,) row splits, and the arcs of each segment's best path.
    """
    origins = parse.origins
    src_nodes = parse.edges[EDGE_SRC]
    dst_nodes = parse.edges[EDGE_DST]
    arcs = parse.edges[EDGE_ARC]
    best_scores = np.zeros(len(origins))
    backpointers = np.full(len(origins), -1)
    for edge in range(len(src_nodes)):
        node = dst_nodes[edge]
        if origins[node] != node:
            score = best_scores[src_nodes[edge]] + scores[arcs[edge]]
            if backpointers[node] < 0 or score > best_scores[node]:
                best_scores[node] = score
                backpointers[node] = edge
    # The segments are traced from last to first, so that one reversal orders all the arcs.
    reversed_arcs = [0][:0]
    suffix_lengths = np.zeros(len(end_edges) + 1, np.int64)
    for segment in range(len(end_edges) - 1, -1, -1):
        edge = end_edges[segment]
        while edge >= 0:
            if arcs[edge] != NO_ARC:
                reversed_arcs.append(arcs[edge])
            edge = backpointers[src_nodes[edge]]
        suffix_lengths[segment] = len(reversed_arcs)
    return len(reversed_arcs) - suffix_lengths, np.array(reversed_arcs[::-1])
