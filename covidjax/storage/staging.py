"""Temporary directories that a later process removes if their owner was killed.

The owner holds a file lock, which the operating system releases however the process ends.
"""

import contextlib
import os
import platform
import shutil
import signal
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

STAGING_PREFIX = ".covidjax-staging-"
CONTENT_DIRECTORY = "content"  # exists only while the lock is held, unless the owner was killed
# A file system's locks may not reach other hosts, so their directories get this much time.
MAX_AGE_SECONDS = 24 * 3600
_BACKUP_DIRECTORY = "backup"
_LOCK_FILE = "lock"
_HOST_PREFIX = f"{STAGING_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"
_TERMINATION_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield ``create_locked_directory(parent)``, which SIGTERM and SIGHUP also remove."""
    with _exit_on_termination_signals(), create_locked_directory(parent) as directory:
        yield directory


@contextlib.contextmanager
def create_locked_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty temporary directory below ``parent`` that other users cannot read."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_stale_directories(parent)
    directory = Path(tempfile.mkdtemp(prefix=_HOST_PREFIX, dir=parent))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        with contextlib.suppress(OSError, NotImplementedError):  # a file system without locks
            stack.enter_context(_make_lock(directory))
        stack.callback(_remove_content, directory)
        (directory / CONTENT_DIRECTORY).mkdir()
        yield directory / CONTENT_DIRECTORY


def move_to_backup(path: Path, staging_directory: Path) -> None:
    """Move ``path`` into the staging directory beside it. Cleanup restores it unless replaced."""
    (staging_directory / _BACKUP_DIRECTORY).mkdir()
    path.rename(staging_directory / _BACKUP_DIRECTORY / path.name)


def remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories in ``parent`` whose owners were killed."""
    for directory in parent.glob(f"{STAGING_PREFIX}*"):
        with contextlib.suppress(OSError, NotImplementedError):  # in use, or already removed
            if _may_be_stale(directory):
                with _make_lock(directory).acquire(blocking=False):
                    _remove_content(directory)
                shutil.rmtree(directory)


def _may_be_stale(directory: Path) -> bool:
    """Return whether a free lock proves that the owner of ``directory`` has ended."""
    status = directory.lstat()
    if directory.is_symlink() or (sys.platform != "win32" and status.st_uid != os.getuid()):
        return False
    was_locked = (directory / CONTENT_DIRECTORY).exists()
    is_local = directory.name.startswith(_HOST_PREFIX)
    return (was_locked and is_local) or time.time() - status.st_mtime > MAX_AGE_SECONDS


def _make_lock(directory: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(directory / _LOCK_FILE, thread_local=False)


def _remove_content(directory: Path) -> None:
    for backup in (directory / CONTENT_DIRECTORY / _BACKUP_DIRECTORY).glob("*"):
        if not (directory.parent / backup.name).exists():
            backup.rename(directory.parent / backup.name)
    shutil.rmtree(directory / CONTENT_DIRECTORY, ignore_errors=True)


@contextlib.contextmanager
def _exit_on_termination_signals() -> Iterator[None]:
    """Raise ``SystemExit`` on signals that would end the process without running ``finally``."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in _TERMINATION_SIGNALS:
            if is_main_thread and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
