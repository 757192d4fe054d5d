"""Reading HTK's standard lattice format (SLF).

Each line has `NAME=VALUE` fields. A line with `I=` defines a node, one with `J=` defines a link,
and any other belongs to the header. A word can be on a link, or on the node that the link enters.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fsa_train.common.text import SPECIAL_SYMBOLS
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.lattice.formats.links import (
    FINAL,
    MAX_INTEGER,
    LineError,
    Link,
    ParsedLattice,
    parse_number,
)
from fsa_train.lattice.scales import Scales

type Record = tuple[int, dict[str, str]]  # a line number, and the line's fields by long name
type Header = dict[str, tuple[int, str]]  # the line number and value of each header field

NULL_WORD = "!NULL"
LOG_ZERO = -1e10  # HTK's logarithm of 0. HTK reads any score below half of this as log 0.

# The groups are a field's name, its quoted or unquoted value, and any text that is not a field.
_FIELD = re.compile(r"""([^\s=]+)=("(?:\\.|[^"\\])*"|(?:\\.|\S)*)|(\S+)""", re.ASCII)
_CLASS_RUNS = re.compile(r":(?:\d{1,9},\d{1,4}(?:\.\d+)?:)+", re.ASCII)  # :CLASS,SECONDS:...
_ESCAPE_SEQUENCE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_EPSILON_WORDS = {NULL_WORD, "!ENTER", "!EXIT", "!SENT_START", "!SENT_END"}
# These map the abbreviations of fields to their long names.
_HEADER_NAMES = {"n": "nodes", "l": "links", "u": "utterance", "v": "version"}
_NODE_NAMES = {"t": "time", "w": "word", "l": "sublattice"}
_LINK_NAMES = {
    "s": "start",
    "e": "end",
    "w": "word",
    "a": "acoustic",
    "l": "language",
    "r": "pronunciation",
    "d": "div",
    "u": "unknown",  # This is an extension, which HTK ignores.
}


def parse_slf(
    lines: list[str], default_id: str, table: SymbolTable, frame_shift: float, per_lm_weight: bool
) -> list[ParsedLattice]:
    """Parse an SLF file. A header line after a lattice's nodes or links starts another lattice.

    Args:
        lines: The text of the file, split at each newline.
        default_id: The id for a lattice that has no `UTTERANCE` field.
        table: The word table, to which new words are added.
        frame_shift: The duration of a frame, in seconds.
        per_lm_weight: Whether to divide the scores by `lmscale`, if that exceeds 1.

    Returns:
        The lattices, with the header's scales applied to their scores.

    Raises:
        LineError: A line is malformed, or is inconsistent with the others.
    """
    return [
        _parse_lattice(*records, default_id, table, frame_shift, per_lm_weight)
        for records in _split_lattices(lines)
    ]


def _split_lattices(lines: list[str]) -> Iterator[tuple[list[Record], list[Record], list[Record]]]:
    """Yield the header, node and link records of each lattice."""
    header_records: list[Record] = []
    node_records: list[Record] = []
    link_records: list[Record] = []
    for line_number, line in enumerate(lines, 1):
        if line.strip() in ("", ".") or line.lstrip().startswith("#"):
            continue
        fields = {}
        for name, value, other_text in _FIELD.findall(line):
            if other_text:
                raise LineError(line_number, f"expected NAME=VALUE, not {other_text!r}")
            fields[name.lower()] = value
        if "j" in fields:
            link_records.append((line_number, _expand_names(fields, _LINK_NAMES)))
        elif "i" in fields:
            node_records.append((line_number, _expand_names(fields, _NODE_NAMES)))
        else:
            if node_records or link_records:
                yield header_records, node_records, link_records
                header_records = []
                node_records = []
                link_records = []
            header_records.append((line_number, _expand_names(fields, _HEADER_NAMES)))
    if header_records or node_records or link_records:
        yield header_records, node_records, link_records


def _expand_names(fields: dict[str, str], long_names: dict[str, str]) -> dict[str, str]:
    return {long_names.get(name, name): value for name, value in fields.items()}


