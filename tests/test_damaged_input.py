"""Fuzz tests: given corrupted input, every parser returns a result or raises an InputError."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus
from fsa_train.inference.input_files import read_labels
from fsa_train.recipe.config import load_config

STORED_DIRECTORY = Path(__file__).parent / "stored" / "1"
FUZZ_TOKENS = [
    "",
    "0",
    "-1",
    "7",
    "1e999",
    "nan",
    "-inf",
    "9" * 20,
    "=",
    '"',
    ",",
    "\\",
    "\0",
    "é",
    "[",
    "\n",
    "\t",
    "<s>",
]
ARPA = """\\data\\
ngram 1=4
ngram 2=2
\\1-grams:
-99 <s> -0.5
-0.5 </s>
-0.5 a -0.2
-0.6 b
\\2-grams:
-0.1 <s> a
-0.2 a b
\\end\\
"""
SLF = """VERSION=1.0
lmscale=2 wdpenalty=-1
N=3 L=3
I=0 t=0.0
I=1 t=0.2 W=a
I=2 t=0.5
J=0 S=0 E=1 a=-1 l=-2
J=1 S=1 E=2 W=b a=-1.5 l=-1
J=2 S=0 E=2 W=c a=-4 l=-1
"""
KALDI = {
    "wav.scp": "r a.wav\ns a.wav\n",
    "segments": "u r 0 0.5\nv s 0.25 -1 0\n",
    "text": "u a b\nv b\n",
    "utt2spk": "u x\nv y\n",
    "reco2file_and_channel": "r call A\ns call B\n",
}
NEMO = """{"audio_filepath": "a.wav", "offset": 0 , "duration": 0.5 , "text": "a b"}
{"audio_filepath": "a.wav", "offset": 0.5 , "duration": 0.5 , "text": "b"}
"""
TEXTGRID = """File type = "ooTextFile"
Object class = "TextGrid"

0
1
<exists>
1
"IntervalTier"
"ann"
0
1
2
0
0.5
"a b"
0.5
1
"b"
"""
ICEFALL = {
    "tokens.txt": "<blk> 0\nA 1\nB 2\n#0 3\n",
    "words.txt": "<eps> 0\na 1\nb 2\n#0 3\n",
    "lexicon.txt": "a A\nb B A\n",
}
LANG = ft.Lang.build(["a b"])


def run_lattice_operations(lattice):
    """Run kernels on a parsed lattice, since they rely on the parser's validation."""
    return lattice.best_path(), lattice.total_score(), lattice.consensus()


def score_graph(graph):
    """Run forward-backward on a parsed graph, since it relies on the parser's validation."""
    return ft.total_score(graph, torch.zeros(1, 2, 9), [2])


# For each format: valid files by name, and a function that parses them given the path of one.
PARSERS = {
    "lexicon": (
        {"f": "a 0.5 A\na(2) 0.5 A B\n;;; note\nb 1.0 B\n"},
        lambda path: ft.Lang.build(["a b"], path).denominator,
    ),
    "arpa": ({"f": ARPA}, lambda path: (ft.LanguageModel.load(path), LANG.decoding_graph(path))),
    "slf": ({"f.slf": SLF}, lambda path: run_lattice_operations(ft.Lattice.load(path))),
    "kaldi-lattice": (
        {"f.lat": "u\n0 1 1 1.5,2,3_4\n0 1 2 1,3,5_6\n1 0.5,0,\n\nv\n0 1 3 1 1,2\n1\n\n"},
        lambda path: run_lattice_operations(ft.Lattice.load(path)),
    ),
    "k2-text": (
        {"f": "0 1 1 5 -0.5\n1 1 2 0 -1\n1 2 -1 -1 0\n2\n"},
        lambda path: score_graph(ft.Fsa.from_str(path.read_text())),
    ),
    "openfst": (
        {"f": "0 1 1 5 0.5\n1 1 2 0\n1 0.25\n"},
        lambda path: score_graph(ft.Fsa.from_openfst(path.read_text(), label_offset=-1)),
    ),
    "csv": ({"f.csv": 'path,start,end,text\na.wav,0,0.5,"a, b"\na.wav,0.5,1,b\n'}, read_corpus),
    "tsv": ({"f.tsv": "audio\tsentence\tspeaker\na.wav\ta b\tx\n"}, read_corpus),
    "speechbrain": (
        {"f.csv": "ID,duration,wav,start,stop,wrd\nu, 0.5, $root/a.wav, 0, 4000, a b\n"},
        read_corpus,
    ),
    "nemo": (
        {"f.json": NEMO},
        read_corpus,
    ),
    "textgrid": ({"a.TextGrid": TEXTGRID}, lambda path: read_corpus(path.parent)),
    "kaldi-directory": (KALDI, lambda path: read_corpus(path.parent)),
    "icefall": (ICEFALL, lambda path: ft.Lang.load(path.parent, ["a b"]).numerator(["b"])),
    "labels": ({"f": "u a b\nv\n"}, read_labels),
    "recipe": (
        {
            "f": 'seed = 1\n[data]\ntrain = "a"\ntest = "b"\n[experts]\nruns = [ "c" ]\n'
            '[[pretrain]]\nobjective = "ml"\nnum_epochs = 2\n'
        },
        lambda path: load_config(path, {}),
    ),
}


