"""One corpus in every layout, hand-edited tables, and the `check` command."""

import csv
import shutil
import unicodedata
from typing import NamedTuple

import lhotse
import numpy as np
import pytest
import soundfile
from tone_corpus import run_command, synthesize_tones
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.corpus.audio import read_samples
from fsa_train.corpus.reading import get_transcript, read_corpus
from fsa_train.corpus.split import get_field
from fsa_train.data.features import FeatureExtractor
from fsa_train.evaluation.wer import WordErrors


class Utterance(NamedTuple):
    id: str
    speaker: str
    suffix: str
    sampling_rate: int
    channel_count: int
    text: str


UTTERANCES = [
    Utterance("a", "ann", ".wav", 16000, 1, 'Well, "low" it is; isn\'t it?'),
    Utterance("b", "ann", ".FLAC", 22050, 2, "très élevé"),
    Utterance("c", "bo", ".mp3", 44100, 2, "1,000 中文"),
    Utterance("d", "bo", ".opus", 48000, 1, '"open quote'),
]
# The path, speaker and text of each utterance, for a table in the parent of `audio_directory`.
ROWS = [
    [f"audio/{speaker}/{utterance_id}{suffix}", speaker, text]
    for utterance_id, speaker, suffix, _, _, text in UTTERANCES
]
WORDS = ["low", "high", "mid"]


@pytest.fixture
def audio_directory(tmp_path):
    """`UTTERANCES` as audio and transcript files, in a subdirectory for each speaker."""
    directory = tmp_path / "audio"
    for utterance_id, speaker, suffix, sampling_rate, channel_count, text in UTTERANCES:
        (directory / speaker).mkdir(parents=True, exist_ok=True)
        tones = synthesize_tones(WORDS, np.random.default_rng(0), sampling_rate)
        samples = np.tile(tones[:, None], channel_count)
        codec = {"format": "OGG", "subtype": "OPUS"} if suffix == ".opus" else {}
        path = directory / speaker / f"{utterance_id}{suffix}"
        soundfile.write(path, samples, sampling_rate, **codec)
        path.with_suffix(".txt").write_bytes(f"\ufeff{text}\r\n".encode())
    (directory / "bo" / "._c.mp3").write_text("a macOS resource fork")
    return directory


def write_table(audio_directory, name="t.csv", **dialect):
    path = audio_directory.parent / name
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows([("path", "speaker", "text"), *ROWS])
    return path


def write_kaldi_tables(audio_directory):
    directory = audio_directory.parent / "kaldi"
    directory.mkdir()
    tables = {"wav.scp": "", "utt2spk": "", "text": ""}
    for utterance, (path, speaker, text) in zip(UTTERANCES, ROWS, strict=True):
        tables["wav.scp"] += f"{utterance.id} ../{path}\n"
        tables["utt2spk"] += f"{utterance.id} {speaker}\n"
        tables["text"] += f"{utterance.id} {text}\n"
    for name, content in tables.items():
        (directory / name).write_text(content, encoding="utf-8")
    return directory


def write_manifest(audio_directory):
    path = audio_directory.parent / "cuts.jsonl.gz"
    lhotse.CutSet(read_corpus(audio_directory)).to_file(path)
    return path


def write_shar(audio_directory):
    (audio_directory / "bo" / "._c.mp3").unlink()  # With it, lhotse cannot read `c.mp3`.
    directory = audio_directory.parent / "shar"
    directory.mkdir()
    cuts = lhotse.CutSet(read_corpus(audio_directory))
    cuts.to_shar(directory, {"recording": "flac"}, shard_size=3)
    return directory


def write_unquoted_tsv(audio_directory):
    """Write a table as Common Voice does, without quoting."""
    rows = [["PATH", "client_id", "sentence"], *ROWS]
    path = audio_directory.parent / "t.tsv"
    path.write_text("\n".join(map("\t".join, rows)), encoding="utf-8")
    return path


LAYOUT_WRITERS = {
    "directory": lambda directory: directory,
    "csv": write_table,
    "semicolons": lambda directory: write_table(directory, delimiter=";", quoting=csv.QUOTE_ALL),
    "excel-tsv": lambda directory: write_table(directory, "t.txt", dialect="excel-tab"),
    "unquoted-tsv": write_unquoted_tsv,
    "kaldi": write_kaldi_tables,
    "manifest": write_manifest,
    "shar": write_shar,
}


