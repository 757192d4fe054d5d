"""Tokenizers, which give a pronunciation to the words that no lexicon lists."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from fsa_train.common.errors import InputError
from fsa_train.common.text import choose_case, is_unspaced
from fsa_train.graphs.g2p import G2pModel

# The word boundary marker. It follows a word's characters, or is the prefix of its first piece.
WORD_MARK = "▁"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class WordTokenizer:
    """A function from a normalized word to the names of its units.

    Attributes:
        kind: "characters" and "pieces" are the only units of their Lang. "letters" are characters
            that are added to the phones of a lexicon, with names such as `(a)`. "g2p" generates
            the lexicon's own phones.
        model: For "pieces", a serialized sentencepiece model; for "g2p", a serialized `G2pModel`.
        keep_case: If false, a word is converted to the case in which the pieces cover it best.
        optional_final_mark: Whether an utterance's last word may lack its `WORD_MARK`, as with
            tokenizers that write the marker only between words.
    """

    kind: Literal["characters", "g2p", "letters", "pieces"]
    model: bytes = field(default=b"", repr=False)
    keep_case: bool = False
    optional_final_mark: bool = False

    def __call__(self, word: str) -> tuple[str, ...]:
        """Return the names of the units of `word`, which is a result of `normalize_word`."""
        if self.kind == "characters":
            return tuple(word) if is_unspaced(word) else (*word, WORD_MARK)
        if self.kind == "letters":
            return tuple(f"({letter})" for letter in word)
        if self.kind == "g2p":
            return self._g2p_model.generate_pronunciation(word)
        # The first form wins a tie, so it is the one in the model's case.
        forms = [word] if self.keep_case else [word, word.upper()]
        if self._is_upper_case:
            forms.reverse()
        best_form = min(forms, key=self._count_fallback_pieces)
        return tuple(self._processor.encode(best_form, out_type=str))

    def join_units(self, unit_names: Sequence[str]) -> str:
        """Return the text of these units, with a space for each `WORD_MARK`."""
        if self.kind == "pieces":
            text = b"".join(map(_encode_piece, unit_names)).decode(errors="replace")
        else:
            text = "".join(unit_names)
        return text.replace(WORD_MARK, " ")

    def list_pieces(self) -> list[str]:
        """Return the sentencepiece model's pieces, except for the control and unknown pieces."""
        processor = self._processor
        return [
            processor.id_to_piece(piece_id)
            for piece_id in range(len(processor))
            if not (processor.is_control(piece_id) or processor.is_unknown(piece_id))
        ]

    def _count_fallback_pieces(self, word: str) -> tuple[int, int]:
        """Return the numbers of unknown pieces and of byte pieces in the encoding of `word`."""
        piece_ids = self._processor.encode(word)
        unknown_count = piece_ids.count(self._processor.unk_id())
        return unknown_count, sum(map(self._processor.is_byte, piece_ids))

    @cached_property
    def _is_upper_case(self) -> bool:
        """Whether most letters of the pieces are capitals, as in icefall's models."""
        return choose_case(dict.fromkeys(self.list_pieces(), 1)) == "upper"

    @cached_property
    def _g2p_model(self) -> G2pModel:
        return G2pModel(self.model)

    @cached_property
    def _processor(self) -> Any:
        import sentencepiece

        try:
            return sentencepiece.SentencePieceProcessor(model_proto=self.model)
        except RuntimeError:
            raise InputError("the sentencepiece model is damaged") from None

    def __reduce__(self) -> Any:
        """Pickle only the fields, and not the cached models."""
        return WordTokenizer, (self.kind, self.model, self.keep_case, self.optional_final_mark)


def _encode_piece(piece: str) -> bytes:
    """Return the UTF-8 bytes of a piece. A byte piece such as `<0xC3>` is a single byte."""
    match = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.encode()


def train_sentencepiece_model(sentences: Iterable[str], num_pieces: int) -> bytes:
    """Train a unigram sentencepiece model.

    Args:
        sentences: The training text.
        num_pieces: The number of pieces. The model has fewer if the text does not have enough.

    Returns:
        The serialized model.

    Raises:
        InputError: Training failed, for example because the text has more distinct characters.
    """
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            vocab_size=num_pieces + 1,  # This counts the unknown piece, which is never a unit.
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=1 << 30,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        # Remove the C++ source location, and advice about options that our callers cannot set.
        cause = str(error).rpartition("] ")[2].partition(" Increase")[0]
        raise InputError(
            f"num_pieces: cannot make {num_pieces} pieces from the transcripts: {cause}"
        ) from None
    return model.getvalue()
