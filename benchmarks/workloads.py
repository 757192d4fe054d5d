"""Graphs, scores and transcripts for the benchmarks, generated from fixed seeds.

The sharpness of random scores is the standard deviation of their logits.
"""

import functools
import itertools
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

import fsa_train as ft

FLAT = 1
SHARP = 3
SHARPNESS_BY_NAME = {"flat": FLAT, "sharp": SHARP}


def count_classes(graph: ft.Fsa) -> int:
    """Return the number of score columns that the labels of `graph` need."""
    return int(graph.labels.max()) + 1


def make_denominator(path: Path | None) -> ft.Fsa:
    """Read a denominator graph, or generate one that resembles Kaldi's for WSJ.

    Args:
        path: A graph in OpenFst text format, with Kaldi's labels. If None, the graph is synthetic,
            with about 3,000 states, 51,000 arcs and 84 classes.
    """
    if path is not None:
        return ft.Fsa.from_openfst(path.read_text(), label_offset=-1)
    # As in the chain topology, each n-gram history has two states and each phone has two classes:
    # an even one for the phone's first frame, and an odd one for its other frames.
    history_count = 1516
    phone_count = 42
    final_state = 2 * history_count
    rng = random.Random(0)
    arcs = []
    for history in range(history_count):
        successor_count = min(40, 1 + int(rng.expovariate(1 / 17)))
        transitions = []  # destination, label and score
        for successor in rng.sample(range(1, history_count), successor_count):
            score = math.log(rng.uniform(0.02, 1) / successor_count)
            transitions.append((2 * successor, 2 * (successor % phone_count), score))
        transitions.append((2 * history + 1, 2 * (history % phone_count) + 1, math.log(0.5)))
        if history % 3 == 0:
            transitions.append((final_state, -1, -3.0))
        for src in (2 * history, 2 * history + 1):
            arcs += [(src, *transition) for transition in transitions]
    return ft.Fsa.from_arcs(*zip(*arcs, strict=True))