@pytest.mark.filterwarnings("ignore:Gzip JSONL")
@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
def test_every_layout_gives_the_same_utterances(audio_directory, layout):
    cuts = read_corpus(LAYOUT_WRITERS[layout](audio_directory))
    actual = [(cut.id, get_field(cut, "speaker"), get_transcript(cut)) for cut in cuts]
    assert actual == [(utterance.id, utterance.speaker, utterance.text) for utterance in UTTERANCES]
    expected_samples = synthesize_tones(WORDS, np.random.default_rng(0), 16000)[:-20]
    expected_spectrum = np.abs(np.fft.rfft(expected_samples))
    for cut in cuts:
        actual_samples = read_samples(cut, 16000)[: len(expected_samples)]
        actual_spectrum = np.abs(np.fft.rfft(actual_samples))
        assert abs(np.corrcoef(actual_spectrum, expected_spectrum)[0, 1]) > 0.95


def test_a_hand_edited_table_is_read(audio_directory):
    lines = [
        "sep=,",
        "My recordings, 2026",
        "",
        " Audio , Speaker, Transcript",
        "audio\\ann\\a.wav, ann, low, high",
        ",,",
        'audio/bo/c.mp3,bo,"mid\nlow" ',
    ]
    path = audio_directory.parent / "t.CSV"
    path.write_text("\r\n".join(lines))
    actual = [(cut.id, get_transcript(cut)) for cut in read_corpus(path)]
    assert actual == [("a", "low, high"), ("c", "mid low")]


def test_a_quoted_tsv_cell_may_contain_a_line_break(audio_directory):
    path = audio_directory.parent / "t.tsv"
    path.write_text('text\tpath\n"low\n""mid"""\taudio/ann/a.wav\n')
    assert get_transcript(*read_corpus(path)) == 'low "mid"'


def test_quotation_marks_in_a_ragged_tsv_never_join_rows(audio_directory):
    content = 'path\ttext\tid\naudio/ann/a.wav\t"low\naudio/bo/c.mp3\thigh"\tb\n'
    path = audio_directory.parent / "t.tsv"
    path.write_text(content)
    with pytest.raises(ft.InputError, match=r"t.tsv:2: .*quotation mark"):
        read_corpus(path)
    path.write_text(content.replace('"low', '"low" mid').replace('high"', "high"))
    assert sorted(map(get_transcript, read_corpus(path))) == ['"low" mid', "high"]


