"""Tests of the `pretrained` scorer, on a tiny wav2vec2 model with random weights."""

import json
import shutil

import pytest
import torch
from meta_device import META, simulate_gpu
from tone_corpus import run_command
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common.transfers import read_lengths, upload_lengths
from fsa_train.recipe.config import load_config
from fsa_train.recipe.model import build_lang
from fsa_train.scorers import pretrained
from fsa_train.scorers.pretrained import Pretrained

transformers = pytest.importorskip("transformers")
TOKENS = ["|", *"LOWMIDHG", "<unk>", "<pad>"]


def save_model(directory, tokens=TOKENS, dtype=torch.float32, **config_options):
    """Save a model with 100 samples per frame in Hugging Face's format, and return `directory`."""
    config = transformers.Wav2Vec2Config(
        conv_dim=(8, 8),
        conv_stride=(10, 10),
        conv_kernel=(20, 10),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        vocab_size=len(tokens),
        pad_token_id=tokens.index("<pad>"),
        num_conv_pos_embeddings=4,
        **config_options,
    )
    transformers.Wav2Vec2ForCTC(config).to(dtype).save_pretrained(directory)
    vocabulary_path = directory / "vocab.json"
    vocabulary_path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary_path)).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(directory)
    return directory


@pytest.fixture
def model_directory(tmp_path):
    return save_model(tmp_path / "hub")


def test_scores_match_transformers_in_a_batch_and_in_windows(model_directory, monkeypatch):
    scorer = Pretrained(1, len(TOKENS), str(model_directory)).eval()
    samples = torch.randn(2, 9000)
    lengths = torch.tensor([9000, 5000])
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)
    network = transformers.AutoModelForCTC.from_pretrained(model_directory)
    network_inputs = extractor(samples[1, :5000].numpy(), sampling_rate=8000, return_tensors="pt")
    expected = network(**network_inputs).logits[0].log_softmax(-1)
    output = scorer(samples, lengths)
    assert_close(output.scores[1, : output.lengths[1]], expected, rtol=0, atol=1e-4)

    monkeypatch.setattr(pretrained, "_WINDOW_FRAMES", 20)
    monkeypatch.setattr(pretrained, "_MARGIN_FRAMES", 8)
    windowed_output = scorer(samples, lengths)
    assert windowed_output.lengths.tolist() == output.lengths.tolist()
    # Windows that were misaligned by one frame would have about this error.
    adjacent_frame_difference = output.scores[0].diff(dim=0).abs().mean()
    assert (windowed_output.scores - output.scores).abs().mean() < 0.2 * adjacent_frame_difference


def test_training_without_time_masking_makes_no_host_read(tmp_path):
    pytest.importorskip("triton")
    # transformers applies its time masks by boolean indexing, which reads from the device.
    model_directory = save_model(tmp_path, mask_time_prob=0)
    scorer = Pretrained(1, len(TOKENS), str(model_directory)).train().to(META)
    with simulate_gpu() as traffic:
        lengths = upload_lengths(torch.tensor([9000, 5000]), META)
        output = scorer(torch.empty(2, 9000, device=META), lengths)
        output.scores.sum().backward()
        assert read_lengths(output.lengths).tolist() == [89, 49]
    assert traffic.host_reads == traffic.blocking_copies == []


