"""Decision trees, word position and probabilities, from alignments with a known distribution."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from reference import INF, enumerate_strings

import fsa_train as ft
from fsa_train.graphs.alignment_estimates import FrameAlignment

LEXICON = {
    "pa": "P A",
    "ta": "T A",
    "ma": "M A",
    "na": "N A",
    "ka": "K A",
    "pam": "P A M",
    "map": "M A P",
    "ank": ["A N K", "A N"],
}
# The first state of A is shifted after P, T or K, which sound alike. K A is never aligned. The last
# state of M is shifted at the end of a word.
UNIT_MEANS = {"P": 10, "T": 11, "K": 12, "M": -10, "N": -11, "A": 0, "SIL": 30}
# Each utterance has its words, its units with `#` at the ends of words, and its count.
UTTERANCES = [
    ("pa ma", "SIL P A# M A#", 30),
    ("ta na", "SIL T A# SIL N A#", 30),
    ("pam map", "SIL P A M# M A P#", 30),
    ("ank", "SIL A N K#", 29),
    ("ank", "SIL A N#", 9),
]
TRANSCRIPTS = [text for text, _, count in UTTERANCES for _ in range(count)]


def make_alignments(lang):
    rng = np.random.default_rng(0)
    for text, labels, count in UTTERANCES:
        classes, means = [], []
        previous_unit = ""
        for label in labels.split():
            unit = label.rstrip("#")
            for state in (1, 2, 3):
                shift = 8 * ((unit, state) == ("A", 1) and previous_unit in ("P", "T"))
                shift += 6 * ((label, state) == ("M#", 3))
                classes += [lang.classes.id(f"{label}_{state}")] * 5
                means += [UNIT_MEANS[unit] + shift] * 5
            previous_unit = unit
        for _ in range(count):
            observations = np.array(means)[:, None] + rng.standard_normal((len(means), 4))
            yield FrameAlignment(lang.word_ids(text), np.array(classes), observations)


def build_lang(topology="hmm", **options):
    options = {"biphone_classes": 100, "word_position": True} | options
    return ft.Lang.build(
        TRANSCRIPTS, LEXICON, topology=topology, aligner=make_alignments, **options
    )


def get_class_names(lang, word, unit):
    """Return the classes of `unit` in the numerator of `word`."""
    names = {lang.classes[label] for label in lang.numerator([word]).labels.tolist() if label >= 0}
    return {name for name in names if name.startswith(unit)}


@pytest.mark.parametrize(("topology", "class_count"), [("hmm", 21), ("chain", 14), ("ctc", 7)])
def test_trees_find_exactly_the_contexts_that_differ(topology, class_count, tmp_path):
    build_lang(topology).save(tmp_path)
    lang = ft.Lang.load(tmp_path)
    assert lang.num_classes == class_count + 2
    stop_classes = get_class_names(lang, "pa", "A")
    nasal_classes = get_class_names(lang, "ma", "A")
    assert stop_classes == get_class_names(lang, "ta", "A") == get_class_names(lang, "pam", "A")
    assert nasal_classes == get_class_names(lang, "na", "A")
    assert len(stop_classes - nasal_classes) == 1
    assert len(get_class_names(lang, "pam", "M") - get_class_names(lang, "map", "M")) == 1
    for class_id, unit in enumerate(lang.class_units):
        assert lang.classes[class_id].startswith(lang.units[unit] if unit else "<blk>")


def test_an_unseen_context_gets_the_classes_of_similar_units():
    lang = build_lang()
    assert get_class_names(lang, "ka", "A") == get_class_names(lang, "pa", "A")


def test_biphone_classes_is_a_maximum_that_the_best_split_takes_first():
    lang = build_lang(biphone_classes=22)
    assert lang.num_classes == 22
    assert get_class_names(lang, "pa", "A") != get_class_names(lang, "ma", "A")
    with pytest.raises(ft.InputError, match="biphone_classes must be at least 21"):
        build_lang(biphone_classes=20)


@pytest.mark.parametrize("topology", ["chain", "ctc"])
@pytest.mark.parametrize("tying", ["tree", "frequency", "none"])
def test_with_word_position_a_numerator_is_part_of_the_denominator(topology, tying):
    if tying == "tree":
        lang = build_lang(topology)
    else:
        class_count = 34 if tying == "frequency" else None
        lang = ft.Lang.build(
            TRANSCRIPTS, LEXICON, topology=topology, word_position=True, biphone_classes=class_count
        )

    def count_paths(graph):
        return Counter((tuple(labels), score) for labels, score in enumerate_strings(graph, 3))

    denominator_paths = count_paths(lang.denominator)
    decoding_strings = {labels for labels, _ in count_paths(lang.decoding_graph())}
    for word in ("pam", "ank", "ma"):
        numerator_paths = count_paths(lang.numerator([word]))
        assert numerator_paths
        assert numerator_paths <= denominator_paths
        assert {labels for labels, _ in numerator_paths} <= decoding_strings


def test_word_position_alone_gives_word_final_phones_their_own_classes():
    lang = ft.Lang.build(TRANSCRIPTS, LEXICON, word_position=True)
    ((labels, _),) = enumerate_strings(lang.numerator(["pam map"]), 6)
    assert lang.classes.get_symbols(labels) == ["P", "A", "M#", "M", "A", "P#"]
    assert lang.units.get_symbols(lang.class_units[list(labels)]) == list("PAMMAP")
    with pytest.raises(ft.InputError, match="word_position requires phones"):
        ft.Lang.build(TRANSCRIPTS, word_position=True)


def test_a_unit_may_end_with_the_suffix_of_word_final_units():
    lang = ft.Lang.build(["a"], {"a": "C C#"}, word_position=True)
    assert list(lang.classes) == ["<blk>", "C", "C#", "C##", "C###"]


def compute_lexicon_score(lang, units):
    """Return the score of `units` in the decoding graph of the word n-gram, less the n-gram's."""
    is_allowed = [lang.class_units == lang.units.id(unit) for unit in units.split()]
    scores = torch.from_numpy(np.repeat(is_allowed, 3, axis=0)).float().log().clamp(min=-1000)
    lattice = ft.intersect(lang.decoding_graph(), scores[None], [len(scores)], INF, INF)
    (path,) = lattice.best_path()
    return (lattice.scores - lattice.lm_scores)[path.arcs].sum().item()


