"""`Batch`: the input of an objective."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fsa_train.common.errors import make_unknown_name_error
from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.intersection import find_best_path_labels, frame_posteriors
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.lattice.fixed import RescoredLattices
from fsa_train.lattice.lattice import Lattice
from fsa_train.objectives.lattice_generation import (
    LatticeOptions,
    generate_denominator_lattices,
    generate_reference_lattices,
)

type Level = Literal["classes", "units"]
type SilenceMode = Literal["plain", "one-class", "never", "always"]


@dataclass(frozen=True, eq=False)
class Batch:
    """The B utterances that `SequenceLoss` passes to an objective, without any that it skipped.

    All objectives of a weighted sum receive the same Batch. Its alignment and its lattices are
    computed on first access, and then cached.

    Attributes:
        scores: (B, T, C) the acoustic scores of T frames and C classes, in the log domain.
        lengths: (B,) the number of frames of each utterance, on the device of `scores`.
        words: Each transcript, as ids of `lang.words`.
        ids: The utterance ids, or their indices as strings if the caller passed none.
        lang: The Lang of the loss, extended by any new words of these transcripts.
        extras: The additional keyword arguments of the call to the loss.
        numerator: A stack of B graphs: the denominator's paths that match each transcript.
        lattice_options: The options with which `lattice` and `reference_lattice` are generated.
        fixed_lattices: The fixed lattices of `rescore_lattices` by name, either stored or built.
    """

    scores: Tensor
    lengths: Tensor
    words: list[list[int]]
    ids: list[str]
    lang: Lang
    extras: Mapping[str, Any]
    numerator: Fsa
    lattice_options: LatticeOptions = LatticeOptions()  # noqa: RUF009
    fixed_lattices: dict[str, Fsa] = field(default_factory=dict)

    @property
    def denominator(self) -> Fsa:
        """The graph of all unit sequences under the unit n-gram, on the device of `scores`."""
        return self.lang.get_denominator(self.scores.device)

    @property
    def mask(self) -> Tensor:
        """(B, T) booleans, which are true for each utterance's frames and false for padding."""
        return torch.arange(self.scores.shape[1], device=self.scores.device) < self.lengths[:, None]

    @functools.cached_property
    def alignment(self) -> Tensor:
        """(B, T) the int64 class of each frame on the numerator's best path, or 0 for padding."""
        return find_best_path_labels(self.numerator, self.scores, self.lengths)

    def frame_accuracy(
        self, by: Level = "classes", silence: SilenceMode = "one-class", soft: bool = False
    ) -> Tensor:
        """Compute whether each class is correct at each frame, with respect to `alignment`.

        Args:
            by: With "classes", a class is correct if it equals the alignment's class. With
                "units", it is correct if the two belong to the same unit.
            silence: When a silence or blank class is correct: by the same rule as other classes
                ("plain"), wherever the alignment has any such class ("one-class"), "never" or
                "always".
            soft: Whether to average over the numerator's posteriors, instead of using its best
                path.

        Returns:
            (B, T, C) accuracies from 0 to 1, with no gradient. The values for padding are not
            meaningful.

        Raises:
            InputError: `by` or `silence` is not one of these names.
        """
        for kind, name, literal_type in (("level", by, Level), ("silence", silence, SilenceMode)):
            if name not in (choices := get_args(literal_type.__value__)):
                raise make_unknown_name_error(kind, name, choices)
        scores = self.scores.detach().to(torch.promote_types(self.scores.dtype, torch.float32))
        class_units = upload_tensor(self.lang.class_units, scores.device)
        is_silence = (class_units == 0) | (class_units == self.lang.silence)
        # Two classes match if they are in the same group.
        if by == "units":
            groups = class_units
        else:
            groups = torch.arange(len(class_units), device=scores.device)
        if silence == "one-class":
            groups = groups.masked_fill(is_silence, -1)
        matches = (groups[:, None] == groups).to(scores.dtype)
        if soft:
            accuracy = frame_posteriors(self.numerator, scores, self.lengths) @ matches
        else:
            accuracy = matches[self.alignment]
        if silence == "never":
            return accuracy.masked_fill(is_silence, 0)
        if silence == "always":
            return accuracy.masked_fill(is_silence, 1)
        return accuracy

    @functools.cached_property
    def reference_lattice(self) -> Lattice:
        """The B lattices of the transcripts' paths in the unigram graph.

        The search is exact, and its result is pruned to `output_beam` and `max_density`. The scores
        include `acoustic_scale`, and are differentiable with respect to `scores`.
        """
        return generate_reference_lattices(self)

    @functools.cached_property
    def lattice(self) -> Lattice:
        """The B denominator lattices, from a beam search of the unigram graph.

        Each has the paths of `reference_lattice` exactly once: they replace any paths with the
        transcript's words that the search found.
        """
        return generate_denominator_lattices(self)

    def rescore_lattices(
        self, build: Callable[..., Fsa], *options: Any, detached_frames: Tensor | None = None
    ) -> RescoredLattices:
        """Apply the current scores to fixed lattices, which are built unless they were stored.

        Args:
            build: `build(batch, *options)` returns the B fixed lattices, on the device of `scores`.
            *options: Numbers and strings. With the name of `build`, they identify stored lattices.
            detached_frames: (B, T) true for the frames whose scores get no gradient, or None.

        Returns:
            The lattices with `scores` times `acoustic_scale`.
        """
        name = f"{build.__module__}.{build.__qualname__}{options}"
        if name not in self.fixed_lattices:
            self.fixed_lattices[name] = build(self, *options)
        scores = self.lattice_options.acoustic_scale * self.scores
        if detached_frames is not None:
            scores = scores.detach().where(detached_frames[..., None], scores)
        return RescoredLattices(self.fixed_lattices[name], scores, self.mask)
