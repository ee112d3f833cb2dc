"""Dispatch from a path, or the name of a public dataset, to the reader for its kind of data."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from covidjax.data.dataset import Dataset
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets.conversion import convert_cells_to_dataset
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sheets.discovery import find_manifest, find_sheet, has_image_directory
from covidjax.data.sheets.row_selection import select_samples
from covidjax.data.sources import catalog, feature_table
from covidjax.data.sources.class_directories import index_class_directories
from covidjax.data.sources.manifest import read_cells
from covidjax.data.sources.scan_index import build_scan_index
from covidjax.errors import InputError


def to_path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "The data must be a path, a DataFrame or a Dataset, got a "
            f"{type(source).__name__}. Give arrays their labels with Dataset.from_arrays."
        )
    return Path(source).expanduser()


def resolve_source(source: object) -> Path:
    """Return the path ``source`` if it exists, or else the cached public dataset of that name."""
    path = to_path(source)
    name = str(source)
    if path.exists():
        return path
    if name in catalog.CATALOG:
        from covidjax.data.sources.public_datasets import find_public_dataset

        return find_public_dataset(name)
    if name.startswith("tfds:"):
        from covidjax.data.sources.tfds_store import find_tfds_dataset

        return find_tfds_dataset(name)
    return path


def is_flat_directory(path: Path, options: ReadOptions) -> bool:
    """Return True for a directory that has neither subdirectories nor a sheet to use."""
    has_subdirectories = any(entry.is_dir() for entry in path.glob("[!.]*"))
    return (
        path.is_dir()
        and not has_subdirectories
        and not (find_manifest(path) or _find_requested_sheet(path, options))
    )


def _has_mat_files(directory: Path) -> bool:
    return any((directory / name).is_file() for name in feature_table.MAT_FILES.values())


def _find_requested_sheet(path: Path, options: ReadOptions) -> Path | None:
    """Return the sheet of an unlabeled directory, which is used only if an option refers to it."""
    is_requested = options.columns or options.image_directory or options.where or options.label_map
    return find_sheet(path, options) if is_requested and path.is_dir() else None


def reject_sheet_options(source: object, options: ReadOptions) -> None:
    if options.columns or options.image_directory:
        parameter = "`columns`" if options.columns else "`image_directory`"
        raise InputError(
            f"{parameter} applies only to a manifest, but {source} is not one. Omit it."
        )


def load_table(path: Path, options: ReadOptions, feature_names: Sequence[str]) -> Dataset | None:
    """Load an unlabeled manifest or feature table. Return None for any other path."""
    if not _has_mat_files(path):
        path = _find_requested_sheet(path, options) or path
    if not (is_sheet(path) or path.suffix.lower() in (".npz", ".mat") or _has_mat_files(path)):
        return None
    data = load_path(path, options, labelled=False, feature_names=feature_names)
    return data if path.is_absolute() else make_root_relative(data)


def make_root_relative(data: Dataset) -> Dataset:
    """Express a root in the working directory relatively, so that outputs have relative paths."""
    if data.root.is_relative_to(Path.cwd()):
        return dataclasses.replace(data, root=data.root.relative_to(Path.cwd()))
    return data


def load_path(
    path: Path,
    options: ReadOptions,
    *,
    labelled: bool = True,
    feature_names: Sequence[str] = (),
    requires_classes: bool = True,
) -> Dataset:
    """Dispatch on the type of ``path``.

    Args:
        path: A directory, a sheet or a binary feature table.
        options: How to read it.
        labelled: If false, a sheet's labels and splits are discarded, as for a prediction.
        feature_names: If given, a sheet is a feature table with these columns.
        requires_classes: If false, a directory need not have class directories.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path of the data.")
    sheet_path: Path | None = path
    if path.is_dir():
        sheet_path = find_manifest(path) if _has_mat_files(path) else find_sheet(path, options)
    if sheet_path is None or not is_sheet(sheet_path):
        reject_sheet_options(path, options)
        return select_samples(_load_without_sheet(path, labelled, requires_classes), options)
    cells = read_cells(sheet_path, feature_names, options.columns)
    is_discovered = path.is_dir() and sheet_path != find_manifest(path)
    expects_scans = is_discovered and has_image_directory(path)
    data = convert_cells_to_dataset(
        cells, sheet_path, options, labelled, feature_names, expects_scans
    )
    if is_discovered:
        note = f"The samples are those in {sheet_path.name}."
        return dataclasses.replace(data, notes=(note, *data.notes))
    return data


def _load_without_sheet(path: Path, labelled: bool, requires_classes: bool) -> Dataset:
    """Load class directories or a binary feature table."""
    if path.is_dir():
        if _has_mat_files(path):
            return feature_table.read_mat_pair(path)
        rows, notes = index_class_directories(path, requires_classes)
        return build_scan_index(rows, path.absolute(), is_discovered=True, notes=notes)
    if path.suffix.lower() == ".npz":
        return feature_table.read_npz_table(path)
    if path.name in feature_table.MAT_FILES.values():
        table = feature_table.read_mat_pair(path.parent)
        is_test_file = path.name == feature_table.MAT_FILES["test"]
        return table if labelled else table.subset(table.in_split("test") == is_test_file)
    raise InputError(
        "The data must be a directory, a .csv, .xlsx, .npz or .zip file, or B-DDLN's "
        f"training_set.mat; got {path}."
    )
