"""Parsing and formatting one FSA in the text formats of k2 and OpenFst.

An aux label is an output label. k2 writes scores (log-probabilities) and has one final state,
entered by arcs labelled -1. OpenFst writes costs (negated scores) and gives states final weights.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsa_train.common.errors import InputError
from fsa_train.common.files import enumerate_lines
from fsa_train.fsa.protocol import FsaLike
from fsa_train.fsa.ragged import Ragged

type AuxLabel = int | list[int]
type _Line = tuple[int, list[str]]  # The line number, and the fields.

_FIELD = re.compile(r"\[[^\]]*\]|\S+")  # A ragged label, such as `[ 3 4 ]`, is one field.
_INTEGER = re.compile(r"-?\d+")
_AUX_LABELS_NAME = re.compile(r"aux_labels\d*")


class _FinalWeight(NamedTuple):
    line_number: int
    cost: float


@dataclass
class ParsedArcs:
    """The A arcs of a text, neither sorted nor validated.

    Attributes:
        num_aux_labels: The number of aux label fields of each arc; 0 for an acceptor.
        num_states: The number of states, including the final state.
        line_numbers: (A,) the line of each arc, for error messages.
        src, dst, labels, scores: (A,) as in `Fsa`.
        aux_labels: (A, num_aux_labels) integers, or lists of them for ragged labels.
    """

    num_aux_labels: int
    num_states: int = 2
    line_numbers: list[int] = field(default_factory=list)
    src: list[int] = field(default_factory=list)
    dst: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    aux_labels: list[list[AuxLabel]] = field(default_factory=list)

    def add_arc(
        self,
        line_number: int,
        src: int,
        dst: int,
        label: int,
        aux_labels: list[AuxLabel],
        score: float,
    ) -> None:
        """Append one arc."""
        self.line_numbers.append(line_number)
        self.src.append(src)
        self.dst.append(dst)
        self.labels.append(label)
        self.aux_labels.append(aux_labels)
        self.scores.append(score)

    def parse_arc(self, line_number: int, fields: list[str]) -> None:
        """Append the arc `SRC DST LABEL [AUX...] [WEIGHT]`, with its weight as its score."""
        weight_index = 3 + self.num_aux_labels
        if len(fields) not in (weight_index, weight_index + 1):
            layout = "SRC DST LABEL" + " AUX" * self.num_aux_labels
            raise InputError(
                f"line {line_number}: expected {layout} [WEIGHT], not {' '.join(fields)!r}"
            )
        src, dst, label = (_parse_integer(line_number, text) for text in fields[:3])
        aux_labels = [_parse_aux_label(line_number, text) for text in fields[3:weight_index]]
        weight = _parse_weight(line_number, fields[weight_index:])
        self.add_arc(line_number, src, dst, label, aux_labels, weight)

    def make_attributes(self) -> dict[str, Any]:
        """Return the aux label columns under k2's names: `aux_labels`, `aux_labels2` and so on."""
        attributes = {}
        for index in range(self.num_aux_labels):
            column = [aux_labels[index] for aux_labels in self.aux_labels]
            if any(isinstance(label, list) for label in column):
                column = [_as_ragged_row(label) for label in column]
            attributes[f"aux_labels{index + 1}" if index else "aux_labels"] = column
        return attributes


def _as_ragged_row(label: AuxLabel) -> list[int]:
    if isinstance(label, list):
        return label
    return [label] if label > 0 else []


def _split_lines(text: str) -> list[_Line]:
    lines = enumerate_lines(text.removeprefix("\ufeff"))
    return [(number, _FIELD.findall(line)) for number, line in lines]


def _parse_integer(line_number: int, text: str) -> int:
    # The length is checked first, because int() refuses very long strings.
    if not _INTEGER.fullmatch(text) or len(text) > 11 or abs(int(text)) >= 2**31 - 1:
        raise InputError(f"line {line_number}: states and labels are 32-bit integers, not {text!r}")
    return int(text)


def _parse_aux_label(line_number: int, text: str) -> AuxLabel:
    if text.startswith("[") and text.endswith("]"):
        return [_parse_integer(line_number, label) for label in text.strip("[]").split()]
    return _parse_integer(line_number, text)


