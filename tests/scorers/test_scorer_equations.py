"""Compares each scorer with a frame-by-frame implementation of its equations, and with constants.

The tests whose names end in `hand_computed_values` share no formula with the code under test.
"""

import importlib
import itertools
import math

import pytest
import torch
from torch.distributions import Binomial, Normal, kl_divergence
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.scorers import hatmm, rppu, rtn, sru_layer
from fsa_train.scorers.layers import compute_gaussian_kl
from fsa_train.scorers.lstm import ProjectedLstm
from fsa_train.scorers.mixture import RowConvolution

MIXTURE_OPTIONS = {"expert": "sru", "expert_options": {"width": 4, "depth": 1}, "domains": "abc"}


@pytest.fixture(autouse=True)
def _use_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def kernel_device(device, request, monkeypatch):
    """Return `device`, and select the scorers' Triton kernels whenever the engine uses Triton."""
    if request.node.get_closest_marker("gpu"):
        triton_kernels = importlib.import_module("fsa_train.scorers.kernels.gpu")
        for module in (sru_layer, hatmm):
            monkeypatch.setattr(module, "get_kernels", lambda _: triton_kernels)
    return device


def perturb_parameters(module):
    """Add noise to every parameter, so that none is 0, and return the module in evaluation mode."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return module.eval()


def assert_values(actual, expected):
    """Assert that the flattened tensor `actual` equals the list `expected` to six decimals."""
    assert_close(actual.detach().cpu().flatten(), torch.tensor(expected), atol=1e-6, rtol=0)


def assert_close_with_gradients(actual, expected, inputs):
    """Assert that two outputs match, and so do their gradients with respect to `inputs`."""
    grad_output = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, inputs, grad_output, retain_graph=True),
        torch.autograd.grad(expected, inputs, grad_output, retain_graph=True),
    )


def run_reference_sru(layer, inputs):
    """Return the (T, width) outputs of an `SruLayer` for one utterance's (T, input_dim) inputs."""
    candidate_matrix, forget_matrix, reset_matrix = layer.matrices.weight.chunk(3)
    forget_vector, reset_vector, forget_bias, reset_bias = layer.gates.chunk(4)

    def run_direction(frames):
        cell = torch.zeros_like(forget_vector)
        outputs = []
        for frame in frames:
            normalized = layer.norm(frame)
            forget_gate = (
                forget_matrix @ normalized + forget_vector * cell + forget_bias
            ).sigmoid()
            reset_gate = (reset_matrix @ normalized + reset_vector * cell + reset_bias).sigmoid()
            cell = forget_gate * cell + (1 - forget_gate) * (candidate_matrix @ normalized)
            activation = cell.tanh() if layer.tanh else cell
            skip = layer.skip_scale * layer.skip(frame)
            outputs.append(reset_gate * activation + (1 - reset_gate) * skip)
        return torch.stack(outputs)

    forward_width = len(candidate_matrix) // layer.num_directions
    forward_outputs = run_direction(inputs)[:, :forward_width]
    backward_outputs = run_direction(inputs.flip(0)).flip(0)[:, forward_width:]
    return torch.cat([forward_outputs, backward_outputs], 1)


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (32, {}),
        (32, {"bidirectional": True, "tanh": True}),
        (74, {"bidirectional": True, "rescale": True}),
    ],
)
def test_sru_matches_reference(kernel_device, width, options):
    layer = perturb_parameters(ft.SruLayer(32, width, **options)).to(kernel_device)
    inputs = torch.randn(3, 6, 32, device=kernel_device, requires_grad=True)
    lengths = [4, 6, 1]
    utterance_outputs = [
        run_reference_sru(layer, frames[:length])
        for frames, length in zip(inputs, lengths, strict=True)
    ]
    expected = pad_sequence(utterance_outputs, batch_first=True)
    assert_close_with_gradients(layer(inputs, lengths), expected, [inputs, *layer.parameters()])


def test_sru_is_accurate_in_float32_for_long_and_large_inputs(fast_device, kernel_device):
    layer = ft.SruLayer(64, 64, bidirectional=True).to(kernel_device)
    inputs = torch.randn(5, 300, 64, device=kernel_device)
    inputs[0] *= 200
    expected = torch.stack([run_reference_sru(layer, frames) for frames in inputs[:2]])
    actual = layer.float()(inputs.float(), [300, 300, 0, 7, 299])
    assert_close(actual[1].double(), expected[1], atol=1e-4, rtol=0)
    assert (actual[0] - expected[0]).abs().median() < 1e-3
    assert not actual[2].any()


