"""Tests of lexicon and ARPA files in the formats that users and other toolkits write."""

import gzip
import itertools
import math
import random
import subprocess
import sys

import pytest
import torch
from reference import INF

import fsa_train as ft

LEXICON = "a AH\na EY\nbe B IY\nsea S IY\n"
ARPA = """\\data\\
ngram 1=6
ngram 2=4
ngram 3=2

\\1-grams:
-99 <s> -0.4
-0.9 </s>
-0.5 a -0.3
-0.7 be -0.2
-0.8 sea -0.6
-1.5 other

\\2-grams:
-0.2 <s> a -0.1
-0.3 a be -0.25
-0.1 be sea -0.35
-0.4 be </s>

\\3-grams:
-0.05 <s> a be
-0.15 a be a

\\end\\
"""


def write_file(path, text):
    path.write_bytes(text.encode())
    return path


def format_decoding_graph(tmp_path, lexicon=LEXICON, arpa=ARPA):
    """Return the text format of the decoding graph for files with these contents."""
    lang = ft.Lang.build(["a be sea"], write_file(tmp_path / "lexicon", lexicon))
    return lang.decoding_graph(write_file(tmp_path / "lm", arpa)).to_str()


# These change the byte order mark, line endings, whitespace or case, but not the meaning.
REFORMATTERS = [
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\r"),
    lambda text: "\n  " + text.replace(" ", "\t").replace("\n", " \n\n"),
    str.upper,
    str.rstrip,
]


@pytest.mark.parametrize("reformat", REFORMATTERS)
def test_the_formatting_of_files_does_not_change_the_graph(tmp_path, reformat):
    actual = format_decoding_graph(tmp_path, reformat(LEXICON), reformat(ARPA))
    assert actual == format_decoding_graph(tmp_path)


@pytest.mark.parametrize(
    "lexicon",
    [
        ";;; a comment\na AH\na(2) EY # stressed\nbe B IY\nbe B IY\nsea S IY\n<s> SIL\n",
        "a 1.0 AH\na 1 EY\nbe 1 B IY\nsea 1e0 S IY\n",
        "a 1,0 AH\na EY\nbe B IY\nsea S IY\n",
    ],
)
def test_the_lexicon_formats_of_other_toolkits_give_the_same_graph(tmp_path, lexicon):
    assert format_decoding_graph(tmp_path, lexicon) == format_decoding_graph(tmp_path)


def test_probabilities_are_distinguished_from_numeric_phones(tmp_path):
    weighted = ft.Lang.build(["a"], write_file(tmp_path / "lexiconp", "a 0.25 AH\na 0.75 EY\n"))
    assert weighted.lexicon.pronunciations.scores.tolist() == pytest.approx(
        [math.log(0.25), math.log(0.75)]
    )
    numbered = ft.Lang.build(["a"], write_file(tmp_path / "lexicon", "a 1 2\nb 2 1\n"))
    assert numbered.lexicon.pronunciations.units.tolist() == [1, 2, 2, 1]


def test_an_arpa_file_can_have_a_preamble_and_be_gzipped(tmp_path):
    lang = ft.Lang.build(["a be sea"], write_file(tmp_path / "lexicon", LEXICON))
    preamble = "Marks:\n\\data\\\nngram 1=nr\n\\1-grams:\np wd\n\\end\\\n"
    (tmp_path / "lm.gz").write_bytes(gzip.compress((preamble + ARPA).encode()))
    assert lang.decoding_graph(tmp_path / "lm.gz").to_str() == format_decoding_graph(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"lexicon": LEXICON + "\nlonely\n"}, "lexicon:6: 'lonely' has no pronunciation"),
        ({"lexicon": ";;; a comment\n"}, "lexicon: the lexicon has no entries"),
        ({"lexicon": "a 0.0 AH\n"}, "lexicon:1: a probability must be above 0"),
        ({"arpa": "a be sea\n"}, "lm: not an ARPA model"),
        ({"arpa": ARPA[: ARPA.index("-0.15")]}, "lm: has 1 of the 2 3-grams"),
        ({"arpa": ARPA.replace("-0.7 be", "be")}, "lm:10: expected LOG10-PROBABILITY"),
        ({"arpa": ARPA.replace("-0.7 be", "nan be")}, "lm:10: expected LOG10-PROBABILITY"),
        ({"arpa": ARPA.replace("other", "a")}, "lm:12: 'a' is listed twice"),
        ({"arpa": ARPA.replace("</s>", "end")}, "no sentence can end"),
    ],
)
def test_an_invalid_file_is_reported_with_its_location(tmp_path, files, message):
    with pytest.raises(ft.InputError, match=message):
        format_decoding_graph(tmp_path, **files)


