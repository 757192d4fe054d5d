"""Reading users' text files, choosing safe file names, and writing files atomically."""

import gzip
import hashlib
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fsa_train.common.errors import InputError

type PathLike = str | os.PathLike[str]

TEMPORARY_PREFIX = ".unfinished-"  # Starts the name of a file that is still being written.
_MAX_NAME_BYTES = 255
# A leading dot, path separators, Windows's reserved characters, control characters, surrogates,
# and the `%` and `~` that `make_file_names` itself inserts.
_UNSAFE_CHARACTER = re.compile(r'^\.|[/\\:*?"<>|%~\x00-\x1f\x7f-\x9f\ud800-\udfff]')


def read_text(path: PathLike) -> str:
    """Return the contents of a UTF-8 file, which is gzipped if its name ends in `.gz`.

    Raises:
        InputError: The file is unreadable, or is not UTF-8.
    """
    opener = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}:{line_number}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def enumerate_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the line number, from 1, and the stripped text of each line that is not blank."""
    for line_number, line in enumerate(text.split("\n"), 1):
        if line := line.strip():
            yield line_number, line


def read_table(path: PathLike, errors: list[str] | None = None) -> dict[str, tuple[int, str]]:
    """Read a Kaldi-style table, such as `text` or `wav.scp`, whose lines each start with a key.

    Args:
        path: The file.
        errors: If given, a message is appended for each repeated key, and its first line is kept.

    Returns:
        For each key, its line number and the rest of its line.

    Raises:
        InputError: The file is unreadable, or a key is repeated and `errors` is None.
    """
    table: dict[str, tuple[int, str]] = {}
    for line_number, line in enumerate_lines(read_text(path)):
        key, *remainder = line.split(maxsplit=1)
        if key not in table:
            table[key] = line_number, "".join(remainder)
            continue
        message = f"{path}:{line_number}: {key} is already on line {table[key][0]}"
        if errors is None:
            raise InputError(message)
        errors.append(message)
    return table


def walk_files(root: Path) -> Iterator[Path]:
    """Yield the files under `root` in order of name, following symbolic links.

    Hidden files and directories, `__MACOSX`, and run directories below `root` are skipped.
    """
    visited_directories = set()
    for directory, subdirectory_names, file_names in root.walk(follow_symlinks=True):
        is_run_directory = "config.toml" in file_names and "stamps" in subdirectory_names
        if directory.resolve() in visited_directories or (is_run_directory and directory != root):
            subdirectory_names.clear()
            continue
        visited_directories.add(directory.resolve())
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not name.startswith(".") and name != "__MACOSX"
        )
        yield from (directory / name for name in sorted(file_names) if not name.startswith("."))


def hash_file(path: PathLike) -> str:
    """Return the SHA-256 of the file's contents, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def normalize_file_name(name: str) -> str:
    """Return a key that is equal for names that some file system treats as the same."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def make_file_names(ids: Iterable[str], suffix: str) -> dict[str, str]:
    """Return a distinct file name for each id, by id.

    A name is the id followed by `suffix`, with unsafe characters percent-encoded. If it is too
    long, or differs from another only in case or Unicode normalization, it is truncated as
    needed and gets `~` and a hash of the id before `suffix`.
    """

    def encode_text(text: str) -> bytes:
        return text.encode(errors="surrogatepass")

    stems = {
        id: _UNSAFE_CHARACTER.sub(lambda match: f"%{encode_text(match[0]).hex('%').upper()}", id)
        for id in ids
    }
    key_counts = Counter(map(normalize_file_name, stems.values()))
    max_stem_bytes = _MAX_NAME_BYTES - len(suffix.encode())
    for id, stem in stems.items():
        has_collision = key_counts[normalize_file_name(stem)] > 1
        if has_collision or not 0 < len(stem.encode()) <= max_stem_bytes:
            tag = f"~{hashlib.sha256(encode_text(id)).hexdigest()[:16]}"
            stems[id] = stem.encode()[: max_stem_bytes - len(tag)].decode(errors="ignore") + tag
    return {id: stem + suffix for id, stem in stems.items()}


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    Missing parent directories are created. The temporary path has the suffix of `path`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    name_hash = zlib.crc32(os.fsencode(path.name))  # The name itself may be at the length limit.
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{name_hash:x}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            # Without this, a power failure could leave an empty file under the new name.
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write `text` atomically as UTF-8, gzipped if the name of `path` ends in `.gz`."""
    write_bytes(path, text.encode())


def write_bytes(path: PathLike, data: bytes) -> None:
    """Write `data` atomically, gzipped if the name of `path` ends in `.gz`."""
    with write_atomically(path) as temporary_path:
        if temporary_path.suffix == ".gz":
            data = gzip.compress(data, compresslevel=3, mtime=0)
        temporary_path.write_bytes(data)
