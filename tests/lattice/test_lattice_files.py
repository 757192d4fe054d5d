"""Reading and writing lattice files, and the errors that malformed ones cause."""

import dataclasses
import gzip
import math
from pathlib import Path

import pytest
import torch
from reference import enumerate_word_paths, make_sentence_lattice
from torch.testing import assert_close

import fsa_train as ft

# These words have characters that need escaping in one format or another.
LEXICON = {"<b>": "A", "a&b": "B", "'em": "A B", '"q"': "B A", "x\\y=z": "A A", "née": "B"}
WORDS = list(LEXICON)
GZIP_MAGIC_NUMBER = b"\x1f\x8b"
SLF = """# words on nodes, long names, base 10
VERSION=1.0
UTTERANCE="two words"
base=10 lmscale=2 wdpenalty=-1
NODES=4 LINKS=4
I=3 time=0.00 W=!NULL
I=1 time=0.20 W=n\\303\\251e
I=2 time=0.25 W=<s>
I=0 time=0.50 W=!NULL
J=0 START=3 END=1 acoustic=-3 language=-0.5
J=1 S=3 E=2 a=-4 l=-1
J=2 S=1 E=0 a=-1
J=3 S=2 E=0 a=-2
"""
KALDI = """7
5 1 1 0.5,2,3_3
5 2 2 1,1,4
2 1 0 0,0.25,4
1 0.5,0,9

other
0 1 6 2 1,2
1 2 0 0
2
"""


@pytest.fixture(params=["frames", "words", "ragged"])
def lattices(request):
    """Return two frame lattices, word lattices, or frame lattices with ragged `aux_labels`."""
    lang = ft.Lang.build([" ".join(WORDS)], LEXICON)
    if request.param == "ragged":
        graph = lang.numerator([" ".join(WORDS[:2])] * 2)
    else:
        graph = lang.decoding_graph()
    frame_lattices = ft.intersect(
        graph, torch.randn(2, 4, 3), [4, 3], 20, 6, ids=["u'1", "2"], frame_shift=0.03
    )
    return frame_lattices.words(lang) if request.param == "words" else frame_lattices


def list_paths(lattice):
    """Return the word symbols and the rounded score of each path, sorted."""
    return sorted(
        ([lattice.word_symbols[word] for word in words], round(score, 2))
        for words, score, _ in enumerate_word_paths(lattice)
    )


def list_path_scores(lattice):
    """Return the score of each path, sorted."""
    return sorted(score for _, score, _ in enumerate_word_paths(lattice))


@pytest.mark.parametrize("file_name", ["a", "a.gz", "a.lat", "a.lat.gz", "a.slf", "a.SLF.gz"])
def test_every_format_preserves_every_path(lattices, tmp_path, file_name):
    path = tmp_path / file_name
    lattices.save(path)
    loaded = ft.Lattice.load(path, lattices.word_symbols, 0.03)
    assert loaded.ids == lattices.ids
    assert loaded.frame_shift == 0.03
    assert loaded.lengths.tolist() == [4, 3]
    assert list(map(list_paths, loaded)) == list(map(list_paths, lattices))
    assert_close(
        loaded.expected(loaded.acoustic_scores).float(),
        lattices.expected(lattices.acoustic_scores).float(),
    )
    for file in list(path.glob("*.slf*")) or [path]:
        assert file.read_bytes().startswith(GZIP_MAGIC_NUMBER) == file_name.endswith(".gz")


def test_slf_of_other_toolkits_is_read(tmp_path):
    path = tmp_path / "a.lat"
    path.write_bytes(("\ufeff" + SLF).replace("\n", "\r\n").encode())
    lattice = ft.Lattice.load(path)
    assert lattice.ids == ["two words"]
    assert list_paths(lattice) == [
        (["<s>"], round(-9 * math.log(10), 2)),
        (["née"], round(-6 * math.log(10), 2)),
    ]
    assert lattice.end[lattice.best_path()[0].arcs].tolist() == [20, 50, 50]
    assert lattice.oracle_errors([""]).tolist() == [0]
    assert_close(ft.Lattice.load(path, per_lm_weight=True).scores, lattice.scores / 2)


