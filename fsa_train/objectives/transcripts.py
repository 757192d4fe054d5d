"""The compilation of a batch's transcripts, which a DataLoader worker can do before the step."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.engine.backends import build_gpu_host_tables
from fsa_train.engine.inputs import PreparedGraphs
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang, Transcript
from fsa_train.objectives.lattice_store import LatticeStore, StoredLattices, UtteranceKey


@dataclass(frozen=True, eq=False)
class CompiledTranscripts:
    """The result of `compile_transcripts` for B transcripts. Its length is B.

    It holds no symbol table, so the cost of pickling it does not depend on the vocabulary's size.

    Attributes:
        word_ids: The result of `Lang.word_ids` for each transcript.
        min_frames: (B,) the number of frames that each transcript needs.
        numerator: The stack of B numerators on the CPU, without symbol tables.
        graphs: The validated arcs of `numerator` with their tables, or None.
        lang_sizes: The numbers of classes and words of the Lang that compiled the transcripts.
        lattices: What the `lattice_store` had for these utterances, or None without a store.
    """

    word_ids: list[list[int]]
    min_frames: np.ndarray
    numerator: Fsa
    graphs: PreparedGraphs | None
    lang_sizes: tuple[int, int]
    lattices: StoredLattices | None = None

    def __len__(self) -> int:
        """Return the number of transcripts, B."""
        return len(self.word_ids)

    def pin_memory(self) -> "CompiledTranscripts":
        """Return a copy whose arcs and tables are in pinned memory. A DataLoader calls this."""
        graphs = None if self.graphs is None else self.graphs.pin_memory()
        lattices = None if self.lattices is None else self.lattices.map_tensors(Tensor.pin_memory)
        return dataclasses.replace(self, graphs=graphs, lattices=lattices)

    def resolve_words(self, lang: Lang) -> tuple[Lang, list[list[int]], Fsa]:
        """Return the results of `lang.resolve_ids`, and the numerators with their symbol tables.

        Raises:
            InputError: `lang` differs in size from the Lang that compiled the transcripts.
        """
        if _get_lang_sizes(lang) != self.lang_sizes:
            raise InputError(
                f"the transcripts were compiled by a Lang with (classes, words) = "
                f"{self.lang_sizes}, but the Lang of the loss has {_get_lang_sizes(lang)}"
            )
        lang, word_ids = lang.resolve_ids(self.word_ids)
        numerator = self.numerator.replace(label_symbols=lang.classes, word_symbols=lang.words)
        if self.graphs is not None:
            self.graphs.share_host_tables_with(numerator)
        return lang, word_ids, numerator


def compile_transcripts(
    lang: Lang,
    transcripts: Sequence[Transcript],
    ids: Sequence[str] | None = None,
    for_gpu: bool = False,
    lattice_store: LatticeStore | None = None,
) -> CompiledTranscripts:
    """Compile the numerators of a batch on the CPU, for example in a DataLoader's `collate_fn`.

    Args:
        lang: The Lang of the loss.
        transcripts: B texts, lists of words or lists of word ids.
        ids: B utterance ids, for error messages and for `lattice_store`.
        for_gpu: Whether to also validate the graphs and build the tables of the GPU kernels. This
            does not use the GPU, and the result is valid for any device.
        lattice_store: If given, the utterances' stored lattices are loaded from it, and the loss
            writes to it those that it generates. This requires `ids`.

    Returns:
        An object that `SequenceLoss` accepts in place of `transcripts`. It can be pickled, and a
        DataLoader with `pin_memory=True` pins it.

    Raises:
        InputError: `transcripts` is a string, `ids` differs from it in length, a word has no
            pronunciation, or `lattice_store` has a damaged file or is given without `ids`.
    """
    if isinstance(transcripts, str):
        raise InputError("transcripts must be a list of transcripts, not one string")
    if lattice_store is not None and ids is None:
        raise InputError("lattice_store requires ids, which identify the utterances' lattices")
    names = range(len(transcripts)) if ids is None else ids
    if len(names) != len(transcripts):
        raise InputError(f"expected {len(transcripts)} ids, one per transcript, not {len(names)}")
    word_ids = [
        lang.word_ids(text, str(name)) for text, name in zip(transcripts, names, strict=True)
    ]
    numerator, _, min_frames = lang.expand_transcripts(word_ids)
    graphs = None
    if for_gpu:
        graphs = PreparedGraphs.from_arguments(numerator)
        build_gpu_host_tables(graphs)
    numerator = numerator.replace(label_symbols=None, word_symbols=None)
    lattices = None
    if lattice_store is not None:
        keys = list(map(UtteranceKey, map(str, names), word_ids))
        lattices = StoredLattices.load(lattice_store, keys)
    lang_sizes = _get_lang_sizes(lang)
    return CompiledTranscripts(word_ids, min_frames, numerator, graphs, lang_sizes, lattices)


def _get_lang_sizes(lang: Lang) -> tuple[int, int]:
    return lang.num_classes, len(lang.words)
