"""The on-disk cache. Above its size limit, the oldest entries are evicted first."""

import atexit
import contextlib
import functools
import hashlib
import math
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import filelock
import numpy as np
import platformdirs

from covidjax.errors import InputError
from covidjax.storage import staging

DEFAULT_SIZE_LIMIT_GB = 10
# Fractions of the size limit. The directories are training runs and extracted archives.
QUOTA_FRACTIONS = {"database": 0.5, "directories": 0.45, "compilations": 0.05}
HASH_PATTERN = "[0-9a-f]" * 32
# Only names that match these globs are ever deleted, in case a subdirectory holds other files.
ENTRY_PATTERNS = {"runs": HASH_PATTERN, "archives": HASH_PATTERN, "compilations": "jit_*"}
DATABASE_FILE = "images.sqlite"
EVICTION_BATCH_SIZE = 16
# Entries in these namespaces cannot be recomputed, so they are never evicted.
OUTPUT_NAMESPACE = "outputs"
PSEUDONYM_NAMESPACE = "pseudonyms"


def get_cache_directory() -> Path:
    """Return ``$COVIDJAX_CACHE``, or else the user's cache directory, creating it if needed."""
    directory = Path(os.environ.get("COVIDJAX_CACHE") or platformdirs.user_cache_dir("covidjax"))
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory.absolute()


def get_archives_directory() -> Path:
    """Return the directory that contains one subdirectory per extracted archive."""
    return get_cache_directory() / "archives"


def get_size_limit() -> float:
    """Return ``$COVIDJAX_CACHE_GB``, or else the default limit, in bytes."""
    gigabytes = os.environ.get("COVIDJAX_CACHE_GB") or DEFAULT_SIZE_LIMIT_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(gigabytes) < math.inf:
            return 1e9 * float(gigabytes)
    raise InputError(f"COVIDJAX_CACHE_GB must be a number of gigabytes >= 0, got {gigabytes!r}.")


def get_cache_size() -> int:
    """Return the number of bytes that count toward the size limit."""
    paths = _list_entries(*ENTRY_PATTERNS)
    return sum(map(_get_size_bytes, [get_cache_directory() / DATABASE_FILE, *paths]))


def clear_cache() -> None:
    """Delete everything that can be recomputed, except for training runs in progress."""
    for subdirectory in ("archives", "datasets"):
        staging.remove_stale_directories(get_cache_directory() / subdirectory)
    _delete_dropped_directories()
    for path in _list_entries("runs", "archives"):
        _delete_directory(path)
    for path in _list_entries("compilations"):
        path.unlink(missing_ok=True)
    with CacheStore("") as store:
        store.clear_evictable_entries()


@contextlib.contextmanager
def lock_run_directory(name: str) -> Iterator[Path]:
    """Yield the directory of the training run ``name``, blocking until its lock is acquired."""
    directory = get_cache_directory() / "runs" / name
    with _make_lock(directory):
        directory.mkdir(parents=True, exist_ok=True)
        yield directory
        _evict_directories()


@contextlib.contextmanager
def lock_archive_directory(name: str) -> Iterator[Path]:
    """Yield the path of the extracted archive ``name``, which the caller creates if it is absent.

    A dataset reads its files long after this block, so a lease prevents eviction until the process
    ends. ``clear_cache`` ignores leases.
    """
    directory = get_archives_directory() / name
    directory.parent.mkdir(mode=0o700, exist_ok=True)
    with _make_lock(directory):
        (_get_lease_directory(directory.parent) / name).mkdir(parents=True, exist_ok=True)
        yield directory
        os.utime(directory)
        _evict_directories()


