"""The inputs of a corpus other than its audio files: stored features, archives and commands.

A command is a shell pipeline that writes audio, as in a Kaldi `wav.scp` entry that ends in `|`.
"""

import hashlib
import itertools
import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from lhotse import Recording
from lhotse.cut import Cut
from lhotse.shar.lazy_pointer import decode_pointer

from fsa_train.common.files import hash_file
from fsa_train.corpus.audio import has_audio, read_samples
from fsa_train.corpus.tracks import get_data_cuts
from fsa_train.recipe.stage_cache import hash_values

# Matches one word of a shell command, which may be in single or double quotes.
_SHELL_WORD_PATTERN = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'"|<>;&()=]+)""")

# For each command, a list of two hashes: of its audio, and of the files that it names.
type CommandHashes = Mapping[str, list[str]]


def list_storage_files(cuts: Iterable[Cut]) -> list[str]:
    """Return the cuts' tar archives of audio, and the feature files of the cuts without audio."""
    paths = set()
    for cut in itertools.chain.from_iterable(map(get_data_cuts, cuts)):
        for source in cut.recording.sources if cut.has_recording else []:
            if source.type == "shar_ptr":
                paths.add(decode_pointer(source.source)[0])
            elif source.type == "file" and ".tar/" in source.source:
                paths.add(source.source.partition(".tar/")[0] + ".tar")
        if cut.has_features and not has_audio(cut):
            # The storage path is either an archive, or a directory with one file for each key.
            storage_path = str(cut.features.storage_path)
            paths |= {storage_path, os.path.join(storage_path, str(cut.features.storage_key))}
    return sorted(filter(os.path.isfile, paths))


def find_commands(cuts: Iterable[Cut]) -> dict[str, Recording]:
    """Return each command that the cuts' audio comes from, with its recording."""
    return {
        source.source: data_cut.recording
        for cut in cuts
        for data_cut in get_data_cuts(cut)
        if data_cut.has_recording
        for source in data_cut.recording.sources
        if source.type == "command"
    }


def hash_commands(
    commands: Mapping[str, Recording], previous_hashes: CommandHashes
) -> CommandHashes:
    """Run the commands, and return the hashes of their audio and of the files that they name.

    A non-deterministic command, such as sox with dither, keeps its previous hashes while the files
    that it names are unchanged. Otherwise a run that uses it could never resume.

    Args:
        commands: The result of `find_commands`.
        previous_hashes: The result of this function when the run was last started, or {}.
    """
    hashes = {}
    for command, recording in commands.items():
        samples = read_samples(recording.to_cut(), recording.sampling_rate)
        audio_hash = hashlib.sha256(samples.tobytes()).hexdigest()
        files_hash = _hash_named_files(command)
        previous_audio_hash, previous_files_hash = previous_hashes.get(command, (None, None))
        if (
            previous_files_hash == files_hash
            and previous_audio_hash != audio_hash
            and not _is_deterministic(command)
        ):
            hashes[command] = previous_hashes[command]
        else:
            hashes[command] = [audio_hash, files_hash]
    return hashes


def _hash_named_files(command: str) -> str:
    """Hash the contents of the files that the command names, except for executables."""
    paths = filter(os.path.isfile, map("".join, _SHELL_WORD_PATTERN.findall(command)))
    # Upgrading a tool such as /usr/bin/sox does not change the corpus.
    return hash_values(
        [hash_file(path) for path in paths if Path(path).suffix or not os.access(path, os.X_OK)]
    )


def _is_deterministic(command: str) -> bool:
    """Return whether two executions of the command write the same bytes."""
    return _run_command(command) == _run_command(command)


def _run_command(command: str) -> bytes:
    return subprocess.run(command, shell=True, capture_output=True, check=False).stdout
