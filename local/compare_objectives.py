"""Print one of the tables of egs/an4/README.md. Finished runs in the output directory are reused.

The tables gmm and tdnn compare all objectives, starting from one ML model. The table folds compares
the GMM's objectives by cross-validation over the training speakers. The table noise adapts the GMM
to noisy speech, and requires --noise.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np
import soundfile
from experiment import (
    SPLITS,
    format_improvement_probability,
    read_run_log,
    read_test_errors,
    run_training,
)
from prepare_an4 import (
    Utterance,
    prepare_corpus,
    read_utterances,
    select_dev_speakers,
    write_data_directory,
)

from fsa_train.common.errors import InputError
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.corpus.audio import open_recording, read_samples
from fsa_train.objectives.registry import OBJECTIVES

CONFIG_DIRECTORY = Path(__file__).parent.parent / "egs" / "an4" / "conf"
FINE_TUNING_EPOCHS = {"gmm": 3, "tdnn": 1}
# The GMM's scores already include the acoustic scale. Its lattices have 100 frames per second, and
# are therefore dense.
FINE_TUNING_SETTINGS = {
    "gmm": ["objective.acoustic_scale=1", "objective.max_density=8"],
    "tdnn": [],
}
FOLD_COUNT = 3
SNR = 10  # in dB
ADAPTATION_STRIDE = 8  # Every eighth training utterance is used for adaptation.


class An4Experiment:
    """Runs of one scorer on AN4.

    Args:
        corpus: The directory of AN4, which contains etc/ and wav/.
        outputs: The locked output directory, with an absolute path.
        scorer: "gmm" or "tdnn", which selects the configuration file.

    Attributes:
        splits: The utterances of each split.
    """

    def __init__(self, corpus: Path, outputs: OutputDirectory, scorer: str) -> None:
        self.corpus = corpus
        self.outputs = outputs
        self.scorer = scorer
        with outputs.replace_group("corpus") as staging:
            self.splits = prepare_corpus(corpus, staging / "corpus")

    def train_model(
        self, name: str, objective: str, *settings: str, data_name: str = "corpus"
    ) -> Path:
        """Train and test a model, and return its run directory.

        Args:
            name: The run directory's path below the scorer's directory.
            objective: The name of the objective.
            *settings: Overrides in the form of `--set`.
            data_name: The subdirectory of the output directory that contains the three splits.
        """
        root = self.outputs.path
        run_directory = root / self.scorer / name
        flags = ["--out", run_directory, "--objective", objective]
        flags += ["--lm", self.corpus / "etc" / "an4.lm"]
        flags += ["--lexicon", root / "corpus" / "lexicon.txt"]
        flags += [f"--{split}={root / data_name / split}" for split in SPLITS]
        flags += [f"--set={setting}" for setting in settings]
        run_training(CONFIG_DIRECTORY / f"{self.scorer}.toml", *flags)
        return run_directory

    def train_from_run(
        self, seed_run: Path, name: str, objective: str, *settings: str, data_name: str = "corpus"
    ) -> Path:
        """Fine-tune the model of `seed_run`. The other arguments are those of `train_model`."""
        shared_settings = [
            f"train.init={seed_run}",
            "train.keep_best=false",  # The table needs each objective's own result.
            f"train.num_epochs={FINE_TUNING_EPOCHS[self.scorer]}",
            *FINE_TUNING_SETTINGS[self.scorer],
        ]
        return self.train_model(name, objective, *shared_settings, *settings, data_name=data_name)


def print_objective_table(experiment: An4Experiment) -> None:
    """Fine-tune one ML model with each objective, and print a row as soon as each run finishes."""
    # The best topology for a network that is trained with ML is CTC.
    seed_settings = ["lang.topology=ctc"] if experiment.scorer == "tdnn" else []
    seed_run = experiment.train_model("start", "ml", *seed_settings)
    print("| Objective | Dev | Test | Better than ML | Seconds an epoch |\n|---|--:|--:|--:|--:|")
    ml_errors = read_test_errors(experiment.train_from_run(seed_run, "ml", "ml"))
    for name in ("start", *OBJECTIVES):
        run = seed_run if name == "start" else experiment.train_from_run(seed_run, name, name)
        log = read_run_log(run)
        errors = read_test_errors(run)
        probability = "" if name == "ml" else format_improvement_probability(errors, ml_errors)
        seconds = statistics.median(log.epoch_seconds)
        print(
            f"| {name} | {log.dev_wer:.2f} | {errors.percent:.2f} | {probability} "
            f"| {seconds:.0f} |",
            flush=True,
        )


def write_fold(outputs: OutputDirectory, utterances: list[Utterance], fold: int) -> str:
    """Write the splits of one cross-validation fold, and return the name of their directory."""
    speakers = sorted({utterance["utt2spk"] for utterance in utterances})
    test_speakers = speakers[fold::FOLD_COUNT]
    dev_speakers = select_dev_speakers([name for name in speakers if name not in test_speakers])
    split_by_speaker = dict.fromkeys(speakers, "train")
    split_by_speaker |= dict.fromkeys(dev_speakers, "dev")
    split_by_speaker |= dict.fromkeys(test_speakers, "test")
    data_name = f"fold{fold}"
    with outputs.replace_group(data_name) as staging:
        for split in SPLITS:
            split_utterances = [
                utterance
                for utterance in utterances
                if split_by_speaker[utterance["utt2spk"]] == split
            ]
            write_data_directory(staging / data_name / split, split_utterances)
    return data_name


def print_cross_validation_table(experiment: An4Experiment) -> None:
    """Compare ML, MMI and MPE, with the errors pooled over `FOLD_COUNT` folds of speakers."""
    utterances = read_utterances(experiment.corpus, "train")
    # Each variant is an objective, followed by any settings.
    variants = {
        "ml": ["ml"],
        "mmi": ["mmi"],
        "mpe": ["mpe"],
        "mpe-unsmoothed": ["mpe", "gmm.i_smoothing=0"],
    }
    runs: dict[str, list[Path]] = {name: [] for name in variants}
    for fold in range(FOLD_COUNT):
        data_name = write_fold(experiment.outputs, utterances, fold)
        seed_run = experiment.train_model(f"{data_name}/start", "ml", data_name=data_name)
        for name, variant in variants.items():
            run_name = f"{data_name}/{name}"
            runs[name].append(
                experiment.train_from_run(seed_run, run_name, *variant, data_name=data_name)
            )
    pooled_errors = {name: read_test_errors(*fold_runs) for name, fold_runs in runs.items()}
    print(f"{pooled_errors['ml'].words} words\n")
    print("| Objective | WER | Against ML | Better than ML | Better than MPE |")
    print("|---|--:|--:|--:|--:|")
    for name, errors in pooled_errors.items():
        relative_change = errors.percent / pooled_errors["ml"].percent - 1
        cells = [name, f"{errors.percent:.2f}", f"{relative_change:+.0%}"]
        for baseline in ("ml", "mpe"):
            probability = format_improvement_probability(errors, pooled_errors[baseline])
            cells.append("" if baseline == name else probability)
        print(f"| {' | '.join(cells)} |")


def write_noisy_corpus(
    utterances: list[Utterance], noise: np.ndarray, staging_directory: Path, final_directory: Path
) -> None:
    """Write a Kaldi data directory of `utterances` mixed with noise at `SNR`.

    Args:
        utterances: The clean utterances.
        noise: (N,) samples, of which each utterance gets a random segment.
        staging_directory: The directory in which the audio and the tables are written.
        final_directory: The directory to which they will be moved, and to which `wav.scp` refers.
    """
    rng = np.random.default_rng(0)
    staging_directory.mkdir(parents=True, exist_ok=True)
    noisy_utterances = []
    for utterance in utterances:
        speech, sampling_rate = soundfile.read(utterance["wav.scp"])
        segment = noise.take(rng.integers(len(noise)) + np.arange(len(speech)), mode="wrap")
        noisy_speech = speech + segment * speech.std() / segment.std() / 10 ** (SNR / 20)
        noisy_speech /= max(1, np.abs(noisy_speech).max())
        file_name = f"{utterance['id']}.wav"
        # A floating-point WAV file contains a timestamp, so each rerun would be a different corpus.
        soundfile.write(staging_directory / file_name, noisy_speech, sampling_rate, "PCM_32")
        noisy_utterances.append(utterance | {"wav.scp": str(final_directory / file_name)})
    write_data_directory(staging_directory, noisy_utterances)


def print_adaptation_table(experiment: An4Experiment, noise_path: Path) -> None:
    """Compare ways to adapt the GMM to noise. Each split uses a different third of the noise."""
    noise = read_samples(open_recording(noise_path, "noise").to_cut(), 16000)
    splits = dict(experiment.splits)
    splits["train"] = splits["train"][::ADAPTATION_STRIDE]
    with experiment.outputs.replace_group("noisy") as staging:
        for split, split_noise in zip(splits, np.array_split(noise, len(splits)), strict=True):
            name = f"noisy/{split}"
            write_noisy_corpus(
                splits[split], split_noise, staging / name, experiment.outputs.path / name
            )
    seed_run = experiment.train_model("start", "ml")
    map_setting = "gmm.map_tau=10"
    after_ml_map = [
        map_setting,
        f"pretrain=[{{objective='ml', num_epochs={FINE_TUNING_EPOCHS['gmm']}}}]",
    ]
    # Each variant is an objective, followed by any settings.
    variants = {
        "unadapted": ["ml", "train.num_epochs=0"],
        "ML, with no prior": ["ml"],
        "ML-MAP": ["ml", map_setting],
        "ML-MAP, then MMI-MAP": ["mmi", *after_ml_map],
        "ML-MAP, then MPE-MAP": ["mpe", *after_ml_map],
        "ML-MAP, then MPE without I-smoothing": ["mpe", "gmm.i_smoothing=0", *after_ml_map],
    }
    errors_by_variant = {}
    for index, (name, variant) in enumerate(variants.items()):
        run = experiment.train_from_run(seed_run, f"noisy/{index}", *variant, data_name="noisy")
        errors_by_variant[name] = read_test_errors(run)
    print(f"{len(splits['train'])} utterances\n")
    print("| Adaptation | Test | Better than ML-MAP |\n|---|--:|--:|")
    for name, errors in errors_by_variant.items():
        probability = format_improvement_probability(errors, errors_by_variant["ML-MAP"])
        print(f"| {name} | {errors.percent:.2f} | {'' if name == 'ML-MAP' else probability} |")


def main() -> None:
    """Parse the command line, and print the requested table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["gmm", "tdnn", "folds", "noise"])
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--noise", type=Path, help="a noise recording")
    arguments = parser.parse_args()
    if arguments.table == "noise" and arguments.noise is None:
        parser.error("the noise table requires --noise")
    try:
        outputs = OutputDirectory(arguments.out.resolve(), [arguments.corpus, arguments.noise])
        with outputs.lock():
            scorer = "tdnn" if arguments.table == "tdnn" else "gmm"
            experiment = An4Experiment(arguments.corpus, outputs, scorer)
            if arguments.table == "noise":
                print_adaptation_table(experiment, arguments.noise)
            elif arguments.table == "folds":
                print_cross_validation_table(experiment)
            else:
                print_objective_table(experiment)
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
