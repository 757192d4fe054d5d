"""An output directory, in which a command replaces and removes only files that it wrote.

A record in the directory holds the SHA-256 of each such file. Files are written in named groups,
such as all the results of `decode`, and all the files of a group are replaced together.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import filelock

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import (
    TEMPORARY_PREFIX,
    hash_file,
    normalize_file_name,
    read_text,
    write_atomically,
    write_text,
)

RECORD_FILE = ".fsa-train-outputs.json"
_LOCK_FILE = ".lock"
_RECORD_VERSION = 1

# The keys of the record. They are part of its format.
_VERSION_KEY = "version"
_GROUPS_KEY = "groups"
_FILES_KEY = "files"
_INPUT_HASH_KEY = "stamp"


class OutputGroup(NamedTuple):
    """Files that were written together.

    Attributes:
        hashes: For each path relative to the directory, the SHA-256 of its contents. While the
            group is being replaced, the old and the new contents are both listed.
        input_hash: Identifies the inputs that the files were computed from. It is None while the
            group is being replaced.
    """

    hashes: dict[str, list[str]]
    input_hash: str | None


class OutputDirectory:
    """A directory and its record. Methods that write must be called inside `lock`.

    Args:
        path: The directory, which need not exist.
        inputs: The files and directories that the command reads. They are never replaced or
            removed, even if an earlier command wrote them.

    Attributes:
        groups: The recorded groups, by name.
    """

    def __init__(self, path: Path, inputs: Iterable[Path | None] = ()) -> None:
        self.path = path
        self.groups = self._read_record()
        root = path.resolve()
        input_paths = (input_path.resolve() for input_path in inputs if input_path is not None)
        self._inputs = {
            input_path.relative_to(root) for input_path in input_paths if root in input_path.parents
        }

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory for the block, and delete the temporary files of a killed command.

        Raises:
            InputError: Another process holds the lock, or the lock file is a user's file.
        """
        lock_path = self.path / _LOCK_FILE
        if lock_path.is_symlink() or (lock_path.exists() and lock_path.stat().st_size):
            raise self._make_conflict_error([f"{_LOCK_FILE} (not written by fsa-train)"])
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held_lock = filelock.FileLock(lock_path, blocking=False).acquire()
        except filelock.Timeout:
            raise InputError(f"{self.path}: a live run is using it") from None
        with held_lock:
            self.groups = self._read_record()
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            for temporary_path in self.path.glob(f"{TEMPORARY_PREFIX}*"):
                temporary_path.unlink()
            yield

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise an InputError if writing these relative paths would replace a user's file.

        The name of an existing directory stands for all the visible files under it.
        """
        recorded_hashes: dict[str, list[str]] = {}
        for group in self.groups.values():
            for name, hashes in group.hashes.items():
                recorded_hashes.setdefault(normalize_file_name(name), []).extend(hashes)
        conflicts = []
        displaced_files = {file for name in names for file in self._list_displaced_files(name)}
        for name in sorted(displaced_files):
            if normalize_file_name(name) not in recorded_hashes:
                conflicts.append(f"{name} (not recorded as written by fsa-train)")
            elif self._is_input(name):
                conflicts.append(f"{name} (an input of this command)")
            elif not self._has_hash(name, recorded_hashes[normalize_file_name(name)]):
                conflicts.append(f"{name} (modified since fsa-train wrote it)")
        if conflicts:
            raise self._make_conflict_error(conflicts)

    def is_current(self, group: str, input_hash: str) -> bool:
        """Return whether `group` was written with `input_hash`, and all its files still exist."""
        hashes, recorded_hash = self.groups.get(group, OutputGroup({}, None))
        return recorded_hash == input_hash and all((self.path / name).exists() for name in hashes)

    def is_unmodified(self, group: str, name: str) -> bool:
        """Return whether the file `name` still has the contents recorded for it in `group`."""
        if group not in self.groups:
            return False
        return self._has_hash(name, self.groups[group].hashes.get(name, []))

    @contextmanager
    def replace_group(self, group: str, input_hash: str = "") -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the group if the block succeeds.

        Nothing changes if the block raises, or if a user's file would be replaced.

        Args:
            group: The name of the group.
            input_hash: Recorded with the group, for `is_current`.
        """
        staging = self._staging_directory
        staging.mkdir()
        try:
            yield staging
            self._install_staged_files(group, input_hash)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def remove_group(self, group: str) -> None:
        """Delete the group's files, except those that were modified or are inputs."""
        if group in self.groups:
            with self.replace_group(group):
                pass

    def register_files(self, groups: Mapping[str, tuple[Iterable[Path], str]]) -> None:
        """Record existing files as outputs. `groups` gives each group's files and input hash."""
        for group, (files, input_hash) in groups.items():
            hashes = {file.relative_to(self.path).as_posix(): [hash_file(file)] for file in files}
            self.groups[group] = OutputGroup(hashes, input_hash)
        self._write_record()

    @property
    def _staging_directory(self) -> Path:
        return self.path / f"{TEMPORARY_PREFIX}outputs"

    def _install_staged_files(self, group: str, input_hash: str) -> None:
        """Replace the files of `group` with those of the staging directory.

        The process may be killed at any step, so the record always lists each output file with its
        current contents.
        """
        staging = self._staging_directory
        staged_hashes = {
            path.relative_to(staging).as_posix(): hash_file(path) for path in _list_files(staging)
        }
        unchanged_names = {
            name for name, digest in staged_hashes.items() if self._has_hash(name, [digest])
        }
        self.check_writable(staged_hashes.keys() - unchanged_names)

        # A file of another group moves to this group. A user's identical file stays unrecorded.
        old_hashes = dict(self.groups.get(group, OutputGroup({}, None)).hashes)
        for other_group in self.groups.values():
            for name in staged_hashes.keys() & other_group.hashes.keys():
                old_hashes[name] = other_group.hashes.pop(name)
        new_hashes = {
            name: [digest]
            for name, digest in staged_hashes.items()
            if name not in unchanged_names or digest in old_hashes.get(name, [])
        }
        transitional_hashes = {
            name: list({*old_hashes.get(name, []), *new_hashes.get(name, [])})
            for name in old_hashes | new_hashes
        }
        self.groups[group] = OutputGroup(transitional_hashes, None)
        self._write_record()

        # Removal comes first, so that old and new results are never mixed.
        for name in old_hashes.keys() - unchanged_names:
            if self._is_input(name):
                new_hashes[name] = old_hashes[name]
            elif self._has_hash(name, old_hashes[name]):
                self._remove_file(name)
        for name in staged_hashes:
            if name not in unchanged_names or not (self.path / name).exists():
                _move_file(staging / name, self.path / name)
        if staged_hashes:
            self.groups[group] = OutputGroup(new_hashes, input_hash)
        else:
            del self.groups[group]
        self._write_record()

    def _list_displaced_files(self, name: str) -> list[str]:
        """Return the existing files that must be deleted before `name` can be written."""
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            files = [file for file in _list_files(path) if not file.name.startswith(".")]
        elif os.path.lexists(path):
            files = [path]
        else:
            parents = (self.path / parent for parent in Path(name).parents[:-1])
            files = [path for path in parents if os.path.lexists(path) and not path.is_dir()]
        return [file.relative_to(self.path).as_posix() for file in files]

    def _make_conflict_error(self, conflicts: list[str]) -> InputError:
        return InputError(
            f"{self.path}: refusing to replace {format_name_list(conflicts)}. "
            "Choose another --out, or move these files"
        )

    def _is_input(self, name: str) -> bool:
        return not self._inputs.isdisjoint([Path(name), *Path(name).parents])

    def _has_hash(self, name: str, hashes: list[str]) -> bool:
        path = self.path / name
        return path.is_file() and not path.is_symlink() and hash_file(path) in hashes

    def _remove_file(self, name: str) -> None:
        (self.path / name).unlink()
        with suppress(OSError):  # The first parent that is not empty ends the loop.
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _read_record(self) -> dict[str, OutputGroup]:
        path = self.path / RECORD_FILE
        if not path.exists():
            return {}
        text = read_text(path)
        try:
            record = json.loads(text)
            if record[_VERSION_KEY] > _RECORD_VERSION:
                raise ValueError(f"version {record[_VERSION_KEY]} needs a newer fsa-train")
            groups = {
                name: OutputGroup(dict(entry[_FILES_KEY]), entry[_INPUT_HASH_KEY])
                for name, entry in record[_GROUPS_KEY].items()
            }
            for name in (name for group in groups.values() for name in group.hashes):
                if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                    raise ValueError(f"{name} is outside the directory")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: not a valid record of output files ({error})") from None
        return groups

    def _write_record(self) -> None:
        groups = {
            name: {_INPUT_HASH_KEY: group.input_hash, _FILES_KEY: group.hashes}
            for name, group in self.groups.items()
        }
        record = {_VERSION_KEY: _RECORD_VERSION, _GROUPS_KEY: groups}
        write_text(self.path / RECORD_FILE, json.dumps(record, sort_keys=True))


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if not path.is_dir())


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:  # A subdirectory may be a link to another file system.
            raise
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