def apply_mutations(text, rng):
    """Return `text` after one to three random mutations."""
    for _ in range(rng.randint(1, 3)):
        lines = text.split("\n")
        position = rng.randrange(len(text) + 1)
        fields = text.replace("=", "= ").split(" ")
        token = rng.choice(FUZZ_TOKENS)
        fields[rng.randrange(len(fields))] = token
        truncated = text[:position]
        with_token_inserted = text[:position] + token + text[position + rng.randrange(3) :]
        with_field_replaced = " ".join(fields).replace("= ", "=")
        with_lines_deleted = "\n".join(line for line in lines if rng.random() < 0.8)
        with_line_repeated = "\n".join([*lines, rng.choice(lines)])
        with_lines_shuffled = "\n".join(rng.sample(lines, len(lines)))
        text = rng.choice(
            [
                truncated,
                with_token_inserted,
                with_field_replaced,
                with_lines_deleted,
                with_line_repeated,
                with_lines_shuffled,
            ]
        )
    return text


@pytest.mark.parametrize("format_name", PARSERS)
def test_mutated_text_is_parsed_or_rejected(format_name, tmp_path):
    files, parse_file = PARSERS[format_name]
    rng = random.Random(format_name)
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)
    trial_count = 300
    rejection_count = 0
    for trial in range(trial_count):
        target_name = rng.choice(list(files))
        for file_name, text in files.items():
            if trial > 0 and file_name == target_name:  # Trial 0 checks the valid input.
                text = apply_mutations(text, rng)
            (tmp_path / file_name).write_text(text, "utf-8")
        try:
            parse_file(tmp_path / target_name)
        except ft.InputError:
            assert trial > 0, "the valid input was rejected"
            rejection_count += 1
        except Exception as error:
            error.add_note(f"{target_name}: {(tmp_path / target_name).read_text('utf-8')!r}")
            raise
    assert 0 < rejection_count < trial_count


@pytest.mark.parametrize(
    ("file_name", "load_file"),
    [
        (
            "lattices.safetensors",
            lambda root: run_lattice_operations(ft.Lattice.load(root / "lattices.safetensors")),
        ),
        (
            "tdnn/graph.safetensors",
            lambda root: score_graph(ft.Fsa.load(root / "tdnn/graph.safetensors")),
        ),
        (
            "tdnn/lang/lang.safetensors",
            lambda root: ft.Lang.load(root / "tdnn/lang").decoding_graph(),
        ),
        ("gmm/model.safetensors", lambda root: ft.Recognizer.load(root / "gmm", device="cpu")),
    ],
)
def test_corrupted_stored_files_are_loaded_or_rejected(file_name, load_file, tmp_path):
    root = shutil.copytree(STORED_DIRECTORY, tmp_path / "copy")
    rng = random.Random(file_name)
    load_file(root)
    original_data = (root / file_name).read_bytes()
    rejection_count = 0
    for _ in range(150):
        # Half of the trials flip a bit in the first 2000 bytes, where the header is.
        max_position = rng.choice([2000, len(original_data)])
        position = rng.randrange(min(len(original_data), max_position))
        data = bytearray(original_data)
        data[position] ^= 1 << rng.randrange(8)
        if rng.random() < 0.1:
            del data[position:]
        (root / file_name).write_bytes(data)
        try:
            load_file(root)
        except ft.InputError:
            rejection_count += 1
    assert rejection_count > 0
