"""Atomic output writing that never overwrites files that covidjax did not write."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from covidjax.errors import InputError
from covidjax.storage.cache import OUTPUT_NAMESPACE, CacheStore, hash_file
from covidjax.storage.staging import STAGING_PREFIX, create_staging_directory, move_to_backup

# Lists the file hashes of an output directory. The hash of a single-file output is in the cache.
OUTPUT_MANIFEST = ".covidjax.json"
OS_METADATA_PATTERN = re.compile(r"\.DS_Store|Thumbs\.db|[Dd]esktop\.ini|\._.*")
# Matches the start of text that a spreadsheet would evaluate, except for signed numbers.
FORMULA_START_PATTERN = re.compile(r"^(?=[=+\-@\t\r])(?![-+]?\d+(\.\d+)?$)")


def _read_manifest(directory: Path, kind: str) -> dict[str, str]:
    """Return the file hashes recorded for an output of this ``kind``, or {} if there are none."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads((directory / OUTPUT_MANIFEST).read_text(encoding="utf-8"))[kind]
    return {}


def hash_directory(directory: Path) -> dict[str, str]:
    """Return the hash of each file below ``directory``, keyed by relative path."""
    return {name: hash_file(file) for name, file in _walk_files(directory)}


def check_output_directory(directory: str | Path, kind: str, keep_files: bool = False) -> Path:
    """Return the resolved path of ``directory`` if an output of this ``kind`` may replace it.

    With ``keep_files``, it may also contain unmodified single-file outputs.

    Raises:
        InputError: Unless it is new, empty, or an unmodified output of the same ``kind``.
    """
    path = Path(directory).expanduser().resolve()
    _check_parent_writable(path, directory)
    if not path.exists():
        return path
    if not path.is_dir():
        raise InputError(f"{directory} is a file. Specify a directory for the {kind}.")
    recorded_hashes = _read_manifest(path, kind)
    for name, file in _walk_files(path):
        if name in recorded_hashes:
            is_output = recorded_hashes[name] == hash_file(file)
        else:
            is_output = keep_files and file.is_file() and _is_recorded_output(file)
        if not is_output:
            raise InputError(
                f"Refusing to overwrite {directory}: {name} is not part of a previous {kind} "
                "or has been modified. Specify a new or empty directory."
            )
    if path == Path.cwd() or os.path.ismount(path):
        raise InputError(
            f"Cannot replace {directory}: it is the working directory or a mount point. "
            "Specify a subdirectory."
        )
    return path


@contextlib.contextmanager
def write_directory_atomically(
    directory: str | Path, kind: str, keep_files: bool = False
) -> Iterator[Path]:
    """Yield an empty staging directory, which replaces ``directory`` if the block succeeds.

    With ``keep_files``, the single-file outputs in ``directory`` stay in it.
    """
    path = check_output_directory(directory, kind, keep_files)
    with create_staging_directory(path.parent) as staging_directory:
        staging_path = staging_directory / "output"
        staging_path.mkdir()
        yield staging_path
        manifest = json.dumps({kind: hash_directory(staging_path)}, indent=1)
        (staging_path / OUTPUT_MANIFEST).write_text(manifest, encoding="utf-8")
        with _preserve_output_on_conflict(staging_path, path):
            # Check again: the destination may have changed while the block ran.
            if check_output_directory(directory, kind, keep_files).exists():
                _copy_file_outputs(path, kind, staging_path)
                move_to_backup(path, staging_directory)
        staging_path.rename(path)


def check_output_file(file: str | Path, suffix: str) -> Path:
    """Return the resolved path of ``file`` if an output may replace it.

    Raises:
        InputError: Unless it ends in ``suffix`` and is new, empty, or an unmodified output.
    """
    path = Path(file).expanduser().resolve()
    if path.suffix.lower() != suffix:
        raise InputError(f"The output file name must end in {suffix}, got {file}.")
    _check_parent_writable(path, file)
    if path.is_dir() or (path.exists() and path.stat().st_size and not _is_recorded_output(path)):
        raise InputError(
            f"Refusing to overwrite {file}: it was not written by covidjax or has been modified. "
            "Specify a new file."
        )
    return path


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path to write to, which replaces ``path`` if the block succeeds."""
    with (
        create_staging_directory(path.parent) as staging_directory,
        CacheStore(OUTPUT_NAMESPACE) as store,
    ):
        staging_path = staging_directory / path.name
        yield staging_path
        store.put_values({hash_file(staging_path): b""})
        with _preserve_output_on_conflict(staging_path, path):
            staging_path.replace(path)


def write_csv(table: pd.DataFrame, destination: Path | IO[str]) -> None:
    """Write ``table`` as CSV, prefixing formula-like text with an apostrophe (CSV injection)."""

    def escape_formula(cell: object) -> object:
        return FORMULA_START_PATTERN.sub("'", cell) if isinstance(cell, str) else cell

    escaped_table = table.map(escape_formula).rename(columns=escape_formula)
    escaped_table.to_csv(destination, index=False, float_format="%.7g", lineterminator="\n")


def write_npz(features: np.ndarray, rows: pd.DataFrame, destination: Path) -> None:
    """Write a feature table: ``features``, and each column of ``rows`` as an array of strings."""
    columns = {name: rows[name].to_numpy(str) for name in rows}
    with destination.open("wb") as stream:
        np.savez(stream, allow_pickle=False, features=features, **columns)


def _is_recorded_output(file: Path) -> bool:
    with CacheStore(OUTPUT_NAMESPACE) as store:
        return bool(store.get_values([hash_file(file)]))


def _copy_file_outputs(directory: Path, kind: str, destination: Path) -> None:
    """Copy the files of ``directory`` that are not part of its output of this ``kind``."""
    recorded_hashes = _read_manifest(directory, kind)
    for name, file in _walk_files(directory):
        if name not in recorded_hashes:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, destination / name, follow_symlinks=False)


def _walk_files(directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield each file's relative name and path, except for the manifest and temporary files."""
    for file in directory.rglob("*"):
        if file == directory / OUTPUT_MANIFEST or OS_METADATA_PATTERN.fullmatch(file.name):
            continue
        name = file.relative_to(directory).as_posix()
        if STAGING_PREFIX not in name and (file.is_symlink() or not file.is_dir()):
            yield name, file


def _check_parent_writable(path: Path, display_path: str | Path) -> None:
    """Raise ``InputError`` unless the nearest existing ancestor is a writable directory."""
    parent = next((parent for parent in path.parents if parent.exists()), path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {display_path}: {parent} is not a writable directory.")


@contextlib.contextmanager
def _preserve_output_on_conflict(staging_path: Path, path: Path) -> Iterator[None]:
    """Move ``staging_path`` to ``path`` plus a random suffix if ``path`` cannot be replaced.

    On Windows, for example, a file that is open in a spreadsheet program is locked.
    """
    try:
        yield
    except (OSError, InputError) as error:
        fallback_path = staging_path.rename(path.with_stem(f"{path.stem}-{secrets.token_hex(3)}"))
        raise InputError(f"The output is in {fallback_path} instead. {error}") from error