def test_the_decoding_graph_has_the_smoothed_relative_frequencies(tmp_path):
    build_lang().save(tmp_path)
    lang = ft.Lang.load(tmp_path)
    overall = (128 + 30) / (128 + 218)  # All 128 utterances begin with a silence.
    assert lang.silence_probability == pytest.approx(overall)
    at_start = 0.99
    after_ank = 2 * overall / (38 + 2)
    after_ta = (30 + 2 * overall) / (30 + 2)
    after_na = 2 * overall / (30 + 2)
    for units, probability in (
        ("SIL A N K", at_start * (1 - after_ank)),
        ("SIL A N", at_start * (9 + 1) / (29 + 1) * (1 - after_ank)),
        ("T A SIL N A", (1 - at_start) * after_ta * (1 - after_na)),
    ):
        assert compute_lexicon_score(lang, units) == pytest.approx(math.log(probability), abs=1e-3)


def test_a_given_silence_probability_is_kept():
    lang = build_lang(silence_probability=0.25)
    assert compute_lexicon_score(lang, "SIL T A") == pytest.approx(math.log(0.25 * 0.75), abs=1e-3)


def test_no_alignment_is_an_error():
    with pytest.raises(ft.InputError, match="no training utterance has the 3 frames"):
        ft.Lang.build(TRANSCRIPTS, LEXICON, aligner=lambda lang: [])
