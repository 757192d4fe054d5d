"""Tests that transcripts, lexicons, LMs, tokenizers, scoring and output normalize words alike."""

import itertools
import json
import math
import string

import numpy as np
import pytest
import torch
from text_fixtures import decode_units, make_one_hot_scores, train_sentencepiece, write_unigram_lm
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common import storage
from fsa_train.evaluation.wer import WordErrors

LEXICON = {"the": "D A", "cat": "K A T", "sat": "S A T"}


def write_file(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def list_pronunciations(lang, word):
    """Return a dict from each pronunciation of `word` to its probability."""
    word_ids = np.array(lang.word_ids([word]))
    _, row_splits, units, scores = lang.lexicon.pronunciations.select_words(word_ids)
    return {
        " ".join(lang.units.get_symbols(units[begin:end])): round(math.exp(score), 6)
        for (begin, end), score in zip(itertools.pairwise(row_splits), scores, strict=True)
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cat\t0.99\t0.12\t1.05\t0.97\tk a t", {"k a t": 0.99}),
        ("cat 1 0.0 1.0 1.0 k a t", {"k a t": 1}),
        ("cat 0.5 0 1 1 k a t", {"k a t": 0.5}),
        ("cat 0.5 2 l", {"2 l": 0.5}),
        ("cat 2 6 9 3 l", {"2 6 9 3 l": 1}),
    ],
)
def test_probability_columns_are_not_phones(line, expected, tmp_path):
    lang = ft.Lang.build(["cat"], write_file(tmp_path / "dict", f"{line}\n[noise] spn\n"))
    assert list_pronunciations(lang, "cat") == expected


@pytest.mark.parametrize("line", ["cat 0.9 0.1 k a t", "cat k a t 0.9"])
def test_a_probability_in_another_column_is_rejected(line, tmp_path):
    with pytest.raises(ft.InputError, match=r"dict:2: 0\.\d is not a phone"):
        ft.Lang.build(["cat"], write_file(tmp_path / "dict", f"a a\n{line}\n"))


@pytest.mark.parametrize("lexicon", [None, LEXICON, {"THE": "D A", "Cat": "K A T", "SAT": "S A T"}])
@pytest.mark.parametrize(
    ("transcript", "expected"), [("THE CAT AS", "THE CAT SAT"), ("The cat as", "the cat sat")]
)
@pytest.mark.parametrize("lm_words", ["the cat sat", "THE Cat SAT"])
def test_output_has_the_case_of_the_transcripts(lexicon, transcript, expected, lm_words, tmp_path):
    if lexicon is not None:
        lexicon = lexicon | {"as": "A S"}
    lang = ft.Lang.build([transcript], lexicon)
    lm = write_unigram_lm(tmp_path / "lm", dict.fromkeys(lm_words.split(), -1))
    units = "DAKATSAT" if lexicon else "the▁cat▁sat▁"
    assert decode_units(lang, lang.decoding_graph(lm), units) == expected


def test_a_version_1_lang_and_graph_keep_their_ids_and_output_one_case(tmp_path):
    lang = ft.Lang.build(["THE CAT AS"]).with_words(["sat"])
    lang.save(tmp_path)
    tensors, header = storage.load_tensors(tmp_path / "lang.safetensors", "lang")
    header["words"] = ["<eps>", "AS", "CAT", "THE", "sat"]
    del header["text"]
    storage.save_tensors(tmp_path / "lang.safetensors", "lang", tensors, header)
    graph = lang.decoding_graph(ft.linear([3, 2, 4]))
    graph.word_symbols = ft.SymbolTable(header["words"])
    loaded = ft.Lang.load(tmp_path)
    assert loaded.word_ids("the cat sat") == [3, 2, 4]
    assert decode_units(loaded, graph, "the▁cat▁sat▁") == "THE CAT SAT"


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ({"BOYS": -1.9, "BOYS'": -7.0}, {"BOYS": -1.9, "BOYS'": -7.0}),
        ({"BOYS'": -1.9, "boys": -7.0}, {"BOYS": -7.0, "BOYS'": -1.9}),
        ({"BOYS'": -1.9}, {"BOYS": -1.9}),
        ({"BOYS": -1.9, "Boys": -7.0}, {"BOYS": -1.9}),
    ],
)
def test_lm_words_that_differ_by_an_apostrophe_keep_separate_scores(
    probabilities, expected, tmp_path
):
    lang = ft.Lang.build(["BOYS"], {"boys": "B Z"})
    graph = lang.decoding_graph(write_unigram_lm(tmp_path / "lm", probabilities))
    lattice = ft.intersect(graph, *make_one_hot_scores(lang, "BZ"), output_beam=19)
    actual = {path.text: float(path.score) / math.log(10) for path in lattice.nbest(5)[0]}
    assert actual == pytest.approx(expected, abs=1e-4)
    assert {path.text for path in lattice.words(lang).nbest(5)[0]} == set(expected)


