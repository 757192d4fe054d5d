"""The components of a Lang, and their estimation from the training text."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError, format_name_list, make_unknown_name_error
from fsa_train.common.files import PathLike, read_text
from fsa_train.common.text import choose_case, get_word_key, normalize_word
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.graphs.context import tie_biphones
from fsa_train.graphs.g2p import train_g2p_model
from fsa_train.graphs.lexicon import UNKNOWN, Lexicon, collect_words
from fsa_train.graphs.lexicon_formats import Entry, merge_entries
from fsa_train.graphs.tokenizers import WORD_MARK, WordTokenizer, train_sentencepiece_model
from fsa_train.graphs.topology import count_units
from fsa_train.graphs.vocabulary import read_vocabulary
from fsa_train.lm.arpa import make_ngram_graph
from fsa_train.lm.estimation import UnitNgram, estimate_ngrams, estimate_unit_ngram

log = logging.getLogger(__name__)

type Units = PathLike | Sequence[str] | Mapping[str, int]  # the `units` argument of `Lang.build`

LANG_FILE = "lang.safetensors"
_UNIT_KINDS = ("phones", "characters", "sentencepiece")
_SPOKEN_NOISE = "SPN"  # Kaldi's phone for <unk>
# A lexicon that lacks a greater fraction of the text's running words is probably the wrong one.
_MAX_MISSING_FRACTION = 1 / 3


class LangParts(NamedTuple):
    """The data that defines a Lang. One from an icefall directory may lack the n-grams.

    Attributes:
        lexicon: The words, the units and the pronunciations.
        topology: The name of the topology.
        blank: The class of the CTC blank.
        silence_probability: The probability of a silence before and after each word.
        unit_lm: The unit n-gram of the numerator and the denominator.
        word_lm: The graph of the training text's word n-gram.
        tying_table: The result of `tie_biphones`, or None.
        generated_words: The training words whose pronunciations are from G2P, most frequent first.
        word_position: Whether the last unit of a word has a label of its own.
        tree_leaves: The result of `build_context_trees`, which replaces `tying_table`; or None.
        word_silence_probabilities: The probability of a silence after each of the first words, and
            in entry 0 at the start of an utterance; or None.
    """

    lexicon: Lexicon
    topology: str
    blank: int
    silence_probability: float
    unit_lm: UnitNgram | None = None
    word_lm: CsrGraph | None = None
    tying_table: np.ndarray | None = None
    generated_words: Sequence[str] = ()
    word_position: bool = False
    tree_leaves: np.ndarray | None = None
    word_silence_probabilities: np.ndarray | None = None

    def list_silence_probabilities(self, word_count: int) -> np.ndarray:
        """Return `word_silence_probabilities`, padded to `word_count` with the overall one."""
        probabilities = np.full(word_count, float(self.silence_probability))
        if self.word_silence_probabilities is not None:
            probabilities[: len(self.word_silence_probabilities)] = self.word_silence_probabilities
        return probabilities


class UnitInventory(NamedTuple):
    """The units of a Lang that is being built.

    Attributes:
        tokenizer: It gives pronunciations to the words that the lexicon lacks. It can be None.
        names: The unit names in order of class, or None for the units that the words use.
        blank: The class of the CTC blank.
        unknown_pronunciation: The units of `<unk>`. It is empty if they cannot represent that.
    """

    tokenizer: WordTokenizer | None
    names: list[str] | None
    blank: int
    unknown_pronunciation: tuple[str, ...]


def choose_units(
    sentences: Sequence[Sequence[str]],
    units: Units | None,
    entries: Sequence[Entry] | None,
    blank: int | None,
    num_pieces: int,
    spell_missing: bool,
    g2p: bool,
    keep_case: bool,
) -> UnitInventory:
    """Resolve the arguments of `Lang.build` that define the units.

    Args:
        sentences: The words of each training transcript.
        units: As for `Lang.build`.
        entries: The entries of the user's lexicon, or None if there is no lexicon.
        blank: As for `Lang.build`.
        num_pieces: As for `Lang.build`.
        spell_missing: As for `Lang.build`.
        g2p: As for `Lang.build`.
        keep_case: As for `Lang.build`.

    Returns:
        The units, with their tokenizer.

    Raises:
        InputError: The text is empty, or `units` is invalid or conflicts with `entries`.
    """
    if not any(sentences):
        raise InputError("the transcripts have no words")
    has_lexicon = entries is not None
    units = units or ("phones" if has_lexicon else "characters")
    if isinstance(units, str) and not (units in _UNIT_KINDS or units.endswith((".model", ".json"))):
        raise make_unknown_name_error("units", units, _UNIT_KINDS)
    if (units == "phones") != has_lexicon:
        raise InputError(f"units={units!r} need {'no' if has_lexicon else 'a'} lexicon")
    if isinstance(units, str | os.PathLike) and os.fspath(units).endswith(".json"):
        units = _read_json_vocabulary(units)

    if not isinstance(units, str | os.PathLike):
        names, blank, optional_final_mark = read_vocabulary(units, blank, keep_case)
        tokenizer = WordTokenizer("characters", optional_final_mark=optional_final_mark)
        unknown_unit = next((name for name in names if name.lower() in (UNKNOWN, "[unk]")), None)
        unknown_pronunciation = (unknown_unit, WORD_MARK) if unknown_unit else ()
        return UnitInventory(tokenizer, names, blank, unknown_pronunciation)
    blank = blank or 0
    if entries is not None:
        fallback_tokenizer = None
        if spell_missing:
            fallback_tokenizer = WordTokenizer("letters")
        elif g2p:
            fallback_tokenizer = WordTokenizer("g2p", train_g2p_model(entries))
        return UnitInventory(fallback_tokenizer, None, blank, (_SPOKEN_NOISE,))
    if units == "characters":
        return UnitInventory(WordTokenizer("characters"), None, blank, ())

    # sentencepiece never outputs its unknown piece, so <unk> is an extra unit if the text has it.
    needs_unknown = any(_has_unknown_word(sentence) for sentence in sentences)
    extra_units = (UNKNOWN,) if needs_unknown else ()
    if units == "sentencepiece":
        texts = (_join_known_words(sentence, keep_case) for sentence in sentences)
        model = train_sentencepiece_model(texts, num_pieces - len(extra_units))
    elif Path(units).is_file():
        model = Path(units).read_bytes()
    else:
        raise InputError(f"{units}: no such file")
    tokenizer = WordTokenizer("pieces", model, keep_case)
    names = list(dict.fromkeys([*tokenizer.list_pieces(), *extra_units]))
    return UnitInventory(tokenizer, names, blank, extra_units)


def _has_unknown_word(words: Iterable[str]) -> bool:
    return any(get_word_key(word) == UNKNOWN for word in words)


def _join_known_words(words: Iterable[str], keep_case: bool) -> str:
    """Return the normalized text of `words`, without `<unk>`."""
    return " ".join(
        normalize_word(word, keep_case) for word in words if get_word_key(word) != UNKNOWN
    )


def _read_json_vocabulary(path: PathLike) -> dict[str, int]:
    """Return the dict from tokens to ids in a file such as Hugging Face's `vocab.json`."""
    try:
        vocabulary = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    if not isinstance(vocabulary, dict) or any(
        type(token_id) is not int for token_id in vocabulary.values()
    ):
        raise InputError(f"{path}: expected a JSON object from tokens to ids, as in vocab.json")
    return vocabulary