def test_compact_and_plain_kaldi_lattices_are_read(tmp_path):
    (tmp_path / "a").write_text(KALDI)
    lattices = ft.Lattice.load(tmp_path / "a")
    assert lattices.ids == ["7", "other"]
    assert lattices.lengths.tolist() == [3, 1]
    actual = [
        (hypothesis.words, hypothesis.labels, hypothesis.score.item())
        for hypotheses in lattices.nbest(9)
        for hypothesis in hypotheses
    ]
    assert actual == [([2], [3, 3, 8], -2.75), ([1], [2, 2, 8], -3), ([2], [5], -3)]


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (SLF, "a=-4", "a=four", "bad:11: expected a number, not 'four'"),
        (SLF, "J=3 S=2 E=0 a=-2\n", "", "bad:5: the header declares 4 links, but 3 follow"),
        (SLF, "S=2 E=0", "S=2 E=9", "bad:13: there is no node 9"),
        (SLF, "S=1 E=0", "S=1 E=1", "bad:12: this arc is on a cycle"),
        (SLF, "I=2", "I=1", "bad:8: node 1 is listed twice"),
        (SLF, "I=2", "I=2 L=inner", "bad:8: node 2 is a sub-lattice"),
        (SLF, "J=3", "J=2", "bad:13: link 2 is listed twice"),
        (SLF, "\\251", "", "bad:10: the escaped bytes"),
        (SLF, "a=-2\n", "a=-2\nVERSION=1.0\n", "bad:14: this lattice has neither links"),
        (SLF, "a=-2\n", "a=-2", "bad:13: the last line has no newline"),
        (SLF, "a=-1", "a -1", "bad:12: expected NAME=VALUE"),
        (SLF, "a=-1", "a=inf", "bad:12: its score is"),
        (SLF, "0.25", "1e99", "bad:8: the time t=1e99 is out of range"),
        (KALDI, "1,1,4", "1,nan,4", "bad:3: expected a number"),
        (KALDI, "5 2 2", "5 -2 2", "bad:3: expected an integer"),
        (KALDI, "5 2 2", "5 2", "bad:3: expected SRC DST"),
        (KALDI, "0 0\n2\n", "0 0\n", "bad:9: other has no complete path"),
        (KALDI, "2 1 0", "2 5 0", r"bad:\d: this arc is on a cycle"),
        (KALDI, KALDI, "just words", "bad:1: expected arcs"),
        (KALDI, KALDI, "", "bad: holds no lattice"),
        (KALDI, "7\n", "7 \0B", "bad: a binary Kaldi archive"),
    ],
)
def test_error_in_a_malformed_file_names_its_line(tmp_path, text, old, new, message):
    (tmp_path / "bad").write_text(text.replace(old, new))
    with pytest.raises(ft.InputError, match=message):
        ft.Lattice.load(tmp_path / "bad")


@pytest.mark.parametrize("file_name", ["truncated", "truncated.gz", "truncated.slf.gz"])
def test_truncated_binary_file_is_rejected(lattices, tmp_path, file_name):
    path = tmp_path / file_name
    lattices[0].save(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ft.InputError, match=file_name):
        ft.Lattice.load(path)


@pytest.mark.parametrize("file_name", ["truncated.lat", "truncated.slf"])
def test_truncated_text_file_is_rejected(lattices, tmp_path, file_name):
    path = tmp_path / file_name
    lattices[0].save(path)
    data = path.read_bytes()
    for size in range(len(data) - 60, len(data.rstrip()) + 1):
        path.write_bytes(data[:size])
        with pytest.raises(ft.InputError, match=file_name):
            ft.Lattice.load(path)


def test_kaldi_archive_without_its_last_final_state_is_rejected(tmp_path):
    (tmp_path / "a").write_text("u\n0 1 1\n0 2 2\n1\n")
    with pytest.raises(ft.InputError, match="a:4: u has no complete path through state 2"):
        ft.Lattice.load(tmp_path / "a")


def compute_htk_path_scores(text):
    """Return the sorted path scores, under the rules of HTK's ReadOneLattice and LArcTotLike."""
    records = [dict(field.split("=", 1) for field in line.split()) for line in text.splitlines()]
    (sizes,) = [record for record in records if "N" in record]
    header_records = records[: records.index(sizes)]
    header = {name: value for record in header_records for name, value in record.items()}
    links = [record for record in records if "J" in record]
    nodes = {record["I"] for record in records if "I" in record}
    assert (len(nodes), len(links)) == (int(sizes["N"]), int(sizes["L"]))
    # All the links into a node must have the same word.
    assert len({(link["E"], link["W"]) for link in links}) == len({link["E"] for link in links})
    (start_node,) = nodes - {link["E"] for link in links}
    (end_node,) = nodes - {link["S"] for link in links}

    def compute_link_score(link):
        scale_names = {"a": "acscale", "l": "lmscale", "r": "prscale"}
        score = sum(
            float(link.get(field, 0)) * float(header[scale_name])
            for field, scale_name in scale_names.items()
        )
        return score if link["W"] == "!NULL" else score + float(header["wdpenalty"])

    def list_suffix_scores(node):
        if node == end_node:
            return [0.0]
        return [
            compute_link_score(link) + suffix_score
            for link in links
            if link["S"] == node
            for suffix_score in list_suffix_scores(link["E"])
        ]

    return sorted(list_suffix_scores(start_node))


