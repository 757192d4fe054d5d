"""The experts of a mixture scorer.

The experts are either the models of earlier runs, or are trained here: first one seed model on the
whole corpus, and then one copy of it on each domain. A domain is a subset of the utterances, given
by a corpus field or by a group of speakers.
"""

import logging
import math
import random
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lhotse import fix_random_seed

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.corpus.split import CorpusSplit, get_field, get_original_id
from fsa_train.graphs.lang import Lang
from fsa_train.inference.recognizer import ModelConfig, Weights, read_model
from fsa_train.recipe.config import Config, ObjectiveSettings
from fsa_train.recipe.phases import TrainingJob, list_phases
from fsa_train.scorers.mixture import Mixture

log = logging.getLogger(__name__)

_MAX_EXPERTS = 32
_EXPERT_RATE_FACTOR = 0.3  # The ratio of an expert's learning rate to that of the seed model.


def add_expert_options(
    model_config: ModelConfig, config: Config, train_split: CorpusSplit
) -> ModelConfig:
    """Complete a mixture's options with its experts' architecture and domain names.

    Args:
        model_config: The mixture's configuration, with the options that the user gave.
        config: The run's settings. The options come from the model of `train.init` if that is set,
            else from the models of `experts.runs`, else from the domains of `train_split`.
        train_split: The training utterances.

    Raises:
        InputError: If the experts are incompatible, a requested domain has no utterances, or there
            are too few or too many experts.
    """
    requested_domains = model_config.options["domains"]
    if config.train.init:
        stored_options = read_model(config.train.init).config.options
        keys = ("expert", "expert_options", "domains")
        options = {key: stored_options[key] for key in keys if key in stored_options}
    elif config.experts.runs:
        options = _read_expert_options(model_config, config.experts.runs)
    else:
        corpus_domains = set(_list_utterance_domains(train_split, config)) - {None}
        if missing_domains := [name for name in requested_domains if name not in corpus_domains]:
            raise InputError(
                f"scorer.domains: no training utterance has the domain "
                f"{format_name_list(missing_domains)}"
            )
        options = {"domains": requested_domains or sorted(corpus_domains)}
    # There are no domains if train.init is not a mixture, which load_initial_weights reports.
    if "domains" in options and not 2 <= len(options["domains"]) <= _MAX_EXPERTS:
        raise InputError(
            f"a mixture needs 2 to {_MAX_EXPERTS} domains or experts.runs, "
            f"not {len(options['domains'])}"
        )
    return model_config._replace(options=model_config.options | options)


def _read_expert_options(mixture_config: ModelConfig, runs: list[Path]) -> dict[str, Any]:
    """Check that the models of `runs` can be mixed, and return the options that describe them."""
    expected_config = read_model(runs[0]).config._replace(
        sampling_rate=mixture_config.sampling_rate,
        num_bins=mixture_config.num_bins,
        normalization=mixture_config.normalization,
    )
    expected_classes = Lang.load(runs[0] / "lang").classes.to_str()
    for run in runs:
        if (
            read_model(run).config != expected_config
            or Lang.load(run / "lang").classes.to_str() != expected_classes
        ):
            raise InputError(
                f"{run}: all experts must have one scorer with the same options and classes, "
                "and this run's feature settings. Initialize them from one model, with train.init"
            )
    domains = mixture_config.options["domains"]
    if len(domains) not in (0, len(runs)):
        raise InputError(
            f"scorer.domains has {len(domains)} names, but experts.runs has {len(runs)} runs"
        )
    return {
        "expert": expected_config.scorer,
        "expert_options": expected_config.options,
        "domains": domains or [run.name for run in runs],
    }


