"""A Gaussian mixture model (GMM) for each class, on cepstra with their deltas."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from fsa_train.common.errors import InputError
from fsa_train.jit import simd
from fsa_train.jit.decorators import compile_kernel
from fsa_train.scorers.interface import Context, Scorer, ScorerOutput, make_frame_mask

# The log score of a Gaussian with weight 0. It is finite, because log(0) has no finite gradient.
_UNUSED_COMPONENT_SCORE = -1e6
# The floor of a Gaussian's log score relative to the best one: exp is slow where it underflows.
_MIN_RELATIVE_SCORE = -60
_CHUNK_FRAMES = 256  # The Gaussians' scores for this many frames stay in the CPU's cache.


class Gmm(Scorer):
    """A mixture of Gaussians with diagonal covariances for each class.

    The observation at a frame consists of the cepstra of the log-mel features and their first and
    second deltas, so it has D = 3 * `cepstra` dimensions. There is no subsampling.

    Args:
        input_dim: The number of log-mel features in a frame.
        num_classes: The number of classes, C.
        gaussians: The maximum number of Gaussians per class, M. Training starts with one, and
            adds more by splitting.
        cepstra: The number of cepstral coefficients, at most `input_dim`.
        scale: The acoustic scale. The scores are the log-likelihoods times this factor, which
            gives them the dynamic range of a neural network's scores.

    Attributes:
        means: (C, M, D) means of the Gaussians.
        variances: (C, M, D) diagonals of their covariance matrices.
        weights: (C, M) mixture weights, with 0 for the Gaussians that are not yet in use.
    """

    topology = "hmm"

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        gaussians: int = 8,
        cepstra: int = 13,
        scale: float = 0.1,
    ) -> None:
        super().__init__()
        if gaussians < 1 or not 1 <= cepstra <= input_dim or not scale > 0:
            raise InputError(
                f"gmm: gaussians = {gaussians}, cepstra = {cepstra} and scale = {scale} must be "
                f"positive, and cepstra at most {input_dim}, the number of features"
            )
        self.scale = scale
        shape = (num_classes, gaussians, 3 * cepstra)
        self.means = nn.Parameter(torch.zeros(shape))
        self.variances = nn.Parameter(torch.ones(shape))
        self.weights = nn.Parameter(torch.eye(1, gaussians).repeat(num_classes, 1))
        bin_centers = torch.arange(input_dim) + 0.5
        angles = torch.outer(bin_centers, torch.arange(cepstra)) * math.pi / input_dim
        self.dct_matrix = nn.Buffer(angles.cos() * math.sqrt(2 / input_dim), persistent=False)

    def compute_observations(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Compute the cepstra and their first and second deltas.

        Args:
            inputs: (B, T, F) padded log-mel features.
            lengths: (B,) number of frames of each utterance.

        Returns:
            (B, T, D) observations, with 0 in the padding.
        """
        lengths = lengths.to(inputs.device)
        frame_mask = make_frame_mask(lengths, inputs.shape[1])[..., None]
        cepstra = inputs.where(frame_mask, 0) @ self.dct_matrix
        deltas = _compute_deltas(cepstra, lengths)
        return torch.cat([cepstra, deltas, _compute_deltas(deltas, lengths)], -1) * frame_mask

    def compute_coefficients(self) -> tuple[Tensor, Tensor]:
        """Express the logarithm of each Gaussian's weight times its density as a linear function.

        M' is the largest number of Gaussians that any class uses.

        Returns:
            (M', C, 2 D) the coefficients of an observation and of its square, and (M', C) the
            constant terms. An unused Gaussian scores far below the others.
        """
        component_count = int((self.weights > 0).sum(1).max())
        means, variances, weights = (
            parameter[:, :component_count].transpose(0, 1)
            for parameter in (self.means, self.variances, self.weights)
        )
        is_used = weights > 0
        constants = -0.5 * ((2 * math.pi * variances).log() + means**2 / variances).sum(-1)
        constants = constants + weights.where(is_used, 1).log()
        constants = constants.where(is_used, _UNUSED_COMPONENT_SCORE)
        return torch.cat([means / variances, -0.5 / variances], -1), constants

    def forward(
        self, inputs: Tensor, lengths: Tensor, context: Context | None = None
    ) -> ScorerOutput:
        """Compute the scaled log-likelihood of each class at each frame.

        Args:
            inputs: (B, T, F) padded log-mel features.
            lengths: (B,) number of frames of each utterance.
            context: Not used.

        Returns:
            The (B, T, C) scores, and the same `lengths`.
        """
        with torch.autocast(inputs.device.type, enabled=False):
            observations = self.compute_observations(inputs, lengths)
            powers = torch.cat([observations, observations**2], -1)
            coefficients, constants = self.compute_coefficients()
            is_cpu_float = powers.device.type == "cpu" and powers.dtype == torch.float32
            if is_cpu_float and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
                scores = _score_in_chunks(powers, lengths, coefficients, constants, self.scale)
                return ScorerOutput(scores, lengths)
            component_scores = nn.functional.linear(
                powers, coefficients.flatten(0, 1), constants.flatten()
            ).unflatten(-1, constants.shape)
        max_scores = component_scores.detach().amax(-2, keepdim=True)
        relative_scores = (component_scores - max_scores).clamp(min=_MIN_RELATIVE_SCORE)
        log_likelihoods = relative_scores.exp().sum(-2).log() + max_scores[..., 0, :]
        return ScorerOutput(self.scale * log_likelihoods, lengths)


