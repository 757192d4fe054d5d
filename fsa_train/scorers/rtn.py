"""The relational thinking network (Huang, Xue, Wang and Wang 2020).

Each edge between two utterances is a Binomial variable with infinitely many trials. Its mean is
called m in the equations, and it is sampled through the Gaussian approximation N(m, m (1 - m)).
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fsa_train.scorers.interface import ScorerOutput
from fsa_train.scorers.layers import (
    compute_gaussian_kl,
    compute_positive_std,
    make_mlp,
    promote_to_float32,
)
from fsa_train.scorers.relational import Relational

_MIN_EDGE_MEAN = 1e-6
_MAX_PRIOR_EDGE_MEAN = 0.4


class Rtn(Relational):
    """The relational thinking network (Huang, Xue, Wang and Wang 2020).

    The current utterance and the earlier ones are the nodes of a deep graph random process, from
    which a summary graph is sampled. A Gaussian transform of its edges gives a task-specific graph,
    whose embedding is an input of the SRU layers at every frame. Only training samples noise.

    The output has the auxiliary losses "edge_kl" and "transform_kl", and the diagnostics
    "summary graph" and "task-specific graph".

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        kl_weight: The weight of an utterance's KL terms, relative to the objective's loss per
            frame.
        edge_kl: "poisson" for the exact limit of the KL divergence between the Binomial edges, or
            "paper" for the authors' closed form, which can be negative.
        history: The number of earlier utterances that are nodes, in addition to the current one.
        node_width: The size of the node vectors, the edge vectors and the graph embedding.
        depth: The number of recurrent layers.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        kl_weight: float = 5e-4,
        edge_kl: Literal["poisson", "paper"] = "poisson",
        **options: Any,
    ) -> None:
        super().__init__(input_dim, num_classes, **options)
        self.kl_weight = kl_weight
        self._compute_edge_kl = {"poisson": compute_poisson_kl, "paper": compute_paper_kl}[edge_kl]
        node_width = self.node_width
        self.edge = make_mlp(2 * node_width, node_width, node_width, node_width)
        self.prior = make_mlp(node_width, node_width, 3)
        self.posterior = make_mlp(node_width, node_width, 4)

    def embed_history(self, nodes: Tensor, node_mask: Tensor) -> ScorerOutput:
        """Sum the edge vectors, weighted by the task-specific graph.

        Args:
            nodes: (B, N, node_width) vectors of N utterances, with the current one last.
            node_mask: (B, N) true for the utterances that exist.

        Returns:
            The (B, node_width) embeddings as `scores`, the two (B,) KL losses per frame, and the
            two (B, N, N) graphs as diagnostics.
        """
        B, num_nodes = node_mask.shape
        src, dst = torch.triu_indices(num_nodes, num_nodes, 1, device=nodes.device)
        edge_vectors = self.edge(torch.cat([nodes[:, dst], nodes[:, src]], -1))
        edge_mask = node_mask[:, src] & node_mask[:, dst]

        prior = promote_to_float32(self.prior(edge_vectors))
        prior_edge_logit, prior_transform_mean, raw_prior_transform_std = prior.unbind(-1)
        posterior = promote_to_float32(self.posterior(edge_vectors))
        raw_edge_factor, raw_edge_std, transform_mean, raw_transform_std = posterior.unbind(-1)
        # The network predicts the factor 1 / (1 - 2 mu) instead of mu, which keeps mu below 1 / 2.
        edge_factor = softplus(raw_edge_factor) + 0.01
        edge_mean = compute_binomial_mean(2 * edge_factor * softplus(raw_edge_std) ** 2)
        transform_std = compute_positive_std(raw_transform_std)

        make_noise = torch.randn if self.training else torch.zeros
        edge_noise, transform_noise = make_noise(2, *edge_mean.shape, device=edge_mean.device)
        summary_edges, task_edges = sample_edges(
            edge_mean, transform_mean, transform_std, edge_noise, transform_noise
        )

        prior_edge_mean = _MAX_PRIOR_EDGE_MEAN * prior_edge_logit.sigmoid()
        kl_terms = {
            "edge_kl": self._compute_edge_kl(edge_mean, prior_edge_mean.clamp(min=_MIN_EDGE_MEAN)),
            "transform_kl": compute_gaussian_kl(
                summary_edges * (transform_mean - prior_transform_mean) ** 2,
                transform_std,
                compute_positive_std(raw_prior_transform_std),
            ),
        }
        graphs = edge_mean.new_zeros(2, B, num_nodes, num_nodes)
        graphs[:, :, src, dst] = torch.stack([edge_mean, task_edges]).detach().where(edge_mask, 0)
        diagnostics = {"summary graph": graphs[0], "task-specific graph": graphs[1]}
        # The next linear layer could absorb the constant divisor, which keeps its updates small.
        weighted_vectors = task_edges.where(edge_mask, 0)[..., None] * edge_vectors
        embedding = weighted_vectors.sum(1) / self.history
        losses = {
            name: self.kl_weight * kl.where(edge_mask, 0).sum(1) for name, kl in kl_terms.items()
        }
        return ScorerOutput(embedding, node_mask, losses, diagnostics)


def compute_binomial_mean(ratio: Tensor) -> Tensor:
    """Compute the mean m for which N(m, m (1 - m)) is closest to N(mu, sigma²).

    The solution is m = (1 + l - sqrt(1 + l²)) / 2. It is evaluated in an equivalent form that has
    no cancellation for small or large l.

    Args:
        ratio: l = 2 sigma² / (1 - 2 mu), of any shape.

    Returns:
        m, between `_MIN_EDGE_MEAN` and 1 / 2, with the shape of `ratio`.
    """
    return (ratio / (1 + ratio + ratio.hypot(torch.ones_like(ratio)))).clamp(min=_MIN_EDGE_MEAN)


def sample_edges(
    edge_mean: Tensor,
    transform_mean: Tensor,
    transform_std: Tensor,
    edge_noise: Tensor,
    transform_noise: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sample the edge weights of both graphs by reparameterisation. All shapes are the same.

    Args:
        edge_mean: The mean m of each Binomial edge.
        transform_mean: The mean of each edge's Gaussian transform.
        transform_std: The standard deviation of each edge's Gaussian transform.
        edge_noise: Standard normal noise for the summary graph, or 0 in evaluation.
        transform_noise: Standard normal noise for the transform, or 0 in evaluation.

    Returns:
        The edge weights of the summary graph, and those of the task-specific graph.
    """
    summary_edges = softplus(edge_mean + (edge_mean * (1 - edge_mean)).sqrt() * edge_noise)
    transforms = (
        summary_edges * transform_mean + summary_edges.sqrt() * transform_std * transform_noise
    )
    return summary_edges, summary_edges * transforms


def compute_poisson_kl(mean: Tensor, prior_mean: Tensor) -> Tensor:
    """Return the KL divergence between Binomials with these means, in the Poisson limit."""
    return (mean * (mean / prior_mean).log() - mean + prior_mean).clamp(min=0)


def compute_paper_kl(mean: Tensor, prior_mean: Tensor) -> Tensor:
    """Return the authors' closed form of that divergence, which can be negative."""
    ratio = (1 - mean + mean**2 / 2) / (1 - prior_mean + prior_mean**2 / 2)
    return mean * (mean / prior_mean).log() + (1 - mean) * ratio.log()