def _parse_lattice(
    header_records: list[Record],
    node_records: list[Record],
    link_records: list[Record],
    default_id: str,
    table: SymbolTable,
    frame_shift: float,
    per_lm_weight: bool,
) -> ParsedLattice:
    header = {
        name: (line_number, value)
        for line_number, fields in header_records
        for name, value in fields.items()
    }
    first_line_number, _ = (header_records or node_records or link_records)[0]
    for name, records in (("nodes", node_records), ("links", link_records)):
        declared_count = _read_header_number(header, name, len(records), int)
        if declared_count != len(records):
            raise LineError(
                header[name][0],
                f"the header declares {declared_count} {name}, but {len(records)} follow",
            )
    if not link_records and "links" not in header:
        raise LineError(
            first_line_number,
            "this lattice has neither links nor L=0, so the file may be truncated",
        )
    log_base = _read_header_number(header, "base", math.e)
    if not 0 <= log_base < math.inf or log_base == 1:
        raise LineError(header["base"][0], f"base={log_base} is not a valid base for logarithms")
    scales = _read_scales(header, log_base, per_lm_weight)
    if not all(map(math.isfinite, scales)):
        raise LineError(first_line_number, "acscale, lmscale, prscale and wdpenalty must be finite")

    id = _decode_value(*header["utterance"]) if "utterance" in header else default_id
    node_words, node_frames = _parse_nodes(node_records, header, frame_shift)
    lattice = ParsedLattice(id, first_line_number, node_frames=node_frames, scales=scales)
    link_ids = set()
    for line_number, fields in link_records:
        if fields["j"] in link_ids:
            raise LineError(line_number, f"link {fields['j']} is listed twice")
        link_ids.add(fields["j"])
        src = parse_number(line_number, fields.get("start", ""), int)
        dst = parse_number(line_number, fields.get("end", ""), int)
        for node in (src, dst):
            if node not in node_words:
                raise LineError(line_number, f"there is no node {node}")
        word = _add_word(line_number, fields.get("word", node_words[dst]), table)
        acoustic_score = _read_score(line_number, fields.get("acoustic"), log_base, scales.acoustic)
        lm_score = _read_score(line_number, fields.get("language"), log_base, scales.lm)
        other_score = _read_score(line_number, fields.get("pronunciation"), log_base, scales.graph)
        graph_score = lm_score + other_score
        if word:
            graph_score -= scales.word_penalty
        frame_count = node_frames[dst] - node_frames[src]
        classes = _parse_classes(fields.get("div", ""), frame_count, frame_shift)
        unknown_score = parse_number(line_number, fields["unknown"]) if "unknown" in fields else 0.0
        link = Link(
            src=src,
            dst=dst,
            word=word,
            acoustic_score=acoustic_score,
            graph_score=graph_score,
            classes=classes,
            line_number=line_number,
            lm_score=lm_score,
            unknown_score=unknown_score,
        )
        lattice.links.append(link)
    if lattice.links:
        _add_start_and_final_links(lattice, header, node_words, table)
        _remove_empty_links(lattice)
    return lattice


def _read_header_number(
    header: Header, name: str, default: float, number_type: type = float
) -> Any:
    return parse_number(*header[name], number_type) if name in header else default


def _read_scales(header: Header, log_base: float, per_lm_weight: bool) -> Scales:
    lm_scale = _read_header_number(header, "lmscale", 1.0)
    divisor = max(lm_scale, 1.0) if per_lm_weight else 1.0
    word_score = _read_header_number(header, "wdpenalty", 0.0) * math.log(log_base or math.e)
    return Scales(
        acoustic=_read_header_number(header, "acscale", 1.0) / divisor,
        graph=_read_header_number(header, "prscale", 1.0) / divisor,
        word_penalty=0.0 - word_score / divisor,  # HTK adds its penalty, and `Scales` subtracts.
        lm=lm_scale / divisor,
    )


def _read_score(line_number: int, text: str | None, log_base: float, scale: float) -> float:
    """Return a score field as a natural logarithm times `scale`, or 0 if the field is absent.

    A `log_base` of 0 means that the field is a probability.
    """
    if text is None:
        return 0.0
    value = parse_number(line_number, text)
    if log_base:
        return scale * (value * math.log(log_base)) if value > LOG_ZERO / 2 else -math.inf
    return scale * math.log(value) if value > 0 else -math.inf


def _add_word(line_number: int, value: str, table: SymbolTable) -> int:
    """Return the id in `table` of a `W=` field, after adding the word if it is new."""
    word = _decode_value(line_number, value)
    return 0 if not word or word.upper() in _EPSILON_WORDS else table.add(word)


