"""The recurrent relational network (Palm et al. 2018), over an utterance and its history."""

from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.scorers.interface import ScorerOutput
from fsa_train.scorers.layers import check_sizes, make_mlp
from fsa_train.scorers.relational import Relational


class Rrn(Relational):
    """An SRU scorer with a recurrent relational network (Palm et al. 2018) over its history.

    The current utterance and the earlier ones are the nodes of a complete graph, and exchange
    messages. The final state of the current utterance's node is an input at every frame.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        steps: The number of message-passing steps.
        history: The number of earlier utterances that are nodes, in addition to the current one.
        node_width: The size of the node vectors, the edge vectors and the graph embedding.
        depth: The number of recurrent layers.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.
    """

    def __init__(self, input_dim: int, num_classes: int, steps: int = 3, **options: Any) -> None:
        super().__init__(input_dim, num_classes, **options)
        check_sizes(steps=steps)
        self.steps = steps
        node_width = self.node_width
        self.message = make_mlp(2 * node_width, node_width, node_width)
        self.merge = make_mlp(2 * node_width, node_width, node_width)
        self.cell = nn.LSTMCell(node_width, node_width)

    def embed_history(self, nodes: Tensor, node_mask: Tensor) -> ScorerOutput:
        """Return the (B, node_width) final state of the current utterance's node as `scores`."""
        return ScorerOutput(self.run_message_passing(nodes, node_mask)[:, -1], node_mask)

    def run_message_passing(self, nodes: Tensor, node_mask: Tensor) -> Tensor:
        """Update each node's state `steps` times from the messages of all other nodes.

        Args:
            nodes: (B, N, node_width) vectors of N utterances, which are also the initial states.
            node_mask: (B, N) true for the utterances that exist. The others send no messages.

        Returns:
            (B, N, node_width) final states.
        """
        is_off_diagonal = ~torch.eye(nodes.shape[1], dtype=torch.bool, device=nodes.device)
        # Axis 1 is the sender, and axis 2 is the receiver.
        edge_mask = (node_mask[:, :, None] & is_off_diagonal)[..., None]
        hidden_state = nodes.flatten(0, 1)
        cell_state = torch.zeros_like(hidden_state)
        for _ in range(self.steps):
            node_states = hidden_state.view_as(nodes)
            senders, receivers = torch.broadcast_tensors(
                node_states[:, :, None], node_states[:, None]
            )
            messages = self.message(torch.cat([senders, receivers], -1))
            message_sums = messages.where(edge_mask, 0).sum(1)
            cell_inputs = self.merge(torch.cat([message_sums, nodes], -1)).flatten(0, 1)
            hidden_state, cell_state = self.cell(cell_inputs, (hidden_state, cell_state))
        return hidden_state.view_as(nodes)
