"""Reuse of the results of stage 1 among runs on one corpus.

A peer is a source run, or a run of the same user in the same parent directory. A run only reads its
peers, and keeps its own link to or copy of all that it reuses, so any of them may be deleted.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lhotse.cut import Cut

from fsa_train.common.errors import InputError
from fsa_train.common.output_directory import RECORD_FILE, OutputDirectory
from fsa_train.corpus.audio import has_audio, list_audio_files
from fsa_train.corpus.audio_validation import validate_audio
from fsa_train.corpus.tracks import list_source_types
from fsa_train.corpus.validation_report import ValidationReport
from fsa_train.data.feature_store import FeatureStore, StoreRecord, describe_cut
from fsa_train.recipe.stage_cache import StageCache, hash_file_metadata, hash_values


def list_peer_runs(run_directory: Path, source_runs: Sequence[Path]) -> list[Path]:
    """Return `source_runs`, followed by the user's other output directories beside the run."""
    run_directory = run_directory.resolve()
    peer_runs = list(source_runs)
    with suppress(OSError):
        for directory in sorted(run_directory.parent.iterdir()):
            with suppress(OSError):
                # Another user could record any features under this corpus's digest.
                is_owned = (directory / RECORD_FILE).stat().st_uid == os.getuid()
                if is_owned and directory != run_directory:
                    peer_runs.append(directory)
    return peer_runs


def find_peer_stores(peer_runs: Sequence[Path], split: str, digest: str) -> Iterator[StoreRecord]:
    """Yield the record of each peer's complete feature store of `split` that has `digest`."""
    group = f"features/{split}"
    for peer_run in peer_runs:
        with suppress(InputError, OSError, ValueError):
            store = FeatureStore(peer_run / group)
            if store.read_digest() != digest:
                continue
            outputs = OutputDirectory(peer_run)
            if outputs.is_current(group, ""):
                hashes = outputs.groups[group].hashes
                yield StoreRecord(store, {Path(name).name: hashes[name][0] for name in hashes})


class AudioValidationCache:
    """The results of `validate_audio` that a run and its peers keep in their stage caches.

    Args:
        run_directory: The run, which receives every result.
        peer_runs: The result of `list_peer_runs`.
    """

    def __init__(self, run_directory: Path, peer_runs: Sequence[Path]) -> None:
        self._stage_caches = [StageCache(run) for run in (run_directory, *peer_runs)]

    def validate_audio(
        self, split: str, cuts: Sequence[Cut], num_workers: int, report: ValidationReport
    ) -> dict[str, bytes]:
        """Return the result of `validate_audio`, without decoding if the files are unchanged."""
        if list_source_types(cuts) - {"file"} or not all(map(has_audio, cuts)):
            return validate_audio(cuts, num_workers, report)
        key = f"audio-{split}"
        audio_files = sorted({path for cut in cuts for path in list_audio_files(cut)})
        input_hash = hash_values(
            [hash_values(describe_cut(cut)) for cut in cuts], hash_file_metadata(audio_files)
        )
        error_count = len(report.errors)
        digests = self._find_digests(key, input_hash)
        if digests is None:
            new_digests = validate_audio(cuts, num_workers, report)
            digests = {cut_id: digest.hex() for cut_id, digest in new_digests.items()}
        if len(report.errors) == error_count:
            self._stage_caches[0][key] = json.dumps([hash_values(input_hash, digests), digests])
        return {cut_id: bytes.fromhex(digest) for cut_id, digest in digests.items()}

    def _find_digests(self, key: str, input_hash: str) -> Mapping[str, str] | None:
        """Return the digests of an entry whose checksum covers both them and `input_hash`."""
        for stage_cache in self._stage_caches:
            with suppress(InputError, OSError, ValueError, TypeError):
                checksum, digests = json.loads(stage_cache[key] or "")
                if checksum == hash_values(input_hash, digests):
                    return dict(digests)
        return None
