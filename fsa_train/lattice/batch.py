"""The container part of `Lattice`: its fields, indexing, stacking, loading and saving."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.lattice import arcs, stacking
from fsa_train.lattice.edits import SCORE_COLUMNS, ScoreTracker
from fsa_train.lattice.formats import files
from fsa_train.lattice.formats.native import LatticeFields
from fsa_train.lattice.scales import Scales


@dataclass(frozen=True, eq=False, repr=False)
class LatticeBatch:
    """A batch of B lattices with A arcs in total. `Lattice` documents the fields."""

    fsa: Fsa
    ids: list[str]
    partial: list[bool]
    frame_shift: float = 0.01
    level: Literal["frames", "phones", "words"] = "frames"
    scales: list[Scales] = field(default_factory=list)
    _tracker: ScoreTracker = field(init=False)

    def __post_init__(self) -> None:
        lattice_count = len(self.fsa)
        object.__setattr__(self, "scales", self.scales or [Scales()] * lattice_count)
        for name in ("ids", "partial", "scales"):
            count = len(getattr(self, name))
            if count != lattice_count:
                raise InputError(f"{name} has {count} entries for {lattice_count} lattices")
        object.__setattr__(self, "_tracker", ScoreTracker(self.fsa, self.scales))

    def _get_fsa(self) -> Fsa:
        """Return `fsa` with any edit of its scores propagated. Every operation calls this first."""
        self._tracker.propagate_edits()
        return self.fsa

    def _get_fields(self) -> LatticeFields:
        return LatticeFields(
            self._get_fsa(), self.ids, self.partial, self.frame_shift, self.level, self.scales
        )

    def _replace_fields(self, fsa: Fsa, **changes: Any) -> Self:
        return dataclasses.replace(self, fsa=fsa, **changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._get_fields())

    @classmethod
    def load(
        cls,
        path: PathLike,
        words: SymbolTable | PathLike | None = None,
        frame_shift: float = 0.01,
        per_lm_weight: bool = False,
    ) -> Self:
        """Read lattices in the native format, Kaldi's text format or HTK's SLF.

        The format is detected from the contents. A file whose name ends in `.gz` is decompressed.

        Args:
            path: A file, or a directory of SLF files that `save` wrote.
            words: The word table for a Kaldi archive, or the path of its `words.txt`.
            frame_shift: The duration of a frame in seconds, for Kaldi's format and SLF, which do
                not record it.
            per_lm_weight: Whether to divide an SLF's scores by its `lmscale`, if that exceeds 1, so
                that the posteriors are not too peaked.

        Returns:
            The lattices, on the CPU. Kaldi's format and SLF give word lattices.

        Raises:
            InputError: The file is missing, truncated or malformed, or is a binary Kaldi archive.
        """
        return cls(*files.read_lattice_file(path, words, frame_shift, per_lm_weight))

    def save(self, path: PathLike, format: str | None = None) -> None:
        """Write the lattices to a file.

        Args:
            path: The output file, which is compressed if its name ends in `.gz`. HTK reads only one
                lattice from a file, so for several lattices in SLF, `path` becomes a directory.
            format: "native", "kaldi" or "slf". By default, `.lat`, `.txt` and `.ark` select
                "kaldi", `.slf` and `.htk` select "slf", and any other suffix selects "native".

        Raises:
            InputError: A score is NaN, or the format is unknown or cannot represent the lattices.
        """
        files.write_lattice_file(path, format, self._get_fields())

    @classmethod
    def stack(cls, lattices: Iterable[Self]) -> Self:
        """Concatenate batches of lattices.

        Args:
            lattices: One or more batches with the same `level` and `frame_shift`.

        Returns:
            One batch, with the arc attributes that all the inputs have. Each lattice keeps its
            scales. If the word tables differ, they are merged, and word ids can change.

        Raises:
            InputError: `lattices` is empty, or their levels or frame shifts differ.
        """
        batches = list(lattices)
        if not batches:
            raise InputError("lattices is empty: there are no lattices to stack")
        settings = {(batch.frame_shift, batch.level) for batch in batches}
        if len(settings) > 1:
            raise InputError(
                f"cannot stack lattices whose frame shifts or levels differ: {sorted(settings)}"
            )
        fsa = stacking.stack_lattices([batch._get_fsa() for batch in batches])
        scales = [lattice_scales for batch in batches for lattice_scales in batch.scales]
        had_lm_scores = any("lm_scores" in batch.fsa.attributes for batch in batches)
        if had_lm_scores and "lm_scores" not in fsa.attributes:
            # The LM's part of the graph scores is lost, so rescoring must not infer it.
            scales = [lattice_scales._replace(is_known=False) for lattice_scales in scales]
        return batches[0]._replace_fields(
            fsa,
            ids=[id for batch in batches for id in batch.ids],
            partial=[is_partial for batch in batches for is_partial in batch.partial],
            scales=scales,
        )

    def __len__(self) -> int:
        """Return B, the number of lattices."""
        return len(self.ids)

    def __getitem__(self, index: int | slice | Sequence[int]) -> Self:
        """Return the batch of the selected lattices. An integer index gives a batch of one."""
        indices = np.atleast_1d(np.arange(len(self))[index]).tolist()
        return self._select_lattices(self._get_fsa(), indices)

    def __iter__(self) -> Iterator[Self]:
        """Iterate over the lattices, each as a batch of one."""
        fsa = self._get_fsa()
        return (self._select_lattices(fsa, [index]) for index in range(len(self)))

    def _select_lattices(self, fsa: Fsa, indices: list[int]) -> Self:
        return self._replace_fields(
            fsa[indices],
            ids=[self.ids[index] for index in indices],
            partial=[self.partial[index] for index in indices],
            scales=[self.scales[index] for index in indices],
        )

    def __getattr__(self, name: str) -> Any:
        if name == "fsa" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._get_fsa() if name in SCORE_COLUMNS else self.fsa, name)

    def __repr__(self) -> str:
        return f"Lattice({len(self)} utterances, {self.fsa.num_arcs} arcs of {self.level})"

    def _repr_svg_(self) -> str | None:
        return self._get_fsa()._repr_svg_()

    def to(self, device: torch.device | str) -> Self:
        """Return the lattices with their tensors on `device`. Gradients are preserved."""
        return self._replace_fields(self._get_fsa().to(device))

    def declare_scales(
        self, acoustic: float = 1.0, graph: float = 1.0, word_penalty: float = 0.0
    ) -> Self:
        """Record the weights that were applied to the scores or the graph before `intersect`.

        Args:
            acoustic: The factor that the scorer's output was multiplied by.
            graph: The factor that the graph's scores were multiplied by.
            word_penalty: The amount that was then subtracted for each word.

        Returns:
            Lattices with the same scores, and with these weights as their `scales`.
        """
        scales = Scales().apply_weights(float(acoustic), float(graph), float(word_penalty))
        return self._replace_fields(self._get_fsa().replace(), scales=[scales] * len(self))

    @property
    def frames(self) -> Tensor:
        """(A,) the frame at which each arc starts. It is the same as `start`."""
        return self.fsa.start

    @property
    def owners(self) -> Tensor:
        """(A,) the index in the batch of the utterance that each arc belongs to."""
        return arcs.get_utterance_indices(self.fsa)

    @property
    def lengths(self) -> Tensor:
        """(B,) the length of each lattice, in frames."""
        return self.end.new_zeros(len(self)).scatter_reduce(0, self.owners, self.end, "amax")