@pytest.mark.parametrize("scales", [(1, 1, 0), (0.5, 2, 1.5), (0, 0, 0)])
def test_written_slf_follows_the_rules_of_htk(lattices, tmp_path, scales):
    lattices = lattices.scale(*scales)
    lattices.save(tmp_path / "a.slf")
    loaded_lattices = ft.Lattice.load(tmp_path / "a.slf", frame_shift=0.03)
    assert loaded_lattices.scales == lattices.scales
    for original, loaded in zip(lattices, loaded_lattices, strict=True):
        expected = pytest.approx(list_path_scores(original), abs=1e-4)
        text = (tmp_path / "a.slf" / f"{original.ids[0]}.slf").read_text()
        assert compute_htk_path_scores(text) == expected
        assert list_path_scores(loaded) == expected


def test_saving_an_slf_directory_replaces_only_the_files_of_earlier_saves(tmp_path):
    ids = ["../up", "b\nc", "A", "a", "a", "", "я" * 300]
    lattices = ft.Lattice.stack(
        make_sentence_lattice(["a"], [0.1 * index]) for index in range(1, 8)
    )
    lattices = dataclasses.replace(lattices, ids=ids)
    path = tmp_path / "out" / "a.slf"
    lattices[0].save(path)
    lattices.save(path)
    (path / "notes.slf").write_text("user's file")
    for batch in (lattices, lattices[[3, 1]], lattices[6]):
        batch.save(path)
        loaded = ft.Lattice.load(path)
        assert loaded.ids == batch.ids
        assert_close(loaded.total_score(), batch.total_score())
        # The other two matches are the directory itself and the user's file.
        assert len(list(tmp_path.glob("**/*.slf"))) == len(batch) + 2
    with pytest.raises(ft.InputError, match=r"refusing to replace notes\.slf"):
        dataclasses.replace(lattices[0], ids=["notes"]).save(path)
    assert (path / "notes.slf").read_text() == "user's file"


@pytest.mark.parametrize("file_name", ["a.lat", "a.slf"])
def test_round_trip_of_unusual_lattices(tmp_path, file_name):
    lang = ft.Lang.build(["ab b"])
    frame_lattice = ft.intersect(lang.decoding_graph(), torch.randn(1, 5, 4), [5], ids=["x=1"])
    outline_lattice = frame_lattice.words(lang, outline=True)
    empty_lattice = frame_lattice.add_scores(torch.full((frame_lattice.num_arcs,), -math.inf))
    escaped_lattice = make_sentence_lattice(["a b"], [0.5])
    escaped_lattice.fsa.word_symbols = ft.SymbolTable(["<eps>", "no\u00a0break", "'n'"])
    for lattice in (outline_lattice, frame_lattice.phones(lang), empty_lattice, escaped_lattice):
        ft.Lattice.stack([lattice, lattice]).save(tmp_path / file_name)
        loaded = ft.Lattice.load(tmp_path / file_name, lattice.word_symbols)[1]
        assert loaded.ids == lattice.ids
        assert loaded.best_path()[0].text == lattice.best_path()[0].text
        assert_close(loaded.total_score().float(), lattice.total_score().float())


def test_slf_with_pronunciation_scores_and_several_lattices_is_read(tmp_path):
    template = "UTTERANCE={} lmscale=2 prscale=3\nN=2 L=1\nI=0 W=so\nI=1\n"
    template += "J=0 S=0 E=1 W='\"a' a=-1 l=-2 r=-4\n"
    (tmp_path / "a.slf").write_text(template.format("u") + template.format("v"))
    lattices = ft.Lattice.load(tmp_path / "a.slf")
    assert lattices.ids == ["u", "v"]
    assert lattices.total_score().tolist() == [-17, -17]
    assert lattices.expected(lattices.lm_scores).tolist() == [-4, -4]
    assert lattices.best_path()[0].text == 'so "a'


def test_version_1_lattice_has_unknown_scales(tmp_path):
    stored = ft.Lattice.load(Path(__file__).parents[1] / "stored" / "1" / "lattices.safetensors")
    stored.scale(graph=2).save(tmp_path / "a")
    assert ft.Lattice.load(tmp_path / "a").scales == [(1, 2, 0, 2, False)] * 2


def test_compressed_file_is_standard_gzip(lattices, tmp_path):
    lattices.save(tmp_path / "a.lat.gz")
    assert gzip.decompress((tmp_path / "a.lat.gz").read_bytes()).startswith(b"u'1\n0\t")
