"""The CSV file that ``pyradiomics cases.csv --format csv`` writes.

It has the input's columns (``Image``, ``Mask`` and any others), then ``diagnostics_*``, and then
the features, which are named ``FILTER_CLASS_FEATURE``.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from covidjax.data.sources.manifest import COLUMN_NAMES, normalize_column_name
from covidjax.errors import InputError, format_list

# Both are searched, because merged tables add prefixes. Version 1 wrote "general_info".
DIAGNOSTICS_PATTERN = re.compile(r"(^|_)(diagnostics|general_info)_")
FEATURE_NAME_PATTERN = re.compile(r"(^|_)(firstorder|shape(2D)?|gl(c|rl|sz|d)m|ngtdm)_[A-Z\d]")
ERROR_COLUMN = "_pyradiomics_error"  # why a row gets no prediction
MIN_COLUMN_COUNT = 3  # a manifest may have one or two, such as a volume, as covariates


def is_feature_name(name: str) -> bool:
    """Return whether ``name`` is a measurement, such as ``original_glcm_Id``."""
    return bool(FEATURE_NAME_PATTERN.search(name))


def is_diagnostics_name(name: str) -> bool:
    return bool(DIAGNOSTICS_PATTERN.search(name))


def is_pyradiomics_output(sheet: pd.DataFrame) -> bool:
    """Return whether ``sheet`` is a feature table, although its ``Image`` column names files."""
    feature_count = sum(map(is_feature_name, sheet.columns))
    diagnostics_count = sum(map(is_diagnostics_name, sheet.columns))
    return feature_count > 0 and feature_count + diagnostics_count >= MIN_COLUMN_COUNT


def prepare_sheet(
    path: Path, sheet: pd.DataFrame, feature_names: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Resolve the labels and failed cases of pyradiomics' output, and return it with notes."""
    if not is_pyradiomics_output(sheet):
        return sheet, []
    sheet, label_notes = _resolve_label_column(sheet.drop(columns="mask", errors="ignore"))
    sheet, failure_notes = _handle_failed_rows(path, sheet, feature_names)
    return sheet, label_notes + failure_notes


def _handle_failed_rows(
    path: Path, sheet: pd.DataFrame, feature_names: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Drop the cases that pyradiomics failed on. For a prediction, keep them with their error."""
    is_failed = sheet[list(filter(is_feature_name, sheet.columns))].eq("").all(axis=1)
    if not is_failed.any():
        return sheet, []
    if is_failed.all():
        raise InputError(f"pyradiomics extracted no features in {path}. See its log for the cause.")
    if feature_names and "label" not in sheet:
        sheet = sheet.copy()
        sheet.loc[is_failed, sheet.columns.intersection(feature_names)] = "0"  # never scored
        reasons = np.where(is_failed, "pyradiomics extracted no features", "")
        return sheet.assign(**{ERROR_COLUMN: reasons}), []
    note = (
        f"Left out, as pyradiomics extracted no features: {is_failed.sum()} of {len(sheet)} rows "
        f"(row {format_list(sheet.index[is_failed], 5)})."
    )
    return sheet[~is_failed], [note]


def _resolve_label_column(sheet: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Replace the column ``Label``, a region's value in the mask, by the class. Also return notes.

    Users also give that name to their classes, so only the values tell which it is.
    """
    if "label" not in sheet or not sheet["label"].str.fullmatch(r"[1-9]\d*").all():
        return sheet, []
    names = [
        name
        for name in sheet.columns.drop("label")
        if normalize_column_name(name) in COLUMN_NAMES["label"]
    ]
    is_constant = sheet["label"].nunique() == 1
    has_regions = "path" in sheet and sheet.groupby("path")["label"].nunique().max() > 1
    if len(names) == 1 and (is_constant or has_regions):
        note = f"The class is the column {names[0]!r}, as 'Label' has pyradiomics' mask values."
        return sheet.drop(columns="label").rename(columns={names[0]: "label"}), [note]
    if names or is_constant or has_regions:
        note = (
            "The labels may be pyradiomics' mask values. If they are, select the class with "
            "`columns={'label': NAME}`."
        )
        return sheet, [note]
    return sheet, []
