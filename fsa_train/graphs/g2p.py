"""Grapheme-to-phoneme conversion (G2P) by a joint-sequence model (Bisani and Ney, 2008).

The model is an n-gram of the graphones that `align_entries` finds in a lexicon. A word's
pronunciation is that of the most probable graphone sequence with its letters. The serialized model
holds the alignments, which are much smaller than the n-gram that is estimated from them.
"""

import json
import unicodedata
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fsa_train.common.text import get_word_key
from fsa_train.graphs.graphone_alignment import align_entries
from fsa_train.graphs.lexicon_formats import Entry
from fsa_train.jit.decorators import compile_kernel

_ORDER = 7
_MAX_HYPOTHESES = 24
_BEAM = 10.0  # In nats.
_START, _END, _FIRST_GRAPHONE = range(3)  # the tokens of the n-gram
_TOKEN_DTYPE = "<i4"
_SPOKEN_PUNCTUATION = "#%&*@/\\[]{}"  # These mark tags such as [noise], or are read as words.


class _Ngram(NamedTuple):
    """A back-off n-gram as a trie with N nodes. Node 0 is the empty history.

    Attributes:
        child_splits: (N + 1,) node n has the children `child_splits[n]:child_splits[n + 1]`.
        tokens: (N,) the last token of each node, which ascends among a node's children.
        scores: (N,) the log-probability of that token after the node's parent.
        suffixes: (N,) the node without the first token.
        backoff_scores: (N,) the logarithm of the back-off weight, with the node as the history.
    """

    child_splits: np.ndarray
    tokens: np.ndarray
    scores: np.ndarray
    suffixes: np.ndarray
    backoff_scores: np.ndarray


def train_g2p_model(entries: Iterable[Entry]) -> bytes:
    """Return the serialized model of a lexicon's entries, for `G2pModel`."""
    pairs = dict.fromkeys((_get_letters(entry.word), entry.units[::-1]) for entry in entries)
    alignments = align_entries([(letters, phones) for letters, phones in pairs if letters])
    graphones = sorted({graphone for alignment in alignments for graphone in alignment})
    token_ids = {graphone: token for token, graphone in enumerate(graphones, _FIRST_GRAPHONE)}
    tokens: list[int] = []
    for alignment in alignments:
        tokens += _START, *map(token_ids.__getitem__, alignment), _END
    token_bytes = np.array(tokens, _TOKEN_DTYPE).tobytes()
    return zlib.compress(json.dumps(graphones).encode() + b"\n" + token_bytes, level=1)


class G2pModel:
    """Generates the pronunciations of words.

    Args:
        serialized_model: The result of `train_g2p_model`.
    """

    def __init__(self, serialized_model: bytes) -> None:
        header, _, token_bytes = zlib.decompress(serialized_model).partition(b"\n")
        graphones = json.loads(header)
        self._token_phones: list[list[str]] = [[]] * _FIRST_GRAPHONE + [
            phones for _, phones in graphones
        ]
        self._has_phones = np.array([bool(phones) for phones in self._token_phones])
        self._token_ranges: dict[str, list[int]] = {}  # A letter's graphones are consecutive.
        for token, (letter, _) in enumerate(graphones, _FIRST_GRAPHONE):
            self._token_ranges.setdefault(letter, [token, token])[1] = token + 1
        tokens = np.frombuffer(token_bytes, _TOKEN_DTYPE).astype(np.int64)
        self._ngram = _estimate_ngram(tokens) if graphones else None
        self._pronunciations: dict[str, tuple[str, ...]] = {}

    def generate_pronunciation(self, word: str) -> tuple[str, ...]:
        """Return the phones of `word`.

        There are none if it has a digit, a symbol, or a letter that the lexicon lacks. Accents and
        punctuation that the lexicon lacks are ignored.
        """
        if word not in self._pronunciations:
            self._pronunciations[word] = self._decode_letters(_get_letters(word))
        return self._pronunciations[word]

    def _decode_letters(self, letters: str) -> tuple[str, ...]:
        if self._ngram is None or any(
            letter.isalpha() and letter not in self._token_ranges for letter in letters
        ):
            return ()
        ranges = [self._token_ranges[letter] for letter in letters if letter in self._token_ranges]
        token_ranges = np.array([*ranges, [_END, _END + 1]])
        tokens = _find_best_tokens(self._ngram, token_ranges, self._has_phones).tolist()
        return tuple(phone for token in tokens for phone in self._token_phones[token])[::-1]


def _get_letters(word: str) -> str:
    """Return the letters that the model reads for `word`, or "" if it has a digit or a symbol.

    Decomposition separates accents from letters, and splits Hangul syllables. The order is
    reversed, because a word's ending determines its stress in many languages.
    """
    letters = unicodedata.normalize("NFD", get_word_key(word))
    if not letters.isalpha() and any(
        unicodedata.category(letter)[0] in "NS" or letter in _SPOKEN_PUNCTUATION
        for letter in letters
    ):
        return ""
    return letters[::-1]


