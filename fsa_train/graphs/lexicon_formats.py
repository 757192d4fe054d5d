"""Readers for the lexicons that users supply, as a file or as a dict."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import PathLike, read_text
from fsa_train.common.text import normalize_word, split_fields, strip_punctuation
from fsa_train.graphs.pronunciations import Variants

log = logging.getLogger(__name__)

_VARIANT_SUFFIX = re.compile(r"(?<=.)\(\d+\)$")  # as in CMUdict's READ(2)
_COMMENT = re.compile(r"^(;;;|##).*|(^|\s)#\s.*")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Entry(NamedTuple):
    """One pronunciation of a word, as unit names, with its probability."""

    word: str
    units: tuple[str, ...]
    probability: float = 1.0


class _Row(NamedTuple):
    """A line of a lexicon file. `fields` are the columns after the word."""

    line_number: int
    word: str
    fields: list[str]


def read_entries(lexicon: PathLike | Mapping[str, Any]) -> list[Entry]:
    """Read a lexicon.

    Args:
        lexicon: A file or a dict, as for `Lang.build`.

    Returns:
        Its entries, in their original order.

    Raises:
        InputError: The file has no entries, or an entry is invalid.
    """
    if isinstance(lexicon, Mapping):
        return [entry for word, value in lexicon.items() for entry in _parse_value(word, value)]
    rows = list(_read_rows(lexicon))
    if not rows:
        raise InputError(f"{lexicon}: the lexicon has no entries")
    # Phones can be numbers too, so "1" is a probability only if every line could have one.
    is_weighted = all(
        len(row.fields) > 1 and (row.fields[0] == "1" or _is_decimal(row.fields[0])) for row in rows
    )
    entries = []
    for line_number, word, fields in rows:
        number_count = _count_number_columns(fields, is_weighted)
        probability = float(fields[0].replace(",", ".")) if number_count else 1.0
        entry = Entry(_VARIANT_SUFFIX.sub("", word), tuple(fields[number_count:]), probability)
        _validate_entry(entry, f"{lexicon}:{line_number}")
        entries.append(entry)
    unit_names = {unit for entry in entries for unit in entry.units}
    if decimals := set(filter(_is_decimal, unit_names)):
        for row, entry in zip(rows, entries, strict=True):
            if invalid_units := decimals.intersection(entry.units):
                raise InputError(
                    f"{lexicon}:{row.line_number}: {min(invalid_units)} is not a phone; expected "
                    "WORD, then zero, one or four probabilities, then the phones"
                )
    return entries


def merge_entries(entries: Sequence[Entry], keep_case: bool) -> dict[str, Variants]:
    """Group pronunciations by word, and log the distinct entries that become one word.

    Args:
        entries: The entries of a lexicon. A repeated pronunciation keeps its highest probability.
        keep_case: Whether case and punctuation distinguish words.

    Returns:
        A dict from each word to its variants. The word has the form of its first entry, with
        preference for entries that have no punctuation.
    """
    forms_by_key: dict[str, dict[str, Variants]] = defaultdict(dict)
    sorted_entries = sorted(entries, key=lambda entry: strip_punctuation(entry.word) != entry.word)
    for word, units, probability in sorted_entries:
        variants = forms_by_key[normalize_word(word, keep_case)].setdefault(word, {})
        variants[units] = max(probability, variants.get(units, 0))
    variants_by_word: dict[str, Variants] = {}
    conflicts = []
    for forms in forms_by_key.values():
        (word, variants), *other_forms = forms.items()
        if any(other_variants.keys() != variants.keys() for _, other_variants in other_forms):
            conflicts.append(" = ".join(forms))
        for _, other_variants in other_forms:
            for units, probability in other_variants.items():
                variants[units] = max(probability, variants.get(units, 0))
        variants_by_word[word] = variants
    if conflicts:
        log.warning(
            "lexicon entries that differ only in case or punctuation are merged into one word "
            "with all their pronunciations (keep_case separates them): %s",
            format_name_list(conflicts),
        )
    return variants_by_word


def _read_rows(path: PathLike) -> Iterator[_Row]:
    """Yield the rows of a lexicon file. Only the word can contain a non-ASCII space."""
    lines = (_COMMENT.sub("", line.strip()).strip() for line in read_text(path).split("\n"))
    lines_by_number = {number: line for number, line in enumerate(lines, 1) if line}
    if phrases := _find_phrases(lines_by_number):
        log.warning(
            "%s: entries of several words are left out: %s",
            path,
            format_name_list(phrases.values()),
        )
    for line_number, line in lines_by_number.items():
        if line_number not in phrases:
            word = split_fields(line)[0]
            yield _Row(line_number, word.strip(), line[len(word) :].split())


def _find_phrases(lines_by_number: dict[int, str]) -> dict[int, str]:
    """Return headwords such as `new york` by line number, if a tab ends every line's headword."""
    if not all("\t" in line for line in lines_by_number.values()):
        return {}
    headwords = {
        number: line.partition("\t")[0].strip() for number, line in lines_by_number.items()
    }
    phrases = {number: headword for number, headword in headwords.items() if " " in headword}
    # If most headwords seem to be phrases, the tab ends a later column instead.
    if not phrases or 2 * len(phrases) > len(headwords):
        return {}
    # In a file with mixed separators, the space can precede a probability or a phone.
    fields = {
        field for line in lines_by_number.values() for field in line.partition("\t")[2].split()
    }
    return {
        number: phrase
        for number, phrase in phrases.items()
        if not all(word in fields or _NUMBER.fullmatch(word) for word in phrase.split()[1:])
    }


