"""Print a model's WER on a corpus after adding silence, changing the gain, or resegmenting it."""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile

import fsa_train as ft
from fsa_train.corpus.audio import open_recording, read_samples
from fsa_train.corpus.reading import get_transcript, read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.evaluation.wer import WordErrors
from fsa_train.evaluation.word_times import TimedWord

JOINED_UTTERANCE_COUNT = 16
MIN_SEGMENT_SECONDS = 1.5

# A reference transcript, and the samples of the consecutive files in which it is spoken.
type Example = tuple[str, list[np.ndarray]]


def compute_wer(recognizer: ft.Recognizer, examples: list[Example]) -> float:
    """Transcribe each file separately, and return the WER of the joined hypotheses in percent."""
    hypotheses = {}
    with tempfile.TemporaryDirectory() as directory:
        for index, (_, files) in enumerate(examples):
            paths = [Path(directory, f"{number}.wav") for number in range(len(files))]
            for path, samples in zip(paths, files, strict=True):
                soundfile.write(path, samples, recognizer.model_config.sampling_rate, "FLOAT")
            hypotheses[str(index)] = " ".join(recognizer.transcribe(paths))
    references = {str(index): text for index, (text, _) in enumerate(examples)}
    return WordErrors.from_texts(references, hypotheses).percent


def split_between_words(
    samples: np.ndarray, words: list[TimedWord], sampling_rate: int
) -> list[np.ndarray]:
    """Split `samples` at word boundaries into segments of at least `MIN_SEGMENT_SECONDS`."""
    duration = len(samples) / sampling_rate
    boundaries = [0.0]
    for previous, following in itertools.pairwise(words):
        time = (previous.end + following.start) / 2
        if boundaries[-1] + MIN_SEGMENT_SECONDS < time < duration - MIN_SEGMENT_SECONDS:
            boundaries.append(time)
    return np.split(samples, [round(time * sampling_rate) for time in boundaries[1:]])


def make_conditions(
    recognizer: ft.Recognizer, corpus: Path, noise_directory: Path, stride: int
) -> Iterator[tuple[str, list[Example]]]:
    """Yield the name and examples of each condition, from every `stride`-th utterance."""
    sampling_rate = recognizer.model_config.sampling_rate
    rng = np.random.default_rng(0)
    cuts = read_corpus(corpus)[::stride]
    references = {cut.id: get_transcript(cut) for cut in cuts}
    samples_by_id = {cut.id: read_samples(cut, sampling_rate) for cut in cuts}
    noises = [
        read_samples(open_recording(path, path.stem).to_cut().truncate(duration=8), sampling_rate)
        for path in sorted(noise_directory.iterdir())
        if path.suffix in (".wav", ".flac", ".ogg", ".opus")
    ]

    def transform_examples(transform: Callable[[np.ndarray], np.ndarray]) -> list[Example]:
        return [(references[id], [transform(samples)]) for id, samples in samples_by_id.items()]

    def pad_both_ends(samples: np.ndarray, padding: np.ndarray) -> np.ndarray:
        return np.insert(padding, len(padding) // 2, samples)

    def pad_with_ambient_noise(samples: np.ndarray) -> np.ndarray:
        noise = noises[rng.integers(len(noises))]
        return pad_both_ends(samples, 0.01 * samples.std() / noise.std() * noise)

    zeros = np.zeros(8 * sampling_rate)
    white_noise = 1e-4 * rng.standard_normal(8 * sampling_rate)
    yield "Unchanged", transform_examples(lambda samples: samples)
    yield "Zeros", transform_examples(lambda samples: pad_both_ends(samples, zeros))
    yield "White noise", transform_examples(lambda samples: pad_both_ends(samples, white_noise))
    yield "Ambient noise", transform_examples(pad_with_ambient_noise)
    yield "Gain", transform_examples(lambda samples: 1e-4 * samples)

    joined_examples = []
    for ids in itertools.batched(rng.permutation(list(references)), JOINED_UTTERANCE_COUNT):
        joined_samples = np.concatenate([samples_by_id[id] for id in ids])
        joined_examples.append((" ".join(references[id] for id in ids), [joined_samples]))
    yield "Joined", joined_examples

    scored_batches = recognizer.compute_scores(CorpusSplit.from_cuts(cuts))
    alignments = recognizer.decoder.compute_alignments(scored_batches, references)
    # An alignment that failed is an error message. Its utterance is left in one file.
    words = {id: tiers["words"] for id, tiers in alignments if not isinstance(tiers, str)}
    split_examples = [
        (references[id], split_between_words(samples, words.get(id, []), sampling_rate))
        for id, samples in samples_by_id.items()
    ]
    yield "Split", split_examples


def main() -> None:
    """Print a Markdown row with the WER of each condition."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a run's directory")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("noise", type=Path, help="a directory of recordings of ambient noise")
    parser.add_argument("--stride", type=int, default=1, help="use every N-th utterance")
    arguments = parser.parse_args()
    recognizer = ft.Recognizer.load(arguments.model)
    conditions = make_conditions(recognizer, arguments.corpus, arguments.noise, arguments.stride)
    for name, examples in conditions:
        print(f"| {name} | {compute_wer(recognizer, examples):.1f} |", flush=True)


if __name__ == "__main__":
    main()
