"""Langs for large vocabularies: subword units, unknown words, biphones and big lexicons."""

import itertools
import logging
import random
import string

import pytest
import torch
from reference import INF, enumerate_strings

import fsa_train as ft

LEXICON = {"a": [["X"], ["Y", "X"]], "b": "X Y", "c": "X Y", "d": "Y Y X"}
TRANSCRIPTS = ["a b", "c d a", "b a a"]


def make_peaked_scores(lang, class_names):
    """Return the scores and lengths of one utterance that has a frame for each named class."""
    classes = [lang.classes.id(name) for name in class_names]
    return 60 * torch.eye(lang.num_classes)[None, classes] - 60, [len(classes)]


def make_random_sentences(count):
    """Return `count` sentences of five words, from a vocabulary built of five syllables."""
    rng = random.Random(0)
    syllables = ["ba", "na", "to", "k", "ri"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(40)]
    return [" ".join(rng.choices(words, k=5)) for _ in range(count)]


@pytest.mark.parametrize("units", ["characters", "sentencepiece"])
def test_open_vocabulary_graph_recognises_an_unknown_word(units, tmp_path):
    sentences = make_random_sentences(200)
    ft.Lang.build(sentences, units=units, num_pieces=20).save(tmp_path)
    lang = ft.Lang.load(tmp_path)
    reference = f"{sentences[0].split()[0]} ritobanakto {sentences[1].split()[0]}"
    open_graph = lang.decoding_graph(unknown_cost=5)
    closed_graph = lang.decoding_graph()
    unit_names = [unit for word in reference.split() for unit in lang.lexicon.tokenizer(word)]
    class_names = [name for unit in unit_names for name in (unit, "<blk>")]
    scores, lengths = make_peaked_scores(lang, class_names)
    assert "ritobanakto" not in ft.best_path(closed_graph, scores, lengths)[0].text
    assert ft.best_path(open_graph, scores, lengths)[0].text.split()[1] == "<unk>"
    lattice = ft.intersect(open_graph, scores, lengths, search_beam=50)
    assert lattice.words(lang).best_path()[0].text == reference
    assert "ritobanakto" not in lang.words
    assert lang.numerator([reference]).num_arcs  # A transcript can contain the word too.


def test_probabilities_of_all_unknown_words_sum_to_one():
    lang = ft.Lang.build(["ab b a"], topology="chain", silence_probability=0)
    empty_lm = ft.Fsa.from_arcs([0], [1], [-1])
    graph = lang.decoding_graph(empty_lm, unknown_cost=0)
    # Without the self-loops, which are the odd classes, each unit sequence has one alignment.
    arc_scores = graph.scores.where(graph.labels % 2 == 0, -INF).where(graph.labels >= 0, 0)
    graph = graph.replace(scores=arc_scores)
    lattices = ft.intersect(graph, torch.zeros(39, 40, lang.num_classes), range(2, 41), INF, INF)
    scores_by_length = lattices.sequence_scores([[[graph.word_symbols.id("<unk>")]]] * 39)
    assert torch.cat(scores_by_length).exp().sum().item() == pytest.approx(1, abs=1e-4)
    (path,) = lattices[0].best_path()
    assert lattices[0].lm_scores[path.arcs].sum().item() == pytest.approx(0, abs=1e-5)


def test_sentencepiece_makes_the_requested_number_of_units():
    sentences = make_random_sentences(200)
    lang = ft.Lang.build(sentences, units="sentencepiece", num_pieces=20)
    assert lang.num_classes == 21
    with pytest.raises(ft.InputError, match="cannot make 3 pieces"):
        ft.Lang.build(sentences, units="sentencepiece", num_pieces=3)


def list_monophone_paths(lang, graph):
    """Return the class names, without left contexts, and the score of each path of three frames.

    A biphone's class is named `LEFT-UNIT_STATE`. This asserts that LEFT is the preceding unit.
    """
    paths = []
    for labels, score in enumerate_strings(graph, 3):
        monophone_names = []
        previous_unit = ""
        for label in labels:
            left_context, separator, name = lang.classes[label].rpartition("-")
            if name.endswith("_1"):  # The class starts a unit.
                assert not separator or left_context == previous_unit
                previous_unit = name.removesuffix("_1")
            monophone_names.append(name)
        paths.append((monophone_names, round(score, 4)))
    return sorted(paths)


