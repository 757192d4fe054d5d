"""Separating the unit sequences of open-vocabulary words in a parse.

A graph outputs one id, the unknown word, for every open-vocabulary word. So `parse_paths` merges
all the unit sequences that such a word can have between two states. Here, each node within the word
is copied for each prefix of units that reaches it, so that each sequence ends in its own edge.

The number of sequences can be exponential in the word's length. A lattice that would exceed its
limit on edges keeps only the prefixes whose posterior is above a threshold, and each node's best.
"""

import numpy as np

from fsa_train.jit.decorators import compile_inline, compile_kernel
from fsa_train.lattice.host.word_alignment_kernels import (
    EDGE_ARC,
    EDGE_DST,
    EDGE_SRC,
    EDGE_WORD,
    Parse,
)

# These are tried in turn. The last keeps one prefix for each node, so its result always fits.
_LOG_POSTERIOR_THRESHOLDS = (-np.inf, -12.0, -8.0, -5.0, -3.0, np.inf)
# A lattice with E edges can grow to `_MAX_GROWTH_FACTOR * E + _EXTRA_EDGE_COUNT`.
_MAX_GROWTH_FACTOR = 2
_EXTRA_EDGE_COUNT = 2000


@compile_inline
def _add_logs(first: float, second: float) -> float:
    """Return `log(exp(first) + exp(second))`."""
    if second == -np.inf:
        return first
    return max(first, second) + np.log1p(np.exp(-abs(first - second)))


