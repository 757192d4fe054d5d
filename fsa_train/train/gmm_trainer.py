"""Training of a `Gmm` with any objective, by accumulating statistics and updating once per epoch.

An occupancy is the posterior probability of a class at a frame. The gradient of a discriminative
objective with respect to the scores is the numerator occupancy minus the denominator occupancy, so
its positive part is used as the former and its negative part as the latter.

C is the number of classes, M the maximum number of Gaussians per class, and D the dimension of an
observation. `gmm_updates` defines the layout of statistics.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fsa_train.common import distributed
from fsa_train.data.batches import InputBatch, SpeechDataset
from fsa_train.engine.intersection import frame_posteriors
from fsa_train.scorers.gmm import Gmm
from fsa_train.scorers.interface import make_frame_mask
from fsa_train.train import gmm_updates
from fsa_train.train.gmm_statistics import (
    accumulate_statistics,
    get_gmm_parameters,
    set_gmm_parameters,
)
from fsa_train.train.gmm_updates import GmmParameters
from fsa_train.train.monophone_gmm import train_monophone_gmm
from fsa_train.train.settings import GmmSettings
from fsa_train.train.statistics import LossTotals, Scalar
from fsa_train.train.trainer import Trainer

# The number of Gaussians grows geometrically between these two fractions of the EM epochs.
_SPLITTING_START = 0.15
_SPLITTING_END = 0.75


@torch.no_grad()
def initialize_flat_start(gmm: Gmm, batches: Iterable[InputBatch]) -> None:
    """Set every class of `gmm` to the global mean and variance of all ranks' `batches`."""
    device = gmm.means.device
    parameters = get_gmm_parameters(gmm)
    global_statistics = torch.zeros_like(parameters.compute_moments()[0, 0])
    for batch in batches:
        observations = gmm.compute_observations(batch.inputs.to(device), batch.lengths)
        global_statistics += _compute_frame_statistics(observations, batch.lengths).sum(0)
    global_statistics = distributed.all_reduce_sum(global_statistics).to(device)
    statistics = global_statistics * parameters.weights[..., None]
    set_gmm_parameters(gmm, gmm_updates.maximize_likelihood(parameters, statistics, min_count=1))


def _compute_frame_statistics(observations: Tensor, lengths: Tensor) -> Tensor:
    """Return (N, 1 + 2 D) rows (1, x, x ** 2) for the N unpadded `observations` x in (B, T, D)."""
    frame_mask = make_frame_mask(lengths.to(observations.device), observations.shape[1])
    frames = observations[frame_mask].double()
    return torch.cat([torch.ones_like(frames[:, :1]), frames, frames**2], 1)


