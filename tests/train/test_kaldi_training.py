"""Frame-accuracy statistics, boosting and Extended Baum-Welch, against Kaldi's programs."""

import re

import pytest
import torch
from kaldi_side import needs_kaldi, parse_posteriors, parse_table, run_kaldi
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.objectives.registry import OBJECTIVES
from fsa_train.train import gmm_updates
from fsa_train.train.gmm_updates import GmmParameters

pytestmark = needs_kaldi


def write_monophone_model(directory, phones, pdf_classes):
    """Write a Kaldi model in which each phone has one state, and so two transition ids."""
    transitions = "<Transition> 0 0.5 <Transition> 1 0.5"
    states = f"<State> 0 {pdf_classes} {transitions} </State> <State> 1 </State>"
    entry = f"<TopologyEntry> <ForPhones> {phones} </ForPhones> {states} </TopologyEntry>"
    topology_path = directory / "topo"
    topology_path.write_text(f"<Topology> {entry} </Topology>\n")
    model_path = directory / "model"
    run_kaldi("gmm-init-mono", "--binary=false", topology_path, "2", model_path, directory / "tree")
    return model_path


@pytest.fixture
def batch_and_kaldi_inputs(tmp_path):
    """A batch of one utterance, and its model, alignment and lattice as Kaldi's arguments.

    With the chain topology, a class plus 1 is Kaldi's transition id.
    """
    lang = ft.Lang.build(["a b", "c a a"], {"a": "X", "b": "X Y", "c": "Y"}, topology="chain")
    scores = torch.randn(1, 15, 6).double().requires_grad_()
    texts = ["a b c"]
    word_ids = [lang.word_ids(texts[0])]
    batch = ft.Batch(scores, torch.tensor([15]), word_ids, ["u"], lang, {}, lang.numerator(texts))
    batch.lattice.save(tmp_path / "u.lat")
    transition_ids = (batch.alignment[0] + 1).tolist()
    (tmp_path / "ali").write_text(f"u {' '.join(map(str, transition_ids))}\n")
    model = write_monophone_model(tmp_path, "1 2 3", "<ForwardPdfClass> 0 <SelfLoopPdfClass> 1")
    return batch, model, f"ark,t:{tmp_path}/ali", f"ark,t:{tmp_path}/u.lat"


@pytest.mark.parametrize(("criterion", "by"), [("smbr", "classes"), ("mpe", "units")])
@pytest.mark.parametrize("silence", ["never", "one-class"])
def test_frame_accuracy_gradients_match_kaldi(batch_and_kaldi_inputs, criterion, by, silence):
    batch, *kaldi_inputs = batch_and_kaldi_inputs
    flags = (
        f"--silence-phones={batch.lang.silence}",
        f"--one-silence-class={silence == 'one-class'}".lower(),
    )
    output = run_kaldi(f"lattice-to-{criterion}-post", *flags, *kaldi_inputs, "ark,t:-")
    frames = parse_posteriors(parse_table(output)["u"])
    expected = torch.tensor(
        [[frame.get(transition_id, 0) for transition_id in range(1, 7)] for frame in frames]
    ).double()
    loss = OBJECTIVES["lattice-smbr"](batch, by, silence)
    (gradient,) = torch.autograd.grad(-loss, batch.scores)
    assert_close(gradient[0] / batch.lattice_options.acoustic_scale, expected, rtol=0, atol=1e-4)
    assert expected.abs().max() > 0.1


@pytest.mark.parametrize(("silence", "max_silence_error"), [("plain", 1), ("always", 0)])
def test_boosted_mmi_matches_kaldi(batch_and_kaldi_inputs, tmp_path, silence, max_silence_error):
    batch, model, alignment, lattice = batch_and_kaldi_inputs
    flags = (
        "--b=0.3",
        f"--silence-phones={batch.lang.silence}",
        f"--max-silence={max_silence_error}",
    )
    run_kaldi("lattice-boost-ali", *flags, model, lattice, alignment, f"ark,t:{tmp_path}/boosted")
    boosted_lattice = ft.Lattice.load(tmp_path / "boosted")
    expected = boosted_lattice.total_score() - batch.reference_lattice.total_score()
    actual = OBJECTIVES["lattice-mmi"](batch, 0.3, silence=silence)
    assert_close(actual, expected, rtol=0, atol=1e-3)


