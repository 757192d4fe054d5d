"""SVG drawings of FSAs."""

import time
from xml.etree import ElementTree

import pytest
from fsa_fixtures import TRANSDUCER
from reference import make_random_graph

import fsa_train as ft


def list_text_elements(svg):
    """Return the SVG's `text` elements, each of which is a state number or an arc caption."""
    return list(ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text"))


def test_captions_show_labels_words_and_scores():
    fsa = ft.Fsa.from_str(TRANSDUCER)
    fsa.word_symbols = ft.SymbolTable(["<eps>", *"abcd", "<script>&"])
    texts = {element.text for element in list_text_elements(fsa._repr_svg_())}
    assert texts == {*"0123", "2:<script>&/-0.5", "0/-1.25", "3/0.1", "-1/-2", "-1"}


@pytest.mark.parametrize("symbol", ["<eps>", "<b>a</b>", "&amp;", "\\N", "a\\", "\"a'", "会议"])
def test_symbols_are_not_interpreted_as_markup(symbol):
    fsa = ft.linear([0]).replace(label_symbols=ft.SymbolTable([symbol]))
    assert symbol in [element.text for element in list_text_elements(fsa.draw())]


def test_control_characters_are_replaced():
    fsa = ft.linear([0]).replace(label_symbols=ft.SymbolTable(["a\0\x1bb"]))
    assert "a\ufffd\ufffdb" in [element.text for element in list_text_elements(fsa.draw())]


def test_a_stack_is_drawn_from_top_to_bottom():
    svg = ft.Fsa.stack([ft.linear([label]) for label in (7, 8, 9)]).draw()
    y_by_text = {element.text: float(element.get("y")) for element in list_text_elements(svg)}
    assert y_by_text["7"] < y_by_text["8"] < y_by_text["9"]


def test_a_dense_graph_is_drawn_in_seconds():
    """Graphviz's default layout takes minutes for this graph."""
    fsa = make_random_graph(0, num_states=60, num_arcs=560)
    start_time = time.process_time()
    assert len(list_text_elements(fsa.draw())) == fsa.num_arcs + fsa.num_states[0]
    assert time.process_time() - start_time < 30


def test_a_large_graph_is_not_drawn():
    fsa = make_random_graph(0, num_arcs=1000)
    assert fsa._repr_svg_() is None
    with pytest.raises(ft.InputError, match="limited to 600 arcs"):
        fsa.draw()
