"""Cleanup of staging directories after their owner is killed."""

import os
import signal
import subprocess
import sys

import pytest

from covidjax.storage import staging
from covidjax.storage.atomic_write import write_directory_atomically

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
WRITER = """
import pathlib, sys
from covidjax.storage.staging import create_staging_directory, move_to_backup
parent = pathlib.Path(sys.argv[1])
with create_staging_directory(parent) as directory:
    (directory / "partial").touch()
    if (parent / "previous").exists():
        move_to_backup(parent / "previous", directory)
    print(flush=True)
    sys.stdin.read()
"""


def start_writer(parent):
    """Return a process that blocks while it owns a staging directory in ``parent``."""
    arguments = [sys.executable, "-c", WRITER, parent]
    writer = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def write_output(directory):
    with write_directory_atomically(directory, "report") as staging_directory:
        (staging_directory / "a.txt").touch()


def test_sigterm_removes_staging_directory(tmp_path):
    with start_writer(tmp_path) as writer:
        writer.terminate()
        assert writer.wait() == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_next_write_removes_only_directories_of_killed_processes(tmp_path):
    with start_writer(tmp_path) as writer:
        write_output(tmp_path / "first")
        assert len(list(tmp_path.glob(".*/*/partial"))) == 1
        writer.kill()
    write_output(tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_cleanup_restores_output_of_interrupted_replacement(tmp_path):
    write_output(tmp_path / "previous")
    with start_writer(tmp_path) as writer:
        writer.kill()
    assert not (tmp_path / "previous").exists()
    write_output(tmp_path / "other")
    assert (tmp_path / "previous/a.txt").exists()


def test_directory_of_another_host_is_removed_only_when_old(tmp_path):
    directory = tmp_path / f"{staging.STAGING_PREFIX}otherhost-1"
    (directory / staging.CONTENT_DIRECTORY).mkdir(parents=True)
    staging.remove_stale_directories(tmp_path)
    assert directory.exists()
    os.utime(directory, (0, 0))
    staging.remove_stale_directories(tmp_path)
    assert not directory.exists()
