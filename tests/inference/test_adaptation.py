"""Tests of unsupervised speaker adaptation."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lhotse.testing.dummies import dummy_cut
from tone_corpus import PITCHES, run_command, synthesize_tones

import fsa_train as ft
from fsa_train.common import distributed
from fsa_train.corpus.reading import read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.corpus.utterance import make_utterance
from fsa_train.inference import adaptation
from fsa_train.inference.input_files import read_labels
from fsa_train.inference.settings import DecodeSettings
from fsa_train.recipe import decoding

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "1"


@pytest.fixture(scope="module")
def noisy_corpus(tmp_path_factory):
    """Return a Kaldi data directory with 15 s of noisy tones from each of a and b, and 1 s of c."""
    directory = tmp_path_factory.mktemp("noisy")
    rng = np.random.default_rng(1)
    tables = {"wav.scp": "", "text": "", "utt2spk": ""}
    for speaker, utterance_count in (("a", 15), ("b", 15), ("c", 1)):
        for index in range(utterance_count):
            name = f"{speaker}{index:02}"
            words = rng.choice(list(PITCHES), 4)
            samples = synthesize_tones(words, rng)
            samples += 0.015 * rng.standard_normal(len(samples))
            soundfile.write(directory / f"{name}.wav", samples, 8000)
            for table, value in zip(tables, (f"{name}.wav", " ".join(words), speaker), strict=True):
                tables[table] += f"{name} {value}\n"
    for table, text in tables.items():
        (directory / table).write_text(text)
    return directory


@pytest.fixture
def recognizer(trained, monkeypatch):
    """Return a model with adaptation, whose thresholds suit utterances of one second."""
    monkeypatch.setattr(adaptation, "MIN_GROUP_SECONDS", 5)
    monkeypatch.setattr(adaptation, "_BATCH_SECONDS", 2)
    recognizer = ft.Recognizer.load(trained, device="cpu")
    recognizer.decoder.options = recognizer.decoder.options._replace(adaptation=True)
    return recognizer


def collect_scores(batches):
    """Return the (T, C) scores of each utterance, by id."""
    return {
        utterance_id: scores[:length]
        for batch in batches
        for utterance_id, scores, length in zip(*batch, strict=True)
    }


def score_cuts(recognizer, cuts):
    return collect_scores(recognizer.compute_decoding_scores(CorpusSplit.from_cuts(cuts)))


def test_adaptation_corrects_a_bias_that_the_graph_overrules(recognizer, noisy_corpus):
    cuts = read_corpus(noisy_corpus)
    references = read_labels(noisy_corpus / "text")
    loss = ft.SequenceLoss(recognizer.lang, "mmi")
    # The bias towards the blank causes deletions, but this graph requires four words.
    recognizer.decoder.graph = recognizer.lang.compile(
        ft.Fsa.from_str(
            "".join(
                f"{state} {state + 1} {word_id} 0\n"
                for state in range(4)
                for word_id in recognizer.lang.word_ids(list(PITCHES))
            )
            + "4 5 -1 0\n5"
        )
    )[0]
    with torch.no_grad():
        recognizer.scorer.output.bias[0] += 8

    def sum_losses(scores_by_id):
        return sum(
            loss(scores[None], [len(scores)], [references[utterance_id]]).item()
            for utterance_id, scores in scores_by_id.items()
        )

    original = collect_scores(recognizer.compute_scores(CorpusSplit.from_cuts(cuts)))
    adapted = score_cuts(recognizer, cuts)
    assert sum_losses(adapted) < 0.8 * sum_losses(original)
    torch.testing.assert_close(adapted["c00"], original["c00"])  # This speaker has only a second.


def test_a_speakers_scores_depend_only_on_that_speakers_audio(recognizer, noisy_corpus):
    cuts = list(read_corpus(noisy_corpus))
    weights = {key: tensor.clone() for key, tensor in recognizer.scorer.state_dict().items()}
    generator_state = torch.get_rng_state()
    expected = score_cuts(recognizer, cuts)
    assert torch.equal(torch.get_rng_state(), generator_state)
    torch.testing.assert_close(recognizer.scorer.state_dict(), weights, rtol=0, atol=0)

    torch.manual_seed(1)
    reversed_cuts = [cut for cut in reversed(cuts) if cut.id.startswith("b")]
    for cut in reversed_cuts:
        cut.supervisions[0].text = "low"
    with torch.inference_mode():
        actual = score_cuts(recognizer, reversed_cuts)
    assert len(actual) == 15
    assert all(torch.equal(scores, expected[key]) for key, scores in actual.items())


def test_ranks_divide_the_speakers_and_give_the_same_scores(recognizer, noisy_corpus, monkeypatch):
    split = CorpusSplit.from_cuts(read_corpus(noisy_corpus))
    expected = collect_scores(recognizer.compute_decoding_scores(split))
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    shards = []
    for rank in range(2):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        shards.append(collect_scores(recognizer.compute_decoding_scores(split, None, distributed)))
    assert [{key[0] for key in shard} for shard in shards] == [{"a", "c"}, {"b"}]
    torch.testing.assert_close(shards[0] | shards[1], expected, rtol=0, atol=0)


def test_groups_follow_speakers_then_recordings_and_have_a_bounded_duration():
    def make_cuts(prefix, count, duration, speaker, recording_index):
        return [
            make_utterance(
                dummy_cut(recording_index, duration=duration),
                f"{prefix}{index:02}",
                None,
                {"speaker": speaker},
            )
            for index in range(count)
        ]

    cuts = make_cuts("long", 20, 50, "long", 0) + make_cuts("short", 5, 10, "short", 0)
    cuts += make_cuts("recording", 6, 20, "", 1) + make_cuts("other", 1, 10, "", 2)
    cuts += make_cuts("unsegmented", 1, 600, "unsegmented", 3)
    groups, remainder = adaptation.group_by_speaker(CorpusSplit.from_cuts(cuts[::-1]))
    expected_groups = [cuts[25:31], cuts[:10], cuts[10:20]]
    assert [list(group) for group in groups] == expected_groups
    assert {cut.id[:-2] for cut in remainder} == {"short", "other", "unsegmented"}


@pytest.mark.parametrize("name", ["gmm", "radmm"])
def test_a_gmm_or_a_mixture_is_not_adapted(name, noisy_corpus, tmp_path, capsys):
    arguments = [STORED_DIRECTORY / name, noisy_corpus, "--out", tmp_path, "--adaptation", "on"]
    assert run_command("decode", *arguments) == 1
    assert f"not supported for the scorer {name}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["lstm", "vsru", "rtn"])
def test_recurrent_variational_and_relational_scorers_adapt(name, noisy_corpus, monkeypatch):
    monkeypatch.setattr(adaptation, "MIN_GROUP_SECONDS", 1)
    recognizer = ft.Recognizer.load(STORED_DIRECTORY / name, device="cpu")
    cuts = list(read_corpus(noisy_corpus))[:3]
    original = score_cuts(recognizer, cuts)["a00"]
    with recognizer.decoder.override_options(adaptation=True):
        adapted = score_cuts(recognizer, cuts)["a00"]
    assert adapted.isfinite().all()
    assert (adapted - original).abs().max() > 1e-4


def test_commands_follow_the_stored_choice(recognizer, noisy_corpus, tmp_path):
    paths = sorted(noisy_corpus.glob("a*.wav"))
    recognizer.save(tmp_path / "model")
    loaded = ft.Recognizer.load(tmp_path / "model", device="cpu")
    expected_totals = {
        "on": loaded.lattices(paths, same_speaker=True).total_score(),
        "off": loaded.lattices(paths).total_score(),
    }
    assert not torch.allclose(*expected_totals.values(), atol=0.01)
    shutil.copytree(noisy_corpus, tmp_path / "audio", ignore=shutil.ignore_patterns("text"))
    for mode, options in (("on", []), ("off", ["--adaptation", "off"])):
        arguments = [tmp_path / "model", tmp_path / "audio", "--out", tmp_path / mode, *options]
        assert run_command("decode", *arguments, "--device", "cpu") == 0
        lattice = ft.Lattice.load(tmp_path / mode / "lattices.safetensors")
        torch.testing.assert_close(lattice.total_score()[:15], expected_totals[mode])


@pytest.mark.parametrize(("mode", "expected"), [("auto", False), ("on", True), ("off", False)])
def test_the_setting_decides_if_adaptation_removes_no_error(mode, expected, recognizer, corpus):
    recognizer.decoder.options = recognizer.decoder.options._replace(adaptation=False)
    cuts = read_corpus(corpus / "test")
    for cut in cuts:
        cut.supervisions[0].speaker = "a"
    split = CorpusSplit.from_cuts(cuts)
    settings = DecodeSettings(lm_scales=[1], word_penalties=[0], adaptation=mode)
    with recognizer.decoder.override_options():
        assert decoding.count_dev_errors(recognizer, split, settings) == 0
    errors_by_options = decoding.tune_recognizer(recognizer, split, settings)
    assert recognizer.decoder.options.adaptation == expected
    assert list(errors_by_options) == [recognizer.decoder.options]


def test_the_first_pass_keeps_the_weights_that_it_was_tuned_with(recognizer, corpus):
    decoder = recognizer.decoder
    split = CorpusSplit.from_cuts(read_corpus(corpus / "test"))
    batch = next(recognizer.compute_scores(split))
    with decoder.override_options():
        settings = DecodeSettings(lm_scales=[1], word_penalties=[0], adaptation="on")
        decoding.tune_recognizer(recognizer, split, settings)
        expected = decoder.estimate_class_posteriors(batch)
        options = decoder.options._replace(lm_scale=2, word_penalty=50)
        decoder.options = options.from_header(options.to_header())
        assert torch.equal(decoder.estimate_class_posteriors(batch), expected)
        decoder.options = options._replace(first_pass_word_penalty=None)
        assert not torch.equal(decoder.estimate_class_posteriors(batch), expected)
