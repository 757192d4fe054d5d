"""Splitting and normalizing words, in the same way for transcripts, lexicons, LMs and scoring.

Two words are the same if they have the same key, which ignores case and surrounding punctuation.
An unspaced script, such as Chinese or Thai, is one that is written without spaces between words.
"""

import functools
import re
import unicodedata
from collections.abc import Container, Iterator, Mapping
from typing import Literal

type LetterCase = Literal["lower", "upper", "keep"]  # "keep" also preserves punctuation.

SPECIAL_SYMBOLS = ("<eps>", "<s>", "</s>")  # These are never words.
_NON_WORDS = ("", *SPECIAL_SYMBOLS)

_UNSPACED_PUNCTUATION = (
    "\u3001\u3002\u3008-\u3011\u30fb\uff01\uff08\uff09\uff0c\uff0e\uff1a\uff1b\uff1f"
)
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_UNSPACED_CHARACTERS = _UNSPACED_PUNCTUATION + (
    "\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_UNSPACED_RUN = re.compile(f"([{_UNSPACED_CHARACTERS}]+)")
_UNWRITTEN_SPACE = re.compile(f"(?<=[{_UNSPACED_CHARACTERS}]) (?=[{_UNSPACED_CHARACTERS}])")
# Whitespace, and the punctuation that separates words even without a space: dashes, ellipses,
# the punctuation of unspaced scripts, and any of `,!?` between a word and a letter.
_WORD_SEPARATOR = re.compile(
    f"[\\s\u200b\u2013\u2014\u2026{_UNSPACED_PUNCTUATION}]+"
    "|--+|\\.\\.+|(?<=[,!?])(?=[^\\W\\d])(?<=\\w.)"
)
_FIELD = re.compile(r"\S+", re.ASCII)
_NON_ASCII_SPACE = re.compile(r"[^\S\0-\x7f]")
_REMOVE_INVISIBLE = str.maketrans("", "", "\0\u00ad\u200e\u200f\ufeff")
_NORMALIZE_CHARACTERS = _REMOVE_INVISIBLE | str.maketrans("\u2019\u02bc", "''")
_WORD_PUNCTUATION = "#%&*@/\\_[]{}"  # These belong to words, as in [noise], c# and %hesitation.
_MAX_UNSPACED_WORD_LENGTH = 16  # In characters.


@functools.lru_cache(1 << 16)
def get_word_key(word: str) -> str:
    """Return the key of `word`: in lower case and Unicode NFC, without surrounding punctuation."""
    return _to_lower(strip_punctuation(word) or word)


def _to_lower(word: str) -> str:
    # str.lower maps Turkish U+0130 to "i" followed by a combining dot.
    return unicodedata.normalize("NFC", word.lower().replace("i\u0307", "i"))


def normalize_word(word: str, keep_case: bool = False) -> str:
    """Return the key of `word` or, with `keep_case`, its NFC form without invisible characters."""
    if keep_case:
        return unicodedata.normalize("NFC", word.translate(_REMOVE_INVISIBLE))
    return get_word_key(word)


def choose_case(word_counts: Mapping[str, float]) -> LetterCase:
    """Return "upper" if most letters of the counted words are capitals, and otherwise "lower".

    Tags such as `<UNK>` and `[noise]` are ignored.
    """
    uppercase_excess = sum(
        count * (sum(map(str.isupper, word)) - sum(map(str.islower, word)))
        for word, count in word_counts.items()
        if not word.startswith(("<", "["))
    )
    return "upper" if uppercase_excess > 0 else "lower"


def convert_case(word: str, letter_case: LetterCase) -> str:
    """Return `word` in `letter_case`, with its key unchanged. Tags such as `<UNK>` are kept."""
    if letter_case == "keep" or word.startswith("<"):
        return word
    if word.isascii():
        return word.upper() if letter_case == "upper" else word.lower()
    if letter_case == "lower":
        return _to_lower(word)
    word = unicodedata.normalize("NFC", word)
    if _to_lower(word.upper()) == _to_lower(word):
        return unicodedata.normalize("NFC", word.upper())
    # A letter such as the German sharp s has no capital that maps back to it.
    return "".join(char.upper() if _to_lower(char.upper()) == char else char for char in word)


def split_fields(line: str) -> list[str]:
    """Split a line of a lexicon, ARPA file or symbol table at ASCII whitespace, as Kaldi does."""
    return line.split() if line.isascii() else _FIELD.findall(line)


@functools.lru_cache(1 << 16)
def strip_punctuation(word: str) -> str:
    """Return `word` with ASCII apostrophes, and no invisible characters or outer punctuation."""
    if word.isascii() and word.isalnum():
        return word
    word = word.translate(_NORMALIZE_CHARACTERS)
    punctuation = (
        char
        for char in word
        if unicodedata.category(char)[0] == "P" and char not in _WORD_PUNCTUATION
    )
    return word.strip("".join(punctuation))


def split_words(text: str, known: Container[str] = (), keep_case: bool = False) -> list[str]:
    """Split `text` into words, without normalizing them. `SPECIAL_SYMBOLS` are dropped.

    Args:
        text: A transcript or a sentence.
        known: The vocabulary, as results of `normalize_word`. An unspaced script is segmented by
            longest match against it, or else into characters. A known word is not split at a
            non-ASCII space that it contains.
        keep_case: Whether to split at whitespace only, and count isolated punctuation as a word.
    """
    split_text = str.split if keep_case else _WORD_SEPARATOR.split
    if not text.isascii() and _NON_ASCII_SPACE.search(text):
        words: list[str] = []
        for field in split_fields(text):
            words += [field] if normalize_word(field, keep_case) in known else split_text(field)
    else:
        words = split_text(text)
    if is_unspaced(text):
        words = [part for word in words for part in _split_unspaced(word, known, keep_case)]
    if keep_case:
        return [word for word in words if normalize_word(word, True).lower() not in _NON_WORDS]
    return [word for word in words if strip_punctuation(word).lower() not in _NON_WORDS]


def _split_unspaced(text: str, known: Container[str], keep_case: bool) -> Iterator[str]:
    """Segment the runs of unspaced script in `text` by greedy longest match against `known`."""
    if normalize_word(text, keep_case) in known:
        yield text
        return
    for index, run in enumerate(_UNSPACED_RUN.split(unicodedata.normalize("NFC", text))):
        is_unspaced_run = index % 2 == 1  # re.split puts the matches at the odd indices.
        while run:
            length = _find_longest_match(run, known) if is_unspaced_run else len(run)
            yield run[:length]
            run = run[length:]


def _find_longest_match(text: str, known: Container[str]) -> int:
    """Return the length of the longest prefix of `text` that is in `known`, or 1 if none is."""
    for length in range(min(len(text), _MAX_UNSPACED_WORD_LENGTH), 1, -1):
        if text[:length] in known:
            return length
    return 1


def is_unspaced(text: str) -> bool:
    """Return whether any character of `text` belongs to an unspaced script."""
    return not text.isascii() and _UNSPACED_RUN.search(text) is not None


def remove_unwritten_spaces(text: str) -> str:
    """Return `text` without the spaces between two characters of unspaced scripts."""
    return _UNWRITTEN_SPACE.sub("", text)