def make_lexicon(
    sentences: Sequence[Sequence[str]],
    entries: Sequence[Entry],
    inventory: UnitInventory,
    has_silence: bool,
    keep_case: bool,
) -> Lexicon:
    """Build the lexicon of the user's entries and of the words of the training text.

    Training words that have no pronunciation are logged, and will be looked up as `<unk>`.

    Args:
        sentences: The words of each training transcript.
        entries: The entries of the user's lexicon. There may be none.
        inventory: The result of `choose_units`.
        has_silence: Whether to add the silence unit.
        keep_case: Whether case and punctuation distinguish words.

    Returns:
        The lexicon.

    Raises:
        InputError: Words have no pronunciation and `entries` has no `<unk>`; and either the units
            cannot represent `<unk>`, or those words are over a third of the text.
    """
    word_counts = Counter(word for sentence in sentences for word in sentence)
    tokenizer, unit_names, _, unknown_pronunciation = inventory
    variants_by_word = merge_entries(entries, keep_case)
    if tokenizer and tokenizer.kind == "characters" and unit_names:
        # A tag such as [noise] is one unit if the vocabulary has it.
        tags = {get_word_key(name): name for name in unit_names if name.startswith(("<", "["))}
        for word in word_counts:
            if tag := tags.get(get_word_key(word)):
                variants_by_word[word] = {(tag, WORD_MARK): 1.0}
    letter_case = "keep" if keep_case else choose_case(word_counts)

    def build_lexicon() -> Lexicon:
        return Lexicon.from_variants(
            variants_by_word, tokenizer, unit_names, word_counts, has_silence, letter_case
        )

    has_unknown_entry = _has_unknown_word(variants_by_word)
    if unknown_pronunciation and not has_unknown_entry and _has_unknown_word(word_counts):
        variants_by_word[UNKNOWN] = {unknown_pronunciation: 1.0}
    lexicon = build_lexicon()
    missing_words = [
        word for word, _ in word_counts.most_common() if lexicon.find_word(word) is None
    ]
    if not missing_words:
        return lexicon

    word_list = format_name_list(missing_words)
    if entries:
        cause = f"the lexicon lacks {len(missing_words)} words of the transcripts: {word_list}"
        advice = f". Add them or {UNKNOWN} to it, or set spell_missing"
    else:
        cause = f"these words cannot be tokenized into the units: {word_list}"
        advice = ""
    missing_fraction = sum(word_counts[word] for word in missing_words) / word_counts.total()
    if not has_unknown_entry:
        if not unknown_pronunciation or missing_fraction > _MAX_MISSING_FRACTION:
            raise InputError(f"{cause} ({missing_fraction:.0%} of the text){advice}")
        variants_by_word[UNKNOWN] = {unknown_pronunciation: 1.0}
        lexicon = build_lexicon()
    log.warning(
        "%s. They are %.1f%% of the text, and are trained as %s",
        cause,
        100 * missing_fraction,
        UNKNOWN,
    )
    return lexicon


