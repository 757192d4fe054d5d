"""Comparisons with k2 itself. `make test-k2` builds an environment for them.

Most tests call `k2_side.py` in a process of that environment. The others need a k2 that was built
for this environment's torch.
"""

import importlib.util
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fsa_fixtures import TRANSDUCER, assert_fsas_equal, make_graph_with_attributes
from reference import INF, make_ctc_graph, make_random_graph
from tone_corpus import CUDA_DEVICE
from torch.testing import assert_close

import fsa_train as ft
from benchmarks import gpu
from benchmarks.k2_process import call_in_process, find_k2_python
from fsa_train.engine.backends import get_backend
from fsa_train.engine.inputs import IntersectionInputs
from fsa_train.engine.search_types import BeamOptions, SearchResult
from fsa_train.fsa.fsa import from_parts
from fsa_train.lattice.arcs import get_dag

pytestmark = [
    pytest.mark.k2,
    pytest.mark.skipif(not find_k2_python(), reason="requires k2, or K2_PYTHON"),
]
requires_importable_k2 = pytest.mark.skipif(
    not importlib.util.find_spec("k2"), reason="requires a k2 built for this torch"
)

K2_SIDE_SCRIPT = Path(__file__).parent.with_name("k2_side.py")
GRAPH_FIELDS = ("src", "dst", "labels", "scores", "arc_offsets", "num_states")
DAG_FIELDS = ("src", "dst", "state_offsets", "arc_offsets")
INPUT_FIELDS = ("scores", "lengths", "costs", "component_count")


def call_k2_side(function_name, *arguments):
    """Return the result of a function of `k2_side.py`, called in the environment that has k2."""
    return call_in_process(K2_SIDE_SCRIPT, function_name, *arguments)


def get_tensor_fields(instance, names):
    """Return the named attributes of `instance` as tensors, which can be sent to that process."""
    return {name: torch.as_tensor(getattr(instance, name)) for name in names}


def generate_cases():
    """Yield the graphs, scores and lengths of intersections that stress the numerics."""
    lang = ft.Lang.build(["ab ba", "abba b"], topology="chain")
    # The best path trails the other by 200 nats after the first frame.
    two_path_graph = ft.Fsa.from_arcs([0, 0, 1, 1, 2, 2], [1, 2, 1, 3, 2, 3], [0, 1, 0, -1, 1, -1])
    yield two_path_graph, torch.tensor([[[0.0, -200], [0, 430], [0, -200]]]), [3]
    yield make_random_graph(0, num_arcs=40), torch.randn(2, 3000, 4).log_softmax(-1), [1000, 3000]
    for graphs in (
        make_random_graph(1, num_arcs=40),
        ft.Fsa.stack(map(make_random_graph, range(5))),
        ft.Fsa.stack(map(make_ctc_graph, [[1, 1], [2], [3, 1, 3], [], [1, 1, 1, 1]])),
        lang.denominator,
        lang.numerator(["ab", "b b", "", "abba", "ab ba abba"]),
    ):
        for scale in (1, 80):
            scores = scale * torch.randn(5, 30, 8).clamp(-1, 1) + torch.rand(5, 30, 8)
            yield graphs, scores, [12, 30, 0, 25, 6]
        masked_scores = torch.randn(5, 30, 8).where(torch.rand(5, 30, 8) > 0.2, -INF)
        yield graphs, masked_scores, [12, 30, 1, 25, 6]


def compute_path_scores(inputs, paths):
    """Return (B,) the scores of `paths` (B, T + 1), which are arc indices padded with -1."""
    labels = inputs.graphs.labels[paths].long().where(paths >= 0, -1)[:, :-1]
    acoustic_scores = inputs.scores.gather(2, labels.clamp(min=0)[..., None])[..., 0]
    graph_scores = inputs.graphs.scores[paths]
    return acoustic_scores.where(labels >= 0, 0).sum(1) + graph_scores.where(paths >= 0, 0).sum(1)


def list_frames_and_arcs(search_result):
    """Return the sorted (frame, graph arc) pairs of a search's lattices."""
    return sorted(zip(search_result.frames.tolist(), search_result.arc_map.tolist(), strict=True))