def _list_utterance_domains(split: CorpusSplit, config: Config) -> list[str | None]:
    """Return each utterance's value of `experts.field`, or its speaker group if none has one."""
    settings = config.experts
    domains = [get_field(cut, settings.field) for cut in split]
    if any(domains):
        return domains
    if settings.field != "domain":
        raise InputError(f"no training utterance has the field {settings.field!r} (experts.field)")
    speakers = [get_field(cut, "speaker") or get_original_id(cut) for cut in split]
    # Assigning the speakers round-robin, the most frequent first, balances the groups' sizes.
    utterance_counts = Counter(speakers)
    ranking = sorted(utterance_counts, key=lambda speaker: (-utterance_counts[speaker], speaker))
    group_numbers = {speaker: index % settings.count + 1 for index, speaker in enumerate(ranking)}
    return [f"speakers {group_numbers[speaker]}" for speaker in speakers]


def build_mixture(job: TrainingJob, train_split: CorpusSplit, dev_split: CorpusSplit) -> Weights:
    """Return the weights of a mixture with trained experts and an untrained gating network.

    Args:
        job: The job that will train the mixture.
        train_split: The utterances that the experts are trained on, unless `experts.runs` is set.
        dev_split: The utterances that their dev loss is computed on.
    """
    config = job.config
    if config.experts.runs:
        expert_weights = [read_model(run).weights for run in config.experts.runs]
    else:
        expert_weights = _train_experts(job, train_split, dev_split)
    fix_random_seed(config.seed)
    mixture, _ = job.model_config.build_model()
    assert isinstance(mixture, Mixture)
    mixture.load_experts([weights.state_dict for weights in expert_weights])
    return Weights(mixture.state_dict(), torch.zeros(job.lang.num_classes))


def _train_experts(
    job: TrainingJob, train_split: CorpusSplit, dev_split: CorpusSplit
) -> list[Weights]:
    """Train one expert per domain. All start from one seed model, so their hidden units match."""
    config = job.config
    options = job.model_config.options
    first_phase = list_phases(config)[0]
    expert_config = job.model_config._replace(
        scorer=options["expert"], options=options.get("expert_options", {})
    )

    def make_job(name: str, num_epochs: int, learning_rate: float) -> TrainingJob:
        """Return a job with only the first phase's objective, which writes to `experts/NAME`."""
        changes = {
            "pretrain": [],
            "objective": ObjectiveSettings(name=first_phase.objective, **first_phase.options),
            "train": first_phase.settings.model_copy(
                update={"num_epochs": num_epochs, "learning_rate": learning_rate}
            ),
        }
        directory = job.directory / "experts" / name
        job_config = config.model_copy(update=changes)
        return TrainingJob(job_config, directory, job.lang, expert_config, job.device)

    log.info("training the seed model of the experts")
    seed_epochs = config.experts.seed_epochs or first_phase.settings.num_epochs
    seed_job = make_job("seed", seed_epochs, config.experts.learning_rate)
    seed_weights = seed_job.train_model(None, train_split, dev_split)

    expert_epochs = config.experts.num_epochs or math.ceil(seed_epochs / 2)
    expert_rate = _EXPERT_RATE_FACTOR * config.experts.learning_rate
    utterance_domains = _list_utterance_domains(train_split, config)
    expert_weights = []
    for number, domain in enumerate(options["domains"], 1):
        domain_split = train_split.select_utterances(name == domain for name in utterance_domains)
        log.info("training the expert for %s on %d utterances", domain, len(domain_split))
        expert_job = make_job(str(number), expert_epochs, expert_rate)
        expert_weights.append(expert_job.train_model(seed_weights, domain_split, dev_split))
    return expert_weights


def select_gating_data(train_split: CorpusSplit, config: Config) -> CorpusSplit:
    """Return the random fraction `experts.share` of the utterances, to train the gating network."""
    utterance_count = max(1, round(config.experts.share * len(train_split)))
    all_indices = range(len(train_split))
    selected_indices = set(random.Random(config.seed).sample(all_indices, utterance_count))
    log.info("training the gating network on %d utterances", utterance_count)
    return train_split.select_utterances(index in selected_indices for index in all_indices)
