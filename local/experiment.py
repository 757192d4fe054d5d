"""The command line, corpus handling and result tables that the experiment drivers share.

An experiment is a set of runs that differ in a few settings. Its configuration is a recipe with one
additional table, in which `[runs.NAME]` holds the settings that the run NAME overrides.
"""

import argparse
import contextlib
import csv
import functools
import io
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import prepare_an4
import prepare_librispeech
import tomli_w
from lhotse.cut import Cut

from fsa_train.cli.main import app
from fsa_train.common.errors import InputError
from fsa_train.common.files import read_text, walk_files, write_text
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.corpus.audio import list_audio_files
from fsa_train.corpus.reading import list_corpus_files, read_corpus
from fsa_train.corpus.split import get_field
from fsa_train.evaluation.wer import WordErrors
from fsa_train.inference.input_files import read_labels
from fsa_train.recipe.stage_cache import hash_file_metadata

SPLITS = ("train", "dev", "test")
TRAINING_STAGE = 4
TEST_STAGE = 5

type CorpusRow = dict[str, Any]  # one utterance of a CSV corpus, by column name


class Experiment:
    """A set of runs on one corpus, and the corpora and tables that are derived from it.

    Args:
        corpus: A directory with AN4's or LibriSpeech's layout, or with a corpus named after each
            split.
        outputs: The locked output directory, with an absolute path.
        config: The experiment's configuration file.
        run_flags: Additional flags for every `fsa-train run`.
        sources: The other files and directories that derived corpora depend on.

    Attributes:
        corpora: The path of each split's corpus.
        run_overrides: The contents of the `[runs]` table, by run name.
    """

    def __init__(
        self,
        corpus: Path,
        outputs: OutputDirectory,
        config: Path,
        run_flags: Iterable[str] = (),
        sources: Iterable[Path] = (),
    ) -> None:
        outputs.check_writable(["results.md"])
        self.outputs = outputs
        self._run_flags = list(run_flags)
        self._sources = list(sources)
        self._recipe = tomllib.loads(read_text(config))
        self.run_overrides = self._recipe.pop("runs", {})
        data_directory = outputs.path / "corpus"
        if (corpus / "etc" / "an4.dic").exists():
            with outputs.replace_group("corpus") as staging:
                prepare_an4.prepare_corpus(corpus, staging / "corpus")
            lexicon_flags = ["--lexicon", str(data_directory / "lexicon.txt")]
            lm_flags = ["--lm", str(corpus / "etc" / "an4.lm")]
            self._run_flags = [*lexicon_flags, *lm_flags, *self._run_flags]
        elif any(corpus.glob("train*/*/*/*.trans.txt")):
            with outputs.replace_group("corpus") as staging:
                prepare_librispeech.prepare_corpus(corpus, staging / "corpus")
        else:
            data_directory = corpus
        self.corpora = {
            split: min(data_directory.glob(f"{split}*"), default=data_directory / split)
            for split in SPLITS
        }

    def read_sessions(self, split: str) -> list[list[Cut]]:
        """Return the utterances of each session of `split`, in time order.

        Utterances without a session are grouped by recording, or by speaker if every utterance is a
        separate recording.
        """
        cuts = read_corpus(self.corpora[split])
        is_segmented = len({cut.recording_id for cut in cuts}) < len(cuts)
        sessions: dict[str | None, list[Cut]] = {}
        for cut in cuts:
            default_session = cut.recording_id if is_segmented else get_field(cut, "speaker")
            sessions.setdefault(get_field(cut, "session") or default_session, []).append(cut)
        return [
            sorted(session, key=lambda cut: (cut.recording_id, cut.start))
            for session in sessions.values()
        ]

    def run_recipe(
        self,
        name: str,
        corpora: Mapping[str, Path],
        *overrides: Mapping[str, Any],
        stop_stage: int = TEST_STAGE,
    ) -> Path:
        """Run the recipe with some settings overridden. A run that has finished is reused.

        Args:
            name: The run's name, from which the name of its directory is derived.
            corpora: The path of each split's corpus.
            *overrides: Settings in the form of a recipe, which are merged into it in order.
            stop_stage: The last stage to run.

        Returns:
            The run's directory.
        """
        settings = dict(self._recipe)
        # A comparison needs each phase's own result, even if that is worse on dev.
        for override in ({"train": {"keep_best": False}}, *overrides):
            for key, value in override.items():
                settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        relative_path = Path("runs", re.sub(r"[^\w/.]+", "-", name))
        run_directory = self.outputs.path / relative_path
        recipe_path = self._write_file(f"{relative_path}.toml", tomli_w.dumps(settings))
        flags = ["--out", run_directory, "--stop-stage", stop_stage]
        flags += [f"--{split}={path}" for split, path in corpora.items()]
        run_training(recipe_path, *flags, *self._run_flags)
        return run_directory

    def write_csv_corpus(self, name: str, make_rows: Callable[[Path], list[CorpusRow]]) -> Path:
        """Write a CSV corpus, unless it exists and the experiment's inputs are unchanged.

        Args:
            name: The corpus's file name, without its extension.
            make_rows: A function that returns the rows. Its argument is a directory in which it
                writes any audio that the rows refer to.

        Returns:
            The path of the CSV file.
        """
        file_name = f"corpora/{name}.csv"
        if not self.outputs.is_current(file_name, self._input_hash):
            with self.outputs.replace_group(file_name, self._input_hash) as staging:
                rows = make_rows(staging / "audio")
                for row in rows:
                    if (path := Path(row["path"])).is_relative_to(staging):
                        row["path"] = str(self.outputs.path / path.relative_to(staging))
                text = io.StringIO()
                writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
                write_text(staging / file_name, text.getvalue())
        return self.outputs.path / file_name

    def report_table(self, name: str, headings: list[str], rows: list[list[str]]) -> None:
        """Print a Markdown table, and save it as `name`.md in the output directory."""
        text = format_markdown_table(headings, rows)
        self._write_file(f"{name}.md", text)
        print(text)

    @functools.cached_property
    def _input_hash(self) -> str:
        paths: set[Path] = set()
        for corpus in self.corpora.values():
            paths.update(list_corpus_files(corpus))
            for cut in read_corpus(corpus):
                paths.update(map(Path, list_audio_files(cut)))
        for source in self._sources:
            paths.update(walk_files(source) if source.is_dir() else [source])
        return hash_file_metadata(sorted(path.resolve() for path in paths))

    def _write_file(self, name: str, text: str) -> Path:
        with self.outputs.replace_group(name) as staging:
            write_text(staging / name, text)
        return self.outputs.path / name