@pytest.mark.parametrize(
    ("cell_weight", "options", "expected"),
    [
        (0, {"tanh": True}, [0.767007, -0.501381]),
        (0.5, {}, [0.767223, -0.494663]),
        (0.5, {"rescale": True}, [1.302395, -0.682016]),
    ],
)
def test_sru_matches_hand_computed_values(kernel_device, cell_weight, options, expected):
    layer = ft.SruLayer(1, 1, **options)
    weights = {"matrices.weight": [[0.5], [1], [-1]], "gates": [cell_weight, cell_weight, 0, 0]}
    layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    inputs = torch.tensor([[[1.0], [-1]]], device=kernel_device)
    assert_values(layer.to(kernel_device)(inputs, [2]), expected)


def test_projected_lstm_matches_torch():
    lstm = ProjectedLstm(3, 6, 2)
    torch_lstm = torch.nn.LSTM(3, 6, proj_size=2, batch_first=True)
    torch_weights = {
        "weight_ih_l0": lstm.input.weight,
        "weight_hh_l0": lstm.recurrent.weight,
        "bias_ih_l0": lstm.input.bias,
        "bias_hh_l0": torch.zeros(24),
        "weight_hr_l0": lstm.projection.weight,
    }
    inputs = torch.randn(2, 7, 3)
    expected, _ = torch.func.functional_call(torch_lstm, torch_weights, inputs, strict=True)
    assert_close_with_gradients(lstm(inputs), expected, list(lstm.parameters()))


def test_projected_lstm_matches_hand_computed_values():
    lstm = ProjectedLstm(1, 1, 1)
    for name, parameter in lstm.named_parameters():
        torch.nn.init.constant_(parameter, 0.5 if name.endswith("weight") else 0)
    assert_values(lstm(torch.tensor([[[1.0], [-1]]])), [0.087135, -0.010483])


def splice_reference_frames(scorer, features):
    """Return the spliced frames of one utterance's (T, F) features, with a subsampling of 3."""
    padded = torch.cat([features, torch.zeros(scorer.window_size, features.shape[1])])
    starts = range(0, len(features), 3)
    return torch.stack([padded[start : start + scorer.window_size].flatten() for start in starts])


def compute_reference_scores(scorer, layers, hidden):
    """Apply SRU `layers` and the output layer to one utterance, and return (1, T', C) scores."""
    for layer in layers:
        hidden = run_reference_sru(layer, hidden)
    return scorer.output(scorer.norm(hidden)).log_softmax(-1)[None]


def test_vsru_matches_reference():
    scorer = perturb_parameters(ft.Vsru(2, 3, width=4, depth=3, latent=2, kl_weight=0.5))
    features = torch.randn(14, 2)
    hidden = scorer.input(splice_reference_frames(scorer, features))
    first_layer_outputs = run_reference_sru(scorer.layers[0], hidden)
    kl = 0
    second_layer_inputs = []
    for previous, current in itertools.pairwise([torch.zeros(4), *first_layer_outputs]):
        posterior, prior = (
            Normal(raw[:2], softplus(raw[2:]) + 1e-4)
            for raw in (scorer.posterior(torch.cat([current, previous])), scorer.prior(previous))
        )
        kl = kl + kl_divergence(posterior, prior).sum()
        second_layer_inputs.append(torch.cat([current, scorer.latent_mlp(posterior.mean)]))
    expected = compute_reference_scores(scorer, scorer.layers[1:], torch.stack(second_layer_inputs))
    output = scorer(features[None], [14])
    assert_close(output.scores, expected)
    assert_close(output.losses["kl"], 0.5 * kl[None])


def test_gaussian_kl_matches_hand_computed_values():
    squared_distance, std, prior_std = torch.tensor([1, 0.5, 1])
    assert_values(compute_gaussian_kl(squared_distance, std, prior_std), [0.818147])


