"""Kaldi's programs read the lattices that we write, and agree with our results on them."""

import pytest
import torch
from kaldi_side import needs_kaldi, parse_posteriors, parse_table, run_kaldi
from torch.testing import assert_close

import fsa_train as ft

pytestmark = needs_kaldi
TRANSCRIPTS = ["ab b a ba ba ba ab ab b ab", "b b ab ba ba", "a ab a"]


@pytest.fixture
def lang():
    return ft.Lang.build(TRANSCRIPTS)


@pytest.fixture(params=["frames", "words"])
def lattices(request, lang):
    scores = (1.5 * torch.randn(3, 25, lang.num_classes)).log_softmax(-1)
    ids = ["u1", "u2", "3"]
    frame_lattices = ft.intersect(lang.decoding_graph(), scores, [25, 9, 18], 20, 5, ids=ids)
    return frame_lattices.words(lang) if request.param == "words" else frame_lattices


@pytest.fixture
def rspecifier(lattices, tmp_path):
    """Save the lattices, and return the argument with which Kaldi reads them."""
    lattices.save(tmp_path / "lattices.lat")
    return f"ark,t:{tmp_path}/lattices.lat"


@pytest.mark.parametrize("compact", ["true", "false"])
def test_round_trip_through_lattice_copy(lattices, rspecifier, lang, tmp_path, compact):
    run_kaldi("lattice-copy", f"--write-compact={compact}", rspecifier, f"ark,t:{tmp_path}/copy")
    copy = ft.Lattice.load(tmp_path / "copy", lang.words)
    assert copy.ids == lattices.ids
    assert_close(copy.total_score().float(), lattices.total_score(), rtol=0, atol=1e-3)
    for actual, expected in zip(copy.best_path(), lattices.best_path(), strict=True):
        assert (actual.text, actual.labels) == (expected.text, expected.labels)


def test_posteriors_match_lattice_to_post(lattices, rspecifier, lang):
    kaldi_posteriors = parse_table(run_kaldi("lattice-to-post", rspecifier, "ark,t:-"))
    for lattice in lattices:
        if lattice.level == "words":
            alignments = lattice.classes.tolist()
        else:
            alignments = [[label] if label >= 0 else [] for label in lattice.labels.tolist()]
        actual = torch.zeros(int(lattice.lengths), lang.num_classes)
        for start, classes, posterior in zip(
            lattice.start.tolist(), alignments, lattice.arc_posteriors(), strict=True
        ):
            actual[range(start, start + len(classes)), classes] += posterior
        expected = [
            [frame_posteriors.get(label + 1, 0) for label in range(lang.num_classes)]
            for frame_posteriors in parse_posteriors(kaldi_posteriors[lattice.ids[0]])
        ]
        assert_close(actual, torch.tensor(expected), rtol=0, atol=1e-4)


def test_oracle_errors_match_lattice_oracle(lattices, rspecifier, lang, tmp_path):
    lines = (
        f"{id} {' '.join(map(str, lang.word_ids(transcript)))}\n"
        for id, transcript in zip(lattices.ids, TRANSCRIPTS, strict=True)
    )
    (tmp_path / "references").write_text("".join(lines))
    output = run_kaldi(
        "lattice-oracle", rspecifier, f"ark,t:{tmp_path}/references", "ark:/dev/null", "ark,t:-"
    )
    kaldi_errors = parse_table(output)
    actual = lattices.oracle_errors(TRANSCRIPTS)
    assert actual.tolist() == [int(kaldi_errors[id][0]) for id in lattices.ids]
    assert actual.sum() > 0


def test_consensus_matches_lattice_mbr_decode(lattices, rspecifier, tmp_path):
    output_paths = [tmp_path / name for name in ("words", "risks", "bins")]
    run_kaldi("lattice-mbr-decode", rspecifier, *(f"ark,t:{path}" for path in output_paths))
    words, risks, bins = (parse_table(path.read_text()) for path in output_paths)
    for id, network in zip(lattices.ids, lattices.consensus(), strict=True):
        assert network.words == list(map(int, words[id]))
        assert network.risk == pytest.approx(float(risks[id][0]), abs=1e-3)
        best_choices = [
            max(posteriors.items(), key=lambda choice: choice[1])
            for posteriors in parse_posteriors(bins[id])
        ]
        expected = [posterior for word, posterior in best_choices if word]
        # Rounding breaks ties between alignments, which moves a little mass to a neighbouring bin.
        assert network.confidences == pytest.approx(expected, abs=0.05)