def find_generated_words(
    sentences: Sequence[Sequence[str]], entries: Sequence[Entry], lexicon: Lexicon
) -> list[str]:
    """Return and log `LangParts.generated_words`, for the result `lexicon` of `make_lexicon`."""
    if lexicon.tokenizer_kind != "g2p":
        return []
    listed_keys = {UNKNOWN, *(get_word_key(entry.word) for entry in entries)}
    word_counts = Counter(
        lexicon.format_word(word)
        for sentence in sentences
        for word in sentence
        if get_word_key(word) not in listed_keys and lexicon.find_word(word)
    )
    words = [word for word, _ in word_counts.most_common()]
    if words:
        fraction = word_counts.total() / sum(map(len, sentences))
        log.log(
            logging.WARNING if fraction > _MAX_MISSING_FRACTION else logging.INFO,
            "generated pronunciations for %d words that the lexicon lacks (%.1f%% of the text): %s",
            len(words),
            100 * fraction,
            format_name_list(words),
        )
    return words


def estimate_missing_parts(
    parts: LangParts,
    sentences: Sequence[Sequence[str]],
    unit_order: int = 2,
    word_order: int = 2,
    biphone_classes: int | None = None,
) -> LangParts:
    """Estimate the n-grams that `parts` lacks, and optionally a biphone tying, from text.

    The unit statistics come from one sample of each sentence's pronunciations and silences, which
    is drawn with a fixed seed.

    Args:
        parts: The incomplete parts.
        sentences: The words or word ids of each training transcript.
        unit_order: The order of the unit n-gram.
        word_order: The order of the word n-gram.
        biphone_classes: The number of classes after tying, or None to keep `parts.tying_table`.

    Returns:
        Complete parts, whose lexicon also has the new words of `sentences`.
    """
    items = (item for sentence in sentences for item in sentence)
    lexicon = parts.lexicon.with_words(collect_words(items)).flatten_extensions()
    unit_count = (len(lexicon.units) - 1) * (2 if parts.word_position else 1)
    word_sequences = [
        lexicon.get_ids(sentence, str(index)) for index, sentence in enumerate(sentences)
    ]
    rng = np.random.default_rng(0)
    silence_probabilities = parts.list_silence_probabilities(len(lexicon.words))
    unit_sequences = [
        lexicon.sample_units(word_ids, silence_probabilities, parts.word_position, rng)
        for word_ids in word_sequences
    ]
    tying_table = parts.tying_table
    if biphone_classes is not None:
        tied_unit_count = count_units(parts.topology, biphone_classes)
        tying_table = tie_biphones(unit_sequences, unit_count, tied_unit_count)
    unit_lm = parts.unit_lm
    if unit_lm is None:
        unit_lm = estimate_unit_ngram(unit_sequences, unit_count, unit_order)
    word_lm = parts.word_lm
    if word_lm is None:
        texts = ([lexicon.words[word_id] for word_id in word_ids] for word_ids in word_sequences)
        word_lm = make_ngram_graph(estimate_ngrams(texts, (), word_order), lexicon.find_word)
    return parts._replace(
        lexicon=lexicon, unit_lm=unit_lm, word_lm=word_lm, tying_table=tying_table
    )
