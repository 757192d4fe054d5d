"""Weighting a lattice's scores, and the record of the weights that they include."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.lattice.arcs import get_utterance_indices, with_scores

# The keys are part of the native format, and must not change when a field is renamed.
_FIELDS_BY_KEY = {
    "acoustic": "acoustic",
    "graph": "graph",
    "word_penalty": "word_penalty",
    "lm": "lm",
    "known": "is_known",
}


class Scales(NamedTuple):
    """The weights that were applied to the scores of one lattice.

    Attributes:
        acoustic: The factor that `acoustic_scores` includes.
        graph: The factor on the graph's scores, such as those of pronunciations.
        word_penalty: The amount that was subtracted from `graph_scores` for each word.
        lm: The factor that `lm_scores` includes. It equals `graph`, unless `Lattice.rescore` or a
            lattice file set another.
        is_known: False if the lattice's source did not state its weights. The other fields then
            cover only the subsequent calls of `Lattice.scale`.
    """

    acoustic: float = 1.0
    graph: float = 1.0
    word_penalty: float = 0.0
    lm: float = 1.0
    is_known: bool = True

    def apply_weights(self, acoustic: float, graph: float, word_penalty: float) -> "Scales":
        """Return the scales after a call of `Lattice.scale` with these arguments."""
        return self._replace(
            acoustic=self.acoustic * acoustic,
            graph=self.graph * graph,
            word_penalty=self.word_penalty * graph + word_penalty,
            lm=self.lm * graph,
        )

    @staticmethod
    def from_header(header: Mapping[str, Any]) -> "Scales":
        """Return the scales that `to_header` stored."""
        return Scales(**{field: header[key] for key, field in _FIELDS_BY_KEY.items()})

    def to_header(self) -> dict[str, Any]:
        """Return the scales under their storage keys."""
        return {key: getattr(self, field) for key, field in _FIELDS_BY_KEY.items()}


UNKNOWN_SCALES = Scales(is_known=False)


def scale_lattices(
    fsa: Fsa, scales: Sequence[Scales], acoustic: float, graph: float, word_penalty: float
) -> tuple[Fsa, list[Scales]]:
    """Return the weighted lattices and their B new scales. `Lattice.scale` defines the weights."""
    word_counts = fsa.get_arc_words().offsets.diff().to(fsa.scores.dtype)
    acoustic_scores = _multiply_scores(acoustic, fsa.acoustic_scores)
    graph_scores = _multiply_scores(graph, fsa.graph_scores) - word_penalty * word_counts
    attributes = {}
    if "lm_scores" in fsa.attributes:
        attributes["lm_scores"] = _multiply_scores(graph, fsa.lm_scores)
    weights = [
        torch.as_tensor(weight, dtype=torch.float64) for weight in (acoustic, graph, word_penalty)
    ]
    if all(weight.numel() == 1 for weight in weights):
        values = [weight.item() for weight in weights]
        new_scales = [lattice_scales.apply_weights(*values) for lattice_scales in scales]
    else:  # `Scales` cannot record a weight for each arc.
        new_scales = [lattice_scales._replace(is_known=False) for lattice_scales in scales]
    return with_scores(fsa, acoustic_scores, graph_scores, **attributes), new_scales


def _multiply_scores(factor: float, scores: Tensor) -> Tensor:
    """Return `factor * scores`, except that a score of -inf stays -inf for any factor."""
    if isinstance(factor, int | float) and factor > 0:
        return factor * scores
    is_possible = scores != -torch.inf
    return (factor * scores.where(is_possible, 0)).where(is_possible, -torch.inf)


def store_lm_scores(fsa: Fsa, scales: Sequence[Scales]) -> None:
    """Store the result of `get_lm_scores` in `fsa.lm_scores`, if all B `scales` are known.

    Call this before adding to `graph_scores`. Otherwise, rescoring a lattice that has no
    `lm_scores` would attribute the addition to the LM, and remove it.
    """
    if all(lattice_scales.is_known for lattice_scales in scales):
        fsa.attributes["lm_scores"] = get_lm_scores(fsa, scales)


def get_lm_scores(fsa: Fsa, scales: Sequence[Scales]) -> Tensor:
    """Return (A,) `fsa.lm_scores` or, if it is absent, the graph scores before word penalties."""
    if "lm_scores" in fsa.attributes:
        return fsa.lm_scores
    word_counts = fsa.get_arc_words().offsets.diff()
    return fsa.graph_scores + gather_word_penalties(fsa, scales) * word_counts


def gather_word_penalties(fsa: Fsa, scales: Sequence[Scales]) -> Tensor:
    """Return (A,) the word penalty of each arc's lattice, from the B `scales`."""
    penalties = [lattice_scales.word_penalty for lattice_scales in scales]
    return fsa.graph_scores.new_tensor(penalties)[get_utterance_indices(fsa)]
