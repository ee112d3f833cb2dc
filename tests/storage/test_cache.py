import sqlite3
import subprocess
import sys

import pytest

from covidjax.storage import cache
from covidjax.storage.source_hash import hash_source

WRITER_PRELUDE = """
import os, sys
from covidjax.cli import runner
from covidjax.storage.cache import CacheStore

def write_entries(start, stop):
    with CacheStore("numbers") as store:
        for number in range(start, stop):
            store.put_values({str(number): bytes([number % 256]) * 20_000})
"""
pytestmark = pytest.mark.usefixtures("empty_cache")


def start_writer(code):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER_PRELUDE + code], stderr=subprocess.PIPE, text=True
    )


def read_verified_keys():
    """Check the integrity of the database and of each value, and return the sorted keys."""
    with sqlite3.connect(cache.get_cache_directory() / cache.DATABASE_FILE) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    with cache.CacheStore("numbers") as store:
        entries = {int(key): value for key, value in store.get_values(store.list_keys()).items()}
    assert all(value == bytes([number % 256]) * 20_000 for number, value in entries.items())
    return sorted(entries)


def test_cache_supports_concurrent_writers():
    writers = [start_writer("write_entries(0, 150)"), start_writer("write_entries(50, 200)")]
    assert [writer.communicate()[1] for writer in writers] == ["", ""]
    assert read_verified_keys() == list(range(200))


def test_killed_writer_loses_only_uncommitted_entries():
    writer = start_writer("""
write_entries(0, 5)
CacheStore._get_used_bytes = lambda _: os._exit(9)  # after inserts that overflow the page cache
CacheStore("numbers").put_values({str(number): b"torn" * 5000 for number in range(500)})
""")
    writer.communicate()
    assert writer.returncode == 9
    assert read_verified_keys() == list(range(5))


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
def test_full_disk_reports_error_and_preserves_entries():
    writer = start_writer("""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
runner.run_program(lambda: write_entries(0, 100))
""")
    assert writer.communicate()[1].startswith("Error: the cache failed")
    assert 5 < len(read_verified_keys()) < 15


def test_eviction_and_clear_preserve_persistent_entries(monkeypatch, empty_cache, run_module):
    monkeypatch.setenv("COVIDJAX_CACHE_GB", "0.002")
    with cache.CacheStore(cache.PSEUDONYM_NAMESPACE) as store:
        store.put_values({"secret": b"1"})
    start_writer("write_entries(0, 200)").communicate()
    remaining_keys = read_verified_keys()
    assert remaining_keys == list(range(200 - len(remaining_keys), 200))
    assert 20 < len(remaining_keys) <= 50
    for name in "abc":
        with cache.lock_run_directory(name * 32) as directory:
            (directory / "weights").write_bytes(bytes(400_000))
    assert sorted(file.parent.name[0] for file in empty_cache.glob("runs/*/weights")) == ["b", "c"]
    assert cache.get_cache_size() <= cache.get_size_limit()

    user_file = empty_cache / "runs/notes.txt"
    user_file.touch()
    with cache.lock_run_directory("c" * 32):
        run_module("covidjax", "cache", "--clear")
    assert [file.parent.name[0] for file in empty_cache.glob("runs/*/weights")] == ["c"]
    assert user_file.exists()
    assert read_verified_keys() == []
    with cache.CacheStore(cache.PSEUDONYM_NAMESPACE) as store:
        assert store.list_keys() == {"secret"}


def test_source_hash_depends_only_on_code(tmp_path, monkeypatch):
    sources = {
        "original/layer.py": "from a import b\ndef f():\n    return b + 1\n",
        "moved/inner/block.py": 'from c import b\ndef f():\n    "Add."\n    return b + 1  # x\n',
        "changed/layer.py": "from a import b\ndef f():\n    return b + 2\n",
        "empty/notes.txt": "",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert hash_source("original") == hash_source("moved") == hash_source("original.layer")
    assert hash_source("original") != hash_source("changed")
    for names in (["original", "original.gone"], ["empty"], []):
        with pytest.raises(ModuleNotFoundError):
            hash_source(*names)


def test_compilation_cache_recovers_from_interrupted_write(empty_cache, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    directory = empty_cache / "compilations"
    directory.mkdir(parents=True)
    (directory / "jit_interrupted-0-cache").touch()
    writer = start_writer("""
runner.configure_compilation_cache()
import jax
jax.jit(lambda x: x + 1)(1)
""")
    assert writer.communicate()[1] == ""
    assert [file.name[:11] for file in directory.glob("*-cache")] == ["jit__lambda"]
