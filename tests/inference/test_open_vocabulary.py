"""Tests of decoding words that are not in the vocabulary, and of tuning against greedy decoding."""

import itertools
import string
from collections import defaultdict

import pytest
import torch
from reference import INF, compute_log_sum, enumerate_word_paths
from text_fixtures import decode_units, make_one_hot_scores, train_sentencepiece, write_unigram_lm
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.evaluation.wer import WordErrors
from fsa_train.fsa.validation import validate_fsa
from fsa_train.inference.decoder import Decoder, DecodingOptions
from fsa_train.inference.tuning import tune_decoder
from fsa_train.recipe import model
from fsa_train.recipe.config import load_config

LETTERS = [*string.ascii_lowercase, "|"]
SINGLE_POINT_GRID = {"lm_scales": [1], "word_penalties": [0]}


def make_config(**decode_settings):
    """Return a Config with these settings in its `[decode]` table."""
    overrides = {f"decode.{key}": value for key, value in decode_settings.items()}
    return load_config(None, {"data.train": "a", "data.test": "b"} | overrides)


def make_empty_grammar():
    """Return a grammar without words, so that every decoded word is an unknown word."""
    return ft.Fsa.from_arcs([0], [1], [-1])


@pytest.mark.parametrize("units", ["zero▁", "zero", "hello▁q", "q▁world"])
def test_default_graph_accepts_units_that_occur_in_no_known_word(units):
    lang = ft.Lang.build(["hello world"], units=LETTERS)
    expected = units.replace("▁", " ").strip()
    assert decode_units(lang, model.make_decoding_graph(make_config(), lang), units) == expected
    closed_graph = model.make_decoding_graph(make_config(open_vocabulary=False), lang)
    assert "<unk>" not in closed_graph.word_symbols


def test_unknown_word_can_be_a_single_piece(tmp_path):
    processor = train_sentencepiece(tmp_path / "a.model", ["zero hello", "world zero", "zero"])
    assert processor.encode("zero", out_type=str) == ["▁zero"]
    lang = ft.Lang.build(["hello world"], units=tmp_path / "a.model")
    assert decode_units(lang, lang.decoding_graph(unknown_cost=4), ["▁zero"]) == "zero"


@pytest.mark.parametrize(
    ("transcript", "units", "expected"),
    [("我们喜欢", "欢我", ["欢", "我"]), ("我们 ab 喜欢", "欢ba▁我", ["欢", "ba", "我"])],
)
def test_each_character_of_an_unspaced_script_is_an_unknown_word(transcript, units, expected):
    lang = ft.Lang.build([transcript])
    graph = lang.decoding_graph(make_empty_grammar(), unknown_cost=1)
    assert decode_units(lang, graph, units).split() == expected


def test_two_unknown_words_at_one_position_have_separate_posteriors():
    lang = ft.Lang.build(["hello world"], units=LETTERS)
    scores, lengths = make_one_hot_scores(lang, "zap▁")
    scores[0, 2, [lang.classes.id("a"), lang.classes.id("i")]] = torch.tensor([0.51, 0.49]).log()
    lattice = ft.intersect(lang.decoding_graph(unknown_cost=5), scores, lengths, 50).words(lang)
    assert [path.text for path in lattice.nbest(5)[0]] == ["zap", "zip"]
    ((_, confidence, _, _),) = lattice.confusion_networks()[0].best_choices
    assert confidence == pytest.approx(0.51, abs=1e-3)


def compute_text_scores_by_enumeration(lang, graph, scores):
    """Return the total score of each text, summed over all class sequences of `scores` (T, C)."""
    frame_count = len(scores)
    class_sequences = list(itertools.product(range(lang.num_classes), repeat=frame_count))
    # Each row of the batch allows exactly one class sequence.
    masks = torch.eye(lang.num_classes, dtype=torch.float64)[torch.tensor(class_sequences)].log()
    sequence_scores = ft.total_score(graph, masks + scores, [frame_count] * len(class_sequences))
    scores_by_text = defaultdict(list)
    for classes, score in zip(class_sequences, sequence_scores.tolist(), strict=True):
        collapsed = [class_id for class_id, _ in itertools.groupby(classes)]
        symbols = [lang.classes[class_id] for class_id in collapsed if class_id != lang.blank]
        text = " ".join("".join(symbols).replace("▁", " ").split())
        scores_by_text[text].append(score)
    return {text: compute_log_sum(row) for text, row in scores_by_text.items() if max(row) > -INF}


@pytest.mark.parametrize("units", ["characters", [*"ab|"], "sentencepiece"])
def test_score_of_each_text_is_the_sum_over_its_class_sequences(units):
    lang = ft.Lang.build(["ab b", "b"], units=units, num_pieces=4)
    graph = lang.decoding_graph(unknown_cost=1)
    scores = torch.randn(2, 4, lang.num_classes, dtype=torch.float64, requires_grad=True)
    lengths = [4, 3]
    frame_lattice = ft.intersect(graph, scores, lengths, INF, INF)
    word_lattice = frame_lattice.words(lang)
    validate_fsa(word_lattice.fsa)
    frame_gradient, word_gradient = (
        torch.autograd.grad(lattice.total_score().sum(), scores, retain_graph=True)
        for lattice in (frame_lattice, word_lattice)
    )
    assert_close(word_gradient, frame_gradient)
    for index, lattice in enumerate(word_lattice):
        utterance_scores = scores[index, : lengths[index]].detach()
        expected = compute_text_scores_by_enumeration(lang, graph, utterance_scores)
        scores_by_text = defaultdict(list)
        for word_ids, score, _ in enumerate_word_paths(lattice):
            scores_by_text[" ".join(lattice.word_symbols.get_symbols(word_ids))].append(score)
        actual = {text: compute_log_sum(row) for text, row in scores_by_text.items()}
        assert actual == pytest.approx(expected, abs=1e-4)