def compute_reference_lags(rates):
    """Return the lags of `rppu.compute_lags` for one utterance, by the sequential recursion."""
    lags = [0]
    for rate in rates:
        lags.append(1 / rate - (1 + lags[-1]) / torch.expm1(rate * (1 + lags[-1])))
    return torch.stack(lags[1:])


def test_rppu_matches_reference():
    scorer = perturb_parameters(ft.Rppu(2, 3, width=4, depth=1))
    features = torch.randn(20, 2)
    hidden = scorer.input(splice_reference_frames(scorer, features))
    rates = 1 / (100 * scorer.intensities[0](hidden).sigmoid() + 0.01)
    lags = compute_reference_lags(rates)
    hidden_at_event = (1 - lags) * hidden + lags * torch.cat([torch.zeros(1, 4), hidden[:-1]])
    layer_inputs = torch.cat([hidden, hidden_at_event], 1)
    output = scorer(features[None], [20])
    assert_close(output.scores, compute_reference_scores(scorer, scorer.layers, layer_inputs))
    assert_close(output.losses["kl"], 0.08 * (rates - rates.log() - 1).sum(0))


def test_rppu_lags_match_hand_computed_values():
    assert_values(rppu.compute_lags(torch.tensor([[1.0, 2]])), [0.418023, 0.411640])


def test_rppu_lags_converge_to_the_sequential_recursion():
    rates = torch.cat([torch.full((100,), 0.01), 10 ** (4 * torch.rand(200) - 2)]).requires_grad_()
    actual = rppu.compute_lags(rates[None])[0]
    assert_close(actual, compute_reference_lags(rates), atol=1e-7, rtol=0)


def run_relational_scorer(scorer):
    """Score a random utterance whose history has two of three possible utterances.

    Returns:
        The scorer's output, the (T', width) output of its input layer, and the reference vectors of
        the three nodes that exist.
    """
    utterances = [torch.randn(length, 2) for length in (0, 8, 5, 11)]
    history = pad_sequence(utterances[:3], batch_first=True)
    context = ft.Context(history[None], torch.tensor([[0, 8, 5]]))
    spliced_utterances = [splice_reference_frames(scorer, features) for features in utterances[1:]]
    pooled_vectors = [
        run_reference_sru(scorer.node_layer, scorer.node_input(frames)).amax(0)
        for frames in spliced_utterances
    ]
    mean, variance = scorer.node_norm.moments.uniform_(0.5, 1.5)
    std = (variance + 1e-4).sqrt()
    nodes = [scorer.node_output((vector - mean) / std) for vector in pooled_vectors]
    output = scorer(utterances[-1][None], [11], context)
    return output, scorer.input(spliced_utterances[-1]), nodes


def test_rrn_matches_reference():
    scorer = perturb_parameters(ft.Rrn(2, 3, width=4, depth=2, history=3, node_width=5, steps=2))
    output, hidden, nodes = run_relational_scorer(scorer)
    states = [(node, torch.zeros(5)) for node in nodes]  # the LSTM's hidden and cell states
    for _ in range(2):
        messages = [
            sum(scorer.message(torch.cat([states[i][0], states[j][0]])) for i in range(3) if i != j)
            for j in range(3)
        ]
        cell_inputs = [scorer.merge(torch.cat(pair)) for pair in zip(messages, nodes, strict=True)]
        states = list(map(scorer.cell, cell_inputs, states))
    hidden = hidden + scorer.embedding_input(states[-1][0])
    assert_close(output.scores, compute_reference_scores(scorer, scorer.layers, hidden))


def test_rrn_message_passing_matches_hand_computed_values():
    scorer = ft.Rrn(2, 3, steps=2)
    scorer.message.forward = lambda pair: pair[..., :1] - 0.5 * pair[..., 1:]
    scorer.merge.forward = lambda pair: pair.sum(-1, keepdim=True)
    scorer.cell.forward = lambda inputs, state: ((0.1 * (state[0] + inputs)).tanh(), state[1])
    nodes = torch.tensor([[[1.0], [2], [3]]])
    final_states = scorer.run_message_passing(nodes, torch.ones(1, 3, dtype=torch.bool))
    assert_values(final_states, [0.204486, 0.298079, 0.386271])


