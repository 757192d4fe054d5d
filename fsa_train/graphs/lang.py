"""`Lang`: the words, units and topology of a language, and the graphs compiled from them."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fsa_train.common.autograd import exclude_methods_from_compilation
from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.common.text import normalize_word
from fsa_train.engine.inputs import copy_to_device
from fsa_train.fsa import csr_graph
from fsa_train.fsa.fsa import Fsa, as_fsa
from fsa_train.fsa.ragged import Ragged
from fsa_train.fsa.symbols import HashedId
from fsa_train.graphs.alignment_estimates import (
    FrameAlignment,
    estimate_from_alignments,
    make_alignment_parts,
)
from fsa_train.graphs.compiler import GraphCompiler
from fsa_train.graphs.determinize import assign_words_to_arcs
from fsa_train.graphs.icefall import read_icefall
from fsa_train.graphs.lang_parts import (
    LANG_FILE,
    LangParts,
    Units,
    choose_units,
    estimate_missing_parts,
    find_generated_words,
    make_lexicon,
)
from fsa_train.graphs.lang_storage import load_lang, save_lang
from fsa_train.graphs.lexicon import Lexicon, collect_words, split_transcript
from fsa_train.graphs.lexicon_composition import compose_lexicon
from fsa_train.graphs.lexicon_formats import read_entries
from fsa_train.graphs.open_vocabulary import compose_open_lexicon
from fsa_train.graphs.topology import TopologyExpansion
from fsa_train.graphs.word_graphs import (
    WordGraph,
    assign_silence_probabilities,
    convert_word_fsas,
    read_word_graph,
)
from fsa_train.lm.estimation import make_unit_graph

type Transcript = str | Sequence[str] | Sequence[int]  # a text, its words, or their ids


@exclude_methods_from_compilation
class Lang:
    """Compiles numerator, denominator and decoding graphs. Create one with `build` or `load`.

    A unit is a phone, a character or a sentencepiece piece. A class is a column of the acoustic
    scores (Kaldi's pdf-id), and the topology maps each unit to sequences of classes.

    No method changes a Lang's words or graphs, so threads and DataLoader workers can share one.

    Attributes:
        words: The symbol table of the words. Id 0 is epsilon.
        units: The symbol table of the units. Id 0 is epsilon.
        classes: The symbol table of the C classes.
        class_units: (C,) an int64 array with the unit of each class, or 0 for the blank.
        lexicon: The pronunciations of `words`, and the tokenizer for other words.
        topology: The name of the topology: "ctc", "chain" or "hmm".
        topology_classes: The classes of each unit's HMM states.
        blank: The class of the blank, if the topology is "ctc".
        silence: The id of the unit `SIL`, or 0 if `silence_probability` is 0.
        silence_probability: The probability of a silence before and after each word.
        generated_words: The training words whose pronunciations `g2p` generated.
        has_trees: Whether biphones are tied by decision trees.
    """

    def __init__(self, parts: LangParts) -> None:
        self._parts = parts
        self._compiler = GraphCompiler(parts)
        self.lexicon = parts.lexicon
        self.words = parts.lexicon.words
        self.units = parts.lexicon.units
        self.classes = self._compiler.classes
        self.class_units = self._compiler.class_units
        self.topology = parts.topology
        self.topology_classes = self._compiler.topology
        self.blank = parts.blank
        self.silence = self._compiler.silence
        self.silence_probability = parts.silence_probability
        self.generated_words = parts.generated_words
        self.has_trees = parts.tree_leaves is not None

    @staticmethod
    def build(
        transcripts: Iterable[str | Sequence[str]],
        lexicon: PathLike | Mapping[str, Any] | None = None,
        units: Units | None = None,
        topology: str = "ctc",
        blank: int | None = None,
        silence_probability: float | None = None,
        unit_order: int = 2,
        word_order: int = 2,
        num_pieces: int = 500,
        biphone_classes: int | None = None,
        spell_missing: bool = False,
        keep_case: bool = False,
        g2p: bool = False,
        word_position: bool = False,
        aligner: Callable[["Lang"], Iterable[FrameAlignment]] | None = None,
    ) -> "Lang":
        """Build a Lang from the training text, with a unit n-gram and a word n-gram.

        Args:
            transcripts: The training text: a string or a list of words for each utterance.
            lexicon: A file of `WORD [PROBABILITY] PHONE...` lines; or a dict from each word to a
                pronunciation such as `"K AE T"`, to a list of those, or to a dict from those to
                their probabilities.
            units: "phones" (the default with a lexicon), "characters" (the default without),
                "sentencepiece", the path of a sentencepiece `.model`, or a character vocabulary.
                That is a list in order of class, a dict from tokens to classes, or the path of a
                `.json` file with such a dict.
            topology: "ctc" (one class per unit, and a blank), "chain" (one class for a unit's
                first frame and one for the rest) or "hmm" (three states per unit).
            blank: The class of the CTC blank. The default is a vocabulary's `<pad>` or `<blk>`
                token; without one, the last class for a dict or a NeMo vocabulary; and otherwise 0.
            silence_probability: The probability of the unit `SIL` before and after each word, in
                [0, 1). The default is 0.5, except that under "ctc" it is 0 and blanks fill pauses.
            unit_order: The order of the unit n-gram in the numerator and the denominator.
            word_order: The order of the word n-gram that `decoding_graph` uses by default.
            num_pieces: The number of units that `units="sentencepiece"` trains.
            biphone_classes: If set, each unit depends on the preceding unit, and these biphones
                are tied to this number of classes, by their frequency unless there is an `aligner`.
            spell_missing: Whether to tokenize the words that `lexicon` lacks into letters, which
                become additional units.
            keep_case: Whether case and punctuation distinguish words, such as `Yes,` and `yes`.
            g2p: Whether a grapheme-to-phoneme model, trained on `lexicon`, generates pronunciations
                for the words that it lacks, also in later transcripts and LMs. `spell_missing`
                takes precedence.
            word_position: Whether a phone at the end of a word is distinct from the same phone
                elsewhere, in the unit n-gram and in the classes. Trees separate the two only where
                the data supports it.
            aligner: A function that aligns training utterances with the three-state monophone Lang
                that it is given. The alignments give the probabilities of pronunciations and, if
                `silence_probability` is not set, of a silence after each word. Biphones are tied
                by decision trees, to at most `biphone_classes` classes.

        Returns:
            The new Lang.

        Raises:
            InputError: An argument or a file is invalid, or too many words have no pronunciation.
        """
        estimates_silence = silence_probability is None
        if silence_probability is None:
            silence_probability = 0.0 if topology == "ctc" else 0.5
        if not 0 <= silence_probability < 1:
            raise InputError(f"silence_probability must be in [0, 1), not {silence_probability}")
        entries = [] if lexicon is None else read_entries(lexicon)
        known_keys = {normalize_word(entry.word, keep_case) for entry in entries}
        sentences = [
            split_transcript(text, known_keys, keep_case) for text in _list_transcripts(transcripts)
        ]
        inventory = choose_units(
            sentences,
            units,
            None if lexicon is None else entries,
            blank,
            num_pieces,
            spell_missing,
            g2p,
            keep_case,
        )
        full_lexicon = make_lexicon(
            sentences, entries, inventory, silence_probability > 0, keep_case
        )
        parts = LangParts(
            full_lexicon,
            topology,
            inventory.blank,
            silence_probability,
            generated_words=find_generated_words(sentences, entries, full_lexicon),
            word_position=word_position,
        )
        if word_position and full_lexicon.is_open_vocabulary:
            raise InputError("word_position requires phones: other units mark words themselves")
        if aligner is not None:
            alignments = aligner(Lang(make_alignment_parts(parts)))
            parts = estimate_from_alignments(parts, alignments, biphone_classes, estimates_silence)
            biphone_classes = None
        parts = estimate_missing_parts(parts, sentences, unit_order, word_order, biphone_classes)
        return Lang(parts)

    @staticmethod
    def load(
        folder: PathLike, transcripts: Iterable[Transcript] | None = None, keep_case: bool = False
    ) -> "Lang":
        """Load a Lang that `save` wrote, or an icefall lang directory.

        Args:
            folder: A directory with `lang.safetensors`; or with icefall's `tokens.txt`,
                `words.txt` and `lexicon.txt`, and any `bpe.model`, `P.arpa` or `P.fst.txt`.
            transcripts: The training text. Its new words are added, and any n-gram that the
                directory lacks is estimated from it as a bigram.
            keep_case: As in `build`, for an icefall directory. A saved Lang has this setting.

        Returns:
            The loaded Lang.

        Raises:
            InputError: A file is missing or invalid.
        """
        directory = Path(folder)
        is_icefall = (directory / "tokens.txt").exists() and not (directory / LANG_FILE).exists()
        parts = read_icefall(directory, keep_case) if is_icefall else load_lang(directory)
        if transcripts is not None:
            sentences = list(map(parts.lexicon.split_transcript, _list_transcripts(transcripts)))
            parts = estimate_missing_parts(parts, sentences)
        return Lang(parts)

    def save(self, folder: PathLike) -> None:
        """Write `lang.safetensors`, and export `words.txt` and `classes.txt` for other tools.

        Args:
            folder: The output directory. A Lang that was saved there is replaced.

        Raises:
            InputError: One of the text files exists, and was edited or is from another program.
        """
        directory = Path(folder)
        previous = Lang.load(directory) if (directory / LANG_FILE).exists() else self
        for path, tables in (
            (directory / "words.txt", (self.words, previous.words)),
            (directory / "classes.txt", (self.classes, previous.classes)),
        ):
            replaceable_contents = (table.to_str().encode() for table in tables)
            if path.exists() and path.read_bytes() not in replaceable_contents:
                raise InputError(f"{path}: refusing to replace a file that no Lang wrote")
        save_lang(self._parts, self.classes, directory)

    @property
    def keep_case(self) -> bool:
        """Whether case and punctuation distinguish words."""
        return self.lexicon.keep_case

    @property
    def num_classes(self) -> int:
        """The number of classes, C, which is the last dimension of the acoustic scores."""
        return len(self.classes)

    def word_ids(self, transcript: Transcript, name: str = "") -> list[int]:
        """Look up the words of a transcript.

        A word that `words` lacks but that can be tokenized gets a hashed id: an int that carries
        the word, and that every method that takes transcripts accepts. A tensor or a graph keeps
        only the number, so take the ids for those from `with_words`.

        Args:
            transcript: A text, a list of words or a list of word ids.
            name: It identifies the transcript in error messages.

        Returns:
            The id of each word. A word with no pronunciation gets the id of `<unk>`.

        Raises:
            InputError: An id is invalid, or a word has no pronunciation and there is no `<unk>`.
        """
        return self.lexicon.get_ids(self.lexicon.split_transcript(transcript), name)

    def with_words(self, transcripts: Iterable[Transcript]) -> "Lang":
        """Extend the word table, without changing this Lang.

        The two Langs share their arrays and graphs, so the cost does not depend on their size.

        Args:
            transcripts: Texts, lists of words or lists of word ids.

        Returns:
            A Lang whose `words` end with the new words that can be tokenized; this one if none.
        """
        sentences = map(self.lexicon.split_transcript, _list_transcripts(transcripts))
        words = collect_words(item for sentence in sentences for item in sentence)
        return self._with_lexicon(self.lexicon.with_words(words))

    def resolve_ids(self, word_ids: Sequence[Sequence[int]]) -> tuple["Lang", list[list[int]]]:
        """Replace hashed ids by the ids of an extended word table.

        Args:
            word_ids: The result of `word_ids` for each transcript.

        Returns:
            `with_words(word_ids)`, and each transcript as ids of that Lang's `words`.
        """
        hashed_ids = [item for row in word_ids for item in row if type(item) is HashedId]
        if not hashed_ids:
            return self, list(map(list, word_ids))
        new_words = list(dict.fromkeys(collect_words(hashed_ids)))
        lang = self._with_lexicon(self.lexicon.with_words(new_words))
        new_ids = dict(zip(new_words, lang.word_ids(new_words), strict=True))
        return lang, [
            [new_ids[item.symbol] if type(item) is HashedId else item for item in row]
            for row in word_ids
        ]

    @property
    def unit_lm(self) -> Fsa:
        """The unit n-gram, as a deterministic acceptor of unit ids with no epsilons."""
        graph = make_unit_graph(self._compiler.require_unit_lm())
        return csr_graph.to_fsa(graph).replace(label_symbols=self._compiler.unit_labels)

    @functools.cached_property
    def denominator(self) -> Fsa:
        """The class graph of all unit sequences, with the unit n-gram's scores. It is cached."""
        graph = make_unit_graph(self._compiler.require_unit_lm())
        fsa = self._compiler.expand_units(graph).fsa
        return fsa.replace(stacked=False, label_symbols=self.classes)

    def get_denominator(self, device: torch.device) -> Fsa:
        """Return `denominator` on `device`. The copy is cached, with the engine's tables for it."""
        return copy_to_device(self.denominator, device)

    def numerator(self, transcripts: Iterable[Transcript]) -> Fsa:
        """Compile the numerator graphs of transcripts.

        A numerator has the denominator's paths whose units are a pronunciation of the transcript,
        each exactly once and with the same score.

        Args:
            transcripts: B texts, lists of words or lists of word ids.

        Returns:
            A stack of B graphs on the CPU. Its labels are classes, and its ragged `aux_labels` are
            ids of its `word_symbols`.

        Raises:
            InputError: As in `word_ids`.
        """
        texts = _list_transcripts(transcripts)
        word_ids = [self.word_ids(text, str(index)) for index, text in enumerate(texts)]
        return self.expand_transcripts(word_ids).fsa

    def expand_transcripts(self, word_ids: Sequence[Sequence[int]]) -> TopologyExpansion:
        """Compile numerators as `numerator` does, and find the number of frames that each needs.

        Args:
            word_ids: The result of `word_ids` for each of B transcripts.

        Returns:
            A named tuple in which `fsa` is the stack, and `min_frames` (B,) has those numbers.
        """
        lang, word_ids = self.resolve_ids(word_ids)
        word_graphs = csr_graph.from_strings(word_ids)
        unit_graphs, positions = self._compiler.compile_unit_numerators(word_graphs, lang.lexicon)
        expansion = self._compiler.expand_units(unit_graphs)
        row_splits, words = assign_words_to_arcs(
            unit_graphs, positions, word_graphs.labels, expansion.arc_map
        )
        expansion.fsa.aux_labels = Ragged(torch.from_numpy(row_splits), torch.from_numpy(words))
        expansion.fsa.label_symbols = self.classes
        expansion.fsa.word_symbols = lang.words
        return expansion

    def compile(self, word_fsas: Fsa | Iterable[Fsa]) -> Fsa:
        """Compile numerators from word graphs, such as alternatives, wildcards or word lattices.

        Each unit sequence occurs once, with its best score in the word graph plus the unit
        n-gram's score. No gradient flows to the scores of `word_fsas`.

        Args:
            word_fsas: B graphs, or a stack. Label 0 is epsilon. The other labels are ids of the
                graphs' `word_symbols` if they have that table, and otherwise of `words`.

        Returns:
            A stack of B acceptors of classes, on the device of `word_fsas`.

        Raises:
            InputError: A label is invalid, or a graph's weighted cycles prevent determinization.
        """
        fsas = Fsa.stack(word_fsas if isinstance(word_fsas, Iterable) else [word_fsas])
        word_graphs, lexicon = convert_word_fsas(fsas, self.lexicon)
        unit_graphs, _ = self._compiler.compile_unit_numerators(word_graphs, lexicon)
        numerators = self._compiler.expand_units(unit_graphs).fsa
        return numerators.replace(label_symbols=self.classes).to(fsas.device)

    def decoding_graph(
        self, lm: PathLike | Fsa | None = None, unknown_cost: float | None = None
    ) -> Fsa:
        """Compile a decoding graph, the equivalent of k2's HLG.

        Args:
            lm: The path of an ARPA file, or one word graph as for `compile`. The default is the
                word n-gram of the training text.
            unknown_cost: If set, the graph also accepts any sequence of characters or pieces as
                the word `<unk>`, for this additional cost in nats.

        Returns:
            One graph on the CPU, whose labels are classes and whose `aux_labels` are word ids. Its
            `word_symbols` are `words`, followed by the LM's new words. Along a path, its attribute
            `lm_scores` sums to the LM's part of the score. With `unknown_cost`, its attribute
            `unknown_scores` holds minus that cost once for each unknown word.

        Raises:
            InputError: `lm` is invalid, or `unknown_cost` is set and the units are phones.
        """
        word_graph = self._make_word_graph(lm)
        silence_probabilities = assign_silence_probabilities(
            word_graph.graph,
            self._parts.list_silence_probabilities(len(word_graph.words)),
            self.silence_probability,
        )
        if unknown_cost is None:
            unit_graph = compose_lexicon(
                word_graph.graph, word_graph.pronunciations, self.silence, silence_probabilities
            )
            fsa = self._compiler.make_decoding_graphs(unit_graph, word_graph.words)
        else:
            unit_graph, words, scores = compose_open_lexicon(
                word_graph, self.lexicon, self.silence, silence_probabilities, unknown_cost
            )
            fsa = self._compiler.make_decoding_graphs(unit_graph, words, unknown_scores=scores)
        return fsa.replace(stacked=False)

    def get_unigram_graph(self, device: torch.device) -> Fsa:
        """Return the decoding graph of the training text's unigram, cached on `device`.

        Lattice-based objectives search this graph for their competing hypotheses.
        """
        return copy_to_device(self._unigram_graph, device)

    def compile_unigram_references(self, word_ids: Sequence[Sequence[int]]) -> Fsa:
        """Compile the paths of the unigram graph that output each transcript.

        Args:
            word_ids: The result of `word_ids` for each of B transcripts. A word that the unigram
                lacks gets the unigram's lowest score.

        Returns:
            A stack of B graphs on the CPU, with the attributes of a decoding graph.
        """
        lang, word_ids = self.resolve_ids(word_ids)
        word_graphs = csr_graph.from_strings(word_ids)
        scores = self._compiler.unigram.score_labels(word_graphs.labels)
        return lang._compile_word_graphs(word_graphs._replace(scores=scores))

    @functools.cached_property
    def _unigram_graph(self) -> Fsa:
        return self._compile_word_graphs(self._compiler.unigram.make_graph()).replace(stacked=False)

    def _compile_word_graphs(self, word_graphs: csr_graph.CsrGraph) -> Fsa:
        """Return a stack of decoding graphs for graphs over the ids of `words`."""
        unit_graph = self.lexicon.compose_with(word_graphs, self.silence, self.silence_probability)
        return self._compiler.make_decoding_graphs(unit_graph, self.words)

    def _make_word_graph(self, lm: PathLike | Fsa | None) -> WordGraph:
        """Return the word graph for the argument `lm` of `decoding_graph`."""
        if isinstance(lm, str | os.PathLike):
            return read_word_graph(lm, self.lexicon)
        if lm is None:
            graph = self._compiler.require_word_lm()
            return WordGraph(graph, self.words, self.lexicon.pronunciations)
        graph, lexicon = convert_word_fsas(as_fsa(lm).require_single(), self.lexicon)
        return WordGraph(graph, lexicon.words, lexicon.pronunciations)

    def _with_lexicon(self, lexicon: Lexicon) -> "Lang":
        return self if lexicon is self.lexicon else _ExtendedLang(self, lexicon)


class _ExtendedLang(Lang):
    """A Lang with more words than its base, whose denominator and unigram graph it shares."""

    def __init__(self, base: Lang, lexicon: Lexicon) -> None:
        vars(self).update(vars(base))
        self._base = base
        self._parts = base._parts._replace(lexicon=lexicon)
        self.lexicon = lexicon
        self.words = lexicon.words

    @property
    def denominator(self) -> Fsa:
        """The base's denominator."""
        return self._base.denominator

    @property
    def _unigram_graph(self) -> Fsa:
        return self._base._unigram_graph


def _list_transcripts[T](transcripts: Iterable[T]) -> list[T]:
    """Return `transcripts` as a list. A string is rejected, as its items are characters."""
    if isinstance(transcripts, str):
        raise InputError("transcripts must be a list of transcripts, not one string")
    return list(transcripts)
