"""The Fsa and Ragged types, the text formats and the algebra."""

import copy
import math
import pickle
import random
from collections import defaultdict

import hypothesis
import pytest
import torch
from fsa_fixtures import TRANSDUCER, assert_fsas_equal, make_graph_with_attributes
from hypothesis import strategies
from reference import enumerate_paths, list_arcs, make_random_graph
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.fsa.ragged import Ragged, gather_rows


def compute_relation(fsa, max_arcs=8):
    """Return the total probability of each pair (labels, words), with epsilons removed."""
    outputs = (fsa.labels if fsa.aux_labels is None else fsa.aux_labels).tolist()
    words_by_arc = [row if isinstance(row, list) else [row] for row in outputs]
    arc_labels = fsa.labels.tolist()
    arc_scores = fsa.scores.tolist()
    probabilities = defaultdict(float)
    for path in enumerate_paths(fsa, max_arcs):
        labels = tuple(arc_labels[arc] for arc in path if arc_labels[arc] > 0)
        words = tuple(word for arc in path for word in words_by_arc[arc] if word > 0)
        probabilities[labels, words] += math.exp(sum(arc_scores[arc] for arc in path))
    return dict(probabilities)


@strategies.composite
def generate_acyclic_transducer(draw):
    """Generate a transducer of five states, with epsilons on both sides."""
    labels = strategies.integers(0, 2)
    scores = strategies.integers(-8, 4).map(lambda quarters: quarters / 4)
    state_pairs = strategies.sampled_from([(0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (0, 3)])
    arcs = [
        (src, dst, draw(labels), draw(scores), draw(labels))
        for src, dst in draw(strategies.lists(state_pairs, max_size=7))
    ]
    final_arc_sources = draw(strategies.lists(strategies.integers(0, 3), min_size=1, max_size=3))
    arcs += [(src, 4, -1, draw(scores), -1) for src in final_arc_sources]
    *columns, words = zip(*arcs, strict=True)
    return ft.Fsa.from_arcs(*columns, aux_labels=words)


def test_k2_text_round_trips():
    fsa = ft.Fsa.from_str(TRANSDUCER)
    assert fsa.labels.tolist() == [2, 0, 3, -1, -1]
    assert fsa.aux_labels.tolist() == [5, 0, 0, -1, -1]
    assert fsa.to_str() == TRANSDUCER
    irregular_text = "\ufeff\r\n" + TRANSDUCER.replace(" ", " \t").replace("\n", "\r\n\r\n")
    assert_fsas_equal(ft.Fsa.from_str(irregular_text), fsa)
    assert ft.Fsa.from_str("0 1 2 3\n1 2 -1\n2").scores.tolist() == [3, 0]
    assert ft.Fsa.from_str("0 1 2 3\n1 2 -1 -1\n2", acceptor=False).aux_labels.tolist() == [3, -1]
    ragged_fsa = make_graph_with_attributes()
    parsed_fsa = ft.Fsa.from_str(ragged_fsa.to_str())
    assert parsed_fsa.aux_labels.tolist() == ragged_fsa.aux_labels.tolist()


def test_openfst_text_is_converted_to_k2_conventions():
    fsa = ft.Fsa.from_openfst("2 0 1 7 0.5\n0 1.5\n0 1 3 0\n1 Infinity\n2\n", label_offset=-1)
    assert sorted(list_arcs(fsa)) == [
        (0, 2, 0, -0.5),
        (0, 3, -1, 0),
        (2, 1, 2, 0),
        (2, 3, -1, -1.5),
    ]
    assert sorted(fsa.aux_labels.tolist()) == [-1, -1, 0, 7]


@hypothesis.given(generate_acyclic_transducer())
def test_to_openfst_round_trips_through_openfst(fsa):
    kaldifst = pytest.importorskip("kaldifst")
    printed_text = kaldifst.compile(fsa.to_openfst()).to_str() if fsa.to_openfst() else ""
    actual = compute_relation(ft.Fsa.from_openfst(printed_text, acceptor=False))
    assert actual == pytest.approx(compute_relation(fsa))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 2 0\n1 2 -1 0", "line 2: the last line must hold the final state"),
        ("0 1 2 0\n\n1 5 -1 0\n2", "line 3 .*between 0 and the final state"),
        ("1 2 -1 0\n0 1 -1 0\n2", "line 2 .*must enter the final state"),
        ("0 1 2 0\n1", "line 1 .*must be labelled -1"),
        ("0 1 -1 0\n1 0 3 0\n1", "line 2 .*no arc may leave the final state"),
        ("0 1 -2 0\n1 2 -1 0\n2", "line 1 .*-1 or more"),
        ("0 1 -1 nan\n1", "line 1 .*NaN"),
        ("0 1 a 0\n1", "line 1: .*not 'a'"),
        ("0 1 -1 0,5\n1", "line 1: the weight '0,5'"),
        ("0 1\n1", "line 1: expected SRC DST LABEL"),
        ("0 1 -1 0\n99999999999", "line 2: .*32-bit"),
        ("0 1 -1 0\n2000000000", "between 2 and 100,000,000 states"),
    ],
)
def test_malformed_text_raises_an_error_with_its_line_number(text, message):
    with pytest.raises(ft.InputError, match=message):
        ft.Fsa.from_str(text)