def test_a_table_gives_segment_times_and_custom_fields(audio_directory):
    path = audio_directory.parent / "t.csv"
    path.write_text(
        "path;start;end;text;domain\n"
        "audio/ann/a.wav;0;0,25;low;car\n"
        "audio/ann/a.wav;0.25;;high mid;\n"
    )
    cuts = read_corpus(path)
    actual = [(cut.id, cut.start, cut.duration, get_field(cut, "domain")) for cut in cuts]
    assert actual == [("a-00000000", 0, 0.25, "car"), ("a-00000250", 0.25, 0.5, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,text\na.wav,x\n", r"t.csv:1: .* one column named path or audio; it has 'file'"),
        ("path,text,sentence\na.wav,x,y\n", "t.csv:1: .* one column named text or"),
        ("path,text,speaker\naudio/ann/a.wav,x, y,ann\n", "t.csv:2: 4 cells under 3 headings"),
        ('path,text\n\naudio/ann/a.wav,"x\naudio/bo/c.mp3,y\n', "t.csv:3: .* must end in a quote"),
        ("path,text\naudio/ann/a.wav,x\naudio/ann/a.wav,y\n", "ids are repeated: a"),
        (
            "path,text\nmissing1.wav,x\nmissing2.wav,y\n",
            r"(?s)2 problems.*t.csv:2: .*missing1.wav.*t.csv:3: .*missing2",
        ),
        ("", "it has none"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_line(audio_directory, text, message):
    path = audio_directory.parent / "t.csv"
    path.write_text(text)
    with pytest.raises(ft.InputError, match=message):
        read_corpus(path)


def test_stored_features_are_used_if_the_audio_is_missing(corpus, tmp_path, capsys):
    for split in ("train", "test"):
        cuts = lhotse.CutSet(read_corpus(shutil.copytree(corpus / split, tmp_path / split)))
        cuts = cuts.compute_and_store_features(
            lhotse.Fbank(lhotse.FbankConfig(sampling_rate=8000, num_filters=16)),
            tmp_path / f"{split}-feats",
            storage_type=lhotse.NumpyFilesWriter,
            progress_bar=False,
        )
        cuts.to_file(tmp_path / f"{split}.jsonl")
        shutil.rmtree(tmp_path / split)
    extractor = FeatureExtractor(8000, 16)
    actual = extractor.compute_features(read_corpus(tmp_path / "test.jsonl")[0])
    expected = extractor.compute_features(read_corpus(corpus / "test")[0])
    assert_close(actual, expected, rtol=0, atol=2e-3)

    corpus_flags = "--train", tmp_path / "train.jsonl", "--test", tmp_path / "test.jsonl"
    arguments = "run", corpus / "recipe.toml", *corpus_flags
    assert run_command(*arguments, "--out", tmp_path / "a", "--set", "augment.speeds=[0.9, 1]") == 0
    assert "Test %WER 0.00%" in capsys.readouterr().out
    assert run_command(*arguments, "--out", tmp_path / "b", "--set", "features.num_bins=40") == 1
    assert "need features.num_bins = 16" in capsys.readouterr().err


@pytest.mark.extractors
@pytest.mark.parametrize("extractor", ["kaldifeat", "torchaudio"])
@pytest.mark.parametrize(("sampling_rate", "num_bins"), [(16000, 80), (8000, 23)])
def test_other_extractors_give_the_same_features(
    audio_directory, extractor, sampling_rate, num_bins
):
    pytest.importorskip(extractor)
    for cut in read_corpus(audio_directory)[:2]:
        actual = FeatureExtractor(sampling_rate, num_bins, extractor).compute_features(cut)
        expected = FeatureExtractor(sampling_rate, num_bins, "lhotse").compute_features(cut)
        assert_close(actual, expected, atol=0.01, rtol=0)


def write_faulty_corpus(directory, test_audio_path):
    """Write an utterance for each kind of fault, named after it, and the valid one "fine"."""
    directory.mkdir()
    rng = np.random.default_rng(1)
    texts = {"fine": "Low, high.", "empty": " . ", "unknown": "low violet", "short": "low " * 30}
    for name in ("cut", "cut2", "cut3", "cut4", "garbled", "leak", "twice", "long"):
        texts[name] = "mid"
    suffixes = {"cut2": "flac", "cut3": "mp3", "cut4": "ogg"}
    tone_counts = {"long": 40, "short": 3}
    for name, text in texts.items():
        path = directory / f"{name}.{suffixes.get(name, 'wav')}"
        soundfile.write(path, synthesize_tones(["mid"] * tone_counts.get(name, 20), rng), 8000)
        if name.startswith("cut"):
            path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
        (directory / f"{name}.txt").write_text(text)
    (directory / "garbled.wav").write_text("not audio")
    shutil.copy(test_audio_path, directory / "leak.wav")
    soundfile.write(directory / "twice.flac", synthesize_tones(["mid"], rng), 8000)
    soundfile.write(directory / "no_text.wav", synthesize_tones(["mid"], rng), 8000)
    (directory / "no_audio.txt").write_text("low")
    return directory


def test_check_lists_every_problem_at_once(corpus, tmp_path, capsys):
    train = write_faulty_corpus(tmp_path / "train", corpus / "test" / "test3.wav")
    truncated_names = "cut.wav", "cut2.flac", "cut3.mp3", "cut4.ogg"
    errors = [
        *(f"{name}: the audio is truncated" for name in truncated_names),
        "garbled.wav: not audio",
        "no_text.wav: there is no .txt",
        "ids are repeated: twice",
        "violet (in unknown)",
        "raise data.max_utterance: long",
    ]
    warnings = ["empty transcripts: empty", "skipped: short (25 frames of 59)", "leak = test3"]
    lexicon_flags = "--lexicon", corpus / "lexicon"
    flags = "--test", corpus / "test", *lexicon_flags, "--set", "data.max_utterance=8"
    flags += "--set", "lang.topology=ctc"

    assert run_command("check", train, *flags) == 1
    output = capsys.readouterr().out
    assert [message for message in errors + warnings if message not in output] == []
    assert "no audio file matches no_audio.txt" in output
    assert "fine" not in output

    assert run_command("run", "--train", train, *flags, "--out", tmp_path / "out") == 1
    output = capsys.readouterr().err
    assert [message for message in errors + warnings if message not in output] == []
    assert "stage 2" not in output
    assert run_command("check", corpus / "test", *lexicon_flags) == 0


def test_audio_of_the_test_set_is_not_trained_on(corpus, tmp_path):
    train = shutil.copytree(corpus / "train", tmp_path / "train")
    for name, value in (("wav.scp", corpus / "test" / "test1.wav"), ("text", "low")):
        (train / name).write_text(f"{(train / name).read_text()}leak {value}\n")
    flags = "--train", train, "--out", tmp_path / "out", "--stop-stage", 1
    assert run_command("run", corpus / "recipe.toml", *flags) == 0
    assert "leak = test1" in (tmp_path / "out" / "log.txt").read_text()
    assert not any('"leak"' in path.read_text() for path in tmp_path.rglob("cuts.jsonl"))


def test_case_punctuation_and_unicode_form_are_ignored(tmp_path):
    normalized_text = "l'été it's here"
    raw_text = unicodedata.normalize("NFD", "\u201cL\u2019ÉTÉ\u201d \u2014 It\u2019s,here!")
    assert WordErrors.from_texts({"u": raw_text}, {"u": normalized_text}).errors == 0
    lexicon = {unicodedata.normalize("NFD", "L'ÉTÉ"): "L E", "It\u2019s": "I S", "here.": "H"}
    (tmp_path / "text").write_text(raw_text, encoding="utf-8")
    ft.make_lm([tmp_path / "text"], tmp_path / "lm", order=2)
    character_lang = ft.Lang.build([raw_text])
    for lang in (ft.Lang.build([raw_text], lexicon), character_lang):
        assert len(set(lang.word_ids(raw_text))) == 3
        assert lang.word_ids(raw_text) == lang.word_ids(normalized_text)
        graph_word_ids = set(lang.decoding_graph(tmp_path / "lm").aux_labels.tolist())
        assert graph_word_ids >= set(lang.word_ids(normalized_text))
    assert set("".join(character_lang.units)) - set("<eps>") == set("l'étihr▁")


def test_a_script_without_spaces_is_trained_on_and_scored_by_character(corpus, tmp_path, capsys):
    errors = WordErrors.from_texts({"u": "我们 喜欢 Python。"}, {"u": "我喜欢python"})
    assert str(errors).startswith("%CER 20.00% [1 / 5, 0 ins, 1 del")
    lang = ft.Lang.build(["我们喜欢我"], {"我们": "w m", "我": "w", "喜欢": "x h"})
    word_ids = lang.word_ids("喜欢我们，我")  # noqa: RUF001
    assert [lang.words[word_id] for word_id in word_ids] == ["喜欢", "我们", "我"]

    character_by_word = {"low": "低", "mid": "中", "high": "高"}
    transcripts = {}
    for split in ("train", "test"):
        shutil.copytree(corpus / split, tmp_path / split)
        lines = []
        for line in (corpus / split / "text").read_text().splitlines():
            utterance_id, *words = line.split()
            transcripts[utterance_id] = "".join(map(character_by_word.get, words))
            lines.append(f"{utterance_id} {transcripts[utterance_id]}。\n")
        (tmp_path / split / "text").write_text("".join(lines), encoding="utf-8")
    (tmp_path / "r.toml").write_text((corpus / "recipe.toml").read_text().replace("lang =", "#"))
    assert run_command("run", tmp_path / "r.toml", "--out", tmp_path / "out") == 0
    assert "Test %CER 0.00%" in capsys.readouterr().out
    assert run_command("transcribe", tmp_path / "out", tmp_path / "test" / "test0.wav") == 0
    assert capsys.readouterr().out.split("\t")[1] == f"{transcripts['test0']}\n"
