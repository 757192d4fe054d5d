"""Building a run's Lang, decoding graph, model configuration and initial weights."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsa_train.common.errors import InputError
from fsa_train.common.files import write_text
from fsa_train.common.text import get_word_key
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.features import FeatureExtractor
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.graphs.open_vocabulary import DEFAULT_UNKNOWN_COST
from fsa_train.inference.recognizer import ModelConfig, Weights, read_model
from fsa_train.recipe.config import Config
from fsa_train.scorers.registry import find_scorer
from fsa_train.train.monophone_gmm import align_training_data

log = logging.getLogger(__name__)

GENERATED_LEXICON_PATH = "lang/generated_lexicon.txt"
# If the user gives any of these `[lang]` settings, a pretrained scorer's vocabulary is not used.
_UNIT_SETTINGS = ("lexicon", "units", "biphone_classes", "silence_probability")


def get_source_runs(config: Config) -> list[Path]:
    """Return the earlier runs that this run takes its weights from.

    They are `train.init` if that is set, and otherwise `experts.runs`. This run reuses the Lang of
    the first of them.
    """
    return [config.train.init] if config.train.init else config.experts.runs


def build_lang(
    config: Config,
    transcripts: list[str],
    lexicon_only: bool = False,
    train_split: CorpusSplit | None = None,
) -> Lang:
    """Build the run's Lang, or load that of the first source run if there is one.

    Args:
        config: The run's settings.
        transcripts: The training transcripts.
        lexicon_only: Whether to save time by estimating only unigrams and no biphones. The result
            has the right pronunciations, and is meant only for validating transcripts.
        train_split: The utterances to align, if biphones are tied by decision trees.
    """
    if source_runs := get_source_runs(config):
        return Lang.load(source_runs[0] / "lang")
    settings = config.lang.model_dump(exclude={"tying"})
    if not config.lang.lexicon or config.lang.units not in (None, "phones"):
        settings["word_position"] = False  # Characters and pieces mark the words themselves.
    if settings["topology"] == "ctc" and not any(settings[key] for key in _UNIT_SETTINGS):
        scorer_class, options = find_scorer(config.scorer.name, config.scorer.model_extra or {})
        if vocabulary := scorer_class.get_vocabulary(**options):
            settings["units"], settings["blank"] = vocabulary
    has_trees = config.lang.biphone_classes is not None and config.lang.tying == "tree"
    if settings["word_position"] is None:
        settings["word_position"] = has_trees and config.lang.lexicon is not None
    if not lexicon_only:
        if has_trees:
            assert train_split is not None
            features = config.features
            extractor = FeatureExtractor(
                features.sampling_rate, features.num_bins, normalization=features.normalization
            )
            settings["aligner"] = functools.partial(align_training_data, train_split, extractor)
        return Lang.build(transcripts, **settings)
    settings |= {"unit_order": 1, "word_order": 1, "biphone_classes": None}
    with _filter_graph_warnings():  # Stage 2 logs them, when it builds the Lang that is kept.
        return Lang.build(transcripts, **settings)


@contextmanager
def _filter_graph_warnings() -> Iterator[None]:
    logger = logging.getLogger("fsa_train.graphs")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def make_decoding_graph(config: Config, lang: Lang) -> Fsa:
    """Return the untuned decoding graph, with an open vocabulary if settings and units allow it."""
    unknown_cost = config.decode.unknown_cost
    if unknown_cost is None and config.decode.open_vocabulary and lang.lexicon.is_open_vocabulary:
        unknown_cost = DEFAULT_UNKNOWN_COST
    return lang.decoding_graph(config.decode.lm, unknown_cost)


def write_generated_lexicon(lang: Lang, decoding_graph: Fsa, run_directory: Path) -> None:
    """Write the pronunciations that G2P generated, for the training words and then for the LM's.

    The file has the format of a lexicon. It is not written if there are no such words.
    """
    tokenizer = lang.lexicon.tokenizer
    if tokenizer is None or tokenizer.kind != "g2p":
        return
    known_keys = set(map(get_word_key, lang.words))
    new_words = list(decoding_graph.word_symbols or ())[len(lang.words) :]
    lm_words = [word for word in new_words if get_word_key(word) not in known_keys]
    if words := [*lang.generated_words, *lm_words]:
        lines = (f"{word} {' '.join(tokenizer(get_word_key(word)))}\n" for word in words)
        write_text(run_directory / GENERATED_LEXICON_PATH, "".join(lines))
        log.info(
            "%s has the generated pronunciations of %d training words and %d more of the LM",
            GENERATED_LEXICON_PATH,
            len(lang.generated_words),
            len(lm_words),
        )


def make_model_config(config: Config, lang: Lang) -> ModelConfig:
    """Return the configuration of the run's scorer, with one output for each class of `lang`."""
    return ModelConfig(
        scorer=config.scorer.name,
        options=config.scorer.model_extra or {},
        sampling_rate=config.features.sampling_rate,
        num_bins=config.features.num_bins,
        num_classes=lang.num_classes,
        normalization=config.features.normalization,
    )


def load_initial_weights(config: Config, model_config: ModelConfig) -> Weights | None:
    """Return the weights of the run `train.init`, or None if that is not set.

    Raises:
        InputError: If that run's scorer, features or classes differ from those of `model_config`.
            The scorer's options may differ.
    """
    if config.train.init is None:
        return None
    stored_config, weights, _ = read_model(config.train.init)
    if stored_config._replace(options={}) != model_config._replace(options={}):
        raise InputError(
            f"train.init = {config.train.init} was trained with {_describe_model(stored_config)}, "
            f"but this run has {_describe_model(model_config)}. These settings must be equal"
        )
    return weights


def _describe_model(model_config: ModelConfig) -> str:
    return (
        f"scorer.name = {model_config.scorer}, features.num_bins = {model_config.num_bins}, "
        f"features.sampling_rate = {model_config.sampling_rate} and "
        f"features.normalization = {model_config.normalization}"
    )
