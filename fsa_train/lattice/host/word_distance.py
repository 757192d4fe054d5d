"""The edit distance between a whole lattice and one word sequence.

Row s of the distance table holds the distance from the paths into state s to each prefix of the
sequence. A position is the length of such a prefix. For the oracle, a row is the minimum over the
arcs into s. For minimum Bayes risk, it is their mean, weighted by their transition posteriors (Xu,
Povey, Mangu and Zhu, 2011). A 0 in the sequence is an empty position, which is free to delete.

A row stores only a band of positions around its minimum, so that the time is linear in the length
of the recording. Short sequences fit in the band entirely. For longer ones, an exact pass checks
that the band contains a path with the fewest errors, and the band is doubled until it does.

The kernels take the transposed graph that `transpose_lattices` returns.
"""

from collections.abc import Sequence

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.decorators import compile_inline, compile_inline_without_refcount, compile_kernel
from fsa_train.lattice.arcs import get_dag
from fsa_train.lattice.host.transfer import compute_host_state_scores, get_state_range, to_numpy
from fsa_train.lattice.word_ids import convert_transcripts

BAND_WIDTH = 512  # positions
# The edit operations. An aligned word is either correct or a substitution.
_ALIGNMENT, _INSERTION, _DELETION = range(3)
# As in Kaldi, this breaks ties so that a word fills an empty position instead of being inserted.
_MBR_INSERTION_COST = 1 + 1e-5


def transpose_lattices(fsa: Fsa) -> tuple[CsrGraph, np.ndarray]:
    """Group the arcs by their destination state, omitting those that no path reaches.

    Args:
        fsa: Lattices with at most one word on an arc.

    Returns:
        A graph with N arcs, and (N,) the index of each of them in `fsa`. In the graph, `row_splits`
        delimits the arcs that enter each state, `dst` holds their source states, and `labels` their
        words or 0. `scores` holds their transition posteriors, which are the probabilities
        `exp(alpha[src] + score - alpha[dst])`.
    """
    dag = get_dag(fsa)
    alphas = compute_host_state_scores(fsa)
    src, dst, scores = map(to_numpy, (dag.src, dag.dst, fsa.scores))
    arc_map = np.flatnonzero(alphas[src] + scores > -np.inf)
    arc_map = arc_map[np.argsort(dst[arc_map], kind="stable")]
    src = src[arc_map]
    dst = dst[arc_map]
    words = to_numpy(fsa.attributes["aux_labels"].clamp(min=0).long())[arc_map]  # type: ignore[union-attr]
    transition_posteriors = np.exp(alphas[src] + scores[arc_map] - alphas[dst])
    row_splits = compute_host_row_splits(np.bincount(dst, minlength=len(alphas)))
    return CsrGraph(dag.state_offsets[:-1], row_splits, src, words, transition_posteriors), arc_map


def find_oracle_paths(
    fsa: Fsa, references: Sequence[Sequence[int]], keep_case: bool
) -> list[np.ndarray]:
    """Find the path of each lattice that has the fewest word errors.

    Args:
        fsa: B lattices with at most one word on an arc.
        references: B lists of word ids, from `convert_transcripts`.
        keep_case: Whether words that differ in case or punctuation are distinct.

    Returns:
        The arc indices of B paths. A lattice with no path gives an empty array.
    """
    graph, arc_map = transpose_lattices(fsa)
    if fsa.word_symbols is not None:
        # Words that are equal after normalisation get one id, as they do in the references.
        unique_ids, inverse_indices = np.unique(graph.labels, return_inverse=True)
        symbols = fsa.word_symbols.get_symbols(unique_ids.tolist())
        (normalized_ids,) = convert_transcripts(fsa, [symbols], keep_case)
        graph = graph._replace(labels=np.array(normalized_ids, np.int64)[inverse_indices])
    return [
        arc_map[_find_closest_path(graph, lattice, np.array(reference, np.int64))[0]]
        for lattice, reference in enumerate(references)
    ]


