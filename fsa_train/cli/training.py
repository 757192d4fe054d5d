"""The implementation of the commands `run`, `demo` and `check`.

The modules that load torch are imported only after the settings have been validated, so that a
mistake in them is reported immediately.
"""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsa_train.common.errors import InputError
from fsa_train.common.progress import console
from fsa_train.recipe.config import Config, load_config, parse_override

DEMO_RECIPE = Path(__file__).parent.parent / "recipe" / "demo" / "recipe.toml"

_STAGE_COUNT = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class SettingOverrides:
    """The command-line options that override a recipe's settings. None means not given.

    `assignments` holds the `KEY=VALUE` arguments of `--set`.
    """

    train: Path | None = None
    dev: Path | None = None
    test: Path | None = None
    lexicon: Path | None = None
    lm: Path | None = None
    scorer: str | None = None
    objective: str | None = None
    engine: str | None = None
    device: str | None = None
    num_epochs: int | None = None
    seed: int | None = None
    assignments: Sequence[str] = ()

    def to_settings(self) -> dict[str, Any]:
        """Return the given values by dotted key. A named option takes precedence over `--set`."""
        named_options = {
            "data.train": self.train,
            "data.dev": self.dev,
            "data.test": self.test,
            "lang.lexicon": self.lexicon,
            "decode.lm": self.lm,
            "scorer.name": self.scorer,
            "objective.name": self.objective,
            "engine": self.engine,
            "device": self.device,
            "train.num_epochs": self.num_epochs,
            "seed": self.seed,
        }
        settings = dict(map(parse_override, self.assignments))
        return settings | {key: value for key, value in named_options.items() if value is not None}


def run_training(
    recipe_path: Path | None,
    overrides: SettingOverrides,
    output_directory: Path | None,
    *,
    first_stage: int,
    last_stage: int,
) -> None:
    """Execute the stages of a run, and print its test WER.

    Args:
        recipe_path: The TOML file of settings, if there is one.
        overrides: The settings from the command line.
        output_directory: The run's directory. If None, a directory for the demo is chosen.
        first_stage: The value of `--stage`.
        last_stage: The value of `--stop-stage`.
    """
    if first_stage > min(last_stage, _STAGE_COUNT) or last_stage < 1:
        raise InputError(
            f"--stage {first_stage} and --stop-stage {last_stage} leave nothing to run; "
            f"the stages are 1 to {_STAGE_COUNT}"
        )
    given_settings = overrides.to_settings()
    config = load_config(recipe_path, given_settings)

    from fsa_train.common import distributed
    from fsa_train.recipe import automatic, run_directory, stages

    def resolve_config(directory: Path) -> Config:
        """Resolve the settings under the defaults that apply to the run in `directory`."""
        return stages.resolve_config(run_directory.apply_earlier_defaults(directory, config))

    def find_demo_directory() -> Path:
        """Return the first of exp/demo, exp/demo-2 and so on that this run may use."""
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        candidates = (Path("exp", name) for name in names)
        return next(
            candidate
            for candidate in candidates
            if not run_directory.find_conflict(candidate, resolve_config(candidate))
        )

    with distributed.open_process_group():
        is_rank_zero = distributed.get_rank() == 0
        directory = output_directory or distributed.run_on_rank_zero(find_demo_directory)
        choices: automatic.Choices = {}
        if recipe_path is None:
            choices = distributed.run_on_rank_zero(
                lambda: automatic.find_automatic_settings(config, given_settings, directory)
            )
            config = load_config(None, choices | given_settings)
        resolved_config = resolve_config(directory)
        distributed.wait_for_all_ranks()  # Every rank reads the directory before rank 0 changes it.
        log_level = logging.INFO if is_rank_zero else logging.WARNING
        with (
            run_directory.lock_run_directory(directory, resolved_config) as outputs,
            _configure_logging(directory / run_directory.LOG_FILE, log_level),
        ):
            if is_rank_zero:
                automatic.record_choices(directory, choices, given_settings)
            run = stages.Run(resolved_config, outputs, first_stage, last_stage)
            run.execute_stages()
        if is_rank_zero:
            if run.test_errors is not None:
                print(f"Test {run.test_errors}")
            print(f"Results are in {directory}")


def check_corpora(recipe_path: Path | None, overrides: SettingOverrides) -> int:
    """Validate the corpora that `overrides` names, and print their problems and their sizes.

    Args:
        recipe_path: The TOML file of settings, if there is one. Its corpora are not validated.
        overrides: The settings from the command line, which must include `train`.

    Returns:
        The number of errors and warnings.
    """
    paths = {"train": overrides.train, "dev": overrides.dev, "test": overrides.test}
    corpora = {split: path for split, path in paths.items() if path is not None}
    # A Config requires data.test, so the training corpus serves as a placeholder.
    overrides = dataclasses.replace(overrides, test=overrides.test or overrides.train)
    given_settings = overrides.to_settings()
    config = load_config(recipe_path, given_settings)

    from fsa_train.recipe import automatic, corpus_validation, stages

    if recipe_path is None:
        choices = automatic.find_automatic_settings(config, given_settings, None)
        config = load_config(None, choices | given_settings)
    cuts, report = corpus_validation.validate_corpora(stages.resolve_config(config), corpora)
    messages = [f"error: {message}" for message in dict.fromkeys(report.errors)]
    messages += [f"warning: {message}" for message in dict.fromkeys(report.warnings)]
    for message in messages:
        print(message)
    for split, split_cuts in cuts.items():
        minutes = sum(cut.duration for cut in split_cuts) / 60
        print(f"{split}: {len(split_cuts)} utterances, {minutes:.1f} minutes")
    print(f"Problems: {len(messages) or 'none'}")
    return len(messages)


class _ConsoleHandler(logging.Handler):
    """A log handler that prints through rich, so that messages appear above progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the formatted record to standard error."""
        console.print(self.format(record))


@contextmanager
def _configure_logging(log_path: Path, level: int) -> Iterator[None]:
    """Within the block, send the package's log to the console and append it to `log_path`."""
    logger = logging.getLogger("fsa_train")
    logger.setLevel(level)
    logger.propagate = False
    console_handler = _ConsoleHandler()
    console_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    file_handler = logging.FileHandler(log_path, encoding="utf-8")
    file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handlers = (console_handler, file_handler)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.propagate = True
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()
