"""The `[features]` and `[augment]` tables of a recipe."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from fsa_train.common.settings import AbsolutePath, Settings

type Extractor = Literal["lhotse", "kaldifeat", "torchaudio"]
type Normalization = Literal["level", "mean"]


class FeatureSettings(Settings):
    """The configuration of `FeatureExtractor`.

    Attributes:
        sampling_rate: The rate in Hz to which all audio is resampled.
        num_bins: The number of mel bins.
        extractor: The library that computes the filterbanks.
        normalization: "mean" subtracts each bin's mean, and "level" subtracts the level of speech.
    """

    sampling_rate: int = Field(16000, ge=4000)
    num_bins: int = Field(40, ge=4)
    extractor: Extractor = "lhotse"
    normalization: Normalization = "mean"


class AugmentSettings(Settings):
    """The `[augment]` table: the random changes of the training audio and of its features.

    Attributes:
        speeds: The speed factors. An epoch has one copy of the corpus for each.
        frequency_warp: The maximum relative change of an utterance's frequencies in a step.
        time_stretch: The maximum relative change of a batch's duration in a step.
        frequency_masks: The number of frequency masks per utterance.
        frequency_mask_bins: The maximum width of a frequency mask.
        time_mask_frames: The maximum length of a time mask.
        time_mask_share: The maximum fraction of an utterance that the time masks cover.
        noise: An audio file, a directory or a lhotse manifest of noises, or None for no noise.
        noise_snr: The minimum and the maximum signal-to-noise ratio, in dB.
        noise_probability: The probability that a copy of an utterance gets noise.
        impulse_responses: Room impulse responses in the same forms, or None for no reverberation.
        reverberation_probability: The probability that a copy of an utterance gets reverberation.
        gain: The maximum random change of level in dB, up or down, for a scorer of samples.
    """

    speeds: list[Annotated[float, Field(ge=0.5, le=2)]] = Field([0.9, 1.0, 1.1], min_length=1)
    frequency_warp: float = Field(0.0, ge=0, le=1)
    time_stretch: float = Field(0.0, ge=0, le=1)
    frequency_masks: NonNegativeInt = 2
    frequency_mask_bins: PositiveInt = 8
    time_mask_frames: PositiveInt = 10
    time_mask_share: float = Field(0.15, ge=0, le=1)
    noise: AbsolutePath | None = None
    noise_snr: list[Annotated[float, Field(ge=-100, le=100)]] = Field([10.0, 20.0])
    noise_probability: float = Field(0.5, ge=0, le=1)
    impulse_responses: AbsolutePath | None = None
    reverberation_probability: float = Field(0.5, ge=0, le=1)
    gain: float = Field(0.0, ge=0, le=100)

    @field_validator("noise_snr")
    @classmethod
    def _check_snr_range(cls, snrs: list[float]) -> list[float]:
        if len(snrs) != 2 or snrs[0] > snrs[1]:
            raise ValueError("expected [minimum, maximum]")
        return snrs

    def get_sound_paths(self) -> dict[str, Path]:
        """Return those of `noise` and `impulse_responses` that are set, by name."""
        paths = {"noise": self.noise, "impulse_responses": self.impulse_responses}
        return {name: path for name, path in paths.items() if path}
