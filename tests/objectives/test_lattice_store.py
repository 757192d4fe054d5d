"""Tests of stored lattices, against the public operations of freshly generated `Lattice`s."""

import pickle

import pytest
import torch
from reference import INF
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common import storage
from fsa_train.objectives import lattice_generation
from fsa_train.objectives.lattice_store import LatticeStore
from fsa_train.objectives.registry import LATTICE_OBJECTIVES

LEXICON = {"a": [["X"], ["Y", "X"]], "b": "X Y", "c": "Y"}
TEXTS = ["a b", "c", "a b c a b", "c a"]  # The third is too long for its utterance.
LENGTHS = [7, 4, 3, 6]
IDS = ["first", "../second", "third", "fourth/é"]
NO_PRUNING = {"search_beam": INF, "output_beam": INF, "max_density": 1e6}
CASES = [
    *((name, {}) for name in sorted(LATTICE_OBJECTIVES)),
    ("lattice-mmi", {"boost": 0.3, "frame_rejection": 0.4}),
    ({"mpe": 1, "mwe": 2, "mce": 1, "mmi": 0.1}, {"acoustic_scale": 0.4}),
]


@pytest.fixture
def lang():
    return ft.Lang.build(TEXTS, LEXICON, topology="chain")


@pytest.fixture
def store(tmp_path):
    return LatticeStore(tmp_path / "lattices")


@pytest.fixture
def searches(monkeypatch):
    """Return a list that receives the ids of each search."""
    searched_ids = []

    def record_search(*arguments, ids, **options):
        searched_ids.append(ids)
        return ft.intersect(*arguments, ids=ids, **options)

    monkeypatch.setattr(lattice_generation, "intersect", record_search)
    return searched_ids


def make_scores(lang):
    return torch.randn(len(TEXTS), max(LENGTHS), lang.num_classes, dtype=torch.float64)


def evaluate_loss(loss, scores, store, rows=range(4), texts=TEXTS, lengths=LENGTHS):
    """Return the losses of the utterances `rows`, and the gradient of their weighted sum."""
    ids, texts, lengths = ([values[row] for row in rows] for values in (IDS, texts, lengths))
    compiled = ft.compile_transcripts(loss.lang, texts, ids, lattice_store=store)
    scores = scores[list(rows)].requires_grad_()
    losses = loss(scores, lengths, pickle.loads(pickle.dumps(compiled)), ids)
    (gradient,) = torch.autograd.grad(losses, scores, 1 + torch.tensor(rows).to(losses))
    return losses.detach(), gradient


def list_files(store):
    return sorted(path for path in store.directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(("objective", "options"), CASES)
def test_stored_lattices_give_the_same_results_in_another_batch(
    lang, store, searches, objective, options
):
    loss = ft.SequenceLoss(lang, objective, **options)
    scores = make_scores(lang)
    expected = evaluate_loss(loss, scores, store)
    assert expected[1].abs().max() > 0.01
    assert len(list_files(store)) == 3
    searches.clear()
    rows = [3, 2, 0]
    actual = evaluate_loss(loss, scores, store, rows)
    assert_close(actual, tuple(values[rows] for values in expected))
    assert searches == []
    assert loss.acoustic_scale == options.get("acoustic_scale", 1)


@pytest.mark.parametrize("name", ["lattice-mmi", "orce", "orce-zero-one"])
def test_unpruned_stored_lattices_are_exact_for_new_scores(device, lang, store, name):
    def compute_expected_losses(batch):
        log_posteriors = batch.reference_lattice.total_score() - batch.lattice.total_score()
        if name == "orce":
            scores, errors, _ = batch.lattice.score_nbest(batch.words, 1000)
            return (scores.softmax(1) * errors).sum(1)
        return -log_posteriors if name == "lattice-mmi" else 1 - log_posteriors.exp()

    options = NO_PRUNING | {"acoustic_scale": 0.7}
    loss = ft.SequenceLoss(lang, name, **options, **({"nbest": 1000} if name == "orce" else {}))
    new_scores = make_scores(lang)
    arguments = [1, 2, 3], TEXTS, [0, 2, 3, 3]
    with ft.use_engine("native"):
        evaluate_loss(loss, make_scores(lang), store, *arguments)
        expected_loss = ft.SequenceLoss(lang, compute_expected_losses, **options)
        expected = evaluate_loss(expected_loss, new_scores, None, *arguments)
    actual = evaluate_loss(loss, new_scores.to(device), store, *arguments)
    assert_close(actual, expected, check_device=False)


def test_the_stored_alignment_and_arcs_do_not_follow_the_scores(lang, store):
    old_scores = make_scores(lang)
    new_scores = make_scores(lang)

    def compute_expected_errors(batch):
        lattice = batch.lattice
        errors = lattice.gather(1 - batch.frame_accuracy())
        changes = (new_scores - old_scores)[[0, 1, 3]]
        return lattice.add_scores(lattice.gather(changes)).expected(errors)

    loss = ft.SequenceLoss(lang, "lattice-smbr", output_beam=2)
    expected_loss = ft.SequenceLoss(lang, compute_expected_errors, output_beam=2)
    evaluate_loss(loss, old_scores, store)
    expected = evaluate_loss(expected_loss, old_scores, None)
    assert_close(evaluate_loss(loss, new_scores, store), expected)


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("mpe", {"texts": ["a b", "b", *TEXTS[2:]]}),
        ("mpe", {"lengths": [7, 5, 3, 6]}),
        ("mpe", {"rows": [1, 3]}),
        ("mwe", {}),
    ],
    ids=["transcript", "length", "utterance", "objective"],
)
def test_lattices_that_do_not_fit_are_generated_again(lang, store, objective, changes):
    evaluate_loss(ft.SequenceLoss(lang, "mpe"), make_scores(lang), store, [0, 1])
    loss = ft.SequenceLoss(lang, objective)
    scores = make_scores(lang)
    changes = {"rows": [0, 1]} | changes
    expected = evaluate_loss(loss, scores, None, **changes)
    assert_close(evaluate_loss(loss, scores, store, **changes), expected, rtol=0, atol=0)