def _score_in_chunks(
    powers: Tensor, lengths: Tensor, coefficients: Tensor, constants: Tensor, scale: float
) -> Tensor:
    """Compute the scores (B, T, C) on the CPU with no gradient, and with 0 in the padding.

    Args:
        powers: (B, T, 2 D) the observations and their squares.
        lengths: (B,) numbers of frames.
        coefficients: (M', C, 2 D) from `Gmm.compute_coefficients`.
        constants: (M', C) from the same.
        scale: The factor on the log-likelihoods.
    """
    component_count, class_count = constants.shape
    padding = -class_count % simd.SIMD_WIDTH
    matrix = nn.functional.pad(coefficients, (0, 0, 0, padding)).flatten(0, 1).T.contiguous()
    padded_constants = nn.functional.pad(constants, (0, padding)).contiguous().numpy()
    scores = np.zeros((*powers.shape[:2], class_count), np.float32)
    buffer = torch.empty(_CHUNK_FRAMES, matrix.shape[1], dtype=torch.float32)
    for index, length in enumerate(lengths.tolist()):
        for begin in range(0, length, _CHUNK_FRAMES):
            end = min(begin + _CHUNK_FRAMES, length)
            products = torch.mm(powers[index, begin:end], matrix, out=buffer[: end - begin])
            products = products.view(end - begin, component_count, -1)
            _sum_components(products.numpy(), padded_constants, scale, scores[index, begin:end])
    return torch.from_numpy(scores)


@compile_kernel
def _sum_components(
    products: np.ndarray, constants: np.ndarray, scale: float, scores: np.ndarray
) -> None:
    """Write `scale` times the log-sum over the Gaussians of `products + constants` to `scores`.

    Args:
        products: (N, M', C') for N frames, where C' is C rounded up to whole SIMD vectors.
        constants: (M', C').
        scale: The factor on the results.
        scores: (N, C) receives the results.
    """
    frame_count, component_count, padded_class_count = products.shape
    vector_count = padded_class_count // simd.SIMD_WIDTH
    row = np.empty(padded_class_count, np.float32)
    for frame in range(frame_count):
        offset = frame * component_count * vector_count
        for vector in range(vector_count):
            best = simd.broadcast_scalar(row, -np.inf)
            for index in range(vector, component_count * vector_count, vector_count):
                score = simd.load(products, offset + index) + simd.load(constants, index)
                best = simd.maximum(best, score)
            total = simd.broadcast_scalar(row, 0.0)
            for index in range(vector, component_count * vector_count, vector_count):
                score = simd.load(products, offset + index) + simd.load(constants, index)
                total = total + simd.exp(simd.maximum(score - best, _MIN_RELATIVE_SCORE))
            simd.store(row, vector, (simd.log(total) + best) * scale)
        for class_index in range(scores.shape[1]):
            scores[frame, class_index] = row[class_index]


def _compute_deltas(features: Tensor, lengths: Tensor) -> Tensor:
    """Return the (B, T, F) regression slopes over five frames, with edge frames repeated."""
    frame_indices = torch.arange(features.shape[1], device=features.device)
    neighbors = {}
    for offset in (-2, -1, 1, 2):
        indices = (frame_indices + offset).minimum(lengths[:, None] - 1).clamp(min=0)
        neighbors[offset] = features.take_along_dim(indices[..., None], 1)
    return (neighbors[1] - neighbors[-1] + 2 * (neighbors[2] - neighbors[-2])) / 10
