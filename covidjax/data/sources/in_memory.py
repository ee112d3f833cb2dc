"""Datasets of arrays and DataFrames, which are interpreted as the equivalent files would be."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset, ScanDataset
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets.conversion import convert_cells_to_array_rows, convert_cells_to_dataset
from covidjax.data.sources.feature_table import build_matrix_table
from covidjax.data.sources.manifest_validation import validate_manifest
from covidjax.errors import InputError
from covidjax.imaging.scan import MAX_CHANNELS

# The names of these sources in messages and outputs.
ARRAYS_NAME = Path("arrays")
DATAFRAME_NAME = Path("DataFrame")


def is_pixel_array(value: object) -> bool:
    """Return True for an array of any library, or a Pillow image, but not for a list of scans."""
    if isinstance(value, pd.DataFrame | pd.Series | np.generic):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUS"
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def index_arrays(arrays: Iterable[Any], first_index: int = 0) -> ScanDataset:
    """Return an unlabeled scan per array, named ``arrays:INDEX``. No array is copied."""
    objects = np.fromiter(map(_convert_to_numpy, arrays), object)
    paths = [f"{ARRAYS_NAME}:{first_index + index}" for index in range(len(objects))]
    return ScanDataset(pd.DataFrame({"path": paths}, dtype=str), arrays=objects)


def list_volume_notes(sources: Sequence[Any]) -> list[str]:
    """Return a note if the only source is an array that could also be a batch of images."""
    if len(sources) != 1 or not is_pixel_array(sources[0]):
        return []
    shape = np.shape(sources[0])
    if len(shape) != 3 or min(shape) <= MAX_CHANNELS:
        return []
    return [f"The array is one volume of {shape[0]} slices. For separate images, pass list(array)."]


def load_arrays(images: Any, labels: Any, patients: Any) -> Dataset:
    """Implement :meth:`covidjax.Dataset.from_arrays`."""
    if not isinstance(images, pd.DataFrame):
        images = np.atleast_1d(images) if is_pixel_array(images) else list(images)
    if not len(images):
        raise InputError("images must have at least one image or feature row, got none.")
    columns = {}
    for parameter, values in {"labels": labels, "patients": patients}.items():
        if values is None:
            continue
        if np.shape(values) not in [(len(images),), (len(images), 1)]:
            raise InputError(
                f"{parameter} must have one value for each of {len(images)} images, "
                f"got shape {np.shape(values)}."
            )
        columns[parameter.removesuffix("s")] = np.asarray(values, object).ravel()
    metadata = pd.DataFrame(columns, range(len(images))).infer_objects()
    rows = validate_manifest(_convert_to_cells(metadata), ARRAYS_NAME)
    if not isinstance(images, pd.DataFrame) and isinstance(images[0], str | os.PathLike):
        images = pd.DataFrame({"path": images})
    if isinstance(images, pd.DataFrame):
        table = _flatten_column_names(images).assign(
            **{name: rows[name].to_numpy() for name in rows}
        )
        return load_dataframe(table, ReadOptions(), labelled=True)
    if np.ndim(images[0]) == 1:
        return build_matrix_table(ARRAYS_NAME, rows, np.asarray(images))
    data = index_arrays(images)
    return data.convert_type(ScanDataset, rows=data.rows.join(rows))


def load_dataframe(
    table: pd.DataFrame, options: ReadOptions, labelled: bool, feature_names: Sequence[str] = ()
) -> Dataset:
    """Read a manifest or a feature table. A column of arrays can replace the column of paths.

    Messages identify rows by their position, from 0.
    """
    if table.empty:
        raise InputError(f"The DataFrame needs a row per sample, got shape {table.shape}.")
    index_names = [name for name in table.index.names if name and name not in table]
    table = table.reset_index(index_names) if index_names else table
    table = _flatten_column_names(table.reset_index(drop=True))
    is_image_column = np.array(
        [is_pixel_array(cell) and np.ndim(cell) > 1 for cell in table.iloc[0]]
    )
    if is_image_column.sum() > 1:
        names = table.columns[is_image_column].tolist()
        raise InputError(f"The DataFrame must have one column of arrays, got {names}.")
    cells = _convert_to_cells(table.loc[:, ~is_image_column])
    if not is_image_column.any():
        cells.attrs["delimiter"] = ","
        return convert_cells_to_dataset(cells, DATAFRAME_NAME, options, labelled, feature_names)
    notes: list[str] = []
    rows = convert_cells_to_array_rows(cells, DATAFRAME_NAME, options, labelled, notes)
    data = index_arrays(table.iloc[:, is_image_column.argmax()]).subset(rows.index.to_numpy())
    rows = data.rows.join(rows.drop(columns="path", errors="ignore").reset_index(drop=True))
    return data.convert_type(ScanDataset, rows=rows, notes=tuple(notes))


def _flatten_column_names(table: pd.DataFrame) -> pd.DataFrame:
    """Make each name text, joining the levels of a MultiIndex as ``groupby().agg()`` gives."""
    levels = [name if isinstance(name, tuple) else [name] for name in table.columns]
    return table.set_axis([" ".join(map(str, parts)).strip() for parts in levels], axis=1)


def _convert_to_numpy(image: Any) -> np.ndarray:
    if getattr(image, "mode", None) in ("P", "CMYK", "YCbCr"):  # Pillow's values are then not RGB
        image = image.convert("RGB")
    return np.asarray(image)


def _convert_to_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return the cells as a sheet's text, in which a missing value is blank."""

    def convert_column(column: pd.Series) -> pd.Series:
        # A missing value turns a column of integers into floats.
        values = column.convert_dtypes() if column.hasnans else column
        return values.astype(str).str.strip().mask(column.isna(), "")

    return table.apply(convert_column) if len(table.columns) else table
