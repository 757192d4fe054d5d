"""The functions that `engine/test_k2.py` runs in the environment that has k2.

This file keeps to Python 3.11, and imports no library but torch and k2. Arguments and results are
tensors and plain containers, so the engine's classes arrive as dicts of their fields.
"""

from types import SimpleNamespace

import k2
import torch

from benchmarks.k2_process import load_k2_conversion, load_k2_engine


def compute_intersections(cases):
    """Return the k2 back end's totals, posteriors, arc gradients and best paths for each case.

    A case is the fields of its graphs, the other fields of its inputs, and a `grad_output` (B,).
    """
    backend = load_k2_engine()
    backend._LATTICE_ARCS_PER_CALL = 5000  # This is low enough that batches are split.
    results = []
    for graph_fields, input_fields, grad_output in cases:
        inputs = SimpleNamespace(graphs=SimpleNamespace(**graph_fields), **input_fields)
        totals, posteriors = backend.compute_forward_backward(inputs, True)
        arc_gradients = backend.compute_arc_gradients(inputs, grad_output)
        results.append((totals, posteriors, arc_gradients, backend.find_best_path_arcs(inputs)))
    return results


def run_round_trip(tensors, header):
    """Convert an Fsa's parts to k2 and back. Also return the gradient of twice the scores' sum."""
    conversion = load_k2_conversion()
    scores = tensors["scores"].requires_grad_()
    tensors, header = conversion.convert_from_k2(conversion.convert_to_k2(tensors, header))
    (2 * tensors["scores"]).sum().backward()
    return {name: tensor.detach() for name, tensor in tensors.items()}, header, scores.grad


def make_graphs(k2_text, openfst_text):
    """Return the parts of two graphs that k2 parses, its CTC graphs, and a determinized graph."""
    nondeterministic_text = "0 1 2 5 0\n0 2 2 6 0\n1 3 1 7 0\n2 3 3 8 0\n3 4 -1 -1 0\n4"
    fsas = [
        k2.Fsa.from_str(k2_text, acceptor=False),
        k2.Fsa.from_openfst(openfst_text, acceptor=False),
        k2.ctc_graph([[1, 2, 2], [3]]),
        k2.determinize(k2.Fsa.from_str(nondeterministic_text, acceptor=False)),
    ]
    return [load_k2_conversion().convert_from_k2(fsa) for fsa in fsas]


def make_dense_fsas(scores):
    """Return the `k2.DenseFsaVec` of `scores` (B, T, C), in which every utterance has T frames."""
    B, T, _ = scores.shape
    return k2.DenseFsaVec(scores, torch.tensor([[b, 0, T] for b in range(B)], dtype=torch.int32))


def compute_mmi_totals(unit_lm_parts, unit_sequences, scores):
    """Return (B,) the numerator's and the denominator's totals, on graphs that k2 composes.

    The denominator is the CTC topology composed with the unit n-gram, and each numerator is the
    denominator composed with one of `unit_sequences`.
    """
    unit_lm = k2.arc_sort(
        k2.add_epsilon_self_loops(load_k2_conversion().convert_to_k2(*unit_lm_parts))
    )
    topology = k2.arc_sort(k2.ctc_topo(scores.shape[2] - 1))
    denominator = k2.compose(topology, unit_lm, treat_epsilons_specially=False)
    references = k2.arc_sort(k2.add_epsilon_self_loops(k2.linear_fsa(unit_sequences)))
    numerators = k2.compose(k2.arc_sort(denominator), references, treat_epsilons_specially=False)
    totals = []
    for fsas in (numerators, k2.create_fsa_vec([denominator] * len(unit_sequences))):
        lattices = k2.intersect_dense(k2.arc_sort(k2.connect(fsas)), make_dense_fsas(scores), 1e9)
        totals.append(lattices.get_tot_scores(use_double_scores=True, log_semiring=True))
    return totals


def run_beam_search(graph_fields, scores, lengths, beams):
    """Return the fields of the k2 back end's `SearchResult`."""
    graphs = SimpleNamespace(**graph_fields)
    graphs.get_table = lambda build, *options: build(graphs, *options)
    inputs = SimpleNamespace(graphs=graphs, scores=scores, lengths=lengths)
    return load_k2_engine().run_beam_search(inputs, beams)


def compute_state_scores(dag_fields, scores, grad_output):
    """Return the tropical scores, the log scores and their gradient, forward and then backward."""
    backend = load_k2_engine()
    dag = SimpleNamespace(**dag_fields)
    return [
        (
            backend.compute_state_scores(dag, scores, reverse, tropical=True),
            backend.compute_state_scores(dag, scores, reverse, tropical=False),
            backend.backpropagate_state_scores(dag, scores, reverse, None, grad_output),
        )
        for reverse in (False, True)
    ]


def make_lexicon_fst(pronunciations):
    """Return L, from tokens to words, in which word i + 1 has the tokens `pronunciations[i]`."""
    arcs = []
    state_count = 1
    for word, tokens in enumerate(pronunciations, 1):
        states = [0, *range(state_count, state_count + len(tokens) - 1), 0]
        state_count += len(tokens) - 1
        for i, token in enumerate(tokens):
            arcs.append((states[i], states[i + 1], token, word if i == 0 else 0))
    final_state = state_count
    arcs.append((0, final_state, -1, -1))
    lines = [f"{src} {dst} {token} {word} 0" for src, dst, token, word in sorted(arcs)]
    return k2.arc_sort(k2.Fsa.from_str("\n".join([*lines, str(final_state)]), acceptor=False))


def decode_with_icefall_graph(directory, pronunciations, token_count, word_scores, scores):
    """Compile HLG by icefall's steps, save it as `HLG.pt` in `directory`, and decode with it.

    Args:
        directory: the output directory.
        pronunciations: each word's token ids. Ids from `token_count` up are disambiguation symbols.
        token_count: the number of real tokens, including the blank.
        word_scores: each word's unigram log-probability.
        scores: (B, T, C) the scores to decode.

    Returns:
        For each utterance, the word ids of k2's best path and its label at each frame.
    """
    loops = [f"0 0 {word} {word} {score}" for word, score in enumerate(word_scores, 1)]
    grammar = k2.arc_sort(k2.Fsa.from_str("\n".join([*loops, "0 1 -1 -1 0", "1"]), acceptor=False))
    grammar.lm_scores = grammar.scores.clone()
    lg = k2.connect(k2.compose(make_lexicon_fst(pronunciations), grammar))
    lg = k2.connect(k2.determinize(lg))
    lg.labels = lg.labels.where(lg.labels < token_count, torch.zeros_like(lg.labels))
    lg = k2.connect(k2.remove_epsilon(lg))
    lg.aux_labels = lg.aux_labels.remove_values_eq(0)
    topology = k2.arc_sort(k2.ctc_topo(token_count - 1))
    hlg = k2.arc_sort(k2.connect(k2.compose(topology, k2.arc_sort(lg), inner_labels="tokens")))
    torch.save(hlg.as_dict(), f"{directory}/HLG.pt")

    lattices = k2.intersect_dense_pruned(hlg, make_dense_fsas(scores), 20, 8, 30, 10000)
    best_paths = k2.shortest_path(lattices, use_double_scores=True)
    hypotheses = []
    for b in range(len(scores)):
        path = best_paths[b]
        words = [word for word in path.aux_labels.values.tolist() if word > 0]
        hypotheses.append((words, path.labels[:-1].tolist()))
    return hypotheses