def test_a_label_offset_is_undone_by_its_negative():
    text = "0 1 3 7 0.5\n1 1 2 0 0.25\n1 1.5\n"
    fsa = ft.Fsa.from_openfst(text, label_offset=-1)
    assert fsa.to_openfst(label_offset=1) == text
    with pytest.raises(ft.InputError, match="pass label_offset=1"):
        fsa.to_openfst(label_offset=-1)
    # Two final arcs from one state, and a word on one, need epsilons in OpenFst.
    fsa = ft.Fsa.from_str("0 1 0 0 -1\n1 2 -1 -1 -2\n1 2 -1 5 -3\n2")
    parsed_fsa = ft.Fsa.from_openfst(fsa.to_openfst(label_offset=1), label_offset=-1)
    assert compute_relation(parsed_fsa) == compute_relation(fsa)


def test_from_openfst_rejects_epsilon_classes_and_ambiguous_fields():
    with pytest.raises(ft.InputError, match="line 2: an epsilon cannot become a class"):
        ft.Fsa.from_openfst("0 1 1 1 0.5\n1 2 0 0 0.5\n2 3 1 1 0\n3", label_offset=-1)
    with pytest.raises(ft.InputError, match="cost or an output label"):
        ft.Fsa.from_openfst("0 1 1 1\n1")


@hypothesis.given(strategies.text("0123 -.[]\n\te", max_size=40), strategies.booleans())
def test_arbitrary_text_gives_a_graph_or_an_input_error(text, is_openfst):
    parse_text = ft.Fsa.from_openfst if is_openfst else ft.Fsa.from_str
    try:
        fsa = parse_text(text)
    except ft.InputError:
        return
    assert_fsas_equal(
        ft.Fsa.from_str(fsa.to_str()).replace(attributes={}), fsa.replace(attributes={})
    )


@pytest.mark.parametrize("seed", range(20))
def test_gather_rows_matches_list_indexing(seed):
    rng = random.Random(seed)
    row_lengths = rng.choices([0, 1, 3, 7, 8, 9, 15, 16, 17, 40], k=rng.randint(0, 6))
    rows = [[rng.randint(-(2**31), 2**31 - 1) for _ in range(length)] for length in row_lengths]
    indices = rng.choices(range(-1, len(rows)), k=rng.randint(0, 9))
    result = gather_rows(ft.Ragged.from_lists(rows), torch.tensor(indices, dtype=torch.int64))
    assert result.tolist() == [rows[index] if index >= 0 else [] for index in indices]


def test_from_arcs_sorts_and_keeps_gradients():
    scores = torch.tensor([1.0, 2.0], requires_grad=True)
    fsa = ft.Fsa.from_arcs([1, 0], [2, 1], [-1, 4], scores, frame=[10, 20])
    assert fsa.labels.tolist() == [4, -1]
    assert fsa.frame.tolist() == [20, 10]
    fsa.scores[0].backward()
    assert scores.grad.tolist() == [0, 1]
    with pytest.raises(ft.InputError, match=r"frame has shape \(1,\), for 2 arcs"):
        ft.Fsa.from_arcs([1, 0], [2, 1], [-1, 4], scores, frame=[10])
    with pytest.raises(ft.InputError, match="at most 32 bits"):
        ft.Fsa.from_arcs([0, 1], [1, 2], [2**32 + 1, -1])


def test_indexing_a_stack_recovers_its_fsas():
    fsas = [make_graph_with_attributes(seed) for seed in range(3)]
    stack = ft.Fsa.stack(fsas)
    assert_fsas_equal(stack[-1], fsas[2])
    assert_fsas_equal(stack[[2, 0]], ft.Fsa.stack([fsas[2], fsas[0]]))
    assert_fsas_equal(stack[1:], ft.Fsa.stack([stack[1:2], fsas[2]]))
    with pytest.raises(IndexError):
        stack[3]
    with pytest.raises(ft.InputError, match="only some of them have aux_labels"):
        ft.Fsa.stack([fsas[0], make_random_graph(0)])
    with pytest.raises(ft.InputError, match="different devices"):
        ft.Fsa.stack([make_random_graph(0), make_random_graph(0).to("meta")])


