"""The lexicon: the table of words, their pronunciations, and the lookup of transcripts in it.

A word's key is its result from `normalize_word`, by which it is looked up. Its form is the string
in the word table, which is what decoding outputs.
"""

import copy
from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.common.text import (
    SPECIAL_SYMBOLS,
    LetterCase,
    convert_case,
    get_word_key,
    normalize_word,
    split_words,
    strip_punctuation,
)
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.symbols import EPSILON, FIRST_HASHED_ID, HashedId, SymbolTable
from fsa_train.graphs.lexicon_composition import UnitGraph, compose_lexicon
from fsa_train.graphs.pronunciations import Pronunciations, Variants, make_pronunciations
from fsa_train.graphs.tokenizers import WORD_MARK, WordTokenizer

SILENCE = "SIL"
UNKNOWN = "<unk>"
# An open-vocabulary decoding graph outputs the first of these that has no pronunciation.
OPEN_WORDS = (UNKNOWN, "<oov>")


class Lexicon:
    """An immutable table of words and their pronunciations.

    `with_words` returns an extension, which has more words and shares the arrays of its base.

    Attributes:
        words: The word table. Id 0 is epsilon.
        units: The unit table. Id 0 is epsilon.
        tokenizer: It gives pronunciations to the words that the table lacks. It can be None.
        letter_case: The case of the words that are output. Lookups ignore case and punctuation
            unless it is "keep".
        keep_case: Whether `letter_case` is "keep".
    """

    def __init__(
        self,
        words: SymbolTable,
        units: SymbolTable,
        pronunciations: Pronunciations,
        tokenizer: WordTokenizer | None,
        letter_case: LetterCase,
    ) -> None:
        self.words = words
        self.units = units
        self.tokenizer = tokenizer
        self.letter_case = letter_case
        self.keep_case = letter_case == "keep"
        self._base_pronunciations = pronunciations
        self._unweighted_pronunciations = pronunciations._replace(
            scores=np.zeros(len(pronunciations.scores))
        )
        self._added_variants: list[Variants] = []
        self._added_pronunciations = make_pronunciations([], units)
        self._word_ids: Mapping[str, int] = _index_words(words, pronunciations, self.keep_case)

    @staticmethod
    def from_variants(
        variants_by_word: Mapping[str, Variants],
        tokenizer: WordTokenizer | None,
        unit_names: Sequence[str] | None,
        word_counts: Counter[str],
        has_silence: bool,
        letter_case: LetterCase,
    ) -> "Lexicon":
        """Build a lexicon whose words are sorted by key.

        Args:
            variants_by_word: The explicit pronunciations.
            tokenizer: It adds the words of `word_counts` that have no explicit pronunciation.
            unit_names: The units, without epsilon. A word that needs any other unit is omitted.
                With None, the units are those that the words use.
            word_counts: The counts of the words of the training text. If a word has several
                forms, the most frequent is used.
            has_silence: Whether to add the unit `SILENCE`.
            letter_case: The case of the words that are output.

        Returns:
            The lexicon.
        """
        keep_case = letter_case == "keep"
        explicit_variants = {
            normalize_word(word, keep_case): variants for word, variants in variants_by_word.items()
        }
        # A later form replaces an earlier one with the same key.
        words_by_frequency = (word for word, _ in reversed(word_counts.most_common()))
        forms_by_key = {
            normalize_word(word, keep_case): word
            for word in (*variants_by_word, *words_by_frequency)
        }
        variants_by_key = dict(explicit_variants)
        has_phones = tokenizer is None or tokenizer.kind in ("g2p", "letters")
        for key in forms_by_key.keys() - explicit_variants.keys():
            if keep_case and has_phones and (stem := _find_stem(key, explicit_variants)):
                variants_by_key[key] = explicit_variants[stem]
            elif tokenizer is not None and (pronunciation := tokenizer(key)):
                variants_by_key[key] = {pronunciation: 1.0}

        units_by_key = {
            key: set().union(*variants)
            for key, variants in variants_by_key.items()
            if key not in SPECIAL_SYMBOLS
        }
        if unit_names is None:
            silence_units = [SILENCE] if has_silence else []
            unit_names = sorted(set().union(*units_by_key.values(), silence_units))
        units = SymbolTable([EPSILON, *unit_names])
        if has_silence:
            units.add(SILENCE)

        keys = sorted(
            key for key, names in units_by_key.items() if all(name in units for name in names)
        )
        forms = (key if keep_case else convert_case(forms_by_key[key], letter_case) for key in keys)
        words = SymbolTable([EPSILON, *forms])
        pronunciations = make_pronunciations([{}, *(variants_by_key[key] for key in keys)], units)
        return Lexicon(words, units, pronunciations, tokenizer, letter_case)

    @property
    def tokenizer_kind(self) -> str | None:
        """The tokenizer's `kind`, or None if there is no tokenizer."""
        return self.tokenizer.kind if self.tokenizer else None

    @property
    def is_open_vocabulary(self) -> bool:
        """Whether the units are characters or pieces, so that unit sequences convert to text."""
        return self.tokenizer_kind in ("characters", "pieces")

    @property
    def optional_final_unit(self) -> int:
        """The word delimiter's unit if an utterance's last word may omit it, and otherwise 0."""
        is_optional = self.tokenizer is not None and self.tokenizer.optional_final_mark
        return self.units.id(WORD_MARK) if is_optional else 0

    @property
    def pronunciations(self) -> Pronunciations:
        """The pronunciations of all words.

        An extension copies them at each access, which `select_pronunciations` avoids.
        """
        if not self._added_variants:
            return self._base_pronunciations
        return self._base_pronunciations.concatenate_words(self._added_pronunciations)

    def select_pronunciations(self, word_ids: np.ndarray) -> Pronunciations:
        """Return a copy of the pronunciations of `word_ids` (N,), as words 0 to N - 1."""
        if not self._added_variants:
            return self._base_pronunciations.select_words(word_ids)
        base_word_count = len(self._base_pronunciations.word_splits) - 1
        is_base = word_ids < base_word_count
        base_selection = self._base_pronunciations.select_words(word_ids[is_base])
        candidates = base_selection.concatenate_words(self._added_pronunciations)
        base_indices = is_base.cumsum() - 1
        added_indices = is_base.sum() + word_ids - base_word_count
        return candidates.select_words(np.where(is_base, base_indices, added_indices))

    def format_word(self, word: str) -> str:
        """Return the form of `word` in the table, or for a new word its form in `letter_case`."""
        if (word_id := self._get_table_id(word)) is not None:
            return self.words[word_id]
        if self.keep_case:
            return normalize_word(word, keep_case=True)
        return convert_case(strip_punctuation(word) or word, self.letter_case)

    def convert_word(self, word: str) -> str:
        """Return a `word` of a graph's table in the case that this lexicon outputs."""
        return word if word in self.words else convert_case(word, self.letter_case)

    def convert_table(self, table: SymbolTable) -> SymbolTable:
        """Return a graph's word `table` with `convert_word` applied, and with the same ids."""
        forms = [self.convert_word(word) for word in table]
        return table if forms == list(table) else SymbolTable(forms)

    def split_transcript(self, transcript: Any) -> list[Any]:
        """Return the words of a text, or the items of a sequence of words or word ids."""
        return split_transcript(transcript, self._word_ids, self.keep_case)

    def find_word(self, word: str) -> int | None:
        """Return the id of `word`, a `HashedId` if it is new but can be tokenized, or else None."""
        if (word_id := self._get_table_id(word)) is not None:
            return word_id
        return HashedId(self.format_word(word)) if self._tokenize_new_word(word) else None

    def get_ids(self, words: Iterable[str | int], transcript_name: str) -> list[int]:
        """Look up the words of a transcript.

        Args:
            words: Words or word ids.
            transcript_name: It identifies the transcript in error messages.

        Returns:
            The ids as from `find_word`, with the id of `<unk>` for words that it does not find.

        Raises:
            InputError: An id is out of range, or a word is missing and there is no `<unk>`.
        """
        word_count = len(self.words)
        items: list[Any] = list(words)
        # Training passes ids that were looked up earlier, so this case must be fast.
        if set(map(type, items)) == {int} and min(items) > 0 and max(items) < word_count:
            return items
        word_ids = []
        for item in items:
            word = item.symbol if isinstance(item, HashedId) else item
            word_id = (
                (self.find_word(word) or self.find_word(UNKNOWN)) if isinstance(word, str) else word
            )
            if word_id is None and self.tokenizer_kind not in (None, "g2p"):
                raise InputError(
                    f"transcript {transcript_name}: the word {word!r} has characters that the "
                    "training text lacks"
                )
            if word_id is None or not (isinstance(word, str) or 0 < word_id < word_count):
                hint = "" if word_id is None else describe_hashed_id(word_id)
                raise InputError(
                    f"transcript {transcript_name}: the word {word!r} is not in the lexicon{hint}"
                )
            word_ids.append(word_id)
        return word_ids

    def with_words(self, words: Iterable[str]) -> "Lexicon":
        """Return an extension with those of `words` that are new and can be tokenized, in order.

        If there are none, the result is this lexicon. An extension shares this lexicon's arrays,
        so the cost does not depend on their size.
        """
        new_words = [word for word in dict.fromkeys(words) if self._get_table_id(word) is None]
        if not new_words:
            return self
        extension = copy.copy(self)
        new_ids: dict[str, int] = {}
        extension.words = self.words.make_extension()
        extension._word_ids = ChainMap(new_ids, self._word_ids)  # type: ignore[arg-type]
        extension._added_variants = list(self._added_variants)
        for word in new_words:
            if variants := extension._tokenize_new_word(word):
                form = extension.format_word(word)
                new_ids[normalize_word(word, self.keep_case)] = extension.words.add(form)
                extension._added_variants.append(variants)
        extension._added_pronunciations = make_pronunciations(extension._added_variants, self.units)
        return extension if new_ids else self

    def with_pronunciation_scores(self, scores: np.ndarray) -> "Lexicon":
        """Return a copy in which `pronunciations` has these `scores` (P,)."""
        lexicon = copy.copy(self.flatten_extensions())
        lexicon._base_pronunciations = lexicon._base_pronunciations._replace(scores=scores)
        return lexicon

    def flatten_extensions(self) -> "Lexicon":
        """Return an equal lexicon that is not an extension of another."""
        if not self._added_variants:
            return self
        words = SymbolTable(self.words)
        return Lexicon(words, self.units, self.pronunciations, self.tokenizer, self.letter_case)

    def compose_with(
        self, word_graphs: CsrGraph, silence: int, silence_probability: float | None
    ) -> UnitGraph:
        """Compose this lexicon with word graphs, as `compose_lexicon` does.

        Args:
            word_graphs: Graphs over the ids of `words`.
            silence: The unit that is optional before and after each word, or 0 for none.
            silence_probability: The probability of that unit at each word boundary. With None,
                neither silences nor pronunciations have scores.

        Returns:
            The unit graphs.
        """
        is_weighted = silence_probability is not None
        if not self._added_variants:
            pronunciations = (
                self._base_pronunciations if is_weighted else self._unweighted_pronunciations
            )
            return compose_lexicon(word_graphs, pronunciations, silence, silence_probability)
        # Renumber the graphs' words, so that only their pronunciations are copied. The appended
        # label keeps 0 as epsilon.
        labels = word_graphs.labels
        word_ids, local_ids = np.unique(np.append(labels.clip(0), 0), return_inverse=True)
        pronunciations = self.select_pronunciations(word_ids)
        if not is_weighted:
            pronunciations.scores[:] = 0
        local_graphs = word_graphs._replace(labels=np.where(labels < 0, -1, local_ids[:-1]))
        unit_graph = compose_lexicon(local_graphs, pronunciations, silence, silence_probability)
        return unit_graph._replace(words=word_ids[unit_graph.words])

    def sample_units(
        self,
        word_ids: Iterable[int],
        silence_probabilities: np.ndarray,
        word_position: bool,
        rng: np.random.Generator,
    ) -> list[int]:
        """Sample a unit sequence for a word sequence, by the probabilities of the pronunciations.

        Args:
            word_ids: The word sequence.
            silence_probabilities: (V,) the probability of a silence after each word. Entry 0 is
                for the start.
            word_position: Whether to label the last unit of each word as `mark_word_ends` does.
            rng: The source of random numbers.

        Returns:
            The unit ids.
        """
        word_splits, unit_splits, units, scores = self.pronunciations

        def sample_silence(word_id: int) -> list[int]:
            return [self.units.id(SILENCE)] if rng.random() < silence_probabilities[word_id] else []

        unit_ids = sample_silence(0)
        for word_id in word_ids:
            begin = word_splits[word_id]
            end = word_splits[word_id + 1]
            index = begin
            if end - begin > 1:  # The Gumbel-max method needs no normalized probabilities.
                index += np.argmax(scores[begin:end] + rng.gumbel(size=end - begin))
            unit_ids += units[unit_splits[index] : unit_splits[index + 1]].tolist()
            if word_position:
                unit_ids[-1] += len(self.units) - 1
            unit_ids += sample_silence(word_id)
        return unit_ids

    def _get_table_id(self, word: str) -> int | None:
        """Return the id of `word` by its exact form or else by its key, or None."""
        return self._word_ids.get(word) or self._word_ids.get(normalize_word(word, self.keep_case))

    def _tokenize_new_word(self, word: str) -> Variants:
        """Return the pronunciations of a word that the table lacks. There may be none."""
        is_reserved = get_word_key(word) in (*SPECIAL_SYMBOLS, *OPEN_WORDS)
        if is_reserved or self.format_word(word) in self.words:
            return {}
        has_phones = not self.is_open_vocabulary
        if self.keep_case and has_phones and (stem := _find_stem(word, self._word_ids)):
            stem_ids = np.array([self._word_ids[stem]])
            _, unit_splits, units, scores = self.select_pronunciations(stem_ids)
            rows = (
                tuple(self.units.get_symbols(row)) for row in np.split(units, unit_splits[1:-1])
            )
            return dict(zip(rows, np.exp(scores).tolist(), strict=True))
        if self.tokenizer is None:
            return {}
        unit_names = self.tokenizer(normalize_word(word, self.keep_case))
        if unit_names and all(name in self.units for name in unit_names):
            return {unit_names: 1.0}
        return {}


