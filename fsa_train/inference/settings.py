"""The `[decode]` table of a recipe."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fsa_train.common.settings import AbsolutePath, Settings


class DecodeSettings(Settings):
    """The decoding graph, the beams, and the grid of weights that is tuned on the dev set.

    Attributes:
        lm: An ARPA file. By default, an n-gram is estimated from the training transcripts.
        lm_scales: The weights of the graph's scores to try.
        word_penalties: The costs of a word to try, in nats.
        open_vocabulary: Whether character or piece units may form words that the LM lacks.
        unknown_cost: The cost of such a word, in nats. By default, it is tuned.
        search_beam: The beam that prunes the active states of each frame, in nats.
        output_beam: The beam that prunes the lattice, in nats.
        max_active: The maximum number of active states per frame.
        method: The decision rule that selects a hypothesis from a lattice. With "auto", it is the
            one with fewer errors on the dev set.
        adaptation: Whether decoding adapts the scorer to each speaker. With "auto", it does if that
            reduces the errors on the dev set.
    """

    lm: AbsolutePath | None = None
    lm_scales: list[PositiveFloat] = Field([0.5, 0.75, 1.0, 1.5, 2.0], min_length=1)
    word_penalties: list[float] = Field([-2.0, -1.0, 0.0, 1.0, 2.0, 4.0], min_length=1)
    open_vocabulary: bool = True
    unknown_cost: float | None = None
    search_beam: PositiveFloat = 20.0
    output_beam: PositiveFloat = 8.0
    max_active: PositiveInt = 10000
    method: Literal["auto", "best-path", "consensus"] = "auto"
    adaptation: Literal["auto", "on", "off"] = "auto"
