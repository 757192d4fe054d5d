"""A pretrained CTC model from Hugging Face, for decoding or for fine-tuning."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fsa_train.common.errors import InputError
from fsa_train.common.transfers import read_lengths, upload_lengths
from fsa_train.scorers.interface import Context, Scorer, ScorerOutput

_DEFAULT_MODEL = "facebook/wav2vec2-base-960h"

# Self-attention takes quadratic time and memory, so long audio is scored in windows that overlap by
# a margin on each side. These sizes are in encoder frames, before any adapter subsamples them.
_WINDOW_FRAMES = 1500
_MARGIN_FRAMES = 100
_MIN_TRAINING_FRAMES = 12  # The model's time masking needs this many frames.
_MIN_EVALUATION_FRAMES = 2

# Keys that are stored in `architecture` beside those of the model's configuration.
_NORMALIZE_KEY = "normalise"
_SAMPLING_RATE_KEY = "rate"

# A configuration key that contains one of these can make transformers download and run code.
_UNSAFE_KEY_SUBSTRINGS = (
    "implementation",
    "auto_map",
    "quantization",
    "kernel_config",
    "use_kernels",
    "custom",
)


class Pretrained(Scorer):
    """A Hugging Face CTC model of the wav2vec2 family, whose input is the waveform.

    Each utterance is scored separately, because the normalisation layers of these models would
    include a batch's padding in their statistics. Half-precision weights are converted to float32,
    which training and most CPUs need.

    Args:
        input_dim: Not used, since the input consists of samples.
        num_classes: The number of classes, C. The model's output layer is kept if it has this many
            outputs, and is otherwise replaced.
        model: The name of a model on the Hugging Face Hub, or a local directory.
        freeze_convolutions: Whether to exclude the convolutional feature encoder from training.
        architecture: The model's configuration. It is filled in when a model is stored, so that
            loading the stored model downloads nothing.
    """

    input_kind = "waveform"
    learning_rate = 3e-5
    is_pretrained = True

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        model: str = _DEFAULT_MODEL,
        freeze_convolutions: bool = True,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if architecture is None:
            self.network, architecture = _load_network(model)
        else:
            self.network = _build_network(architecture)
        config = self.network.config
        if not hasattr(self.network, "lm_head") or not hasattr(config, "inputs_to_logits_ratio"):
            raise InputError(
                f"{model} is a {config.model_type} model; the scorer pretrained supports only the "
                "wav2vec2 family, such as HuBERT and WavLM"
            )
        self._architecture = _remove_unsafe_keys(architecture)
        self.sampling_rate = architecture[_SAMPLING_RATE_KEY]
        self._adapter_stride = 1
        if (adapter := getattr(self.network.base_model, "adapter", None)) is not None:
            self._adapter_stride = config.adapter_stride ** len(adapter.layers)
            adapter.layerdrop = 0.0  # Skipping a strided layer would change the frame rate.
        self.subsampling = config.inputs_to_logits_ratio * self._adapter_stride
        if self.network.lm_head.out_features != num_classes:
            self.network.lm_head = nn.Linear(self.network.lm_head.in_features, num_classes)
        if freeze_convolutions:
            self.network.freeze_feature_encoder()

    @classmethod
    def get_vocabulary(cls, model: str = _DEFAULT_MODEL, **options: Any) -> tuple[list[str], int]:
        """Return the tokens of the model's output layer, and the index of its blank.

        Args:
            model: The name of a model on the Hugging Face Hub, or a local directory.
            **options: The scorer's other options, which are not used.

        Returns:
            The `units` and `blank` arguments of `Lang.build`. The word delimiter is written as a
            space, and the blank as `<blk>`.

        Raises:
            InputError: If the tokenizer has no word delimiter, or its pad token is not a class.
        """
        tokenizer = _load_pretrained("AutoTokenizer", model)
        vocab_size = _load_pretrained("AutoConfig", model).vocab_size
        tokens_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
        tokens = [tokens_by_id.get(index, f"<unused-{index}>") for index in range(vocab_size)]
        delimiter = getattr(tokenizer, "word_delimiter_token", None)
        if delimiter not in tokens:
            raise InputError(
                f"{model} is not a character model, since its vocabulary has no word delimiter: "
                "set lang.units or lang.lexicon"
            )
        blank = tokenizer.pad_token_id
        if blank is None or blank >= vocab_size:
            raise InputError(
                f"{model}: the blank, pad_token_id = {blank}, is not among its {vocab_size} classes"
            )
        if delimiter != " ":
            # A space will stand for the delimiter, so a literal space token needs another name.
            tokens = [
                f"<space-{index}>" if token == " " else token for index, token in enumerate(tokens)
            ]
        tokens[tokens.index(delimiter)] = " "
        tokens[blank] = "<blk>"
        return tokens, blank

    def get_stored_options(self) -> dict[str, Any]:
        """Return the `architecture` option, with which the network is rebuilt offline."""
        return {"architecture": self._architecture}

    def forward(
        self, inputs: Tensor, lengths: Tensor, context: Context | None = None
    ) -> ScorerOutput:
        """Compute the log-probability of each class at each output frame.

        Args:
            inputs: (B, N) padded samples at `sampling_rate`.
            lengths: (B,) number of samples of each utterance.
            context: Not used.

        Returns:
            The (B, T', C) log-probabilities in float32, and their (B,) lengths in frames.
        """
        utterance_logits = [
            self._compute_logits(samples[:length])
            for samples, length in zip(inputs, read_lengths(lengths).tolist(), strict=True)
        ]
        scores = pad_sequence(utterance_logits, batch_first=True).float().log_softmax(-1)
        frame_counts = [len(logits) for logits in utterance_logits]
        return ScorerOutput(scores, upload_lengths(torch.tensor(frame_counts), inputs.device))

    def _compute_logits(self, samples: Tensor) -> Tensor:
        """Return the (T', C) logits of one utterance's (N,) samples, window by window."""
        samples_per_frame = self.subsampling
        if self._architecture[_NORMALIZE_KEY]:
            samples = (samples - samples.mean()) * (samples.var(correction=0) + 1e-7).rsqrt()
        min_frames = _MIN_TRAINING_FRAMES if self.training else _MIN_EVALUATION_FRAMES
        min_samples = min_frames * samples_per_frame // self._adapter_stride
        samples = nn.functional.pad(samples, (0, max(0, min_samples - len(samples))))
        window_frames = max(1, _WINDOW_FRAMES // self._adapter_stride)
        margin_frames = math.ceil(_MARGIN_FRAMES / self._adapter_stride)
        starts = range(0, max(1, len(samples) // samples_per_frame - margin_frames), window_frames)
        window_logits = []
        for start in starts:
            padded_start = max(0, start - margin_frames)
            padded_end = start + window_frames + margin_frames + 1
            window = samples[padded_start * samples_per_frame : padded_end * samples_per_frame]
            logits = self.network(window[None]).logits[0, start - padded_start :]
            # The last window keeps its right margin, which extends to the end of the utterance.
            window_logits.append(logits if start == starts[-1] else logits[:window_frames])
        return torch.cat(window_logits)


def _load_network(model: str) -> tuple[Any, dict[str, Any]]:
    """Return the network with its pretrained weights, and the `architecture` that describes it."""
    extractor = _load_pretrained("AutoFeatureExtractor", model)
    if extractor.model_input_names[0] != "input_values":
        raise InputError(
            f"the input of {model} is features; the scorer pretrained supports only models whose "
            "input is the waveform"
        )
    network = _load_pretrained("AutoModelForCTC", model, dtype=torch.float32)
    input_settings = {
        _NORMALIZE_KEY: extractor.do_normalize,
        _SAMPLING_RATE_KEY: extractor.sampling_rate,
    }
    return network, network.config.to_dict() | input_settings


def _build_network(architecture: dict[str, Any]) -> Any:
    """Return a network with random weights, without downloading anything."""
    transformers = _import_transformers()
    config = transformers.AutoConfig.for_model(**_remove_unsafe_keys(architecture))
    return transformers.AutoModelForCTC.from_config(
        config, trust_remote_code=False, dtype=torch.float32
    )


def _remove_unsafe_keys(architecture: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without private keys and keys that can make transformers run remote code."""
    return {
        key: value
        for key, value in architecture.items()
        if not key.startswith("_")
        and not any(substring in key for substring in _UNSAFE_KEY_SUBSTRINGS)
    }


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(
            "the scorer pretrained requires transformers: pip install 'fsa-train[pretrained]'"
        ) from None
    transformers.logging.disable_progress_bar()
    return transformers


def _load_pretrained(auto_class_name: str, model: str, **options: Any) -> Any:
    """Call `from_pretrained` of a class of transformers, and report failure as an `InputError`."""
    auto_class = getattr(_import_transformers(), auto_class_name)
    try:
        return auto_class.from_pretrained(model, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {model}: {str(error).strip().splitlines()[0]}") from None