def test_a_file_that_is_not_utf8_is_rejected(tmp_path):
    (tmp_path / "lexicon").write_bytes("a AH\ncafé K\n".encode("latin-1"))
    with pytest.raises(ft.InputError, match="lexicon:2: not UTF-8"):
        ft.Lang.build(["a"], tmp_path / "lexicon")


def test_a_corrupted_arpa_file_gives_a_valid_graph_or_an_input_error(tmp_path):
    rng = random.Random(0)
    error_count = 0
    for _ in range(150):
        fields = ARPA.replace("\n", " \n ").split(" ")
        fields[rng.randrange(len(fields))] = rng.choice([*fields, "", "inf", "-inf", "1e999"])
        try:
            ft.Fsa.from_str(format_decoding_graph(tmp_path, arpa=" ".join(fields)))
        except ft.InputError as error:
            error_count += 1
            assert str(tmp_path) in str(error)  # noqa: PT017
    assert 0 < error_count < 150


def compute_best_score(fsa):
    """Return the score of the best path of an acyclic `fsa`, by the Bellman-Ford algorithm."""
    state_count = int(fsa.num_states[0])
    best_scores = [0.0] + [-INF] * (state_count - 1)
    for _ in range(state_count):
        for src, dst, score in zip(fsa.src, fsa.dst, fsa.scores.tolist(), strict=True):
            best_scores[dst] = max(best_scores[dst], best_scores[src] + score)
    return best_scores[-1]


def test_sentence_scores_match_kaldi_arpa2fst(tmp_path):
    pytest.importorskip("kaldilm")
    lang = ft.Lang.build(
        ["a be sea"], {"a": "A", "be": "B", "sea": "C"}, topology="chain", silence_probability=0
    )
    symbols = [*lang.words, "#0", "<s>", "</s>"]
    symbol_lines = [f"{symbol} {index}\n" for index, symbol in enumerate(symbols)]
    symbols_path = write_file(tmp_path / "words", "".join(symbol_lines))
    arpa_path = write_file(tmp_path / "lm", ARPA)
    options = [f"--read-symbol-table={symbols_path}", "--disambig-symbol=#0"]
    command = [sys.executable, "-m", "kaldilm", *options, arpa_path]
    kaldi_graph = ft.Fsa.from_openfst(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
    kaldi_graph.labels = kaldi_graph.aux_labels  # On the output side, back-off arcs are epsilons.
    decoding_graph = lang.decoding_graph(arpa_path)
    for word_count in range(1, 5):
        for words in itertools.product([1, 2, 3], repeat=word_count):
            expected_score = compute_best_score(ft.compose(ft.linear(words), kaldi_graph))
            # Word w has the single unit w, whose first frame has the class 2 (w - 1).
            scores = torch.full((1, word_count, lang.num_classes), -INF)
            scores[0, range(word_count), [2 * (word - 1) for word in words]] = 0
            (path,) = ft.best_path(decoding_graph, scores, [word_count])
            assert path.words == list(words)
            assert path.score.item() == pytest.approx(expected_score, abs=1e-4)


def test_save_replaces_only_the_tables_that_a_lang_wrote(tmp_path):
    ft.Lang.build(["red door"]).save(tmp_path)
    lang = ft.Lang.build(["blue"])
    lang.save(tmp_path)
    assert "blue" in (tmp_path / "words.txt").read_text()
    (tmp_path / "words.txt").write_text("my words")
    with pytest.raises(ft.InputError, match=r"words.txt: refusing to replace"):
        lang.save(tmp_path)
    assert (tmp_path / "words.txt").read_text() == "my words"
