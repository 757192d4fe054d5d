"""Tests of the tuning of the decoding weights."""

import math

import pytest
import torch

import fsa_train as ft
from fsa_train.inference.decoder import Decoder, DecodingOptions
from fsa_train.inference.settings import DecodeSettings
from fsa_train.inference.tuning import tune_decoder
from fsa_train.inference.weight_grid import WeightGrid


def test_tuning_selects_the_word_penalty_that_removes_an_insertion():
    lang = ft.Lang.build(["a b", "b a", "a a", "b b"], {"a": "A", "b": "B"}, word_order=1)
    decoder = Decoder(lang, lang.decoding_graph(), DecodingOptions(), 0.01)
    scores = torch.tensor([[[-30.0, 0, -30], [-4, -30, 0]]])  # The classes are blank, A and B.
    settings = DecodeSettings(lm_scales=[1], word_penalties=[0, 5, -1])
    batches = [(["u"], scores, torch.tensor([2]))]
    errors_by_options = tune_decoder(decoder, batches, {"u": "a"}, settings)
    assert decoder.options.word_penalty == 5
    assert [errors.errors for errors in errors_by_options.values()] == [1, 1, 0]


def make_decoder():
    """Return a decoder whose classes are blank, A, B and C, and whose words are equally likely."""
    lang = ft.Lang.build(["a b c"], {"a": "A", "b": "B", "c": "C"}, word_order=1)
    return Decoder(lang, lang.decoding_graph(), DecodingOptions(), 0.01)


def make_batches(*frames):
    return [(["u"], torch.tensor([frames]), torch.tensor([len(frames)]))]


@pytest.mark.parametrize("optimum", [(1.0, 1.0), (0.125, -7.0), (4.5, 10.0)])
def test_the_grid_search_reaches_an_optimum_inside_or_beyond_its_edges(optimum):
    settings = DecodeSettings()
    grid = WeightGrid(settings.lm_scales, settings.word_penalties)
    pairs = []

    def count_errors(pair):
        pairs.append(pair)
        return 1 + round(100 * abs(math.log(pair[0] / optimum[0])) + 10 * abs(pair[1] - optimum[1]))

    assert grid.find_best_pair(grid.get_initial_pair(), count_errors) == optimum
    assert len(set(pairs)) == len(pairs) < len(grid)


def test_the_grid_search_crosses_ties_and_keeps_a_single_value():
    grid = WeightGrid([2.0], [0, 1, 2, 3, 4])
    assert grid.find_best_pair((2.0, 0), lambda pair: 5 - (pair[1] >= 4)) == (2.0, 4)


@pytest.mark.parametrize(
    ("method", "reference", "expected"),
    [("auto", "b", "consensus"), ("auto", "a", "best-path"), ("best-path", "b", "best-path")],
)
def test_tuning_selects_consensus_only_if_it_is_allowed_and_better(method, reference, expected):
    decoder = make_decoder()
    # The best path is "a", but two paths that end at different frames make "b" more probable.
    decoder.graph = ft.Fsa.from_str(
        "0 1 1 1 0.4\n0 2 2 2 0\n0 3 0 0 0\n1 4 0 0 0\n2 4 0 0 0\n3 4 2 2 0\n4 5 -1 -1 0\n5"
    ).replace(word_symbols=decoder.lang.words)
    batches = make_batches([0.0, -0.1, -0.1, -30], [0.0, -30, -0.1, -30])
    settings = DecodeSettings(lm_scales=[1], word_penalties=[0], method=method)
    tune_decoder(decoder, batches, {"u": reference}, settings)
    assert decoder.options.method == expected


@pytest.mark.parametrize(("reference", "expected"), [("a", False), ("b", True), ("c", False)])
def test_tuning_selects_adaptation_only_if_it_removes_errors(reference, expected):
    decoder = make_decoder()
    errors_by_options = tune_decoder(
        decoder,
        make_batches([-30.0, 0, -30, -30]),
        {"u": reference},
        DecodeSettings(),
        compute_adapted_scores=lambda: make_batches([-30.0, -30, 0, -30]),
    )
    assert decoder.options.adaptation == expected
    assert errors_by_options[decoder.options].errors == (reference == "c")


def test_a_large_graph_is_searched_once_with_the_full_beams(monkeypatch):
    monkeypatch.setattr("fsa_train.inference.tuning._LARGE_GRAPH_ARC_COUNT", 0)
    decoder = make_decoder()
    searches = []
    generate_lattices = decoder.generate_lattices

    def record_search(*arguments):
        searches.append((decoder.options.max_active, decoder.options.word_penalty))
        return generate_lattices(*arguments)

    monkeypatch.setattr(decoder, "generate_lattices", record_search)
    batches = make_batches([-30.0, 0, -30, -30], [-4, -30, 0, -30])
    tune_decoder(decoder, batches, {"u": "a"}, DecodeSettings(lm_scales=[1]))
    assert searches == [(1000, 0), (1000, 4), (10000, 4)]
    assert decoder.options.max_active == 10000
