"""The phases of training.

A phase trains with one objective for a number of epochs, starting from the model of the previous
phase. The `[[pretrain]]` tables describe the earlier phases, and `[objective]` and `[train]` the
last one.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lhotse import fix_random_seed
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.settings import AugmentSettings
from fsa_train.graphs.lang import Lang
from fsa_train.inference.recognizer import DECODING_BATCH_SECONDS, ModelConfig, Weights
from fsa_train.objectives.loss import SequenceLoss
from fsa_train.objectives.registry import (
    LATTICE_OBJECTIVES,
    find_objectives,
    requires_pretrained_model,
)
from fsa_train.recipe.config import Config, PhaseSettings
from fsa_train.scorers.gmm import Gmm
from fsa_train.scorers.interface import Scorer
from fsa_train.scorers.registry import find_scorer
from fsa_train.train.checkpoints import Checkpoints
from fsa_train.train.gmm_trainer import GmmTrainer, get_gmm_parameters, initialize_flat_start
from fsa_train.train.gradient_trainer import GradientTrainer
from fsa_train.train.settings import TrainSettings
from fsa_train.train.trainer import Trainer

log = logging.getLogger(__name__)

# The default objective of a network under the CTC topology. With mmi alone, the scores are
# meaningful only in combination with a graph, and the greedy output is unusable.
_DEFAULT_CTC_OBJECTIVE = {"mmi": 1.0, "ml": 0.2}
# The default learning rate is multiplied by this in a phase that starts from a trained model.
_FINE_TUNING_RATE_FACTOR = 0.1
# If a pretraining phase is added by default, the last phase gets train.num_epochs divided by this.
_FINE_TUNING_EPOCH_DIVISOR = 4
# The difference between the seeds that consecutive phases shuffle their batches with.
_PHASE_SEED_STRIDE = 7919


def resolve_phases(config: Config, scorer_class: type[Scorer], topology: str) -> Config:
    """Fill in the default objective, any default pretraining phase, and every learning rate.

    Args:
        config: The run's settings.
        scorer_class: The class of the run's scorer.
        topology: The topology of the run's Lang.

    Returns:
        The settings with explicit values for `objective`, `pretrain` and `train`.

    Raises:
        InputError: If an objective or one of its options is unknown, or a phase would train a
            network with `ml` alone under a topology that has no blank.
    """
    is_gmm = issubclass(scorer_class, Gmm)
    objective = config.objective
    if "name" not in objective.model_fields_set and topology == "ctc" and not is_gmm:
        objective = objective.model_copy(update={"name": dict(_DEFAULT_CTC_OBJECTIVE)})
    terms = find_objectives(objective.name, objective.model_extra or {})

    train_settings = config.train
    pretrain_phases = config.pretrain or []
    initial_rate = scorer_class.learning_rate
    is_pretrained = train_settings.init is not None or scorer_class.is_pretrained
    if config.pretrain is None and train_settings.num_epochs and not is_pretrained:
        requires_pretraining = (
            objective.name != "ml" if is_gmm else requires_pretrained_model(terms)
        )
        if requires_pretraining:
            # The added phase takes over the epochs and the learning rate of `[train]`.
            num_epochs = train_settings.num_epochs
            initial_rate = train_settings.learning_rate or initial_rate
            pretrain_objective = "ml" if is_gmm else "mmi"
            pretrain_phases = [PhaseSettings(objective=pretrain_objective, num_epochs=num_epochs)]
            fine_tuning_epochs = math.ceil(num_epochs / _FINE_TUNING_EPOCH_DIVISOR)
            train_settings = train_settings.model_copy(
                update={"num_epochs": fine_tuning_epochs, "learning_rate": None}
            )
    for phase in pretrain_phases:
        find_objectives(phase.objective, phase.options)  # This validates the names and options.

    # Formatting removes the product's rounding error, which would appear in config.toml.
    fine_tuning_rate = float(f"{initial_rate * _FINE_TUNING_RATE_FACTOR:g}")
    phase_tables: list[PhaseSettings | TrainSettings] = [*pretrain_phases, train_settings]
    for index, table in enumerate(phase_tables):
        default_rate = fine_tuning_rate if index > 0 or train_settings.init else initial_rate
        learning_rate = table.learning_rate or default_rate
        phase_tables[index] = table.model_copy(update={"learning_rate": learning_rate})
    config = config.model_copy(
        update={"objective": objective, "pretrain": phase_tables[:-1], "train": phase_tables[-1]}
    )
    if topology != "ctc" and not is_gmm:
        _check_no_ml_only_phase(config, topology)
    return config


def _check_no_ml_only_phase(config: Config, topology: str) -> None:
    for phase in list_phases(config):
        weights = {phase.objective: 1.0} if isinstance(phase.objective, str) else phase.objective
        if [name for name, weight in weights.items() if weight] == ["ml"]:
            raise InputError(
                f"the objective ml alone cannot train a network under lang.topology = {topology}, "
                "where one class would take nearly every frame. Use mmi, or lang.topology = ctc"
            )


class Phase(NamedTuple):
    """One phase of training.

    Attributes:
        objective: The name of an objective, or several names with their weights.
        options: The options of the objectives.
        settings: The `[train]` table, with this phase's epochs and learning rate.
        directory: The phase's subdirectory of `checkpoints/` and of `tensorboard/`. It is "" for
            the last phase.
    """

    objective: str | dict[str, float]
    options: dict[str, Any]
    settings: TrainSettings
    directory: str

    def __str__(self) -> str:
        """Return the objective as a formula, such as "1 mmi + 0.2 ml"."""
        if isinstance(self.objective, str):
            return self.objective
        return " + ".join(f"{weight:g} {name}" for name, weight in self.objective.items())

    def uses_lattices(self) -> bool:
        """Return whether the objective includes a built-in one that generates lattices."""
        names = [self.objective] if isinstance(self.objective, str) else self.objective
        return not LATTICE_OBJECTIVES.isdisjoint(names)

    def get_checkpoints(self, run_directory: Path) -> Checkpoints:
        """Return this phase's checkpoints in `run_directory`."""
        return Checkpoints(run_directory / "checkpoints" / self.directory)

    def get_tensorboard_directory(self, run_directory: Path) -> Path:
        """Return the directory of this phase's TensorBoard event files in `run_directory`."""
        return run_directory / "tensorboard" / self.directory


