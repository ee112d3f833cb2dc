"""Readers of feature tables: ``.npz`` files, sheets, and B-DDLN's pair of ``.mat`` files."""

import dataclasses
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from covidjax.data.dataset import FOLD_COLUMN, FeatureTable
from covidjax.data.patient_ids import list_patient_id_notes
from covidjax.data.sources.feature_columns import pyradiomics
from covidjax.data.sources.feature_columns.leakage import IDENTIFIER, LeakageDetector
from covidjax.data.sources.feature_columns.number_parsing import is_text_column, parse_columns
from covidjax.data.sources.feature_columns.selection import (
    check_feature_names,
    convert_features,
    format_column_note,
    make_positional_names,
)
from covidjax.data.sources.manifest import COLUMN_NAMES, standardize_column_names
from covidjax.data.sources.manifest_validation import validate_manifest
from covidjax.errors import InputError, format_list

logger = logging.getLogger(__name__)

MAT_FILES = {"train": "training_set.mat", "test": "testing_set.mat"}
MAT_LABELS = {0: "normal", 1: "COVID"}
NPZ_ALIASES = {"X": "features", "y": "label", "groups": "patient"}
LEARNED_FROM_COLUMN = "learned_from"  # marks the rows that the extractor was trained on
DUPLICATE_GROUP_COLUMN = "copy_set"  # equal for duplicates of one image
RESERVED_COLUMNS = (*COLUMN_NAMES, LEARNED_FROM_COLUMN, DUPLICATE_GROUP_COLUMN)
ZERO_PADDED_PATTERN = r"0\d+"


def read_npz_table(path: Path) -> FeatureTable:
    """Read the array ``features``, and any standard columns such as ``label`` and ``patient``."""
    try:
        with np.load(path) as file:
            stored = {NPZ_ALIASES.get(name, name): file[name] for name in file}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not an .npz file of plain arrays. Save text with .astype(str)."
        ) from error
    arrays = dict(zip(standardize_column_names(list(stored), path), stored.values(), strict=True))
    features = arrays.get("features")
    if features is None or features.ndim != 2 or features.dtype.kind not in "biuf":
        actual = "none" if features is None else f"{features.dtype} of shape {features.shape}"
        raise InputError(
            f"{path} needs an array 'features' of numbers, with one row per sample; got {actual}."
        )
    row_count = len(features)
    rows = pd.DataFrame(index=range(row_count))
    for name in (*RESERVED_COLUMNS, FOLD_COLUMN):
        if name not in arrays:
            continue
        if arrays[name].shape not in [(row_count,), (row_count, 1)]:
            raise InputError(
                f"In {path}, {name!r} needs one value for each of {row_count} rows, "
                f"got shape {arrays[name].shape}."
            )
        rows[name] = pd.Series(arrays[name].ravel()).convert_dtypes().astype("string").fillna("")
    rows = validate_manifest(rows, path)
    if DUPLICATE_GROUP_COLUMN not in rows:
        return build_matrix_table(path, rows, features)
    # `embed` wrote the file, so every column is a feature.
    group_ids = pd.factorize(rows.pop(DUPLICATE_GROUP_COLUMN))[0]
    return dataclasses.replace(_build_table(path, rows, features), duplicate_group_ids=group_ids)


