"""Access to the parameters of a `Gmm`, and accumulation of its statistics from occupancies.

An occupancy is the posterior probability of a class at a frame. `gmm_updates` defines the sizes C,
M and D, and the layout of statistics.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fsa_train.jit.decorators import compile_kernel
from fsa_train.scorers.gmm import Gmm
from fsa_train.train.gmm_updates import GmmParameters

# Smaller occupancies are left out of the statistics.
_MIN_CLASS_OCCUPANCY = 1e-6
_MIN_GAUSSIAN_OCCUPANCY = 1e-7


def get_gmm_parameters(gmm: Gmm) -> GmmParameters:
    """Return a detached float64 copy of the weights, means and variances of `gmm`."""
    tensors = (gmm.weights, gmm.means, gmm.variances)
    return GmmParameters(*(tensor.detach().to(torch.float64, copy=True) for tensor in tensors))


def set_gmm_parameters(gmm: Gmm, parameters: GmmParameters) -> None:
    """Copy `parameters` into `gmm`."""
    weights, means, variances = parameters
    gmm.load_state_dict({"weights": weights, "means": means, "variances": variances})


@torch.no_grad()
def accumulate_statistics(
    gmm: Gmm, inputs: Tensor, lengths: Tensor, occupancies: Iterable[Tensor]
) -> Tensor:
    """Compute the statistics of each Gaussian over one batch, for K sets of occupancies.

    Args:
        gmm: The model, whose posteriors divide a class's occupancy among its Gaussians.
        inputs: (B, T, F) features.
        lengths: (B,) numbers of frames.
        occupancies: K tensors (B, T, C) of class occupancies. Negative entries are ignored.

    Returns:
        (K, C, M, 1 + 2 D) float64 statistics, which are not all finite if an occupancy is NaN or
        +inf.
    """
    observations = gmm.compute_observations(inputs, lengths).cpu().double().numpy()
    coefficients, constants = gmm.compute_coefficients()
    affine_coefficients = torch.cat([constants[..., None], coefficients], -1).transpose(0, 1)
    coefficient_array = affine_coefficients.cpu().double().contiguous().numpy()
    occupancy_arrays = [occupancy.cpu().contiguous().numpy() for occupancy in occupancies]
    statistics = np.zeros((len(occupancy_arrays), *gmm.weights.shape, coefficient_array.shape[2]))
    for arrays in zip(occupancy_arrays, statistics, strict=True):
        _add_statistics(observations, lengths.cpu().long().numpy(), coefficient_array, *arrays)
    return torch.from_numpy(statistics).to(inputs.device)


@compile_kernel
def _add_statistics(
    observations: np.ndarray,
    lengths: np.ndarray,
    coefficients: np.ndarray,
    occupancies: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Add one batch to `statistics`, evaluating only the Gaussians of the occupied classes.

    Args:
        observations: (B, T, D) observations x.
        lengths: (B,) numbers of frames.
        coefficients: (C, M', 1 + 2 D) each Gaussian's log score as a function of (1, x, x ** 2).
        occupancies: (B, T, C) class occupancies.
        statistics: (C, M, 1 + 2 D) statistics, with M' at most M.
    """
    class_count, component_count, statistic_count = coefficients.shape
    dimension = observations.shape[2]
    powers = np.ones(statistic_count)
    posteriors = np.empty(component_count)
    for utterance in range(len(lengths)):
        for frame in range(lengths[utterance]):
            for index in range(dimension):
                powers[1 + index] = observations[utterance, frame, index]
                powers[1 + dimension + index] = powers[1 + index] ** 2
            for class_index in range(class_count):
                occupancy = occupancies[utterance, frame, class_index]
                if occupancy <= _MIN_CLASS_OCCUPANCY:
                    continue
                best_score = -np.inf
                for component in range(component_count):
                    linear_sum = 0.0
                    square_sum = coefficients[class_index, component, 0]
                    for index in range(1, 1 + dimension):
                        linear_sum += coefficients[class_index, component, index] * powers[index]
                        square_index = dimension + index
                        square_sum += (
                            coefficients[class_index, component, square_index]
                            * powers[square_index]
                        )
                    posteriors[component] = linear_sum + square_sum
                    best_score = max(best_score, posteriors[component])
                total = 0.0
                for component in range(component_count):
                    posteriors[component] = np.exp(posteriors[component] - best_score)
                    total += posteriors[component]
                for component in range(component_count):
                    weight = occupancy * posteriors[component] / total
                    if not weight <= _MIN_GAUSSIAN_OCCUPANCY:
                        for index in range(statistic_count):
                            statistics[class_index, component, index] += weight * powers[index]
