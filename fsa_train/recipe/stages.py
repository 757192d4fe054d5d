"""The five stages of a run: prepare data, build graphs, train, tune and test.

Each stage reads what the earlier ones wrote into the run's directory. Stages 2, 4 and 5 each write
one group of files, named "lang", "model" and "test". A group is current if its files exist and its
input hash is unchanged, and stale otherwise.
"""

import functools
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch
from lhotse import fix_random_seed
from torch import Tensor

from fsa_train.common import distributed, storage
from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.corpus.reading import get_transcript
from fsa_train.corpus.split import CorpusSplit, get_original_id
from fsa_train.engine.backends import use_engine
from fsa_train.evaluation.result_files import write_results
from fsa_train.evaluation.wer import WordErrors
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.inference.decoder import DecodingOptions
from fsa_train.inference.input_files import read_labels
from fsa_train.inference.recognizer import MODEL_FILE, Recognizer, Weights, read_model
from fsa_train.recipe import decoding, experts, model, run_directory, stage_outputs
from fsa_train.recipe.config import Config, ScorerSettings
from fsa_train.recipe.defaults import get_default_lattice_options, get_settings
from fsa_train.recipe.devices import find_rank_device
from fsa_train.recipe.phase_selection import PhaseSelector
from fsa_train.recipe.phases import TrainingJob, list_phases, resolve_phases
from fsa_train.recipe.preparation import get_feature_store, prepare_corpora
from fsa_train.recipe.stage_cache import StageCache
from fsa_train.recipe.stage_outputs import FILES_BY_GROUP, LANG_PATH, OBJECTIVE_FILE, SPLITS
from fsa_train.scorers.gmm import Gmm
from fsa_train.scorers.mixture import Mixture
from fsa_train.scorers.registry import find_scorer
from fsa_train.train.curves import read_curves

log = logging.getLogger(__name__)

_STAGE_BY_GROUP = {"lang": 2, "model": 4, "test": 5}
_TRAINING_STAGE = 3
_WER_INPUT_FILES = ("ref.txt", "hyp.txt")  # The test WER that a run prints is computed from these.
_UP_TO_DATE_MESSAGE = "the outputs are up to date"

# A function that writes a stage's files into the directory that it is given.
type GroupWriter = Callable[[Path], None]


def resolve_config(config: Config) -> Config:
    """Validate the settings before any work starts, and make their defaults explicit.

    Returns:
        The settings with all of the scorer's options, the topology, the feature normalization and
        the phases filled in.

    Raises:
        InputError: If a device, engine, scorer, objective or option is unknown, an input file is
            missing, or two settings conflict.
    """
    find_rank_device(config.device)
    with use_engine(config.engine):
        scorer_class, options = find_scorer(config.scorer.name, config.scorer.model_extra or {})
    source_runs = model.get_source_runs(config)
    for path in (config.lang.lexicon, config.decode.lm, *(run / MODEL_FILE for run in source_runs)):
        if path is not None and not path.is_file():
            raise InputError(f"{path}: no such file")
    if config.gmm.map_tau and not (config.train.init and issubclass(scorer_class, Gmm)):
        raise InputError(
            f"gmm.map_tau = {config.gmm.map_tau:g} adapts a trained GMM, so it requires "
            "scorer.name = gmm, and the directory of that GMM's run in train.init"
        )
    if config.experts.runs and not issubclass(scorer_class, Mixture):
        raise InputError(
            "experts.runs requires a mixture scorer (radmm, lhi or hatmm), "
            f"not scorer.name = {config.scorer.name}"
        )
    scorer_settings = ScorerSettings(name=config.scorer.name, **options)
    topology: str = config.lang.topology or scorer_class.topology
    lang_settings = config.lang.model_copy(update={"topology": topology})
    feature_settings = config.features
    if source_runs:
        # The first source run determines the Lang, and the features that its weights expect.
        topology = Lang.load(source_runs[0] / "lang").topology
        if "normalization" not in feature_settings.model_fields_set:
            normalization = read_model(source_runs[0]).config.normalization
            feature_settings = feature_settings.model_copy(update={"normalization": normalization})
    config = config.model_copy(
        update={"scorer": scorer_settings, "lang": lang_settings, "features": feature_settings}
    )
    return resolve_phases(config, scorer_class, topology)


