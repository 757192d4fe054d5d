"""An n-gram model for rescoring lattices."""

import functools
from dataclasses import dataclass, field

from fsa_train.common.files import PathLike
from fsa_train.common.text import SPECIAL_SYMBOLS, get_word_key
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.lm.arpa import make_ngram_graph, read_arpa


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A back-off n-gram model for `Lattice.rescore`. Load it once to rescore many lattices.

    Attributes:
        graph: The model as a graph in compressed sparse row form, with a state for each history
            and natural logarithms as scores. State 0 is the empty history, with the unigram arcs.
        labels: The label of each word in `graph`, from 1. Words are exactly as in the ARPA file.
    """

    graph: CsrGraph
    labels: dict[str, int]
    _label_cache: dict[str, int | None] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def load(path: PathLike) -> "LanguageModel":
        """Read a model in ARPA format.

        Args:
            path: The ARPA file, which is gzipped if its name ends in `.gz`.

        Raises:
            InputError: The file is unreadable, malformed or truncated, or is a binary model.
        """
        labels: dict[str, int] = {}
        ngrams = read_arpa(path)
        graph = make_ngram_graph(ngrams, lambda word: labels.setdefault(word, len(labels) + 1))
        return LanguageModel(graph, labels)

    def find_label(self, word: str) -> int | None:
        """Return the label of the model's word that best matches `word`, or None if none does.

        An exact match is preferred, then a word that differs only in letter case, then one that
        also differs in punctuation. Ties go to the highest unigram probability. The special
        symbols `<eps>`, `<s>` and `</s>` have the epsilon label, 0.
        """
        if word not in self._label_cache:
            self._label_cache[word] = self._match_word(word)
        return self._label_cache[word]

    def _match_word(self, word: str) -> int | None:
        if get_word_key(word) in SPECIAL_SYMBOLS:
            return 0
        if word in self.labels:
            return self.labels[word]
        candidates = self._words_by_key.get(get_word_key(word))
        if not candidates:
            return None
        for candidate in candidates:
            if candidate.casefold() == word.casefold():
                return self.labels[candidate]
        return self.labels[candidates[0]]

    @functools.cached_property
    def _words_by_key(self) -> dict[str, list[str]]:
        """The model's words for each result of `get_word_key`, most probable first."""
        unigram_arcs = slice(self.graph.row_splits[1])
        labels = self.graph.labels[unigram_arcs].tolist()
        scores = dict(zip(labels, self.graph.scores[unigram_arcs].tolist(), strict=True))
        words_by_key: dict[str, list[str]] = {}
        for word in sorted(self.labels, key=lambda word: -scores.get(self.labels[word], -1e30)):
            words_by_key.setdefault(get_word_key(word), []).append(word)
        return words_by_key
