"""Converting transcripts and hypotheses to the word ids that a lattice uses.

A word that the lattice lacks gets the id `len(fsa.word_symbols)`, which matches no arc.
"""

from collections.abc import Sequence

from fsa_train.common.errors import InputError
from fsa_train.common.text import SPECIAL_SYMBOLS, normalize_word, split_words
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import HashedId, SymbolTable
from fsa_train.graphs.lang import Transcript
from fsa_train.lattice.hypothesis import Hypothesis, get_word_symbols


def convert_transcripts(
    fsa: Fsa, transcripts: Sequence[Transcript], keep_case: bool = False, prefer_exact: bool = False
) -> list[list[int]]:
    """Convert transcripts to the word ids of the lattices `fsa`.

    Args:
        fsa: The lattices.
        transcripts: N strings, lists of words, or lists of word ids.
        keep_case: Whether words that differ in case or punctuation are distinct.
        prefer_exact: Whether a word that the table has in exactly its form matches only that entry.

    Returns:
        N lists of word ids. Special symbols such as `<s>` get the id 0.

    Raises:
        InputError: A transcript has words, and the lattices have no word table.
    """
    if not any(map(_has_symbols, transcripts)):
        return [[int(word) for word in transcript] for transcript in transcripts]
    table = fsa.word_symbols
    if table is None:
        raise InputError("transcripts must be word ids, as these lattices have no word table")
    lattice_ids = fsa.get_arc_words().values.unique().tolist()
    special_ids = dict.fromkeys(SPECIAL_SYMBOLS, 0)
    ids_by_key = {normalize_word(table[id], keep_case): id for id in lattice_ids} | special_ids
    ids_by_symbol = {table[id]: id for id in lattice_ids} | special_ids

    def find_id(word: str | int) -> int:
        symbol = word if isinstance(word, str) else table[word]
        if prefer_exact and symbol in table:
            return ids_by_symbol.get(symbol, len(table))
        return ids_by_key.get(normalize_word(symbol, keep_case), len(table))

    word_lists = (
        split_words(text, ids_by_key, keep_case) if isinstance(text, str) else text
        for text in transcripts
    )
    return [list(map(find_id, words)) for words in word_lists]


def _has_symbols(transcript: Transcript) -> bool:
    return isinstance(transcript, str) or any(
        isinstance(word, str | HashedId) for word in transcript
    )


def convert_word_ids(
    sequence: Hypothesis | Sequence[int], table: SymbolTable | None, is_word_lattice: bool
) -> Sequence[int]:
    """Convert a word sequence to the ids of a lattice's word table.

    Tables that extend the same `Lang` give different ids to the words that they add, so those words
    are looked up by their symbols.

    Args:
        sequence: A hypothesis, possibly of another lattice, or word ids from `Lang.word_ids`.
        table: The lattice's word table, if it has one.
        is_word_lattice: Whether the lattice's level is "words".

    Returns:
        The id of each word of `sequence`.
    """
    ids = sequence.words if isinstance(sequence, Hypothesis) else sequence
    if table is None:
        return ids
    if isinstance(sequence, Hypothesis):
        if not is_word_lattice:
            return ids
        symbols = get_word_symbols(sequence)
        if len(symbols) != len(ids):
            return ids
        symbols_by_position = {
            position: symbol
            for position, (id, symbol) in enumerate(zip(ids, symbols, strict=True))
            if id >= len(table) or table[id] != symbol
        }
    else:
        symbols_by_position = {
            position: id.symbol for position, id in enumerate(ids) if type(id) is HashedId
        }
    if not symbols_by_position:
        return ids
    converted_ids = list(ids)
    for position, symbol in symbols_by_position.items():
        converted_ids[position] = table.id(symbol) if symbol in table else len(table)
    return converted_ids
