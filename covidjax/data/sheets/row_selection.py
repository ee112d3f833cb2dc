"""Row filters and label maps, and the rows of a sheet that are not samples.

Each function appends to ``notes`` what it left out or changed.
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from covidjax.data.dataset import DatasetT
from covidjax.data.labels import (
    LabelMap,
    find_label_pattern,
    matches_pattern,
    normalize_class_name,
    normalize_column_name,
    normalize_text,
    parse_split,
)
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets.label_columns import FINDING_SEPARATOR
from covidjax.data.sheets.parsing import is_image_name
from covidjax.data.sources.manifest import list_auxiliary_columns
from covidjax.data.sources.manifest_validation import canonicalize_values
from covidjax.errors import InputError, format_list

MAX_TOTAL_ROWS = 5
UNUSED_PATTERNS_NOTE = "The label map's patterns"
TOTAL_PATTERN = re.compile(
    r"(?i)((grand |sub)?total(s|e|es)?|sum(me|a)?|gesamt(ergebnis|summe)?|totaal|合计|总计)"
    r"([ :=(]+(n ?= ?)?(\d.*|cases|images|patients|scans|count|general|général)?)?"
)
STATISTIC_PATTERN = re.compile(r"(?i)(mean|average|avg|median|std|sd|min|max|count):?")
# What Excel, pandas and databases write for a missing value.
MISSING_VALUE_PATTERN = r"(?i)#(n/a|nv|value!|ref!)|n/a|nan|<na>|null"
LATERAL_PATTERN = re.compile(r"^(l|ll|rl)$|\b[lr]?lat(eral)?\b")
FRONTAL_PATTERN = re.compile(r"\b(ap|pa|frontal)\b|decub")


def select_samples(data: DatasetT, options: ReadOptions) -> DatasetT:
    """Apply ``where`` and ``label_map`` to data that has been indexed."""
    if not (options.where or options.label_map):
        return data
    notes = list(data.notes)
    rows = data.rows.reset_index(drop=True)
    rows = filter_rows(rows, match_where_columns(rows, options.where), notes)
    rows = map_labels(rows, options.label_map, notes)
    data = data.subset(rows.index.to_numpy())
    return dataclasses.replace(data, rows=rows.reset_index(drop=True), notes=tuple(notes))


def match_where_columns(
    rows: pd.DataFrame, where: Mapping[str, Sequence[str]], new_names: Mapping[str, str] = {}
) -> dict[str, Sequence[str]]:
    """Key ``where`` by the columns of ``rows``. ``new_names`` has those that were renamed."""
    names = {**new_names, **{name: name for name in rows}}
    columns = {normalize_column_name(name): column for name, column in names.items()}
    for name in where:
        if normalize_column_name(name) not in columns:
            raise InputError(
                f"`where` names the column {name!r}, but the data has only "
                f"{format_list(rows.columns, 50)}."
            )
    return {columns[normalize_column_name(name)]: values for name, values in where.items()}


def filter_rows(
    rows: pd.DataFrame, where: Mapping[str, Sequence[str]], notes: list[str]
) -> pd.DataFrame:
    """Keep the rows that have one of the accepted values in every column of ``where``."""
    for column, values in where.items():
        cells = rows[column].unique()
        matches = _find_matching_cells(cells, values, column)
        is_kept = rows[column].isin(set().union(*matches.values()))
        if not is_kept.any():
            raise InputError(
                f"`where={ {column: list(values)}!r}` leaves no rows. The values in that column "
                f"are {format_list(map(repr, cells))}."
            )
        if unmatched := [value for value, matching_cells in matches.items() if not matching_cells]:
            notes.append(f"No row has the {column} {format_list(map(repr, unmatched))}.")
        if not is_kept.all():
            notes.append(f"Left out {(~is_kept).sum()} of {len(rows)} rows by their {column}.")
        rows = rows[is_kept]
    return rows


def map_labels(rows: pd.DataFrame, label_map: LabelMap, notes: list[str]) -> pd.DataFrame:
    """Apply ``label_map``, and drop the rows that have no label or that it maps to nothing."""
    if "label" not in rows:
        if label_map:
            raise InputError(
                "`label_map` needs labels, but the data has no 'label' column. "
                "Select one with `columns={'label': NAME}`."
            )
        return rows
    labels = rows["label"].mask(rows["label"].str.fullmatch(MISSING_VALUE_PATTERN), "")
    patterns = {label: find_label_pattern(label, label_map) for label in labels.unique()}
    spellings = {normalize_class_name(name): name for name in label_map.values()}
    classes = labels.map(
        {
            label: spellings.get(normalize_class_name(label), label) if p is None else label_map[p]
            for label, p in patterns.items()
        }
    )
    if (classes == "").all():
        raise InputError(
            f"No row has a class; the labels are {format_list(map(repr, patterns))}. "
            "Check `label_map`, or select another column with `columns={'label': NAME}`."
        )
    is_blank = (labels == "") & (classes == "")
    if is_blank.any():
        notes.append(_describe_dropped_rows(is_blank, "unlabeled"))
    is_changed = (classes != labels) & ~is_blank
    for name, group in labels[is_changed].groupby(classes[is_changed], sort=False):
        action = f"became {name}" if name else "were left out"
        examples = format_list(map(repr, group.value_counts().index), 3)
        notes.append(f"{len(group)} of {len(rows)} rows {action} by the label map: {examples}.")
    if unused := [p for p in label_map if p not in patterns.values() and p != "*"]:
        notes.append(f"{UNUSED_PATTERNS_NOTE} {format_list(map(repr, unused))} match no row.")
    classes = classes[classes != ""]
    return rows.loc[classes.index].assign(label=_unify_combinations(classes, notes))


def drop_lateral_views(
    sheet: pd.DataFrame, filtered_columns: Collection[str], notes: list[str]
) -> pd.DataFrame:
    """Drop the rows that a view column marks as lateral, unless ``where`` names that column."""
    columns = list_auxiliary_columns(sheet, "view")
    for column in [name for name in columns if name not in filtered_columns]:
        views = [view for view in sheet[column].unique() if _is_lateral(view)]
        is_lateral = sheet[column].isin(views)
        if views and is_lateral.all():
            raise InputError(
                f"All {len(sheet)} rows are lateral views, which are left out. "
                f"Keep them with `where={ {column: views}!r}`."
            )
        if views:
            notes.append(_describe_dropped_rows(is_lateral, "lateral views"))
        sheet = sheet[~is_lateral]
    return sheet


def drop_repeated_headers(cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop the rows that repeat the column names, as in concatenated files."""
    is_header = cells.iloc[:, 0] == cells.columns[0]
    is_header[is_header] = (cells[is_header].to_numpy() == cells.columns.to_numpy()).all(axis=1)
    if not is_header.any() or all(map(str.isdecimal, cells.columns)):
        return cells
    notes.append(_describe_dropped_rows(is_header, "repeated headers"))
    return cells[~is_header]


