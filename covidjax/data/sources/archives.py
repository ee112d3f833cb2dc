"""Zip archives: checks of their members, and extraction, by default once into the cache."""

import contextlib
import io
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NoReturn

from covidjax.errors import InputError
from covidjax.runtime.progress import track_progress
from covidjax.storage import cache
from covidjax.storage.atomic_write import OS_METADATA_PATTERN
from covidjax.storage.staging import create_staging_directory

MAX_MEMBER_COUNT = 200_000  # files and directories
MAX_INDEX_BYTES = 64_000_000  # of the central directory, which lists the members
MAX_PATH_DEPTH = 32
MAX_COMPRESSION_RATIO = 100  # of the whole archive; a single mask may compress far more
MIN_RATIO_CHECK_BYTES = 50_000_000  # smaller content may have any ratio
# zipfile decompresses the other methods without a limit on memory.
COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
ENCRYPTED_FLAG = 0x1
UTF8_NAME_FLAG = 0x800
# What zipfile raises for damaged headers or data.
CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)

Members = dict[PurePosixPath, zipfile.ZipInfo]  # the files, by their relative paths


def extract_archive(archive: Path) -> Path:
    """Return a directory in the cache with the content of the zip file ``archive``.

    A single top-level directory is returned itself. Only the user can read the files, and they are
    not evicted while this process runs.

    Raises:
        InputError: If the archive is corrupt or encrypted, exceeds a limit, or has a link or a
            member outside its directory.
    """
    with open_archive(archive) as (zip_file, members):
        _check_cache_quota(members, archive)
        with cache.lock_archive_directory(cache.hash_file(archive)[:32]) as directory:
            if not directory.exists():
                write_members(zip_file, members, directory, archive)
    top_level = {path.parts[0] for path in members}
    if len(top_level) == 1 and (only_entry := directory / top_level.pop()).is_dir():
        return only_entry
    return directory


@contextlib.contextmanager
def open_archive(archive: Path) -> Iterator[tuple[zipfile.ZipFile, Members]]:
    """Yield a zip file and its checked members. Corruption, also in the block, is an InputError."""
    if not archive.is_file():
        raise InputError(f"{archive} does not exist. Check the path of the data.")
    try:
        with _IndexLimitedFile(archive) as stream, zipfile.ZipFile(stream) as zip_file:
            members = _list_members(zip_file, archive)
            _check_compression_ratio(members, archive)
            yield zip_file, members
    except InputError:
        raise
    except CORRUPTION_ERRORS as error:
        raise InputError(
            f"{archive} is corrupt or is not a zip archive ({str(error) or 'it is truncated'}). "
            "Copy or download it again."
        ) from error


def count_member_bytes(members: Members) -> int:
    """Sum the declared sizes. zipfile reads no more than those, and then verifies the CRC."""
    return sum(info.file_size for info in members.values())


class _IndexLimitedFile(io.FileIO):
    """Refuses the read of an oversized index, which zipfile would parse whole."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            _refuse_archive(self.name, f"its list of members exceeds {MAX_INDEX_BYTES:,} bytes")
        return super().read(size)


def _refuse_archive(archive: object, reason: str) -> NoReturn:
    raise InputError(
        f"Cannot extract {archive}: {reason}. If you trust it, unpack it and pass the directory."
    )


def _list_members(zip_file: zipfile.ZipFile, archive: Path) -> Members:
    """Return the files to extract, after checking every member's header."""
    count_reason = f"it has more than {MAX_MEMBER_COUNT:,} files and directories"
    if len(zip_file.infolist()) > MAX_MEMBER_COUNT:
        _refuse_archive(archive, count_reason)
    members: Members = {}
    directories: set[PurePosixPath] = set()
    for info in zip_file.infolist():
        name = _get_member_name(info)
        path = PurePosixPath(name)
        if name.endswith("/") or "__MACOSX" in path.parts:
            continue
        if problem := _find_member_problem(info, path):
            _refuse_archive(archive, f"its member {name!r} {problem}")
        if path in members:
            _refuse_archive(archive, f"it has two members named {name!r}")
        if not OS_METADATA_PATTERN.fullmatch(path.name):
            members[path] = info
        if path.parent not in directories:
            directories.update(path.parents)
        if len(members) + len(directories) - 1 > MAX_MEMBER_COUNT:  # the root is not counted
            _refuse_archive(archive, count_reason)
    if not members:
        raise InputError(f"{archive} contains no files. Check the path of the data.")
    return members


def _get_member_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & UTF8_NAME_FLAG:  # macOS writes UTF-8 names without the flag
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")  # PowerShell writes backslashes


def _find_member_problem(info: zipfile.ZipInfo, path: PurePosixPath) -> str | None:
    """Return why a member cannot be extracted, or None."""
    # On Windows, a drive in any part of a path discards the parts before it.
    has_drive = any(PureWindowsPath(part).drive for part in path.parts if ":" in part)
    if not path.parts or path.is_absolute() or ".." in path.parts or has_drive:
        return "has a path outside the archive's directory"
    if len(path.parts) > MAX_PATH_DEPTH:
        return f"is more than {MAX_PATH_DEPTH} levels deep"
    if info.header_offset < 0:
        return "has a corrupt header"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a symbolic link"
    if info.flag_bits & ENCRYPTED_FLAG:
        return "is encrypted with a password"
    if info.compress_type not in COMPRESSION_METHODS:
        return f"has compression method {info.compress_type}, and only Deflate is supported"
    return None


def _check_compression_ratio(members: Members, archive: Path) -> None:
    total_bytes = count_member_bytes(members)
    ratio = total_bytes / archive.stat().st_size
    if total_bytes > MIN_RATIO_CHECK_BYTES and ratio > MAX_COMPRESSION_RATIO:
        _refuse_archive(
            archive, f"its compression ratio is {ratio:.0f}, above {MAX_COMPRESSION_RATIO}"
        )


def _check_cache_quota(members: Members, archive: Path) -> None:
    total_bytes = count_member_bytes(members)
    max_bytes = cache.QUOTA_FRACTIONS["directories"] * cache.get_size_limit()
    if total_bytes > max_bytes:
        raise InputError(
            f"Cannot extract {archive}: its content of {total_bytes / 1e9:.3g} GB exceeds the "
            f"cache's {max_bytes / 1e9:.3g} GB for archives. Unpack it and pass the directory, or "
            "raise COVIDJAX_CACHE_GB."
        )


def write_members(
    zip_file: zipfile.ZipFile, members: Members, directory: Path, archive: Path
) -> None:
    """Create ``directory`` atomically, with private permissions instead of the archive's."""

    def open_private_file(file: str, flags: int) -> int:
        return os.open(file, flags, 0o600)

    with create_staging_directory(directory.parent) as staging_directory:
        root = staging_directory / "members"
        root.mkdir(mode=0o700)
        for path, info in track_progress(members.items(), "Extracting", len(members)):
            try:
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                # Exclusive creation detects names that the file system treats as equal.
                with (
                    zip_file.open(info) as source,
                    open(root / path, "xb", opener=open_private_file) as destination,
                ):
                    shutil.copyfileobj(source, destination)
            except OSError as error:
                _refuse_archive(archive, f"{error.strerror}, for its member {str(path)!r}")
        root.rename(directory)
