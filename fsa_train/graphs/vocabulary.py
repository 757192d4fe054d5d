"""Conversion of the character vocabularies of other toolkits to the units of a Lang."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.text import get_word_key
from fsa_train.graphs.tokenizers import WORD_MARK

# Both are in order of precedence, since a vocabulary can have several.
_BLANK_TOKENS = ("<blk>", "<blank>", "<pad>", "[pad]")
_WORD_DELIMITERS = (" ", "<space>", WORD_MARK, "|")


class CharacterVocabulary(NamedTuple):
    """A vocabulary in the conventions of a Lang.

    Attributes:
        units: The names of all classes except the blank. The word delimiter is named `WORD_MARK`.
        blank: The class of the blank.
        optional_final_mark: Whether the delimiter separates words, so that the last may lack it.
    """

    units: list[str]
    blank: int
    optional_final_mark: bool


def find_blank(tokens: Sequence[str]) -> int | None:
    """Return the index of the token that has a conventional name of the CTC blank, or None."""
    names = [token.lower() for token in tokens]
    return next((names.index(name) for name in _BLANK_TOKENS if name in names), None)


def read_vocabulary(
    vocabulary: Sequence[str] | Mapping[str, int], blank: int | None, keep_case: bool
) -> CharacterVocabulary:
    """Convert another toolkit's character vocabulary, keeping the order of its classes.

    Args:
        vocabulary: A list of tokens, or a dict from tokens to their classes.
        blank: The class of the blank. The default is the token that `find_blank` finds. If there
            is none, it is the last class for a dict or for a list with a space (as in NeMo), and
            0 for any other list.
        keep_case: If false, the units are renamed to lower case, in which words are tokenized.

    Returns:
        The converted vocabulary.

    Raises:
        InputError: The ids are not consecutive, a token is repeated, or the tokens are pieces.
    """
    tokens = list(vocabulary)
    if isinstance(vocabulary, Mapping):
        tokens.sort(key=vocabulary.__getitem__)
        if [vocabulary[token] for token in tokens] != list(range(len(tokens))):
            raise InputError(f"units: the ids must be 0 to {len(tokens) - 1}, each used once")
    if duplicates := [repr(token) for token, count in Counter(tokens).items() if count > 1]:
        raise InputError(f"units: these tokens are listed twice: {format_name_list(duplicates)}")
    if pieces := [token for token in tokens if len(token) > 1 and token.startswith(WORD_MARK)]:
        raise InputError(
            f"units: {format_name_list(pieces, 3)} are pieces, not characters; pass the path of "
            "their sentencepiece .model"
        )
    if blank is None:
        blank = find_blank(tokens)
    if blank is None:
        blank = len(tokens) if " " in tokens or isinstance(vocabulary, Mapping) else 0
    if blank < len(tokens) and tokens[blank].lower() in _BLANK_TOKENS:
        del tokens[blank]
    delimiter = next((token for token in _WORD_DELIMITERS if token in tokens), WORD_MARK)
    # If WORD_MARK is a token but not the delimiter, it needs another name.
    new_names = {WORD_MARK: "<U+2581>", delimiter: WORD_MARK}
    if not keep_case:
        new_names |= _map_capitals_to_lower_case(tokens)
    units = [new_names.get(token, token) for token in tokens]
    return CharacterVocabulary(units, blank, optional_final_mark=delimiter != WORD_MARK)


def _map_capitals_to_lower_case(tokens: Sequence[str]) -> dict[str, str]:
    """Return the new token names with which lower-case words can be tokenized.

    If a letter has a token in both cases, the lower-case token is used. The exception is an
    upper-case vocabulary with a few lower-case letters, in which the two tokens exchange names.
    """
    capitals = [token for token in tokens if len(token) == 1 and token.isupper()]
    lower_case_letters = {token for token in tokens if len(token) == 1 and token.islower()}
    is_upper_case = len(capitals) > 2 * len(lower_case_letters)
    new_names: dict[str, str] = {}
    for capital in sorted(capitals):
        lower_case = get_word_key(capital)
        if lower_case in new_names.values():
            continue
        if lower_case not in lower_case_letters:
            new_names[capital] = lower_case
        elif is_upper_case:
            new_names |= {capital: lower_case, lower_case: capital}
    return new_names