@pytest.mark.parametrize("space", ["\u00a0", "\u3000"])
def test_a_unicode_space_can_be_part_of_a_word(space, tmp_path):
    word = f"new{space}york"
    lang = ft.Lang.build([f"{word} a{space}a"], write_file(tmp_path / "dict", f"{word} N Y\na A\n"))
    assert list(lang.units) == ["<eps>", "A", "N", "Y"]
    assert lang.words.get_symbols(lang.word_ids(f"{word} a{space}a")) == [word, "a", "a"]
    lm = write_unigram_lm(tmp_path / "lm", {word: -1, space: -1, f"b{space}": -1, "b": -1})
    assert decode_units(lang, lang.decoding_graph(lm), "NY") == word
    lang.save(tmp_path)
    assert list(ft.SymbolTable.load(tmp_path / "words.txt")) == list(lang.words)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "error_count"),
    [
        ("İzmir İyi", "izmir iyi", 0),
        ("I\u0307zmir", "izmir", 0),
        ("IŞIK Işık KİRAZI", "ışık ışık kirazı", 0),  # noqa: RUF001
        ("STRASSE ΟΔΟΣ", "straße οδος", 0),
        ("Maße ılık", "Masse ilik", 2),  # noqa: RUF001
    ],
)
def test_scoring_ignores_case_in_any_language(reference, hypothesis, error_count):
    for pair in ((reference, hypothesis), (hypothesis, reference)):
        errors = WordErrors.from_texts(*({"a": text, "b": text} for text in pair))
        assert errors.errors == 2 * error_count
        assert errors.compute_confidence_interval() == pytest.approx(
            (errors.percent, errors.percent), abs=1e-6
        )


def test_a_dotted_capital_adds_no_unit():
    assert list(ft.Lang.build(["İzmir"]).units) == ["<eps>", *"imrz▁"]


def test_entries_that_differ_in_case_are_merged_with_a_warning_unless_keep_case(caplog):
    lexicon = {"Sam": "S AE M", "sam": "S AA M", "A": "AH", "a": "AH"}
    lang = ft.Lang.build(["sam"], lexicon)
    assert list_pronunciations(lang, "SAM") == {"S AE M": 1, "S AA M": 1}
    assert caplog.messages[0].endswith(": Sam = sam")
    cased_lang = ft.Lang.build(["sam Sam,"], lexicon, keep_case=True)
    assert list_pronunciations(cased_lang, "sam") == {"S AA M": 1}
    assert list_pronunciations(cased_lang, "Sam,") == {"S AE M": 1}
    assert list_pronunciations(cased_lang.with_words(["Sam?"]), "Sam?") == {"S AE M": 1}


def test_a_few_missing_words_are_trained_and_aligned_as_unk(caplog):
    lang = ft.Lang.build(["THE CAT SAT", "THE OJO SAT"], LEXICON)
    assert "OJO" in caplog.text
    assert list_pronunciations(lang, "PHRONSIE") == {"SPN": 1}
    assert "SPN" not in ft.Lang.build(["THE CAT SAT"], LEXICON).units


