"""Converting frame lattices to word or phone lattices, like Kaldi's `lattice-align-words`.

`parse_paths` divides the paths into segments, each of which is a word, a phone, or a gap between
them. Each segment becomes an arc, whose score is the differentiable log-sum of its alignments.
"""

import contextlib

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.text import get_word_key
from fsa_train.engine.acyclic import compute_state_scores
from fsa_train.engine.inputs import Dag
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, gather_rows
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.graphs.lang import Lang
from fsa_train.graphs.lexicon import OPEN_WORDS, Lexicon
from fsa_train.graphs.open_vocabulary import make_word_transitions
from fsa_train.lattice.arcs import compute_total_scores, renumber_states, with_scores
from fsa_train.lattice.host.lexicon_trie import (
    STARTS_AFTER_OTHER_CLASS,
    STARTS_ALWAYS,
    STARTS_NEVER,
    Vocabulary,
)
from fsa_train.lattice.host.transfer import copy_arcs_to_host
from fsa_train.lattice.host.unknown_word_kernels import split_unknown_words
from fsa_train.lattice.host.word_alignment_kernels import (
    EDGE_WORD,
    NO_ARC,
    Parse,
    find_best_alignments,
    parse_paths,
)


def align_phones(fsa: Fsa, lang: Lang, ids: list[str], partial: list[bool], outline: bool) -> Fsa:
    """Return lattices with an arc for each unit. The arguments are those of `align_words`."""
    class_units, unit_start_types = get_class_tables(fsa, lang)
    units = np.arange(1, len(lang.units))
    vocabulary = Vocabulary(
        class_units=class_units,
        unit_start_types=unit_start_types,
        row_splits=np.r_[0, units],
        units=units,
        words=units,
        unknown_transitions=_make_empty_transitions(lang),
        unknown_word=0,
        optional_final_unit=0,
        checks_words=False,
        merges_blanks=outline,
    )
    graph, words = copy_arcs_to_host(fsa)
    parse = parse_paths(graph, words, vocabulary, np.array(partial))
    result, alignments = _build_segment_lattices(fsa, graph, parse, outline)
    _compare_total_scores(fsa, _compute_detached_totals(result), ids)
    if alignments is not None:
        result.aux_labels = fsa.get_arc_words()[alignments.values].merge_rows(alignments.offsets)
    return result.replace(label_symbols=lang.units)


def align_words(fsa: Fsa, lang: Lang, ids: list[str], partial: list[bool], outline: bool) -> Fsa:
    """Convert frame lattices to lattices with an arc for each word.

    Args:
        fsa: B frame lattices.
        lang: The `Lang` that compiled their graph.
        ids: B utterance ids, for error messages.
        partial: Whether each lattice's paths can end within a word.
        outline: Whether to merge blanks into the preceding word, and to omit the best alignments
            and the attributes that are summed along them.

    Returns:
        The word lattices. Unless `outline` is set, their word table is extended with any
        open-vocabulary words.

    Raises:
        InputError: The lattices have no words, or their classes, words or paths do not fit `lang`.
    """
    if fsa.aux_labels is None:
        raise InputError("this lattice has no words, as its graph had no aux_labels")
    graph, words = copy_arcs_to_host(fsa)
    vocabulary, lexicon, table = _make_word_vocabulary(fsa, lang, np.unique(words.ids), outline)

    def build_word_lattices(vocabulary: Vocabulary) -> tuple[Fsa, SymbolTable, Tensor]:
        """Return the word lattices, their word table, and (B,) the total scores of all parses."""
        parse = parse_paths(graph, words, vocabulary, np.array(partial))
        if outline or not vocabulary.unknown_transitions.any():
            result, _ = _build_segment_lattices(fsa, graph, parse, outline)
            return result, table, _compute_detached_totals(result)
        edge_scores, edge_units = _compute_edge_scores_and_units(parse, graph, vocabulary)
        parse, prefixes, total_scores = split_unknown_words(
            parse, edge_scores, edge_units, vocabulary.unknown_word, len(table)
        )
        extended_table = _add_unknown_words(parse.edges[EDGE_WORD], prefixes, table, lexicon)
        result, _ = _build_segment_lattices(fsa, graph, parse, outline)
        return result, extended_table, torch.from_numpy(total_scores).to(fsa.device)

    result, word_table, total_scores = build_word_lattices(vocabulary)
    is_ambiguous = _compare_total_scores(fsa, total_scores, ids)
    if is_ambiguous:
        # The lexicon divides some path into the same words in two ways, so it was counted twice.
        # In the decoding graphs of a Lang, the frames of the output labels distinguish the two.
        strict_result, strict_table, total_scores = build_word_lattices(
            vocabulary._replace(outputs_on_last_unit=True)
        )
        with contextlib.suppress(InputError):  # Other graphs output their words elsewhere.
            _compare_total_scores(fsa, total_scores, ids)
            result = strict_result
            word_table = strict_table
    result.aux_labels = result.labels
    return result.replace(label_symbols=word_table, word_symbols=word_table)