def list_token_frames(labels):
    """Return the frame indices of each token in a CTC alignment, leaving out the blanks."""
    runs = itertools.groupby(range(len(labels)), labels.__getitem__)
    return [list(frames) for label, frames in runs if label != 0]


def test_intersections_match_k2_without_pruning():
    cases = [IntersectionInputs.from_arguments(*case) for case in generate_cases()]
    cases += [
        inputs.with_costs(torch.randn(inputs.scores.shape), torch.randn(len(inputs.graphs.src)))
        for inputs in cases[2::3]
    ]
    grad_outputs = [torch.randn(len(inputs.scores)).double() for inputs in cases]
    k2_cases = []
    for inputs, grad_output in zip(cases, grad_outputs, strict=True):
        graph_fields = get_tensor_fields(inputs.graphs, GRAPH_FIELDS)
        graph_fields["costs"] = inputs.graphs.costs
        input_fields = {name: getattr(inputs, name) for name in INPUT_FIELDS}
        k2_cases.append((graph_fields, input_fields, grad_output))
    k2_results = call_k2_side("compute_intersections", k2_cases)

    backend = get_backend(torch.device("cpu"))
    for inputs, grad_output, k2_result in zip(cases, grad_outputs, k2_results, strict=True):
        expected_totals, expected_posteriors, expected_gradients, expected_paths = k2_result
        totals, posteriors = backend.compute_forward_backward(inputs, True)
        assert_close(totals, expected_totals, rtol=1e-5, atol=1e-4)
        assert_close(posteriors, expected_posteriors, rtol=0, atol=1e-3)
        arc_gradients = backend.compute_arc_gradients(inputs, grad_output)
        assert_close(arc_gradients.float(), expected_gradients, rtol=1e-3, atol=1e-3)
        # Best paths may tie, so their scores are compared instead of their arcs.
        path_scores = compute_path_scores(inputs, backend.find_best_path_arcs(inputs))
        assert_close(path_scores, compute_path_scores(inputs, expected_paths), rtol=1e-5, atol=1e-5)


def test_the_gpu_benchmark_agrees_with_its_k2_baseline(capsys):
    gpu.add_k2_row(gpu.Table(), make_random_graph(0, num_arcs=40), 2, 30, gpu.Timer("cpu", 0))
    assert "| k2 |" in capsys.readouterr().out


def test_conversion_to_k2_and_back_is_lossless():
    for fsa in (
        make_graph_with_attributes(),
        ft.Fsa.stack([make_graph_with_attributes(1)]),
        ft.Fsa.stack(map(make_graph_with_attributes, range(3))),
    ):
        tensors, header, gradient = call_k2_side("run_round_trip", *fsa.to_parts())
        assert_fsas_equal(from_parts(tensors, header), fsa)
        assert gradient.tolist() == [2] * fsa.num_arcs


def test_graphs_made_by_k2_convert_correctly():
    openfst_text = "2 0 1 7 0.5\n0 1.5\n0 1 3 0 0.25\n1 0.125\n2\n"
    text_graph, openfst_graph, ctc_graphs, determinized_graph = (
        from_parts(*parts) for parts in call_k2_side("make_graphs", TRANSDUCER, openfst_text)
    )
    assert_fsas_equal(text_graph, ft.Fsa.from_str(TRANSDUCER))

    # k2 negates each OpenFst cost, so it turns a cost of 0 into a score of -0.0.
    expected_text = ft.Fsa.from_openfst(openfst_text).to_str().replace(" 0.0\n", " -0.0\n")
    assert sorted(openfst_graph.to_str().split("\n")) == sorted(expected_text.split("\n"))

    scores = torch.randn(2, 6, 4)
    expected_graphs = ft.Fsa.stack(map(make_ctc_graph, [[1, 2, 2], [3]]))
    assert_close(
        ft.total_score(ctc_graphs, scores, [6, 4]), ft.total_score(expected_graphs, scores, [6, 4])
    )

    assert isinstance(determinized_graph.aux_labels, ft.Ragged)
    assert ft.best_path(determinized_graph, torch.eye(4)[None, 2:], [2])[0].words == [6, 8]


