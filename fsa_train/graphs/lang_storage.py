"""The storage format of a Lang: one safetensors file, and two text tables for other tools."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsa_train.common import storage
from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike, write_text
from fsa_train.common.text import LetterCase, choose_case, convert_case
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.graphs.lang_parts import LANG_FILE, LangParts
from fsa_train.graphs.lexicon import Lexicon
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.graphs.tokenizers import WordTokenizer
from fsa_train.lm.estimation import UnitNgram

# The keys are part of the file format, and must not change when a field is renamed.
_PRONUNCIATION_FIELDS_BY_KEY = {
    "spellings/by_word": "word_splits",
    "spellings/first": "row_splits",
    "spellings/units": "units",
    "spellings/scores": "scores",
}
_UNIT_LM_FIELDS_BY_KEY = {
    "unit_lm/next_states": "next_states",
    "unit_lm/scores": "scores",
    "unit_lm/start": "start",
}
_WORD_LM_FIELDS_BY_KEY = {
    "word_lm/starts": "starts",
    "word_lm/first": "row_splits",
    "word_lm/dst": "dst",
    "word_lm/labels": "labels",
    "word_lm/scores": "scores",
}
_OPTIONAL_ARRAY_FIELDS_BY_KEY = {
    "tied": "tying_table",
    "tree_leaves": "tree_leaves",
    "silence_probabilities": "word_silence_probabilities",
}
_TOKENIZER_KEY = "speller"  # The header has its kind, and the tensors have its model.
_WORDS_KEY = "words"
_UNITS_KEY = "units"
_SETTINGS_KEY = "settings"  # the topology, the blank and the silence probability
_TEXT_KEY = "text"  # absent in format version 1
_GENERATED_WORDS_KEY = "generated_words"  # absent before format version 3
_WORD_POSITION_KEY = "word_position"  # absent before format version 3
_LETTER_CASE_KEY = "letter_case"
_OPTIONAL_FINAL_MARK_KEY = "optional_final_mark"


def save_lang(parts: LangParts, classes: SymbolTable, directory: PathLike) -> None:
    """Write `parts` to `LANG_FILE` in `directory`, and export `words.txt` and `classes.txt`."""
    lexicon = parts.lexicon
    array_groups = (
        (lexicon.pronunciations, _PRONUNCIATION_FIELDS_BY_KEY),
        (parts.unit_lm, _UNIT_LM_FIELDS_BY_KEY),
        (parts.word_lm, _WORD_LM_FIELDS_BY_KEY),
    )
    tensors = {
        key: torch.as_tensor(getattr(arrays, field))
        for arrays, fields_by_key in array_groups
        if arrays is not None
        for key, field in fields_by_key.items()
    }
    for key, field in _OPTIONAL_ARRAY_FIELDS_BY_KEY.items():
        if (array := getattr(parts, field)) is not None:
            tensors[key] = torch.from_numpy(array)
    if lexicon.tokenizer is not None:
        tensors[_TOKENIZER_KEY] = torch.tensor(np.frombuffer(lexicon.tokenizer.model, np.uint8))
    header = {
        _WORDS_KEY: list(lexicon.words),
        _UNITS_KEY: list(lexicon.units),
        _TOKENIZER_KEY: lexicon.tokenizer_kind,
        _SETTINGS_KEY: [parts.topology, parts.blank, parts.silence_probability],
        _GENERATED_WORDS_KEY: list(parts.generated_words),
        _WORD_POSITION_KEY: parts.word_position,
        _TEXT_KEY: {
            _LETTER_CASE_KEY: lexicon.letter_case,
            _OPTIONAL_FINAL_MARK_KEY: bool(lexicon.optional_final_unit),
        },
    }
    storage.save_tensors(Path(directory) / LANG_FILE, "lang", tensors, header)
    for name, table in (("words", lexicon.words), ("classes", classes)):
        write_text(Path(directory) / f"{name}.txt", table.to_str())


def load_lang(directory: PathLike) -> LangParts:
    """Return the parts that `save_lang` wrote to `directory`, in this or an earlier format version.

    Raises:
        InputError: The file is missing or damaged.
    """
    path = Path(directory) / LANG_FILE
    tensors, header = storage.load_tensors(path, "lang")
    try:
        return _make_parts(tensors, header)
    except KeyError as error:
        raise InputError(f"{path}: damaged: it lacks the key {error}") from None


def _make_parts(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> LangParts:
    """Return the parts in the contents of a stored file. A missing key raises a KeyError."""

    def read_group(fields_by_key: Mapping[str, str]) -> dict[str, Any]:
        values = {field: tensors[key] for key, field in fields_by_key.items()}
        return {
            field: value.numpy() if value.ndim else value.item() for field, value in values.items()
        }

    unit_lm = None
    if tensors.keys() & _UNIT_LM_FIELDS_BY_KEY:
        unit_lm = UnitNgram(**read_group(_UNIT_LM_FIELDS_BY_KEY))
    word_lm = None
    if tensors.keys() & _WORD_LM_FIELDS_BY_KEY:
        word_lm = CsrGraph(**read_group(_WORD_LM_FIELDS_BY_KEY))
    words = header[_WORDS_KEY]
    if _TEXT_KEY in header:
        letter_case = header[_TEXT_KEY][_LETTER_CASE_KEY]
        optional_final_mark = header[_TEXT_KEY][_OPTIONAL_FINAL_MARK_KEY]
    else:
        words, letter_case = _normalize_version_1_case(words, word_lm)
        optional_final_mark = False
    tokenizer = None
    if kind := header[_TOKENIZER_KEY]:
        model = tensors[_TOKENIZER_KEY].numpy().tobytes()
        tokenizer = WordTokenizer(kind, model, letter_case == "keep", optional_final_mark)
    pronunciations = Pronunciations(**read_group(_PRONUNCIATION_FIELDS_BY_KEY))
    units = SymbolTable(header[_UNITS_KEY])
    lexicon = Lexicon(SymbolTable(words), units, pronunciations, tokenizer, letter_case)
    optional_arrays = read_group(
        {key: field for key, field in _OPTIONAL_ARRAY_FIELDS_BY_KEY.items() if key in tensors}
    )
    topology, blank, silence_probability = header[_SETTINGS_KEY]
    return LangParts(
        lexicon,
        topology,
        blank,
        silence_probability,
        unit_lm,
        word_lm,
        generated_words=header.get(_GENERATED_WORDS_KEY, ()),
        word_position=header.get(_WORD_POSITION_KEY, False),
        **optional_arrays,
    )


def _normalize_version_1_case(
    words: list[str], word_lm: CsrGraph | None
) -> tuple[list[str], LetterCase]:
    """Return the words of a version 1 table in the case of its training text, and that case.

    Version 1 stored each word in the form in which the transcripts, the lexicon or an LM first had
    it. The word n-gram identifies the words of the transcripts. Words that differ only in case are
    not converted, as they would collide.
    """
    if word_lm is None:
        training_words = words
    else:
        training_words = [words[word_id] for word_id in np.unique(word_lm.labels.clip(0)).tolist()]
    letter_case = choose_case(dict.fromkeys(training_words, 1))
    forms = [convert_case(word, letter_case) for word in words]
    form_counts = Counter(forms)
    new_words = [
        form if form_counts[form] == 1 else word for word, form in zip(words, forms, strict=True)
    ]
    return new_words, letter_case