def test_rtn_matches_reference():
    scorer = ft.Rtn(2, 3, width=4, depth=2, history=3, node_width=5, kl_weight=0.1)
    output, hidden, nodes = run_relational_scorer(perturb_parameters(scorer))
    embedding = 0
    kl = 0
    graphs = torch.zeros(2, 1, 4, 4)
    for i, j in itertools.combinations(range(3), 2):
        edge_vector = scorer.edge(torch.cat([nodes[j], nodes[i]]))
        prior_edge_logit, prior_mean, raw_prior_std = scorer.prior(edge_vector)
        raw_edge_factor, raw_edge_std, mean, raw_std = scorer.posterior(edge_vector)
        prior_edge_mean = 0.4 * prior_edge_logit.sigmoid()
        ratio = 2 * (softplus(raw_edge_factor) + 0.01) * softplus(raw_edge_std) ** 2
        edge_mean = (1 + ratio - (1 + ratio**2).sqrt()) / 2
        summary_edge = softplus(edge_mean)
        posterior = Normal(summary_edge * mean, summary_edge.sqrt() * (softplus(raw_std) + 1e-4))
        prior = Normal(
            summary_edge * prior_mean, summary_edge.sqrt() * (softplus(raw_prior_std) + 1e-4)
        )
        edge_kl = edge_mean * (edge_mean / prior_edge_mean).log() - edge_mean + prior_edge_mean
        kl = kl + kl_divergence(posterior, prior) + edge_kl
        task_edge = summary_edge * posterior.mean
        embedding = embedding + task_edge * edge_vector
        graphs[:, 0, i + 1, j + 1] = torch.stack([edge_mean, task_edge]).detach()
    hidden = hidden + scorer.embedding_input(embedding / 3)
    assert_close(output.scores, compute_reference_scores(scorer, scorer.layers, hidden))
    assert_close(sum(output.losses.values()), 0.1 * kl * output.lengths)
    assert_close(torch.stack(list(output.diagnostics.values())), graphs)


def test_rtn_edges_match_hand_computed_values():
    edge_mean = rtn.compute_binomial_mean(torch.tensor(0.625))
    assert_values(edge_mean, [0.222876])
    extreme_means = rtn.compute_binomial_mean(torch.tensor([1e-8, 1e-5, 1e8], dtype=torch.float32))
    assert extreme_means.tolist() == pytest.approx([1e-6, 5e-6, 0.5], rel=1e-4)
    mean, std, prior_std = torch.tensor([0.8, 0.5, 1])
    summary_edge, task_edge = rtn.sample_edges(edge_mean, mean, std, 0.5, -1)
    assert_values(torch.stack([summary_edge, task_edge]), [0.931668, 0.244768])
    assert_values(torch.stack(rtn.sample_edges(edge_mean, mean, std, 0, 0)), [0.810782, 0.525894])
    assert_values(compute_gaussian_kl(summary_edge * mean**2, std, prior_std), [0.616281])
    assert_values(rtn.compute_poisson_kl(edge_mean, torch.tensor(0.1)), [0.055747])


def test_rtn_edge_kls_match_binomials_and_hand_computed_values():
    means = torch.tensor([0.3, 0.1, 0.2, 0.3])
    prior_means = torch.tensor([0.1, 0.3, 0.3, 0.4])
    binomial_kls = kl_divergence(Binomial(1e6, means / 1e6), Binomial(1e6, prior_means / 1e6))
    assert_values(rtn.compute_poisson_kl(means, prior_means), binomial_kls.tolist())
    paper_kls = rtn.compute_paper_kl(means, prior_means)
    assert_values(paper_kls, [0.193398, 0.065234, -0.004357, -0.022401])


def run_mixture(scorer):
    """Score a random utterance of 21 frames.

    Returns:
        The mixture's output, the (T', 3 * F) features of each output frame, and the experts'
        (T', K, width) hidden vectors after a reference row convolution, if the mixture has one.
    """
    features = torch.randn(1, 21, 2)
    lengths = torch.tensor([21])
    expert_outputs = [expert.encode(features, lengths, None) for expert in scorer.experts]
    hidden = torch.stack([output.scores[0] for output in expert_outputs], 1)
    if isinstance(scorer.row_convolution, RowConvolution):
        residual_matrices, future_matrices = scorer.row_convolution.residual_weight
        current_matrices = residual_matrices + torch.eye(4)
        padded = torch.cat([hidden, torch.zeros(1, 3, 4)])[..., None]
        hidden = (current_matrices @ padded[:-1] + future_matrices @ padded[1:])[..., 0]
    return scorer(features, lengths), features.view(7, 6), hidden