def run_training(*arguments: object) -> None:
    """Call `fsa-train run` in this process, with its output sent to stderr."""
    with contextlib.redirect_stdout(sys.stderr):
        app(["run", *map(str, arguments)], standalone_mode=False)


def format_markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table in which all columns but the first are aligned to the right."""
    alignments = ["---"] + ["--:"] * (len(headings) - 1)
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, alignments, *rows))


def read_test_errors(*run_directories: Path, id_prefix: str = "") -> WordErrors:
    """Return the runs' pooled errors on the test utterances whose ids start with `id_prefix`."""

    def read_texts(file_name: str) -> dict[str, str]:
        return {
            utterance_id: text
            for directory in run_directories
            for utterance_id, text in read_labels(directory / file_name).items()
            if utterance_id.startswith(id_prefix)
        }

    return WordErrors.from_texts(read_texts("ref.txt"), read_texts("hyp.txt"))


def merge_utterance_copies(errors: WordErrors) -> WordErrors:
    """Merge the copies `CONDITION@ID` of each utterance, so that a bootstrap samples them together.

    The copies have the same speech, so their errors are not independent.
    """
    alignments: dict[str, list] = {}
    for copy_id, word_pairs in errors.alignments.items():
        alignments.setdefault(copy_id.partition("@")[2], []).extend(word_pairs)
    return WordErrors(alignments)


def format_wer_with_interval(errors: WordErrors) -> str:
    """Return the WER in percent, followed by its 95% bootstrap interval."""
    lower, upper = errors.compute_confidence_interval()
    return f"{errors.percent:.1f} ({lower:.1f} to {upper:.1f})"


def format_improvement_probability(errors: WordErrors, baseline: WordErrors) -> str:
    """Return the percentage of paired bootstrap samples in which `errors` beats `baseline`."""
    return f"{errors.estimate_improvement_probability(baseline):.0%}"


class RunLog(NamedTuple):
    """The figures that the tables take from a run's log.

    Attributes:
        dev_wer: The last error rate on the dev set, in percent.
        parameter_count: The number of parameters, or 0 if the log does not give it.
        epoch_seconds: The duration of each epoch.
    """

    dev_wer: float
    parameter_count: int
    epoch_seconds: list[float]


def read_run_log(run_directory: Path) -> RunLog:
    """Parse the `log.txt` of a run."""
    log = read_text(run_directory / "log.txt")
    parameter_counts = re.findall(r"(\d+) parameters", log)
    return RunLog(
        dev_wer=float(re.findall(r"\[dev-.*?ER ([\d.]+)", log)[-1]),
        parameter_count=int(parameter_counts[-1]) if parameter_counts else 0,
        epoch_seconds=[float(seconds) for seconds in re.findall(r"\(([\d.]+) s\)", log)],
    )


class PathFlag(NamedTuple):
    """A flag of one experiment, whose value is an input file or directory."""

    help: str
    required: bool = True


def run_experiment(
    description: str | None, driver: Callable[..., None], **path_flags: PathFlag
) -> None:
    """Parse the command line, lock the output directory, and call an experiment's driver.

    Flags that are not recognised are passed to every `fsa-train run`.

    Args:
        description: The text for `--help`.
        driver: A function of the `Experiment`, and of the value of each of `path_flags` in order.
        **path_flags: The experiment's additional flags, by name.
    """
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    for name in ("corpus", "out", "config"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name, flag in path_flags.items():
        parser.add_argument(f"--{name}", type=Path, required=flag.required, help=flag.help)
    arguments, run_flags = parser.parse_known_args()
    paths = [getattr(arguments, name) for name in path_flags]
    sources = [path for path in paths if path is not None]
    try:
        input_paths = [arguments.corpus, arguments.config, *sources]
        outputs = OutputDirectory(arguments.out.resolve(), input_paths)
        with outputs.lock():
            experiment = Experiment(arguments.corpus, outputs, arguments.config, run_flags, sources)
            driver(experiment, *paths)
    except InputError as error:
        sys.exit(f"error: {error}")
