"""The compilation steps that the graphs of a Lang have in common."""

import functools

import numpy as np
import torch

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.graphs.context import (
    add_context,
    list_label_names,
    list_tied_units,
    make_tree_topology,
    mark_word_ends,
)
from fsa_train.graphs.determinize import determinize_numerators
from fsa_train.graphs.final_delimiter import make_delimiter_optional
from fsa_train.graphs.lang_parts import LangParts
from fsa_train.graphs.lexicon import SILENCE, Lexicon
from fsa_train.graphs.lexicon_composition import UnitGraph
from fsa_train.graphs.topology import TopologyExpansion, expand_topology, make_topology
from fsa_train.graphs.word_graphs import Unigram
from fsa_train.lm.estimation import UnitNgram


class GraphCompiler:
    """Compiles word graphs to unit graphs, and unit graphs to class graphs.

    It holds no word table, so a Lang shares its compiler with the results of `Lang.with_words`.

    Attributes:
        topology: The HMMs of the units or, with biphones, of the tied units.
        classes: The symbol table of the C classes.
        class_units: (C,) the unit of each class, or 0 for the blank.
        silence: The silence unit, or 0 for none.
        unit_labels: The symbol table of the unit n-gram's labels.
    """

    def __init__(self, parts: LangParts) -> None:
        units = parts.lexicon.units
        self._unit_lm = parts.unit_lm
        self._word_lm = parts.word_lm
        self._tying_table = parts.tying_table
        self._optional_final_unit = parts.lexicon.optional_final_unit
        self.silence = units.id(SILENCE) if parts.silence_probability else 0
        unit_count = len(units) - 1
        self._word_end_offset = unit_count if parts.word_position else 0
        label_names = list_label_names(list(units), parts.word_position)
        self.unit_labels = SymbolTable(label_names) if parts.word_position else units
        if parts.tree_leaves is not None:
            self._tying_table, self.topology, class_names, hmm_units = make_tree_topology(
                parts.tree_leaves, parts.topology, list(units), parts.blank
            )
        else:
            if parts.tying_table is None:
                hmm_names = label_names[1:]
                hmm_labels = np.arange(len(label_names))
            else:
                hmm_names, hmm_labels = list_tied_units(parts.tying_table, label_names)
            hmm_units = np.where(hmm_labels > unit_count, hmm_labels - unit_count, hmm_labels)
            self.topology, class_names = make_topology(parts.topology, hmm_names, parts.blank)
        self.classes = SymbolTable(class_names)
        self.class_units = np.zeros(len(class_names), np.int64)
        for hmm_classes in (self.topology.forward_classes, self.topology.self_loop_classes):
            self.class_units[hmm_classes[1:]] = hmm_units[1:, None]

    def require_unit_lm(self) -> UnitNgram:
        """Return the unit n-gram, or raise an InputError if there is none."""
        if self._unit_lm is None:
            raise InputError(
                "this Lang has no unit n-gram, because its directory has neither P.arpa nor "
                "P.fst.txt; add one, or pass transcripts to Lang.load"
            )
        return self._unit_lm

    def require_word_lm(self) -> CsrGraph:
        """Return the training text's word n-gram, or raise an InputError if there is none."""
        if self._word_lm is None:
            raise InputError(
                "this Lang has no word n-gram; pass transcripts to Lang.load or, for a decoding "
                "graph, pass lm"
            )
        return self._word_lm

    @functools.cached_property
    def unigram(self) -> Unigram:
        """The lowest order of the word n-gram."""
        return Unigram.from_ngram(self.require_word_lm())

    def compile_unit_numerators(
        self, word_graphs: CsrGraph, lexicon: Lexicon
    ) -> tuple[CsrGraph, np.ndarray]:
        """Compile word graphs to deterministic unit graphs with the unit n-gram's scores.

        Pronunciations and silences have no scores, so each path scores as in the denominator.

        Args:
            word_graphs: Graphs over the ids of `lexicon.words`.
            lexicon: The Lang's lexicon, or an extension of it.

        Returns:
            The result of `determinize_numerators`.
        """
        unit_graph = lexicon.compose_with(word_graphs, self.silence, silence_probability=None)
        if self._optional_final_unit:
            unit_graph, _ = make_delimiter_optional(unit_graph, self._optional_final_unit)
        if self._word_end_offset:
            unit_graph = mark_word_ends(unit_graph, self._word_end_offset)
        return determinize_numerators(
            unit_graph.graph, unit_graph.word_states, self.require_unit_lm()
        )

    def expand_units(self, unit_graphs: CsrGraph) -> TopologyExpansion:
        """Return the class graphs of `unit_graphs`, by applying any context and the topology."""
        if self._tying_table is None:
            return expand_topology(unit_graphs, self.topology)
        context_graphs, context_arc_map = add_context(unit_graphs, self._tying_table)
        expansion = expand_topology(context_graphs, self.topology)
        # The appended entry maps index -1 to -1.
        return expansion._replace(arc_map=np.append(context_arc_map, -1)[expansion.arc_map])

    def make_decoding_graphs(
        self, unit_graph: UnitGraph, words: SymbolTable, **arc_scores: np.ndarray
    ) -> Fsa:
        """Expand unit graphs to class graphs that output words.

        Args:
            unit_graph: Unit graphs with A arcs.
            words: The table of the ids in `unit_graph.words`.
            **arc_scores: (A,) arrays, which become attributes of the result.

        Returns:
            A stack whose `aux_labels` are word ids, with the attribute `lm_scores`.
        """
        if self._optional_final_unit:
            unit_graph, arc_map = make_delimiter_optional(unit_graph, self._optional_final_unit)
            arc_scores = {name: values[arc_map] for name, values in arc_scores.items()}
        if self._word_end_offset:
            unit_graph = mark_word_ends(unit_graph, self._word_end_offset)
        expansion = self.expand_units(unit_graph.graph)

        def gather_arc_values(values: np.ndarray, dtype: type) -> torch.Tensor:
            # The arcs that derive from no unit arc have index -1, and get the appended 0.
            return torch.from_numpy(np.append(values, 0).astype(dtype)[expansion.arc_map])

        fsa = expansion.fsa
        word_ids = gather_arc_values(unit_graph.words, np.int32)
        if self._optional_final_unit:
            # A final arc can output a word only as a ragged label, since a plain one must be -1.
            fsa.aux_labels = Ragged.from_words(word_ids)
        else:
            fsa.aux_labels = word_ids.where(fsa.labels >= 0, -1)
        lm_scores = unit_graph.graph.scores - unit_graph.lexicon_scores
        for name, values in {"lm_scores": lm_scores, **arc_scores}.items():
            fsa.attributes[name] = gather_arc_values(values, np.float32)
        fsa.label_symbols = self.classes
        fsa.word_symbols = words
        return fsa
