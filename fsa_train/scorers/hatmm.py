"""The hybrid attention mixture model (Das, Li, Liu and Gong 2019).

In shapes, K is the number of experts and A is `attention_width`.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsa_train.scorers.kernels import get_kernels
from fsa_train.scorers.layers import check_sizes, promote_to_float32, shift_frames
from fsa_train.scorers.mixture import Mixture, RowConvolution
from fsa_train.scorers.storage_keys import register_storage_keys


class Hatmm(Mixture):
    """The hybrid attention mixture model (Das, Li, Liu and Gong 2019).

    The gating network is content-based and location-based attention over the experts. At each
    frame, the experts' weights are the softmax over k of the energies

        e_k = v . tanh(U z' + W g_k + V (F a')_k + b)

    where g_k is the hidden vector of expert k after a row convolution, and z' and a' are the
    previous frame's logits and weights.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        attention_width: The length of the vector v.
        filters: The number of matrices in F, each of which filters the previous weights.
        future: The number of following output frames that the row convolution reads.
        expert: The name of the experts' scorer, which must be an `Encoder` of features that is
            built in or installed as an entry point.
        expert_options: The options of that scorer.
        domains: A name for each expert. A recipe takes the names from its corpus. Without them
            there are four experts.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        attention_width: int = 128,
        filters: int = 4,
        future: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(input_dim, num_classes, **options)
        check_sizes(attention_width=attention_width, filters=filters)
        num_experts = len(self.experts)
        self.row_convolution = RowConvolution(num_experts, self.width, future)
        self.content = nn.Linear(self.width, attention_width)  # W and b
        self.logits = nn.Linear(num_classes, attention_width, bias=False)  # U
        self.filters = nn.Parameter(torch.randn(num_experts, num_experts, filters))  # F
        self.location = nn.Linear(filters, attention_width, bias=False)  # V
        self.vector = nn.Parameter(torch.randn(attention_width) / attention_width)  # v
        with torch.no_grad():
            self.logits.weight *= 0.1  # Trained logits are large, and would saturate the tanh.
        register_storage_keys(self, row_convolution="rows")

    def mix(self, hidden: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Combine the experts' hidden vectors with attention weights; see `Mixture.mix`."""
        hidden = self.row_convolution(hidden)
        # The logits z are linear in the experts' weights, so each expert's contribution to U z can
        # be computed before the loop over frames.
        feedback = functional.linear(
            hidden, self.logits.weight @ self.output.weight, self.logits.weight @ self.output.bias
        )
        attention_inputs = (
            self.content(hidden),
            shift_frames(feedback),
            self.location(self.filters),
            self.vector,
        )
        with torch.autocast(hidden.device.type, enabled=False):
            weights = compute_attention_weights(*map(promote_to_float32, attention_inputs))
        return (weights[..., None] * hidden).sum(2), weights


def compute_attention_weights(
    keys: Tensor, feedback: Tensor, location: Tensor, vector: Tensor
) -> Tensor:
    """Compute the experts' weights a, differentiably, by a recursion from uniform weights:

        a[t, k] = softmax_k(vector . tanh(keys[t, k] + s[t, k]))
        s[t, k] = sum_j a[t - 1, j] * (feedback[t, j] + location[k, j])

    A kernel computes the weights frame by frame. Given those, the steps of all frames are
    recomputed in parallel for autograd, so that only the gradient of the K weights has to be
    backpropagated through time.

    Args:
        keys: (B, T, K, A) content terms, W g + b.
        feedback: (B, T, K, A) contribution of each expert to U z' at the previous frame.
        location: (K, K, A) location terms, V F.
        vector: (A,) the vector v.

    Returns:
        (B, T, K) weights, which sum to 1 over the experts.
    """
    detached_weights = get_kernels(keys.device).compute_attention(keys, feedback, location, vector)
    requires_grad = any(tensor.requires_grad for tensor in (keys, feedback, location, vector))
    if not (torch.is_grad_enabled() and requires_grad):
        return detached_weights
    previous_weights = shift_frames(detached_weights)
    previous_weights[:, 0] = 1 / detached_weights.shape[2]
    feedback_terms = previous_weights[:, :, None] @ feedback
    location_terms = torch.einsum("btj,kja->btka", previous_weights, location)
    activations = (keys + (feedback_terms + location_terms)).tanh()
    weights = (activations @ vector).softmax(2)
    with torch.no_grad():
        # The (B, T, K, K) Jacobians of the energies, and then of the weights, with respect to the
        # previous frame's weights.
        derivatives = vector * (1 - activations**2)
        energy_jacobians = derivatives @ feedback.mT
        energy_jacobians = energy_jacobians + torch.einsum("btka,kja->btkj", derivatives, location)
        mean_jacobians = detached_weights[:, :, None] @ energy_jacobians
        jacobians = detached_weights[..., None] * (energy_jacobians - mean_jacobians)
    weights.register_hook(functools.partial(_backpropagate_through_time, jacobians=jacobians))
    # A hook that the caller registers on the copy receives the gradient before that recursion.
    return weights.clone()


def _backpropagate_through_time(grad_output: Tensor | None, jacobians: Tensor) -> Tensor | None:
    """Solve g[t] = grad_output[t] + g[t + 1] @ jacobians[t + 1] for the (B, T, K) gradient g.

    This is a parallel scan. Each iteration doubles `stride`, and `products[:, t]` is the product of
    the Jacobians from frame t + stride down to frame t + 1.
    """
    if grad_output is None:
        return None
    gradient = grad_output[:, :, None].clone()
    products = jacobians[:, 1:]
    stride = 1
    while stride < gradient.shape[1]:
        gradient[:, :-stride] += gradient[:, stride:] @ products
        products = products[:, stride:] @ products[:, :-stride]
        stride *= 2
    return gradient[:, :, 0]
