"""Properties that every neural scorer must have, on the CPU and on a GPU."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from tone_corpus import CUDA_DEVICE
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.scorers.interface import make_frame_mask
from fsa_train.scorers.registry import SCORERS, find_scorer

INPUT_DIM = 7
NUM_CLASSES = 5
RECURRENT_OPTIONS = {"width": 12, "depth": 2}
RELATIONAL_OPTIONS = RECURRENT_OPTIONS | {"history": 3, "node_width": 6}
MIXTURE_OPTIONS = {"expert": "sru", "expert_options": RECURRENT_OPTIONS, "domains": ["a", "b", "c"]}
RADMM_EXTENSIONS = {
    "hidden_features": True,
    "row_convolution": True,
    "future": 2,
    "vector_weights": True,
}
SCORER_CONFIGS = [
    ("tdnn", {"width": 16, "channels": 4, "recurrent": True}),
    ("tdnn", {"width": 16, "channels": 4, "subsampling": 1}),
    ("tdnn", {"width": 16, "channels": 4, "subsampling": 4}),
    ("conformer", {"width": 16, "channels": 4, "depth": 2, "attention_range": 2}),
    ("conformer", {"width": 8, "channels": 2, "depth": 1, "heads": 1, "subsampling": 2}),
    ("lstm", RECURRENT_OPTIONS),
    ("lstm", RECURRENT_OPTIONS | {"bidirectional": False, "subsampling": 1}),
    ("sru", RECURRENT_OPTIONS),
    ("sru", RECURRENT_OPTIONS | {"bidirectional": False, "subsampling": 4, "lookahead": 0}),
    ("vsru", RECURRENT_OPTIONS | {"latent": 3}),
    ("rppu", RECURRENT_OPTIONS),
    ("rrn", RELATIONAL_OPTIONS),
    ("rtn", RELATIONAL_OPTIONS),
    ("radmm", MIXTURE_OPTIONS),
    ("radmm", MIXTURE_OPTIONS | RADMM_EXTENSIONS),
    ("lhi", MIXTURE_OPTIONS | {"expert": "rtn", "expert_options": RELATIONAL_OPTIONS}),
    ("hatmm", MIXTURE_OPTIONS | {"future": 1, "attention_width": 20}),
]
LENGTHS = torch.tensor([31, 50, 1, 12])
HISTORY_LENGTHS = torch.tensor([[7, 20, 3], [0, 0, 0], [0, 0, 9], [0, 1, 14]])


def build_scorer(name, options):
    scorer_class, resolved_options = find_scorer(name, options)
    return scorer_class(INPUT_DIM, NUM_CLASSES, **resolved_options)


@pytest.fixture(params=["cpu", CUDA_DEVICE])
def torch_device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(params=SCORER_CONFIGS, ids=lambda config: config[0])
def scorer(request, torch_device):
    module = build_scorer(*request.param)
    with torch.no_grad():  # A parameter that starts at 0 would hide the layers that it multiplies.
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module.to(torch_device)


def make_features(lengths, num_frames):
    """Return random (B, num_frames, INPUT_DIM) features with NaN in the padding."""
    features = torch.randn(len(lengths), num_frames, INPUT_DIM)
    return features.where(make_frame_mask(lengths, num_frames)[..., None], torch.nan)


def make_batch(device):
    """Return the `inputs`, `lengths` and `context` of four utterances."""
    inputs = make_features(LENGTHS, 50)
    history = make_features(HISTORY_LENGTHS.flatten(), 20).unflatten(0, HISTORY_LENGTHS.shape)
    context = ft.Context(history.to(device), HISTORY_LENGTHS.to(device))
    return inputs.to(device), LENGTHS.to(device), context


def test_evaluation_is_deterministic_and_independent_of_padding_and_batch(scorer, torch_device):
    inputs, lengths, context = make_batch(torch_device)
    batch_output = scorer.eval()(inputs, lengths, context)
    assert torch.equal(batch_output.scores, scorer(inputs, lengths, context).scores)
    assert batch_output.lengths.tolist() == (LENGTHS / scorer.subsampling).ceil().tolist()
    assert batch_output.scores.logsumexp(-1).abs().max() < 1e-5
    for b, length in enumerate(LENGTHS):
        single_context = None
        if max_length := HISTORY_LENGTHS[b].max():
            history = context.inputs[None, b, :, :max_length]
            single_context = ft.Context(history, context.lengths[None, b])
        single_output = scorer(inputs[None, b, :length], lengths[None, b], single_context)
        actual_scores = batch_output.scores[b, : batch_output.lengths[b]]
        assert_close(actual_scores, single_output.scores[0], atol=1e-4, rtol=0)
        actual_losses = {name: values[None, b] for name, values in batch_output.losses.items()}
        assert_close(actual_losses, dict(single_output.losses), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("use_autocast", [False, True], ids=["float32", "bfloat16"])
def test_training_step_updates_all_weights_except_frozen_ones(scorer, torch_device, use_autocast):
    initial_state = {name: value.clone() for name, value in scorer.state_dict().items()}
    with torch.autocast(torch_device, torch.bfloat16, enabled=use_autocast):
        output = scorer.train()(*make_batch(torch_device))
    assert all(((kl >= 0) & kl.isfinite()).all() for kl in output.losses.values())
    sequence_loss = ft.SequenceLoss(ft.Lang.build(["abc"]), "ml")
    losses = sequence_loss(output.scores, output.lengths, ["a", "bc", "", ""])
    (losses + sum(output.losses.values())).sum().backward()
    torch.optim.Adam(scorer.parameters()).step()
    for name, value in scorer.state_dict().items():
        assert value.isfinite().all()
        assert torch.equal(value, initial_state[name]) == name.startswith("experts."), name


@pytest.mark.parametrize("name", ["rtn", "rrn"])
def test_history_changes_the_scores(name):
    scorer = build_scorer(name, RELATIONAL_OPTIONS).eval()
    inputs, lengths, context = make_batch("cpu")
    torch.nn.init.normal_(scorer.embedding_input.weight)  # Its initial value is 0.
    difference = scorer(inputs, lengths, context).scores - scorer(inputs, lengths).scores
    assert (difference.abs().amax((1, 2)) > 1e-5).tolist() == HISTORY_LENGTHS.any(1).tolist()


def test_training_does_not_update_the_experts_running_statistics(monkeypatch):
    class BatchNormEncoder(ft.Encoder):
        def __init__(self, input_dim, num_classes):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(input_dim)
            self.output = torch.nn.Linear(input_dim, num_classes)

        def encode(self, inputs, lengths, context):
            return ft.ScorerOutput(self.norm(inputs.mT).mT, lengths)

    monkeypatch.setitem(SCORERS, "batch_norm", BatchNormEncoder)
    mixture = ft.Hatmm(INPUT_DIM, NUM_CLASSES, expert="batch_norm")
    torch.nn.Sequential(mixture).train()
    mixture(3 + torch.randn(2, 9, INPUT_DIM), torch.tensor([9, 9]))
    assert not any(expert.norm.running_mean.any() for expert in mixture.experts)


def test_mixture_finds_experts_whose_modules_the_caller_never_imported():
    script = (
        "from fsa_train.scorers.lhi import Lhi; "
        "Lhi(7, 5, expert='hatmm', expert_options={'expert_options': {'width': 2}})"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "options", "stored_keys"),
    [
        ("tdnn", {"recurrent": True}, ["layers.4.onward.bias_hh_l0", "layers.4.back.bias_hh_l0"]),
        ("vsru", {}, ["reader.0.weight"]),
        ("radmm", MIXTURE_OPTIONS | RADMM_EXTENSIONS, ["rows.change"]),
        (
            "hatmm",
            {"expert_options": RECURRENT_OPTIONS},
            ["experts.3.layers.1.directions.0.back.weight", "rows.change"],
        ),
    ],
)
def test_state_dict_keeps_the_keys_of_stored_models(name, options, stored_keys):
    scorer = build_scorer(name, options)
    state = scorer.state_dict(keep_vars=True)
    assert set(stored_keys) <= state.keys()
    assert list(map(id, state.values())) == list(map(id, scorer.parameters()))
    for restored in (copy.deepcopy(scorer), pickle.loads(pickle.dumps(scorer))):
        for parameter in restored.parameters():
            torch.nn.init.constant_(parameter, torch.nan)
        restored.load_state_dict(state)
        assert_close(restored.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("conformer", {"kernel_size": 4}, "kernel_size must be odd"),
        ("sru", {"width": 7}, "even width"),
        ("lstm", {"width": 7}, "width = 7 and cells = 14 must be even"),
        ("rtn", {"history": 0}, "history must be positive"),
        ("rtn", {"edge_kl": "other"}, "scorer.edge_kl"),
        ("rtn", {"widht": 3}, "did you mean 'scorer.width'"),
        ("lhi", {"expert": "gmm"}, "cannot be an expert"),
        ("lhi", {"expert": "os:getcwd"}, "must be built in"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(ft.InputError, match=message):
        build_scorer(name, options)