def get_class_tables(fsa: Fsa, lang: Lang) -> tuple[np.ndarray, np.ndarray]:
    """Return the `class_units` (C,) and `unit_start_types` (C,) of a `Vocabulary` for `lang`.

    Raises:
        InputError: The frame lattices `fsa` have a class that `lang` lacks.
    """
    max_class = int(fsa.labels.max()) if fsa.num_arcs else -1
    if max_class >= lang.num_classes:
        raise InputError(
            f"the lattice has class {max_class}, but lang.num_classes is {lang.num_classes}"
        )
    entry_classes = lang.topology_classes.forward_classes[1:, 0]
    self_loop_classes = lang.topology_classes.self_loop_classes[1:, 0]
    unit_start_types = np.full(lang.num_classes, STARTS_NEVER, np.int64)
    unit_start_types[entry_classes] = np.where(
        entry_classes == self_loop_classes, STARTS_AFTER_OTHER_CLASS, STARTS_ALWAYS
    )
    return lang.class_units, unit_start_types


def mark_unit_starts[T: (np.ndarray, Tensor)](start_types: T, is_new_class: T) -> T:
    """Return (N,) whether each of N frames starts a unit, as `is_unit_start` does in kernels.

    Args:
        start_types: (N,) the entry of `unit_start_types` for each frame's class.
        is_new_class: (N,) whether that class differs from the previous frame's.
    """
    starts_after_other_class = (start_types == STARTS_AFTER_OTHER_CLASS) & is_new_class
    return (start_types == STARTS_ALWAYS) | starts_after_other_class


def _make_empty_transitions(lang: Lang) -> np.ndarray:
    """Return `Vocabulary.unknown_transitions` that accept no open-vocabulary word."""
    return np.zeros((3, len(lang.units)), np.int64)


def _make_word_vocabulary(
    fsa: Fsa, lang: Lang, word_ids: np.ndarray, outline: bool
) -> tuple[Vocabulary, Lexicon, SymbolTable]:
    """Return the vocabulary of the lattices' sorted `word_ids`, its lexicon, and its word table."""
    table = fsa.word_symbols or lang.words
    if len(word_ids) and word_ids[-1] >= len(table):
        raise InputError(
            f"the lattice has word {word_ids[-1]}, but its word table ends at {len(table) - 1}"
        )
    lexicon = lang.lexicon
    lexicon_ids = word_ids
    if table is not lang.words:
        symbols = table.get_symbols(word_ids.tolist())
        lexicon = lexicon.with_words(symbols)
        lexicon_ids = np.array([lexicon.find_word(symbol) or 0 for symbol in symbols], np.int64)
        if any(lexicon.convert_word(symbol) != symbol for symbol in symbols):
            table = lexicon.convert_table(table)
    word_splits, row_splits, units, _ = lexicon.select_pronunciations(lexicon_ids)
    pronunciation_counts = np.diff(word_splits)
    words = word_ids.repeat(pronunciation_counts)
    if lang.silence:  # Silence is parsed as word 0, with a pronunciation of one unit.
        row_splits = np.r_[row_splits, row_splits[-1] + 1]
        units = np.r_[units, lang.silence]
        words = np.r_[words, 0]

    unpronounced_ids = word_ids[pronunciation_counts == 0].tolist()
    unknown_word = next((id for id in unpronounced_ids if get_word_key(table[id]) in OPEN_WORDS), 0)
    unknown_transitions = _make_empty_transitions(lang)
    if unknown_word:
        # A version 1 graph has no unknown_scores, and ends every such word with a delimiter.
        unknown_transitions = make_word_transitions(lexicon, "unknown_scores" in fsa.attributes)
    class_units, unit_start_types = get_class_tables(fsa, lang)
    vocabulary = Vocabulary(
        class_units=class_units,
        unit_start_types=unit_start_types,
        # Fixed dtypes keep numba from compiling the kernel again.
        row_splits=row_splits.astype(np.int64),
        units=units.astype(np.int64),
        words=words,
        unknown_transitions=unknown_transitions,
        unknown_word=unknown_word,
        optional_final_unit=lexicon.optional_final_unit,
        checks_words=True,
        merges_blanks=outline,
    )
    return vocabulary, lexicon, table


