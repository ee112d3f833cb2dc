"""The cases among uploaded files, and among the inputs that the command line names."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pandas as pd

from covidjax.data.dataset import ScanDataset
from covidjax.data.exports.directory_walk import list_directory, may_be_dicom
from covidjax.data.exports.exclusions import summarize_exclusions
from covidjax.data.labels import LabelMap
from covidjax.data.loading import load_inputs
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sources.scan_index import build_scan_index, get_skip_errors
from covidjax.errors import InputError
from covidjax.imaging.data_files import list_content_files
from covidjax.imaging.readers.stack import DecodeError
from covidjax.imaging.scan import RASTER_SUFFIXES, Scan, has_suffix, is_dicom
from covidjax.inference.model import Model
from covidjax.serving.labels import (
    infer_directory_labels,
    read_sheet_labels,
    spell_as_class,
    warn_unknown_labels,
)
from covidjax.serving.uploads import Upload, UploadedFile

SHEET_ERROR = "it is a table, and uploaded tables are not read; upload the scans themselves"
MASK_ERROR = "the model needs a mask; upload directories images/ and masks/ with equal file names"
UNUSED_ERROR = "it repeats a slice, is hidden, or its study has a better image; send it alone"


class Case(NamedTuple):
    """One image or volume. If ``error`` is set, the scan must not be read."""

    name: str
    scan: Scan
    error: str = ""
    label: str | None = None


def index_inputs(model: Model, paths: Sequence[Path], options: ReadOptions) -> list[Case]:
    """Return the cases that ``predict`` has for ``paths``, with any labels that those give."""
    if not paths:
        return []
    data = load_inputs(paths, options=dataclasses.replace(options, label_map={}))
    data = model.attach_preprocessing(data)
    assert isinstance(data, ScanDataset)
    cases = _add_directory_labels(model, _list_cases(data), options.label_map)
    if sheet_labels := read_sheet_labels(paths, options):
        for index, case in enumerate(cases):
            if label := sheet_labels.get(case.scan.files[0].resolve()):
                cases[index] = case._replace(label=spell_as_class(model.classes, label))
    labels = [case.label for case in cases if case.label]
    warn_unknown_labels(model.classes, labels, options.label_map)
    drops_rows = "" in options.label_map.values()
    return [case for case in cases if case.label or not drops_rows]


def index_upload(model: Model, upload: Upload) -> tuple[list[Case], list[str]]:
    """Return an upload's cases in the order of its files, and notes on what was left out.

    The files are read as one directory, so the slices of a series become one case. Manifests are
    never read. Each top-level file or directory that is part of no case gets a case of its own.
    """
    upload.extract_archives()
    files = [file for file in upload.files if not file.error]
    is_flat = all("/" not in f.path and has_suffix(Path(f.path), RASTER_SUFFIXES) for f in files)
    cases, notes = ([], []) if is_flat else _index_directory(upload)
    used_paths = {path for case in cases for path in _list_used_paths(case, upload.directory)}
    unused_paths = dict.fromkeys(PurePosixPath(file.path).parts[0] for file in files)
    cases += _index_unused_paths(upload, [path for path in unused_paths if path not in used_paths])
    cases += [
        Case(file.path, Scan(upload.directory / file.path), file.error)
        for file in upload.files
        if file.error
    ]
    cases = _restore_names([_check_mask(model, case) for case in cases], upload)
    return _add_directory_labels(model, cases, {}), notes


def _add_directory_labels(model: Model, cases: list[Case], label_map: LabelMap) -> list[Case]:
    labels = infer_directory_labels(model.classes, [case.name for case in cases], label_map)
    return [case._replace(label=label) for case, label in zip(cases, labels, strict=True)]


def _list_cases(data: ScanDataset) -> list[Case]:
    errors = get_skip_errors(data)
    rows = enumerate(zip(data.rows["path"], data.scans, strict=True))
    return [Case(path, scan, errors.get(row, "")) for row, (path, scan) in rows]


def _index_directory(upload: Upload) -> tuple[list[Case], list[str]]:
    """Return cases and notes. A top-level file that the walk omits gets a case, and so no note."""
    directory = upload.directory
    try:
        listing = list_directory(directory)
    except InputError as error:  # there is no scan
        has_subdirectory = any(path.is_dir() for path in directory.iterdir())
        return [], [upload.hide_directory(str(error))] if has_subdirectory else []
    notes = summarize_exclusions(
        [e for e in listing.exclusions if "/" in e.path or (directory / e.path).is_dir()]
    )
    rows = pd.DataFrame({"path": [image.as_posix() for image in listing.images]})
    try:
        data = build_scan_index(rows, directory, is_discovered=True, labelled=False, notes=notes)
    except InputError as error:  # there is no chest scan
        return [], [upload.hide_directory(str(error))]
    return _list_cases(data), list(data.notes)


def _list_used_paths(case: Case, directory: Path) -> set[str]:
    """Return the top-level entries of ``directory`` that contain a file of ``case``."""
    files = [*case.scan.files, *filter(None, [case.scan.mask])]
    with contextlib.suppress(DecodeError):  # scoring reports it
        files = list_content_files(files)
    return {file.relative_to(directory).parts[0] for file in files}


def _index_unused_paths(upload: Upload, paths: list[str]) -> list[Case]:
    """Return a case for each top-level entry that the directory's index does not include."""
    cases = []
    dicom_paths = []
    for path in paths:
        file = upload.directory / path
        if file.is_dir():
            cases.append(Case(path, Scan(file), "it contains no chest scan"))
        elif may_be_dicom(path) and is_dicom(file):
            dicom_paths.append(path)
        else:
            cases.append(Case(path, Scan(file), SHEET_ERROR if is_sheet(file) else ""))
    if dicom_paths:  # a file that is listed by name gets its reason as an error
        rows = pd.DataFrame({"path": dicom_paths})
        data = build_scan_index(rows, upload.directory, is_discovered=False, labelled=False)
        cases += [case._replace(error=case.error or UNUSED_ERROR) for case in _list_cases(data)]
    return cases


def _check_mask(model: Model, case: Case) -> Case:
    """Apply the rules of ``Model.attach_preprocessing`` to one case, without raising."""
    if model.preprocessing.is_masked:
        return case if case.scan.mask or case.error else case._replace(error=MASK_ERROR)
    if model.card["region"] == "lungs":
        return case
    return case._replace(scan=dataclasses.replace(case.scan, mask=None))


def _restore_names(cases: list[Case], upload: Upload) -> list[Case]:
    """Give the cases the client's names and order. A loose series is named by its first file."""
    indices = {upload.directory / file.path: index for index, file in enumerate(upload.files)}
    names = {file.path: file.name for file in upload.files}

    def find_first_index(case: Case) -> int:
        paths = (path for file in case.scan.files for path in (file, *file.parents))
        return min((indices[path] for path in paths if path in indices), default=0)

    def restore_name(case: Case, first_file: UploadedFile) -> Case:
        if case.name.startswith(f"{first_file.path}/"):  # a member of an archive
            return case._replace(name=first_file.name + case.name.removeprefix(first_file.path))
        name = first_file.name if case.name == "." else names.get(case.name, case.name)
        return case._replace(name=name)

    ordered = sorted(((find_first_index(case), case) for case in cases), key=lambda pair: pair[0])
    return [restore_name(case, upload.files[index]) for index, case in ordered]
