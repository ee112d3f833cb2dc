"""Detection of a column of ids that name files, and of the patients that such names contain."""

import os
import re

import pandas as pd

from covidjax.data.labels import normalize_column_name
from covidjax.data.sheets.label_columns import is_annotation_column
from covidjax.data.sheets.path_resolution import PathResolver
from covidjax.data.sources.manifest import (
    check_single_candidate,
    list_auxiliary_columns,
    list_unknown_columns,
)
from covidjax.errors import InputError, format_list

SAMPLE_SIZE = 200
# A sheet with more such columns is a feature table, even if its ids are names of files.
MAX_NUMERIC_COLUMNS = 10
MAX_FRACTIONAL_COLUMNS = 1
MAX_BLANK_FRACTION = 0.1
NUMBER_PATTERN = re.compile(r"(?i)[-+]?[\d.,]*\d(e[-+]?\d+)?|true|false|yes|no|nan")
FRACTION_PATTERN = re.compile(r"[-+]?\d*[.,]0*[1-9]\d*([eE][-+]?\d+)?")
ID_NAME_PATTERN = re.compile(r".*(id|name|number)|patient|study|case|scan|img|accession|1")
PATIENT_DIRECTORY_PATTERN = r"(?i)(?:^|/)((?:patient|subject|sub)[ _-]?[a-z]?\d+)/"


def find_id_column(
    sheet: pd.DataFrame, resolver: PathResolver, indicator_columns: list[str], expects_scans: bool
) -> str | None:
    """Return the column whose cells name files or directories, or None for a feature table."""
    sample = sheet.iloc[:: len(sheet) // SAMPLE_SIZE + 1]
    unknown = [name for name in list_unknown_columns(sheet) if name not in indicator_columns]
    numeric = {name for name in sheet if _is_numeric(sample[name])}
    views = list_auxiliary_columns(sheet, "view")
    excluded = [*views, *list_auxiliary_columns(sheet, "directory")]
    candidates = [
        name
        for name in [*unknown, *sheet.columns.intersection(["patient", "study"])]
        if name not in excluded and "mask" not in normalize_column_name(name)
        if _is_id_name(name) or name not in numeric
    ]
    features = [name for name in unknown if name in numeric and _is_feature(name, sample[name])]
    if not expects_scans and len(features) > MAX_NUMERIC_COLUMNS:
        return None
    fractional = [name for name in features if sample[name].str.fullmatch(FRACTION_PATTERN).any()]
    has_measurements = len(fractional) > MAX_FRACTIONAL_COLUMNS
    if has_measurements and not (views or expects_scans):
        # Only complete paths outweigh such features.
        names = [n for n in candidates if n in unknown and _are_paths(sheet[n], resolver)]
    else:
        scores = {n: _count_matches(sample[n], resolver, n in numeric) for n in candidates}
        best = [n for n, score in scores.items() if any(score) and score == max(scores.values())]
        names = [name for name in best if name == best[0] or not sheet[name].equals(sheet[best[0]])]
    check_single_candidate(resolver.sheet_path, names, "path")
    if names:
        return names[0]
    id_names = [name for name in candidates if _is_id_name(name) and name not in numeric]
    is_label_sheet = id_names and (not features or (views and not has_measurements))
    if expects_scans or is_label_sheet:
        examples = [f"{name} ({sheet[name].iloc[0]!r})" for name in id_names or sheet]
        raise InputError(
            f"{resolver.sheet_path} has no 'path' column, and no file in {resolver.root} is named "
            f"like the column {format_list(examples, 3)}. Give the directory of the scans as "
            "`image_directory`, or select the column with `columns={'path': NAME}`."
        )
    return None


def infer_patients(sheet: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Group rows by the patient ids in their unresolved paths, so that no split divides one."""
    if "patient" not in sheet:
        paths = sheet["path"].str.replace("\\", "/")
        patients = paths.str.extract(PATIENT_DIRECTORY_PATTERN, expand=False)
        if patients.isna().any() or patients.nunique() < 2:
            return sheet
        notes.append(
            f"{patients.nunique()} patients were read from directory names, such as "
            f"{patients.iloc[0]}."
        )
        return sheet.assign(patient=patients)
    if not sheet["patient"].equals(sheet["path"]):
        return sheet
    # Where the patient ids are file names, a letter distinguishes the scans of one patient.
    stems = sheet["patient"].str.replace(r"(\d)[a-z]$", r"\1", regex=True)
    is_shared = sheet["patient"].groupby(stems).transform("nunique") > 1
    if is_shared.any():
        notes.append(
            f"{is_shared.sum()} patient ids that differ only in a final letter were merged: "
            f"{format_list(sheet['patient'][is_shared], 4)}."
        )
    return sheet.assign(patient=stems.where(is_shared, sheet["patient"]))


def _is_id_name(name: str) -> bool:
    return bool(ID_NAME_PATTERN.fullmatch(normalize_column_name(name)))


def _is_numeric(cells: pd.Series) -> bool:
    return all(map(NUMBER_PATTERN.fullmatch, filter(None, cells.tolist())))


def _is_feature(name: str, numbers: pd.Series) -> bool:
    """Return False for ids, box coordinates, and sparse columns such as clinical metadata."""
    is_dense = numbers.tolist().count("") <= MAX_BLANK_FRACTION * len(numbers)
    return is_dense and not (_is_id_name(name) or is_annotation_column(name))


def _is_varied(cells: pd.Series) -> bool:
    return cells.nunique() > len(cells) / 2


def _are_paths(cells: pd.Series, resolver: PathResolver) -> bool:
    exists = os.path.exists  # Path.exists raises on an overlong name
    return _is_varied(cells) and all(cell and exists(resolver.root / cell) for cell in cells)


def _count_matches(cells: pd.Series, resolver: PathResolver, is_numeric: bool) -> tuple[int, int]:
    """Return how many distinct cells name a file, and how many name a directory."""
    names = set(cells) - {""}
    matches = [resolver.find_matches(name.replace("\\", "/")).paths for name in names]
    paths = [resolver.root / paths[0] for paths in matches if paths]
    file_count = sum(map(os.path.isfile, paths))
    directory_count = len(paths) - file_count
    # Numbers and directory names also match by coincidence.
    if is_numeric and (file_count <= len(names) / 2 or names <= {"0", "1"}):
        file_count = 0
    if not _is_varied(cells) or directory_count <= len(names) / 2:
        directory_count = 0
    return file_count, directory_count
