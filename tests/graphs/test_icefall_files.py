"""Loading icefall's graphs and lang directories."""

import math
import os

import pytest
import torch
from torch.testing import assert_close

import fsa_train as ft


def test_loading_a_pt_file_runs_no_code(tmp_path):
    class DirectoryCreator:
        """Creates a directory if it is unpickled."""

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"arcs": DirectoryCreator()}, tmp_path / "HLG.pt")
    with pytest.raises(ft.InputError, match=r"HLG\.pt: damaged, or more than"):
        ft.Fsa.load(tmp_path / "HLG.pt")
    assert not (tmp_path / "created").exists()

    arcs = torch.tensor([[0, 1, 5, 0], [1, 2, 3, 0]], dtype=torch.int32)
    torch.save({"arcs": arcs}, tmp_path / "L.pt")
    with pytest.raises(ft.InputError, match=r"L\.pt: malformed graph: arc 1"):
        ft.Fsa.load(tmp_path / "L.pt")


def test_lang_loads_from_an_icefall_directory(tmp_path):
    (tmp_path / "tokens.txt").write_text("<eps> 0\nSIL 1\nB 2\nA 3\n#0 4\n#1 5\n")
    (tmp_path / "words.txt").write_text("<eps> 0\nZED 1\nAB 2\n#0 3\n<s> 4\n</s> 5\n")
    (tmp_path / "lexicon.txt").write_text("ZED B\nAB A B\n")
    with pytest.raises(ft.InputError, match="pass transcripts"):
        ft.Lang.load(tmp_path).denominator  # noqa: B018
    lang = ft.Lang.load(tmp_path, ["ab zed"])
    assert lang.num_classes == 4
    assert lang.word_ids("zed AB") == [1, 2]
    assert ft.best_path(lang.numerator(["ab"]), torch.zeros(1, 2, 4), [2])[0].labels == [3, 2]

    # These are the same unit bigram in OpenFst's format and in ARPA format.
    fst_text = "1 2 3 3 0.5\n1 0 4 0 1\n2 0 4 0 2\n0 0 2 2 1\n0 2 3 3 1.5\n0 0.75\n"
    arpa_template = "\\data\\\nngram 1=4\n\\1-grams:\n-99 <s> {}\n{} </s>\n{} B\n{} A {}\n"
    arpa_template += "\\2-grams:\n{} <s> A\n\\end\\"
    arpa_text = arpa_template.format(*(-cost / math.log(10) for cost in (1, 0.75, 1, 1.5, 2, 0.5)))
    scores = torch.randn(1, 5, 4)
    losses = []
    for file_name, text in (("P.fst.txt", fst_text), ("P.arpa", arpa_text)):
        (tmp_path / file_name).write_text(text)
        losses.append(ft.SequenceLoss(ft.Lang.load(tmp_path), "ml")(scores, [5], ["ab zed"]))
    assert_close(*losses, rtol=0, atol=1e-4)

    (tmp_path / "lexicon.txt").write_text("ZED B\n\nAB A Q\n")
    with pytest.raises(ft.InputError, match=r"lexicon\.txt:3: tokens\.txt lacks 'Q'"):
        ft.Lang.load(tmp_path)
