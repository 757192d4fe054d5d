"""The disk cache of compiled numba kernels.

numba checks only the file that defines a kernel for changes, although it also compiles the
functions and constants that the file imports into the kernel. The cache key here covers the
imported files too.
"""

import functools
import hashlib
import re
import sys
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

_FROM_IMPORT_PATTERN = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_NUMBA_IMPORT_PATTERN = re.compile(
    rb"^(from|import) (numba|fsa_train\.jit\.decorators)\b", re.MULTILINE
)


class _DependencyAwareCache(FunctionCache):
    """numba's cache of one function, keyed by the source of its module and of its imports."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_hash = _hash_dependencies(function.__module__)
        # The hash is part of the file name, because numba unpickles an index file, with the classes
        # in its signatures, before it compares hashes. Those classes may have been renamed.
        file_name = f"{self._impl.filename_base}-{source_hash[:16]}"
        if numba.config.BOUNDSCHECK:
            file_name += "-checked"
        self._cache_file = IndexDataCacheFile(self.cache_path, file_name, source_hash)


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache the compiled code of a numba `dispatcher` on disk, if any directory is writable."""
    try:
        dispatcher._cache = _DependencyAwareCache(dispatcher.py_func)
    except RuntimeError:
        return  # No cache directory is writable, so each process compiles the kernel.


@functools.cache
def _hash_dependencies(module_name: str) -> str:
    """Return a digest of a module and of the modules whose code its kernels can include."""
    digests: dict[str, str] = {}
    pending_modules = [module_name]
    while pending_modules:
        name = pending_modules.pop()
        if name not in digests:
            digests[name], imported_modules = _scan_module(name)
            pending_modules += imported_modules
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@functools.cache
def _scan_module(module_name: str) -> tuple[str, list[str]]:
    """Return the digest of a loaded module's file, and the modules of its package that it imports.

    A regular expression finds the imports, because parsing every file would delay the first loss.
    A module without numba code can contribute only its constants to a kernel, so its imports are
    omitted.
    """
    source = Path(sys.modules[module_name].__file__ or "").read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    if not _NUMBA_IMPORT_PATTERN.search(source):
        return digest, []
    package = module_name.partition(".")[0]
    candidates = []
    for parent, imported_names in _FROM_IMPORT_PATTERN.findall(source.decode()):
        if parent.partition(".")[0] == package:
            candidates.append(parent)
            candidates += [f"{parent}.{name}" for name in re.findall(r"\w+", imported_names)]
    return digest, [name for name in candidates if name in sys.modules]
