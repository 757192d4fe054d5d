"""Slow, simple reference implementations that share no algorithm with the package.

The module also builds the random graphs and small lattices on which the tests compare the two.
"""

import math
import random

import torch

import fsa_train as ft

INF = math.inf


def list_arcs(fsa):
    """Return (src, dst, label, score) for each arc."""
    columns = (fsa.src, fsa.dst, fsa.labels, fsa.scores)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def enumerate_paths(fsa, max_arcs):
    """Yield the arc indices of each path that has at most `max_arcs` arcs before its final arc."""
    outgoing_arcs = {}
    for index, (src, dst, label, _) in enumerate(list_arcs(fsa)):
        outgoing_arcs.setdefault(src, []).append((index, dst, label))
    partial_paths = [(0, ())]
    while partial_paths:
        state, path = partial_paths.pop()
        for index, dst, label in outgoing_arcs.get(state, []):
            if label == -1:
                yield (*path, index)
            elif len(path) < max_arcs:
                partial_paths.append((dst, (*path, index)))


def enumerate_strings(fsa, num_frames):
    """Return (labels, score) for each path that consumes exactly `num_frames` frames."""
    labels = fsa.labels.tolist()
    scores = fsa.scores.tolist()
    return [
        (tuple(labels[arc] for arc in path[:-1]), sum(scores[arc] for arc in path))
        for path in enumerate_paths(fsa, num_frames)
        if len(path) == num_frames + 1
    ]


def _reduce_by_state(states, values, num_states, tropical):
    """Return (num_states,) the log-sum, or if `tropical` the maximum, of each state's `values`."""
    max_values = values.new_full((num_states,), -INF).scatter_reduce(0, states, values, "amax")
    if tropical:
        return max_values
    shifts = max_values.nan_to_num(neginf=0)
    sums = torch.zeros_like(max_values).index_add(0, states, (values - shifts[states]).exp())
    return sums.log() + shifts


def compute_forward_backward(fsa, scores, tropical=False):
    """Run forward-backward for one utterance in float64.

    Args:
        fsa: A single FSA with A arcs.
        scores: (T, C) log-domain scores.
        tropical: Whether to find the best path's score. The posteriors and counts are then zero.

    Returns:
        The total score, the frame posteriors (T, C) and the expected arc counts (A,).
    """
    fsa = fsa.to("cpu")
    src, dst, labels = (column.long() for column in (fsa.src, fsa.dst, fsa.labels))
    arc_scores = fsa.scores.detach().double()
    num_states = fsa.num_states[0]
    # The label -1 indexes an extra column, which is finite only in an extra last frame.
    frames = torch.nn.functional.pad(scores.detach().cpu().double(), (0, 1, 0, 1), value=-INF)
    frames[-1, -1] = 0

    alphas = [torch.tensor([0.0] + [-INF] * (num_states - 1)).double()]
    for frame in frames:
        arc_alphas = alphas[-1][src] + arc_scores + frame[labels]
        alphas.append(_reduce_by_state(dst, arc_alphas, num_states, tropical))
    total = alphas[-1][-1]

    frame_posteriors = torch.zeros_like(frames)
    arc_counts = torch.zeros_like(arc_scores)
    if total > -INF and not tropical:
        betas = alphas[0].flip(0)  # 0 for the final state, and -inf for the others.
        for t in reversed(range(len(frames))):
            arc_betas = arc_scores + frames[t][labels] + betas[dst]
            arc_posteriors = (alphas[t][src] + arc_betas - total).exp()
            frame_posteriors[t].index_add_(0, labels % frames.shape[1], arc_posteriors)
            arc_counts += arc_posteriors
            betas = _reduce_by_state(src, arc_betas, num_states, tropical=False)
    return total, frame_posteriors[:-1, :-1], arc_counts


