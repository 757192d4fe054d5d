"""Replacing the first-pass language model's scores in lattices with those of another model.

An open-vocabulary word is one that the first-pass LM lacks, and that a graph compiled with
`unknown_cost` recognised unit by unit. Its cost is in the attribute `unknown_scores`.
"""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import PathLike
from fsa_train.common.text import SPECIAL_SYMBOLS, get_word_key
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lexicon import OPEN_WORDS, UNKNOWN
from fsa_train.lattice.arcs import get_utterance_indices, with_scores
from fsa_train.lattice.host.composition import BACKOFF_ONLY_LABEL, compose_acceptor
from fsa_train.lattice.host.disambiguation import remove_duplicate_paths
from fsa_train.lattice.host.transfer import ArcWords, copy_arcs_to_host
from fsa_train.lattice.scales import Scales, gather_word_penalties, get_lm_scores
from fsa_train.lm.language_model import LanguageModel

log = logging.getLogger(__name__)

# This is KenLM's score for a word if the LM lacks both it and <unk>.
_MISSING_WORD_SCORE = -100 * math.log(10)


def rescore_lattices(
    fsa: Fsa,
    ids: list[str],
    scales: list[Scales],
    lm: LanguageModel | PathLike,
    lm_scale: float | None,
    old_lm: LanguageModel | PathLike | None,
) -> tuple[Fsa, list[Scales]]:
    """Remove duplicate paths and the old LM scores, and compose the lattices with `lm`.

    Args:
        fsa: B frame or word lattices.
        ids: Their utterance ids, for messages.
        scales: Their scales.
        lm, lm_scale, old_lm: As in `Lattice.rescore`.

    Returns:
        The rescored lattices and their scales.
    """
    if fsa.word_symbols is None:
        raise InputError("rescoring needs the lattice's word table, but word_symbols is None")
    has_lm_scores = "lm_scores" in fsa.attributes
    ids_without_scales = [
        id for id, lattice_scales in zip(ids, scales, strict=True) if not lattice_scales.is_known
    ]
    if old_lm is not None and has_lm_scores:
        raise InputError("old_lm is for lattices with no lm_scores, and these have them")
    if ids_without_scales and not has_lm_scores and old_lm is None:
        raise InputError(
            f"the lattices of {format_name_list(ids_without_scales)} do not separate the "
            "first-pass LM's scores from their other scores: pass that LM as old_lm, or assign "
            "lattice.fsa.lm_scores"
        )
    if lm_scale is not None:
        scales = [lattice_scales._replace(lm=float(lm_scale)) for lattice_scales in scales]
    elif ids_without_scales:
        names = format_name_list(ids_without_scales)
        log.warning("no LM scale is recorded for %s: pass lm_scale", names)

    graph, words = copy_arcs_to_host(fsa)
    old_scores = get_lm_scores(fsa, scales)
    # Disambiguation packs several words into one integer, so it needs small word ids.
    unique_ids, word_indices = _renumber_words(words.ids)
    graph, words, arc_map = remove_duplicate_paths(
        fsa, graph, words._replace(ids=word_indices), old_scores, ids
    )
    words = words._replace(ids=unique_ids[words.ids])

    # The old LM scores are removed first, so that the composition has one column less to copy.
    attributes = {name: column for name, column in fsa.attributes.items() if name != "lm_scores"}
    fsa = fsa.replace(attributes=attributes)
    if old_lm is not None:
        old_lm = _load_lm(old_lm)
        fsa, old_scores = _compose_lm(fsa, graph, words, arc_map, old_lm, scales, old_lm)
        graph, words = copy_arcs_to_host(fsa)
        arc_map = np.arange(fsa.num_arcs)
    fsa.graph_scores = fsa.graph_scores - old_scores
    fsa, lm_scores = _compose_lm(fsa, graph, words, arc_map, _load_lm(lm), scales, old_lm)
    graph_scores = fsa.graph_scores + lm_scores
    return with_scores(fsa, fsa.acoustic_scores, graph_scores, lm_scores=lm_scores), scales


def _load_lm(lm: LanguageModel | PathLike) -> LanguageModel:
    return lm if isinstance(lm, LanguageModel) else LanguageModel.load(lm)


