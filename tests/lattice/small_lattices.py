"""Lattices that are small or regular enough for a test to know all their paths."""

import random

import pytest
import torch
from reference import make_random_graph

import fsa_train as ft

WORD_TABLE = ft.SymbolTable(["<eps>", "a", "b", "c"])
SEEDS = pytest.mark.parametrize("seed", range(6))


def make_random_lattices(seed):
    """Return three lattices and the scores that they came from.

    With an odd seed, an arc can have several words, even a final arc.
    """
    rng = random.Random(seed)
    graph = make_random_graph(seed, num_arcs=22, spread=1)
    if seed % 2:
        words = [rng.choices([0, 1, 2, 3], k=rng.choice([0, 0, 1, 2])) for _ in graph.labels]
    else:
        words = [rng.choice([0, 0, 1, 2, 3]) if label >= 0 else -1 for label in graph.labels]
    graph.aux_labels = words
    scores = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(seed)).double()
    graph = graph.replace(word_symbols=WORD_TABLE, scores=graph.scores.double())
    return ft.intersect(graph, scores.requires_grad_(), [5, 2, 4], 30, 6), scores


def make_sausage_lattice(best_words, other_word):
    """Return a lattice in which each frame has its best word, scored -1, and another, scored -2."""
    length = len(best_words)
    arcs = [
        (frame, frame + 1, 0, word, score)
        for frame, best_word in enumerate(best_words)
        for word, score in ((best_word, -1.0), (other_word, -2.0))
    ]
    arcs.append((length, length + 1, -1, -1, 0.0))
    src, dst, labels, words, scores = zip(*arcs, strict=True)
    graph = ft.Fsa.from_arcs(src, dst, labels, scores, aux_labels=words)
    return ft.intersect(graph, torch.zeros(1, length, 1), [length])
