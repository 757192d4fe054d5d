"""The base class of the scorers that model relations between utterances: RRN and RTN.

The current utterance and each utterance of its history are the nodes of a graph. In shapes, N is
the number of nodes, of which the current utterance is the last.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.common.transfers import read_lengths, upload_tensor
from fsa_train.scorers.interface import Context, ScorerOutput, make_frame_mask
from fsa_train.scorers.layers import check_sizes, make_mlp, promote_to_float32
from fsa_train.scorers.sru import Sru
from fsa_train.scorers.sru_layer import SruLayer

_CPU_BUCKET_COUNT = 4
_NORM_MOMENTUM = 0.1
_NORM_EPSILON = 1e-4


class Relational(Sru):
    """An SRU scorer whose input at every frame includes an embedding of the graph of utterances.

    A node vector is computed from an utterance by an SRU layer, max pooling over frames,
    normalisation and an MLP. A subclass computes the embedding from these in `embed_history`.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        history: The number of earlier utterances that are nodes, in addition to the current one.
        node_width: The size of the node vectors, the edge vectors and the graph embedding.
        **options: The options of `Sru`.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        history: int = 9,
        node_width: int = 128,
        **options: Any,
    ) -> None:
        super().__init__(input_dim, num_classes, **options)
        check_sizes(history=history, node_width=node_width)
        self.history = history
        self.node_width = node_width
        self.node_input = nn.Linear(self.input.in_features, node_width)
        self.node_layer = SruLayer(node_width, node_width, normalize=True)
        self.node_output = nn.Sequential(*make_mlp(node_width, node_width, node_width), nn.ReLU())
        self.node_norm = _RunningNorm(node_width)
        self.embedding_input = nn.Linear(node_width, self.width, bias=False)
        # An untrained embedding is only noise. With nonzero initial weights, training would
        # suppress the graph permanently.
        nn.init.zeros_(self.embedding_input.weight)

    def embed_history(self, nodes: Tensor, node_mask: Tensor) -> ScorerOutput:
        """Compute the embedding of each utterance's graph.

        Args:
            nodes: (B, N, node_width) node vectors, with the current utterance last.
            node_mask: (B, N) true for the utterances that exist.

        Returns:
            The (B, node_width) embeddings as `scores`, with any diagnostics and any (B,) losses per
            frame. Its `lengths` are not used.
        """
        raise NotImplementedError

    def run_recurrent_layers(
        self, hidden: Tensor, lengths: Tensor, spliced_frames: Tensor, context: Context | None
    ) -> ScorerOutput:
        """Add the graph's embedding to every frame of `hidden`, and apply the SRU layers."""
        current_node = self._pool_frames(spliced_frames, lengths)
        history_lengths = None if context is None else read_lengths(context.lengths)
        if context is not None and history_lengths is not None and history_lengths.any():
            history_mask = context.lengths > 0
            # A boolean index would take a host read, so the indices are found on the host.
            rows, columns = upload_tensor(history_lengths.nonzero(), hidden.device).T
            history_nodes = current_node.new_zeros(*history_mask.shape, self.node_width)
            history_nodes[rows, columns] = self._pool_history(
                context.inputs[rows, columns], history_lengths[history_lengths > 0]
            )
        else:
            history_nodes = current_node.new_zeros(len(current_node), self.history, self.node_width)
            history_mask = torch.zeros_like(history_nodes[..., 0], dtype=torch.bool)
        nodes = torch.cat([history_nodes, current_node[:, None]], 1)
        nodes = self.node_output(self.node_norm(nodes))
        node_mask = nn.functional.pad(history_mask, (0, 1), value=True)
        graph_output = self.embed_history(nodes, node_mask)
        # This equals one linear layer on the concatenation of each frame and the embedding.
        hidden = hidden + self.embedding_input(graph_output.scores)[:, None]
        losses = {name: frame_loss * lengths for name, frame_loss in graph_output.losses.items()}
        hidden = super().run_recurrent_layers(hidden, lengths, spliced_frames, context).scores
        return ScorerOutput(hidden, lengths, losses, graph_output.diagnostics)

    def _pool_history(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Map (U, T, F) features with (U,) lengths on the CPU to (U, node_width) vectors."""
        # The lengths vary widely, so on the CPU they are bucketed to reduce the padding.
        sorted_lengths, order = lengths.sort(descending=True, stable=True)
        order = upload_tensor(order, inputs.device)
        lengths = upload_tensor(lengths, inputs.device)
        buckets = order.chunk(_CPU_BUCKET_COUNT if inputs.is_cpu else 1)
        max_lengths = sorted_lengths[:: len(buckets[0])].tolist()
        bucket_nodes = [
            self._pool_frames(*self.splice_frames(inputs[indices, :max_length], lengths[indices]))
            for indices, max_length in zip(buckets, max_lengths, strict=True)
        ]
        return torch.cat(bucket_nodes)[order.argsort()]

    def _pool_frames(self, spliced_frames: Tensor, lengths: Tensor) -> Tensor:
        """Return the (B, node_width) maxima over frames of the node SRU layer's outputs."""
        hidden = self.node_layer(self.node_input(spliced_frames), lengths)
        is_padding = ~make_frame_mask(lengths.clamp(min=1), hidden.shape[1])[..., None]
        return promote_to_float32(hidden.masked_fill(is_padding, -torch.inf).max(1).values)


class _RunningNorm(nn.Module):
    """Mean and variance normalisation by running statistics.

    Maxima over frames differ little between utterances, so without normalisation all nodes would be
    nearly equal. Unlike batch normalisation, this uses only the statistics of earlier batches, also
    in training, so that an utterance's result does not depend on the rest of its batch.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.stack([torch.zeros(width), torch.ones(width)]))

    def forward(self, nodes: Tensor) -> Tensor:
        """Normalise the (B, N, width) nodes. In training, also update the statistics."""
        mean, variance = self.moments.clone()
        if self.training:
            current_node = nodes[:, -1].detach()  # This is the only node that always exists.
            batch_variance = (current_node - mean).square().mean(0)
            batch_moments = torch.stack([current_node.mean(0), batch_variance])
            finite_moments = batch_moments.where(batch_moments.isfinite(), self.moments)
            self.moments.lerp_(finite_moments, _NORM_MOMENTUM)
        return (nodes - mean) * (variance + _NORM_EPSILON).rsqrt()