def format_kaldi_array(values):
    """Return a vector or matrix in Kaldi's text format."""
    rows = values.tolist() if values.ndim == 2 else [values.tolist()]
    return "[ " + "\n".join(" ".join(map(str, row)) for row in rows) + " ]\n"


def parse_kaldi_array(model_text, tag):
    """Return the flattened vector or matrix that follows `<tag>` in a Kaldi text model."""
    numbers = re.search(rf"<{tag}>\s*\[(.*?)]", model_text, re.DOTALL)[1].split()
    return torch.tensor(list(map(float, numbers))).double()


def write_random_statistics(path, parameters):
    """Write statistics near `parameters` as Kaldi accumulators, and return them as (1, 3, 5)."""
    perturbed = parameters._replace(means=parameters.means + 0.2 * torch.randn(1, 3, 2))
    statistics = perturbed.compute_moments() * (20 + 20 * torch.rand(1, 3, 1))
    counts, sums, square_sums = statistics[0].split([1, 2, 2], 1)
    path.write_text(
        "[ 0 0 0 ]\n<NUMPDFS> 1 <GMMACCS> <VECSIZE> 2 <NUMCOMPONENTS> 3 <FLAGS> 15 "
        f"<OCCUPANCY> {format_kaldi_array(counts[:, 0])}"
        f"<MEANACCS> {format_kaldi_array(sums)}"
        f"<DIAGVARACCS> {format_kaldi_array(square_sums)}"
        "</GMMACCS> <total_like> 0 <total_frames> 1\n"
    )
    return statistics


def write_gmm(directory, parameters):
    """Write a Kaldi model with one phone, whose only pdf has `parameters`, and return its path."""
    path = write_monophone_model(directory, "1", "<PdfClass> 0")
    transition_model = path.read_text().split("<DiagGMM>")[0]
    weights, means, variances = (tensor[0] for tensor in parameters)
    path.write_text(
        f"{transition_model}<DiagGMM> <WEIGHTS> {format_kaldi_array(weights)}"
        f"<MEANS_INVVARS> {format_kaldi_array(means / variances)}"
        f"<INV_VARS> {format_kaldi_array(1 / variances)}</DiagGMM>\n"
    )
    return path


def test_extended_baum_welch_with_i_smoothing_and_a_map_prior_matches_kaldi(tmp_path):
    initial = GmmParameters(
        torch.tensor([[0.5, 0.3, 0.2]]).double(),
        torch.randn(1, 3, 2).double(),
        1 + torch.rand(1, 3, 2).double(),
    )
    ml_path = tmp_path / "ml.acc"
    numerator_path = tmp_path / "numerator.acc"
    denominator_path = tmp_path / "denominator.acc"
    ml_statistics = write_random_statistics(ml_path, initial)
    numerator = write_random_statistics(numerator_path, initial)
    denominator = write_random_statistics(denominator_path, initial)
    model_path = write_gmm(tmp_path, initial)

    prior_path = tmp_path / "prior.acc"
    smoothed_path = tmp_path / "smoothed.acc"
    updated_path = tmp_path / "updated.mdl"
    run_kaldi(
        "gmm-ismooth-stats", "--smooth-from-model", "--tau=10", model_path, ml_path, prior_path
    )
    run_kaldi("gmm-ismooth-stats", "--tau=20", prior_path, numerator_path, smoothed_path)
    paths = model_path, smoothed_path, denominator_path, updated_path
    run_kaldi("gmm-est-gaussians-ebw", "--tau=0", "--E=2", *paths)
    paths = updated_path, numerator_path, denominator_path
    model_text = run_kaldi("gmm-est-weights-ebw", "--binary=false", "--weight-tau=10", *paths, "-")
    precisions = parse_kaldi_array(model_text, "INV_VARS")
    expected = [
        parse_kaldi_array(model_text, "WEIGHTS"),
        parse_kaldi_array(model_text, "MEANS_INVVARS") / precisions,
        1 / precisions,
    ]

    adapted = gmm_updates.adapt_by_map(initial, ml_statistics, tau=10)
    smoothed = gmm_updates.apply_i_smoothing(numerator, adapted.compute_moments(), tau=20)
    weight_counts = numerator[..., 0] + 10 * initial.weights
    updated = gmm_updates.update_by_extended_baum_welch(
        initial, smoothed, denominator, weight_counts, denominator_scale=2
    )
    assert_close([tensor.flatten() for tensor in updated], expected, rtol=0, atol=1e-4)
    assert (updated.means - initial.means).abs().max() > 0.02
