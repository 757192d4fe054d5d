"""The `gmm` scorer and its updates, against published values and torch's distributions."""

import pytest
import torch
from torch import distributions
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.train import gmm_updates
from fsa_train.train.gmm_statistics import accumulate_statistics
from fsa_train.train.gmm_updates import GmmParameters


def make_class_tensor(*values):
    """Return a float64 tensor for a single class, with one of `values` for each Gaussian."""
    return torch.tensor([values], dtype=torch.float64)


# The count, sum and sum of squares for one Gaussian of dimension 1.
NUMERATOR = make_class_tensor([10, 12, 30])
DENOMINATOR = make_class_tensor([8, 6, 20])


def make_gaussian(mean, variance):
    return GmmParameters(
        make_class_tensor(1), make_class_tensor([mean]), make_class_tensor([variance])
    )


def assert_gaussian(parameters, expected_mean, expected_variance):
    assert parameters.means.item() == pytest.approx(expected_mean, abs=1e-6)
    assert parameters.variances.item() == pytest.approx(expected_variance, abs=1e-6)


def make_random_gmm():
    gmm = ft.Gmm(6, 3, gaussians=4, cepstra=2)
    weights = torch.tensor([[0.2, 0.3, 0.5, 0], [1, 0, 0, 0], [0.9, 0.1, 0, 0]])
    gmm.load_state_dict(
        {"weights": weights, "means": torch.randn(3, 4, 6), "variances": torch.rand(3, 4, 6) + 0.5}
    )
    return gmm


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_scores_are_scaled_log_likelihoods_and_ignore_padding(needs_gradient):
    gmm = make_random_gmm()
    inputs = torch.randn(3, 300, 6)
    lengths = torch.tensor([300, 1, 5])
    inputs[2, 5:] = torch.nan
    normal = distributions.Independent(distributions.Normal(gmm.means, gmm.variances.sqrt()), 1)
    with torch.set_grad_enabled(needs_gradient):
        scores = gmm(inputs, lengths).scores
    for index, length in enumerate(lengths):
        frames = gmm.compute_observations(inputs[None, index, :length], length[None])[0]
        expected = (normal.log_prob(frames[:, None, None]) + gmm.weights.log()).logsumexp(-1)
        assert_close(scores[index, :length], 0.1 * expected)


def test_a_linear_ramp_has_a_constant_delta_and_no_second_delta():
    ramp = torch.arange(20.0)[None, :, None].expand(1, 20, 6)
    observation = make_random_gmm().compute_observations(ramp, torch.tensor([20]))[0, 10]
    assert observation[::2].tolist() == pytest.approx([10 * 12**0.5, 12**0.5, 0], abs=1e-4)


def test_statistics_give_the_gradient_of_the_scores():
    gmm = make_random_gmm().double()
    inputs = torch.randn(2, 7, 6).double()
    lengths = torch.tensor([7, 4])
    frame_mask = torch.arange(7) < lengths[:, None]
    occupancy = torch.rand(2, 7, 3).double() * frame_mask[..., None]
    (gmm(inputs, lengths).scores / gmm.scale * occupancy).sum().backward()
    with torch.no_grad():
        (statistics,) = accumulate_statistics(gmm, inputs, lengths, occupancy[None])
    counts, sums, square_sums = statistics.split([1, 6, 6], -1)
    squared_deviations = square_sums - 2 * sums * gmm.means + counts * gmm.means**2
    expected_mean_gradient = (sums - counts * gmm.means) / gmm.variances
    expected_variance_gradient = (squared_deviations / gmm.variances - counts) / gmm.variances / 2
    assert_close(gmm.means.grad, expected_mean_gradient, rtol=0, atol=1e-4)
    assert_close(gmm.variances.grad, expected_variance_gradient, rtol=0, atol=1e-4)


