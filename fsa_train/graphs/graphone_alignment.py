"""Alignment of the letters of a lexicon's words with their phones, by expectation maximization.

A graphone is one letter together with the phones that it stands for, of which there may be none.
An alignment of an entry is a sequence of graphones that gives its letters and its phones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.hash_table import find_hash_slot

type Graphone = tuple[str, tuple[str, ...]]

_EM_ITERATIONS = 6
# The initial weight of a graphone that does not have exactly one phone, relative to one that does.
_INITIAL_UNEVEN_WEIGHT = 0.1
# A graphone may have enough phones for this fraction of the entries, and always at least two. The
# other entries, such as abbreviations, are not aligned.
_ALIGNED_FRACTION = 0.9


class _Entries(NamedTuple):
    """E entries with L letters and P phones in total. A graphone has at most K phones.

    Attributes:
        letter_splits: (E + 1,) the row splits of `letters`.
        letters: (L,) letter ids.
        phone_splits: (E + 1,) the row splits of the phones.
        substrings: (P + 1, K + 1) an id for the k phones that begin at each index.
    """

    letter_splits: np.ndarray
    letters: np.ndarray
    phone_splits: np.ndarray
    substrings: np.ndarray


def align_entries(entries: Sequence[tuple[str, tuple[str, ...]]]) -> list[list[Graphone]]:
    """Estimate a unigram of graphones, and find the best alignment of each entry under it.

    Args:
        entries: The letters and the phones of each pronunciation. Neither may be empty.

    Returns:
        The alignments, in order, without those of entries that have too many phones per letter.
    """
    if not entries:
        return []
    ratios = [len(phones) / len(letters) for letters, phones in entries]
    max_phones = max(2, math.ceil(np.quantile(ratios, _ALIGNED_FRACTION)))
    all_letters = "".join(letters for letters, _ in entries)
    arrays = _Entries(
        compute_host_row_splits([len(letters) for letters, _ in entries]),
        np.frombuffer(all_letters.encode("utf-32-le"), np.int32).astype(np.int64),
        compute_host_row_splits([len(phones) for _, phones in entries]),
        _number_substrings([phone for _, phones in entries for phone in phones], max_phones),
    )
    graphone_capacity = min(
        len(set(all_letters)) * (int(arrays.substrings.max()) + 1),
        sum(len(letters) * (len(phones) + 1) for letters, phones in entries) * (max_phones + 1),
    )
    phone_counts = iter(_run_alignment(arrays, graphone_capacity).tolist())
    alignments = []
    for letters, phones in entries:
        alignment = []
        end = 0
        for letter, phone_count in zip(letters, phone_counts, strict=False):
            alignment.append((letter, phones[end : end + phone_count]))
            end += phone_count
        if end:
            alignments.append(alignment)
    return alignments


def _number_substrings(phones: list[str], max_length: int) -> np.ndarray:
    """Return `_Entries.substrings`. Equal substrings have equal ids, and the empty one has 0."""
    ids_by_phone = {phone: index for index, phone in enumerate(dict.fromkeys(phones))}
    phone_ids = np.array([ids_by_phone[phone] for phone in phones] + [0] * max_length)
    substrings = np.zeros((len(phones) + 1, max_length + 1), np.int64)
    for length in range(1, max_length + 1):
        last_phones = phone_ids[length - 1 :][: len(substrings)]
        keys = substrings[:, length - 1] * len(ids_by_phone) + last_phones
        substrings[:, length] = np.unique(keys, return_inverse=True)[1] + substrings.max() + 1
    return substrings


@compile_kernel
def _run_alignment(entries: _Entries, graphone_capacity: int) -> np.ndarray:
    """Run the iterations of EM, and then the Viterbi algorithm.

    Node (i, j) of an entry's lattice has consumed i letters and j phones. An arc from it to
    (i + 1, j + k) is the graphone of letter i and the next k phones.

    Args:
        entries: The entries, with L letters in total.
        graphone_capacity: An upper bound on the number of distinct graphones in the lattices.

    Returns:
        (L,) the number of phones of each letter. All are 0 in an entry that has no alignment.
    """
    letter_splits, letters, phone_splits, substrings = entries
    max_phones = substrings.shape[1] - 1
    hash_table = np.full(2 * graphone_capacity + 1, -1, np.int32)
    graphone_letters, graphone_substrings = np.empty((2, graphone_capacity), np.int64)
    weights, counts = np.zeros((2, graphone_capacity))
    graphone_count = 0
    phone_counts = np.zeros(len(letters), np.int64)

    for iteration in range(_EM_ITERATIONS + 1):
        is_viterbi = iteration == _EM_ITERATIONS
        for entry in range(len(letter_splits) - 1):
            first_letter = letter_splits[entry]
            first_phone = phone_splits[entry]
            letter_count = letter_splits[entry + 1] - first_letter
            phone_count = phone_splits[entry + 1] - first_phone
            forward = np.zeros((letter_count + 1, phone_count + 1))
            best_lengths = np.zeros(forward.shape, np.int64)
            arc_graphones = np.full((letter_count, phone_count + 1, max_phones + 1), -1, np.int32)
            forward[0, 0] = 1.0
            for i in range(letter_count):
                letter = letters[first_letter + i]
                min_end = phone_count - max_phones * (letter_count - i - 1)
                for j in range(min(phone_count, max_phones * i) + 1):
                    for k in range(max(min_end - j, 0), min(max_phones, phone_count - j) + 1):
                        substring = substrings[first_phone + j, k]
                        slot = find_hash_slot(
                            hash_table, graphone_letters, graphone_substrings, letter, substring
                        )
                        if hash_table[slot] < 0:
                            hash_table[slot] = graphone_count
                            graphone_letters[graphone_count] = letter
                            graphone_substrings[graphone_count] = substring
                            weights[graphone_count] = 1.0 if k == 1 else _INITIAL_UNEVEN_WEIGHT
                            graphone_count += 1
                        arc_graphones[i, j, k] = hash_table[slot]
                        probability = forward[i, j] * weights[hash_table[slot]]
                        if not is_viterbi:
                            forward[i + 1, j + k] += probability
                        elif probability > forward[i + 1, j + k] * (1 + 1e-9):
                            # The margin resolves ties, as in double letters, in the same way.
                            forward[i + 1, j + k] = probability
                            best_lengths[i + 1, j + k] = k
            if forward[letter_count, phone_count] < 1e-290:
                continue
            if is_viterbi:
                j = phone_count
                for i in range(letter_count, 0, -1):
                    phone_counts[first_letter + i - 1] = best_lengths[i, j]
                    j -= best_lengths[i, j]
                continue
            backward = np.zeros(forward.shape)
            backward[letter_count, phone_count] = 1 / forward[letter_count, phone_count]
            for i in range(letter_count - 1, -1, -1):
                for j in range(phone_count + 1):
                    for k in range(max_phones + 1):
                        graphone = arc_graphones[i, j, k]
                        if graphone >= 0:
                            probability = weights[graphone] * backward[i + 1, j + k]
                            backward[i, j] += probability
                            counts[graphone] += forward[i, j] * probability
        for graphone in range(graphone_count):
            weights[graphone] = counts[graphone] / len(letters)
            counts[graphone] = 0.0
    return phone_counts