@pytest.mark.parametrize("num_epochs", [0, 1])
def test_stored_model_loads_without_the_original(corpus, model_directory, tmp_path, num_epochs):
    settings = [
        f"scorer.model={model_directory}",
        "features.sampling_rate=8000",
        "augment.speeds=[1]",
        "decode.lm_scales=[1]",
        "decode.word_penalties=[0]",
        "decode.output_beam=2",
    ]
    flags = ["--train", corpus / "train", "--test", corpus / "test", "--scorer", "pretrained"]
    flags += ["--num-epochs", num_epochs, *(f"--set={setting}" for setting in settings)]
    assert run_command("run", *flags, "--out", tmp_path / "out") == 0
    original_network = transformers.AutoModelForCTC.from_pretrained(model_directory)
    original_weight = original_network.lm_head.weight.clone()
    shutil.rmtree(model_directory)
    recognizer = ft.Recognizer.load(tmp_path / "out", device="cpu")
    assert list(recognizer.lang.classes) == ["▁", *"lowmidhg", "<unk>", "<blk>"]
    is_unchanged = torch.equal(recognizer.scorer.network.lm_head.weight, original_weight)
    assert is_unchanged == (num_epochs == 0)
    assert recognizer.decoder.frame_shift == 100 / 8000
    assert len(recognizer.transcribe([corpus / "test" / "test0.wav"])) == 1


def test_stored_architecture_cannot_request_remote_code(model_directory):
    architecture = Pretrained(1, 11, str(model_directory)).get_stored_options()["architecture"]
    unsafe_architecture = architecture | {
        "attn_implementation": "someone/kernel",
        "auto_map": {"AutoModelForCTC": "x.Y"},
    }
    config = Pretrained(1, 11, architecture=unsafe_architecture).network.config
    assert "someone" not in str(vars(config))
    assert not hasattr(config, "auto_map")


@pytest.mark.parametrize(("keep_case", "text"), [(False, "low mid"), (True, "Low, miD")])
def test_mixed_case_vocabulary_gives_the_ids_of_the_models_tokenizer(keep_case, text, tmp_path):
    directory = save_model(tmp_path, ["<pad>", *"lowmid|LOWMID,", "<unk>"])
    settings = {
        "data.train": "a",
        "data.test": "b",
        "lang.topology": "ctc",
        "lang.keep_case": keep_case,
        "scorer.name": "pretrained",
        "scorer.model": str(directory),
    }
    lang = build_lang(load_config(None, settings), [text])
    # The tokenizer emits no word delimiter after the last word.
    token_ids = transformers.AutoTokenizer.from_pretrained(directory)(text).input_ids
    scores = 60 * torch.eye(lang.num_classes)[None, token_ids] - 60
    for graph in (lang.numerator([text]), lang.decoding_graph()):
        (hypothesis,) = ft.best_path(graph, scores, [len(token_ids)])
        assert (hypothesis.text, hypothesis.labels) == (text, token_ids)


@pytest.mark.parametrize("training", [False, True])
def test_subsampling_includes_the_adapter_stride(training, tmp_path, monkeypatch):
    directory = save_model(tmp_path, add_adapter=True, layerdrop=0.9)
    scorer = Pretrained(1, len(TOKENS), str(directory)).train(training)
    assert scorer.subsampling == 800
    monkeypatch.setattr(pretrained, "_WINDOW_FRAMES", 80)
    monkeypatch.setattr(pretrained, "_MARGIN_FRAMES", 16)
    assert scorer(torch.randn(2, 40000), torch.tensor([40000, 10])).lengths[0] == 50


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoint_runs_in_float32(dtype, tmp_path):
    scorer = Pretrained(1, len(TOKENS), str(save_model(tmp_path, dtype=dtype))).eval()
    architecture = scorer.get_stored_options()["architecture"] | {"dtype": "float16"}
    restored = Pretrained(1, len(TOKENS), architecture=architecture).eval()
    restored.load_state_dict(scorer.state_dict())
    samples = torch.randn(1, 3000)
    lengths = torch.tensor([3000])
    assert_close(restored(samples, lengths).scores, scorer(samples, lengths).scores)
    assert {parameter.dtype for parameter in scorer.parameters()} == {torch.float32}


def test_model_with_feature_input_is_rejected(tmp_path):
    transformers.Wav2Vec2BertConfig().save_pretrained(tmp_path)
    transformers.SeamlessM4TFeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(ft.InputError, match="is features; the scorer pretrained supports only"):
        Pretrained(1, 32, str(tmp_path))
