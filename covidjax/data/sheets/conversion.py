"""Conversion of a table of text cells to a dataset of scans or of features."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from covidjax.data.dataset import Dataset, FeatureTable, ScanDataset
from covidjax.data.patient_ids import list_patient_id_notes
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets import id_columns, label_columns, row_selection
from covidjax.data.sheets.path_resolution import PathResolver
from covidjax.data.sources import feature_table
from covidjax.data.sources.feature_columns import pyradiomics
from covidjax.data.sources.manifest import standardize_columns
from covidjax.data.sources.manifest_validation import merge_repeated_rows, validate_manifest
from covidjax.data.sources.scan_index import build_scan_index
from covidjax.errors import InputError


def convert_cells_to_dataset(
    cells: pd.DataFrame,
    path: Path,
    options: ReadOptions,
    labelled: bool = True,
    feature_names: Sequence[str] = (),
    expects_scans: bool = False,
) -> Dataset:
    """Interpret a table as a manifest or as a feature table.

    Args:
        cells: Stripped text, with "" for blanks, under the table's own column names. Its unique
            index identifies rows in messages.
        path: The table's name in messages. Files are searched for from its parent directory.
        options: Its ``columns``, ``label_map``, ``where`` and ``image_directory`` are applied.
        labelled: If false, labels and splits are discarded after ``where``, as for a prediction.
        feature_names: If given, the table is a feature table with these columns.
        expects_scans: If true, a column of ids names scans, whatever numeric columns there are.
    """
    notes: list[str] = []
    cells = row_selection.drop_repeated_headers(cells, notes)
    sheet, new_names = standardize_columns(cells, options.columns, path)
    if list(cells.columns) == ["1", "2"] and {"path", "label"} & set(sheet) == {"path"}:
        sheet = sheet.rename(columns={"1": "label", "2": "label"})
        new_names = dict(zip(cells.columns, sheet.columns, strict=True))
        notes.append("The sheet has no header, so the column beside the paths is the label.")
    sheet = row_selection.drop_total_rows(sheet, cells.iloc[:, 0], notes)
    indicators = label_columns.find_indicator_columns(
        sheet.drop(columns=list(feature_names), errors="ignore")
    )

    resolver = PathResolver(path, options.image_directory)
    expects_scans = expects_scans or options.image_directory is not None
    is_manifest_requested = "path" in options.columns or expects_scans
    is_table = feature_names or (
        pyradiomics.is_pyradiomics_output(sheet) and not is_manifest_requested
    )
    if not is_table and "path" not in sheet:
        id_column = id_columns.find_id_column(sheet, resolver, indicators, expects_scans)
        is_table = id_column is None
        if id_column:
            sheet = sheet.assign(path=sheet[id_column])
            notes.append(f"The column {id_column!r} names the files.")

    sheet, filtered_columns = _select_rows(sheet, new_names, indicators, options, labelled, notes)
    data: Dataset
    if is_table:
        sheet = sheet.drop(columns=indicators)
        sheet.attrs = cells.attrs
        data = _parse_features(sheet, path, options, feature_names, notes)
    else:
        sheet = row_selection.drop_lateral_views(sheet, filtered_columns, notes)
        data = _index_manifest(sheet, resolver, options, labelled, notes)
    return dataclasses.replace(data, notes=(*notes, *data.notes))


def convert_cells_to_array_rows(
    cells: pd.DataFrame, path: Path, options: ReadOptions, labelled: bool, notes: list[str]
) -> pd.DataFrame:
    """Interpret a manifest whose scans are in memory. The result has a subset of the index."""
    sheet, new_names = standardize_columns(cells, options.columns, path)
    indicators = label_columns.find_indicator_columns(sheet)
    sheet, filtered_columns = _select_rows(sheet, new_names, indicators, options, labelled, notes)
    sheet = row_selection.drop_lateral_views(sheet, filtered_columns, notes)
    return validate_manifest(row_selection.map_labels(sheet, options.label_map, notes), path)


def _select_rows(
    sheet: pd.DataFrame,
    new_names: dict[str, str],
    indicators: list[str],
    options: ReadOptions,
    labelled: bool,
    notes: list[str],
) -> tuple[pd.DataFrame, list[str]]:
    """Derive the label column and apply ``where``. Also return the columns that it filtered."""
    if indicators and (labelled or "label" in options.where):
        sheet = label_columns.join_indicator_columns(sheet, indicators, options.label_map, notes)
    where = row_selection.match_where_columns(sheet, options.where, new_names)
    sheet = row_selection.filter_rows(sheet, where, notes)
    if not labelled:
        sheet = sheet.drop(columns=["label", "split"], errors="ignore")
    elif "label" in sheet and (sheet["label"] == "").all() and not options.label_map:
        sheet = sheet.drop(columns="label")
    return sheet, list(where)


def _parse_features(
    sheet: pd.DataFrame,
    path: Path,
    options: ReadOptions,
    feature_names: Sequence[str],
    notes: list[str],
) -> FeatureTable:
    sheet, radiomics_notes = pyradiomics.prepare_sheet(path, sheet, feature_names)
    notes += radiomics_notes
    mapped = row_selection.map_labels(sheet, options.label_map, notes)
    if "label" not in sheet:
        return feature_table.parse_feature_sheet(path, sheet, feature_names)
    # A column that encodes the original labels must be detected, even if the map merges them.
    labels = sheet["label"][mapped.index]
    sheet = mapped.assign(label=labels.mask(labels == "", mapped["label"]))
    table = feature_table.parse_feature_sheet(path, sheet, feature_names)
    classes = dict(zip(sheet["label"], mapped["label"], strict=True))
    labels = table.rows["label"].map(lambda label: classes.get(label, label))
    return dataclasses.replace(table, rows=table.rows.assign(label=labels))


def _index_manifest(
    sheet: pd.DataFrame,
    resolver: PathResolver,
    options: ReadOptions,
    labelled: bool,
    notes: list[str],
) -> ScanDataset:
    path = resolver.sheet_path
    if "label" in sheet:
        sheet = label_columns.join_annotation_rows(sheet, notes)
    rows = row_selection.map_labels(sheet, options.label_map, notes)
    blank_rows = rows.index[rows["path"] == ""]
    if len(blank_rows):
        raise InputError(f"{path} has no path in row {blank_rows[0]}. Add one or delete the row.")
    rows = id_columns.infer_patients(rows, notes)
    sheet = sheet.loc[rows.index]  # directories are named after the original labels
    rows["path"] = resolver.resolve_column(sheet, "path", notes)
    if "mask" in rows:
        mask_resolver = PathResolver(path, options.image_directory, is_for_masks=True)
        rows["mask"] = mask_resolver.resolve_column(sheet, "mask", notes)
        if len(self_masked := rows.index[rows["mask"] == rows["path"]]):
            raise InputError(
                f"In row {self_masked[0]} of {path}, the mask is the scan itself. "
                "List each mask with its directory."
            )
    unique_rows = merge_repeated_rows(validate_manifest(rows, path), resolver.root)
    if repeat_count := len(rows) - len(unique_rows):
        notes.append(f"Merged {repeat_count} of {len(rows)} rows, which repeat a file.")
    notes += list_patient_id_notes(unique_rows)
    data = build_scan_index(unique_rows, resolver.root, is_discovered=False, labelled=labelled)
    # Only masks that a manifest lists are also applied to the whole image.
    preprocessing = data.preprocessing.with_masking("mask" in rows)
    return dataclasses.replace(data, preprocessing=preprocessing)
