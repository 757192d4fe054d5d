"""A small Kaldi data directory, for the tests of corpora and of batches."""

import numpy as np
import soundfile

from fsa_train.corpus.audio import read_samples
from fsa_train.corpus.reading import get_transcript

DEFAULT_TABLES = {
    "wav.scp": "r1 r1.wav\nr2 {directory}/r 2.flac\n",
    "segments": "a r1 0 0.5\nb r1 0.5 1.25\nc r2 0.25 -1\n",
    "text": "a one two\nb\nc three\n",
    "utt2spk": "a s1\nb s1\nc s2\n",
}
# The result of `summarize_cuts` for those tables.
DEFAULT_SUMMARY = [
    ("a", "one two", "s1", 8000),
    ("b", "", "s1", 12000),
    ("c", "three", "s2", 12000),
]


def write_kaldi_directory(directory, transform=str, **tables):
    """Write a mono recording "r1.wav", a stereo recording "r 2.flac" and the tables.

    Args:
        directory: An existing directory, which is returned.
        transform: A function that is applied to the text of each table.
        tables: Texts that replace or extend `DEFAULT_TABLES`, or None to omit a table. The keyword
            `wav_scp` names the file `wav.scp`.
    """
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (24000, 2))
    soundfile.write(directory / "r1.wav", noise[:, 0], 16000)
    soundfile.write(directory / "r 2.flac", noise[:8000], 8000)
    overrides = {keyword.replace("_", "."): text for keyword, text in tables.items()}
    for name, text in (DEFAULT_TABLES | overrides).items():
        if text is not None:
            (directory / name).write_bytes(transform(text.format(directory=directory)).encode())
    return directory


def summarize_cuts(cuts):
    """Return each cut's id, transcript, speaker and number of samples at 16 kHz."""
    return [
        (cut.id, get_transcript(cut), cut.supervisions[0].speaker, len(read_samples(cut, 16000)))
        for cut in cuts
    ]
