"""Writing HTK's standard lattice format (SLF), within the restrictions of HTK's own reader."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.lattice.formats.slf import LOG_ZERO, NULL_WORD
from fsa_train.lattice.scales import Scales, get_lm_scores

_MAX_ALIGNMENT_LENGTH = 4000  # HTK reads `d=` into a buffer of 4096 bytes.
_CHARACTER_TO_ESCAPE = re.compile(r"""^['"]|[\\\s]""")


class _NodeLayout(NamedTuple):
    """The SLF nodes of one lattice.

    HTK stores words on nodes, so all the links into a node must have the same word. A state that
    several words enter gets an extra node for each word, with an empty link to the state's node.

    Attributes:
        frames: The time of each node, in frames.
        arc_nodes: The source and destination nodes of each arc.
        empty_links: The source and destination nodes of each empty link.
    """

    frames: list[int]
    arc_nodes: list[tuple[int, int]]
    empty_links: list[tuple[int, int]]


def format_lattices(
    fsa: Fsa, ids: Sequence[str], scales: Sequence[Scales], frame_shift: float
) -> list[str]:
    """Format each lattice as the text of an SLF file.

    Args:
        fsa: B connected lattices on the CPU, with `classes` and with at most one word on an arc.
        ids: B utterance ids.
        scales: The scales of each lattice, which go in its header.
        frame_shift: The duration of a frame, in seconds.

    Returns:
        B texts.

    Raises:
        InputError: The lattices have no word table.
    """
    if fsa.word_symbols is None:
        raise InputError("SLF stores words as text, but these lattices have no word table")
    return [
        _format_lattice(lattice, fsa.word_symbols, id, lattice_scales, frame_shift)
        for lattice, id, lattice_scales in zip(fsa, ids, scales, strict=True)
    ]


def _format_lattice(
    fsa: Fsa, table: SymbolTable, id: str, scales: Scales, frame_shift: float
) -> str:
    word_rows = fsa.get_arc_words()
    has_word = word_rows.offsets.diff() > 0
    words = torch.zeros_like(fsa.src).masked_scatter(has_word, word_rows.values.int()).tolist()
    dtype = fsa.scores.dtype
    lm_scores = get_lm_scores(fsa, [scales]).double()
    # The `r=` field gets the graph score apart from the LM's score and the word penalty.
    other_scores = fsa.graph_scores - lm_scores + scales.word_penalty * has_word.double()
    if dtype != torch.float64:
        other_scores = other_scores.round(decimals=5)  # Further digits are rounding errors.
    acoustic_scale, acoustic_values = _remove_scale(fsa.acoustic_scores, scales.acoustic, dtype)
    lm_scale, lm_values = _remove_scale(lm_scores, scales.lm, dtype)
    other_scale, other_values = _remove_scale(other_scores, scales.graph, dtype)
    unknown_scores = fsa.attributes.get("unknown_scores", torch.zeros_like(fsa.scores)).tolist()

    layout = _assign_nodes(fsa, words)
    links = []
    for arc, classes in enumerate(fsa.classes.tolist()):
        src, dst = layout.arc_nodes[arc]
        word = _escape_text(table[words[arc]]) if words[arc] else NULL_WORD
        link = f"S={src} E={dst} W={word} a={acoustic_values[arc]!s} l={lm_values[arc]!s}"
        if other_values[arc]:
            link += f" r={other_values[arc]!s}"
        if unknown_scores[arc]:
            link += f" u={unknown_scores[arc]:.7g}"
        links.append(link + _format_alignment(classes, frame_shift))
    links += [f"S={src} E={dst} W={NULL_WORD}" for src, dst in layout.empty_links]
    if not links:  # HTK cannot read a lattice with no links, so write an impossible one.
        links = [f"S=0 E=1 W={NULL_WORD} a={LOG_ZERO:.1f}"]

    lines = [
        "VERSION=1.0",
        f"UTTERANCE={_escape_text(id)}",
        f"acscale={acoustic_scale} lmscale={lm_scale} prscale={other_scale}",
        f"wdpenalty={0.0 - scales.word_penalty}",
        f"start=0 end={len(layout.frames) - 1}",
        f"N={len(layout.frames)} L={len(links)}",
        *(f"I={node} t={frame * frame_shift:.4f}" for node, frame in enumerate(layout.frames)),
        *(f"J={index} {link}" for index, link in enumerate(links)),
    ]
    return "\n".join(lines) + "\n"


def _assign_nodes(fsa: Fsa, words: list[int]) -> _NodeLayout:
    """Number the nodes of one lattice topologically. `words` has each arc's word id, or 0."""
    src = fsa.src.tolist()
    dst = fsa.dst.tolist()
    state_frames = dict(zip(src + dst, fsa.start.tolist() + fsa.end.tolist(), strict=True))
    incoming_words = defaultdict[int, list[int]](list)
    for state, word in dict.fromkeys(zip(dst, words, strict=True)):
        incoming_words[state].append(word)
    state_nodes = []
    word_nodes: dict[tuple[int, int], int] = {}
    frames: list[int] = []
    empty_links = []
    for state in range(fsa.num_states[0]):
        has_several_words = len(incoming_words[state]) > 1
        split_words = [word for word in incoming_words[state] if word and has_several_words]
        state_node = len(frames) + len(split_words)
        state_nodes.append(state_node)
        for node, word in enumerate(split_words, len(frames)):
            word_nodes[state, word] = node
            empty_links.append((node, state_node))
        frames += [state_frames.get(state, 0)] * (len(split_words) + 1)
    arc_nodes = [
        (state_nodes[src_state], word_nodes.get((dst_state, word), state_nodes[dst_state]))
        for src_state, dst_state, word in zip(src, dst, words, strict=True)
    ]
    return _NodeLayout(frames, arc_nodes, empty_links)


def _remove_scale(scores: Tensor, scale: float, dtype: torch.dtype) -> tuple[float, list[Any]]:
    """Return a scale for the header, and the values that it multiplies to give `scores` (A,)."""
    values = scores.detach().double().numpy()
    if not scale and values.any():  # A scale of 0 could not reproduce these scores.
        scale = 1.0
    # numpy's scalars print with the fewest digits that convert back to the same value.
    numpy_dtype = np.float64 if dtype == torch.float64 else np.float32
    return scale, list((values / (scale or 1.0)).astype(numpy_dtype))


def _format_alignment(classes: list[int], frame_shift: float) -> str:
    """Return the `d=` field, with each run of a class and its duration in seconds, if it fits."""
    runs = "".join(
        f"{label},{len(list(run)) * frame_shift:.6g}:" for label, run in itertools.groupby(classes)
    )
    return f" d=:{runs}" if 0 < len(runs) < _MAX_ALIGNMENT_LENGTH else ""


def _escape_text(text: str) -> str:
    """Return `text` as a field's value, with white space, backslashes and a first quote escaped."""
    return _CHARACTER_TO_ESCAPE.sub(_escape_character, text) or '""'


def _escape_character(match: re.Match[str]) -> str:
    if match[0].isspace():
        return "".join(f"\\{byte:03o}" for byte in match[0].encode())
    return f"\\{match[0]}"
