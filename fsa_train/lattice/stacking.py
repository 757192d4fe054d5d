"""Stacking batches of lattices, and the union of two lattices."""

from collections.abc import Sequence

import numpy as np
import torch

from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.lattice.arcs import get_utterance_indices, renumber_states


def stack_lattices(fsas: Sequence[Fsa]) -> Fsa:
    """Return one stack of all the lattices in `fsas`, with the attributes that they all have.

    If the word tables differ, the words get ids in a copy of the first table, extended as needed.
    """
    tables = dict.fromkeys(fsa.word_symbols for fsa in fsas)
    common_names = set.intersection(*(set(fsa.attributes) for fsa in fsas))
    fsas = [_select_attributes(fsa, common_names) for fsa in fsas]
    if len(tables) > 1 and None not in tables:
        merged_table = SymbolTable(next(iter(tables)))  # type: ignore[arg-type]
        fsas = [_remap_words(fsa, merged_table) for fsa in fsas]
    return Fsa.stack(fsas)


def _select_attributes(fsa: Fsa, names: set[str]) -> Fsa:
    attributes = {name: column for name, column in fsa.attributes.items() if name in names}
    return fsa.replace(attributes=attributes)


def _remap_words(fsa: Fsa, table: SymbolTable) -> Fsa:
    """Return `fsa` with the word ids of `table`, to which any missing words are added."""
    old_table = fsa.word_symbols
    assert old_table is not None
    words = fsa.attributes["aux_labels"]
    old_ids = words.values if isinstance(words, Ragged) else words
    unique_ids, inverse_indices = old_ids.unique(return_inverse=True)
    mapped_ids = [table.add(old_table[id]) if id > 0 else id for id in unique_ids.tolist()]
    new_ids = unique_ids.new_tensor(mapped_ids)[inverse_indices]
    result = fsa.replace(word_symbols=table)
    result.aux_labels = Ragged(words.offsets, new_ids) if isinstance(words, Ragged) else new_ids
    if fsa.label_symbols is old_table:  # The labels of a word lattice are words too.
        return result.replace(labels=new_ids, label_symbols=table)
    return result


def compute_union(fsa: Fsa) -> Fsa:
    """Merge pairs of lattices, so that each pair shares its start state and its final state.

    Args:
        fsa: A stack of 2 B lattices.

    Returns:
        B lattices. Lattice b has the paths of `fsa[b]` and of `fsa[B + b]`.
    """
    # Inner states are those other than the start and final states. The first lattice's come first.
    first_inner_counts, second_inner_counts = np.split(fsa.num_states - 2, 2)
    state_offsets = compute_host_row_splits(first_inner_counts + second_inner_counts + 2)
    lattice_columns = [
        np.tile(state_offsets[:-1], 2),
        np.r_[np.zeros_like(first_inner_counts), first_inner_counts],
        np.tile(state_offsets[1:] - 1, 2),
    ]
    columns = torch.from_numpy(np.stack(lattice_columns)).to(fsa.device)
    start_states, inner_shifts, final_states = columns[:, get_utterance_indices(fsa)]
    local_src = (fsa.src + inner_shifts).where(fsa.src > 0, 0)
    src, arc_map = (start_states + local_src).sort(stable=True)
    dst = (start_states + fsa.dst + inner_shifts).where(fsa.labels >= 0, final_states)
    return renumber_states(fsa, arc_map, src, dst[arc_map], state_offsets)
