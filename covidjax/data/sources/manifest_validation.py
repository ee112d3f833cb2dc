"""Consistency checks on the rows of a manifest, and normalization of their spelling."""

import os
from collections.abc import Callable, Hashable
from pathlib import Path

import pandas as pd

from covidjax.data.dataset import ORIGIN_COLUMNS
from covidjax.data.labels import normalize_class_name, normalize_text, parse_split
from covidjax.errors import InputError, format_list

MAX_CLASSES = 1000
MAX_SINGLETON_CLASSES = 99
_CLASS_COUNT_REMEDY = (
    "Select the column of class names with `columns={'label': NAME}`, or merge the labels with "
    "`label_map={PATTERN: CLASS}`."
)


def validate_manifest(rows: pd.DataFrame, source: Path) -> pd.DataFrame:
    """Unify spellings, and reject missing or invalid cells. Messages identify rows by index."""
    optional_columns = [name for name in ("patient", "split", "mask") if name in rows]
    rows = rows.drop(columns=[name for name in optional_columns if (rows[name] == "").all()])
    if "label" in rows:
        unlabeled = rows.index[rows["label"] == ""]
        _reject_rows(unlabeled, f"{source} has no label", "Add one, or delete the row.")
        rows["label"] = canonicalize_values(rows["label"], normalize_class_name)
        class_count = rows["label"].nunique()
        if class_count > MAX_CLASSES:
            raise InputError(
                f"{source} has {class_count} different labels, more than {MAX_CLASSES}. "
                + _CLASS_COUNT_REMEDY
            )
        if "mask" in rows:  # masks on only some scans would be a shortcut
            unmasked = rows.index[rows["mask"] == ""]
            _reject_rows(
                unmasked, f"{source} has a mask column, but no mask", "Give every scan a mask."
            )
    for name in rows.columns.intersection(["patient", "study", *ORIGIN_COLUMNS]):
        rows[name] = canonicalize_values(rows[name])
    if "split" in rows:
        splits = rows["split"].map(parse_split)
        invalid = rows["split"][splits.isna()]
        _reject_rows(
            invalid.index,
            f"{source} has a split other than train, val or test",
            f"Replace {format_list(map(repr, invalid.unique()), 3)} by one of those.",
        )
        rows["split"] = splits
    return rows


def check_class_sizes(labels: pd.Series, source: object) -> None:
    """Reject labels that are rather ids, free text or combinations of findings."""
    counts = labels.value_counts()
    singletons = counts.index[counts == 1]
    if len(singletons) > MAX_SINGLETON_CLASSES:
        raise InputError(
            f"In {source}, {len(singletons)} of {len(counts)} classes have only one sample, such "
            f"as {format_list(map(repr, singletons), 3)}. {_CLASS_COUNT_REMEDY}"
        )


def merge_repeated_rows(rows: pd.DataFrame, root: Path) -> pd.DataFrame:
    """Keep the first row of a file that is listed repeatedly, or raise if its rows disagree."""
    paths = (os.path.join(root, path) for path in rows["path"].tolist())  # noqa: PTH118  # faster
    files = pd.Index([os.path.normcase(os.path.normpath(path)) for path in paths])
    for column in rows.columns.intersection(["label", "patient", "split"]):
        is_conflict = rows[column].groupby(files.to_numpy()).transform("nunique") > 1
        _reject_rows(
            rows.index[is_conflict].unique(),
            f"The manifest gives one file more than one {column}",
            "Keep one row per file.",
        )
    return rows[~files.duplicated()]


def canonicalize_values(
    values: pd.Series, normalize: Callable[[object], str] = normalize_text
) -> pd.Series:
    """Replace values that are equal after ``normalize`` by their most frequent spelling."""
    counts = values.value_counts().sort_index().sort_values(kind="stable")
    spellings: dict[str, Hashable] = {normalize(value): value for value in counts.index}
    return values.map({value: spellings[normalize(value)] for value in counts.index})


def _reject_rows(line_numbers: pd.Index, problem: str, remedy: str) -> None:
    if len(line_numbers):
        raise InputError(f"{problem} in row {format_list(line_numbers)}. {remedy}")
