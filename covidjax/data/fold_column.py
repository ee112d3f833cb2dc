"""Folds as a column of a manifest: reading the user's folds, and listing an evaluation's."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from covidjax.data.dataset import FOLD_COLUMN, Dataset, FeatureTable
from covidjax.data.labels import normalize_column_name
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sources.manifest import read_sheet
from covidjax.data.sources.manifest_validation import canonicalize_values
from covidjax.data.splits import Fold
from covidjax.errors import InputError, format_list
from covidjax.storage.atomic_write import FORMULA_START_PATTERN

MAX_FOLD_COUNT = 1000


def attach_fold_column(data: Dataset, fold_column: str | Path) -> Dataset:
    """Return ``data`` with its folds in the column ``fold``.

    ``fold_column`` is the name of one of its columns, or a sheet with ``path`` and ``fold``.
    """
    if is_sheet(Path(fold_column)) and Path(fold_column).expanduser().is_file():
        cells = _read_fold_sheet(data, Path(fold_column).expanduser())
    else:
        data, cells = _find_fold_cells(data, str(fold_column))
    return dataclasses.replace(data, rows=data.rows.assign(fold=canonicalize_values(cells)))


def _find_fold_cells(data: Dataset, name: str) -> tuple[Dataset, pd.Series]:
    """Return the column's cells, and ``data`` without it among the features."""
    key = normalize_column_name(name)
    for column in data.rows:
        if normalize_column_name(column) == key:
            return data, data.rows[column]
    if isinstance(data, FeatureTable) and key in map(normalize_column_name, data.feature_names):
        index = list(map(normalize_column_name, data.feature_names)).index(key)
        table = data.convert_type(
            FeatureTable,
            features=np.delete(data.features, index, axis=1),
            feature_names=data.feature_names[:index] + data.feature_names[index + 1 :],
        )
        return table, format_feature_cells(data, index)
    raise InputError(
        f"`fold_column={name!r}`: the data has no such column, only {format_list(data.rows, 30)}. "
        "Name one of them, or give the path of a report's folds.csv."
    )


def format_feature_cells(table: FeatureTable, index: int) -> pd.Series:
    """Return the feature column ``index`` as text, with all of its digits."""
    return pd.Series([np.format_float_positional(x, trim="-") for x in table.features[:, index]])


def _read_fold_sheet(data: Dataset, file: Path) -> pd.Series:
    sheet = read_sheet(file).rename(columns=normalize_column_name)
    if not {"path", FOLD_COLUMN} <= set(sheet):
        raise InputError(f"`fold_column`: {file} needs the columns path and {FOLD_COLUMN}.")
    folds = dict(zip(sheet["path"], sheet[FOLD_COLUMN], strict=True))
    cells = data.rows["path"].map(
        lambda path: folds.get(path, folds.get(FORMULA_START_PATTERN.sub("'", path)))
    )
    if cells.isna().any():
        raise InputError(
            f"`fold_column`: {file} lacks {cells.isna().sum()} of the {len(data)} samples, such as "
            f"{format_list(data.rows['path'][cells.isna()], 3)}. Use the data and the options "
            "that it was written for, or pass that file as the data."
        )
    return cells


def make_column_folds(data: Dataset) -> list[Fold]:
    """Return a fold for each value of the column ``fold``. A row with a blank is never tested."""
    cells = data.rows[FOLD_COLUMN].replace("-1", "")  # as in scikit-learn's PredefinedSplit
    names = sorted(set(cells) - {""}, key=lambda name: (len(name), name))  # 10 follows 9
    if not 2 <= cells.nunique() <= MAX_FOLD_COUNT:
        raise InputError(
            f"`fold_column` needs 2 to {MAX_FOLD_COUNT} different values, got {cells.nunique()}."
        )
    is_divided = cells.groupby(data.patient_indices).transform("nunique") > 1
    if is_divided.any():
        patients = data.rows["patient"][is_divided].unique()
        raise InputError(
            f"`fold_column` puts {len(patients)} patients in more than one fold: "
            f"{format_list(patients, 5)}. Keep each patient in one fold, or accept the data "
            "leakage with `split='image'`."
        )
    groups = data.groups
    is_validation = data.in_split("val") & (cells == "").to_numpy()
    folds = []
    for name in names:
        is_test = (cells == name).to_numpy()
        is_train = ~np.isin(groups, groups[is_test])  # so without duplicates of the test rows
        folds.append(Fold(is_train, is_train & is_validation, is_test))
    return folds


def tabulate_folds(data: Dataset, folds: list[Fold]) -> pd.DataFrame:
    """Return the rows of ``data``, with the number of the fold that tests each, from 1."""
    numbers = pd.Series(pd.NA, data.rows.index, "Int64")
    for number, fold in enumerate(folds, start=1):
        numbers[fold.test] = number
    others = [name for name in data.rows if normalize_column_name(name) != FOLD_COLUMN]
    return data.rows[others].assign(fold=numbers)
