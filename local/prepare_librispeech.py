"""Convert a corpus with LibriSpeech's layout into the Kaldi data directories train, dev and test.

A subset, such as train-clean-100, is a directory of SPEAKER/CHAPTER/ directories, each of which has
audio files and a `.trans.txt` file. Each chapter becomes a session.
"""

import argparse
import sys
from pathlib import Path

from fsa_train.common.errors import InputError
from fsa_train.common.files import read_table, write_text

KALDI_TABLES = ("wav.scp", "text", "utt2spk", "utt2session")


def read_subset(subset_directory: Path) -> dict[str, dict[str, str]]:
    """Return each utterance's entry in each of `KALDI_TABLES`, by utterance id and table name."""
    utterances = {}
    for transcript_path in sorted(subset_directory.glob("*/*/*.trans.txt")):
        chapter_directory = transcript_path.parent
        speaker = chapter_directory.parent.name
        audio_paths = {path.stem: path for path in sorted(chapter_directory.iterdir())}
        for utterance_id, (line_number, text) in read_table(transcript_path).items():
            if utterance_id not in audio_paths:
                raise InputError(
                    f"{transcript_path}:{line_number}: there is no audio file for {utterance_id}"
                )
            utterances[utterance_id] = {
                "wav.scp": str(audio_paths[utterance_id].resolve()),
                "text": text,
                "utt2spk": speaker,
                "utt2session": f"{speaker}-{chapter_directory.name}",
            }
    return utterances


def find_subsets(corpus: Path, split: str) -> list[Path]:
    """Return the subset directories that make up `split`.

    Training uses all that match train*. The dev set is `dev`, or else `dev-clean`, or else all that
    match dev-*, and likewise for the test set.
    """
    patterns = ["train*"] if split == "train" else [split, f"{split}-clean", f"{split}-*"]
    for pattern in patterns:
        if directories := sorted(corpus.glob(f"{pattern}/")):
            return directories
    return []


def prepare_corpus(corpus: Path, output_directory: Path) -> None:
    """Write the three data directories into `output_directory`."""
    for split in ("train", "dev", "test"):
        utterances = {}
        for subset_directory in find_subsets(corpus, split):
            utterances.update(read_subset(subset_directory))
        if not utterances:
            raise InputError(f"{corpus}: no file matches {split}*/SPEAKER/CHAPTER/*.trans.txt")
        for table in KALDI_TABLES:
            lines = (f"{id} {utterances[id][table]}\n" for id in sorted(utterances))
            write_text(output_directory / split / table, "".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the directory that contains the subsets")
    parser.add_argument("out", type=Path, help="the output directory")
    arguments = parser.parse_args()
    try:
        prepare_corpus(arguments.corpus, arguments.out)
    except InputError as error:
        sys.exit(f"error: {error}")
