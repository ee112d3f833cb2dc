"""The standard columns of manifests and feature tables, and their detection in a sheet."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from covidjax.data.labels import normalize_column_name, parse_split
from covidjax.data.sheets.parsing import is_image_name, parse_sheet
from covidjax.errors import InputError, format_list, get_registry_entry

DETECTION_SAMPLE_SIZE = 1000
# standard column -> its accepted spellings, after normalize_column_name
COLUMN_NAMES = {
    "path": (
        "path",
        "filepath",
        "filename",
        "file",
        "imagepath",
        "image",
        "imagename",
        "imageindex",
    ),
    "label": ("label", "labels", "class", "finding", "findinglabels", "diagnosis", "target"),
    "patient": (
        "patient",
        "patientid",
        "patientno",
        "patientnumber",
        "pid",
        "mrn",
        "subject",
        "subjectid",
    ),
    "split": ("split",),
    "source": ("source",),
    "modality": ("modality",),
    "study": ("study", "studyid", "studyuid", "studyinstanceuid"),
    "mask": ("mask", "maskpath", "maskfile", "lungmask"),
}
# These spellings are used only in a sheet that has none of those above.
FALLBACK_LABEL_NAMES = ("classname", "classlabel", "findinglabel", "findings", "diagnoses")
# A sheet may have several of these columns, so they keep their names.
AUXILIARY_COLUMN_NAMES = {
    "directory": (
        "directory",
        "dir",
        "folder",
        "subdirectory",
        "subdir",
        "subfolder",
        "dirname",
        "foldername",
        "imagedir",
        "imagedirectory",
        "imagefolder",
    ),
    "view": ("view", "viewposition", "imageview", "projection", "frontallateral"),
}
# These columns are detected from their cells, whatever their name is.
CELL_PREDICATES: dict[str, Callable[[str], object]] = {"path": is_image_name, "split": parse_split}


def read_sheet(path: Path, columns: Mapping[str, str] = {}) -> pd.DataFrame:
    """Apply ``read_cells`` and ``standardize_columns``."""
    return standardize_columns(read_cells(path, columns=columns), columns, path)[0]


def read_cells(
    path: Path, expected_names: Sequence[str] = (), columns: Mapping[str, str] = {}
) -> pd.DataFrame:
    """Read every cell as text, under the sheet's own column names.

    Args:
        path: A delimited text file or an Excel workbook.
        expected_names: Names that identify the header row, besides those of a path or a label.
        columns: The sheet's names or numbers for standard columns.

    Returns:
        The nonempty rows, indexed by their line number.
    """
    numbers = [int(name) for name in columns.values() if name.isdecimal()]
    names = [*expected_names, *(name for name in columns.values() if not name.isdecimal())]
    known_names = [
        COLUMN_NAMES["path"],
        COLUMN_NAMES["label"] + FALLBACK_LABEL_NAMES,
        set(map(normalize_column_name, names)),
    ]
    return parse_sheet(path, known_names, max(numbers, default=0))


def standardize_columns(
    cells: pd.DataFrame, columns: Mapping[str, str], path: Path
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Rename the standard columns, and drop unnamed ones.

    Returns:
        The sheet, and the new name of each column by its original name.
    """
    header = list(cells.columns)
    indices = {column: _find_column(header, name, path) for column, name in columns.items()}
    if (
        "path" in indices
        and normalize_column_name(header[indices["path"]]) in (COLUMN_NAMES["patient"])
    ):
        indices.setdefault("patient", indices["path"])  # the files are named after the patients
    names = [f"{n} (unused)" if normalize_column_name(n) in columns else n for n in header]
    copies = {}
    for column, index in indices.items():
        get_registry_entry(COLUMN_NAMES | AUXILIARY_COLUMN_NAMES, column, "column")
        if names[index] in indices:
            copies[column] = cells.iloc[:, index]
        else:
            names[index] = column
    sheet = cells.set_axis(names, axis=1).assign(**copies)
    sheet = sheet.set_axis(standardize_column_names(list(sheet.columns), path), axis=1)
    for column in [name for name in ("label", *CELL_PREDICATES) if name not in sheet]:
        candidates = _detect_column(sheet, column)
        check_single_candidate(path, candidates, column)
        sheet = sheet.rename(columns=dict.fromkeys(candidates, column))
    new_names = {old: new for old, new in zip(header, sheet.columns, strict=False) if old}
    return sheet.loc[:, sheet.columns != ""], new_names


def standardize_column_names(header: list[str], path: Path) -> list[str]:
    """Replace each accepted spelling of a standard column by its standard name."""
    names = [name.strip() for name in header]
    normalized = [normalize_column_name(name) for name in names]
    for column, spellings in COLUMN_NAMES.items():
        indices = [index for index, name in enumerate(normalized) if name == column]
        indices = indices or [index for index, name in enumerate(normalized) if name in spellings]
        check_single_candidate(path, [names[index] for index in indices], column)
        if indices:
            names[indices[0]] = column
    nonempty = pd.Index([name for name in names if name])
    if nonempty.has_duplicates:
        duplicate = nonempty[nonempty.duplicated()][0]
        raise InputError(f"{path} has two columns named {duplicate!r}. Rename one of them.")
    return names


def list_auxiliary_columns(sheet: pd.DataFrame, kind: str) -> list[str]:
    """Return the columns of a ``kind`` in ``AUXILIARY_COLUMN_NAMES``, the standard name first."""
    names = [n for n in sheet if normalize_column_name(n) in AUXILIARY_COLUMN_NAMES[kind]]
    return sorted(names, key=lambda name: name != kind)


def list_unknown_columns(sheet: pd.DataFrame) -> list[str]:
    return [name for name in sheet if name and name not in COLUMN_NAMES]


def check_single_candidate(path: Path, candidates: Sequence[object], column: str) -> None:
    if len(candidates) > 1:
        names = " and ".join(map(repr, candidates))
        raise InputError(
            f"In {path}, {names} could each be the {column}. "
            f"Choose with `columns={{{column!r}: NAME}}`."
        )


def _find_column(header: list[str], name: str, path: Path) -> int:
    """Return the index of the column with this name or, failing that, this number."""
    normalized_header = [normalize_column_name(text) for text in header]
    if normalize_column_name(name) in normalized_header:
        return normalized_header.index(normalize_column_name(name))
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise InputError(
        f"{path} has no column {name!r}, only: {format_list(header, 50)}. Correct `columns`."
    )


def _detect_column(sheet: pd.DataFrame, column: str) -> list[str]:
    """Return the unknown columns that could be the standard ``column``."""

    def has_mostly_matching_cells(cells: pd.Series) -> bool:  # a few invalid cells must not hide it
        values = list(filter(None, cells.tolist()))
        sample = values[:: len(values) // DETECTION_SAMPLE_SIZE + 1]
        match_count = sum(bool(CELL_PREDICATES[column](cell)) for cell in sample)
        return match_count >= min(2, len(cells)) and match_count > len(sample) / 2

    normalized = {name: normalize_column_name(name) for name in list_unknown_columns(sheet)}
    if column == "label":
        return [name for name, text in normalized.items() if text in FALLBACK_LABEL_NAMES]
    names = [name for name, text in normalized.items() if "mask" not in text and text != "id"]
    return [name for name in names if has_mostly_matching_cells(sheet[name])]