def test_save_pickle_and_deepcopy_round_trip(tmp_path):
    for fsa in (
        make_graph_with_attributes(),
        ft.Fsa.stack([make_graph_with_attributes(1), make_graph_with_attributes(2)]),
    ):
        ft.total_score(fsa, torch.zeros(2, 3, 4), [3, 3])  # This fills fsa.cache.
        fsa.save(tmp_path / "graph")
        for restored in (
            ft.Fsa.load(tmp_path / "graph"),
            pickle.loads(pickle.dumps(fsa)),
            copy.deepcopy(fsa),
        ):
            assert_fsas_equal(restored, fsa)


@hypothesis.given(generate_acyclic_transducer(), generate_acyclic_transducer())
def test_union_concat_compose_and_invert_match_path_enumeration(left, right):
    left_relation = compute_relation(left)
    expected_union = defaultdict(float, left_relation)
    expected_concatenation = defaultdict(float)
    expected_composition = defaultdict(float)
    for (right_labels, right_words), right_probability in compute_relation(right).items():
        expected_union[right_labels, right_words] += right_probability
        for (left_labels, left_words), left_probability in left_relation.items():
            product = left_probability * right_probability
            expected_concatenation[left_labels + right_labels, left_words + right_words] += product
            if left_words == right_labels:
                expected_composition[left_labels, right_words] += product
    expected_inverse = {
        (words, labels): probability for (labels, words), probability in left_relation.items()
    }
    for result, expected in [
        (ft.union([left, right]), expected_union),
        (ft.concat([left, right]), expected_concatenation),
        (ft.compose(left, right), expected_composition),
        (ft.invert(left), expected_inverse),
    ]:
        actual = compute_relation(
            ft.Fsa.from_str(result.to_str())
        )  # Parsing also validates the result.
        assert actual == pytest.approx(dict(expected), rel=1e-5)


def test_algebra_handles_loops_on_the_start_state_and_words_on_final_arcs():
    loop = ft.Fsa.from_str("0 0 1 [ 1 ] 0\n0 1 -1 [ 7 8 ] 0\n1")
    single_path = ft.Fsa.from_str("0 1 2 2 0\n1 2 -1 -1 0\n2")
    union = compute_relation(ft.union([loop, single_path]), max_arcs=2)
    assert {labels for labels, _ in union} == {(), (1,), (1, 1), (2,)}
    concatenation = compute_relation(ft.concat([loop, single_path]), max_arcs=2)
    assert set(concatenation) == {((2,), (7, 8, 2)), ((1, 2), (1, 7, 8, 2))}


def test_compose_propagates_attributes_and_gradients():
    left = ft.linear([1, 2])
    left.lm = torch.ones(3)
    left.frame = [7, 8, 9]
    right = ft.Fsa.from_str("0 0 1 5 0\n0 0 2 6 0\n0 0 3 7 0\n0 1 -1 -1 0\n1")
    right.lm = torch.arange(4.0)
    right.scores.requires_grad_()
    result = ft.compose(left, right)
    assert result.aux_labels.tolist() == [5, 6, -1]
    assert result.lm.tolist() == [1, 2, 4]
    assert result.frame.tolist() == [7, 8, 9]
    ft.total_score(result, torch.zeros(1, 2, 3), [2]).backward()
    assert_close(right.scores.grad, torch.tensor([1.0, 1, 0, 1]))
    stack = ft.compose(ft.Fsa.stack([ft.linear([3]), ft.linear([4]), ft.linear([])]), right)
    assert [list(compute_relation(fsa)) for fsa in stack] == [[((3,), (7,))], [], [((), ())]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gather_rows_preserves_the_bits_of_rows_of_any_length(dtype):
    # Among these values are the bits of NaNs and of subnormal floats.
    rows = [torch.randint(-(2**31), 2**31, (length,)).tolist() for length in (*range(40), 3, 0)]
    rows += [[-1, 1, 0x7F800001]]
    int32_ragged = Ragged.from_lists(rows)
    ragged = Ragged(int32_ragged.offsets, int32_ragged.values.to(dtype))
    indices = torch.randperm(len(rows) + 1) - 1
    assert ragged[indices].tolist() == [rows[index] for index in indices]
    expected = [rows[index] if index >= 0 else [] for index in indices]
    assert gather_rows(ragged, indices).tolist() == expected
    with pytest.raises(IndexError):
        gather_rows(ragged, torch.tensor([len(rows)]))


def test_gather_rows_names_an_invalid_row():
    ragged = Ragged(torch.tensor([0, 1, 5]), torch.tensor([7, 8], dtype=torch.int32))
    with pytest.raises(IndexError, match="row index 2 is out of range for a Ragged with 2 rows"):
        gather_rows(ragged, torch.tensor([0, 2]))
    with pytest.raises(IndexError, match=r"offsets\[1:3\] = \[1, 5\] .* len\(values\) = 2"):
        gather_rows(ragged, torch.tensor([1]))