def read_mat_pair(directory: Path) -> FeatureTable:
    """Read the B-DDLN authors' two files, whose first column is 1 for COVID and 0 for normal."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    tables = []
    matrices = []
    for split, name in MAT_FILES.items():
        file = directory / name
        if not file.is_file():
            raise InputError(f"{file} does not exist. Both files of the pair are needed.")
        try:
            matrix = loadmat(file)[file.stem]
        except (OSError, KeyError, ValueError, NotImplementedError, MatReadError) as error:
            raise InputError(
                f"Cannot read the matrix {file.stem!r} from {file}: {error}. Download it again."
            ) from error
        labels = pd.Series(matrix[:, 0]).map(MAT_LABELS).fillna("")
        tables.append(pd.DataFrame({"label": labels, "split": split}))
        matrices.append(matrix[:, 1:])
    rows = validate_manifest(pd.concat(tables, ignore_index=True), directory)
    return _build_table(directory, rows, np.concatenate(matrices))


def parse_feature_sheet(
    path: Path, sheet: pd.DataFrame, feature_names: Sequence[str] = ()
) -> FeatureTable:
    """Parse the columns ``feature_names``; by default, the numeric ones that do not leak the label.

    The other columns stay in ``rows``, as text.
    """
    delimiter = sheet.attrs.get("delimiter")
    notes: list[str] = []
    sheet = validate_manifest(sheet, path)
    candidates = sheet.drop(columns=[*RESERVED_COLUMNS, pyradiomics.ERROR_COLUMN], errors="ignore")
    columns = parse_columns(candidates, delimiter)
    names = tuple(feature_names)
    if names:
        check_feature_names(names, columns)
        if unused := [n for n in columns if n not in names and np.isfinite(columns[n]).any()]:
            notes.append(format_column_note("Not among the model's features", unused))
    else:
        detector = LeakageDetector(sheet)
        reasons = {n: _classify_cells(candidates[n], v, detector) for n, v in columns.items()}
        names, exclusion_notes = _apply_exclusions(path, reasons)
        notes += exclusion_notes
    logger.info("Feature columns: %s.", format_list(names, 5))
    features = np.column_stack([columns[name] for name in names])
    return _build_table(path, sheet.drop(columns=list(names)), features, names, notes)


def _classify_cells(cells: pd.Series, numbers: np.ndarray, detector: LeakageDetector) -> str | None:
    """Return why a sheet's column is not a feature, or None if it is one."""
    name = str(cells.name)
    if pyradiomics.is_diagnostics_name(name):
        return "pyradiomics' diagnostics"
    if is_text_column(cells, numbers):
        return "text"
    if cells.iloc[0].isdigit() and cells.str.fullmatch(ZERO_PADDED_PATTERN).any():
        return IDENTIFIER
    return detector.classify_column(name, numbers)


def _apply_exclusions(
    path: Path, reasons: dict[str, str | None]
) -> tuple[tuple[str, ...], list[str]]:
    """Return the names that have no reason for exclusion, and a note for each reason."""
    names_by_reason: dict[str | None, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    feature_names = tuple(names_by_reason.pop(None, ()))
    notes = [
        format_column_note(f"Not used as features, as {reason}", names)
        for reason, names in names_by_reason.items()
    ]
    if not feature_names:
        problem = f"{path} has neither a 'path' column nor columns of features."
        remedy = "Select the path column with `columns={'path': NAME}`, or add features."
        raise InputError(" ".join([problem, *notes, remedy]))
    return feature_names, notes


def build_matrix_table(path: Path, rows: pd.DataFrame, matrix: np.ndarray) -> FeatureTable:
    """Move the identifiers and label copies of an unnamed ``matrix`` into ``rows``."""
    columns = dict(zip(make_positional_names(matrix.shape[1]), matrix.T, strict=True))
    detector = LeakageDetector(rows)
    reasons = {name: detector.classify_column(name, values) for name, values in columns.items()}
    if not any(reasons.values()):
        return _build_table(path, rows, matrix)
    names, notes = _apply_exclusions(path, reasons)
    excluded = {n: v.astype(np.float64).astype(str) for n, v in columns.items() if reasons[n]}
    features = np.column_stack([columns[name] for name in names])
    return _build_table(path, rows.assign(**excluded), features, names, notes)


def _build_table(
    path: Path,
    rows: pd.DataFrame,
    matrix: np.ndarray,
    feature_names: tuple[str, ...] = (),
    notes: Sequence[str] = (),
) -> FeatureTable:
    """Combine a result of ``validate_manifest`` with its (rows, feature_count) ``matrix``."""
    features = convert_features(matrix, feature_names, rows.index, path)
    if "path" not in rows:
        rows = rows.assign(path=[f"{path.name}:{number}" for number in rows.index])
    return FeatureTable(
        rows.reset_index(drop=True),
        path.parent,
        features=features,
        feature_names=feature_names,
        notes=(*notes, *list_patient_id_notes(rows)),
    )