def test_mmi_matches_graphs_that_k2_composes():
    lang = ft.Lang.build(["a b b", "c a", "b"], {"a": "A", "b": "B", "c": "C"}, unit_order=3)
    scores = torch.randn(2, 9, 4)
    transcripts = [[1, 2, 2, 3], [3]]  # Each word has the same id as its only unit.
    numerator_totals, denominator_totals = call_k2_side(
        "compute_mmi_totals", lang.unit_lm.to_parts(), transcripts, scores
    )
    ml_losses = ft.SequenceLoss(lang, "ml")(scores, [9, 9], transcripts)
    assert_close(ml_losses, -numerator_totals.float())
    mmi_losses = ft.SequenceLoss(lang, "mmi")(scores, [9, 9], transcripts)
    assert_close(mmi_losses, (denominator_totals - numerator_totals).float())


@pytest.mark.parametrize("beams", [(99, 99, 30, 10000), (99, 3, 30, 10000)])
def test_lattices_and_their_state_scores_match_k2(beams):
    graphs = ft.Fsa.stack(
        [make_random_graph(1), make_ctc_graph([1, 2, 3]), *map(make_random_graph, (2, 3))]
    )
    graphs.arc_index = torch.arange(graphs.num_arcs)
    inputs = IntersectionInputs.from_arguments(graphs, torch.randn(4, 40, 4), [40, 2, 0, 17])
    backend = get_backend(torch.device("cpu"))
    actual = backend.run_beam_search(inputs, BeamOptions.from_arguments(*beams))
    graph_fields = get_tensor_fields(inputs.graphs, GRAPH_FIELDS)
    expected = SearchResult(
        *call_k2_side("run_beam_search", graph_fields, inputs.scores, inputs.lengths, beams)
    )
    assert actual.num_arcs.tolist() == expected.num_arcs.tolist()
    assert actual.num_states.tolist() == expected.num_states.tolist()
    assert list_frames_and_arcs(actual) == list_frames_and_arcs(expected)

    lattice = ft.intersect(graphs, inputs.scores, inputs.lengths, *beams[:2])
    dag = get_dag(lattice.fsa)
    arc_scores = lattice.scores.double()
    grad_output = torch.randn(dag.state_offsets[-1]).double()
    k2_results = call_k2_side(
        "compute_state_scores", get_tensor_fields(dag, DAG_FIELDS), arc_scores, grad_output
    )
    for reverse, k2_result in zip((False, True), k2_results, strict=True):
        tropical_scores = backend.compute_state_scores(dag, arc_scores, reverse, True)
        log_scores = backend.compute_state_scores(dag, arc_scores, reverse, False)
        gradient = backend.backpropagate_state_scores(
            dag, arc_scores, reverse, log_scores, grad_output
        )
        result = tropical_scores, log_scores, gradient
        assert_close(result, k2_result, rtol=1e-5, atol=1e-4, check_dtype=False)


def test_an_icefall_graph_decodes_to_k2s_words_and_times(tmp_path):
    tokens = ["<blk>", "A", "B", "C", "#0", "#1", "#2"]
    disambiguated_lexicon = {
        "ONE": ["A", "#1"],
        "WON": ["A", "#2"],
        "LONG": ["A", "B", "C"],
        "LONGER": ["A", "B", "B", "C"],
        "TWO": ["C", "B"],
    }
    lexicon = {
        word: [token for token in pronunciation if not token.startswith("#")]
        for word, pronunciation in disambiguated_lexicon.items()
    }
    word_symbols = ["<eps>", *lexicon, "#0", "<s>", "</s>"]
    (tmp_path / "tokens.txt").write_text(ft.SymbolTable(tokens).to_str())
    (tmp_path / "words.txt").write_text(ft.SymbolTable(word_symbols).to_str())
    (tmp_path / "lexicon.txt").write_text(
        "".join(f"{word} {' '.join(pronunciation)}\n" for word, pronunciation in lexicon.items())
    )
    token_ids = [
        [tokens.index(token) for token in pronunciation]
        for pronunciation in disambiguated_lexicon.values()
    ]
    word_scores = [-2, -3, -1, -1.5, -1.2]
    scores = (3 * torch.randn(8, 40, 4)).log_softmax(-1)
    k2_hypotheses = call_k2_side(
        "decode_with_icefall_graph", str(tmp_path), token_ids, 4, word_scores, scores
    )

    lang = ft.Lang.load(tmp_path)
    graph = ft.Fsa.load(tmp_path / "HLG.pt").replace(word_symbols=lang.words)
    assert isinstance(graph.aux_labels, ft.Ragged)
    lattice = ft.intersect(graph, scores, [40] * 8)
    assert [(path.words, path.labels) for path in lattice.best_path()] == k2_hypotheses
    assert_close(lattice.words(lang).total_score(), lattice.total_score())

    word_lattice = lattice.prune(0).words(lang)
    for path, (words, labels) in zip(word_lattice.best_path(), k2_hypotheses, strict=True):
        token_frames = list_token_frames(labels)
        token_counts = (len(lexicon[lang.words[word]]) for word in words)
        token_splits = itertools.accumulate(token_counts, initial=0)
        expected_times = [
            (token_frames[start][0], token_frames[end - 1][-1] + 1)
            for start, end in itertools.pairwise(token_splits)
        ]
        word_arcs = path.arcs[word_lattice.labels[path.arcs] > 0]
        start_frames = word_lattice.start[word_arcs].tolist()
        end_frames = word_lattice.end[word_arcs].tolist()
        assert list(zip(start_frames, end_frames, strict=True)) == expected_times