def drop_total_rows(sheet: pd.DataFrame, first_column: pd.Series, notes: list[str]) -> pd.DataFrame:
    """Drop the rows that a spreadsheet uses for totals and, at its end, for other statistics.

    Their caption may be in ``first_column``, which is not in ``sheet`` if it has no name.
    """
    is_total = pd.Series(False, sheet.index)
    standard_columns = [sheet[name] for name in ("path", "label", "patient") if name in sheet]
    for cells in (first_column, *standard_columns):
        captions = list(filter(TOTAL_PATTERN.fullmatch, cells.unique().tolist()))
        captions += filter(STATISTIC_PATTERN.fullmatch, cells.tail(MAX_TOTAL_ROWS))
        is_caption = cells.isin(captions)
        if is_caption.sum() <= MAX_TOTAL_ROWS:  # a repeated value is a class or an attribute
            is_total |= is_caption & ~cells.duplicated(keep=False)
    is_total.iloc[-1] |= _ends_with_sums(sheet)
    for line_number in sheet.index[is_total]:
        is_total[line_number] = not any(map(is_image_name, sheet.loc[line_number]))
    if is_total.all() or not is_total.any():
        return sheet
    notes.append(_describe_dropped_rows(is_total, "totals"))
    return sheet[~is_total]


def _ends_with_sums(sheet: pd.DataFrame) -> bool:
    """Whether the last row has only column sums, blanks and at most a caption."""
    last_row = sheet.iloc[-1]
    names = [name for name, cell in last_row.items() if cell and not TOTAL_PATTERN.fullmatch(cell)]
    if len(sheet) < 3 or not 0 < len(names) < len(last_row):
        return False
    for name in names:
        numbers = pd.to_numeric(sheet[name].str.replace(",", "."), errors="coerce")
        *others, last = numbers.to_numpy(np.float64, na_value=np.nan)
        if np.count_nonzero(np.nan_to_num(others)) < 2:
            return False
        if not np.isclose(last, np.nansum(others), rtol=1e-3):
            return False
    return True


def _find_matching_cells(
    cells: Sequence[str], values: Sequence[str], column: str
) -> dict[str, list[str]]:
    def normalize_cell(text: str) -> str:
        return (column == "split" and parse_split(text)) or normalize_class_name(text)

    spellings = collections.defaultdict(list)
    for cell in cells:
        spellings[normalize_cell(cell)].append(cell)
    return {
        value: [cell for cell in cells if matches_pattern(cell, value)]
        if "*" in value
        else spellings[normalize_cell(value)]
        for value in values
    }


def _unify_combinations(labels: pd.Series, notes: list[str]) -> pd.Series:
    """Give one spelling to labels that list the same findings in any order."""

    def normalize_findings(label: object) -> str:
        return str(sorted(map(normalize_class_name, str(label).split(FINDING_SEPARATOR))))

    labels = canonicalize_values(labels, normalize_findings)
    combinations = labels[labels.str.contains(FINDING_SEPARATOR, regex=False)]
    if len(combinations):
        notes.append(
            f"{len(combinations)} of {len(labels)} rows have several findings, and each "
            f"combination is a class: {format_list(combinations.unique(), 3)}. "
            "Choose classes with `label_map`."
        )
    return labels


def _is_lateral(view: str) -> bool:
    words = normalize_text(view).replace("_", " ")
    return bool(LATERAL_PATTERN.search(words)) and not FRONTAL_PATTERN.search(words)


def _describe_dropped_rows(is_dropped: pd.Series, reason: str) -> str:
    line_numbers = format_list(is_dropped.index[is_dropped], 3)
    return f"Left out {is_dropped.sum()} of {len(is_dropped)} rows as {reason}: row {line_numbers}."
