"""The `[train]` and `[gmm]` tables of a recipe."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsa_train.common.settings import AbsolutePath, Settings


class TrainSettings(Settings):
    """The settings of one phase of training.

    Attributes:
        num_epochs: The number of passes over the training split.
        init: A run directory whose model supplies the initial weights.
        optimizer: The optimizer of a network.
        optimizer_options: Further keyword arguments of the optimizer's class.
        schedule: How the learning rate falls after the warm-up.
        learning_rate: The peak learning rate. If it is None, the recipe chooses one.
        warmup: The fraction of training over which the learning rate rises to its peak.
        weight_decay: The weight decay, for parameters with more than one dimension.
        max_gradient_norm: The norm to which the gradient of the loss per frame is clipped.
        precision: The scorer's precision in training. "auto" is bfloat16 if the hardware has it.
        average: The maximum number of final epochs whose weights are averaged.
        keep_best: Whether a phase that increases the word errors on dev is discarded.
        checkpoint_seconds: The wall-clock time between checkpoints within an epoch.
    """

    num_epochs: NonNegativeInt = 20
    init: AbsolutePath | None = None
    optimizer: Literal["adamw", "muon", "adafactor", "nadam", "radam", "rmsprop", "sgd"] = "adamw"
    optimizer_options: dict[str, Any] = Field(default_factory=dict)
    schedule: Literal["cosine", "linear", "trapezoid", "constant"] = "cosine"
    learning_rate: PositiveFloat | None = None
    warmup: float = Field(0.1, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.1
    max_gradient_norm: PositiveFloat = 1.0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    average: PositiveInt = 5
    keep_best: bool = True
    checkpoint_seconds: NonNegativeFloat = 60.0


class GmmSettings(Settings):
    """The constants of the GMM updates.

    Attributes:
        e: Extended Baum-Welch's E. Each Gaussian's smoothing constant is at least E times its
            denominator count.
        i_smoothing: The frames of prior statistics that are added to each Gaussian's numerator.
        weight_tau: The frames that are added to each class's numerator counts in the weight
            update, in proportion to the current weights.
        map_tau: The frames from the initial model that MAP adaptation adds, or 0 to disable it.
    """

    e: PositiveFloat = 2.0
    i_smoothing: NonNegativeFloat = 50.0
    weight_tau: NonNegativeFloat = 10.0
    map_tau: NonNegativeFloat = 0.0
