"""Train each scorer on noisy speech, and test it on unseen noise at six signal-to-noise ratios."""

import csv
import functools
import random
from pathlib import Path

import degrade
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

SNRS = (-6, -3, 0, 3, 6, 9)  # in dB
NOISY_COPY_COUNT = 3  # of each training and dev utterance
BASELINE = "sru"


def shuffle_sessions(csv_path: Path) -> list[CorpusRow]:
    """Return a CSV corpus's rows with their sessions and positions in them randomly permuted.

    The history of an utterance then carries no information about it.
    """
    with csv_path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    permuted_rows = random.Random(0).sample(rows, len(rows))
    return [
        row | {"session": permuted["session"], "file": permuted["file"]}
        for row, permuted in zip(rows, permuted_rows, strict=True)
    ]


def make_noisy_corpora(experiment: Experiment, noise_directory: Path) -> dict[str, Path]:
    """Write a noisy CSV corpus for each split, with separate noise recordings, and return them.

    The test set has a copy of each utterance at each SNR. The other splits have `NOISY_COPY_COUNT`
    copies at random SNRs.
    """
    noises = degrade.read_recordings(noise_directory, min_count=4)
    noises_by_split = {
        "train": noises[1::2] + noises[4::8],
        "dev": noises[::8],
        "test": noises[2::4],
    }

    def make_rows(split: str, audio_directory: Path) -> list[CorpusRow]:
        if split == "test":
            snrs_by_copy = {f"{snr}dB": [snr] for snr in SNRS}
        else:
            snrs_by_copy = {f"copy{index}": list(SNRS) for index in range(NOISY_COPY_COUNT)}
        sessions = experiment.read_sessions(split)
        rows = []
        for name, snrs in snrs_by_copy.items():
            condition = degrade.make_noise_condition(noises_by_split[split], snrs)
            rows += degrade.write_degraded_audio(sessions, name, condition, audio_directory / split)
        return rows

    return {
        split: experiment.write_csv_corpus(split, functools.partial(make_rows, split))
        for split in SPLITS
    }


def report_results(experiment: Experiment, run_directories: dict[str, Path]) -> None:
    """Report each run's size, speed and WERs. Without a `BASELINE` run, compare with the first."""
    baseline_directory = run_directories.get(BASELINE) or next(iter(run_directories.values()))
    baseline_errors = merge_utterance_copies(read_test_errors(baseline_directory))
    headings = ["Scorer", "Parameters", "Seconds an epoch", "Dev"]
    headings += [*(f"{snr} dB" for snr in SNRS), "All", f"Better than {BASELINE}"]
    rows = []
    for name, directory in run_directories.items():
        log = read_run_log(directory)
        errors = merge_utterance_copies(read_test_errors(directory))
        row = [name]
        if log.parameter_count:
            row += [f"{log.parameter_count:,}", f"{min(log.epoch_seconds, default=0):.0f}"]
        else:
            row += ["", ""]
        row.append(f"{log.dev_wer:.1f}")
        row += [f"{read_test_errors(directory, id_prefix=f'{snr}dB@').percent:.1f}" for snr in SNRS]
        row.append(format_wer_with_interval(errors))
        probability = format_improvement_probability(errors, baseline_errors)
        row.append("" if name == BASELINE else probability)
        rows.append(row)
    experiment.report_table("results", headings, rows)


def compare_scorers(experiment: Experiment, noise_directory: Path) -> None:
    """Train every configured run, add two controls with shuffled history for `rtn`, and report."""
    corpora = make_noisy_corpora(experiment, noise_directory)
    shuffled_corpora = {
        split: experiment.write_csv_corpus(
            f"{split}-shuffled", lambda _, path=path: shuffle_sessions(path)
        )
        for split, path in corpora.items()
    }
    run_directories = {
        name: experiment.run_recipe(name, corpora, overrides)
        for name, overrides in experiment.run_overrides.items()
    }
    if rtn_overrides := experiment.run_overrides.get("rtn"):
        test_only = {"train": {"init": str(run_directories["rtn"]), "num_epochs": 0}}
        run_directories["rtn, tested with shuffled history"] = experiment.run_recipe(
            "rtn-tested", shuffled_corpora, rtn_overrides, test_only
        )
        run_directories["rtn, trained with shuffled history"] = experiment.run_recipe(
            "rtn-shuffled", shuffled_corpora, rtn_overrides
        )
    report_results(experiment, run_directories)


if __name__ == "__main__":
    run_experiment(
        __doc__, compare_scorers, noise=PathFlag("a directory of four or more noise recordings")
    )