def _renumber_words(word_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `word_ids`, preceded by 0, and each word's index among them."""
    is_used = np.zeros(word_ids.max(initial=0) + 1, np.bool_)
    is_used[0] = True
    is_used[word_ids] = True
    unique_ids = np.flatnonzero(is_used)
    indices = np.empty(len(is_used), np.int64)
    indices[unique_ids] = np.arange(len(unique_ids))
    return unique_ids, indices[word_ids]


def _compose_lm(
    fsa: Fsa,
    graph: CsrGraph,
    words: ArcWords,
    arc_map: np.ndarray,
    lm: LanguageModel,
    scales: list[Scales],
    old_lm: LanguageModel | None,
) -> tuple[Fsa, Tensor]:
    """Split the lattices' states by LM history, and score their words.

    Args:
        fsa, graph, words, arc_map: The lattices, as `compose_acceptor` takes them, but with their
            own word ids.
        lm: The model to compose with.
        scales: The scales of each lattice, which give the factor for the LM's scores.
        old_lm: The first-pass LM, if it was given. A word that it cannot score is an
            open-vocabulary word, and gets only the back-off scores of `lm`.

    Returns:
        The new lattices with A arcs, and (A,) the weighted LM scores, which they do not include.
    """
    assert fsa.word_symbols is not None
    unique_ids, word_indices = _renumber_words(words.ids)
    symbols = fsa.word_symbols.get_symbols(unique_ids[1:].tolist())
    symbol_labels = list(map(lm.find_label, symbols))
    is_open_vocabulary = "unknown_scores" in fsa.attributes
    if not (is_open_vocabulary or any(symbol_labels)) and any(
        get_word_key(symbol) not in (*SPECIAL_SYMBOLS, UNKNOWN) for symbol in symbols
    ):
        raise InputError(f"the LM has none of the lattice's words ({format_name_list(symbols)})")
    unique_labels = np.array([0, *(-1 if label is None else label for label in symbol_labels)])
    labels = unique_labels[word_indices]
    if is_open_vocabulary:
        fsa, labels = _handle_open_vocabulary_words(fsa, words, arc_map, labels, scales)
    if old_lm is not None and old_lm.find_label(UNKNOWN) is None:
        is_open_word = np.array([False, *(old_lm.find_label(symbol) is None for symbol in symbols)])
        labels[is_open_word[word_indices]] = BACKOFF_ONLY_LABEL
    unused_label = len(lm.labels) + 1
    labels[labels < 0] = lm.find_label(UNKNOWN) or unused_label

    acceptor = lm.graph._replace(starts=lm.graph.starts.repeat(len(fsa)))
    # The caller recomputes `scores`. As an alias of another column, it needs no copy of its own.
    fsa = fsa.replace(scores=fsa.graph_scores)
    result, lm_scores = compose_acceptor(
        fsa, graph, words._replace(ids=labels), acceptor, _MISSING_WORD_SCORE, arc_map
    )
    lm_scores = lm_scores.to(result.scores.dtype)
    if is_open_vocabulary:
        lm_scores = lm_scores + result.unknown_scores
    lm_scales = [lattice_scales.lm for lattice_scales in scales]
    factors = lm_scores.new_tensor(lm_scales)
    if len(set(lm_scales)) == 1:
        return result, lm_scores * factors[0]
    return result, lm_scores * factors[get_utterance_indices(result)]


def _handle_open_vocabulary_words(
    fsa: Fsa, words: ArcWords, arc_map: np.ndarray, labels: np.ndarray, scales: list[Scales]
) -> tuple[Fsa, np.ndarray]:
    """Treat the open-vocabulary words as a decoding graph of the new LM would.

    A word that the LM lacks backs off, and keeps the score of its units and its `unknown_scores`.
    A word that the LM has becomes an ordinary word, with neither score.

    Args:
        fsa, words, arc_map, scales: As in `_compose_lm`.
        labels: The LM's label for each of `words.ids`, or -1 if it has none.

    Returns:
        `fsa` with those scores removed from the words that the LM has, and `labels` with
        `BACKOFF_ONLY_LABEL` for the other open-vocabulary words.
    """
    table = fsa.word_symbols
    assert table is not None
    if "classes" not in fsa.attributes:  # In a frame lattice, one id stands for all such words.
        open_word_id = max((table.id(word) for word in OPEN_WORDS if word in table), default=-1)
        return fsa, np.where(words.ids == open_word_id, BACKOFF_ONLY_LABEL, labels)
    arcs_by_word = arc_map.repeat(np.diff(words.row_splits))
    is_open_word = (fsa.unknown_scores != 0).cpu().numpy()[arcs_by_word]
    is_in_lm = torch.zeros_like(fsa.labels, dtype=torch.bool)
    is_in_lm[torch.from_numpy(arcs_by_word[is_open_word & (labels > 0)]).to(fsa.device)] = True
    word_penalties = gather_word_penalties(fsa, scales)
    fsa = fsa.replace()
    fsa.graph_scores = fsa.graph_scores.where(~is_in_lm, -word_penalties)
    fsa.unknown_scores = fsa.unknown_scores.masked_fill(is_in_lm, 0)
    return fsa, np.where(is_open_word & (labels < 0), BACKOFF_ONLY_LABEL, labels)
