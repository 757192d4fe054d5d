"""Reader for the lang directories that icefall prepares."""

import re
from collections import defaultdict
from pathlib import Path

from fsa_train.common.errors import InputError
from fsa_train.common.files import enumerate_lines, read_text
from fsa_train.common.text import choose_case, split_fields
from fsa_train.fsa import csr_graph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import EPSILON, SymbolTable
from fsa_train.graphs.lang_parts import LangParts
from fsa_train.graphs.lexicon import SILENCE, Lexicon
from fsa_train.graphs.pronunciations import Pronunciations, Variants, make_pronunciations
from fsa_train.graphs.tokenizers import WordTokenizer
from fsa_train.graphs.vocabulary import find_blank
from fsa_train.lm.arpa import make_ngram_graph, read_arpa
from fsa_train.lm.estimation import UnitNgram, remove_backoff

_SILENCE_PROBABILITY = 0.5  # the value with which icefall builds its phone lexicons
_UNUSED_UNIT = "<unused>"  # the name of token <eps>, if tokens.txt has a separate blank
_DISAMBIGUATION_SYMBOL = re.compile(r"#\d+")


def read_icefall(directory: Path, keep_case: bool = False) -> LangParts:
    """Read an icefall lang directory, keeping its token ids as classes and its word ids.

    Args:
        directory: It has `tokens.txt`, `words.txt` and `lexicon.txt`, and optionally `bpe.model`
            and either `P.arpa` or `P.fst.txt`.
        keep_case: Whether case and punctuation distinguish words.

    Returns:
        Parts with the CTC topology and no word n-gram. Without a P, they have no unit n-gram.

    Raises:
        InputError: A file is invalid, or the files are inconsistent.
    """
    words = SymbolTable.load(directory / "words.txt")
    tokens = list(SymbolTable.load(directory / "tokens.txt"))
    while _DISAMBIGUATION_SYMBOL.fullmatch(tokens[-1]) and len(tokens) > 1:
        tokens.pop()
    blank = find_blank(tokens) or 0
    unit_names = tokens[:blank] + tokens[blank + 1 :]
    units = SymbolTable(
        [EPSILON, *(_UNUSED_UNIT if name == EPSILON else name for name in unit_names)]
    )
    pronunciations = _read_pronunciations(directory / "lexicon.txt", words, units, tokens[blank])
    tokenizer = None
    if (model_path := directory / "bpe.model").exists():
        tokenizer = WordTokenizer("pieces", model_path.read_bytes(), keep_case)
    letter_case = "keep" if keep_case else choose_case(dict.fromkeys(words, 1))
    has_silence = SILENCE in units and tokenizer is None
    return LangParts(
        Lexicon(words, units, pronunciations, tokenizer, letter_case),
        topology="ctc",
        blank=blank,
        silence_probability=_SILENCE_PROBABILITY if has_silence else 0.0,
        unit_lm=_read_unit_ngram(directory, units, blank),
    )


def _read_pronunciations(
    path: Path, words: SymbolTable, units: SymbolTable, blank_token: str
) -> Pronunciations:
    """Return the pronunciations that `lexicon.txt` gives to `words`, in order of word id."""
    variants_by_word: dict[str, Variants] = defaultdict(dict)
    for line_number, line in enumerate_lines(read_text(path)):
        location = f"{path}:{line_number}"
        word, *tokens = split_fields(line)
        if not tokens:
            raise InputError(f"{location}: {word!r} has no pronunciation")
        for token in tokens:
            if token in units:
                continue
            if token == blank_token:
                raise InputError(
                    f"{location}: {token!r} is the blank; name the blank <blk> in tokens.txt"
                )
            raise InputError(f"{location}: tokens.txt lacks {token!r}")
        if word not in words:
            raise InputError(f"{location}: words.txt lacks {word!r}")
        variants_by_word[word][tuple(tokens)] = 1.0
    return make_pronunciations([variants_by_word[word] for word in words], units)


def _read_unit_ngram(directory: Path, units: SymbolTable, blank: int) -> UnitNgram | None:
    """Return the token n-gram in `P.arpa` or else `P.fst.txt`, or None if neither exists."""
    if (path := directory / "P.arpa").exists():
        ngrams = read_arpa(path)
        graph = make_ngram_graph(ngrams, lambda token: units.id(token) if token in units else None)
    elif (path := directory / "P.fst.txt").exists():
        try:
            fsa = Fsa.from_openfst(read_text(path), acceptor=False)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if blank and _UNUSED_UNIT not in units:
            raise InputError(
                f"{path}: label 0 is both epsilon and the token {units[1]!r}; supply P.arpa instead"
            )
        # Disambiguation symbols, which label the back-off arcs, become epsilons.
        token_ids = fsa.labels.where(fsa.labels < len(units), 0)
        precedes_blank = (token_ids > 0) & (token_ids < blank)
        unit_ids = (token_ids + 1).where(precedes_blank, token_ids)
        graph = csr_graph.from_fsa(fsa.replace(labels=unit_ids))
    else:
        return None
    return remove_backoff(graph, len(units) - 1)
