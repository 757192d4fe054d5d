"""A local search over a grid of LM scales and word penalties, which grows at its edges."""

import functools
import itertools
from collections.abc import Callable, Iterable

type WeightPair = tuple[float, float]  # An LM scale and a word penalty.

_MIN_LM_SCALE = 0.05


class WeightGrid:
    """The LM scales and word penalties to try. An axis that has only one value is never extended.

    Args:
        lm_scales: The initial LM scales, in any order.
        word_penalties: The initial word penalties, in any order.
    """

    def __init__(self, lm_scales: Iterable[float], word_penalties: Iterable[float]) -> None:
        self._lm_scales = sorted(set(lm_scales))
        self._word_penalties = sorted(set(word_penalties))

    def __len__(self) -> int:
        return len(self._lm_scales) * len(self._word_penalties)

    def get_initial_pair(self) -> WeightPair:
        """Return the pair that is nearest to an LM scale of 1 and no penalty."""
        return min(itertools.product(self._lm_scales, self._word_penalties), key=_compute_distance)

    def find_best_pair(
        self, start: WeightPair, count_errors: Callable[[WeightPair], int]
    ) -> WeightPair:
        """Search from `start` until no neighbor of a best pair has fewer errors.

        Args:
            start: A pair of the grid.
            count_errors: Returns the errors under a pair. It is called at most once for each.

        Returns:
            The best pair. Among equals, it is the nearest to an LM scale of 1 and no penalty.
        """
        count_errors = functools.cache(count_errors)
        visited = {start}
        while True:
            best = min(sorted(visited), key=lambda p: (count_errors(p), _compute_distance(p)))
            if count_errors(best):
                self._extend_axes(best)
            # The neighbors of every tied pair are visited, since small dev sets have many ties.
            neighbors = {
                neighbor
                for pair in visited
                if count_errors(pair) == count_errors(best)
                for neighbor in self._list_neighbors(pair)
            }
            if neighbors <= visited:
                return best
            visited |= neighbors

    def _list_neighbors(self, pair: WeightPair) -> list[WeightPair]:
        """Return the pairs that are at most one step from `pair` on each axis."""

        def get_window(axis: list[float], value: float) -> list[float]:
            index = axis.index(value)
            return axis[max(index - 1, 0) : index + 2]

        lm_scale, word_penalty = pair
        windows = (
            get_window(self._lm_scales, lm_scale),
            get_window(self._word_penalties, word_penalty),
        )
        return list(itertools.product(*windows))

    def _extend_axes(self, pair: WeightPair) -> None:
        """Add a value beyond each end of an axis at which `pair` lies."""
        lm_scale, word_penalty = pair
        scales = self._lm_scales
        penalties = self._word_penalties
        if len(scales) > 1:
            if lm_scale == scales[0] >= 2 * _MIN_LM_SCALE:
                scales.insert(0, lm_scale / 2)
            elif lm_scale == scales[-1]:
                scales.append(round(1.5 * lm_scale, 6))
        if len(penalties) > 1:
            if word_penalty == penalties[0]:
                penalties.insert(0, round(2 * word_penalty - penalties[1], 6))
            elif word_penalty == penalties[-1]:
                penalties.append(round(2 * word_penalty - penalties[-2], 6))


def _compute_distance(pair: WeightPair) -> float:
    """Return how far `pair` is from an LM scale of 1 and no penalty."""
    lm_scale, word_penalty = pair
    return 4 * abs(lm_scale - 1) + abs(word_penalty)
