"""Updates of diagonal Gaussian mixtures: EM, MAP adaptation, Extended Baum-Welch and splitting.

C is the number of classes, M the maximum number of Gaussians per class, and D the dimension of an
observation. Statistics are float64 tensors of shape (C, M, 1 + 2 D). For each Gaussian they are its
count (its total occupancy, in frames), and then its occupancy-weighted sums of the observations and
of their squares.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MIN_VARIANCE = 1e-3
MIN_WEIGHT = 1e-5
MIN_COUNT = 10.0  # EM updates the mean and variance only of a Gaussian with this many frames.
_MIN_SPLIT_COUNT = 40.0  # A Gaussian is split only if it has this many frames.
_SPLIT_PERTURBATION = 0.2  # Splitting moves each mean by this many standard deviations.
_WEIGHT_ITERATIONS = 50


class GmmParameters(NamedTuple):
    """The float64 parameters of one Gaussian mixture per class.

    Attributes:
        weights: (C, M) mixture weights, which are 0 for unused Gaussians.
        means: (C, M, D) means.
        variances: (C, M, D) diagonals of the covariance matrices.
    """

    weights: Tensor
    means: Tensor
    variances: Tensor

    def compute_moments(self) -> Tensor:
        """Return the expected statistics (C, M, 1 + 2 D) of one frame drawn from each Gaussian."""
        counts = torch.ones_like(self.means[..., :1])
        return torch.cat([counts, self.means, self.variances + self.means**2], -1)


def _normalize_weights(weights: Tensor, fallback_weights: Tensor) -> Tensor:
    """Scale each row of `weights` (C, M) to sum to 1, or use `fallback_weights` if its sum is 0."""
    row_sums = weights.sum(1, keepdim=True)
    return (weights / row_sums).where(row_sums > 0, fallback_weights)


def _estimate_parameters(
    previous: GmmParameters, weights: Tensor, statistics: Tensor, update_mask: Tensor
) -> GmmParameters:
    """Return floored parameters from unnormalised `weights` (C, M) and from `statistics`.

    A Gaussian keeps its `previous` mean and variance where `update_mask` (C, M) is false, and an
    unused Gaussian stays unused.
    """
    means, mean_squares = (statistics[..., 1:] / statistics[..., :1]).chunk(2, -1)
    variances = (mean_squares - means**2).clamp(min=MIN_VARIANCE)
    weights = _normalize_weights(weights, previous.weights).clamp(min=MIN_WEIGHT)
    weights = weights * (previous.weights > 0)
    return GmmParameters(
        weights / weights.sum(1, keepdim=True),
        means.where(update_mask[..., None], previous.means),
        variances.where(update_mask[..., None], previous.variances),
    )


def maximize_likelihood(
    parameters: GmmParameters, statistics: Tensor, min_count: float = MIN_COUNT
) -> GmmParameters:
    """Perform the maximisation step of EM.

    Args:
        parameters: The current parameters.
        statistics: (C, M, 1 + 2 D) statistics accumulated with them.
        min_count: A Gaussian with fewer frames keeps its mean and variance.

    Returns:
        The updated parameters.
    """
    counts = statistics[..., 0]
    return _estimate_parameters(parameters, counts, statistics, counts >= min_count)


def adapt_by_map(prior: GmmParameters, statistics: Tensor, tau: float) -> GmmParameters:
    """Compute the maximum a posteriori (MAP) estimate of the parameters.

    Args:
        prior: The model that is adapted.
        statistics: (C, M, 1 + 2 D) statistics of the adaptation data.
        tau: The number of frames from `prior` that are added to each Gaussian's statistics, and
            to each class's weight counts.

    Returns:
        The adapted parameters.
    """
    weights = statistics[..., 0] + tau * prior.weights
    smoothed_statistics = statistics + tau * prior.compute_moments()
    return _estimate_parameters(prior, weights, smoothed_statistics, prior.weights > 0)


def apply_i_smoothing(numerator: Tensor, prior_statistics: Tensor, tau: float) -> Tensor:
    """Add `prior_statistics`, scaled to `tau` frames per Gaussian, to the numerator statistics.

    Args:
        numerator: (C, M, 1 + 2 D) statistics.
        prior_statistics: (C, M, 1 + 2 D) statistics. A Gaussian with a count of 0 adds nothing.
        tau: The I-smoothing constant, in frames.

    Returns:
        (C, M, 1 + 2 D) smoothed statistics.
    """
    prior_counts = prior_statistics[..., :1]
    return numerator + (tau * prior_statistics / prior_counts).where(prior_counts > 0, 0)


def compute_ebw_constants(
    parameters: GmmParameters, numerator: Tensor, denominator: Tensor, denominator_scale: float
) -> Tensor:
    """Compute each Gaussian's smoothing constant for Extended Baum-Welch (D in the literature).

    Args:
        parameters: The current parameters.
        numerator: (C, M, 1 + 2 D) numerator statistics.
        denominator: (C, M, 1 + 2 D) denominator statistics.
        denominator_scale: The constant E, which is the setting `gmm.e`.

    Returns:
        (C, M) constants. Each is the larger of E times the denominator count, and twice the
        smallest constant that keeps all of the Gaussian's updated variances positive.
    """
    difference = numerator - denominator
    counts = difference[..., :1]
    sums, square_sums = difference[..., 1:].chunk(2, -1)
    _, means, variances = parameters
    # An updated variance is positive beyond the larger root of a quadratic in the constant.
    quadratic_term = variances
    linear_term = square_sums + counts * (variances + means**2) - 2 * sums * means
    constant_term = square_sums * counts - sums**2
    discriminant = linear_term**2 - 4 * quadratic_term * constant_term
    roots = (discriminant.clamp(min=0).sqrt() - linear_term) / (2 * quadratic_term)
    return torch.maximum(2 * roots.amax(-1), denominator_scale * denominator[..., 0])


def update_by_extended_baum_welch(
    parameters: GmmParameters,
    numerator: Tensor,
    denominator: Tensor,
    weight_counts: Tensor,
    denominator_scale: float,
) -> GmmParameters:
    """Perform one Extended Baum-Welch update.

    Args:
        parameters: The current parameters.
        numerator: (C, M, 1 + 2 D) numerator statistics, after any I-smoothing.
        denominator: (C, M, 1 + 2 D) denominator statistics.
        weight_counts: (C, M) numerator counts for the weight update, which has no I-smoothing.
        denominator_scale: The constant E of `compute_ebw_constants`.

    Returns:
        The updated parameters.
    """
    constants = compute_ebw_constants(parameters, numerator, denominator, denominator_scale)
    statistics = numerator - denominator + constants[..., None] * parameters.compute_moments()
    weights = update_weights(parameters.weights, weight_counts, denominator[..., 0])
    return _estimate_parameters(parameters, weights, statistics, statistics[..., 0] > 1e-10)


def update_weights(
    previous_weights: Tensor,
    numerator_counts: Tensor,
    denominator_counts: Tensor,
    iteration_count: int = _WEIGHT_ITERATIONS,
) -> Tensor:
    """Compute the Extended Baum-Welch update of the mixture weights by fixed-point iteration.

    The weights w of each class maximise the sum over its Gaussians of
    `numerator_counts * log(w) - denominator_counts * w / previous_weights`.

    Args:
        previous_weights: (C, M) current weights.
        numerator_counts: (C, M) counts in frames.
        denominator_counts: (C, M) counts in frames.
        iteration_count: The number of iterations.

    Returns:
        (C, M) weights whose rows sum to 1.
    """
    ratios = (denominator_counts / previous_weights).where(previous_weights > 0, 0)
    smoothing_constants = ratios.amax(1, keepdim=True) - ratios
    weights = previous_weights
    for _ in range(iteration_count):
        smoothed_counts = numerator_counts + smoothing_constants * weights
        weights = _normalize_weights(smoothed_counts, previous_weights)
    return weights


def split_gaussians(
    parameters: GmmParameters, class_counts: Tensor, target_count: int
) -> GmmParameters:
    """Repeatedly split the Gaussian with the largest weight in each class.

    The two halves move in opposite directions, whose signs are drawn from torch's generator.

    Args:
        parameters: The current parameters, which are not modified.
        class_counts: (C,) counts in frames. A class stops early if the Gaussian to split has fewer
            than `_MIN_SPLIT_COUNT` frames.
        target_count: The number of Gaussians that each class should have, at most M.

    Returns:
        The parameters after splitting.
    """
    weights, means, variances = (tensor.clone() for tensor in parameters)
    for _ in range(target_count - 1):
        max_weights, max_indices = weights.max(1)
        gaussian_counts = (weights > 0).sum(1)
        has_enough_frames = max_weights * class_counts >= _MIN_SPLIT_COUNT
        classes = ((gaussian_counts < target_count) & has_enough_frames).nonzero()[:, 0]
        source = (classes, max_indices[classes])
        destination = (classes, gaussian_counts[classes])  # The first unused Gaussian.
        signs = torch.randn_like(means[source]).sign()
        perturbation = _SPLIT_PERTURBATION * variances[source].sqrt() * signs
        weights[source] /= 2
        weights[destination] = weights[source]
        variances[destination] = variances[source]
        means[destination] = means[source] + perturbation
        means[source] -= perturbation
    return GmmParameters(weights, means, variances)
