"""On-disk storage for the cuts and features of a split, of which only an index is kept in memory.

A store is a directory with these files:

- `cuts.jsonl`: a lhotse manifest.
- `features.f32`: the concatenated float32 features, unless the scorer takes samples.
- `index.npz`: the byte offsets of each utterance in those two files, the session times, and
  `FEATURES_VERSION`, which the stores of earlier releases lack.
- `digest`: a hash of the store's inputs. It is written last, so it marks a complete store.

No file is ever modified in place, so stores with equal features share them by hard links.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.cut import Cut
from lhotse.serialization import deserialize_item

from fsa_train.common.errors import InputError
from fsa_train.common.files import hash_file, write_atomically, write_text
from fsa_train.corpus.audio import has_audio, list_audio_files
from fsa_train.corpus.copies import find_speed_perturbed
from fsa_train.corpus.split import (
    AUDIO_GROUP_FIELD,
    COPY_OF_FIELD,
    CorpusSplit,
    compute_session_times,
)
from fsa_train.data.extraction import extract_features
from fsa_train.data.features import FEATURES_VERSION, FeatureExtractor, SampleTransform

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RecordFile(Sequence[Any]):
    """A file of variable-length records, each of which is read when it is indexed.

    Attributes:
        path: The file.
        offsets: (N + 1,) byte offsets. Record i spans `offsets[i]` to `offsets[i + 1]`.
        num_bins: F if the records are (T, F) float32 features, or 0 if they are cuts in JSON.
    """

    path: Path
    offsets: np.ndarray
    num_bins: int = 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        data = bytearray(self.offsets[index + 1] - self.offsets[index])
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offsets[index])
            if file.readinto(data) != len(data):
                raise InputError(f"{self.path} is truncated: delete its directory, and run again")
        if self.num_bins:
            return np.frombuffer(data, np.float32).reshape(-1, self.num_bins)
        return deserialize_item(json.loads(data))


class StoreRecord(NamedTuple):
    """A complete store, and the SHA-256 that each of its files had when written, by file name."""

    store: "FeatureStore"
    file_hashes: Mapping[str, str]


class FeatureStore:
    """The store of one split, in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._digest_path = directory / "digest"

    def read_digest(self) -> str | None:
        """Return the digest that the store was written with, or None if it is incomplete."""
        return self._digest_path.read_text() if self._digest_path.exists() else None

    def write_split(
        self,
        cuts: Sequence[Cut],
        speeds: Sequence[float],
        feature_extractor: FeatureExtractor | None,
        num_workers: int,
        digest: str,
        peer_stores: Iterable[StoreRecord] = (),
        transform: SampleTransform | None = None,
        device: torch.device | None = None,
    ) -> None:
        """Replace the store's contents with a copy of each cut at each speed.

        A cut is stored only once if it has no audio, or if `cuts` already has it at another speed.

        Args:
            cuts: The utterances of the split.
            speeds: The speed perturbation factors.
            feature_extractor: Computes the features, or is None to store only the cuts.
            num_workers: The number of worker processes that compute features.
            digest: The hash of the inputs, which `read_digest` returns afterwards.
            peer_stores: Other stores. If one is unmodified and has the same digest, cuts and
                `FEATURES_VERSION`, its features are shared and not computed.
            transform: The augmentation of each copy's samples before feature extraction, or None.
            device: The `device` of `extract_features`.
        """
        perturbed_ids = find_speed_perturbed(cuts)

        # The copies are generated twice, so that they are never all in memory.
        def generate_copies() -> Iterator[Cut]:
            for speed in dict.fromkeys(speeds):
                is_first_speed = speed == speeds[0]
                for cut in cuts:
                    if not has_audio(cut):
                        if is_first_speed:
                            yield cut
                    elif cut.id in perturbed_ids:
                        if is_first_speed:
                            yield cut.drop_features()
                    elif speed == 1:
                        yield cut.drop_features()
                    else:
                        yield cut.drop_features().perturb_speed(speed)

        self._remove_files()
        lines = (f"{json.dumps(cut.to_dict())}\n".encode() for cut in generate_copies())
        index = {
            "cuts": self._write_records("cuts.jsonl", lines),
            "times": compute_session_times(generate_copies()),
        }
        if feature_extractor is not None:
            if any(self._share_features(record, digest) for record in peer_stores):
                write_text(self._digest_path, digest)
                return
            stored_cuts = _RecordFile(self._directory / "cuts.jsonl", index["cuts"])
            title = f"features: {self._directory.name}"
            feature_matrices = extract_features(
                feature_extractor, stored_cuts, transform, num_workers, device, title
            )
            records = (features.tobytes() for features in feature_matrices)
            index["features"] = self._write_records("features.f32", records)
            index["width"] = np.array(feature_extractor.num_bins)
            index["version"] = np.array(FEATURES_VERSION)
        with write_atomically(self._directory / "index.npz") as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **index)
        write_text(self._digest_path, digest)

    def _write_records(self, file_name: str, records: Iterator[bytes]) -> np.ndarray:
        """Write N records to one file, and return their (N + 1,) byte offsets."""
        path = self._directory / file_name
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            record_sizes = np.fromiter(map(file.write, records), np.int64)
        return np.r_[0, record_sizes.cumsum()]

    def _remove_files(self) -> None:
        # The digest is removed first, so that a partly removed store does not appear complete.
        self._digest_path.unlink(missing_ok=True)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _share_features(self, record: StoreRecord, digest: str) -> bool:
        """Take the features and the index of another store, and return whether they are valid.

        This store's `cuts.jsonl` must be written. The files are verified after they are taken,
        because another process may replace the originals at any time.
        """
        own_hashes = {
            "digest": hashlib.sha256(digest.encode()).hexdigest(),
            "cuts.jsonl": hash_file(self._directory / "cuts.jsonl"),
        }
        if not own_hashes.items() <= record.file_hashes.items():
            return False
        source_directory = record.store._directory
        names = ("features.f32", "index.npz")
        try:
            for name in names:
                _link_or_copy_file(source_directory / name, self._directory / name)
            if all(
                hash_file(self._directory / name) == record.file_hashes.get(name) for name in names
            ):
                with np.load(self._directory / "index.npz") as index:
                    if index.get("version") == FEATURES_VERSION:
                        log.info("sharing the features of %s", source_directory)
                        return True
            else:
                log.warning("%s was modified or is damaged, so it is not shared", source_directory)
        except OSError as error:
            log.warning("cannot share the features of %s: %s", source_directory, error)
        for name in names:
            (self._directory / name).unlink(missing_ok=True)
        return False

    def read_split(self) -> CorpusSplit:
        """Return the stored split, whose cuts and features are read from disk on demand.

        Raises:
            InputError: The store is missing or incomplete.
        """
        if self.read_digest() is None:
            raise InputError(f"{self._directory} is missing: run from --stage 1")
        with np.load(self._directory / "index.npz") as index:
            cuts = _RecordFile(self._directory / "cuts.jsonl", index["cuts"])
            features = None
            if "features" in index:
                features_path = self._directory / "features.f32"
                features = _RecordFile(features_path, index["features"], int(index["width"]))
            return CorpusSplit(cuts, index["times"], np.arange(len(cuts)), features)


def _link_or_copy_file(source: Path, destination: Path) -> None:
    try:
        os.link(source.resolve(), destination)
    except OSError:  # The paths are on different file systems, or on one without hard links.
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)


def hash_cuts(cuts: Sequence[Cut], *settings: object) -> str:
    """Return a hash of the cuts, the `repr` of `settings`, and the contents of the audio files."""
    digest = hashlib.sha256(repr(settings).encode())
    for cut in cuts:
        digest.update(json.dumps(describe_cut(cut), default=repr).encode())
    for name in sorted({name for cut in cuts if has_audio(cut) for name in list_audio_files(cut)}):
        digest.update(str(hash_file(name)).encode())
    return digest.hexdigest()


def describe_cut(cut: Cut) -> dict[str, Any]:
    """Return `cut.to_dict()` without the fields that link copies, which only choose its split."""
    description = cut.to_dict()
    for supervision in description.get("supervisions", []):
        custom_fields = supervision.get("custom", {})
        link_fields = custom_fields.keys() & {COPY_OF_FIELD, AUDIO_GROUP_FIELD}
        for name in link_fields:
            del custom_fields[name]
        if link_fields and not custom_fields:
            del supervision["custom"]
    return description
