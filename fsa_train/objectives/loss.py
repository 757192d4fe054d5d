"""The loss layer, which maps acoustic scores and transcripts to one loss per utterance."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from fsa_train.common.autograd import exclude_from_compilation
from fsa_train.common.errors import InputError
from fsa_train.common.transfers import upload_lengths, upload_tensor
from fsa_train.engine.inputs import copy_to_device, validate_lengths
from fsa_train.fsa.fsa import ArrayLike, Fsa
from fsa_train.graphs.lang import Lang, Transcript
from fsa_train.graphs.topology import NO_PATH_LENGTH
from fsa_train.lattice.fixed import mark_undefined_utterances
from fsa_train.lattice.lattice import Lattice
from fsa_train.objectives.batch import Batch, LatticeOptions
from fsa_train.objectives.lattice_store import StoredLattices
from fsa_train.objectives.mpe import mpe
from fsa_train.objectives.registry import Objective, find_objectives, get_main_objective
from fsa_train.objectives.transcripts import CompiledTranscripts, compile_transcripts

log = logging.getLogger(__name__)


class SequenceLoss(nn.Module):
    """An objective, or a weighted sum of objectives, on the graphs of a `Lang`.

    Args:
        lang: It compiles the numerators, the denominator and the graphs for lattices.
        objective: One objective, or a dict from objectives to their weights. An objective is a
            built-in name, `FILE.py:NAME`, `module:NAME`, the name of an entry point, a function
            from a `Batch` to (B,) losses, or an `nn.Module` or its class. A module may have
            parameters, and may allocate them in a method `prepare(lang)`.
        **options: Each is passed to every objective that has a keyword argument with its name.
            The fields of `LatticeOptions`, such as `acoustic_scale`, also control the lattices.

    Attributes:
        lang: The argument `lang`.
        lattice_options: The `LatticeOptions` among the options.
        skipped: The utterances of the last call that were too short for their transcripts: their
            ids if the call had `ids`, and otherwise their indices.
        acoustic_scale: The factor that the last call applied to the scores. It is 1 unless that
            call used lattices.
        owners: The objectives that are modules, whose parameters are those of this module.

    Raises:
        InputError: An objective or an option is unknown or invalid.
    """

    def __init__(
        self, lang: Lang, objective: Objective | Mapping[Any, float] = "mmi", **options: Any
    ) -> None:
        super().__init__()
        self.lang = lang
        self.skipped: list[Any] = []
        self.acoustic_scale = 1.0
        self._terms = find_objectives(objective, options)
        self.lattice_options = LatticeOptions(
            **{name: options[name] for name in LatticeOptions._fields if name in options}
        )
        if "store_lattices" not in options and any(term.function is mpe for term in self._terms):
            # Later epochs of MPE on stored lattices raise a network's WER.
            self.lattice_options = self.lattice_options._replace(store_lattices=False)
        # This attribute's name is a state_dict key in stored checkpoints, so it must not change.
        self.owners = nn.ModuleList(
            term.function for term in self._terms if isinstance(term.function, nn.Module)
        )
        for module in self.owners:
            if hasattr(module, "prepare"):
                module.prepare(lang)  # type: ignore[operator]

    @property
    def log_priors(self) -> Tensor | None:
        """(C,) the log-priors to subtract from the scores in decoding, or None.

        They are the `log_priors` of the objective with the largest weight. Of the built-in
        objectives, only `ce` has them.
        """
        return getattr(get_main_objective(self._terms), "log_priors", None)

    @exclude_from_compilation
    def forward(
        self,
        log_probs: Tensor,
        lengths: ArrayLike,
        transcripts: Sequence[Transcript] | CompiledTranscripts,
        ids: Sequence[str] | None = None,
        **extras: Any,
    ) -> Tensor:
        """Compute the loss of each utterance.

        An utterance that is too short for its transcript is logged and listed in `skipped`, and
        the objectives do not receive it.

        Args:
            log_probs: (B, T, C) acoustic scores in the log domain, where C is `lang.num_classes`.
            lengths: (B,) the number of frames of each utterance. Lengths on the CPU, or from a
                built-in scorer that received them on the CPU, need no read from the GPU.
            transcripts: B texts, lists of words or lists of word ids, or the result of
                `compile_transcripts` for them.
            ids: B utterance ids, for messages and for `skipped`.
            **extras: They become `batch.extras`. A tensor, array, list, tuple, stack or lattice of
                length B is assumed to have one entry per utterance, so the entries of skipped
                utterances are removed.

        Returns:
            (B,) losses on the device of `log_probs`. They are not divided by the number of frames.
            A skipped utterance has the loss 0 and a zero gradient.

        Raises:
            InputError: The shapes are inconsistent, or a word has no pronunciation.
        """
        lengths = validate_lengths(log_probs, lengths)
        batch_size = len(lengths)
        names = [str(name) for name in (range(batch_size) if ids is None else ids)]
        self._validate_sizes(log_probs, transcripts, names)
        if not isinstance(transcripts, CompiledTranscripts):
            transcripts = compile_transcripts(self.lang, transcripts, names)
        lang, words, numerator = transcripts.resolve_words(self.lang)
        min_frames = transcripts.min_frames
        device = log_probs.device

        is_long_enough = lengths.numpy() >= min_frames
        valid_indices = np.flatnonzero(is_long_enough).tolist()
        skipped_indices = np.flatnonzero(~is_long_enough).tolist()
        self.skipped = [index if ids is None else ids[index] for index in skipped_indices]
        for index in skipped_indices:
            _log_skipped_utterance(names[index], int(lengths[index]), min_frames[index])
        if skipped_indices:
            device_indices = upload_tensor(np.flatnonzero(is_long_enough), device)
            log_probs = log_probs[device_indices]
            lengths = lengths[valid_indices]
            numerator = numerator[valid_indices]
            words = select_utterances(words, valid_indices, batch_size)
            names = select_utterances(names, valid_indices, batch_size)
            extras = {
                name: select_utterances(value, valid_indices, batch_size)
                for name, value in extras.items()
            }

        if valid_indices:
            batch = Batch(
                log_probs,
                upload_lengths(lengths, device),
                words,
                names,
                lang,
                extras,
                copy_to_device(numerator, device),
                self.lattice_options,
            )
            if transcripts.lattices is None:
                losses = self._sum_terms(batch)
            else:
                frame_counts = dict(zip(valid_indices, lengths.tolist(), strict=True))
                losses = self._sum_terms_with_store(batch, transcripts.lattices, frame_counts)
            # `reference_lattice` is a cached property.
            has_lattices = batch.fixed_lattices or "reference_lattice" in vars(batch)
            self.acoustic_scale = self.lattice_options.acoustic_scale if has_lattices else 1.0
        else:
            losses = log_probs.sum((1, 2))  # This is empty, but supports `backward`.
        if skipped_indices:
            losses = losses.new_zeros(batch_size).index_put((device_indices,), losses)
        return losses

    def _validate_sizes(
        self,
        log_probs: Tensor,
        transcripts: Sequence[Transcript] | CompiledTranscripts,
        names: list[str],
    ) -> None:
        """Check the number of classes, and that each utterance has one transcript and one id."""
        batch_size, _, class_count = log_probs.shape
        if class_count != self.lang.num_classes:
            raise InputError(
                f"log_probs has {class_count} columns, but the Lang has "
                f"{self.lang.num_classes} classes"
            )
        if isinstance(transcripts, str) or len(transcripts) != batch_size:
            actual = "a string" if isinstance(transcripts, str) else len(transcripts)
            raise InputError(
                f"expected a list of {batch_size} transcripts, one per utterance, not {actual}"
            )
        if len(names) != batch_size:
            raise InputError(f"expected {batch_size} ids, one per utterance, not {len(names)}")

    def _sum_terms_with_store(
        self, batch: Batch, stored: StoredLattices, frame_counts: dict[int, int]
    ) -> Tensor:
        """Call `_sum_terms` with the `stored` lattices if they fit, and store any new ones.

        Args:
            batch: The B utterances that were not skipped.
            stored: The lattices that were loaded for all utterances.
            frame_counts: The length of each of the B, by its index among all utterances.
        """
        shapes = {index: [count, self.lang.num_classes] for index, count in frame_counts.items()}
        if stored.shapes == shapes:
            device = batch.scores.device
            uploaded = stored.map_tensors(lambda tensor: upload_tensor(tensor, device))
            batch.fixed_lattices.update(uploaded.stacks)
        stored_count = len(batch.fixed_lattices)
        losses = self._sum_terms(batch)
        if len(batch.fixed_lattices) > stored_count:
            # A search finds no path under scores that contain NaN.
            is_defined = mark_undefined_utterances(batch.scores, batch.mask) == 0
            stored.save(shapes, batch.fixed_lattices, is_defined)
        return losses

    def _sum_terms(self, batch: Batch) -> Tensor:
        """Return (B,) the weighted sum of the objectives' losses."""
        weighted_losses = []
        for function, options, weight in self._terms:
            losses = function(batch, **options)
            if not isinstance(losses, Tensor) or losses.shape != batch.lengths.shape:
                name = getattr(function, "__name__", function)
                raise InputError(
                    f"the objective {name} must return one loss per utterance, shape "
                    f"({len(batch.lengths)},), not {getattr(losses, 'shape', losses)}"
                )
            weighted_losses.append(weight * losses)
        return sum(weighted_losses[1:], weighted_losses[0])


def _log_skipped_utterance(name: str, frame_count: int, min_frames: int) -> None:
    reason = "has no path" if min_frames == NO_PATH_LENGTH else f"needs {min_frames}"
    log.warning(
        "skipping utterance %s: it has %d frames, and its transcript %s", name, frame_count, reason
    )


def select_utterances(values: Any, indices: list[int], batch_size: int) -> Any:
    """Return the entries of `values` at `indices` if it has `batch_size` entries, else `values`."""
    if isinstance(values, list | tuple) and len(values) == batch_size:
        return [values[index] for index in indices]
    if isinstance(values, Lattice | Fsa) and len(values) == batch_size:
        return values[indices]
    if isinstance(values, Tensor | np.ndarray) and values.shape[:1] == (batch_size,):
        return values[indices]
    return values