def test_an_em_step_updates_only_gaussians_with_enough_frames():
    initial = GmmParameters(
        make_class_tensor(0.5, 0.5), make_class_tensor([-1], [1]), make_class_tensor([1], [1])
    )
    observations = make_class_tensor(-1, 0, 2)
    posteriors = (-((observations - initial.means[0]) ** 2) / 2).softmax(0)
    statistics = (posteriors @ observations.T ** torch.arange(3))[None]
    updated = gmm_updates.maximize_likelihood(initial, statistics, min_count=0)
    actual = torch.cat([tensor.flatten() for tensor in updated]).tolist()
    expected = [0.466261, 0.533739, -0.603971, 1.152139, 0.316341, 1.200189]
    assert actual == pytest.approx(expected, abs=1e-6)

    # The first Gaussian has 5 frames, which is below the default `min_count`.
    updated = gmm_updates.maximize_likelihood(initial, make_class_tensor([5, 0, 9], [20, 0, 80]))
    assert updated.variances.flatten().tolist() == [1, 4]


def update_gaussian(numerator, denominator=DENOMINATOR):
    """Apply Extended Baum-Welch with E = 2 to a Gaussian with mean 1 and variance 2."""
    return gmm_updates.update_by_extended_baum_welch(
        make_gaussian(1, 2), numerator, denominator, make_class_tensor(10), 2
    )


def test_extended_baum_welch_matches_a_worked_example():
    # With this denominator, the variance constraint and not E determines the constant.
    wide_denominator = make_class_tensor([8, -4, 60])
    constants = [
        gmm_updates.compute_ebw_constants(make_gaussian(1, 2), NUMERATOR, denominator, 2).item()
        for denominator in (DENOMINATOR, wide_denominator)
    ]
    assert constants == pytest.approx([16, 65.629775])
    assert_gaussian(update_gaussian(NUMERATOR), 1.222222, 1.728395)
    assert_gaussian(update_gaussian(NUMERATOR, wide_denominator), 1.207009, 1.010818)
    assert_gaussian(update_gaussian(0 * NUMERATOR, 0 * wide_denominator), 1, 2)


def test_the_weight_update_matches_a_worked_example():
    weights = make_class_tensor(0.5, 0.3, 0.2)
    counts = make_class_tensor(6, 3, 1), make_class_tensor(4, 4, 2)
    (first_iterate,) = gmm_updates.update_weights(weights, *counts, iteration_count=1)
    assert first_iterate.tolist() == pytest.approx([0.65, 0.225, 0.125])
    (converged,) = gmm_updates.update_weights(weights, *counts)
    assert converged.tolist() == pytest.approx([0.692044, 0.214235, 0.093721], abs=1e-6)


def test_i_smoothing_and_map_adaptation_match_a_worked_example():
    smoothed = gmm_updates.apply_i_smoothing(NUMERATOR, NUMERATOR, tau=10)
    assert_gaussian(update_gaussian(smoothed), 1.214286, 1.668367)
    adapted = gmm_updates.adapt_by_map(make_gaussian(0, 1), NUMERATOR, tau=10)
    assert_gaussian(adapted, 0.6, 1.64)
    smoothed = gmm_updates.apply_i_smoothing(NUMERATOR, adapted.compute_moments(), tau=20)
    assert_gaussian(update_gaussian(smoothed), 0.894737, 1.778393)


def test_splitting_preserves_the_mean_and_skips_rare_classes():
    initial = GmmParameters(
        torch.eye(1, 4).repeat(2, 1).double(),
        torch.randn(2, 4, 3).double(),
        torch.ones(2, 4, 3).double(),
    )
    updated = gmm_updates.split_gaussians(initial, torch.tensor([1000, 30]), target_count=3)
    assert updated.weights.tolist() == [[0.25, 0.5, 0.25, 0], [1, 0, 0, 0]]
    assert_close((updated.weights[..., None] * updated.means).sum(1), initial.means[:, 0])
    assert updated.means[0, :3].unique().numel() == 9
