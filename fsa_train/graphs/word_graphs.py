"""Word graphs (G) from ARPA files, from users' automata, and from the training text's unigram."""

import functools
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import PathLike
from fsa_train.common.text import SPECIAL_SYMBOLS, convert_case, get_word_key
from fsa_train.fsa import csr_graph
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.fsa.validation import validate_fsa
from fsa_train.graphs.lexicon import UNKNOWN, Lexicon, describe_hashed_id
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.lm.arpa import make_ngram_graph, read_arpa

log = logging.getLogger(__name__)


class WordGraph(NamedTuple):
    """A graph whose labels index `words` and `pronunciations`, which extend those of a lexicon."""

    graph: CsrGraph
    words: SymbolTable
    pronunciations: Pronunciations


@dataclass(frozen=True, eq=False)
class Unigram:
    """The lowest order of a word n-gram, over V words.

    Attributes:
        labels: (V + 1,) -1 for the end of the sentence, then the word ids in ascending order.
        scores: (V + 1,) their log-probabilities.
    """

    labels: np.ndarray
    scores: np.ndarray

    @staticmethod
    def from_ngram(ngram_graph: CsrGraph) -> "Unigram":
        """Return the unigram of a graph from `make_ngram_graph`, which is the arcs of state 0."""
        arc_count = ngram_graph.row_splits[1]
        return Unigram(ngram_graph.labels[:arc_count], ngram_graph.scores[:arc_count])

    def make_graph(self) -> CsrGraph:
        """Return a word graph with one state, which has a self-loop for each word."""
        starts = np.zeros(1, np.int64)
        row_splits = np.array([0, len(self.labels)])
        return CsrGraph(starts, row_splits, np.zeros_like(self.labels), self.labels, self.scores)

    def score_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the scores (N,) of `labels` (N,). A missing word gets the lowest score."""
        indices = np.searchsorted(self.labels, labels).clip(max=len(self.labels) - 1)
        scores = self.scores[indices]
        is_missing = self.labels[indices] != labels
        if is_missing.any():
            scores[is_missing] = self._min_score
        return scores

    @functools.cached_property
    def _min_score(self) -> float:
        return self.scores.min()


def read_word_graph(path: PathLike, lexicon: Lexicon) -> WordGraph:
    """Read an ARPA file as a word graph.

    Args:
        path: The ARPA file.
        lexicon: Words that it neither lists nor can tokenize are omitted, with a warning.

    Returns:
        The graph, whose word table is the lexicon's followed by the LM's new words.

    Raises:
        InputError: The file is invalid, has no word of the lexicon, or cannot end a sentence.
    """
    ngrams = read_arpa(path)
    vocabulary = dict.fromkeys(word for ngram in ngrams for word in ngram)
    lm_words = [
        word for word in vocabulary if get_word_key(word) not in (*SPECIAL_SYMBOLS, UNKNOWN)
    ]
    lexicon = lexicon.with_words(lm_words)
    labels = {}
    missing_words = []
    for word in lm_words:
        if word_id := lexicon.find_word(word):
            labels[word] = word_id
        else:
            missing_words.append(word)
    if not labels:
        raise InputError(
            f"{path}: the lexicon has none of its words ({format_name_list(missing_words)})"
        )
    words = lexicon.words
    pronunciations = lexicon.pronunciations
    if homophones := _find_homophones(labels, lexicon, path):
        words = words.make_extension()
        original_ids = {words.add(form): labels[word] for word, form in homophones.items()}
        labels |= {word: words.id(form) for word, form in homophones.items()}
        copies = pronunciations.select_words(np.array(list(original_ids.values())))
        pronunciations = pronunciations.concatenate_words(copies)
    graph = make_ngram_graph(ngrams, labels.get)
    if not (graph.labels > 0).any():
        raise InputError(f"{path}: no n-gram predicts a word of the lexicon")
    if not (graph.labels < 0).any():
        raise InputError(f"{path}: no n-gram ends in </s>, so no sentence can end")
    if missing_words:
        log.warning(
            "%s: %d words have no pronunciation, and are omitted: %s",
            path,
            len(missing_words),
            format_name_list(missing_words),
        )
    return WordGraph(graph, words, pronunciations)


def _find_homophones(labels: dict[str, int], lexicon: Lexicon, path: PathLike) -> dict[str, str]:
    """Return a dict from each LM word that needs a separate id to the form that is output for it.

    An LM that has both `boys` and `boys'` gives them different contexts, so each keeps its scores.
    Forms that differ in case or in other punctuation are merged into one word with the arcs of
    all of them, and are logged.
    """
    words_by_label = defaultdict(list)
    for word, label in labels.items():
        words_by_label[label].append(word)
    homophones = {}
    merge_descriptions = []
    for label, words in words_by_label.items():
        if len(words) == 1:
            continue
        stem = lexicon.words[label].strip("'")
        for word in words:
            form = convert_case(word, lexicon.letter_case)
            if form.strip("'") == stem and form not in lexicon.words:
                homophones[word] = form
        merged_words = [word for word in words if word not in homophones]
        if len(merged_words) > 1:
            merge_descriptions.append(" = ".join(merged_words))
    if merge_descriptions:
        log.warning(
            "%s: words that differ only in case or punctuation are merged (keep_case separates "
            "them): %s",
            path,
            format_name_list(merge_descriptions),
        )
    return homophones


def assign_silence_probabilities(
    graph: CsrGraph, word_probabilities: np.ndarray, default_probability: float
) -> np.ndarray:
    """Find the probability of a silence at each state of a word graph, from the word before it.

    Args:
        graph: One word graph, with W states.
        word_probabilities: (V,) the probability after each word, and in entry 0 at the start.
        default_probability: The probability at a state that different words enter, or none, such
            as the unigram state of an n-gram.

    Returns:
        (W,) the probabilities.
    """
    is_word_arc = graph.labels > 0
    states = np.r_[graph.starts, graph.dst[is_word_arc]]
    words = np.r_[0, graph.labels[is_word_arc]]
    state_words = np.full(len(graph.row_splits) - 1, -1)
    state_words[states] = words
    state_words[states[state_words[states] != words]] = -1
    return np.append(word_probabilities, default_probability)[state_words]


def convert_word_fsas(fsas: Fsa, lexicon: Lexicon) -> tuple[CsrGraph, Lexicon]:
    """Convert automata over word ids to CSR form, with the ids of a lexicon.

    Args:
        fsas: Their labels index `fsas.word_symbols` if that is set, as in a word lattice, and
            otherwise `lexicon.words`.
        lexicon: The lexicon of the Lang.

    Returns:
        The word graphs, and `lexicon` extended by their new words.

    Raises:
        InputError: `fsas` is invalid, or a label is out of range or has no pronunciation.
    """
    validate_fsa(fsas)
    word_table = fsas.word_symbols or lexicon.words
    if fsas.num_arcs and (max_label := int(fsas.labels.max())) >= len(word_table):
        raise InputError(
            f"the word graph has label {max_label}, but the highest word id is "
            f"{len(word_table) - 1}{describe_hashed_id(max_label)}"
        )
    if word_table is lexicon.words:
        return csr_graph.from_fsa(fsas), lexicon
    unique_labels, label_indices = fsas.labels.unique(return_inverse=True)
    words = word_table.get_symbols(unique_labels[unique_labels > 0].tolist())
    lexicon = lexicon.with_words(words)
    special_labels = unique_labels[unique_labels <= 0].tolist()
    label_map = unique_labels.new_tensor(
        special_labels + lexicon.get_ids(words, "in the word graph")
    )
    return csr_graph.from_fsa(fsas.replace(labels=label_map[label_indices])), lexicon
