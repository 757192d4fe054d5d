"""The options, graph layout and result of a beam search, which all back ends share.

At each frame the search keeps the states whose scores are within `search_beam` of the best, but at
most the best `max_active` and at least the best `min_active`. The final arcs count as one more
frame. If no arc can consume a frame, the search ends every active state with a final arc that is
not in the graph. The lattice has the arcs that lie on a path within `output_beam` of the best path.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.engine.inputs import PreparedGraphs
from fsa_train.fsa.ragged import compute_host_row_splits

_MAX_BEAM = 1e37  # Replaces an infinite beam, so that float32 sums stay finite.
MAX_LINKS = 200_000_000  # The limit on the lattice arcs of one utterance during the search.


class BeamOptions(NamedTuple):
    """The pruning options of k2's `intersect_dense_pruned`.

    Attributes:
        search_beam: How far below the frame's best score an active state may be, in nats.
        output_beam: How far below the best path a path of the lattice may be, in nats.
        min_active, max_active: The bounds on the number of active states at each frame.
    """

    search_beam: float
    output_beam: float
    min_active: int
    max_active: int

    @staticmethod
    def from_arguments(
        search_beam: float, output_beam: float, min_active: float, max_active: float
    ) -> "BeamOptions":
        """Validate the options, any of which may be infinite, and clamp them to finite values.

        Raises:
            InputError: If an option is NaN or below its minimum.
        """
        if not (search_beam > 0 and output_beam >= 0 and max_active >= 1 and min_active >= 0):
            raise InputError(
                "search_beam and max_active must be positive, and output_beam and min_active "
                f"must not be negative; got {search_beam=}, {max_active=}, {output_beam=} and "
                f"{min_active=}"
            )
        max_active = int(min(max_active, 2**30))
        min_active = int(min(max(min_active, 1), max_active))
        search_beam = float(min(search_beam, _MAX_BEAM))
        output_beam = float(min(output_beam, _MAX_BEAM))
        return BeamOptions(search_beam, output_beam, min_active, max_active)


class SearchResult(NamedTuple):
    """B lattices with A arcs in all. Arcs are sorted by source state, and states by frame.

    Attributes:
        src, dst: (A,) the arcs' states, numbered within each lattice.
        arc_map: (A,) each arc's index in the graph, or -1 for a final arc that the search added.
        frames: (A,) the frame that each arc consumes.
        num_arcs, num_states: (B,) the size of each lattice, on the CPU.
    """

    src: Tensor
    dst: Tensor
    arc_map: Tensor
    frames: Tensor
    num_arcs: Tensor
    num_states: Tensor


# This is a memory layout for speed. The search visits the states of a large graph in no regular
# order, and interleaved fields cost one cache miss for a state where a CsrGraph would cost three.
class PackedArcs(NamedTuple):
    """The A arcs of G graphs in CSR form, with the S states numbered across the graphs.

    Attributes:
        starts: (G,) each graph's start state.
        row_splits: (S + 1,) the arcs that leave state s are `row_splits[s] : row_splits[s + 1]`.
        arcs: (A, 3) int32: the destination state, the label plus 1, and a float32 score's bits.
    """

    starts: Tensor
    row_splits: Tensor
    arcs: Tensor


def pack_arcs(graphs: PreparedGraphs) -> PackedArcs:
    """Return the arcs of `graphs` in the layout that the beam search reads, on the same device."""
    state_offsets = compute_host_row_splits(graphs.num_states)
    src = graphs.src
    dst = graphs.dst
    if not graphs.is_shared:
        host_offsets = np.repeat(state_offsets[:-1], np.diff(graphs.arc_offsets))
        start_state_of_arc = torch.from_numpy(host_offsets).to(src)
        src = src + start_state_of_arc
        dst = dst + start_state_of_arc
    states = torch.arange(state_offsets[-1] + 1, dtype=torch.int32, device=src.device)
    score_bits = graphs.scores.float().view(torch.int32)
    return PackedArcs(
        starts=torch.from_numpy(state_offsets[:-1]).to(src),
        row_splits=torch.searchsorted(src, states, out_int32=True),
        arcs=torch.stack([dst, graphs.labels + 1, score_bits], 1),
    )


def make_link_limit_error() -> InputError:
    """Return the error to raise when a search exceeds `MAX_LINKS`."""
    return InputError(
        f"a lattice would have over {MAX_LINKS:,} arcs: "
        "lower output_beam, search_beam or max_active"
    )
