"""The scan index: from rows that name files or directories to one row per image or volume."""

import collections
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from covidjax.data.dataset import ScanDataset
from covidjax.data.exports.case import Case
from covidjax.data.exports.dicom_cases import select_cases
from covidjax.data.exports.directory_walk import list_directory, may_be_dicom
from covidjax.data.exports.exclusions import Exclusion, summarize_exclusions
from covidjax.data.sources.manifest_validation import merge_repeated_rows
from covidjax.data.sources.mask_directories import add_sibling_masks
from covidjax.errors import InputError
from covidjax.imaging.scan import IMAGE_SUFFIXES

_DISCOVERED_COLUMN = "_discovered"


def build_scan_index(
    rows: pd.DataFrame,
    root: Path,
    is_discovered: bool,
    labelled: bool = True,
    notes: Sequence[str] = (),
) -> ScanDataset:
    """Expand directories, group DICOM series into volumes, and add metadata from their headers.

    Args:
        rows: A ``path`` column and any others, indexed by manifest line number if there is one.
        root: The directory that relative paths are resolved against.
        is_discovered: Whether the files come from a directory walk. Slices that a user lists one by
            one are not grouped into a volume.
        labelled: If false, a listed file that must be skipped is kept, so that the prediction table
            has its row and error.
        notes: The caller's notes, which precede those on what is left out or inferred here.
    """
    exclusions: list[Exclusion] = []
    if is_discovered:
        rows = rows.assign(**{_DISCOVERED_COLUMN: True})
    else:
        rows, exclusions = _expand_directories(rows, root)
        if labelled and rows[_DISCOVERED_COLUMN].any():  # a directory may contain a listed file
            rows = merge_repeated_rows(rows, root)
    line_numbers = rows.index.to_numpy()
    is_row_discovered = rows[_DISCOVERED_COLUMN].to_numpy(bool)
    rows = rows.drop(columns=_DISCOVERED_COLUMN).reset_index(drop=True)
    is_dicom = rows["path"].map(may_be_dicom).to_numpy(bool)
    if not is_dicom.any():
        data = ScanDataset(
            rows,
            root,
            line_numbers=None if is_discovered else line_numbers,
            notes=(*notes, *summarize_exclusions(exclusions)),
        )
        return add_sibling_masks(data, labelled)

    labels = rows.reindex(columns=["label", "split"], fill_value="")
    files = rows[["path"]].assign(
        is_discovered=is_row_discovered,
        line_number=0 if is_discovered else line_numbers,
        label_group=labels.groupby(["label", "split"]).ngroup(),
    )
    selection = select_cases(files[is_dicom], root, labelled)
    notes = [*notes, *summarize_exclusions(exclusions + selection.exclusions), *selection.notes]
    cases = sorted([*selection.cases, *map(Case, rows.index[~is_dicom])])
    if not cases:
        problem = "No frontal chest X-ray or axial chest CT scan is left."
        raise InputError(" ".join([problem, *notes, "Check that the export has chest images."]))

    paths = rows["path"].tolist()
    indices = [case.file_index for case in cases]
    rows = rows.iloc[indices].reset_index(drop=True).assign(path=_name_cases(cases, paths))
    headers = selection.headers.reindex(indices).reset_index(drop=True)
    rows, patient_notes = _add_header_columns(rows, headers, is_discovered, labelled)
    series_files = (tuple(paths[index] for index in case.series_files) for case in cases)
    data = ScanDataset(
        rows,
        root,
        series_files=np.fromiter(series_files, object),
        frames=np.fromiter((case.frames for case in cases), object),
        index_errors=np.array([case.error for case in cases], object),
        line_numbers=None if is_discovered else line_numbers[indices],
        notes=(*notes, *patient_notes),
    )
    return add_sibling_masks(data, labelled)


def get_skip_errors(data: ScanDataset) -> dict[int, str]:
    """Return the errors that indexing found, by row index.

    They are those of incomplete series, and of listed files that are not chest scans.
    """
    errors = () if data.index_errors is None else data.index_errors
    return {row: error for row, error in enumerate(errors) if error}


