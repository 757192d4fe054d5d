"""The n-gram models that `make_lm` estimates."""

import math
import random

import pytest
import torch

import fsa_train as ft
from fsa_train.inference.decoder import Decoder, DecodingOptions
from fsa_train.lm.arpa import read_arpa

WORDS = ["ab", "ba", "cab", "bc", "ac", "cc", "abc", "ca"]


def write_lm(directory, order, threshold):
    """Return random sentences from a first-order Markov chain, and the path of their LM."""
    rng = random.Random(0)
    sentences = []
    for _ in range(80):
        indices = [rng.randrange(len(WORDS))]
        for _ in range(rng.randrange(5)):
            indices.append((indices[-1] + rng.choice([1, 1, 1, 2, 5])) % len(WORDS))
        sentences.append(" ".join(WORDS[index] for index in indices))
    (directory / "text").write_text("\n".join(sentences))
    ft.make_lm([directory / "text"], directory / "lm.arpa", order, threshold)
    return sentences, directory / "lm.arpa"


@pytest.mark.parametrize("threshold", [0, 0.003, 0.5])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_probabilities_sum_to_one_for_each_history(order, threshold, tmp_path):
    _, lm_path = write_lm(tmp_path, order, threshold)
    ngrams = read_arpa(lm_path)

    def compute_score(ngram):
        """Return the log-probability of the last word, backing off as ARPA defines."""
        if ngram in ngrams:
            return ngrams[ngram][0]
        _, backoff_weight = ngrams.get(ngram[:-1], (0, 0))
        return backoff_weight + compute_score(ngram[1:])

    histories = [(), *(ngram for ngram in ngrams if len(ngram) < order and ngram[-1] != "</s>")]
    for history in histories:
        total = sum(math.exp(compute_score((*history, word))) for word in [*WORDS, "</s>"])
        assert total == pytest.approx(1, abs=1e-5), history


@pytest.mark.parametrize(("order", "threshold"), [(2, 0), (2, 0.003), (3, 0), (3, 0.003)])
def test_rescoring_with_the_first_pass_lm_keeps_the_hypotheses(order, threshold, tmp_path):
    sentences, lm_path = write_lm(tmp_path, order, threshold)
    lang = ft.Lang.build(sentences)
    options = DecodingOptions(lm_scale=2, word_penalty=-1)
    decoder = Decoder(lang, lang.decoding_graph(lm_path), options, frame_shift=0.03)
    generator = torch.Generator().manual_seed(0)
    scores = (2 * torch.randn(20, 25, lang.num_classes, generator=generator)).log_softmax(-1)
    lattice = decoder.generate_lattices(
        [(list(map(str, range(20))), scores, torch.full((20,), 25))]
    )
    expected = decoder.select_hypotheses(lattice)
    rescored = lattice.rescore(lm_path)
    for first_pass, second_pass in zip(lattice.best_path(), rescored.best_path(), strict=True):
        # The graph also has paths that back off where an n-gram exists, so it scores no lower.
        score_difference = float(first_pass.score - second_pass.score)
        assert score_difference > -1e-4
        assert second_pass.text == first_pass.text or score_difference > 1e-4
    if threshold == 0:
        assert decoder.select_hypotheses(rescored) == expected
    assert decoder.select_hypotheses(lattice.rescore(lm_path, lm_scale=0.25)) != expected
