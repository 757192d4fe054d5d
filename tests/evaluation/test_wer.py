"""Word error counts, bootstrap estimates and result files."""

import pytest

import fsa_train as ft
from fsa_train.evaluation.result_files import write_results
from fsa_train.evaluation.wer import WordErrors

REFERENCES = {"u2": "a b c d", "u1": "Café *", "u3": ""}
HYPOTHESES = {"u2": "a x d", "u1": "CAFE\u0301 *", "u3": "oh"}


def test_error_counts_are_written_in_icefall_formats(tmp_path):
    errors = WordErrors.from_texts(REFERENCES, HYPOTHESES)
    assert str(errors).startswith("%WER 50.00% [3 / 6, 1 ins, 1 del, 1 sub ]")
    write_results(tmp_path, "test", errors, {"worse": 66.666, "better": 50})
    summary = (tmp_path / "wer-summary-test.txt").read_text()
    assert summary == "settings\tWER\nbetter\t50.0\nworse\t66.67\n"
    recognitions = (tmp_path / "recogs-test.txt").read_text().splitlines()
    assert recognitions[2:] == [
        "u2:\tref=['a', 'b', 'c', 'd']",
        "u2:\thyp=['a', 'x', 'd']",
        "u3:\tref=[]",
        "u3:\thyp=['oh']",
    ]
    details = (tmp_path / "errs-test.txt").read_text().splitlines()
    assert details[:2] == [
        "%WER = 50.00",
        "Errors: 1 insertions, 1 deletions, 1 substitutions, over 6 reference words (4 correct)",
    ]
    expected_lines = {"u2:\ta (b c->x) d", "u3:\t(*->oh)", "1   oh", "oh   0 1 0 1", "a   1 0 1 1"}
    assert expected_lines <= set(details)


def test_the_interval_matches_the_binomial_for_one_word_utterances():
    references = {str(index): "a" for index in range(400)}
    hypotheses = references | {str(index): "b" for index in range(100)}
    errors = WordErrors.from_texts(references, hypotheses)
    half_width = 100 * 1.96 * (0.25 * 0.75 / 400) ** 0.5
    assert errors.compute_confidence_interval() == pytest.approx(
        (25 - half_width, 25 + half_width), abs=0.15
    )


def test_mismatched_ids_are_rejected():
    with pytest.raises(ft.InputError, match="no hypothesis: u1"):
        WordErrors.from_texts(REFERENCES, {"u2": "", "u3": ""})
    with pytest.raises(ft.InputError, match="no reference: u4"):
        WordErrors.from_texts(REFERENCES, {**HYPOTHESES, "u4": ""})


def test_the_paired_bootstrap_prefers_the_system_with_fewer_errors():
    references = {str(index): "a b" for index in range(40)}

    def score_deletions(deletion_count):
        hypotheses = references | {str(index): "a" for index in range(deletion_count)}
        return WordErrors.from_texts(references, hypotheses)

    better_errors = score_deletions(1)
    worse_errors = score_deletions(15)
    assert better_errors.estimate_improvement_probability(worse_errors) == 1
    assert worse_errors.estimate_improvement_probability(better_errors) == 0
    assert better_errors.estimate_improvement_probability(better_errors) == 0
