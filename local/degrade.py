"""Simulated degradations of 16 kHz speech: additive noise, reverberation, and narrowband codecs.

An effect is a function from samples to samples. A condition is a function that takes a random
number generator and returns the effect for one session.
"""

import io
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import soundfile
from lhotse.cut import Cut

from fsa_train.common.errors import InputError
from fsa_train.corpus.audio import read_samples
from fsa_train.corpus.reading import get_transcript
from fsa_train.corpus.sounds import read_sounds
from fsa_train.corpus.split import get_field
from fsa_train.data.audio_augmentation import add_noise, add_reverberation

SAMPLING_RATE = 16000

type Effect = Callable[[np.ndarray], np.ndarray]
type Condition = Callable[[np.random.Generator], Effect]


def read_recordings(path: Path, min_count: int) -> list[np.ndarray]:
    """Return the samples of one audio file, or of those in a directory in order of name.

    Raises:
        InputError: If there are fewer than `min_count` files.
    """
    sounds = read_sounds(path)
    if len(sounds) < min_count:
        raise InputError(f"{path}: expected {min_count} audio files or more, not {len(sounds)}")
    return [read_samples(sound, SAMPLING_RATE) for sound in sounds]


def make_noise_condition(noises: Sequence[np.ndarray], snrs: Sequence[float]) -> Condition:
    """Return a condition that adds one noise, which continues from utterance to utterance.

    Args:
        noises: The recordings, of which each session gets a random one from a random offset.
        snrs: Signal-to-noise ratios in dB, of which each utterance gets a random one.
    """

    def sample_effect(rng: np.random.Generator) -> Effect:
        noise = noises[rng.integers(len(noises))]
        offset = int(rng.integers(len(noise)))

        def add_next_segment(speech: np.ndarray) -> np.ndarray:
            nonlocal offset
            noisy_speech = add_noise(speech, noise, offset, rng.choice(snrs))
            offset += len(speech)
            return noisy_speech

        return add_next_segment

    return sample_effect


def make_reverberation_condition(impulse_responses: Sequence[np.ndarray]) -> Condition:
    """Return a condition that convolves each session with one random room impulse response."""

    def sample_effect(rng: np.random.Generator) -> Effect:
        response = impulse_responses[rng.integers(len(impulse_responses))]
        return lambda speech: add_reverberation(speech, response)

    return sample_effect


def make_codec_condition(
    low_hz: float, high_hz: float, subtype: str, file_format: str = "WAV", **options: float
) -> Condition:
    """Return a condition that applies a band-pass filter, and then a codec at 8 kHz.

    Args:
        low_hz: The lower edge of the passband.
        high_hz: The upper edge of the passband, at most 4000.
        subtype: The codec, as a subtype of `soundfile`.
        file_format: The container, as a format of `soundfile`.
        **options: Additional arguments of `soundfile.write`.
    """

    def apply_codec(speech: np.ndarray) -> np.ndarray:
        narrowband_length = len(speech) // 2
        fft_size = 2 * narrowband_length
        frequencies = np.fft.rfftfreq(fft_size, 1 / SAMPLING_RATE)
        passband = (low_hz <= frequencies) & (frequencies <= high_hz)
        narrowband = np.fft.irfft(np.fft.rfft(speech, fft_size) * passband, fft_size)[::2]
        encoded = io.BytesIO()
        samples = _normalize_peak(narrowband)
        soundfile.write(
            encoded, samples, SAMPLING_RATE // 2, subtype, format=file_format, **options
        )
        decoded = soundfile.read(io.BytesIO(encoded.getvalue()))[0][:narrowband_length]
        # Zero-padding the spectrum upsamples the signal to 16 kHz.
        return np.fft.irfft(np.fft.rfft(decoded, narrowband_length), fft_size)

    return lambda rng: apply_codec


def _normalize_peak(samples: np.ndarray) -> np.ndarray:
    return 0.7 * samples / (np.abs(samples).max() + 1e-9)


def write_degraded_audio(
    sessions: Iterable[list[Cut]], domain: str, condition: Condition, directory: Path
) -> list[dict[str, str]]:
    """Write a degraded copy of every utterance.

    Args:
        sessions: The utterances of each session, in time order.
        domain: The name of the condition, which becomes the copies' domain.
        condition: The degradation.
        directory: The audio is written into its subdirectory `domain`. The two names together seed
            the random number generator.

    Returns:
        The rows of a CSV corpus, with ids of the form `DOMAIN@ID`.
    """
    rng = np.random.default_rng(zlib.crc32(f"{directory.name} {domain}".encode()))
    (directory / domain).mkdir(parents=True, exist_ok=True)
    rows = []
    for session_index, session in enumerate(sessions):
        effect = condition(rng)
        for position, cut in enumerate(session):
            path = directory / domain / f"{session_index}-{position}.flac"
            degraded_speech = effect(read_samples(cut, SAMPLING_RATE))
            soundfile.write(path, _normalize_peak(degraded_speech), SAMPLING_RATE)
            rows.append(
                {
                    "id": f"{domain}@{cut.id}",
                    "path": str(path),
                    "text": get_transcript(cut),
                    "file": str(position),  # This column orders the utterances of a session.
                    "speaker": get_field(cut, "speaker") or "",
                    "domain": domain,
                    "session": f"{domain} {session_index}",
                }
            )
    return rows
