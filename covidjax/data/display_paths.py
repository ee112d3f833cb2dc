"""The paths that outputs show for files whose paths on disk cannot be shown.

Those are the members of an archive, which are in the cache, and names that are not UTF-8. Sources
index the paths on disk. Afterwards ``rows`` gets the paths to show, and ``disk_paths`` the others.
"""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset, ScanDataset
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sources.archives import extract_archive
from covidjax.errors import InputError
from covidjax.storage.cache import get_archives_directory
from covidjax.storage.path_text import SURROGATE_PATTERN, escape_surrogates

PATH_COLUMNS = ("path", "mask")


def load_with_escaped_names(load: Callable[[], Dataset]) -> Dataset:
    """Return ``load()``, with escapes for the bytes of file names that are not UTF-8."""
    try:
        data = load()
    except UnicodeEncodeError:
        # pandas' default string storage rejects surrogates. The option is global to the process,
        # so it is set only if needed.
        with pd.option_context("mode.string_storage", "python"):
            data = load()
    if not any(map(SURROGATE_PATTERN.search, _list_paths(data))):
        return data
    return _replace_text(_rename_files(data, escape_surrogates, data.root), escape_surrogates)


def is_archive(path: Path) -> bool:
    """Return True for a zip file, except a compressed sheet, whose scans are outside it."""
    return path.suffix.lower() == ".zip" and not (path.is_dir() or is_sheet(path))


def load_archive(archive: Path, load: Callable[[Path], Dataset]) -> Dataset:
    """Return ``load`` of the archive's directory, with paths of the form ``archive.zip/member``."""
    directory = extract_archive(archive)
    member_root = directory if directory.parent == get_archives_directory() else directory.parent

    def hide_cache_path(text: str) -> str:
        for spelling in (str(member_root), member_root.as_posix()):
            text = text.replace(spelling, escape_surrogates(archive.as_posix()))
        return text

    try:
        data = load(directory)
    except InputError as error:
        raise InputError(hide_cache_path(str(error))) from None

    def get_member_path(path: str) -> str:
        return hide_cache_path(Path(os.path.normpath(data.root / path)).as_posix())

    renamed = _rename_files(data, get_member_path, Path())
    return dataclasses.replace(_replace_text(renamed, hide_cache_path), name=archive.name)


def _list_paths(data: Dataset) -> list[str]:
    return [path for name in PATH_COLUMNS for path in list(data.rows.get(name, ())) if path]


def _rename_files(data: Dataset, rename: Callable[[str], str], root: Path) -> Dataset:
    """Show each scan and mask as ``rename(path)`` below ``root``, and read it from where it is."""
    if not isinstance(data, ScanDataset):
        return data
    new_paths = {path: rename(path) for path in _list_paths(data)}
    disk_paths: dict[Path, Path] = {}
    for path, new_path in new_paths.items():
        file = data.get_file(path)
        if os.path.normpath(disk_paths.setdefault(root / new_path, file)) != os.path.normpath(file):
            raise InputError(f"Two files would both be shown as {new_path}. Rename one.")
    columns = {
        name: [new_paths.get(path, "") for path in data.rows[name]]
        for name in data.rows.columns.intersection(PATH_COLUMNS)
    }
    series_files = data.series_files
    if series_files is not None and root != data.root:
        series_files = np.fromiter((scan.series_files for scan in data.scans), object, len(data))
    rows = data.rows.assign(**columns)
    return dataclasses.replace(
        data, rows=rows, root=root, disk_paths=disk_paths, series_files=series_files
    )


def _replace_text(data: Dataset, replace: Callable[[str], str]) -> Dataset:
    """Apply ``replace`` to the notes and the cells, since labels and patients come from paths."""
    rows = data.rows.astype(object).map(lambda c: replace(c) if isinstance(c, str) else c)
    return dataclasses.replace(data, rows=rows, notes=tuple(map(replace, data.notes)))