@functools.cache
def _get_lease_directory(parent: Path) -> Path:
    """Return this process's directory of leases. One lock serves any number of archives."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(staging.create_locked_directory(parent))


def _evict_directories() -> None:
    """Delete the oldest runs and archives that are not in use, until the rest fit their quota."""
    _delete_dropped_directories()
    staging.remove_stale_directories(get_archives_directory())
    sizes = {
        path: _get_archive_size(path) if path.parent.name == "archives" else _get_size_bytes(path)
        for path in _list_entries("runs", "archives")
    }
    excess_bytes = sum(sizes.values()) - QUOTA_FRACTIONS["directories"] * get_size_limit()
    for path, size_bytes in sizes.items():
        if excess_bytes > 0 and _delete_directory(path, keep_leased=True):
            excess_bytes -= size_bytes


def _delete_directory(path: Path, keep_leased: bool = False) -> bool:
    """Delete a run or an archive unless it is locked, and return whether it was deleted."""
    leases = f"{staging.STAGING_PREFIX}*/{staging.CONTENT_DIRECTORY}/{path.name}"
    # OSError: it is locked, or another process deleted it.
    with contextlib.suppress(OSError), _make_lock(path).acquire(blocking=False):
        if not (keep_leased and any(path.parent.glob(leases))):
            # Rename first, so that a partially deleted directory is never loaded.
            shutil.rmtree(path.rename(path.with_suffix(".dropped")))
            return True
    return False


def _delete_dropped_directories() -> None:
    """Finish the deletions that were interrupted."""
    for subdirectory in ("runs", "archives"):
        for path in (get_cache_directory() / subdirectory).glob(f"{HASH_PATTERN}.dropped"):
            shutil.rmtree(path, ignore_errors=True)


def _make_lock(directory: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(directory.with_suffix(".lock"))


def _list_entries(*subdirectories: str) -> list[Path]:
    """Return the cache entries in ``subdirectories``, oldest first."""
    modification_times = {}
    for subdirectory in subdirectories:
        for path in (get_cache_directory() / subdirectory).glob(ENTRY_PATTERNS[subdirectory]):
            with contextlib.suppress(FileNotFoundError):
                modification_times[path] = path.stat().st_mtime
    return sorted(modification_times, key=modification_times.__getitem__)


def _get_size_bytes(path: Path) -> int:
    """Return the size of a file or directory tree, or 0 if it does not exist."""
    try:
        return sum(map(_get_size_bytes, path.iterdir())) if path.is_dir() else path.stat().st_size
    except FileNotFoundError:
        return 0


_get_archive_size = functools.cache(_get_size_bytes)  # an extracted archive never changes


def hash_values(*values: object) -> str:
    """Hash bytes and arrays by content, and any other value by its ``repr``."""
    hasher = hashlib.sha256()
    for value in values:
        content: bytes | memoryview
        if isinstance(value, np.ndarray):
            hasher.update(f"{value.dtype}{value.shape}".encode())
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        elif isinstance(value, bytes):
            content = value
        else:
            content = repr(value).encode()
        hasher.update(len(content).to_bytes(8, "little"))
        hasher.update(content)
    return hasher.hexdigest()[:32]


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class CacheStore:
    """One namespace of a key-value store in SQLite, which makes writes atomic across processes.

    Typically, a key is a file's hash and the namespace is the hash of the code that computed the
    value. They are stored in the columns ``image`` and ``producer``.
    """

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._connection = sqlite3.connect(get_cache_directory() / DATABASE_FILE, timeout=60)
        self._connection.execute("PRAGMA synchronous = NORMAL")
        self._connection.execute(
            "CREATE TABLE IF NOT EXISTS entries "
            "(producer TEXT, image TEXT, value BLOB, PRIMARY KEY (producer, image))"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def list_keys(self) -> set[str]:
        query = "SELECT image FROM entries WHERE producer = ?"
        return {key for (key,) in self._connection.execute(query, (self._namespace,))}

    def get_values(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the stored values of ``keys``, omitting missing keys."""
        query = "SELECT image, value FROM entries WHERE producer = ? AND image = ?"
        values: dict[str, bytes] = {}
        for key in keys:
            values.update(self._connection.execute(query, (self._namespace, key)))
        return values

    def put_values(self, values: Mapping[str, bytes]) -> None:
        """Store ``values`` and evict the oldest entries above the quota, in one transaction."""
        if not values:
            return
        entries = ((self._namespace, key, value) for key, value in values.items())
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", entries)
            while self._get_used_bytes() > QUOTA_FRACTIONS["database"] * get_size_limit():
                if self._evict_entries(EVICTION_BATCH_SIZE) == 0:
                    break

    def clear_evictable_entries(self) -> None:
        """Delete the recomputable entries of all namespaces, and shrink the database file."""
        with self._connection:
            self._evict_entries(max_count=-1)
        self._connection.execute("VACUUM")

    def _get_used_bytes(self) -> int:
        page_count, free_page_count, page_size = (
            self._connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (page_count - free_page_count) * page_size

    def _evict_entries(self, max_count: int) -> int:
        """Delete the ``max_count`` oldest evictable entries (all for -1); return the count."""
        oldest = "SELECT rowid FROM entries WHERE producer NOT IN (?, ?) ORDER BY rowid LIMIT ?"
        query = f"DELETE FROM entries WHERE rowid IN ({oldest})"
        cursor = self._connection.execute(query, (OUTPUT_NAMESPACE, PSEUDONYM_NAMESPACE, max_count))
        return cursor.rowcount