def _build_segment_lattices(
    fsa: Fsa, graph: CsrGraph, parse: Parse, outline: bool
) -> tuple[Fsa, Ragged | None]:
    """Build lattices whose states are the boundary nodes of a parse, and whose arcs are segments.

    Args:
        fsa, graph: The frame lattices, and their copy on the CPU.
        parse: Their parse.
        outline: Whether to omit the best alignments.

    Returns:
        The lattices with W arcs and, unless `outline` is set, W rows with the arcs of `fsa` on each
        segment's best alignment.
    """
    node_offsets, origins, edges = parse
    src_nodes, dst_nodes, arcs, labels = edges
    is_end_edge = origins[dst_nodes] == dst_nodes
    end_edges = np.flatnonzero(is_end_edge)
    end_edges = end_edges[np.argsort(origins[src_nodes[end_edges]], kind="stable")]

    def to_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(fsa.device)

    # One forward pass sums the alignments of all the segments: every edge out of a boundary node is
    # moved to the lattice's start node, so that each segment starts from a score of 0.
    start_nodes = node_offsets[:-1].repeat(np.diff(node_offsets))[src_nodes]
    moved_src_nodes = np.where(origins[src_nodes] == src_nodes, start_nodes, src_nodes)
    inner_edges = np.flatnonzero(~is_end_edge)
    inner_edges = inner_edges[np.argsort(moved_src_nodes[inner_edges], kind="stable")]
    local_src = to_device((moved_src_nodes - start_nodes)[inner_edges])
    local_dst = to_device((dst_nodes - start_nodes)[inner_edges])
    edge_offsets = np.searchsorted(moved_src_nodes[inner_edges], node_offsets)
    dag = Dag((local_src, local_dst), node_offsets, edge_offsets)
    alphas = compute_state_scores(dag, fsa.scores[to_device(arcs[inner_edges])])
    end_edge_scores = gather_rows(fsa.scores, to_device(arcs[end_edges]))
    scores = alphas[to_device(moved_src_nodes[end_edges])] + end_edge_scores

    segment_src = origins[src_nodes[end_edges]]
    segment_dst = dst_nodes[end_edges]
    result = renumber_states(
        fsa.replace(attributes={}),
        to_device(np.zeros_like(end_edges)),  # Any arc will do, as its columns are replaced below.
        to_device(segment_src),
        to_device(segment_dst),
        node_offsets,
    )
    result.labels = to_device(labels[end_edges]).int()
    if not outline:
        alignments = Ragged(*map(to_device, find_best_alignments(parse, graph.scores, end_edges)))
        return _attach_alignments(result, scores, fsa, alignments), alignments

    # Except for a start node, a node is entered either by an arc, which gives its frame, or by the
    # end of a segment, which takes no time.
    node_frames = np.zeros(len(origins), np.int32)
    has_arc = arcs != NO_ARC
    node_frames[dst_nodes[has_arc]] = fsa.end.cpu().numpy()[arcs[has_arc]]
    node_frames[dst_nodes[~has_arc]] = node_frames[src_nodes[~has_arc]]
    result = with_scores(
        result,
        scores.to(fsa.scores.dtype),
        torch.zeros_like(result.scores),
        start=to_device(node_frames[segment_src]),
        end=to_device(node_frames[segment_dst]),
    )
    return result, None


