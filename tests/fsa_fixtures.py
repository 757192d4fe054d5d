"""FSAs and assertions that the tests of `Fsa` and of k2 share."""

import torch
from reference import make_random_graph

import fsa_train as ft

TRANSDUCER = "0 1 2 5 -0.5\n0 2 0 0 -1.25\n1 1 3 0 0.1\n1 3 -1 -1 -2.0\n2 3 -1 -1 0.0\n3\n"


def make_graph_with_attributes(seed=0):
    """Return a random FSA with ragged words, a two-dimensional attribute and word symbols."""
    fsa = make_random_graph(seed)
    fsa.aux_labels = [[arc % 3 + 1] * (arc % 3) for arc in range(fsa.num_arcs)]
    fsa.embedding = torch.randn(fsa.num_arcs, 2)
    fsa.word_symbols = ft.SymbolTable(["<eps>", "a", "b", "ç"])
    return fsa


def assert_fsas_equal(actual, expected):
    """Assert that two FSAs or stacks have the same arcs, attributes and word symbols."""
    assert actual.stacked == expected.stacked
    assert len(actual) == len(expected)
    assert [fsa.to_str() for fsa in actual] == [fsa.to_str() for fsa in expected]
    assert _list_attributes(actual) == _list_attributes(expected)
    assert list(actual.word_symbols or []) == list(expected.word_symbols or [])


def _list_attributes(fsa):
    return {name: column.tolist() for name, column in fsa.attributes.items()}