def make_random_scores(
    num_classes: int, batch_size: int, num_frames: int, sharpness: float
) -> Tensor:
    """Return the (B, T, C) log-softmax of normal logits whose standard deviation is `sharpness`."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(batch_size, num_frames, num_classes, generator=generator)
    return (sharpness * logits).log_softmax(-1)


def make_peaked_scores(graph: ft.Fsa, batch_size: int, num_frames: int) -> Tensor:
    """Return (B, T, C) scores that resemble a trained model's.

    The classes on one path through `graph` get 20 nats more than random scores. At every tenth
    frame, the least likely class gets them instead, as a recognition error.
    """
    noise = make_random_scores(count_classes(graph), batch_size, num_frames, SHARP)
    paths = ft.best_path(graph, noise, [num_frames] * batch_size)
    peak_classes = torch.tensor([path.labels for path in paths])
    peak_classes[:, ::10] = noise[:, ::10].argmin(2)
    return (noise + 20 * one_hot(peak_classes, noise.shape[2])).log_softmax(-1)


def make_ragged_lengths(batch_size: int, max_length: int) -> list[int]:
    """Return `max_length`, followed by unsorted random lengths between half and all of it."""
    rng = random.Random(0)
    return [max_length, *(rng.randint(max_length // 2, max_length) for _ in range(batch_size - 1))]


def make_random_graph(num_states: int, num_arcs: int, num_classes: int) -> ft.Fsa:
    """Return a graph with random destinations and labels, and a final arc from every state.

    `num_states` and `num_arcs` exclude the final state and the final arcs.
    """
    generator = torch.Generator().manual_seed(0)
    out_degree = num_arcs // num_states + 1
    shape = (num_states, out_degree)
    dst = torch.randint(num_states, shape, generator=generator)
    labels = torch.randint(num_classes, shape, generator=generator)
    dst[:, -1] = num_states
    labels[:, -1] = -1
    scores = torch.randn(shape, generator=generator).log_softmax(1)
    src = torch.arange(num_states).repeat_interleave(out_degree)
    return ft.Fsa.from_arcs(src, dst.flatten(), labels.flatten(), scores.flatten())


class LexiconTask(NamedTuple):
    """The inputs of a loss benchmark.

    Attributes:
        lang: A `Lang` with the CTC topology and a bigram over its units.
        lexicon_fsa: The same lexicon as a transducer from words to units, for k2.
        texts: The transcripts from which the bigram was estimated.
    """

    lang: ft.Lang
    lexicon_fsa: ft.Fsa
    texts: list[str]


def make_lexicon_fsa(lang: ft.Lang, word_ids: Iterable[int]) -> ft.Fsa:
    """Return an unweighted transducer from these words to their units, with optional silences."""
    # Each pronunciation is a cycle through state 0, with the word on its first arc. A silence leads
    # to state 1, which also has those first arcs.
    boundary_states = [0, 1] if lang.silence else [0]
    arcs = [(0, 1, 0, lang.silence)] if lang.silence else []
    state_count = len(boundary_states)
    for word_id in word_ids:
        pronunciations = lang.lexicon.select_pronunciations(np.array([word_id]))
        for start, end in itertools.pairwise(pronunciations.row_splits):
            units = pronunciations.units[start:end].tolist()
            states = [*range(state_count, state_count + len(units) - 1), 0]
            state_count += len(units) - 1
            arcs += [(state, states[0], word_id, units[0]) for state in boundary_states]
            arcs += zip(states[:-1], states[1:], itertools.repeat(0), units[1:], strict=False)
    arcs += [(state, state_count, -1, -1) for state in boundary_states]
    src, dst, labels, aux_labels = zip(*arcs, strict=True)
    return ft.Fsa.from_arcs(src, dst, labels, aux_labels=aux_labels)


def make_lexicon_task(
    num_units: int, pronunciation_lengths: tuple[int, int], words_per_text: int
) -> LexiconTask:
    """Generate a lexicon of 5,000 random words and one word for each unit, and 2,000 transcripts.

    Args:
        num_units: The number of units.
        pronunciation_lengths: The minimum and maximum numbers of units in a word.
        words_per_text: The number of words in a transcript.
    """
    rng = random.Random(0)
    units = [f"p{index}" for index in range(num_units)]
    lexicon = {
        f"w{index}": [rng.choices(units, k=rng.randint(*pronunciation_lengths))]
        for index in range(5000)
    }
    lexicon |= {unit: [[unit]] for unit in units}
    texts = [" ".join(rng.choices(list(lexicon), k=words_per_text)) for _ in range(2000)]
    lang = ft.Lang.build(texts, lexicon)
    return LexiconTask(lang, make_lexicon_fsa(lang, map(lang.words.id, lexicon)), texts)


def make_subword_task(num_units: int) -> LexiconTask:
    """Return a task whose words have 1 to 3 units, and whose transcripts have 30 words."""
    return make_lexicon_task(num_units, pronunciation_lengths=(1, 3), words_per_text=30)


class DecodingTask(NamedTuple):
    """The inputs of a decoding benchmark.

    Attributes:
        lang: A `Lang` with character units and a word trigram.
        graph: Its decoding graph.
        scores: (B, T, C) scores of held-out sentences from the same distribution as `texts`.
        texts: The words of each sentence from which the trigram was estimated.
    """

    lang: ft.Lang
    graph: ft.Fsa
    scores: Tensor
    texts: list[list[str]]


@functools.cache
def make_decoding_task(num_words: int, batch_size: int, num_frames: int) -> DecodingTask:
    """Generate `num_words` random words with Zipfian frequencies, their trigram, and scores."""
    rng = random.Random(0)
    letters_by_frequency = "etaoinshrdlcumwfgypbvkjxqz"
    words = [
        "".join(rng.choices(letters_by_frequency, weights=range(26, 0, -1), k=rng.randint(2, 9)))
        for _ in range(num_words)
    ]
    cumulative_weights = list(itertools.accumulate(1 / rank for rank in range(1, num_words + 1)))
    texts = [
        rng.choices(words, cum_weights=cumulative_weights, k=20)
        for _ in range(num_words // 5 + batch_size)
    ]
    test_texts = texts[:batch_size]
    training_texts = texts[batch_size:]
    lang = ft.Lang.build([words, *training_texts], word_order=3)
    # Every third frame has a peak at the next character of the repeated sentence, and the other
    # frames have a peak at the blank.
    character_count = math.ceil(num_frames / 3)
    peak_classes = torch.zeros(batch_size, num_frames, dtype=torch.int64)
    for b, text in enumerate(test_texts):
        sentence = "".join(f"{word}▁" for word in text)
        characters = itertools.islice(itertools.cycle(sentence), character_count)
        peak_classes[b, ::3] = torch.tensor(list(map(lang.classes.id, characters)))
    noise = make_random_scores(lang.num_classes, batch_size, num_frames, sharpness=2)
    scores = (noise + 14 * one_hot(peak_classes, lang.num_classes)).log_softmax(-1)
    return DecodingTask(lang, lang.decoding_graph(), scores, training_texts)


def load_trained_scores(directory: Path | None) -> tuple[ft.Fsa, Tensor]:
    """Return a biphone denominator, and the (B, T, C) scores of a model trained on it with MMI.

    Args:
        directory: A directory with the graph in `den.fst.txt`, and matrices of equal length in
            `scores.npz`. If None, both are simulated. At each frame, a class that the graph forbids
            on most paths then leads by 12 nats.
    """
    if directory is not None:
        with np.load(directory / "scores.npz") as archive:
            matrices = np.stack([archive[name] for name in archive.files], dtype=np.float32)
        return make_denominator(directory / "den.fst.txt"), torch.from_numpy(matrices)
    rng = random.Random(0)
    phones = [f"p{index}" for index in range(40)]
    lexicon = {f"w{index}": [rng.choices(phones, k=5)] for index in range(2000)}
    graph = ft.Lang.build(list(lexicon), lexicon, topology="chain", biphone_classes=400).denominator
    scores = make_peaked_scores(graph, batch_size=16, num_frames=200)
    # An odd class continues a phone, so it is allowed only after that phone's even class.
    generator = torch.Generator().manual_seed(0)
    forbidden_classes = 2 * torch.randint(200, (16, 200, 1), generator=generator) + 1
    return graph, scores.scatter(2, forbidden_classes, 12.0).log_softmax(2)