def _parse_nodes(
    records: list[Record], header: Header, frame_shift: float
) -> tuple[dict[int, str], dict[int, int]]:
    """Return the `W=` field of each node, and its time in frames."""
    words: dict[int, str] = {}
    frames: dict[int, int] = {}
    time_scale = _read_header_number(header, "tscale", 1)
    for line_number, fields in records:
        node = parse_number(line_number, fields["i"], int)
        if node in words:
            raise LineError(line_number, f"node {node} is listed twice")
        if "sublattice" in fields:
            raise LineError(line_number, f"node {node} is a sub-lattice, which is not supported")
        time = fields.get("time", "0")
        frame = parse_number(line_number, time) * time_scale / frame_shift
        if not 0 <= frame < MAX_INTEGER:
            raise LineError(line_number, f"the time t={time} is out of range")
        words[node] = fields.get("word", NULL_WORD)
        frames[node] = round(frame)
    return words, frames


def _add_start_and_final_links(
    lattice: ParsedLattice, header: Header, node_words: dict[int, str], table: SymbolTable
) -> None:
    """Set the lattice's start node, and give each of its end nodes a final weight.

    If the header does not name them, they are the nodes that no link enters or leaves.
    """
    links = lattice.links
    src_nodes = {link.src for link in links}
    dst_nodes = {link.dst for link in links}
    if "start" in header:
        lattice.start_node = parse_number(*header["start"], int)
    else:
        start_nodes = sorted(src_nodes - dst_nodes)
        if len(start_nodes) > 1:
            raise LineError(
                lattice.line_number,
                f"no link enters nodes {start_nodes[0]} and {start_nodes[1]}: "
                "name the start node with start=",
            )
        lattice.start_node = start_nodes[0] if start_nodes else links[0].src
    if "end" in header:
        end_nodes = [parse_number(*header["end"], int)]
    else:
        end_nodes = sorted(dst_nodes - src_nodes)
    links += [Link(node, FINAL, FINAL, 0.0, 0.0, (), links[-1].line_number) for node in end_nodes]

    # No link enters the start node, so a word on that node needs a new link.
    start_word = node_words.get(lattice.start_node, NULL_WORD)
    word = 0 if start_word in SPECIAL_SYMBOLS else _add_word(lattice.line_number, start_word, table)
    if word:
        new_node = max(node_words) + 1
        links.append(Link(new_node, lattice.start_node, word, 0.0, 0.0, (), lattice.line_number))
        lattice.start_node = new_node


def _remove_empty_links(lattice: ParsedLattice) -> None:
    """Merge a node into its successor if its only link has no word, no score and no duration.

    Writers add such nodes only to hold a word.
    """
    out_degrees = Counter(link.src for link in lattice.links)
    successors = {
        link.src: link.dst
        for link in lattice.links
        if out_degrees[link.src] == 1
        and link.src != lattice.start_node
        and not (link.word or link.acoustic_score or link.graph_score or link.lm_score)
        and lattice.node_frames[link.src] == lattice.node_frames[link.dst]
    }
    node_map = {src: dst for src, dst in successors.items() if dst not in successors}
    lattice.links = [
        link._replace(dst=node_map[link.dst]) if link.dst in node_map else link
        for link in lattice.links
        if link.src not in node_map
    ]


def _parse_classes(value: str, frame_count: int, frame_shift: float) -> list[int]:
    """Return the class of each frame if the `d=` field `value` covers the link, or else nothing."""
    if not _CLASS_RUNS.fullmatch(value):
        return []
    runs = [run.split(",") for run in value[1:-1].split(":")]
    run_lengths = [round(float(seconds) / frame_shift) for _, seconds in runs]
    if sum(run_lengths) != frame_count:
        return []
    classes = []
    for (label, _), run_length in zip(runs, run_lengths, strict=True):
        classes += [int(label)] * run_length
    return classes


def _decode_value(line_number: int, value: str) -> str:
    """Remove a value's quotation marks, and decode its backslash and octal escape sequences."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    if "\\" not in value:
        return value
    try:
        return _ESCAPE_SEQUENCE.sub(_decode_escape, value.encode()).decode()
    except UnicodeDecodeError:
        raise LineError(line_number, f"the escaped bytes of {value} are not UTF-8") from None


def _decode_escape(match: re.Match[bytes]) -> bytes:
    is_octal = len(match[1]) > 1
    return bytes([int(match[1], 8)]) if is_octal else match[1]