def list_phases(config: Config) -> list[Phase]:
    """Return in order the phases of the resolved `config` that have at least one epoch."""
    phases = []
    for number, table in enumerate(config.pretrain or [], 1):
        changes = table.model_dump(include={"num_epochs", "learning_rate"})
        settings = config.train.model_copy(update=changes)
        phases.append(Phase(table.objective, table.options, settings, f"pretrain-{number}"))
    phases.append(
        Phase(config.objective.name, config.objective.model_extra or {}, config.train, "")
    )
    return [phase for phase in phases if phase.settings.num_epochs]


def _load_phase_result(
    phase: Phase, run_directory: Path, average: bool
) -> tuple[Weights, dict[str, Tensor]]:
    """Load the model that a finished phase produced.

    Args:
        phase: The phase.
        run_directory: The directory that contains `checkpoints/`.
        average: Whether to average the last `train.average` epochs, or to take only the last one.

    Returns:
        The model's weights, and the state_dict of the objective.

    Raises:
        InputError: If the checkpoint of the last epoch is missing.
    """
    checkpoints = phase.get_checkpoints(run_directory)
    last_epoch = phase.settings.num_epochs
    if not checkpoints.get_epoch_path(last_epoch).exists():
        raise InputError(f"{checkpoints.get_epoch_path(last_epoch)} is missing: run from --stage 3")
    epoch_count = phase.settings.average if average else 1
    # The weights of the first half of training are too far from the last to be averaged with them.
    first_epoch = max(last_epoch - epoch_count, last_epoch // 2) + 1
    tensors = checkpoints.average_epochs(range(first_epoch, last_epoch + 1))

    def select_tensors(prefix: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }

    return Weights(select_tensors("scorer."), tensors["log_priors"]), select_tensors("loss.")


@dataclass(frozen=True)
class TrainingJob:
    """The training of one model through all its phases.

    Attributes:
        config: The resolved settings.
        directory: The directory that receives `checkpoints/` and `tensorboard/`.
        lang: The Lang that compiles the objectives' graphs.
        model_config: The configuration of the scorer.
        device: The device of this rank.
        default_options: The objectives' options in any phase that does not give them.
    """

    config: Config
    directory: Path
    lang: Lang
    model_config: ModelConfig
    device: torch.device
    default_options: dict[str, Any] = field(default_factory=dict)

    def load_phase_result(self, phase: Phase) -> tuple[Weights, dict[str, Tensor]]:
        """Return a finished phase's weights, averaged unless a GMM's, and its objective's state."""
        scorer_class, _ = find_scorer(self.model_config.scorer, {})
        return _load_phase_result(phase, self.directory, average=not issubclass(scorer_class, Gmm))

    def train_model(
        self,
        initial_weights: Weights | None,
        train_split: CorpusSplit,
        dev_split: CorpusSplit,
        load_result: Callable[[int], Weights] | None = None,
    ) -> Weights:
        """Run every phase, resuming from any checkpoints. There must be at least one phase.

        Args:
            initial_weights: The weights to start from. If None, a network is initialized randomly,
                and a GMM gets a flat start.
            train_split: The training utterances.
            dev_split: The utterances that the dev loss is computed on.
            load_result: Maps a number of finished phases to the weights that the next one starts
                from. By default, they are the last phase's.

        Returns:
            The weights after the last phase.
        """
        config = self.config
        fix_random_seed(config.seed)
        scorer, feature_extractor = self.model_config.build_model(initial_weights)
        parameter_count = sum(parameter.numel() for parameter in scorer.parameters())
        log.info("%s: %d parameters, on %s", self.model_config.scorer, parameter_count, self.device)
        is_gmm = isinstance(scorer, Gmm)

        def make_train_dataset(augment: AugmentSettings | None) -> SpeechDataset:
            data = config.data
            return SpeechDataset(
                train_split, feature_extractor, scorer, data.max_duration, augment, data.num_workers
            )

        dev_dataset = SpeechDataset(dev_split, feature_extractor, scorer, DECODING_BATCH_SECONDS)
        if initial_weights is None:
            log_priors = torch.zeros(self.lang.num_classes)
        else:
            log_priors = initial_weights.log_priors
        map_prior = None
        if isinstance(scorer, Gmm):
            if initial_weights is None:
                initialize_flat_start(scorer, make_train_dataset(None).load_longest_first())
            elif config.gmm.map_tau:
                map_prior = get_gmm_parameters(scorer.to(self.device))

        for index, phase in enumerate(list_phases(config)):
            if index and load_result:
                state_dict, log_priors = load_result(index)
                scorer.load_state_dict(state_dict)
            log.info("training with %s", phase)
            fix_random_seed(config.seed + index)
            loss = SequenceLoss(self.lang, phase.objective, **self.default_options | phase.options)
            trainer_arguments = (scorer, log_priors, loss, phase.settings, self.device)
            trainer: Trainer
            if is_gmm:
                trainer = GmmTrainer(
                    *trainer_arguments,
                    gmm=config.gmm,
                    maximum_likelihood=phase.objective == "ml",
                    prior=map_prior,
                    splits_gaussians=initial_weights is None and index == 0,
                )
            else:
                trainer = GradientTrainer(*trainer_arguments)
            augment = config.augment
            if loss.lattice_options.store_lattices and phase.uses_lattices():
                # A stored lattice fits only the number of frames that it was generated with.
                augment = augment.model_copy(update={"time_stretch": 0.0})
            trainer.train_epochs(
                make_train_dataset(None if is_gmm else augment),
                dev_dataset,
                config.seed + _PHASE_SEED_STRIDE * index,
                phase.get_checkpoints(self.directory),
                phase.get_tensorboard_directory(self.directory),
            )
            weights, _ = self.load_phase_result(phase)
            scorer.load_state_dict(weights.state_dict)
            log_priors = weights.log_priors
        return weights