def _attach_alignments(segments: Fsa, scores: Tensor, fsa: Fsa, alignments: Ragged) -> Fsa:
    """Give each segment its score, and the times, classes and attributes of its best alignment.

    Each floating-point attribute, such as `graph_scores`, is summed along the alignment. The
    acoustic score is what remains of the segment's score.

    Args:
        segments: Lattices with W arcs.
        scores: (W,) the log-sum of each segment's alignments.
        fsa: The frame lattices.
        alignments: W rows of arcs of `fsa`.
    """
    row_splits = alignments.offsets
    arcs = alignments.values
    attribute_sums = {
        name: Ragged(row_splits, column[arcs].double()).sum_rows().to(column.dtype)
        for name, column in fsa.attributes.items()
        if isinstance(column, Tensor) and column.is_floating_point() and name != "acoustic_scores"
    }
    graph_scores = attribute_sums.pop("graph_scores")
    classes = fsa.labels[arcs]
    return with_scores(
        segments,
        (scores - graph_scores).to(fsa.scores.dtype),
        graph_scores,
        start=fsa.start[arcs[row_splits[:-1]]],
        end=fsa.end[arcs[row_splits[1:] - 1]],
        classes=Ragged.from_mask(classes, classes >= 0).merge_rows(row_splits),
        **attribute_sums,
    )


@torch.no_grad()
def _compute_detached_totals(fsa: Fsa) -> Tensor:
    return compute_total_scores(fsa)


def _compare_total_scores(fsa: Fsa, parse_totals: Tensor, ids: list[str]) -> bool:
    """Compare the total scores (B,) of the parses with those of the frame lattices `fsa`.

    Returns:
        Whether a parse total is higher, which means that some path has several parses.

    Raises:
        InputError: A parse total is lower, which means that some path has no parse.
    """
    lattice_totals = _compute_detached_totals(fsa)
    tolerance = 1e-3 + 1e-5 * lattice_totals.abs()
    is_lower = (parse_totals < lattice_totals - tolerance).tolist()
    failed_ids = [id for id, has_failed in zip(ids, is_lower, strict=True) if has_failed]
    if failed_ids:
        raise InputError(
            f"alignment failed for utterances {format_name_list(failed_ids)}: the units of some "
            "paths match no pronunciations of their words in lang. Pass the Lang that compiled "
            "the graph"
        )
    return bool((parse_totals > lattice_totals + tolerance).any())


def _compute_edge_scores_and_units(
    parse: Parse, graph: CsrGraph, vocabulary: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """Return (E,) the score of each edge of `parse`, and (E,) the unit that it starts, or 0."""
    src_nodes, dst_nodes, arcs, _ = parse.edges
    has_arc = arcs != NO_ARC
    classes = np.where(has_arc, graph.labels[arcs], -1)
    # A boundary node keeps -1, which differs from every class.
    last_classes = np.full(len(parse.origins), -1)
    last_classes[dst_nodes] = classes
    start_types = vocabulary.unit_start_types[classes]
    is_new_class = classes != last_classes[src_nodes]
    starts_unit = (classes >= 0) & mark_unit_starts(start_types, is_new_class)
    scores = np.where(has_arc, graph.scores[arcs], 0).astype(np.float64)
    return scores, np.where(starts_unit, vocabulary.class_units[classes], 0)


def _add_unknown_words(
    labels: np.ndarray, prefixes: np.ndarray, table: SymbolTable, lexicon: Lexicon
) -> SymbolTable:
    """Convert the unit sequences of open-vocabulary words to text, and give them word ids.

    Args:
        labels: (E,) the words of the edges, where `len(table) + p` stands for prefix p. Those are
            replaced in place with ids of the new table, or with 0 if they are only punctuation.
        prefixes: (2, P) from `split_unknown_words`.
        table: The lattices' word table.
        lexicon: The lexicon whose tokenizer joins the units.

    Returns:
        An extension of `table` with the new words.
    """
    assert lexicon.tokenizer is not None
    is_prefix = labels >= len(table)
    unique_prefixes, inverse_indices = np.unique(
        labels[is_prefix] - len(table), return_inverse=True
    )
    parents, last_units = prefixes.tolist()
    unit_symbols = list(lexicon.units)
    extended_table = table.make_extension()
    word_ids = []
    for prefix in unique_prefixes.tolist():
        reversed_units = []
        while prefix:
            reversed_units.append(unit_symbols[last_units[prefix]])
            prefix = parents[prefix]
        word = "".join(lexicon.tokenizer.join_units(reversed_units[::-1]).split())
        is_word = word.isalnum() or lexicon.split_transcript(word)
        word_ids.append(extended_table.add(lexicon.format_word(word)) if is_word else 0)
    labels[is_prefix] = np.array(word_ids, np.int64)[inverse_indices]
    return extended_table
