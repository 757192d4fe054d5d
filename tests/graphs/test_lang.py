"""Tests of a Lang's graphs against their definitions as weighted sets of label sequences."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch
from reference import INF, enumerate_strings
from torch.testing import assert_close

import fsa_train as ft

# "ab c" and "a bc" have the same units, and so do two pronunciations of "x y".
LEXICON = {
    "a": "A",
    "ab": "A B",
    "bc": "B C",
    "c": "C",
    "x": [["A"], ["A", "B"]],
    "y": ["B C", "C"],
    "aa": "A A",
    "see": "C",
}
TEXTS = ["x y", "ab c", "a a", "aa see", ""]
TOPOLOGIES = ["ctc", "chain", "hmm"]


def convert_to_units(lang, labels):
    """Return the names of the units that a sequence of classes represents."""
    names = [lang.classes[label] for label in labels]
    if lang.topology == "ctc":
        return tuple(name for name, _ in itertools.groupby(names) if name != "<blk>")
    if lang.topology == "hmm":
        names = [name for name, _ in itertools.groupby(names)]
    return tuple(name.removesuffix("_1") for name in names if name.endswith("_1"))


def enumerate_pronunciations(text, has_silence):
    """Return the set of the unit sequences of `text` under `LEXICON`."""
    silences = [(), ("SIL",)] if has_silence else [()]
    alternatives = [silences]
    for word in text.split():
        variants = LEXICON[word] if isinstance(LEXICON[word], list) else [LEXICON[word]]
        pronunciations = [
            tuple(variant.split() if isinstance(variant, str) else variant) for variant in variants
        ]
        alternatives += [pronunciations, silences]
    return {sum(segments, ()) for segments in itertools.product(*alternatives)}


@pytest.mark.parametrize(("topology", "frame_count"), [("ctc", 5), ("chain", 5), ("hmm", 10)])
@pytest.mark.parametrize("silence_probability", [0, 0.5])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_numerator_has_the_denominator_paths_that_match_its_transcript(
    topology, frame_count, silence_probability, order
):
    lang = ft.Lang.build(
        TEXTS, LEXICON, topology=topology, silence_probability=silence_probability, unit_order=order
    )
    denominator_paths = enumerate_strings(lang.denominator, frame_count)
    assert len(dict(denominator_paths)) == len(denominator_paths)
    for text, numerator in zip(TEXTS, lang.numerator(TEXTS), strict=True):
        pronunciations = enumerate_pronunciations(text, silence_probability > 0)
        expected = {
            labels: score
            for labels, score in denominator_paths
            if convert_to_units(lang, labels) in pronunciations
        }
        actual = enumerate_strings(numerator, frame_count)
        assert len(actual) == len(expected)
        assert dict(actual) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("topology", "frame_count", "path_count"),
    [("ctc", 4, 4**4), ("chain", 4, 3 * 4**3), ("hmm", 6, 3 * 10 + 9)],
)
def test_the_denominator_accepts_every_unit_sequence(topology, frame_count, path_count):
    lang = ft.Lang.build(["a"], LEXICON, topology=topology, silence_probability=0)
    scores = [score for _, score in enumerate_strings(lang.denominator, frame_count)]
    assert len(scores) == path_count
    assert min(scores) > -20


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_unit_ngram_is_normalized_and_estimated_from_the_text(order):
    texts = ["a a a ab", "a c", "aa"] + ["ab"] * 4
    lang = ft.Lang.build(texts, LEXICON, topology="chain", silence_probability=0, unit_order=order)
    fsa = lang.denominator
    forward_classes = {unit: lang.classes.id(f"{unit}_1") for unit in "ABC"}
    is_ngram_arc = torch.isin(fsa.labels, torch.tensor([-1, *forward_classes.values()]))
    probability_sums = torch.zeros(fsa.num_states[0] - 1).index_add(
        0, fsa.src[is_ngram_arc], fsa.scores[is_ngram_arc].exp()
    )
    assert_close(probability_sums, torch.ones_like(probability_sums), rtol=0, atol=1e-4)
    scores = dict(enumerate_strings(fsa, 2))
    seen_score = scores[forward_classes["A"], forward_classes["B"]]
    unseen_score = scores[forward_classes["C"], forward_classes["B"]]
    assert seen_score > unseen_score


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_best_path_of_a_numerator_outputs_its_transcript(topology):
    rng = random.Random(0)
    lang = ft.Lang.build(TEXTS, LEXICON, topology=topology)
    texts = [" ".join(rng.choices(list(LEXICON), k=rng.randint(1, 6))) for _ in range(40)]
    scores = 5 * torch.randn(40, 40, lang.num_classes)
    assert [path.text for path in ft.best_path(lang.numerator(texts), scores, [40] * 40)] == texts


@pytest.mark.parametrize("blank", [0, 2, 4])
def test_ml_on_characters_is_ctc_plus_a_constant(blank):
    lang = ft.Lang.build(["Abba", "b c"], blank=blank)
    texts = ["abba C", "cab"]
    lengths = [12, 7]
    targets = torch.tensor([lang.classes.id(unit) for unit in "abba▁c▁" + "cab▁"])
    target_lengths = [7, 4]
    differences = []
    for _ in range(2):
        scores = torch.randn(2, 12, lang.num_classes).log_softmax(-1)
        ctc_losses = torch.nn.functional.ctc_loss(
            scores.transpose(0, 1), targets, lengths, target_lengths, blank, reduction="none"
        )
        differences.append(ft.SequenceLoss(lang, "ml")(scores, lengths, texts) - ctc_losses)
    assert_close(*differences, rtol=0, atol=1e-4)


def test_compile_accepts_alternatives_epsilons_scores_and_cycles():
    lang = ft.Lang.build(TEXTS, LEXICON)
    ab, c, a, bc = lang.word_ids("ab c a bc")
    denominator_scores = dict(enumerate_strings(lang.denominator, 4))

    def compute_word_graph_scores(word_graph):
        """Return each unit sequence, with its score minus its score in the denominator."""
        paths = enumerate_strings(lang.compile(word_graph), 4)
        assert len(dict(paths)) == len(paths)
        return {
            (convert_to_units(lang, labels), round(score - denominator_scores[labels], 3))
            for labels, score in paths
        }

    alternatives = ft.Fsa.from_str(
        f"0 1 {ab} -3\n0 2 {a} -1\n0 3 0 -0.5\n1 4 {c} 0\n2 4 {bc} -1\n3 4 {c} 0\n4 5 -1 0\n5"
    )
    assert compute_word_graph_scores(alternatives) == {(("A", "B", "C"), -2), (("C",), -0.5)}
    loop = ft.Fsa.from_str(f"0 0 {ab} -1\n0 1 -1 0\n1")
    assert compute_word_graph_scores([loop]) == {((), 0), (("A", "B"), -1), (("A", "B") * 2, -2)}
    homophones = ft.union([ft.linear([ab, c]), ft.linear([a, bc])])
    assert compute_word_graph_scores(homophones) == {(("A", "B", "C"), 0)}
    with pytest.raises(ft.InputError, match="label 99"):
        lang.compile(ft.linear([99]))
    with pytest.raises(ft.InputError, match="cycle of epsilons"):
        lang.compile(ft.Fsa.from_str("0 0 0 1\n0 1 -1 0\n1"))


def test_a_word_graph_that_cannot_be_determinized_is_rejected():
    lang = ft.Lang.build(TEXTS, LEXICON)
    c, see, a, ab = lang.word_ids("c see a ab")
    # States 1 and 2 have cycles with the same units and different scores, so they are not twins.
    word_graph = ft.Fsa.from_str(
        f"0 1 {c} 0\n0 2 {see} 0\n1 1 {c} -1\n1 3 {a} 0\n2 2 {see} -2\n2 3 {ab} 0\n3 4 -1 0\n4"
    )
    with pytest.raises(ft.InputError, match="cannot be determinized"):
        lang.compile(word_graph)


@pytest.mark.parametrize(("topology", "frame_count"), [("ctc", 4), ("chain", 4), ("hmm", 9)])
def test_a_decoding_graph_scores_words_pronunciations_and_silence(topology, frame_count):
    lexicon = {"a": {"A": 0.75, "A B": 0.25}, "b": "B", "bee": "B", "abb": "A B B", "aba": "A B A"}
    lang = ft.Lang.build(["a b"], lexicon, topology=topology, silence_probability=0.2)
    word_scores = dict(zip(lexicon, [-1.0, -0.5, -0.7, -2.0, -1.5], strict=True))
    arcs = "".join(f"0 0 {lang.words.id(word)} {score}\n" for word, score in word_scores.items())
    graph = lang.decoding_graph(ft.Fsa.from_str(arcs + "0 1 -1 -0.1\n1"))

    silences = [((), math.log(0.8)), (("SIL",), math.log(0.2))]
    pronunciations = [
        (tuple(units.split()), word_scores[word] + math.log(probability))
        for word, variants in lexicon.items()
        for units, probability in (
            variants if isinstance(variants, dict) else {variants: 1}
        ).items()
    ]
    # Count the paths of up to 4 units by their units and score, adding one word per iteration.
    unit_path_counts = Counter()
    paths = [(units, score - 0.1) for units, score in silences]
    while paths:
        unit_path_counts.update((units, round(score, 3)) for units, score in paths)
        paths = [
            (units + word_units + silence_units, score + word_score + silence_score)
            for units, score in paths
            for word_units, word_score in pronunciations
            for silence_units, silence_score in silences
            if len(units + word_units + silence_units) <= 4
        ]
    expected = {
        (labels, score): count
        for labels, _ in enumerate_strings(lang.denominator, frame_count)
        for (units, score), count in unit_path_counts.items()
        if units == convert_to_units(lang, labels)
    }
    actual = Counter(
        (labels, round(score, 3)) for labels, score in enumerate_strings(graph, frame_count)
    )
    assert actual == expected


def test_the_default_decoding_graph_uses_the_ngram_of_the_training_text():
    lang = ft.Lang.build(["a see"] * 3 + ["ab c"] * 3, LEXICON)
    scores = torch.full((2, 3, lang.num_classes), -INF)
    for index, class_names in enumerate([["A", "<blk>", "C"], ["A", "B", "C"]]):
        scores[index, range(3), [lang.classes.id(name) for name in class_names]] = 0
    paths = ft.best_path(lang.decoding_graph(), scores, [3, 3])
    assert [path.text for path in paths] == ["a see", "ab c"]


def test_lookup_ignores_case_and_output_has_one_case():
    lang = ft.Lang.build(["<s> Café Café CAFÉ </s>"], {"cafe\u0301": "K AE F EY", "Tea": "T IY"})
    assert [lang.words[word_id] for word_id in lang.word_ids("café TEA")] == ["café", "tea"]


def test_a_missing_word_is_an_error_unless_the_lexicon_has_unk(caplog):
    with pytest.raises(ft.InputError, match="lacks 2 words of the transcripts: dog, cat"):
        ft.Lang.build(["a cat dog dog"], LEXICON)
    with pytest.raises(ft.InputError, match="transcript 1: the word 'cat' is not in the lexicon"):
        ft.Lang.build(["a"], LEXICON).numerator(["a", "cat"])
    with pytest.raises(ft.InputError, match="'cat' has characters that the training text lacks"):
        ft.Lang.build(["a c"]).numerator(["cat"])
    lang = ft.Lang.build(["a cat"], {**LEXICON, "<UNK>": "SPN"})
    assert lang.word_ids("cat") == [lang.words.id("<UNK>")]
    assert "cat" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topology": "chian"}, "did you mean 'chain'"),
        ({"units": "phones"}, "need a lexicon"),
        ({"blank": 9}, "blank must be a class from 0 to 2"),
        ({"transcripts": "a b"}, "not one string"),
        ({"transcripts": [""]}, "no words"),
        ({"lexicon": {"a": ["A", "B"]}}, "one pronunciation or several"),
    ],
)
def test_build_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ft.InputError, match=message):
        ft.Lang.build(**{"transcripts": ["a"]} | arguments)


@pytest.mark.parametrize("lexicon", [LEXICON, None])
def test_a_loaded_lang_compiles_the_same_graphs(tmp_path, lexicon):
    lang = ft.Lang.build(TEXTS, lexicon, topology="chain", unit_order=3)
    lang.word_ids("bc")  # With characters as units, this is a new word.
    lang.save(tmp_path)
    loaded = ft.Lang.load(tmp_path)
    assert list(loaded.words) == list(lang.words)
    assert loaded.denominator.to_str() == lang.denominator.to_str()
    assert loaded.numerator(["bc x"]).to_str() == lang.numerator(["bc x"]).to_str()
    assert loaded.decoding_graph().to_str() == lang.decoding_graph().to_str()