def make_random_graph(seed, num_states=6, num_arcs=30, num_classes=4, spread=2.0):
    """Return a random acceptor, which may have cycles, parallel arcs and dead ends.

    `num_states` and `num_arcs` exclude the final state and the several arcs that enter it. The
    scores are normally distributed, with the standard deviation `spread`.
    """
    rng = random.Random(seed)
    arcs = [
        (rng.randrange(num_states), rng.randrange(num_states), rng.randrange(num_classes))
        for _ in range(num_arcs)
    ]
    arcs += [(rng.randrange(num_states), num_states, -1) for _ in range(1 + num_states // 2)]
    return ft.Fsa.from_arcs(*zip(*arcs, strict=True), [rng.gauss(0, spread) for _ in arcs])


def make_ctc_graph(targets):
    """Return the standard CTC graph of `targets`, in which the blank is class 0.

    State i + 1 stands for position i of the target sequence with a blank around each target.
    """
    labels = [0, *(label for target in targets for label in (target, 0))]
    final_state = len(labels) + 1
    arcs = [(0, position + 1, label) for position, label in enumerate(labels[:2])]
    for position, label in enumerate(labels):
        can_skip_blank = position + 2 < len(labels) and labels[position + 2] not in (0, label)
        max_step = 2 if can_skip_blank else 1
        for next_position in range(position, min(position + max_step + 1, len(labels))):
            arcs.append((position + 1, next_position + 1, labels[next_position]))
        if position >= len(labels) - 2:
            arcs.append((position + 1, final_state, -1))
    return ft.Fsa.from_arcs(*zip(*arcs, strict=True))


def enumerate_lattice_paths(lattice):
    """Return the (P, A) float64 matrix that is 1 where path p of a single lattice has arc a."""
    paths = list(enumerate_paths(lattice.fsa, lattice.num_arcs))
    incidence = torch.zeros(len(paths), lattice.num_arcs, dtype=torch.float64)
    for row, path in zip(incidence, paths, strict=True):
        row[list(path)] = 1
    return incidence


def enumerate_word_paths(lattice):
    """Return (word ids, score, arc indices) for each path of a single lattice."""
    words_by_arc = [row if isinstance(row, list) else [row] for row in lattice.aux_labels.tolist()]
    scores = lattice.scores.tolist()
    paths = []
    for arcs in enumerate_paths(lattice.fsa, lattice.num_arcs):
        words = tuple(word for arc in arcs for word in words_by_arc[arc] if word > 0)
        paths.append((words, sum(scores[arc] for arc in arcs), arcs))
    return paths


def compute_levenshtein_distance(reference, hypothesis):
    """Return the minimum number of substitutions, insertions and deletions."""
    previous_row = list(range(len(hypothesis) + 1))
    for i, reference_word in enumerate(reference, 1):
        row = [i]
        for j, hypothesis_word in enumerate(hypothesis, 1):
            substitution_cost = int(reference_word != hypothesis_word)
            row.append(
                min(previous_row[j - 1] + substitution_cost, previous_row[j] + 1, row[j - 1] + 1)
            )
        previous_row = row
    return previous_row[-1]


def compute_log_sum(scores):
    """Return log(sum(exp(scores))) as a float, computed in float64."""
    return torch.tensor(list(scores), dtype=torch.float64).logsumexp(0).item()


def make_sentence_lattice(sentences, probabilities, words=("a", "b", "c", "d", "x", "y", "z")):
    """Return a lattice over `words` with a path for each sentence, and a frame for each word."""
    word_symbols = ft.SymbolTable(["<eps>", *words])
    num_frames = max(len(sentence.split()) for sentence in sentences)
    graphs = []
    for sentence, probability in zip(sentences, probabilities, strict=True):
        word_ids = [word_symbols.id(word) for word in sentence.split()]
        graph = ft.linear([0] * num_frames)
        graph.aux_labels = [*word_ids, *[0] * (num_frames - len(word_ids)), -1]
        graph.scores = torch.tensor([math.log(probability)] + [0] * num_frames, dtype=torch.float64)
        graphs.append(graph)
    graph = ft.union(graphs).replace(word_symbols=word_symbols)
    return ft.intersect(graph, torch.zeros(1, num_frames, 1).double(), [num_frames], 99, 99)