def split_transcript(transcript: Any, known_keys: Container[str], keep_case: bool) -> list[Any]:
    """Split a transcript into its items.

    Args:
        transcript: A text, or a sequence, array or tensor of words or word ids.
        known_keys: The keys of the lexicon's words, by which `split_words` segments the text.
        keep_case: If false, the words of a text lose the punctuation at their ends.

    Returns:
        The words of a text, or the items of a sequence.
    """
    if isinstance(transcript, str):
        words = split_words(transcript, known_keys, keep_case)
        return words if keep_case else [strip_punctuation(word) for word in words]
    return transcript.tolist() if hasattr(transcript, "tolist") else list(transcript)


def collect_words(items: Iterable[str | int]) -> list[str]:
    """Return the strings among `items` and the word of each `HashedId`, omitting other ids."""
    return [
        item.symbol if isinstance(item, HashedId) else item
        for item in items
        if isinstance(item, str | HashedId)
    ]


def describe_hashed_id(word_id: int) -> str:
    """Return a clause for an error message if `word_id` is the value of a `HashedId`, else ""."""
    if word_id < FIRST_HASHED_ID:
        return ""
    return (
        "; a new word's hashed id loses its word in a tensor or an array, so pass the text, or "
        "take the ids from lang.with_words(transcripts)"
    )


def _index_words(
    words: SymbolTable, pronunciations: Pronunciations, keep_case: bool
) -> dict[str, int]:
    """Return a dict from the key of each word that has a pronunciation to its id."""
    word_ids = np.flatnonzero(np.diff(pronunciations.word_splits)).tolist()
    # Words without punctuation come last, so that `A` replaces `A.` under their common key.
    word_ids.sort(key=lambda word_id: strip_punctuation(words[word_id]) == words[word_id])
    ids_by_key = {normalize_word(words[word_id], keep_case): word_id for word_id in word_ids}
    if len(ids_by_key) < len(word_ids):  # Another toolkit's table can have both `Sam` and `sam`.
        ids_by_key |= {words[word_id]: word_id for word_id in word_ids}
    if "<UNK>" in ids_by_key:  # This is the unknown word even with `keep_case`.
        ids_by_key.setdefault(UNKNOWN, ids_by_key["<UNK>"])
    return ids_by_key


def _find_stem(word: str, known_keys: Container[str]) -> str | None:
    """Return the entry whose pronunciations a word with case and punctuation inherits, or None."""
    stems = strip_punctuation(word), get_word_key(word), get_word_key(word).upper()
    return next((stem for stem in stems if stem in known_keys), None)