def test_modes_disable_reading_or_writing(lang, store, searches):
    loss = ft.SequenceLoss(lang, "mpe")
    evaluate_loss(loss, make_scores(lang), LatticeStore(store.directory, "read"))
    assert not store.directory.exists()
    evaluate_loss(loss, make_scores(lang), store)
    searches.clear()
    scores = make_scores(lang)
    expected = evaluate_loss(loss, scores, LatticeStore(store.directory, "write"))
    assert len(searches) == 2
    assert_close(evaluate_loss(loss, scores, store), expected, rtol=0, atol=0)
    assert len(searches) == 2


@pytest.mark.parametrize("name", ["lattice-mmi", "mpe", "orce"])
@pytest.mark.parametrize("value", [torch.nan, INF])
def test_nonfinite_scores_give_nan_for_their_utterance_and_are_not_stored(lang, store, name, value):
    loss = ft.SequenceLoss(lang, name)
    scores = make_scores(lang)
    scores[1, 0, 0] = scores[3, -1, 0] = value  # The second is in padding.
    for expected_file_count in (2, 3):
        losses, _ = evaluate_loss(loss, scores, store)
        assert losses.isnan().tolist() == [False, True, False, False]
        assert len(list_files(store)) == expected_file_count
        evaluate_loss(loss, make_scores(lang), store)


def test_clear_deletes_only_stored_lattices(lang, store):
    evaluate_loss(ft.SequenceLoss(lang, "mpe"), make_scores(lang), store)
    other_file = list_files(store)[0].with_name("notes.txt")
    other_file.touch()
    store.clear()
    assert list_files(store) == [other_file]
    other_file.unlink()
    store.clear()
    assert not store.directory.exists()


@pytest.mark.parametrize("column", ["dst", "labels", "frames", None])
def test_a_damaged_file_is_named(lang, store, column):
    evaluate_loss(ft.SequenceLoss(lang, "mpe"), make_scores(lang), store)
    path = list_files(store)[0]
    if column is None:
        path.write_bytes(path.read_bytes()[:-1])
    else:
        tensors, header = storage.load_tensors(path, "checkpoint")
        (key,) = (key for key in tensors if key.endswith(column))
        tensors[key][0] = 0 if column == "dst" else 100
        storage.save_tensors(path, "checkpoint", tensors, header)
    with pytest.raises(ft.InputError, match=f"{path.name}: damaged"):
        ft.compile_transcripts(lang, TEXTS, IDS, lattice_store=store)


def test_invalid_arguments_are_rejected(lang, store):
    with pytest.raises(ft.InputError, match="lattice_store requires ids"):
        ft.compile_transcripts(lang, TEXTS, lattice_store=store)
    with pytest.raises(ft.InputError, match="append"):
        LatticeStore(store.directory, "append")


@pytest.mark.parametrize(
    ("objective", "options", "expected"),
    [("mwe", {}, True), ({"mpe": 1, "mmi": 1}, {}, False), ("mpe", {"store_lattices": True}, True)],
)
def test_a_recipe_stores_the_lattices_of_mpe_only_on_request(lang, objective, options, expected):
    assert ft.SequenceLoss(lang, objective, **options).lattice_options.store_lattices == expected
