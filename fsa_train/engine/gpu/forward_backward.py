"""The interface of the GPU's three forward-backward implementations.

`MatmulForwardBackward` works on rescaled probabilities. `RegisterForwardBackward` and
`SparseForwardBackward` work on logarithms, and have the base class `LogDomainForwardBackward`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

import triton
from torch import Tensor

from fsa_train.engine.gpu import trellis_kernels
from fsa_train.engine.gpu.trellis import ArcGroupsByLabel, Trellis, allocate_trellises
from fsa_train.engine.inputs import IntersectionInputs
from fsa_train.jit.triton_launch import launch_kernel

# The tile of `accumulate_frame_posteriors`.
_FRAME_BLOCK = 16
_GROUP_BLOCK = 32


class ForwardBackward(Protocol):
    """One forward-backward implementation, holding the tables that it derived from some graphs.

    Attributes:
        can_underflow: whether an utterance can fall outside the underflow bound. Its total is then
            NaN, and the caller must compute it again in the log domain.
    """

    can_underflow: ClassVar[bool]

    def fill_results(
        self, inputs: IntersectionInputs, totals: Tensor, gradients: Tensor | None
    ) -> None:
        """Run forward-backward on a batch, and write its totals and their gradients.

        Args:
            inputs: the batch, with the graphs that this object was made from.
            totals: (K, B) float64 output: the total scores, then any expected costs.
            gradients: (K, B, T, C) zero-filled output for the gradients of `totals` with respect
                to the scores, or None if they are not needed.
        """


@dataclass(frozen=True, eq=False)
class LogDomainForwardBackward(ABC):
    """A `ForwardBackward` that fills a trellis, which also gives arc gradients and best paths.

    Attributes:
        max_states: the largest number of states in one graph.
        arc_groups: the arc groups whose scores the trellis stores.
    """

    can_underflow: ClassVar[bool] = False

    max_states: int
    arc_groups: ArcGroupsByLabel

    @property
    def max_groups(self) -> int:
        """The largest number of arc groups in one graph."""
        return self.arc_groups.dst_states.shape[1]

    @abstractmethod
    def fill_trellis(
        self, inputs: IntersectionInputs, trellis: Trellis, totals: Tensor | None
    ) -> None:
        """Run the passes that `trellis` has memory for, on its utterances.

        Args:
            inputs: the batch.
            trellis: the output.
            totals: (K, B) output, written for those utterances only. None selects the tropical
                semiring, for which no totals are computed.
        """

    def compute_trellises(
        self, inputs: IntersectionInputs, totals: Tensor | None, direction_count: int
    ) -> Iterator[Trellis]:
        """Yield filled trellises that cover the batch, each with as many utterances as fit.

        Args:
            inputs, totals: see `fill_trellis`.
            direction_count: 1 for a forward pass only, or 2 for forward and backward passes.
        """
        trellises = allocate_trellises(inputs, direction_count, self.max_states, self.max_groups)
        for trellis in trellises:
            self.fill_trellis(inputs, trellis, totals)
            yield trellis

    def fill_results(
        self, inputs: IntersectionInputs, totals: Tensor, gradients: Tensor | None
    ) -> None:
        """See `ForwardBackward.fill_results`."""
        _, T, C = inputs.scores.shape
        direction_count = 1 if gradients is None else 2
        for trellis in self.compute_trellises(inputs, totals, direction_count):
            if gradients is None or T == 0:
                continue
            launch_kernel(
                trellis_kernels.accumulate_frame_posteriors,
                (triton.cdiv(T, _FRAME_BLOCK), trellis.utterance_count),
                *self.arc_groups,
                *(inputs.lengths, totals[0], totals[-1]),
                *(trellis.state_scores[1], trellis.group_scores),
                *(gradients[0], gradients[-1]),
                *trellis.launch_offsets,
                *(T, C, self.max_states, self.max_groups),
                WITH_COSTS=inputs.costs is not None,
                FRAME_BLOCK=_FRAME_BLOCK,
                GROUP_BLOCK=_GROUP_BLOCK,
            )
        if gradients is not None:
            # The rounding error of the two passes grows with the number of frames, but it is
            # common to all classes of a frame, so normalizing each frame removes it.
            gradients /= gradients[0].sum(2, keepdim=True).clamp(min=1e-30)
