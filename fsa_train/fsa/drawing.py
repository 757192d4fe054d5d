"""SVG drawings of small FSAs, laid out from left to right by Graphviz."""

import html
import re
from collections import defaultdict
from typing import Any

from fsa_train.common.errors import InputError
from fsa_train.fsa.protocol import FsaLike
from fsa_train.fsa.symbols import SymbolTable

MAX_DRAWING_SIZE = 600  # The limit on the number of arcs, and on the number of states.

_GRAPH_STYLE = {"rankdir": "LR", "ranksep": 0.25, "nodesep": 0.2, "bgcolor": "white"}
_FONT_STYLE = {"fontname": "Helvetica", "fontsize": 11}
_STATE_STYLE = {"shape": "circle", "style": "filled", "fillcolor": "#eef3fb", "width": 0.4}
_ARC_STYLE = {"color": "#666677", "arrowsize": 0.7}
# Routing curves and fully optimizing the layout take minutes on a dense graph of 600 edges.
# Straight edges and iteration limits reduce that to seconds.
_MAX_CURVED_EDGES = 150
_FAST_LAYOUT = {"splines": "line", "nslimit": 0.2, "mclimit": 0.01}
_INVALID_XML_CHARACTER = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def can_draw(fsas: FsaLike) -> bool:
    """Return whether `fsas` holds at least one FSA and is within `MAX_DRAWING_SIZE`."""
    size = max(len(fsas.src), int(fsas.num_states.sum()))
    return 0 < size <= MAX_DRAWING_SIZE


def draw_fsas(fsas: FsaLike) -> str:
    """Return an SVG element that shows an FSA, or the FSAs of a stack one below another.

    Raises:
        InputError: `fsas` is an empty stack, or exceeds `MAX_DRAWING_SIZE`.
    """
    if not can_draw(fsas):
        raise InputError(
            f"cannot draw {fsas}: a drawing needs at least one FSA, and is limited to "
            f"{MAX_DRAWING_SIZE} arcs and {MAX_DRAWING_SIZE} states"
        )
    import pygraphviz  # Imported here so that the rest of the package runs without it.

    graph = pygraphviz.AGraph(directed=True, strict=False, name="fsa", **_GRAPH_STYLE)
    graph.node_attr.update(_FONT_STYLE | _STATE_STYLE)
    graph.edge_attr.update(_FONT_STYLE | _ARC_STYLE)
    captions = _format_arc_captions(fsas)
    # Graphviz puts the first connected component at the bottom.
    for fsa_index in reversed(range(len(fsas.num_states))):
        _add_fsa(graph, fsas, fsa_index, captions)
    if graph.number_of_edges() > _MAX_CURVED_EDGES:
        graph.graph_attr.update(_FAST_LAYOUT)
    document = graph.draw(format="svg", prog="dot").decode()
    # Without the XML prolog, the drawing can also be embedded in an HTML page.
    return document[document.index("<svg") :]


def _add_fsa(graph: Any, fsas: FsaLike, fsa_index: int, captions: list[str]) -> None:
    """Add one FSA of the stack to a `pygraphviz.AGraph`. Parallel arcs share one edge."""
    num_states = int(fsas.num_states[fsa_index])
    node_names = [f"{fsa_index}.{state}" for state in range(num_states)]
    for state, node_name in enumerate(node_names):
        graph.add_node(node_name, label=state)
    graph.get_node(node_names[0]).attr["penwidth"] = 2.5
    graph.get_node(node_names[-1]).attr["shape"] = "doublecircle"

    arcs = slice(fsas.arc_offsets[fsa_index], fsas.arc_offsets[fsa_index + 1])
    captions_by_edge = defaultdict(list)
    for src, dst, caption in zip(
        fsas.src[arcs].tolist(), fsas.dst[arcs].tolist(), captions[arcs], strict=True
    ):
        captions_by_edge[src, dst].append(_escape_caption(caption))
    for (src, dst), lines in captions_by_edge.items():
        graph.add_edge(node_names[src], node_names[dst], label=r"\n".join(lines))


def _format_arc_captions(fsas: FsaLike) -> list[str]:
    """Return `label:words/score` for each arc, omitting epsilon words and zero scores."""
    words_by_arc: list[Any] = [[]] * len(fsas.src)
    if fsas.aux_labels is not None:
        words_by_arc = [row if isinstance(row, list) else [row] for row in fsas.aux_labels.tolist()]
    captions = []
    for label, words, score in zip(
        fsas.labels.tolist(), words_by_arc, fsas.scores.tolist(), strict=True
    ):
        caption = _get_symbol(fsas.label_symbols, label)
        word_symbols = [_get_symbol(fsas.word_symbols, word) for word in words if word > 0]
        if word_symbols:
            caption += ":" + " ".join(word_symbols)
        if score:
            caption += f"/{score:.3g}"
        captions.append(caption)
    return captions


def _get_symbol(table: SymbolTable | None, label: int) -> str:
    """Return the symbol of `label`, or its number if `table` has none."""
    return table[label] if table is not None and 0 <= label < len(table) else str(label)


def _escape_caption(caption: str) -> str:
    """Return a Graphviz label that displays `caption` literally.

    Graphviz parses a label such as `<eps>` as HTML, decodes entities, and expands backslash
    sequences. It also copies control characters into the SVG, where they are invalid.
    """
    return html.escape(_INVALID_XML_CHARACTER.sub("\ufffd", caption)).replace("\\", "\\\\")
