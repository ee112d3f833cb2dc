"""Extraction of zip archives into the cache."""

import os
import shutil
import stat
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from covidjax import InputError
from covidjax.data.sources import archives
from covidjax.data.sources.archives import extract_archive
from covidjax.storage import cache

pytestmark = pytest.mark.usefixtures("empty_cache")
# Offsets of fields in an entry of the central directory.
FLAGS_OFFSET = 8
FILE_SIZE_OFFSET = 24


def write_archive(file, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def overwrite_header_field(file, offset, value):
    content = bytearray(file.read_bytes())
    start = content.index(b"PK\x01\x02") + offset
    content[start : start + len(value)] = value
    file.write_bytes(content)


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def assert_refused(file, message):
    with pytest.raises(InputError, match=message):
        extract_archive(file)
    assert not [path for path in file.parent.rglob("*.png") if path.is_file()]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/1.png", "b/2.png"], ["a/1.png", "b/2.png"]),
        (["1.png"], ["1.png"]),
        (["/", "top/", "top/a/1.png", "__MACOSX/top/._1.png", ".DS_Store"], ["a/1.png"]),
        (["top\\a\\", "top\\a\\1.png", "./top/é.png"], ["a/1.png", "é.png"]),
    ],
)
def test_single_top_level_directory_is_unwrapped(tmp_path, names, expected):
    file = write_archive(tmp_path / "a.zip", dict.fromkeys(names, b"x"))
    assert read_tree(extract_archive(file)) == dict.fromkeys(expected, b"x")


@pytest.mark.parametrize("stored_name", ["ü.png".encode(), "ü.png".encode("cp437")])
def test_name_without_utf8_flag_is_decoded(tmp_path, stored_name):
    placeholder = "Z" * len(stored_name)
    file = write_archive(tmp_path / "a.zip", {placeholder: b"x"})
    file.write_bytes(file.read_bytes().replace(placeholder.encode(), stored_name))
    assert read_tree(extract_archive(file)) == {"ü.png": b"x"}


def test_archive_is_extracted_once_per_content(tmp_path):
    file = write_archive(tmp_path / "a.zip", {"1.png": b"old"})
    directory = extract_archive(file)
    inode = (directory / "1.png").stat().st_ino
    assert extract_archive(shutil.copy(file, tmp_path / "copy.zip")) == directory
    assert (directory / "1.png").stat().st_ino == inode
    assert read_tree(extract_archive(write_archive(file, {"1.png": b"new"}))) == {"1.png": b"new"}


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX permissions")
def test_extracted_files_are_private_in_public_cache(tmp_path, empty_cache):
    empty_cache.mkdir(mode=0o755)
    info = zipfile.ZipInfo("1.png")
    info.external_attr = 0o104777 << 16
    directory = extract_archive(write_archive(tmp_path / "a.zip", {info: b"x"}))
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert stat.S_IMODE((directory / "1.png").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["../1.png", "a/../../1.png", "..\\1.png", "a/C:/1.png", None])
def test_member_outside_directory_is_refused(tmp_path, name):
    members = {"0.png": b"x", name or f"{tmp_path}/1.png": b"x"}
    assert_refused(write_archive(tmp_path / "a.zip", members), "outside the archive's directory")


def test_link_is_refused(tmp_path):
    info = zipfile.ZipInfo("1.png")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert_refused(write_archive(tmp_path / "a.zip", {info: str(tmp_path)}), "symbolic link")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "./1.png"], "two members named"),
        (["1.png", "1.png/2.png"], "for its member '1.png/2.png'"),
        (["a/" * 40 + "1.png"], "levels deep"),
        (["empty/"], "contains no files"),
    ],
)
def test_invalid_member_names_are_refused(tmp_path, names, message):
    assert_refused(write_archive(tmp_path / "a.zip", dict.fromkeys(names, b"x")), message)


def test_encrypted_or_unsupported_member_is_refused(tmp_path):
    file = write_archive(tmp_path / "a.zip", {"1.png": b"x"}, zipfile.ZIP_BZIP2)
    assert_refused(file, "compression method 12")
    overwrite_header_field(file, FLAGS_OFFSET, b"\x01")
    assert_refused(file, "encrypted with a password")


def test_corrupt_archive_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    file = write_archive(tmp_path / "a.zip", {"1.png": b"x", "2.png": rng.bytes(5000)})
    content = file.read_bytes()
    for damaged in (b"", b"<html>", content[:2500], content[:2500] + b"????" + content[2504:]):
        file.write_bytes(damaged)
        assert_refused(file, r"a\.zip is corrupt")


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_MEMBER_COUNT": 1}, "more than 1 files"),
        ({"MAX_MEMBER_COUNT": 3}, "more than 3 files and directories"),
        ({"MAX_INDEX_BYTES": 100}, "list of members exceeds"),
        ({"MIN_RATIO_CHECK_BYTES": 1000}, "compression ratio"),
    ],
)
def test_archive_above_limit_is_refused(tmp_path, monkeypatch, limits, message):
    file = write_archive(tmp_path / "a.zip", {"a/1.png": bytes(10**6), "b/2.png": b"x"})
    for name, value in limits.items():
        monkeypatch.setattr(archives, name, value)
    assert_refused(file, message)


def test_size_limit_holds_if_header_understates_size(tmp_path, monkeypatch):
    monkeypatch.setenv("COVIDJAX_CACHE_GB", "0.001")
    file = write_archive(tmp_path / "a.zip", {"1.png": bytes(10**7)})
    assert_refused(file, "raise COVIDJAX_CACHE_GB")
    overwrite_header_field(file, FILE_SIZE_OFFSET, struct.pack("<I", 100))
    assert_refused(file, "corrupt")


def test_cache_evicts_unused_archives_and_clears_all(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setenv("COVIDJAX_CACHE_GB", "0.002")  # room for two archives
    files = [write_archive(tmp_path / f"{n}.zip", {f"{n}.png": bytes(400_000)}) for n in range(3)]
    os.utime(extract_archive(files[0]), (0, 0))  # the oldest, but this process uses it
    code = (
        "import pathlib, sys; from covidjax.data.sources.archives import extract_archive; "
        "extract_archive(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", code, files[1]], check=True)
    extract_archive(files[2])
    assert sorted(file.name for file in empty_cache.rglob("*.png")) == ["0.png", "2.png"]
    assert cache.get_cache_size() == 800_000
    cache.clear_cache()
    assert not list(empty_cache.rglob("*.png"))