def test_biphones_change_only_the_classes(tmp_path):
    monophone_lang = ft.Lang.build(TRANSCRIPTS, LEXICON, topology="chain")
    ft.Lang.build(TRANSCRIPTS, LEXICON, topology="chain", biphone_classes=24).save(tmp_path)
    biphone_lang = ft.Lang.load(tmp_path)
    assert biphone_lang.num_classes == 24
    for make_graph in (
        lambda lang: lang.denominator,
        lambda lang: lang.numerator(["a a"]),
        ft.Lang.decoding_graph,
    ):
        actual = list_monophone_paths(biphone_lang, make_graph(biphone_lang))
        assert actual == list_monophone_paths(monophone_lang, make_graph(monophone_lang))
    labels = biphone_lang.numerator(["d"]).labels.tolist()
    assert any("-" in biphone_lang.classes[label] for label in labels if label >= 0)
    with pytest.raises(ft.InputError, match="multiple of 2"):
        ft.Lang.build(TRANSCRIPTS, LEXICON, topology="chain", biphone_classes=9)


def test_spell_missing_gives_letter_units_to_a_word_that_the_lexicon_lacks():
    lang = ft.Lang.build(["a zip"], LEXICON, spell_missing=True)
    scores, lengths = make_peaked_scores(lang, ["X", "(z)", "(i)", "(p)"])
    assert ft.best_path(lang.decoding_graph(), scores, lengths)[0].text == "a zip"


def test_graph_size_is_linear_despite_homophones_and_backoff():
    phones = [f"p{index}" for index in range(40)]
    phone_pairs = itertools.product(phones, repeat=2)
    lexicon = {f"w{index}": " ".join(pair) for index, pair in enumerate(phone_pairs)}
    lexicon |= {f"same{index}": "p0 p1 p2" for index in range(1000)}
    rng = random.Random(0)
    transcripts = [" ".join(rng.choices(list(lexicon), k=10)) for _ in range(1000)]
    lang = ft.Lang.build(transcripts, lexicon)
    assert lang.decoding_graph().num_arcs < 8 * (10_000 + len(lexicon))


def test_make_lm_normalises_prose_and_prunes_by_threshold(tmp_path):
    (tmp_path / "book").write_text('Mr. Ab\u2019s cat sat. "The cat,\nsat!"\n\nThe end\n' * 9)
    ft.make_lm([tmp_path / "book"], tmp_path / "lm.gz", prose=True)
    lm = ft.LanguageModel.load(tmp_path / "lm.gz")
    assert set(lm.labels) == {"<s>", "</s>", "mr", "ab's", "cat", "sat", "the", "end"}
    (tmp_path / "lines").write_text("\n".join(make_random_sentences(300)))
    arc_counts = []
    for threshold in (0, 1e-4, 1e-2):
        ft.make_lm([tmp_path / "lines"], tmp_path / "lm", threshold=threshold)
        arc_counts.append(len(ft.LanguageModel.load(tmp_path / "lm").graph.dst))
    assert arc_counts[0] > arc_counts[1] > arc_counts[2]


@pytest.mark.parametrize("as_dict", [False, True])
def test_blank_of_a_nemo_vocabulary_is_last_by_default(as_dict):
    tokens = [" ", *string.ascii_lowercase, "'"]
    units = {token: id for id, token in enumerate(tokens)} if as_dict else tokens
    lang = ft.Lang.build(["the hat", "tea"], units=units)
    blank = len(tokens)
    classes = [label for token in "the hat" for label in (tokens.index(token), blank)]
    scores = 60 * torch.eye(len(tokens) + 1)[None, classes] - 60
    (hypothesis,) = ft.best_path(lang.decoding_graph(), scores, [len(classes)])
    assert hypothesis.text == "the hat"
    assert hypothesis.score > -30


def test_multiword_lexicon_entry_adds_no_phone(tmp_path, caplog):
    lines = ["new\tn u", "york\tj o k", "new york\tn u j o k", "oak o\tk", "no\tn o"]
    (tmp_path / "lexicon").write_text("\n".join(lines))
    with caplog.at_level(logging.WARNING):
        lang = ft.Lang.build(["new york oak"], tmp_path / "lexicon")
    assert list(lang.units)[1:] == ["j", "k", "n", "o", "u"]
    assert "left out: new york" in caplog.text
