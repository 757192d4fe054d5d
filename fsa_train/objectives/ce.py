"""Frame-level cross-entropy, for a classic hybrid model or as a regularizer."""

import torch
from torch import Tensor, nn

from fsa_train.graphs.lang import Lang
from fsa_train.objectives.batch import Batch


class CrossEntropy(nn.Module):
    """The cross-entropy between the alignment and the softmax of the scores, summed over frames.

    In training mode it also counts the target classes, to estimate the priors for decoding.

    Args:
        soft: Whether the targets are the numerator's posteriors, instead of its best path.
        prior_scale: The factor on `log_priors`.

    Attributes:
        counts: (C,) 1 plus the number of training frames of each class.
    """

    counts: Tensor

    def __init__(self, soft: bool = False, prior_scale: float = 1.0) -> None:
        super().__init__()
        self.soft = soft
        self.prior_scale = prior_scale

    def prepare(self, lang: Lang) -> None:
        """Allocate `counts` for the classes of `lang`."""
        self.register_buffer("counts", torch.ones(lang.num_classes))

    @property
    def log_priors(self) -> Tensor:
        """(C,) the scaled log-priors of the classes, which decoding subtracts from the scores."""
        return self.prior_scale * (self.counts / self.counts.sum()).log()

    def forward(self, batch: Batch) -> Tensor:
        """Return the (B,) losses of `batch`, in nats."""
        mask = batch.mask[..., None]
        targets = batch.frame_accuracy("classes", "plain", self.soft) * mask
        if self.training:
            self.counts += targets.nansum((0, 1)).to(self.counts)
        log_probs = batch.scores.where(mask, 0).log_softmax(-1)
        # A class with target 0 may have the score -inf, and their product would be NaN.
        return -(targets * log_probs.where(targets != 0, 0)).sum((1, 2))
