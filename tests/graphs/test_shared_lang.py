"""Tests that using a Lang never changes it, so that threads and processes can share it."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from text_fixtures import make_one_hot_scores
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common import storage
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.objectives.registry import OBJECTIVES

TEXTS = ["the old door", "a red hat", "the other road"]


def read_saved_bytes(lang, directory):
    lang.save(directory)
    return (directory / "lang.safetensors").read_bytes()


def test_four_threads_compute_the_same_losses_as_one(tmp_path):
    rng = random.Random(0)
    batches = [
        [" ".join("".join(rng.choices("adehlort", k=4)) for _ in range(2)) for _ in range(3)]
        for _ in range(40)
    ]
    shared_lang = ft.Lang.build(TEXTS)
    saved_bytes = read_saved_bytes(shared_lang, tmp_path)
    scores = torch.randn(3, 18, shared_lang.num_classes).log_softmax(-1)

    def compute_losses(texts, lang=shared_lang):
        return ft.SequenceLoss(lang, {"mmi": 1, "lattice-mmi": 1})(scores, [18] * 3, texts)

    expected = [compute_losses(texts, ft.Lang.load(tmp_path)) for texts in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compute_losses, batches)), expected, rtol=0, atol=0)
    assert read_saved_bytes(shared_lang, tmp_path) == saved_bytes


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_word_ids_from_dataloader_workers_are_valid_in_the_main_process():
    lang = ft.Lang.build(TEXTS)
    texts = ["dread door", "hold door", "the lot", "dread lot"]
    loader = torch.utils.data.DataLoader(
        texts, None, num_workers=2, collate_fn=lang.word_ids, multiprocessing_context="fork"
    )
    ids = list(loader)
    assert ids == [lang.word_ids(text) for text in texts]
    assert [" ".join(lang.words.get_symbols(row)) for row in ids] == texts
    scores = torch.randn(4, 20, lang.num_classes).log_softmax(-1)
    assert [path.text for path in ft.best_path(lang.numerator(ids), scores, [20] * 4)] == texts
    loss = ft.SequenceLoss(lang)
    assert_close(loss(scores, [20] * 4, ids), loss(scores, [20] * 4, texts))


def test_a_hashed_id_in_a_tensor_is_rejected_with_a_hint():
    lang = ft.Lang.build(TEXTS)
    ids = lang.word_ids("dread door")
    with pytest.raises(ft.InputError, match="with_words"):
        lang.numerator([torch.tensor(ids)])
    with pytest.raises(ft.InputError, match="with_words"):
        lang.compile(ft.linear(ids))
    extended = pickle.loads(pickle.dumps(lang.with_words(["dread"])))
    assert list(extended.words) == [*lang.words, "dread"]
    graph = extended.compile(ft.linear(extended.word_ids("dread door")))
    assert graph.labels.tolist() == lang.numerator(["dread door"]).labels.tolist()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_new_words_have_the_same_loss_as_listed_words_in_any_batch(objective, tmp_path):
    lang = ft.Lang.build(TEXTS)
    lang.with_words(["lot hold dread"]).save(tmp_path)
    texts = ["dread door", "the lot"]
    scores = (3 * torch.randn(2, 14, lang.num_classes)).log_softmax(-1)
    expected = ft.SequenceLoss(ft.Lang.load(tmp_path), objective).eval()(scores, [14, 14], texts)
    loss = ft.SequenceLoss(lang, objective).eval()
    assert_close(loss(scores, [14, 14], texts), expected)
    assert_close(loss(scores[1:], [14], texts[1:]), expected[1:])
    assert "dread" not in lang.words


def test_a_training_step_copies_neither_the_word_table_nor_the_pronunciations(monkeypatch):
    lang = ft.Lang.build(TEXTS)
    loss = ft.SequenceLoss(lang, {"mmi": 1, "mwe": 1})
    scores = torch.randn(1, 14, lang.num_classes).log_softmax(-1)
    loss(scores, [14], ["the door"])
    concatenate_words = Pronunciations.concatenate_words

    def concatenate_selection(self, other):
        assert self is not lang.lexicon.pronunciations
        return concatenate_words(self, other)

    monkeypatch.setattr(Pronunciations, "concatenate_words", concatenate_selection)
    monkeypatch.setattr(ft.SymbolTable, "__iter__", None)
    assert loss(scores, [14], ["dread door"]).isfinite()


def test_a_decoding_graph_has_a_separate_table_with_the_words_of_the_lm(tmp_path):
    lang = ft.Lang.build(TEXTS)
    saved_bytes = read_saved_bytes(lang, tmp_path)
    (tmp_path / "text").write_text("the dread lot\nhold the door\n")
    ft.make_lm([tmp_path / "text"], tmp_path / "lm", order=2)
    lang.decoding_graph(tmp_path / "lm", unknown_cost=9).save(tmp_path / "graph")
    assert read_saved_bytes(lang, tmp_path) == saved_bytes
    loaded = ft.Lang.load(tmp_path)
    scores = make_one_hot_scores(loaded, "hold▁the▁lot▁")
    lattice = ft.intersect(ft.Fsa.load(tmp_path / "graph"), *scores).words(loaded).prune(0)
    assert lattice.best_path()[0].text == "hold the lot"
    actual = ft.total_score(lang.compile(lattice.scale(0, 0).fsa), *scores)
    assert_close(actual, ft.total_score(lang.numerator(["hold the lot"]), *scores))


@pytest.mark.parametrize("key", ["unit_lm/next_states", "word_lm/dst", "spellings/units", "words"])
def test_a_missing_storage_key_is_an_error(key, tmp_path):
    ft.Lang.build(TEXTS).save(tmp_path)
    tensors, header = storage.load_tensors(tmp_path / "lang.safetensors", "lang")
    container = tensors if "/" in key else header
    del container[key]
    storage.save_tensors(tmp_path / "lang.safetensors", "lang", tensors, header)
    with pytest.raises(ft.InputError, match=f"lang.safetensors: damaged: it lacks the key '{key}'"):
        ft.Lang.load(tmp_path)