@compile_kernel
def split_unknown_words(
    parse: Parse, scores: np.ndarray, units: np.ndarray, unknown_word: int, first_label: int
) -> tuple[Parse, np.ndarray, np.ndarray]:
    """Give each unit sequence of the unknown word its own edges.

    The forward score of a prefix at a node is the log-sum, over the edges into the node and the
    prefixes that they extend to it, of the source's forward score plus the edge's score. Its log
    posterior is that plus the node's backward score, minus the lattice's total.

    Args:
        parse: The parse of B lattices, with E edges.
        scores: (E,) the score of each edge.
        units: (E,) the unit that each edge starts, or 0.
        unknown_word: The id of the unknown word.
        first_label: An id above those of all words.

    Returns:
        The new parse, in which word `first_label + p` is the unknown word with the units of prefix
        p; (2, P) each prefix's parent and last unit, where prefix 0 is empty; and (B,) the log-sum
        of each lattice's parses before any pruning.
    """
    node_offsets, origins, edges = parse
    src_nodes = edges[EDGE_SRC]
    dst_nodes = edges[EDGE_DST]
    arcs = edges[EDGE_ARC]
    words = edges[EDGE_WORD]
    node_count = len(origins)
    alphas = np.full(node_count, -np.inf)
    betas = np.full(node_count, -np.inf)
    alphas[node_offsets[:-1]] = 0.0
    betas[node_offsets[1:] - 1] = 0.0
    for edge in range(len(src_nodes)):
        dst_node = dst_nodes[edge]
        alphas[dst_node] = _add_logs(alphas[dst_node], alphas[src_nodes[edge]] + scores[edge])
    # The edges into a node form a linked list.
    first_incoming = np.full(node_count, -1)
    next_incoming = np.empty(len(src_nodes), np.int64)
    is_in_unknown_word = np.zeros(node_count, np.bool_)
    for edge in range(len(src_nodes) - 1, -1, -1):
        src_node = src_nodes[edge]
        dst_node = dst_nodes[edge]
        betas[src_node] = _add_logs(betas[src_node], scores[edge] + betas[dst_node])
        next_incoming[edge] = first_incoming[dst_node]
        first_incoming[dst_node] = edge
        is_boundary = origins[src_node] == src_node
        if not is_boundary and (is_in_unknown_word[dst_node] or words[edge] == unknown_word):
            is_in_unknown_word[src_node] = True
    total_scores = alphas[node_offsets[1:] - 1]

    prefix_ids = {(0, 0): 0}
    prefixes = [(0, 0)]
    prefix_alphas = [-np.inf]  # each prefix's forward score at the current node
    prefix_copies = [-1]  # each prefix's copy of the current node
    copies = [(0, 0, 0.0)][:0]  # node, prefix and forward score
    copy_offsets = np.zeros(node_count + 1, np.int64)
    new_edges = [(0, 0, 0, 0)][:0]
    candidates = [(0, 0, 0)][:0]  # edge, copy of its source node, and prefix after the edge
    for lattice in range(len(total_scores)):
        start = node_offsets[lattice]
        end = node_offsets[lattice + 1]
        edge_count = np.searchsorted(src_nodes, end) - np.searchsorted(src_nodes, start)
        first_new_edge = len(new_edges)
        edge_limit = first_new_edge + _MAX_GROWTH_FACTOR * edge_count + _EXTRA_EDGE_COUNT
        for threshold in _LOG_POSTERIOR_THRESHOLDS:
            del copies[copy_offsets[start] :]
            del new_edges[first_new_edge:]
            for node in range(start, end):
                candidates.clear()
                best_prefix = -1
                edge = first_incoming[node]
                while edge >= 0:
                    src_node = src_nodes[edge]
                    for src_copy in range(copy_offsets[src_node], copy_offsets[src_node + 1]):
                        _, prefix, src_alpha = copies[src_copy]
                        if not is_in_unknown_word[node]:
                            word = words[edge]
                            if word == unknown_word:
                                word = first_label + prefix
                            new_edges.append((src_copy, len(copies), arcs[edge], word))
                            continue
                        if units[edge]:
                            key = (prefix, units[edge])
                            prefix = prefix_ids.setdefault(key, len(prefixes))
                            if prefix == len(prefixes):
                                prefixes.append(key)
                                prefix_alphas.append(-np.inf)
                                prefix_copies.append(-1)
                        alpha = _add_logs(prefix_alphas[prefix], src_alpha + scores[edge])
                        prefix_alphas[prefix] = alpha
                        if best_prefix < 0 or alpha > prefix_alphas[best_prefix]:
                            best_prefix = prefix
                        candidates.append((edge, src_copy, prefix))
                    edge = next_incoming[edge]
                if not is_in_unknown_word[node]:
                    copies.append((node, 0, alphas[node]))
                for edge, src_copy, prefix in candidates:
                    log_posterior = prefix_alphas[prefix] + betas[node] - total_scores[lattice]
                    if prefix == best_prefix or log_posterior > threshold:
                        if prefix_copies[prefix] < 0:
                            prefix_copies[prefix] = len(copies)
                            copies.append((node, prefix, prefix_alphas[prefix]))
                        new_edges.append((src_copy, prefix_copies[prefix], arcs[edge], 0))
                for _, _, prefix in candidates:
                    prefix_alphas[prefix] = -np.inf
                    prefix_copies[prefix] = -1
                copy_offsets[node + 1] = len(copies)
                if len(new_edges) > edge_limit:
                    break
            if len(new_edges) <= edge_limit:
                break

    new_origins = np.empty(len(copies), np.int64)
    for copy, (node, _, _) in enumerate(copies):
        new_origins[copy] = copy_offsets[origins[node]]
    prefix_columns = np.empty((2, len(prefixes)), np.int64)
    for prefix, (parent, unit) in enumerate(prefixes):
        prefix_columns[0, prefix] = parent
        prefix_columns[1, prefix] = unit
    new_parse = Parse(copy_offsets[node_offsets], new_origins, _sort_edges(new_edges, len(copies)))
    return new_parse, prefix_columns, total_scores


@compile_inline
def _sort_edges(edges: list[tuple[int, int, int, int]], node_count: int) -> np.ndarray:
    """Return (4, E) the edges in the order of their source nodes, by a stable counting sort."""
    positions = np.zeros(node_count + 1, np.int64)
    for edge in edges:
        positions[edge[EDGE_SRC] + 1] += 1
    positions = positions.cumsum()
    columns = np.empty((4, len(edges)), np.int64)
    for edge in edges:
        for row in range(4):
            columns[row, positions[edge[EDGE_SRC]]] = edge[row]
        positions[edge[EDGE_SRC]] += 1
    return columns
