"""Operations that build FSAs from FSAs. Attributes and gradients follow their arcs.

Only `compose` treats label 0 as epsilon. The other operations add no epsilons, so they also apply
to graphs whose labels are classes, where 0 is an ordinary label.

As in k2, an arc map gives the index of the input arc for each arc of a result, or -1 for none.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.fsa.fsa import Fsa, as_fsa
from fsa_train.fsa.ragged import Ragged, gather_rows


def linear(labels: Sequence[int] | Tensor) -> Fsa:
    """Build the acceptor of one label sequence, like `k2.linear_fsa`.

    Args:
        labels: (N,) labels, without the final -1.

    Returns:
        An FSA with N + 1 arcs and zero scores, on the device of `labels`.
    """
    labels = torch.as_tensor(labels)
    states = torch.arange(len(labels) + 1, device=labels.device)
    return Fsa.from_arcs(states, states + 1, torch.cat([labels, labels.new_tensor([-1])]))


def invert(fsa: Fsa) -> Fsa:
    """Swap the input labels and the words (`aux_labels`), and their symbol tables.

    Args:
        fsa: An FSA or a stack. An acceptor is returned unchanged.

    Raises:
        InputError: Ragged `aux_labels` have several words on an arc, or a word on a final arc.
    """
    fsa = as_fsa(fsa)
    if fsa.aux_labels is None:
        return fsa
    return fsa.replace(
        labels=_get_output_labels(fsa),
        attributes={**fsa.attributes, "aux_labels": fsa.labels},
        label_symbols=fsa.word_symbols,
        word_symbols=fsa.label_symbols,
    )


def union(fsas: Iterable[Fsa]) -> Fsa:
    """Build one FSA that has every path of every operand, without adding epsilons.

    Args:
        fsas: FSAs or stacks that `Fsa.stack` accepts.
    """
    operands = Fsa.stack(fsas)
    device = operands.device
    # The result has a new start state, because an operand may have arcs back into its own.
    # The final states of the operands merge into one.
    nonfinal_counts = operands.num_states - 1
    state_offsets = 1 + np.cumsum(nonfinal_counts) - nonfinal_counts
    final_state = 1 + int(nonfinal_counts.sum())
    arc_counts = np.diff(operands.arc_offsets)
    state_shifts = torch.from_numpy(np.repeat(state_offsets, arc_counts)).to(device)
    # The new start state gets a copy of each arc that leaves an operand's start state.
    initial_arcs = (operands.src == 0).nonzero()[:, 0]
    arc_map = torch.cat([initial_arcs, torch.arange(operands.num_arcs, device=device)])
    src = torch.cat([torch.zeros_like(initial_arcs), operands.src + state_shifts])
    dst = (operands.dst + state_shifts).where(operands.labels >= 0, final_state)[arc_map]
    return _replace_states(operands.take_arcs(arc_map), src, dst, final_state + 1)


def concat(fsas: Iterable[Fsa]) -> Fsa:
    """Build one FSA whose paths are a path of each operand in order, without adding epsilons.

    Args:
        fsas: FSAs or stacks that `Fsa.stack` accepts.
    """
    return functools.reduce(_concat_pair, Fsa.stack(fsas))


def _concat_pair(left: Fsa, right: Fsa) -> Fsa:
    """Merge each final arc of `left` with each arc that leaves the start state of `right`.

    A merged arc sums the scores and floating-point attributes of its two arcs, and concatenates
    their ragged attributes. Its label and integer attributes come from the arc of `right`.
    """
    pair = Fsa.stack([left, right])
    arcs = torch.arange(pair.num_arcs, device=pair.device)
    is_right_arc = arcs >= left.num_arcs
    is_left_final_arc = ~is_right_arc & (pair.labels < 0)
    is_right_initial_arc = is_right_arc & (pair.src == 0)
    merged_arcs = torch.cartesian_prod(arcs[is_left_final_arc], arcs[is_right_initial_arc])
    copied_arcs = arcs[~is_left_final_arc]
    # Each arc of the result is an arc of `arc_map`, preceded by one of `prefix_map` if merged.
    prefix_map = torch.cat([merged_arcs[:, 0], torch.full_like(copied_arcs, -1)])
    arc_map = torch.cat([merged_arcs[:, 1], copied_arcs])

    result = pair.take_arcs(arc_map)
    result.scores = result.scores + gather_rows(pair.scores, prefix_map)
    for name, column in pair.attributes.items():
        if isinstance(column, Ragged):
            interleaved = gather_rows(column, torch.stack([prefix_map, arc_map], 1).flatten())
            result.attributes[name] = Ragged(interleaved.offsets[::2], interleaved.values)
        elif column.is_floating_point():
            result.attributes[name] = column[arc_map] + gather_rows(column, prefix_map)

    # The start state of `right` takes the number of the final state of `left`.
    right_start_state = int(left.num_states[0]) - 1
    state_shifts = torch.where(is_right_arc, right_start_state, 0)
    src = (pair.src + state_shifts)[prefix_map.where(prefix_map >= 0, arc_map)]
    dst = (pair.dst + state_shifts)[arc_map]
    return _replace_states(result, src, dst, right_start_state + int(right.num_states[0]))


def compose(a: Fsa, b: Fsa) -> Fsa:
    """Compose two transducers, or intersect two acceptors. Label 0 is epsilon.

    A stack is composed with a single FSA, or pairwise with another stack of the same size.

    Args:
        a: The left operand. Its words (`aux_labels`) are matched, or its labels if it has none.
        b: The right operand, on the same device. Its labels are matched.

    Returns:
        An FSA with the labels of `a` and the words of `b`, or a stack if either operand is one.
        Scores are summed, and so are floating-point attributes that both operands have.

    Raises:
        InputError: The devices or stack sizes differ, or ragged `a.aux_labels` have several words
            on an arc or a word on a final arc.
    """
    left = as_fsa(a)
    right = as_fsa(b)
    if left.device != right.device:
        raise InputError(f"cannot compose a graph on {left.device} with one on {right.device}")
    if len(left) != len(right) and 1 not in (len(left), len(right)):
        raise InputError(f"cannot compose a stack of {len(left)} with a stack of {len(right)}")
    if not (left.stacked or right.stacked):
        return _compose_pair(left, right)
    return Fsa.stack(
        _compose_pair(left[index % len(left)], right[index % len(right)])
        for index in range(max(len(left), len(right)))
    )


def _compose_pair(left: Fsa, right: Fsa) -> Fsa:
    src, dst, left_arc_map, right_arc_map = _compose_with_openfst(left, right).to(left.device)
    attributes: dict[str, Any] = {
        name: gather_rows(column, right_arc_map) for name, column in right.attributes.items()
    }
    for name, column in left.attributes.items():
        if name == "aux_labels":
            continue
        values = gather_rows(column, left_arc_map)
        if isinstance(values, Tensor) and values.is_floating_point() and name in attributes:
            values = values + attributes[name]
        attributes[name] = values
    word_symbols = right.word_symbols
    if left.aux_labels is not None and right.aux_labels is None:
        attributes["aux_labels"] = gather_rows(right.labels, right_arc_map)
        word_symbols = right.label_symbols or left.word_symbols
    result = left.replace(
        src=src,
        dst=dst,
        labels=gather_rows(left.labels, left_arc_map),
        scores=gather_rows(left.scores, left_arc_map) + gather_rows(right.scores, right_arc_map),
        attributes=attributes,
        word_symbols=word_symbols,
    )
    final_state = int(src.max()) + 1 if len(src) else 1
    return _replace_states(result, src, dst.where(result.labels >= 0, final_state), final_state + 1)


def _compose_with_openfst(left: Fsa, right: Fsa) -> Tensor:
    """Find the arcs of the composition.

    Each operand carries its arc indices, plus 1, as the labels of its unmatched side. The labels
    of OpenFst's result are then the arc maps.

    Returns:
        (4, A) source states, destination states, the arc map into `left` and the arc map into
        `right`. The caller must set the destinations of the final arcs.
    """
    import kaldifst

    left_output_labels = _get_output_labels(left)
    alphabet = torch.cat([left_output_labels, right.labels]).unique()

    def compile_operand(
        fsa: Fsa, matched_labels: Tensor, matched_side: Literal["ilabel", "olabel"]
    ) -> kaldifst.StdVectorFst:
        arc_labels = torch.arange(1, fsa.num_arcs + 1, device=fsa.device)
        # Labels are renumbered densely, because OpenFst reserves -1 and allocates a table whose
        # size is the highest label.
        dense_labels = (1 + torch.bucketize(matched_labels, alphabet)).where(matched_labels != 0, 0)
        if matched_side == "olabel":
            columns = [fsa.src, fsa.dst, arc_labels, dense_labels]
        else:
            columns = [fsa.src, fsa.dst, dense_labels, arc_labels]
        arc_lines = (" ".join(map(str, row)) for row in torch.stack(columns, 1).tolist())
        # The first line makes state 0 the start state even if no arc leaves it.
        lines = ["0 Infinity", *arc_lines, str(fsa.num_states[0] - 1)]
        fst = kaldifst.compile("\n".join(lines) + "\n")
        kaldifst.arcsort(fst, matched_side)
        return fst

    composition = kaldifst.compose(
        compile_operand(left, left_output_labels, "olabel"),
        compile_operand(right, right.labels, "ilabel"),
    )
    rows = (line.split() for line in composition.to_str().splitlines())
    arcs = torch.tensor([[int(field) for field in row] for row in rows if len(row) == 4])
    src, dst, left_arc_labels, right_arc_labels = arcs.long().reshape(-1, 4).T.contiguous()
    # OpenFst's final state may have any number. The other states are renumbered to close the gap.
    nonfinal_states = src.unique()
    return torch.stack(
        [
            torch.bucketize(src, nonfinal_states),
            torch.bucketize(dst, nonfinal_states),
            left_arc_labels - 1,
            right_arc_labels - 1,
        ]
    )


def _get_output_labels(fsa: Fsa) -> Tensor:
    """Return (A,) the word of each arc, or its label in an acceptor, with -1 on final arcs."""
    words = fsa.aux_labels
    if words is None:
        return fsa.labels
    if isinstance(words, Ragged):
        word_counts = words.offsets.diff()
        has_word = word_counts > 0
        final_arc_words = words.values[words.offsets[:-1][has_word & (fsa.labels < 0)]]
        if (word_counts > 1).any() or (final_arc_words > 0).any():
            raise InputError(
                "compose and invert need aux_labels with at most one word per arc, and none on "
                "final arcs"
            )
        words = torch.zeros_like(fsa.labels).masked_scatter(has_word, words.values.int())
    return words.where(fsa.labels >= 0, -1)


def _replace_states(fsa: Fsa, src: Tensor, dst: Tensor, num_states: int) -> Fsa:
    """Return one FSA with the arcs of `fsa` between new states (A,), sorted by source state."""
    return fsa.replace(
        src=src.int(),
        dst=dst.int(),
        arc_offsets=np.array([0, len(src)]),
        num_states=np.array([num_states]),
        stacked=False,
    ).take_arcs(src.argsort(stable=True))
