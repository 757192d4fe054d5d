"""Words that a Lang's table lacks, and words that differ in case, in lattices and their files."""

import math
import string

import pytest
import torch
from text_fixtures import make_one_hot_scores, write_unigram_lm
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.inference.decoder import Decoder, DecodingOptions

LETTERS = [*string.ascii_lowercase, "▁"]


@pytest.fixture
def lang():
    return ft.Lang.build(["hello world"], units=LETTERS)


@pytest.fixture
def lm(tmp_path):
    return write_unigram_lm(tmp_path / "lm", {"hello": -0.5, "world": -1})


def decode_lattice(lang, graph, unit_names, **options):
    """Return the decoder's lattice for scores that favour the units `unit_names`."""
    scores, lengths = make_one_hot_scores(lang, unit_names)
    decoder = Decoder(lang, graph, DecodingOptions(**options), 0.01)
    return decoder.generate_lattices([(["a"], scores, torch.tensor(lengths))])


@pytest.mark.parametrize("unknown_cost", [0, 3])
@pytest.mark.parametrize("file_name", ["a.safetensors", "a.slf", "a.lat"])
def test_open_vocabulary_word_keeps_its_score_in_every_format(
    file_name, unknown_cost, lang, lm, tmp_path
):
    graph = lang.decoding_graph(lm, unknown_cost)
    lattice = decode_lattice(lang, graph, "hello▁zero▁", lm_scale=0.5, word_penalty=1)
    lattice.save(tmp_path / file_name)
    loaded = ft.Lattice.load(tmp_path / file_name, lattice.word_symbols)
    is_kaldi = file_name == "a.lat"
    options = {"old_lm": lm, "lm_scale": 0.5} if is_kaldi else {}
    (original,) = lattice.best_path()
    (rescored,) = loaded.rescore(lm, **options).best_path()
    assert rescored.text == original.text == "hello zero"
    assert_close(rescored.score.float(), original.score)

    new_lm = write_unigram_lm(tmp_path / "new", {"hello": -0.5, "zero": -2})
    expected = float(original.score) if is_kaldi else 0.5 * -2.5 * math.log(10) - 2
    (rescored,) = loaded.rescore(new_lm, **options).best_path()
    assert float(rescored.score) == pytest.approx(expected, abs=1e-4)


def test_rescored_greedy_path_includes_the_word_penalty(lang, lm, tmp_path):
    options = {"method": "greedy", "word_penalty": 2}
    lattice = decode_lattice(lang, lang.decoding_graph(lm), "hallo▁world▁", **options)
    assert lattice.best_path()[0].text == "hallo world"
    new_lm = write_unigram_lm(tmp_path / "new", {"hallo": -1, "world": -1})
    (hypothesis,) = lattice.rescore(new_lm).best_path()
    assert float(hypothesis.score) == pytest.approx(-2 * math.log(10) - 2 * 2, abs=1e-4)


@pytest.mark.parametrize("source", ["lm", "open vocabulary"])
def test_id_of_a_new_word_matches_that_word_in_a_lattice(source, lang, lm, tmp_path):
    if source == "lm":
        graph = lang.decoding_graph(write_unigram_lm(tmp_path / "new", {"hello": -1, "zero": -1}))
    else:
        graph = lang.decoding_graph(lm, unknown_cost=3)
    lattice = decode_lattice(lang, graph, "hello▁zero▁")
    references = [lang.word_ids("hello zero"), lang.word_ids("hello nine")]
    assert ft.edit_distance(lattice.best_path() * 2, references).tolist() == [0, 1]
    (scores,) = lattice.sequence_scores([references])
    assert_close(scores[0], lattice.total_score()[0], atol=1e-3, rtol=0)
    assert scores[1] == -math.inf


def test_hypotheses_of_different_lattices_are_compared_by_text(lang, lm):
    graph = lang.decoding_graph(lm, unknown_cost=3)
    lattices = [decode_lattice(lang, graph, units) for units in ("zero▁", "nine▁", "nine▁zero▁")]
    hypotheses = [lattice.best_path()[0] for lattice in lattices]
    assert hypotheses[0].words == hypotheses[1].words  # The two tables give their word one id.
    assert ft.edit_distance(hypotheses, hypotheses[:1]).tolist() == [0, 1, 1]
    (scores,) = lattices[0].sequence_scores([hypotheses])
    assert scores.isfinite().tolist() == [True, False, False]


@pytest.mark.parametrize("removed_form", ["Yes", "yes", "yes,"])
def test_without_removes_only_the_given_form(removed_form):
    forms = {"Yes", "yes", "yes,"}
    lang = ft.Lang.build(sorted(forms), {"yes": "Y S"}, keep_case=True)
    lattice = decode_lattice(lang, lang.decoding_graph(), "YS")

    def collect_texts(lattice):
        return {hypothesis.text for hypothesis in lattice.nbest(9)[0]}

    assert collect_texts(lattice.without([removed_form])) == forms - {removed_form}
    assert collect_texts(lattice.without([removed_form.upper()], keep_case=True)) == forms