@pytest.mark.parametrize("tokens", ["<blk> a b", "a b <blk> #0", "a <blank> b", "<eps> a b <blk>"])
def test_the_blank_of_tokens_txt_is_identified_by_name(tokens, tmp_path):
    names = tokens.split()
    token_lines = [f"{name} {index}\n" for index, name in enumerate(names)]
    write_file(tmp_path / "tokens.txt", "".join(token_lines))
    write_file(tmp_path / "words.txt", "<eps> 0\naa 1\nab 2\nb 3\n")
    write_file(tmp_path / "lexicon.txt", "aa a a\nab a b\nb b\n")
    lang = ft.Lang.load(tmp_path, ["aa ab b"])
    blank = next(index for index, name in enumerate(names) if name.startswith("<bl"))
    classes = [names.index("a"), blank, names.index("a"), names.index("b"), blank]
    class_count = sum(name != "#0" for name in names)
    scores = 60 * torch.eye(class_count)[None, classes] - 60
    assert lang.blank == blank
    assert ft.best_path(lang.decoding_graph(), scores, [5])[0].text == "aa b"


@pytest.mark.parametrize("byte_fallback", [False, True])
@pytest.mark.parametrize("convert_case", [str.upper, str.lower])
def test_words_are_tokenized_in_the_case_of_a_sentencepiece_model(
    convert_case, byte_fallback, tmp_path
):
    texts = [convert_case("hello world"), convert_case("the whole road"), "[noise] <NOISE>"]
    path = tmp_path / "a.model"
    processor = train_sentencepiece(path, texts, byte_fallback=byte_fallback, vocab_size=330)
    lang = ft.Lang.build(["Hello one"], units=path)
    for word in ("hello", "one"):
        expected = " ".join(processor.encode(convert_case(word), out_type=str))
        assert list_pronunciations(lang, word) == {expected: 1}
    if byte_fallback:
        pieces = processor.encode(convert_case("hello hé"), out_type=str)
        assert decode_units(lang, lang.decoding_graph(unknown_cost=1), pieces) == "hello hé"


@pytest.mark.parametrize("units", ["sentencepiece", "model", "characters", [*"abcd|", "[UNK]"]])
def test_transcripts_can_have_unk(units, tmp_path):
    if units == "model":
        units = tmp_path / "a.model"
        train_sentencepiece(units, ["ab cd"])
    lang = ft.Lang.build(["ab <unk> cd", "cd <UNK>"], units=units)
    (pronunciation,) = list_pronunciations(lang, "<unk>")
    names = [*lang.lexicon.tokenizer("ab"), *pronunciation.split(), *lang.lexicon.tokenizer("dab")]
    assert decode_units(lang, lang.decoding_graph(unknown_cost=5), names) == "ab <unk> dab"


def test_a_word_with_an_empty_tokenization_never_reaches_a_graph(tmp_path):
    processor = train_sentencepiece(tmp_path / "a.model", ["ab cd"])
    assert processor.encode("\x01") == []
    with pytest.raises(ft.InputError, match="these words cannot be tokenized"):
        ft.Lang.build(["ab \x01 cd"], units=tmp_path / "a.model")
    assert ft.Lang.build(["ab"], units=tmp_path / "a.model").lexicon.find_word("\x01") is None


def test_a_stored_empty_pronunciation_has_no_path(tmp_path):
    ft.Lang.build(["a b"], {"a": "A", "b": "B"}).save(tmp_path)
    tensors, header = storage.load_tensors(tmp_path / "lang.safetensors", "lang")
    tensors["spellings/first"][-1] -= 1
    tensors["spellings/units"] = tensors["spellings/units"][:-1]
    storage.save_tensors(tmp_path / "lang.safetensors", "lang", tensors, header)
    numerators = ft.Lang.load(tmp_path).numerator(["a", "b"])
    total_scores = ft.total_score(numerators, torch.zeros(2, 3, 3), [3, 3])
    assert total_scores.isfinite().tolist() == [True, False]


HUGGING_FACE_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAOH", "'"]
NEMO_TOKENS = [" ", *string.ascii_lowercase, "'"]