def _name_cases(cases: list[Case], paths: list[str]) -> list[str]:
    """Return each case's path: its file or, for the only case in a directory, that directory."""
    directories = [str(PurePosixPath(paths[case.file_index]).parent) for case in cases]
    case_counts = collections.Counter(directories)
    return [
        directory if case.series_files and case_counts[directory] == 1 else paths[case.file_index]
        for case, directory in zip(cases, directories, strict=True)
    ]


def _expand_directories(rows: pd.DataFrame, root: Path) -> tuple[pd.DataFrame, list[Exclusion]]:
    """Replace each row that names a directory by one row per image below it."""
    exclusions: list[Exclusion] = []

    def list_paths(path: str) -> list[str]:
        """Return the path as it is spelled on disk, followed by its images if it is a directory."""
        if path.lower().endswith(IMAGE_SUFFIXES) and path.isascii():
            return [path]
        # macOS decomposes accents in file names (NFD), while most editors compose them (NFC).
        spellings = (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
        path = next((spelling for spelling in spellings if (root / spelling).exists()), path)
        if not (root / path).is_dir():
            return [path]
        try:
            listing = list_directory(root / path)
        except InputError:
            if len(rows) == 1:
                raise
            return [path]  # validation reports it, together with all other errors
        exclusions.extend(
            item._replace(path=Path(path, item.path).as_posix()) for item in listing.exclusions
        )
        return [path, *((path / image).as_posix() for image in listing.images)]

    listings = rows["path"].map(list_paths)
    rows = rows.assign(path=listings.map(lambda paths: paths[1:] or paths))
    rows[_DISCOVERED_COLUMN] = listings.map(len) > 1
    return rows.explode("path").astype({"path": str}), exclusions


def _add_header_columns(
    rows: pd.DataFrame, headers: pd.DataFrame, is_discovered: bool, labelled: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Fill blank patients, studies and modalities from ``headers``, which has the same index.

    Returns:
        The rows, and a note if studies stand in for patients.
    """
    from covidjax.data import patient_ids

    headers = headers[["patient_id", "issuer", "study", "modality"]].astype(object).fillna("")
    qualified_ids = _qualify_patient_ids(headers["patient_id"], headers["issuer"])
    defaults = {
        "modality": headers["modality"],
        "study": patient_ids.pseudonymize_ids(headers["study"], "study"),
    }
    listed_ids = rows.get("patient", pd.Series("", rows.index))
    is_blank = listed_ids == ""
    notes = []
    if not labelled:
        defaults["patient"] = patient_ids.pseudonymize_ids(qualified_ids, "patient")
    elif is_discovered or is_blank.any():
        header_ids = patient_ids.derive_patients_from_headers(qualified_ids, headers["study"])
        if scan_count := (is_blank & (header_ids != "") & (header_ids == defaults["study"])).sum():
            notes.append(
                f"{scan_count} DICOM scans have a blank or constant patient id, so each study "
                "counts as a patient. Give the true patients in a manifest if you can."
            )
        if is_discovered:
            rows = rows.assign(patient=patient_ids.merge_patient_ids(header_ids, listed_ids))
        else:
            # Prefer the id that the manifest gives to another row of the same header patient.
            sibling_ids = listed_ids.mask(is_blank).groupby(header_ids).transform("first")
            defaults["patient"] = sibling_ids.fillna(header_ids).where(header_ids != "", "")
    for name, values in defaults.items():
        column = rows[name].mask(rows[name] == "", values) if name in rows else values
        rows = rows.assign(**{name: column})
    names = [name for name in ("patient", *defaults) if name in rows]
    return rows.drop(columns=[name for name in names if (rows[name] == "").all()]), notes


def _qualify_patient_ids(ids: pd.Series, issuers: pd.Series) -> pd.Series:
    """Append the issuer to each id, as two hospitals can give one number to different patients.

    An id that also occurs without an issuer stays unqualified, so that no patient is split.
    """
    from covidjax.data.patient_ids import PLACEHOLDER_ID_PATTERN

    is_placeholder = ids.str.fullmatch(PLACEHOLDER_ID_PATTERN).astype(bool)
    is_unqualified = is_placeholder | ids.isin(ids[issuers == ""])
    return ids.where(is_unqualified, ids + "^^^" + issuers)  # HL7's notation