@pytest.mark.parametrize("extension_count", range(4))
def test_radmm_matches_reference(extension_count):
    extensions = ["hidden_features", "row_convolution", "vector_weights"][:extension_count]
    options = dict.fromkeys(extensions, True) | MIXTURE_OPTIONS
    scorer = perturb_parameters(ft.Radmm(2, 3, mixer_width=5, future=1, **options))
    output, features, hidden = run_mixture(scorer)
    mixer_outputs, _ = scorer.mixer(hidden.flatten(1) if extensions else features)
    weights = [energies.exp() for energies in scorer.energies(mixer_outputs).chunk(3, 1)]
    mixed = sum(weight / sum(weights) * hidden[:, k] for k, weight in enumerate(weights))
    assert_close(output.scores[0], scorer.output(mixed).log_softmax(-1))


TWO_EXPERT_OPTIONS = {"expert": "sru", "expert_options": {"width": 2}, "domains": "ab"}
TWO_EXPERT_VECTORS = [[[[1.0, 2], [3, -1]]]]


@pytest.mark.parametrize(
    ("vector_weights", "unnormalized_weights", "expected"),
    [(False, [1, 3], [2.5, -0.25]), (True, [1, 4, 3, 1], [2.5, 1.4])],
)
def test_radmm_matches_hand_computed_values(vector_weights, unnormalized_weights, expected):
    scorer = ft.Radmm(1, 2, vector_weights=vector_weights, **TWO_EXPERT_OPTIONS)
    scorer.energies.forward = lambda _: torch.tensor([[list(map(math.log, unnormalized_weights))]])
    mixed, _ = scorer.mix(torch.tensor(TWO_EXPERT_VECTORS), torch.zeros(1, 1, 3))
    assert_values(mixed, expected)


def test_lhi_matches_hand_computed_values():
    scorer = ft.Lhi(1, 2, **TWO_EXPERT_OPTIONS)
    hidden = torch.tensor(TWO_EXPERT_VECTORS)
    features = torch.zeros(1, 1, 3)
    assert_values(scorer.mix(hidden, features)[0], [2, 0.5])
    scorer.weights.data = torch.tensor([0.5, -1, 2, 0.5])
    assert_values(scorer.mix(hidden, features)[0], [6.5, -2.5])


def test_hatmm_matches_reference(kernel_device):
    scorer = ft.Hatmm(2, 5, attention_width=20, future=1, **MIXTURE_OPTIONS)
    scorer = perturb_parameters(scorer).to(kernel_device)
    with torch.device(kernel_device):
        output, _, hidden = run_mixture(scorer)
        weights = [torch.full((3,), 1 / 3)]
        logits = [torch.zeros(5)]
    for expert_vectors in hidden:
        location = scorer.location((scorer.filters * weights[-1][:, None]).sum(1))
        activations = (scorer.logits(logits[-1]) + scorer.content(expert_vectors) + location).tanh()
        weights.append((activations @ scorer.vector).softmax(0))
        logits.append(scorer.output(weights[-1] @ expert_vectors))
    assert_close(output.diagnostics["expert weights"][0], torch.stack(weights[1:]))
    trainable = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
    expected = torch.stack(logits[1:]).log_softmax(-1)
    assert_close_with_gradients(output.scores[0], expected, trainable)


def test_hatmm_matches_hand_computed_values(kernel_device):
    options = {"expert": "sru", "expert_options": {"width": 1, "bidirectional": False}}
    scorer = ft.Hatmm(1, 1, attention_width=1, filters=1, domains="ab", **options)
    for name, parameter in scorer.named_parameters():
        torch.nn.init.constant_(parameter, 1 if name.endswith((".weight", "vector")) else 0)
    scorer.logits.weight.data /= 2
    scorer.filters.data = torch.eye(2)[..., None]
    hidden = torch.tensor([[[[1], [-1]], [[0.5], [2]]]], device=kernel_device)
    mixed, weights = scorer.to(kernel_device).mix(hidden, hidden)
    assert_values(weights[..., 0], [0.796938, 0.483538])
    assert_values(mixed, [0.593876, 1.274693])
