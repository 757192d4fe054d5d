"""Open-addressing hash tables for numba kernels, keyed by pairs of integers.

A table is an integer array of slots. A slot holds -1 if it is empty, and otherwise the index of
an entry. The caller stores the entries' keys in two arrays.
"""

from typing import Any

import numpy as np

from fsa_train.jit.decorators import compile_inline_without_refcount


@compile_inline_without_refcount
def compute_hash_bucket(first_key: int, second_key: int, table_size: int) -> int:
    """Return the slot, from 0 to `table_size - 1`, at which the search for a pair begins."""
    hash_value = (first_key * 0x9E3779B1 + second_key * 0x85EBCA77) & 0xFFFFFFFF
    return (hash_value * table_size) >> 32


@compile_inline_without_refcount
def find_hash_slot(
    table: np.ndarray,
    first_keys: np.ndarray,
    second_keys: np.ndarray,
    first_key: int,
    second_key: int,
) -> Any:
    """Find the pair (`first_key`, `second_key`) by linear probing.

    Args:
        table: (N,) the slots. At least one must be empty.
        first_keys, second_keys: (E,) the two halves of each entry's key.
        first_key, second_key: The key to find.

    Returns:
        The uint64 index of the slot that holds the pair's entry or, if the pair is absent, of the
        empty slot in which to insert it.
    """
    slot = np.uint64(compute_hash_bucket(first_key, second_key, len(table)))
    last_slot = np.uint64(len(table) - 1)
    while table[slot] >= 0:
        entry = np.uint32(table[slot])
        if first_keys[entry] == first_key and second_keys[entry] == second_key:
            break
        slot = slot + np.uint64(1) if slot < last_slot else np.uint64(0)
    return slot