class Run:
    """One invocation of a range of a run's stages.

    A stage before `first_stage` must have been completed once, and is repeated if its inputs have
    changed. Stale results are removed, including those of stages after `last_stage`.

    Args:
        config: The result of `resolve_config`.
        outputs: The result of `lock_run_directory`. Only rank 0 reads its record and writes.
        first_stage: The number of the first stage, from 1 to 5.
        last_stage: The number of the last stage.

    Attributes:
        test_errors: The word errors on the test set, or None until stage 5 has run.
    """

    def __init__(
        self, config: Config, outputs: OutputDirectory, first_stage: int, last_stage: int
    ) -> None:
        self.config = config
        self.directory = outputs.path
        self.device = find_rank_device(config.device)
        self.test_errors: WordErrors | None = None
        self._outputs = outputs
        self._first_stage = first_stage
        self._last_stage = last_stage
        self._scorer_class, _ = find_scorer(config.scorer.name, {})
        self._decoding_graph: Fsa | None = None  # The stage that first needs it builds it.

    def execute_stages(self) -> None:
        """Execute the stages that are not up to date. Every rank must make the call."""
        distributed.run_on_rank_zero(self._check_skipped_stages)
        distributed.run_on_rank_zero(self._check_writable)
        stages = [
            ("prepare data", self._prepare_data),
            ("build graphs", self._build_graphs),
            ("train", self._train_model),
            ("tune", self._tune_model),
            ("test", self._test_model),
        ]
        with use_engine(self.config.engine):
            for number, (name, execute_stage) in enumerate(stages[: self._last_stage], 1):
                log.info("stage %d: %s", number, name)
                execute_stage()

    def _check_skipped_stages(self) -> None:
        """Raise an InputError if a stage before `first_stage` has never been completed."""
        required_outputs = [(1, f"features/{split}") for split in SPLITS]
        required_outputs += [(2, LANG_PATH), (4, MODEL_FILE)]
        for stage, name in required_outputs:
            if stage < self._first_stage and not (self.directory / name).exists():
                raise InputError(f"{self.directory / name} is missing: run from --stage {stage}")

    def _check_writable(self) -> None:
        """Raise an InputError if a stage that has to run would replace a user's file."""
        groups = [group for group, stage in _STAGE_BY_GROUP.items() if stage <= self._last_stage]
        # Every group from the first stale one onwards may have to be written.
        while groups and self._is_current(groups[0]):
            del groups[0]
        self._outputs.check_writable(name for group in groups for name in FILES_BY_GROUP[group])

    def _compute_input_hash(self, group: str) -> str:
        settings = get_settings(self.config)
        if group == "lang":
            source_runs = model.get_source_runs(self.config)
            return stage_outputs.hash_lang_inputs(self.directory, settings, source_runs)
        if group == "model":
            return stage_outputs.hash_model_inputs(self.directory, settings)
        return stage_outputs.hash_test_inputs(self.directory, settings)

    def _is_current(self, group: str) -> bool:
        if group == "lang" and run_directory.is_trained(self.directory):
            # A new Lang could number its classes differently from the trained scorer's outputs.
            if not (self.directory / LANG_PATH).exists():
                raise InputError(
                    f"{self.directory / LANG_PATH} is missing, and the run's weights depend on it. "
                    "Restore it, or choose another --out"
                )
            return True
        is_current = self._outputs.is_current(group, self._compute_input_hash(group))
        if group == "test" and is_current and self._last_stage >= _STAGE_BY_GROUP[group]:
            return all(self._outputs.is_unmodified(group, name) for name in _WER_INPUT_FILES)
        return is_current

    def _remove_stale_results(self) -> None:
        for group, stage in _STAGE_BY_GROUP.items():
            # A stale model is kept if stage 4 is about to replace it, or if it cannot be rebuilt.
            if group == "model" and (
                stage <= self._last_stage or not self._has_final_checkpoints()
            ):
                continue
            if group in self._outputs.groups and not self._is_current(group):
                self._outputs.remove_group(group)

    def _update_group(self, group: str, compute_results: Callable[[], GroupWriter]) -> None:
        """If `group` is stale, call `compute_results` on every rank, and its writer on rank 0."""
        if distributed.run_on_rank_zero(lambda: self._is_current(group)):
            log.info(_UP_TO_DATE_MESSAGE)
            return
        input_hash = distributed.run_on_rank_zero(lambda: self._compute_input_hash(group))
        write_files = compute_results()

        def replace_group() -> None:
            with self._outputs.replace_group(group, input_hash) as staging_directory:
                write_files(staging_directory)
            self._remove_stale_results()

        distributed.run_on_rank_zero(replace_group)

    def _prepare_data(self) -> None:
        """Execute stage 1, which validates the corpora and computes features on rank 0."""

        def update_feature_stores() -> None:
            if not prepare_corpora(self.config, self._outputs, self._check_writable):
                log.info(_UP_TO_DATE_MESSAGE)
            self._remove_stale_results()
            run_directory.write_config(self._outputs, self.config)

        distributed.run_on_rank_zero(update_feature_stores)

    def _build_graphs(self) -> None:
        """Execute stage 2, which builds the Lang on rank 0."""
        self._update_group("lang", lambda: self._write_lang)

    def _write_lang(self, directory: Path) -> None:
        # Each transcript counts once. Its speed-perturbed copies would bias the n-gram discounts.
        train_split = self._read_split("train")
        transcripts = {get_original_id(cut): get_transcript(cut) for cut in train_split}
        lang = model.build_lang(self.config, list(transcripts.values()), train_split=train_split)
        # The graph is built now so that an invalid LM is reported before training.
        self._decoding_graph = model.make_decoding_graph(self.config, lang)
        log.info("%d classes; denominator %s", lang.num_classes, lang.denominator)
        log.info("decoding graph %s", self._decoding_graph)
        lang.save(directory / "lang")
        model.write_generated_lexicon(lang, self._decoding_graph, directory)

    def _has_final_checkpoints(self) -> bool:
        """Return whether every phase has the checkpoint of its last epoch."""
        return all(
            phase.get_checkpoints(self.directory).get_epoch_path(phase.settings.num_epochs).exists()
            for phase in list_phases(self.config)
        )

    def _train_model(self) -> None:
        """Execute stage 3, which trains through all phases or resumes from a checkpoint."""
        if distributed.run_on_rank_zero(self._has_final_checkpoints):
            log.info(_UP_TO_DATE_MESSAGE)
            return
        if self._first_stage > _TRAINING_STAGE:
            # Stage 4 reports the missing checkpoint, if it needs one.
            log.info("training is skipped")
            return

        def mark_results_stale() -> None:
            # This value is part of the input hashes of stages 4 and 5.
            StageCache(self.directory)["training"] = str(time.time_ns())
            self._check_writable()
            self._remove_stale_results()

        distributed.run_on_rank_zero(mark_results_stale)
        train_split = self._read_split("train")
        dev_split = self._read_dev_split_for_loss()
        initial_weights = self._make_initial_weights()
        if issubclass(self._scorer_class, Mixture):
            train_split = experts.select_gating_data(train_split, self.config)
        self._training_job.train_model(
            initial_weights,
            train_split,
            dev_split,
            lambda phase_count: self._phase_selector.load_result(phase_count)[0],
        )
        distributed.run_on_rank_zero(self._remove_stale_results)

    def _tune_model(self) -> None:
        """Execute stage 4, which averages the last epochs and tunes the decoder on the dev set."""
        self._update_group("model", self._tune_on_dev_set)

    def _tune_on_dev_set(self) -> GroupWriter:
        weights, objective_state_dict = self._load_final_weights()
        recognizer = self._make_recognizer(weights)
        errors_by_options = decoding.tune_recognizer(
            recognizer, self._read_split("dev"), self.config.decode
        )

        def write_files(directory: Path) -> None:
            best_options = recognizer.decoder.options
            best_errors = errors_by_options[best_options]
            wers = {str(options): errors.percent for options, errors in errors_by_options.items()}
            write_results(directory, "dev", best_errors, wers)
            recognizer.save(directory)
            shutil.rmtree(directory / "lang")  # These files belong to the group of stage 2.
            if objective_state_dict:
                path = directory / OBJECTIVE_FILE
                storage.save_tensors(path, "checkpoint", objective_state_dict, {})
            log.info("[dev-%s] %s", best_options, best_errors)

        return write_files

    def _test_model(self) -> None:
        """Execute stage 5, which decodes the test set, and set `test_errors`."""
        self._update_group("test", self._decode_test_set)
        references, hypotheses = (read_labels(self.directory / name) for name in _WER_INPUT_FILES)
        keep_case = Lang.load(self.directory / "lang").keep_case
        self.test_errors = WordErrors.from_texts(
            references or {}, hypotheses or {}, keep_case=keep_case
        )

    def _decode_test_set(self) -> GroupWriter:
        recognizer = Recognizer.load(self.directory, self.config.scorer.name, str(self.device))
        analysis, diagnostics = decoding.decode_corpus(recognizer, self._read_split("test"))

        def write_files(directory: Path) -> None:
            decoding.write_decoding(directory, analysis, str(recognizer.decoder.options))
            title = f"{self.config.scorer.name} on {self.config.data.test.name}"
            curves_by_phase = {}
            for number, phase in enumerate(list_phases(self.config), 1):
                curves = read_curves(phase.get_tensorboard_directory(self.directory))
                curves_by_phase[f"Phase {number}: {phase}"] = curves
            decoding.write_analysis(directory, title, analysis, curves_by_phase, diagnostics)
            log.info("[test-%s] %s", recognizer.decoder.options, analysis.errors)

        return write_files

    @functools.cached_property
    def _training_job(self) -> TrainingJob:
        """The job that trains the run's model. It is available once stage 2 is complete."""
        lang = Lang.load(self.directory / "lang")
        model_config = model.make_model_config(self.config, lang)
        if issubclass(self._scorer_class, Mixture):
            train_split = self._read_split("train")
            model_config = experts.add_expert_options(model_config, self.config, train_split)
        options = get_default_lattice_options(
            run_directory.list_known_keys(self.directory, self.config)
        )
        return TrainingJob(self.config, self.directory, lang, model_config, self.device, options)

    def _make_initial_weights(self) -> Weights | None:
        """Return the weights of `train.init`, or else a mixture's, whose experts may be trained."""
        if issubclass(self._scorer_class, Mixture) and not self.config.train.init:
            return experts.build_mixture(
                self._training_job, self._read_split("train"), self._read_dev_split_for_loss()
            )
        return model.load_initial_weights(self.config, self._training_job.model_config)

    def _load_final_weights(self) -> tuple[Weights | None, dict[str, Tensor]]:
        """Return the weights after the last phase, and the state_dict of its objective."""
        phases = list_phases(self.config)
        if not phases:
            return self._make_initial_weights(), {}
        return self._phase_selector.load_result(len(phases))

    @functools.cached_property
    def _phase_selector(self) -> PhaseSelector:
        job = self._training_job
        initial_weights = None
        if self.config.train.keep_best and self.config.train.init:
            initial_weights = model.load_initial_weights(self.config, job.model_config)
        elif self.config.train.keep_best and self._scorer_class.is_pretrained:
            fix_random_seed(self.config.seed)
            scorer, _ = job.model_config.build_model()
            initial_weights = Weights(scorer.state_dict(), torch.zeros(job.lang.num_classes))

        def count_errors(weights: Weights) -> int:
            recognizer = self._make_recognizer(weights)
            return decoding.count_dev_errors(
                recognizer, self._read_split("dev"), self.config.decode
            )

        return PhaseSelector(job, initial_weights, count_errors)

    def _make_recognizer(self, weights: Weights | None) -> Recognizer:
        """Return an untuned recognizer with `weights`, or with a new scorer's if they are None."""
        settings = self.config.decode
        job = self._training_job
        if self._decoding_graph is None:
            self._decoding_graph = model.make_decoding_graph(self.config, job.lang)
        options = DecodingOptions(
            search_beam=settings.search_beam,
            output_beam=settings.output_beam,
            max_active=settings.max_active,
        )
        fix_random_seed(self.config.seed)
        return Recognizer(
            job.model_config, weights, job.lang, self._decoding_graph, options, self.device
        )

    def _read_split(self, name: str) -> CorpusSplit:
        return get_feature_store(self.directory, name).read_split()

    def _read_dev_split_for_loss(self) -> CorpusSplit:
        """Return the dev utterances whose transcripts can be compiled into numerator graphs."""
        split = self._read_split("dev")
        lang = self._training_job.lang
        excluded_ids: dict[str, None] = {}  # A dict serves as an ordered set.
        for cut in split:
            try:
                lang.word_ids(get_transcript(cut))
            except InputError:
                excluded_ids[cut.id] = None
        if excluded_ids:
            log.info(
                "dev utterances with unknown words count in the WER, but not in the loss: %s",
                format_name_list(excluded_ids),
            )
        return split.select_utterances(cut.id not in excluded_ids for cut in split)
