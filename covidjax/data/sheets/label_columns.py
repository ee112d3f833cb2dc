"""Labels that span several columns or rows, which become one cell of findings joined by bars."""

import itertools
import re

import numpy as np
import pandas as pd

from covidjax.data.labels import (
    LabelMap,
    is_normal_name,
    map_label,
    normalize_column_name,
    normalize_text,
)
from covidjax.data.sources.manifest import list_auxiliary_columns, list_unknown_columns
from covidjax.errors import format_list

FINDING_SEPARATOR = "|"
MAX_INDICATOR_COLUMNS = 200
UNCERTAIN = -1
INDICATOR_VALUES = (
    dict.fromkeys(["1", "1,0", "true", "yes", "x"], 1)
    | dict.fromkeys(["0", "0,0", "false", "no", ""], 0)
    | dict.fromkeys(["-1", "-1,0"], UNCERTAIN)
)
FINDING_NAME_PATTERN = re.compile(
    "covid|sars|normal|healthy|finding|pneum|typical|indeterminate|opacit|effusion|edema|cardiom"
    "|atelect|consolid|infiltr|nodule|tubercul|viral|bacteri|positive|negative"
)
# The coordinates of a box, or the reader who drew it
ANNOTATION_NAME_PATTERN = re.compile(
    r"[xy](min|max|[012])?|width|height|b?box(es|x)?|(rad|radiologist|reader|annotator)(id)?"
)


def is_annotation_column(name: str) -> bool:
    return bool(ANNOTATION_NAME_PATTERN.fullmatch(normalize_column_name(name)))


def find_indicator_columns(sheet: pd.DataFrame) -> list[str]:
    """Return the columns that each mark one class or finding, in a sheet with no label column."""
    if "label" in sheet:
        return []
    unknown = list_unknown_columns(sheet)
    names = [name for name in unknown if _is_indicator(sheet[name])]
    findings = [name for name in names if FINDING_NAME_PATTERN.search(normalize_text(name))]
    if not 2 <= len(names) <= MAX_INDICATOR_COLUMNS:
        return []
    values = _parse_indicators(sheet[names]) == 1
    if not findings:
        # Such columns could encode sex or site, so nothing but an id may accompany them.
        is_alone = len(unknown) - len(names) <= ("path" not in sheet)
        return names if is_alone and values.sum(axis=1).max() == 1 else []
    # Columns that partition the rows are the classes, and any others are metadata.
    starts = range(names.index(findings[0]), -1, -1)
    stops = range(names.index(findings[-1]) + 1, len(names) + 1)
    for start, stop in itertools.product(starts, stops):
        if (values[:, start:stop].sum(axis=1) == 1).all():
            return names[start:stop]
    return names if len(findings) > 1 else []


def join_indicator_columns(
    sheet: pd.DataFrame, names: list[str], label_map: LabelMap, notes: list[str]
) -> pd.DataFrame:
    """Add a label that lists the marked columns. Drop rows whose class depends on a value of -1."""
    values = _parse_indicators(sheet[names])
    if values.all():  # the coding is -1 and 1
        values = values.clip(0)

    def join_findings(is_marked: np.ndarray) -> pd.Series:
        labels = (FINDING_SEPARATOR.join(itertools.compress(names, row)) for row in is_marked)
        return pd.Series(labels, sheet.index, dtype=str)

    labels, possible_labels = join_findings(values == 1), join_findings(values != 0)
    classes = {label: map_label(label, label_map) for label in {*labels, *possible_labels}}
    is_uncertain = labels.map(classes) != possible_labels.map(classes)
    notes.append(f"The labels are those marked in {len(names)} columns: {format_list(names, 4)}.")
    if is_uncertain.any():
        notes.append(
            f"Left out {is_uncertain.sum()} of {len(sheet)} rows, whose class depends on an "
            "uncertain finding (-1)."
        )
    return sheet.assign(label=labels)[~is_uncertain]


def join_annotation_rows(sheet: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """In a sheet with a row per box or reader, give each row all the findings of its scan."""
    names = {normalize_column_name(name) for name in sheet if is_annotation_column(name)}
    if names <= {"width", "height"}:  # those alone are the image's size
        return sheet
    keys = [sheet[name] for name in ["path", *list_auxiliary_columns(sheet, "directory")]]
    is_multiple = sheet["label"].groupby(keys).transform("nunique") > 1
    if not is_multiple.any():
        return sheet

    def join_findings(labels: pd.Series) -> str:
        findings = sorted(set(labels) - {""})
        return FINDING_SEPARATOR.join([f for f in findings if not is_normal_name(f)] or findings)

    labels = sheet["label"][is_multiple].groupby(keys).transform(join_findings)
    scan_count = sheet["path"][is_multiple].nunique()
    notes.append(f"{scan_count} scans have rows with different findings, which were combined.")
    return sheet.assign(label=sheet["label"].mask(is_multiple, labels))


def _is_indicator(cells: pd.Series) -> bool:
    values = cells.unique()
    return any(values) and all(normalize_text(value) in INDICATOR_VALUES for value in values)


def _parse_indicators(columns: pd.DataFrame) -> np.ndarray:
    codes, texts = pd.factorize(columns.to_numpy(object).ravel())
    values = np.array([INDICATOR_VALUES[normalize_text(text)] for text in texts], np.int8)
    return values[codes].reshape(columns.shape)