def _find_closest_path(
    graph: CsrGraph, lattice: int, sequence: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the arcs in `graph` of the path with the fewest errors, and a band width that fits."""
    band_width = BAND_WIDTH
    error_count, path = _find_path_in_band(graph, lattice, sequence, band_width)
    if len(sequence) >= band_width and len(path):
        min_error_count = _count_errors(graph, lattice, sequence[sequence != 0], int(error_count))
        while error_count > min_error_count:
            band_width *= 2
            error_count, path = _find_path_in_band(graph, lattice, sequence, band_width)
    return path, band_width


def choose_band_width(graph: CsrGraph, lattice: int, sequence: np.ndarray) -> int:
    """Return the width of a band that contains the path closest to `sequence`.

    Args:
        graph: The transposed lattices.
        lattice: The index of one lattice.
        sequence: (L,) word ids, with 0 for empty positions.
    """
    if len(sequence) < BAND_WIDTH:
        return BAND_WIDTH
    error_limit = BAND_WIDTH // 16  # A path with fewer errors than this cannot leave the band.
    if _count_errors(graph, lattice, sequence[sequence != 0], error_limit) < error_limit:
        return BAND_WIDTH
    _, band_width = _find_closest_path(graph, lattice, sequence)
    return 2 * band_width


@compile_inline_without_refcount
def _compute_arc_costs(
    table: np.ndarray,
    src_state: int,
    band_start: int,
    band_end: int,
    word: int,
    sequence: np.ndarray,
    insertion_cost: float,
    costs: np.ndarray,
    operations: np.ndarray,
) -> None:
    """Compute the distances of the paths that end with one arc.

    With `row` the source state's distances, `costs[k]` is the minimum of:

        row[k - 1] + (word != sequence[k - 1])      _ALIGNMENT
        row[k] + insertion_cost * (word != 0)       _INSERTION
        costs[k - 1] + (sequence[k - 1] != 0)       _DELETION

    Args:
        table: (S, W) the distance table.
        src_state: The arc's source state, as a row of `table`.
        band_start: The position at which that row starts, and the first one to compute.
        band_end: The position after the last one to compute.
        word: The arc's word, or 0.
        sequence: (L,) word ids.
        insertion_cost: The cost of inserting a word.
        costs, operations: (L + 1,) outputs: each position's distance, and its last edit operation.
    """
    arc_cost = insertion_cost if word else 0.0
    first_position = np.uint64(band_start)
    one = np.uint64(1)
    previous_distance = table[src_state, 0]
    cost = previous_distance + arc_cost
    costs[first_position] = cost
    operations[first_position] = _INSERTION
    for position in range(first_position + one, np.uint64(band_end)):
        column = position - first_position
        distance = table[src_state, column] if column < np.uint64(table.shape[1]) else np.inf
        aligned_cost = previous_distance + (word != sequence[position - one])
        inserted_cost = distance + arc_cost
        deleted_cost = cost + (sequence[position - one] != 0)
        # Conditional expressions compile to selects, which avoid unpredictable branches.
        operation = _INSERTION if inserted_cost < aligned_cost else _ALIGNMENT
        cost = inserted_cost if inserted_cost < aligned_cost else aligned_cost
        operations[position] = _DELETION if deleted_cost < cost else operation
        cost = deleted_cost if deleted_cost < cost else cost
        costs[position] = cost
        previous_distance = distance


@compile_inline
def _compute_distance_table(
    graph: CsrGraph, lattice: int, sequence: np.ndarray, is_averaged: bool, band_width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the distance table of one lattice, which has S states.

    A state's row combines `_compute_arc_costs` over the arcs that enter it.

    Args:
        graph: The transposed lattices.
        lattice: The index of the lattice.
        sequence: (L,) word ids.
        is_averaged: Whether to take the mean by transition posterior, instead of the minimum.
        band_width: The maximum number of positions in a row.

    Returns:
        (S, W) the table, and (S,) the position at which each row starts.
    """
    _, row_splits, src, words, transition_posteriors = graph
    start, end = get_state_range(graph, lattice)
    state_count = end - start
    position_count = len(sequence) + 1
    width = min(position_count, band_width)
    insertion_cost = _MBR_INSERTION_COST if is_averaged else 1.0
    table = np.empty((state_count, width))
    band_starts = np.zeros(state_count, np.int64)
    costs = np.empty(position_count)
    operations = np.empty(position_count, np.int8)
    table[0, 0] = 0
    for column in range(1, width):
        table[0, column] = table[0, column - 1] + (sequence[column - 1] != 0)
    for state in range(1, state_count):
        first_arc = row_splits[start + state]
        end_arc = row_splits[start + state + 1]
        band_start = 0
        if width < position_count:
            # Centre the band on the last of the predecessors' minima, but never move it backwards.
            for arc in range(first_arc, end_arc):
                src_state = src[arc] - start
                shift = max(0, np.argmin(table[src_state]) - width // 2)
                band_start = max(band_start, band_starts[src_state] + shift)
        if state == state_count - 1 or band_start > position_count - width:
            band_start = position_count - width
        band_starts[state] = band_start
        row = table[state]
        row[:] = 0.0 if is_averaged else np.inf
        for arc in range(first_arc, end_arc):
            src_state = src[arc] - start
            _compute_arc_costs(
                table,
                src_state,
                band_starts[src_state],
                band_start + width,
                words[arc],
                sequence,
                insertion_cost,
                costs,
                operations,
            )
            for column in range(width):
                if is_averaged:
                    row[column] += transition_posteriors[arc] * costs[band_start + column]
                else:
                    row[column] = min(row[column], costs[band_start + column])
    return table, band_starts


@compile_kernel
def _count_errors(graph: CsrGraph, lattice: int, sequence: np.ndarray, limit: int) -> int:
    """Return the fewest errors of any path of a lattice, or `limit` if that is less.

    The recursion is that of `_compute_arc_costs`, with the minimum over arcs, and with no band.
    Instead, a row is trimmed to the positions that cost less than `limit`, and is freed after its
    last use.

    Args:
        graph: The transposed lattices.
        lattice: The index of the lattice.
        sequence: (L,) word ids, with no empty positions.
        limit: An upper bound on the result.
    """
    _, row_splits, src, words, _ = graph
    start, end = get_state_range(graph, lattice)
    use_counts = np.zeros(end - start, np.int64)
    for arc in range(row_splits[start], row_splits[end]):
        use_counts[src[arc] - start] += 1
    empty_row = np.empty(0, np.int32)
    rows = [empty_row] * (end - start)
    rows[0] = np.arange(min(limit, len(sequence) + 1)).astype(np.int32)
    row_starts = np.zeros(end - start, np.int64)
    costs = np.full(len(sequence) + 1, limit, np.int32)  # It is reset to `limit` after each row.
    for state in range(1, end - start):
        row_start = len(costs)
        row_end = 0
        for arc in range(row_splits[start + state], row_splits[start + state + 1]):
            src_state = src[arc] - start
            src_row = rows[src_state]
            if len(src_row):
                offset = row_starts[src_state]
                row_start = min(row_start, offset)
                row_end = max(row_end, min(offset + len(src_row) + 1, len(costs)))
                shifted_costs = costs[offset:]
                shifted_sequence = sequence[offset:]
                word = words[arc]
                for index in range(len(src_row)):
                    shifted_costs[index] = min(shifted_costs[index], src_row[index] + (word != 0))
                for index in range(min(len(src_row), len(shifted_sequence))):
                    aligned_cost = src_row[index] + (word != shifted_sequence[index])
                    shifted_costs[index + 1] = min(shifted_costs[index + 1], aligned_cost)
            use_counts[src_state] -= 1
            if not use_counts[src_state]:
                rows[src_state] = empty_row
        # Deletions extend the row for as long as they cost less than `limit`.
        position = row_start + 1
        while position < row_end or (position < len(costs) and costs[position - 1] + 1 < limit):
            costs[position] = min(costs[position], costs[position - 1] + 1)
            position += 1
        row_end = min(position, len(costs))
        while row_start < row_end and costs[row_start] == limit:
            row_start += 1
        while row_start < row_end and costs[row_end - 1] == limit:
            row_end -= 1
        rows[state] = costs[row_start:row_end].copy()
        row_starts[state] = row_start
        costs[row_start:row_end] = limit
    final_row = rows[-1]
    if len(final_row) and row_starts[-1] + len(final_row) == len(costs):
        return final_row[-1]
    return limit


@compile_kernel
def _find_path_in_band(
    graph: CsrGraph, lattice: int, sequence: np.ndarray, band_width: int
) -> tuple[float, np.ndarray]:
    """Find the path with the fewest errors within the band, by tracing back the distance table.

    The arguments are those of `_compute_distance_table`.

    Returns:
        The number of errors, and the path's arcs in `graph`. There are none if there is no path.
    """
    _, row_splits, src, words, _ = graph
    start = graph.starts[lattice]
    table, band_starts = _compute_distance_table(graph, lattice, sequence, False, band_width)
    costs = np.empty(len(sequence) + 1)
    operations = np.empty(len(sequence) + 1, np.int8)
    state = len(table) - 1
    position = len(sequence)
    reversed_path = [0][:0]
    while state > 0 and table[-1, -1] < np.inf:
        for arc in range(row_splits[start + state], row_splits[start + state + 1]):
            src_state = src[arc] - start
            _compute_arc_costs(
                table,
                src_state,
                band_starts[src_state],
                position + 1,
                words[arc],
                sequence,
                1.0,
                costs,
                operations,
            )
            if costs[position] == table[state, position - band_starts[state]]:
                while operations[position] == _DELETION:
                    position -= 1
                if operations[position] == _ALIGNMENT:
                    position -= 1
                state = src_state
                reversed_path.append(arc)
                break
    return table[-1, -1], np.array(reversed_path[::-1])


@compile_kernel
def compute_expected_alignment(
    graph: CsrGraph, lattice: int, sequence: np.ndarray, band_width: int
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Compute the Bayes risk of a word sequence, and its soft alignment with a lattice.

    The forward pass computes the averaged distance table. The backward pass puts a probability mass
    of 1 in the table's last cell. It divides each cell's mass among the arcs that enter its state,
    by their transition posteriors, and follows each arc's edit operations to the source's row.

    Args:
        graph: The transposed lattices.
        lattice: The index of the lattice.
        sequence: (L,) word ids, with 0 for empty positions.
        band_width: The maximum number of positions in a row of the table.

    Returns:
        The risk, which is an upper bound on the expected errors, and three arrays (P,) that list
        the aligned pairs: the arc in `graph`, the index in `sequence`, and the probability mass.
    """
    _, row_splits, src, words, transition_posteriors = graph
    start = graph.starts[lattice]
    table, band_starts = _compute_distance_table(graph, lattice, sequence, True, band_width)
    state_count, width = table.shape
    costs = np.empty(len(sequence) + 1)
    operations = np.empty(len(sequence) + 1, np.int8)
    masses = np.zeros_like(table)
    masses[-1, -1] = 1
    pair_arcs = [0][:0]
    pair_positions = [0][:0]
    pair_masses = [0.0][:0]
    for state in range(state_count - 1, 0, -1):
        band_start = band_starts[state]
        band_end = band_start  # It ends after the last position that has any mass.
        for column in range(width):
            band_end = band_start + column + 1 if masses[state, column] > 0 else band_end
        if band_end == band_start:
            continue
        for arc in range(row_splits[start + state], row_splits[start + state + 1]):
            src_state = src[arc] - start
            src_band_start = band_starts[src_state]
            _compute_arc_costs(
                table,
                src_state,
                src_band_start,
                band_end,
                words[arc],
                sequence,
                _MBR_INSERTION_COST,
                costs,
                operations,
            )
            mass = 0.0  # A deletion carries it to the previous position.
            for position in range(band_end - 1, src_band_start - 1, -1):
                if position >= band_start:
                    mass += transition_posteriors[arc] * masses[state, position - band_start]
                if mass > 0 and operations[position] != _DELETION:
                    is_aligned = operations[position] == _ALIGNMENT
                    src_position = position - 1 if is_aligned else position
                    masses[src_state, src_position - src_band_start] += mass
                    if is_aligned and words[arc]:
                        pair_arcs.append(arc)
                        pair_positions.append(src_position)
                        pair_masses.append(mass)
                    mass = 0.0
    return table[-1, -1], np.array(pair_arcs), np.array(pair_positions), np.array(pair_masses)