def _parse_weight(line_number: int, fields: list[str]) -> float:
    """Return the weight in `fields[0]`, or 0 if `fields` is empty."""
    try:
        return float(fields[0]) if fields else 0.0
    except ValueError:
        raise InputError(f"line {line_number}: the weight {fields[0]!r} is not a number") from None


def _count_aux_labels(lines: list[_Line], acceptor: bool | None) -> int:
    """Infer the number of aux labels, assuming that the longest line ends in a weight."""
    if acceptor:
        return 0
    max_field_count = max((len(fields) for _, fields in lines), default=0)
    has_ragged_label = any(fields[3].startswith("[") for _, fields in lines if len(fields) > 3)
    min_count = 1 if acceptor is False or has_ragged_label else 0
    return max(max_field_count - 4, min_count)


def parse_k2(text: str, acceptor: bool | None) -> ParsedArcs:
    """Parse k2's text format. `Fsa.from_str` describes the arguments."""
    lines = _split_lines(text)
    arcs = ParsedArcs(_count_aux_labels(lines, acceptor))
    if lines:
        line_number, fields = lines.pop()
        if len(fields) != 1:
            raise InputError(f"line {line_number}: the last line must hold the final state alone")
        arcs.num_states = _parse_integer(line_number, fields[0]) + 1
    for line in lines:
        arcs.parse_arc(*line)
    return arcs


def parse_openfst(text: str, label_offset: int, acceptor: bool | None) -> ParsedArcs:
    """Parse OpenFst's text format into k2's conventions. See `Fsa.from_openfst`."""
    lines = _split_lines(text)
    arc_lines = [(number, fields) for number, fields in lines if len(fields) > 2]
    if (
        acceptor is None
        and arc_lines
        and all(len(fields) == 4 and _INTEGER.fullmatch(fields[3]) for _, fields in arc_lines)
    ):
        raise InputError(
            f"line {arc_lines[0][0]}: the fourth field may be a cost or an output label; "
            "pass acceptor=True or acceptor=False"
        )
    final_weights = {}
    for line_number, fields in lines:
        if len(fields) <= 2:
            # As in OpenFst, a later final weight of a state replaces an earlier one.
            state = _parse_integer(line_number, fields[0])
            final_weights[state] = _FinalWeight(line_number, _parse_weight(line_number, fields[1:]))
    # `arcs.scores` holds costs until the end of this function.
    arcs = ParsedArcs(_count_aux_labels(arc_lines, acceptor))
    for line in arc_lines:
        arcs.parse_arc(*line)
    _apply_label_offset(arcs, label_offset, final_weights)
    _add_final_state(arcs, final_weights)

    # OpenFst's start state is the one on the first line. It swaps numbers with state 0.
    start_state = int(lines[0][1][0]) if lines else 0
    state_map = {start_state: 0, 0: start_state} if start_state > 0 else {}
    arcs.src = [state_map.get(state, state) for state in arcs.src]
    arcs.dst = [state_map.get(state, state) for state in arcs.dst]
    arcs.scores = [0.0 - cost for cost in arcs.scores]  # Negation would turn 0.0 into -0.0.
    return arcs


def _apply_label_offset(
    arcs: ParsedArcs, label_offset: int, final_weights: dict[int, _FinalWeight]
) -> None:
    """Add `label_offset` to the input labels, in place."""
    # `format_openfst` writes some final arcs as epsilons into a final state that no arc leaves.
    final_states = {state for state, weight in final_weights.items() if weight.cost < math.inf}
    sink_states = final_states - set(arcs.src)
    for arc, (line_number, label) in enumerate(zip(arcs.line_numbers, arcs.labels, strict=True)):
        if label == 0 and label_offset:
            if arcs.dst[arc] not in sink_states:
                raise InputError(
                    f"line {line_number}: an epsilon cannot become a class with "
                    f"label_offset={label_offset}; remove the epsilons first"
                )
            arcs.labels[arc] = -1
            arcs.scores[arc] += final_weights[arcs.dst[arc]].cost
        elif min(label, label + label_offset) < 0:
            raise InputError(
                f"line {line_number}: label {label} is negative, or would become negative with "
                f"label_offset={label_offset}"
            )
        else:
            arcs.labels[arc] += label_offset