def _estimate_ngram(tokens: np.ndarray) -> _Ngram:
    """Estimate an interpolated, modified Kneser-Ney model from concatenated token sequences."""
    token_count = tokens.max() + 1
    # Each level of the trie has the keys (parent and token), suffixes and counts of one order.
    levels: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    end_indices = np.arange(len(tokens))  # where the n-grams of the current order end
    nodes = np.zeros(len(tokens), np.int64)  # the longest n-gram so far that ends at each index
    node_count = 1
    for _ in range(_ORDER):
        keys, inverse, counts = np.unique(
            nodes[end_indices - 1] * token_count + tokens[end_indices],
            return_inverse=True,
            return_counts=True,
        )
        suffixes = np.empty_like(keys)
        suffixes[inverse] = nodes[end_indices]
        levels.append((keys, suffixes, counts))
        nodes[end_indices] = node_count + inverse
        node_count += len(keys)
        end_indices = end_indices[tokens[end_indices] != _END] + 1

    keys, suffixes, counts = (
        np.concatenate([[0], *arrays]) for arrays in zip(*levels, strict=True)
    )
    parents, node_tokens = np.divmod(keys, token_count)
    # An n-gram counts its distinct left extensions, if it has any.
    extension_counts = np.bincount(suffixes, minlength=node_count)
    counts = np.where(extension_counts > 0, extension_counts, counts)
    probabilities = np.full(node_count, 1 / token_count)
    backoff_weights = np.ones(node_count)
    end = 1
    for level_keys, _, _ in levels:
        level = slice(end, end := end + len(level_keys))
        histories = parents[level]
        discounts = _compute_discounts(counts[level])
        totals = np.bincount(histories, counts[level])[histories]
        backoff_weights[histories] = np.bincount(histories, discounts)[histories] / totals
        lower_order_terms = backoff_weights[histories] * probabilities[suffixes[level]]
        probabilities[level] = (counts[level] - discounts) / totals + lower_order_terms
    child_splits = 1 + np.searchsorted(parents[1:], np.arange(node_count + 1))
    return _Ngram(
        child_splits, node_tokens, np.log(probabilities), suffixes, np.log(backoff_weights)
    )


def _compute_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discount (N,) of each of one order's `counts` (N,), as Chen and Goodman do."""
    count_frequencies = np.bincount(counts, minlength=5)[1:5] + 1.0
    base = count_frequencies[0] / (count_frequencies[0] + 2 * count_frequencies[1])
    small_counts = np.arange(1, 4)
    ratios = count_frequencies[1:] / count_frequencies[:-1]
    discounts = small_counts - (small_counts + 1) * base * ratios
    return discounts.clip(0.3 * small_counts, 0.95 * small_counts)[counts.clip(max=3) - 1]


@compile_kernel
def _find_best_tokens(
    ngram: _Ngram, token_ranges: np.ndarray, has_phones: np.ndarray
) -> np.ndarray:
    """Find the best token sequence that has a phone, by beam search.

    Args:
        ngram: The model, over V tokens.
        token_ranges: (L, 2) the first token that each step allows, and the end of that range.
        has_phones: (V,) whether each token has a phone.

    Returns:
        (L,) the tokens, or an empty array if no hypothesis has a phone.
    """
    child_splits, node_tokens, node_scores, suffixes, backoff_scores = ngram
    step_count = len(token_ranges)
    # Row i has the hypotheses after i steps. A node's last token is that of the step.
    nodes, predecessors, phone_flags = np.zeros((3, step_count + 1, _MAX_HYPOTHESES), np.int64)
    scores = np.full((step_count + 1, _MAX_HYPOTHESES), -np.inf)
    nodes[0, 0] = child_splits[0] + _START
    scores[0, 0] = 0.0
    for step in range(step_count):
        first_token, end_token = token_ranges[step]
        new_nodes = nodes[step + 1]
        new_scores = scores[step + 1]
        threshold = -np.inf
        for hypothesis in range(_MAX_HYPOTHESES):
            if step == step_count - 1 and not phone_flags[step, hypothesis]:
                continue
            is_expanded = np.zeros(end_token - first_token, np.bool_)
            history = nodes[step, hypothesis]
            history_score = scores[step, hypothesis]
            while history_score > threshold:
                begin = child_splits[history]
                end = child_splits[history + 1]
                begin += np.searchsorted(node_tokens[begin:end], first_token)
                for node in range(begin, end):
                    token = node_tokens[node]
                    if token >= end_token:
                        break
                    score = history_score + node_scores[node]
                    if score > threshold and not is_expanded[token - first_token]:
                        # Replace the hypothesis with the same node, or else the worst one.
                        slot = 0
                        for other_slot in range(_MAX_HYPOTHESES):
                            if new_nodes[other_slot] == node:
                                slot = other_slot
                                break
                            if new_scores[other_slot] < new_scores[slot]:
                                slot = other_slot
                        if score > new_scores[slot]:
                            new_nodes[slot] = node
                            new_scores[slot] = score
                            predecessors[step + 1, slot] = hypothesis
                            has_phone = phone_flags[step, hypothesis] or has_phones[token]
                            phone_flags[step + 1, slot] = has_phone
                            if has_phone:
                                threshold = max(threshold, score - _BEAM)
                    is_expanded[token - first_token] = True
                if history == 0:
                    break
                history_score += backoff_scores[history]
                history = suffixes[history]
    hypothesis = int(np.argmax(scores[step_count]))
    tokens = np.empty(step_count if scores[step_count, hypothesis] > -np.inf else 0, np.int64)
    for step in range(len(tokens), 0, -1):
        tokens[step - 1] = node_tokens[nodes[step, hypothesis]]
        hypothesis = predecessors[step, hypothesis]
    return tokens