@requires_importable_k2
def test_lattice_operations_match_on_the_k2_engine():
    lang = ft.Lang.build(["ab ba", "abba b"])
    scores = torch.randn(3, 12, lang.num_classes, requires_grad=True)
    results = []
    for engine in ("native", "k2"):
        with ft.use_engine(engine):
            lattice = ft.intersect(lang.decoding_graph(), scores, [12, 0, 7], 99, 5).words(lang)
            expectations = lattice.expected(lattice.labels.float())
            hypotheses = [network.words for network in lattice.consensus()]
        results.append((expectations, torch.autograd.grad(expectations.sum(), scores), hypotheses))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@requires_importable_k2
def test_k2_graphs_are_accepted_and_keep_their_gradients():
    fsa = make_graph_with_attributes()
    fsa.scores.requires_grad_()
    scores = torch.randn(2, 5, 4)
    k2_fsa = fsa.to_k2()
    assert_fsas_equal(ft.Fsa.from_k2(k2_fsa), fsa)
    actual = torch.autograd.grad(ft.total_score(k2_fsa, scores, [5, 3]).sum(), fsa.scores)
    expected = torch.autograd.grad(ft.total_score(fsa, scores, [5, 3]).sum(), fsa.scores)
    assert_close(actual, expected)


@requires_importable_k2
@pytest.mark.parametrize("device_type", ["cpu", CUDA_DEVICE])
def test_public_functions_match_on_the_k2_engine(device_type):
    if device_type == "cuda" and not importlib.import_module("k2").with_cuda:
        pytest.skip("requires a CUDA build of k2")
    for graphs, scores, lengths in generate_cases():
        graphs = graphs.to(device_type)
        scores = scores.to(device_type)
        scores[0, lengths[0] :] = torch.nan  # Padding must not affect the results.
        scores.requires_grad_()
        results = []
        for engine in ("native", "k2"):
            with ft.use_engine(engine):
                totals = ft.total_score(graphs, scores, lengths)
                best_paths = ft.best_path(graphs, scores, lengths)
                best_scores = torch.stack([path.score for path in best_paths])
                with torch.inference_mode():
                    posteriors = ft.frame_posteriors(graphs, scores, lengths)
            gradients = torch.autograd.grad(totals.sum(), scores)
            results.append((totals, best_scores, posteriors, gradients))
        assert_close(*results, rtol=1e-5, atol=1e-3)


@requires_importable_k2
def test_the_demo_runs_on_k2_without_the_native_back_end(tmp_path):
    script = """
from fsa_train.cli.main import main
from fsa_train.engine.cpu import backend

def raise_error(*arguments):
    raise AssertionError("the native back end was called")

for name in backend.__all__:
    setattr(backend, name, raise_error)
main()
"""
    flags = [
        *("--engine", "k2", "--device", "cpu", "--num-epochs", "1"),
        *("--set", "decode.lm_scales=[1]", "--set", "decode.word_penalties=[0]"),
    ]
    result = subprocess.run(
        [sys.executable, "-c", script, "demo", "--out", tmp_path, *flags],
        capture_output=True,
        text=True,
    )
    assert "Test %WER" in result.stdout, result.stderr
