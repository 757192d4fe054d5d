"""Write the demo corpus, which is synthetic speech with added noise. This requires espeak-ng.

The utterances are sequences of spoken letters and digits, many of which differ by one consonant.
No voice occurs in more than one split.
"""

import argparse
import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
from lhotse.augmentation import Resample

from fsa_train.common.files import write_text

SAMPLING_RATE = 8000
UTTERANCES_PER_VOICE = 32
VOICES = {
    "train": [
        *("en-us+m1", "en-us+m3", "en-us+m5", "en-us+m7", "en-us+f1", "en-us+f3", "en-us+f5"),
        *("en+m2", "en+m6", "en+f2", "en-us+klatt", "en-gb-x-rp+m4", "en-029+f3"),
    ],
    "dev": ["en-us+m2", "en+f4"],
    "test": ["en-us+m4", "en-us+f4", "en+m3", "en-us-nyc+f2"],
}
LEXICON = {
    "a": "EY", "b": "B IY", "c": "S IY", "d": "D IY", "e": "IY", "f": "EH F", "g": "JH IY",
    "j": "JH EY", "k": "K EY", "l": "EH L", "m": "EH M", "n": "EH N", "p": "P IY", "s": "EH S",
    "t": "T IY", "v": "V IY", "x": "EH K S", "zero": "Z IH R OW", "one": "W AH N", "two": "T UW",
    "three": "TH R IY", "four": "F AO R", "five": "F AY V", "six": "S IH K S",
    "seven": "S EH V AH N", "eight": "EY T", "nine": "N AY N",
}  # fmt: skip


def synthesize_speech(words: list[str], voice: str, rng: np.random.Generator) -> np.ndarray:
    """Return the samples of `words` at a random speed and pitch, with 0.1 s of silence around."""
    # Without phonemes, espeak-ng pronounces "a" as the article instead of the letter.
    text = " ".join("[['eI]]" if word == "a" else word for word in words)
    words_per_minute = rng.integers(150, 200)
    pitch = rng.integers(30, 70)
    options = ["-v", voice, "-s", str(words_per_minute), "-p", str(pitch)]
    wav_bytes = subprocess.check_output(["espeak-ng", *options, "--stdout", text])
    samples, source_rate = soundfile.read(io.BytesIO(wav_bytes), dtype="float32")
    speech = Resample(source_rate, SAMPLING_RATE)(np.trim_zeros(samples)[None])[0]
    return np.pad(speech / np.abs(speech).max() / 2, SAMPLING_RATE // 10)


def add_noise(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise with a random spectral slope between white and brown, at an SNR of 5 to 20 dB."""
    spectrum = np.fft.rfft(rng.standard_normal(len(speech)))
    envelope = (100 + np.fft.rfftfreq(len(speech), 1 / SAMPLING_RATE)) ** -rng.uniform(0, 1)
    noise = np.fft.irfft(spectrum * envelope, len(speech))
    snr = rng.uniform(5, 20)
    return speech + noise * speech.std() / noise.std() * 10 ** (-snr / 20)


def write_split(directory: Path, voices: list[str], rng: np.random.Generator) -> None:
    """Write a Kaldi data directory with one recording for each voice."""
    tables: dict[str, list[str]] = {"wav.scp": [], "segments": [], "text": [], "utt2spk": []}
    directory.mkdir(parents=True, exist_ok=True)
    for voice in sorted(voices):
        speaker = f"synthetic-{voice.replace('+', '-')}"
        segments = []
        start = 0
        for index in range(UTTERANCES_PER_VOICE):
            utterance_id = f"{speaker}-{index:02}"
            words = rng.choice(list(LEXICON), rng.integers(4, 9)).tolist()
            segments.append(add_noise(synthesize_speech(words, voice, rng), rng))
            end = start + len(segments[-1])
            times = f"{start / SAMPLING_RATE:.3f} {end / SAMPLING_RATE:.3f}"
            tables["segments"].append(f"{utterance_id} {speaker} {times}")
            tables["text"].append(f"{utterance_id} {' '.join(words)}")
            tables["utt2spk"].append(f"{utterance_id} {speaker}")
            start = end
        path = directory / f"{speaker}.opus"
        samples = np.concatenate(segments)
        soundfile.write(path, samples, SAMPLING_RATE, "OPUS", format="OGG", compression_level=0.968)
        tables["wav.scp"].append(f"{speaker} {path.name}")
    for name, lines in tables.items():
        write_text(directory / name, "".join(f"{line}\n" for line in lines))


def main() -> None:
    """Write the three splits and the lexicon into the directory that the command line gives."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "out",
        type=Path,
        help="the output directory; fsa_train/recipe/demo replaces the demo corpus",
    )
    output_directory = parser.parse_args().out
    rng = np.random.default_rng(0)
    for split, voices in VOICES.items():
        write_split(output_directory / split, voices, rng)
    lexicon_text = "".join(f"{word} {phones}\n" for word, phones in LEXICON.items())
    write_text(output_directory / "lexicon.txt", lexicon_text)


if __name__ == "__main__":
    main()