def _add_final_state(arcs: ParsedArcs, final_weights: dict[int, _FinalWeight]) -> None:
    """Add k2's single final state, and an arc into it for each final weight, in place."""
    final_state = max([0, *arcs.src, *arcs.dst, *final_weights]) + 1
    arcs.num_states = final_state + 1
    arcs.dst = [
        final_state if label < 0 else dst for label, dst in zip(arcs.labels, arcs.dst, strict=True)
    ]
    for state, (line_number, cost) in final_weights.items():
        if cost != math.inf:
            arcs.add_arc(line_number, state, final_state, -1, [-1] * arcs.num_aux_labels, cost)


def _iterate_arcs(fsa: FsaLike) -> Iterator[tuple[int, int, int, Any]]:
    """Iterate over (src, dst, label, score).

    Scores are numpy scalars, which print the shortest digits that parse to the same float32.
    """
    scores = fsa.scores.detach().cpu()
    scores = scores if scores.element_size() >= 4 else scores.float()
    return zip(fsa.src.tolist(), fsa.dst.tolist(), fsa.labels.tolist(), scores.numpy(), strict=True)


def _format_aux_label(label: AuxLabel) -> str:
    return " ".join(["[", *map(str, label), "]"]) if isinstance(label, list) else str(label)


def format_k2(fsa: FsaLike) -> str:
    """Return a single FSA in k2's text format."""
    aux_names = sorted(filter(_AUX_LABELS_NAME.fullmatch, fsa.attributes))
    aux_columns = [fsa.attributes[name].tolist() for name in aux_names]
    lines = []
    for arc, (src, dst, label, score) in enumerate(_iterate_arcs(fsa)):
        aux_fields = [_format_aux_label(column[arc]) for column in aux_columns]
        lines.append(" ".join(map(str, (src, dst, label, *aux_fields, score))))
    lines.append(str(fsa.num_states[0] - 1))
    return "\n".join(lines) + "\n"


def format_openfst(fsa: FsaLike, label_offset: int) -> str:
    """Return a single FSA in OpenFst's text format. See `Fsa.to_openfst`."""
    if label_offset < 0:
        raise InputError(
            f"label_offset is added to each label, and must not be negative: to undo "
            f"from_openfst(label_offset={label_offset}), pass label_offset={-label_offset}"
        )
    if fsa.aux_labels is None:
        output_labels = (fsa.labels + label_offset).tolist()
    elif isinstance(fsa.aux_labels, Ragged):
        if (fsa.aux_labels.offsets.diff() > 1).any():
            raise InputError(
                "OpenFst allows one output label per arc, but aux_labels has an arc with "
                f"{int(fsa.aux_labels.offsets.diff().max())}"
            )
        output_labels = [row[0] if row else 0 for row in fsa.aux_labels.tolist()]
    else:
        output_labels = fsa.aux_labels.tolist()
    if not len(fsa.src) or fsa.src[0] != 0:
        # No arc leaves state 0. Any first line would make another state OpenFst's start state.
        return ""
    lines = []
    states_with_final_weight = set()
    final_state = int(fsa.num_states[0]) - 1
    for (src, dst, label, score), output in zip(_iterate_arcs(fsa), output_labels, strict=True):
        cost = str(0 - score)  # Negation would print a zero score as -0.0.
        if label >= 0:
            lines.append(f"{src} {dst} {label + label_offset} {max(output, 0)} {cost}")
        elif src in states_with_final_weight or (output > 0 and fsa.aux_labels is not None):
            # A state has only one final weight, which carries no word, so this needs an arc.
            lines += [f"{src} {final_state} 0 {max(output, 0)} {cost}", str(final_state)]
        else:
            states_with_final_weight.add(src)
            lines.append(f"{src} {cost}")
    return "\n".join(lines) + "\n"
