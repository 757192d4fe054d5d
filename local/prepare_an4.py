"""Convert the CMU AN4 corpus into a lexicon and the Kaldi data directories train, dev and test.

AN4 has no dev set, so every tenth training speaker is held out as one. The lexicon marks
word-initial phones, which distinguishes K T from EIGHTY. It also gives the word OH a different unit
from the letter O.
"""

import argparse
import re
import sys
from pathlib import Path

from fsa_train.common.errors import InputError
from fsa_train.common.files import enumerate_lines, read_text, write_text
from fsa_train.common.text import split_words
from fsa_train.graphs.lexicon_formats import read_entries

KALDI_TABLES = ("wav.scp", "text", "utt2spk")

type Utterance = dict[str, str]  # the key "id", and the utterance's entry in each of KALDI_TABLES


def read_utterances(corpus: Path, subset: str) -> list[Utterance]:
    """Return the utterances of AN4's `subset`, "train" or "test", sorted by id."""
    file_list_path = corpus / "etc" / f"an4_{subset}.fileids"
    audio_stems = {
        Path(line).name: corpus / "wav" / line
        for _, line in enumerate_lines(read_text(file_list_path))
    }
    transcription_path = file_list_path.with_suffix(".transcription")
    utterances = []
    for line_number, line in enumerate_lines(read_text(transcription_path)):
        match = re.fullmatch(r"(?P<text>.*)\((?P<id>.+)\)", line)
        if match is None or match["id"] not in audio_stems:
            raise InputError(
                f"{transcription_path}:{line_number}: expected WORDS (ID), with an id that "
                f"{file_list_path.name} lists"
            )
        stem = audio_stems[match["id"]]
        candidates = [stem.with_suffix(suffix) for suffix in (".wav", ".flac")]
        audio_path = next((path for path in candidates if path.exists()), None)
        if audio_path is None:
            raise InputError(f"{stem}: no .wav or .flac file")
        speaker = stem.parent.name
        utterances.append(
            {
                "id": f"{speaker}-{stem.name}",
                "wav.scp": str(audio_path.resolve()),
                "text": " ".join(split_words(match["text"])),
                "utt2spk": speaker,
            }
        )
    return sorted(utterances, key=lambda utterance: utterance["id"])


def make_lexicon(corpus: Path) -> str:
    """Return the text of AN4's lexicon, with a suffix on the first phone of each word."""
    lines = []
    for word, (first_phone, *other_phones), _ in read_entries(corpus / "etc" / "an4.dic"):
        suffix = "_OH" if word == "OH" else "_B"
        lines.append(" ".join([word, first_phone + suffix, *other_phones]) + "\n")
    return "".join(lines)


def select_dev_speakers(sorted_speakers: list[str]) -> list[str]:
    """Return every tenth speaker, starting from the sixth."""
    return sorted_speakers[5::10]


def write_data_directory(directory: Path, utterances: list[Utterance]) -> None:
    """Write the `KALDI_TABLES` of `utterances` into `directory`."""
    for table in KALDI_TABLES:
        lines = (f"{utterance['id']} {utterance[table]}\n" for utterance in utterances)
        write_text(directory / table, "".join(lines))


def prepare_corpus(corpus: Path, output_directory: Path) -> dict[str, list[Utterance]]:
    """Write lexicon.txt and the three data directories, and return the utterances of each split."""
    write_text(output_directory / "lexicon.txt", make_lexicon(corpus))
    training_set = read_utterances(corpus, "train")
    dev_speakers = select_dev_speakers(sorted({utterance["utt2spk"] for utterance in training_set}))
    splits = {"train": [], "dev": [], "test": read_utterances(corpus, "test")}
    for utterance in training_set:
        splits["dev" if utterance["utt2spk"] in dev_speakers else "train"].append(utterance)
    for split, utterances in splits.items():
        write_data_directory(output_directory / split, utterances)
    return splits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the directory that contains etc/ and wav/")
    parser.add_argument("out", type=Path, help="the output directory")
    arguments = parser.parse_args()
    try:
        prepare_corpus(arguments.corpus, arguments.out)
    except InputError as error:
        sys.exit(f"error: {error}")