@pytest.mark.parametrize("form", ["list", "without blank", "dict", "json", "nemo", "both cases"])
def test_the_vocabularies_of_other_toolkits_keep_their_ids(form, tmp_path):
    tokens = HUGGING_FACE_TOKENS  # in order of class
    token_ids = {token: tokens.index(token) for token in sorted(tokens)}
    text = "THE|HAT"
    options = {}
    match form:
        case "list":
            units = tokens
        case "without blank":
            units = tokens[1:]
        case "dict":
            units = token_ids
        case "json":
            units = write_file(tmp_path / "vocab.json", json.dumps(token_ids))
        case "nemo":
            units = NEMO_TOKENS
            tokens = [*NEMO_TOKENS, ""]
            text = "the hat"
            options = {"blank": len(NEMO_TOKENS)}
        case "both cases":
            units = [*"aehtAEHT|", "[PAD]"]
            tokens = units
            text = "the|hat"
    ft.Lang.build(["the hat", "tea"], units=units, **options).save(tmp_path)
    lang = ft.Lang.load(tmp_path)
    assert lang.num_classes == len(tokens)
    delimiter = text[3]
    for frames in (text, text + delimiter):
        classes = [tokens.index(token) for token in frames]
        scores = 60 * torch.eye(len(tokens))[None, classes] - 60
        for graph in (lang.numerator(["the hat"]), lang.decoding_graph()):
            lattice = ft.intersect(graph, scores, [len(frames)]).words(lang)
            assert lattice.best_path()[0].text == "the hat"
            assert lattice.total_score() > -30


@pytest.mark.parametrize(
    ("units", "message"),
    [(["▁the", "a"], "are pieces"), ([*"aa|"], "listed twice"), ({"a": 1, "|": 3}, "ids must be")],
)
def test_an_invalid_vocabulary_is_rejected(units, message):
    with pytest.raises(ft.InputError, match=message):
        ft.Lang.build(["a"], units=units)


def test_a_kenlm_binary_is_rejected_with_a_specific_message(tmp_path):
    header = b"mmap lm http://kheafield.com/code format version 5\n\0"
    (tmp_path / "lm.bin").write_bytes(header + b"\x80\xbf" * 40)
    with pytest.raises(ft.InputError, match="KenLM binary model; give the ARPA file"):
        ft.Lang.build(["a"]).decoding_graph(tmp_path / "lm.bin")


@pytest.mark.parametrize("units", ["characters", "sentencepiece", "model"])
def test_keep_case_keeps_case_and_punctuation_throughout(units, tmp_path):
    texts = ["Hello, Sam. Is it sam?", "It is Sam, hello!"]
    tokenize = None
    if units == "model":
        units = tmp_path / "a.model"
        tokenize = train_sentencepiece(units, texts).encode
    ft.Lang.build(texts, units=units, keep_case=True).save(tmp_path)
    lang = ft.Lang.load(tmp_path)
    assert len(set(lang.word_ids("Sam. Sam, sam? Sam"))) == 4
    ft.make_lm([write_file(tmp_path / "text", texts[0])], tmp_path / "lm", 2, 0, True, True)
    graph = lang.decoding_graph(tmp_path / "lm", unknown_cost=3)
    output_words = {graph.word_symbols[label] for label in graph.aux_labels.tolist() if label > 0}
    assert output_words == {*texts[0].split(), "<unk>"}
    reference = "Hello, Sam! Is it Sam?"
    unit_names = [name for word in reference.split() for name in lang.lexicon.tokenizer(word)]
    assert tokenize is None or unit_names == tokenize(reference, out_type=str)
    assert decode_units(lang, graph, unit_names) == reference
    scores, lengths = make_one_hot_scores(lang, unit_names)
    (path,) = ft.best_path(lang.numerator([reference]), scores, lengths)
    assert_close(path.labels, scores[0].argmax(1).tolist())


def test_scoring_with_keep_case_counts_case_and_punctuation():
    texts = {"a": "Hello, Sam - it is"}, {"a": "hello, Sam it is."}
    assert WordErrors.from_texts(*texts).errors == 0
    errors = WordErrors.from_texts(*texts, keep_case=True)
    assert (errors.substitutions, errors.deletions, errors.words) == (2, 1, 5)
    assert WordErrors(dict(errors.alignments)).errors == 3
