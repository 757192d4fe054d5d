"""Train an expert for each of four domains, and every mixture of those experts.

The models are tested on those four seen domains, and on four unseen ones. An RIR is a room impulse
response.
"""

import functools
from pathlib import Path

import degrade
import numpy as np
from degrade import Condition
from experiment import (
    SPLITS,
    CorpusRow,
    Experiment,
    PathFlag,
    format_improvement_probability,
    format_wer_with_interval,
    merge_utterance_copies,
    read_run_log,
    read_test_errors,
    run_experiment,
)

from fsa_train.evaluation.wer import WordErrors

SEEN_DOMAINS = ["noise", "room", "telephone", "opus"]
UNSEEN_DOMAINS = ["new-noise", "new-room", "narrow", "gsm"]
ALL_DOMAINS = SEEN_DOMAINS + UNSEEN_DOMAINS
SNRS = (0, 5, 10)  # in dB
BASELINE = "radmm"

type ErrorsByDomain = dict[str, WordErrors]


def make_conditions(noise_directory: Path, rir_directory: Path, split: str) -> dict[str, Condition]:
    """Return the condition of each domain. Each split uses a different third of every noise."""
    noises = [
        np.array_split(samples, len(SPLITS))[SPLITS.index(split)]
        for samples in degrade.read_recordings(noise_directory, min_count=2)
    ]
    impulse_responses = degrade.read_recordings(rir_directory, min_count=2)
    return {
        "noise": degrade.make_noise_condition(noises[::2], SNRS),
        "room": degrade.make_reverberation_condition(impulse_responses[::2]),
        "telephone": degrade.make_codec_condition(300, 3400, "ULAW"),
        "opus": degrade.make_codec_condition(0, 4000, "OPUS", "OGG", compression_level=1),
        "new-noise": degrade.make_noise_condition(noises[1::2], SNRS),
        "new-room": degrade.make_reverberation_condition(impulse_responses[1::2]),
        "narrow": degrade.make_codec_condition(500, 2500, "ALAW"),
        "gsm": degrade.make_codec_condition(0, 4000, "GSM610"),
    }


def train_models(
    experiment: Experiment, noise_directory: Path, rir_directory: Path
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Train the seed model, the experts, one model on all seen domains, and the mixtures.

    Returns:
        The run directories of the experts by domain, and those of the other models, except for the
        seed model, by row title.
    """
    conditions = {split: make_conditions(noise_directory, rir_directory, split) for split in SPLITS}

    def make_rows(split: str, domains: list[str], audio_directory: Path) -> list[CorpusRow]:
        sessions = experiment.read_sessions(split)
        rows = []
        for domain in domains:
            condition = conditions[split][domain]
            rows += degrade.write_degraded_audio(
                sessions, domain, condition, audio_directory / split
            )
        return rows

    def make_corpus(split: str, domains: list[str]) -> Path:
        name = "-".join([split, *domains])
        return experiment.write_csv_corpus(name, functools.partial(make_rows, split, domains))

    mixture_overrides = dict(experiment.run_overrides)
    encoder_overrides = mixture_overrides.pop("encoder")
    seed_overrides = mixture_overrides.pop("seed")
    expert_overrides = mixture_overrides.pop("expert")
    gating_overrides = mixture_overrides.pop("switch")
    corpora = {
        "train": make_corpus("train", SEEN_DOMAINS),
        "dev": make_corpus("dev", SEEN_DOMAINS),
        "test": make_corpus("test", ALL_DOMAINS),
    }
    seed_corpora = corpora | {"train": experiment.corpora["train"]}
    seed_run = experiment.run_recipe("seed", seed_corpora, encoder_overrides, seed_overrides)
    adaptation_overrides = (encoder_overrides, expert_overrides, {"train": {"init": str(seed_run)}})
    expert_runs = {}
    for domain in SEEN_DOMAINS:
        expert_corpora = corpora | {"train": make_corpus("train", [domain])}
        expert_runs[domain] = experiment.run_recipe(domain, expert_corpora, *adaptation_overrides)
    other_runs = {
        "one model on all the data": experiment.run_recipe("pooled", corpora, *adaptation_overrides)
    }
    frozen_experts = {"experts": {"runs": list(map(str, expert_runs.values()))}}
    for name, overrides in mixture_overrides.items():
        other_runs[name] = experiment.run_recipe(
            name, corpora, gating_overrides, frozen_experts, overrides
        )
    return expert_runs, other_runs


def read_errors_by_domain(run_directory: Path) -> ErrorsByDomain:
    """Return a run's test errors in each domain."""
    return {
        domain: read_test_errors(run_directory, id_prefix=f"{domain}@") for domain in ALL_DOMAINS
    }


def pool_errors(errors: ErrorsByDomain, domains: list[str]) -> WordErrors:
    """Return the errors in `domains` together, with the copies of each utterance merged."""
    alignments = {}
    for domain in domains:
        alignments.update(errors[domain].alignments)
    return merge_utterance_copies(WordErrors(alignments))


def report_results(
    experiment: Experiment, expert_runs: dict[str, Path], other_runs: dict[str, Path]
) -> None:
    """Report each model's WER by domain, and a summary that compares it with two baselines."""
    runs = {f"expert for {domain}": directory for domain, directory in expert_runs.items()}
    errors_by_model = {name: read_errors_by_domain(directory) for name, directory in runs.items()}
    oracle_errors = {
        domain: min(
            (expert_errors[domain] for expert_errors in errors_by_model.values()),
            key=lambda word_errors: word_errors.errors,
        )
        for domain in ALL_DOMAINS
    }
    errors_by_model["best expert for each domain"] = oracle_errors
    for name, directory in other_runs.items():
        runs[name] = directory
        errors_by_model[name] = read_errors_by_domain(directory)

    domain_rows = [
        [name, *(f"{errors[domain].percent:.1f}" for domain in ALL_DOMAINS)]
        for name, errors in errors_by_model.items()
    ]
    experiment.report_table("domains", ["Model", *ALL_DOMAINS], domain_rows)

    baselines = {"the best experts": oracle_errors}
    if BASELINE in errors_by_model:
        baselines[BASELINE] = errors_by_model[BASELINE]
    headings = ["Model", "Dev", "Seen", "Unseen", "All"]
    headings += [f"Better than {name}" for name in baselines]
    rows = []
    for name, errors in errors_by_model.items():
        pooled_errors = pool_errors(errors, ALL_DOMAINS)
        row = [
            name,
            f"{read_run_log(runs[name]).dev_wer:.1f}" if name in runs else "",
            f"{pool_errors(errors, SEEN_DOMAINS).percent:.1f}",
            f"{pool_errors(errors, UNSEEN_DOMAINS).percent:.1f}",
            format_wer_with_interval(pooled_errors),
        ]
        for baseline in baselines.values():
            pooled_baseline = pool_errors(baseline, ALL_DOMAINS)
            probability = format_improvement_probability(pooled_errors, pooled_baseline)
            row.append("" if baseline is errors else probability)
        rows.append(row)
    experiment.report_table("results", headings, rows)


def compare_mixtures(experiment: Experiment, noise_directory: Path, rir_directory: Path) -> None:
    """Train all of the models, and report their results."""
    experiment.outputs.check_writable(["domains.md"])
    report_results(experiment, *train_models(experiment, noise_directory, rir_directory))


if __name__ == "__main__":
    run_experiment(
        __doc__,
        compare_mixtures,
        noise=PathFlag("a directory of two or more noise recordings"),
        rooms=PathFlag("a directory of two or more room impulse responses"),
    )