class GmmTrainer(Trainer):
    """Trains a `Gmm` by expectation maximisation (EM) or by Extended Baum-Welch (EBW).

    Any parameters of the loss are trained by Adam, after each batch.

    Args:
        arguments: The arguments of `Trainer`.
        gmm: The constants of the updates.
        maximum_likelihood: Whether to use EM instead of EBW.
        prior: The prior of maximum a posteriori (MAP) adaptation, or None for no adaptation.
        splits_gaussians: Whether the model is new, so that EM splits its Gaussians.
    """

    scorer: Gmm

    def __init__(
        self,
        *arguments: Any,
        gmm: GmmSettings,
        maximum_likelihood: bool,
        prior: GmmParameters | None,
        splits_gaussians: bool,
    ) -> None:
        super().__init__(*arguments)
        self._gmm_settings = gmm
        self._uses_em = maximum_likelihood
        self._prior = prior
        self._splits_gaussians = splits_gaussians
        loss_parameters = list(self.loss.parameters())
        if loss_parameters:
            self.optimizer = torch.optim.Adam(loss_parameters, self.settings.learning_rate or 0)

    def train_epochs(self, train_dataset: SpeechDataset, *arguments: Any, **options: Any) -> None:
        """See `Trainer.train_epochs`. A new model with trees starts as copies of monophones.

        That takes a few seconds, and saves the epochs in which a flat start finds its alignment.
        """
        lang = self.loss.lang
        if self._splits_gaussians and lang.has_trees and lang.topology == "hmm":
            _, max_gaussians, dimension = self.scorer.means.shape

            def copy_monophones() -> GmmParameters:
                monophone_gmm, classes = train_monophone_gmm(
                    train_dataset.split,
                    train_dataset.feature_extractor,
                    lang,
                    dimension // 3,
                    max_gaussians,
                )
                return GmmParameters(
                    *(tensor[classes] for tensor in get_gmm_parameters(monophone_gmm))
                )

            set_gmm_parameters(self.scorer, distributed.run_on_rank_zero(copy_monophones))
        super().train_epochs(train_dataset, *arguments, **options)

    def train_batch(
        self, batch: InputBatch, progress_fraction: float
    ) -> tuple[LossTotals, dict[str, Scalar]]:
        """Add the statistics of all ranks' batches to the epoch's. See `Trainer.train_batch`."""
        self.loss.zero_grad()
        totals, statistics = self._compute_batch_statistics(batch)
        totals = self.totals_reducer.sum_over_ranks(totals).to_host()
        statistics = distributed.all_reduce_sum(statistics)
        metrics = {
            "loss": sum(totals.compute_per_frame().values()),
            "occupancy": statistics[..., 0].sum().item(),
        }
        if totals.frame_count and math.isfinite(sum(metrics.values())):
            self.accumulators["statistics"] = self.accumulators.get("statistics", 0) + statistics
            if self.optimizer is not None:
                for parameter in self.loss.parameters():
                    gradient = parameter.grad
                    if gradient is None:
                        gradient = torch.zeros_like(parameter)
                    parameter.grad = distributed.all_reduce_sum(gradient).to(parameter)
                self.optimizer.step()
        return totals, dict(metrics)

    def _compute_batch_statistics(self, batch: InputBatch) -> tuple[LossTotals, Tensor]:
        """Return this rank's loss totals and its (K, C, M, 1 + 2 D) statistics.

        The first of the K sets is for maximum likelihood. EBW adds the numerator and denominator,
        and leaves the first at 0 if it has no I-smoothing. The statistics are not all finite if
        an occupancy is not.
        """
        gmm = self.scorer
        set_count = 1 if self._uses_em else 3
        shape = (set_count, *gmm.weights.shape, 1 + 2 * gmm.means.shape[2])
        zero_statistics = torch.zeros(shape, dtype=torch.float64, device=self.device)
        if not batch.ids:
            return LossTotals(), zero_statistics
        with torch.no_grad():
            output = batch.run_scorer(gmm, self.device)
        with torch.set_grad_enabled(not self._uses_em):
            output.scores.requires_grad_()
            loss, totals = self.compute_loss(batch, output)
        if not totals.frame_count:
            return totals, zero_statistics
        occupancy_sets = []
        if not self._uses_em:
            loss.backward()
            assert output.scores.grad is not None
            loss_gradient = output.scores.grad.div_(self.loss.acoustic_scale)
            occupancy_sets += [-loss_gradient, loss_gradient]
        if self._uses_em or self._gmm_settings.i_smoothing:
            numerator = self.loss.lang.numerator(batch.texts).to(self.device)
            log_likelihoods = output.scores.detach().div_(gmm.scale)  # The loss is done with them.
            occupancy_sets.insert(0, frame_posteriors(numerator, log_likelihoods, output.lengths))
        inputs = batch.inputs.to(self.device)
        statistics = accumulate_statistics(gmm, inputs, output.lengths, occupancy_sets)
        return totals, torch.cat([zero_statistics[len(statistics) :], statistics])

    def finish_epoch(self, epoch: int) -> None:
        """Update all Gaussians from the epoch's statistics.

        The scores are likelihoods, which contain no class priors, so no priors are learned.
        """
        statistics = self.accumulators.pop("statistics").to(self.device)
        ml_statistics = statistics[0]
        parameters = get_gmm_parameters(self.scorer)
        settings = self._gmm_settings
        adapted = None
        if self._prior is not None:
            adapted = gmm_updates.adapt_by_map(self._prior, ml_statistics, settings.map_tau)
        if self._uses_em:
            updated = adapted or gmm_updates.maximize_likelihood(parameters, ml_statistics)
            if self._splits_gaussians and epoch < self.settings.num_epochs:
                class_counts = ml_statistics[..., 0].sum(1)
                target_count = self._compute_target_gaussian_count(epoch)
                updated = gmm_updates.split_gaussians(updated, class_counts, target_count)
        else:
            numerator, denominator = statistics[1:]
            weight_counts = numerator[..., 0] + settings.weight_tau * parameters.weights
            prior_statistics = adapted.compute_moments() if adapted else ml_statistics
            smoothed_numerator = gmm_updates.apply_i_smoothing(
                numerator, prior_statistics, settings.i_smoothing
            )
            updated = gmm_updates.update_by_extended_baum_welch(
                parameters, smoothed_numerator, denominator, weight_counts, settings.e
            )
        set_gmm_parameters(self.scorer, updated)

    def _compute_target_gaussian_count(self, epoch: int) -> int:
        """Return the number of Gaussians per class to split to after `epoch`."""
        epoch_fraction = epoch / self.settings.num_epochs
        growth = (epoch_fraction - _SPLITTING_START) / (_SPLITTING_END - _SPLITTING_START)
        max_gaussians = self.scorer.weights.shape[1]
        return round(max_gaussians ** min(max(growth, 0), 1))
