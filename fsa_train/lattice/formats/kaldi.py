"""Kaldi's text archives of lattices.

Kaldi's transition id is a class plus 1, and its weights are costs, which are negated scores.
"""

import itertools

from fsa_train.common.errors import InputError
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.lattice.formats.links import FINAL, LineError, Link, ParsedLattice, parse_number


def parse_kaldi(lines: list[str], table: SymbolTable | None) -> list[ParsedLattice]:
    """Parse an archive of `Lattice` or `CompactLattice` objects.

    Args:
        lines: The text of the archive, split at each newline.
        table: The word table against which to check the word ids, if there is one.

    Returns:
        The lattices, in order.

    Raises:
        LineError: A line is malformed, or the archive is truncated.
    """
    lattices: list[ParsedLattice] = []
    is_after_blank_line = True
    for line_number, line in enumerate(lines, 1):
        fields = line.split()
        # A numeric id looks like a final state, so only the blank line before it identifies it.
        if fields and (not lattices or (is_after_blank_line and not _is_link(fields))):
            lattices.append(ParsedLattice(" ".join(fields), line_number))
        elif fields:
            link = _parse_link(line_number, fields)
            if table is not None and link.word >= len(table):
                raise LineError(line_number, f"the word table has no word {link.word}")
            lattice = lattices[-1]
            if not lattice.links:
                lattice.start_node = link.src
            lattice.links.append(link)
        is_after_blank_line = not fields
    if not lattices:
        return lattices

    # A blank line ends each lattice. Other toolkits omit the last one, so its absence alone does
    # not show truncation, but a state with no way out does.
    is_terminated = len(lines) > 2 and not (lines[-1] + lines[-2]).strip()
    if not is_terminated and not lattices[-1].links:
        raise LineError(lattices[-1].line_number, "expected arcs after the utterance id")
    for lattice, next_lattice in itertools.zip_longest(lattices, lattices[1:]):
        src_nodes = {link.src for link in lattice.links} | {FINAL}
        dead_ends = {str(link.dst) for link in lattice.links if link.dst not in src_nodes}
        if next_lattice is None and not is_terminated and dead_ends:
            raise LineError(
                lattice.links[-1].line_number,
                f"{lattice.id} has no complete path through state {min(dead_ends)}, "
                "so the file may be truncated",
            )
        if next_lattice is not None and not next_lattice.links and next_lattice.id in dead_ends:
            raise LineError(
                next_lattice.line_number,
                f"a blank line separates this final state from the lattice {lattice.id}",
            )
        # As in OpenFst, a state's last final weight replaces any earlier one.
        final_links = {link.src: link for link in lattice.links if link.dst == FINAL}
        lattice.links = [link for link in lattice.links if link.dst != FINAL]
        lattice.links.extend(final_links.values())
    return lattices


def _is_link(fields: list[str]) -> bool:
    return len(fields) > 1 and fields[0].isdecimal()


def _parse_link(line_number: int, fields: list[str]) -> Link:
    """Parse the fields of a line that defines an arc or a final weight."""
    weight = fields.pop().split(",") if "," in fields[-1] else ["0", "0"]
    if len(fields) not in (1, 3, 4) or len(weight) > 3:
        raise LineError(
            line_number, "expected SRC DST [ID] WORD [GRAPH,ACOUSTIC[,IDS]], or STATE [WEIGHT]"
        )
    src, *numbers = (parse_number(line_number, field, int) for field in fields)
    dst = numbers[0] if numbers else FINAL
    word = numbers[-1] if numbers else FINAL
    # A `Lattice` has one transition id before the word. A `CompactLattice` has them in its weight.
    transition_ids = numbers[1:-1]
    if len(weight) == 3:
        transition_ids += [parse_number(line_number, id, int) for id in weight[2].split("_") if id]
    classes = [id - 1 for id in transition_ids if id]
    # Subtracting from 0.0, unlike negating, never gives -0.0.
    graph_score, acoustic_score = (0.0 - parse_number(line_number, cost) for cost in weight[:2])
    return Link(src, dst, word, acoustic_score, graph_score, classes, line_number)


def format_kaldi(fsa: Fsa, ids: list[str]) -> str:
    """Format lattices as a text archive of `CompactLattice` objects.

    Args:
        fsa: B connected lattices on the CPU, with `classes` and with at most one word on an arc. An
            arc that has a duration but no alignment gets transition id 1 for each frame.
        ids: B utterance ids.

    Returns:
        The text of the archive.

    Raises:
        InputError: An id is empty or contains white space.
    """
    src = fsa.src.tolist()
    dst = fsa.dst.tolist()
    words = fsa.attributes["aux_labels"].tolist()
    durations = (fsa.end - fsa.start).tolist()
    classes = fsa.classes.tolist()
    # numpy's scalars print with the fewest digits that convert back to the same value.
    graph_costs = list(0 - fsa.graph_scores.detach().numpy())
    acoustic_costs = list(0 - fsa.acoustic_scores.detach().numpy())
    lines = []
    for id, (first_arc, end_arc) in zip(ids, itertools.pairwise(fsa.arc_offsets), strict=True):
        if id.split() != [id]:
            raise InputError(f"Kaldi's format cannot hold the id {id!r}, as it is not one word")
        lines.append(id)
        for arc in range(first_arc, end_arc):
            alignment = classes[arc] or [0] * durations[arc]
            transition_ids = "_".join(str(label + 1) for label in alignment)
            weight = f"{graph_costs[arc]!s},{acoustic_costs[arc]!s},{transition_ids}"
            lines.append(f"{src[arc]}\t{dst[arc]}\t{max(words[arc], 0)}\t{weight}")
        if first_arc < end_arc:
            final_state = max(dst[first_arc:end_arc])
            lines.append(str(final_state))
        lines.append("")
    return "\n".join(lines) + "\n"