def test_unknown_words_from_random_scores_are_pruned_to_a_bounded_lattice():
    lang = ft.Lang.build(["hello world"], units=LETTERS)
    graph = lang.decoding_graph(make_empty_grammar(), unknown_cost=9)
    frame_lattice = ft.intersect(graph, torch.randn(1, 60, lang.num_classes), [60]).prune(INF, 20)
    word_lattice = frame_lattice.words(lang)
    assert word_lattice.num_arcs < 10 * frame_lattice.words(lang, outline=True).num_arcs + 2000
    assert -INF < word_lattice.total_score() <= frame_lattice.total_score() + 1e-3
    assert "<unk>" not in word_lattice.best_path()[0].text


def run_tuning(lang, unit_sequences, references, logit_margin, **decode_settings):
    """Tune a decoder on scores that favour each of `unit_sequences` by `logit_margin` per frame.

    Returns:
        The tuned decoder, whose options have been serialized and restored; the result of
        `tune_decoder`; and the batches of scores.
    """
    batches = []
    for index, units in enumerate(unit_sequences):
        scores, lengths = make_one_hot_scores(lang, units)  # Their margin is 60.
        scores = (scores * logit_margin / 60).log_softmax(-1)
        batches.append(([str(index)], scores, torch.tensor(lengths)))
    config = make_config(**SINGLE_POINT_GRID, **decode_settings)
    decoder = Decoder(lang, model.make_decoding_graph(config, lang), DecodingOptions(), 0.02)
    errors_by_options = tune_decoder(decoder, batches, references, config.decode)
    restored_options = DecodingOptions.from_header(decoder.options.to_header())
    return Decoder(lang, decoder.graph, restored_options, 0.02), errors_by_options, batches


def test_tuning_selects_greedy_decoding_if_every_graph_setting_is_worse():
    lang = ft.Lang.build(["HELLO WORLD"] * 9, units=LETTERS)
    unit_sequences = ["▁hallo▁▁wurld", "hello▁world▁", "", "zero"]
    references = {"0": "HALLO WURLD", "1": "HELLO WORLD", "2": "", "3": "ZERO"}
    decoder, errors_by_options, batches = run_tuning(lang, unit_sequences, references, 5)
    has_errors = {str(options): errors.errors > 0 for options, errors in errors_by_options.items()}
    assert has_errors == {
        "lm_scale_1.0_word_penalty_0.0": True,
        "lm_scale_1.0_word_penalty_0.0_consensus": True,
        "greedy": False,
    }
    lattice = decoder.generate_lattices(batches)
    validate_fsa(lattice.fsa)
    assert decoder.select_hypotheses(lattice) == references
    # The graph's best path remains in the lattice, and lowers the greedy words' confidences.
    assert lattice[0].nbest(2)[0][1].text == "HELLO WORLD"
    best_choices = lattice.confusion_networks()[0].best_choices
    assert all(posterior < 0.6 for _, posterior, _, _ in best_choices)


def test_tuning_keeps_the_graph_if_it_corrects_the_greedy_output():
    lang = ft.Lang.build(["hello world"] * 9, units=LETTERS)
    references = {"0": "hello world"}
    decoder, errors_by_options, batches = run_tuning(lang, ["hallo▁world"], references, 8)
    assert decoder.options.method == "best-path"
    assert errors_by_options[decoder.options._replace(method="greedy")].errors == 1
    assert decoder.select_hypotheses(decoder.generate_lattices(batches)) == references


def test_tuning_stores_the_cost_of_an_unknown_word_in_the_graph():
    lang = ft.Lang.build(["hello world"] * 9, units=LETTERS)
    references = {"0": "hello world"}
    unit_sequences = ["hellod▁world"]
    fixed_cost_decoder, errors_by_options, _ = run_tuning(
        lang, unit_sequences, references, 25, unknown_cost=4, output_beam=15
    )
    assert errors_by_options[fixed_cost_decoder.options].errors == 1

    decoder, _, batches = run_tuning(lang, unit_sequences, references, 25, output_beam=15)
    hypotheses = decoder.select_hypotheses(decoder.generate_lattices(batches))
    assert WordErrors.from_texts(references, hypotheses).errors == 0
    tuned_cost = -float(decoder.graph.unknown_scores.min())
    assert tuned_cost > 4
    _, scores, lengths = batches[0]
    expected = ft.total_score(lang.decoding_graph(unknown_cost=tuned_cost), scores, lengths)
    assert_close(ft.total_score(decoder.graph, scores, lengths), expected)


def test_rescoring_stored_lattices_with_their_decoding_lm_keeps_the_scores(tmp_path):
    lang = ft.Lang.build(["hello world"], units=LETTERS)
    lm = write_unigram_lm(tmp_path / "lm", {"hello": -0.5, "world": -1})
    options = DecodingOptions(lm_scale=0.25, word_penalty=1.5)
    decoder = Decoder(lang, lang.decoding_graph(lm, unknown_cost=3), options, 0.02)
    scores, lengths = make_one_hot_scores(lang, "hello▁zero▁world")
    decoder.generate_lattices([(["a"], scores, torch.tensor(lengths))]).save(
        tmp_path / "a.safetensors"
    )
    lattice = ft.Lattice.load(tmp_path / "a.safetensors")
    (original_path,) = lattice.best_path()
    (rescored_path,) = lattice.rescore(lm).best_path()
    assert original_path.text == rescored_path.text == "hello zero world"
    assert_close(rescored_path.score, original_path.score)