def _count_number_columns(fields: list[str], is_weighted: bool) -> int:
    """Return 0, 1 for a probability, or 4 if three silence statistics follow the probability.

    The Montreal Forced Aligner's dictionaries and Kaldi's `lexiconp_silprob.txt` have four.
    """
    if not fields or not _NUMBER.fullmatch(fields[0]):
        return 0
    has_probability = is_weighted or _is_decimal(fields[0])
    if len(fields) >= 4 and all(map(_NUMBER.fullmatch, fields[1:4])):
        if any(map(_is_decimal, fields[1:4])):
            return 4
        # Integers are phones, unless they are the default statistics before non-numeric phones.
        has_default_statistics = fields[1] in ("0", "1") and fields[2] == fields[3] == "1"
        if has_probability and has_default_statistics and not _NUMBER.fullmatch(fields[-1]):
            return 4
    return 1 if has_probability else 0


def _is_decimal(field: str) -> bool:
    """Return whether `field` is a number with a sign, a fraction or an exponent."""
    return bool(_NUMBER.fullmatch(field)) and not field.isdigit()


def _parse_value(word: str, value: Any) -> list[Entry]:
    """Return the entries for one item of a lexicon that is a dict."""
    if isinstance(value, Mapping):
        probabilities = value
    else:
        variants = [value] if isinstance(value, str) else value
        if len(variants) > 1 and all(
            isinstance(variant, str) and len(variant.split()) == 1 for variant in variants
        ):
            raise InputError(
                f"lexicon: {word!r}: {variants} may be one pronunciation or several; write "
                f"{' '.join(variants)!r} or {[[unit] for unit in variants]}"
            )
        # An empty list becomes one empty pronunciation, which fails validation.
        probabilities = {
            variant if isinstance(variant, str) else tuple(variant): 1.0
            for variant in variants or [""]
        }
    entries = []
    for variant, probability in probabilities.items():
        units = variant.split() if isinstance(variant, str) else variant
        entry = Entry(word, tuple(units), probability)
        _validate_entry(entry, "lexicon")
        entries.append(entry)
    return entries


def _validate_entry(entry: Entry, location: str) -> None:
    """Raise an InputError that begins with `location` if `entry` is invalid."""
    if not entry.units:
        raise InputError(
            f"{location}: {entry.word!r} has no pronunciation; expected WORD PHONE PHONE ..., "
            "separated by spaces or tabs"
        )
    if not 0 < entry.probability < math.inf:
        raise InputError(f"{location}: a probability must be above 0, not {entry.probability}")
