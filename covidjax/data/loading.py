"""Loading of datasets and prediction inputs, from paths or from objects in memory."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset, FeatureTable, ScanDataset, concatenate_datasets
from covidjax.data.display_paths import is_archive, load_archive, load_with_escaped_names
from covidjax.data.read_options import (
    NumberPair,
    ReadOptions,
    parse_columns,
    parse_image_directory,
    parse_label_map,
    parse_pixel_range,
    parse_where,
    parse_window,
)
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sheets.discovery import find_sheet
from covidjax.data.sheets.row_selection import select_samples
from covidjax.data.sources.archives import extract_archive
from covidjax.data.sources.in_memory import (
    index_arrays,
    is_pixel_array,
    list_volume_notes,
    load_dataframe,
)
from covidjax.data.sources.manifest_validation import check_class_sizes
from covidjax.data.sources.paths import (
    is_flat_directory,
    load_path,
    load_table,
    make_root_relative,
    reject_sheet_options,
    resolve_source,
    to_path,
)
from covidjax.data.sources.scan_index import build_scan_index
from covidjax.errors import InputError, format_list

logger = logging.getLogger(__name__)

DataSource: TypeAlias = str | Path | pd.DataFrame | Dataset
Inputs: TypeAlias = DataSource | np.ndarray | Iterable[DataSource | np.ndarray]


def load_dataset(
    source: Inputs,
    *,
    columns: Mapping[str, str | int] | None = None,
    label_map: Mapping[Any, str | None] | None = None,
    where: Mapping[str, Any] | None = None,
    image_directory: str | Path | None = None,
    patient_from: str | None = None,
    window: NumberPair | None = None,
    pixel_range: NumberPair | None = None,
    skip_unreadable: bool = False,
    labelled: bool = True,
) -> Dataset:
    """Index a labeled dataset, without decoding any pixels.

    Args:
        source: A directory with a subdirectory per class, a manifest, a feature table, a zip
            archive of one of these, the name of a public dataset, or ``tfds:NAME``. A directory's
            ``manifest.csv`` is used if present. A DataFrame is read like a manifest or a table.
        columns: The manifest's names for standard columns, such as ``{"label": "PCR result"}``.
            A number selects a column by position, from 1.
        label_map: The class for each label pattern, such as ``{"*COVID*": "COVID", "*": None}``.
            ``*`` is a wildcard, the first match wins, and None drops the rows.
        where: The values to keep in each column, such as ``{"view": ["PA", "AP"]}``. It applies
            before ``label_map``.
        image_directory: The directory to search for a manifest's files, instead of its own.
        patient_from: A regular expression whose first group is the patient id in a file's name.
        window: The CT window: "lung" (the default), "mediastinum", "bone", or (center, width).
        pixel_range: The stored values of black and white in files that state no units. It also
            overrides inferred Hounsfield units. The default is each file's own range.
        skip_unreadable: Whether to drop files that cannot be read, instead of raising an error.
        labelled: If false, a manifest without labels, a flat directory of images, or a list of
            paths and arrays is accepted.

    Returns:
        A ``ScanDataset`` or a ``FeatureTable``.
    """
    options = ReadOptions(
        columns=parse_columns(columns),
        label_map=parse_label_map(label_map),
        where=parse_where(where),
        image_directory=parse_image_directory(image_directory),
        patient_from=patient_from,
        window=parse_window(window),
        pixel_range=parse_pixel_range(pixel_range),
        skip_unreadable=skip_unreadable,
    )
    return load_dataset_with_options(source, options, labelled)


def load_dataset_with_options(
    source: Inputs, options: ReadOptions, labelled: bool = True, feature_names: Sequence[str] = ()
) -> Dataset:
    """Load ``source`` as ``load_dataset`` does, with the options in one object.

    If a model's ``feature_names`` are given, only those columns of a table are features.
    """
    data = load_with_escaped_names(lambda: _load_source(source, options, labelled, feature_names))
    name = source if isinstance(source, str | os.PathLike) else "The data"
    if labelled:
        if "label" not in data.rows:
            raise InputError(
                f"{name} has no 'label' column. Select one with `columns={{'label': NAME}}`. "
                f"Its columns are {_describe_columns(data)}."
            )
        check_class_sizes(data.rows["label"], name)
    if options.patient_from is not None:
        from covidjax.data.patient_ids import assign_patients

        data = assign_patients(data, options.patient_from)
    data = dataclasses.replace(data, read_options=data.read_options.with_overrides(options))
    if isinstance(data, ScanDataset) and (options.window or options.pixel_range):
        preprocessing = data.preprocessing.with_step(data.read_options.intensity)
        data = dataclasses.replace(data, preprocessing=preprocessing)
    _log_summary(data, [source])
    return data


def load_inputs(
    inputs: Inputs,
    feature_names: Sequence[str] = (),
    options: ReadOptions = ReadOptions(),  # noqa: B008  # immutable
) -> Dataset:
    """Index the inputs of a prediction, in the given order.

    Args:
        inputs: Any number of scans, directories, manifests and arrays, or one feature table.
        feature_names: The columns to read from a feature table, if the model names them.
        options: Its ``columns``, ``where`` and ``image_directory`` apply to the inputs.
    """
    if isinstance(inputs, Dataset):
        return _check_dataset_type(inputs)
    sources = _list_sources(inputs)
    data = load_with_escaped_names(lambda: _index_inputs(sources, feature_names, options))
    _log_summary(data, sources)
    return data


def load_sheet_labels(path: Path, options: ReadOptions) -> Dataset | None:
    """Load a manifest, or that of a directory or an archive, with any labels and without logging.

    Returns None if there is no manifest.
    """
    content = extract_archive(path) if is_archive(path) else path
    if not (find_sheet(content, options) if content.is_dir() else is_sheet(content)):
        return None
    return load_with_escaped_names(lambda: _load_source(path, options, False, ()))


def _load_source(
    source: Inputs, options: ReadOptions, labelled: bool, feature_names: Sequence[str]
) -> Dataset:
    if isinstance(source, Dataset):
        reject_sheet_options(source, dataclasses.replace(options, columns={}))
        return select_samples(_check_dataset_type(source), options)
    if isinstance(source, pd.DataFrame):
        return load_dataframe(source, options, True, feature_names)
    if not labelled and not isinstance(source, str | os.PathLike):
        return _index_inputs(_list_sources(source), (), options)
    path = to_path(source)
    if is_archive(path):
        return load_archive(
            path, lambda directory: _load_source(directory, options, labelled, feature_names)
        )
    if not labelled and is_flat_directory(path, options):
        reject_sheet_options(path, options)
        data = select_samples(_index_inputs([path], (), ReadOptions()), options)
    else:
        data = load_path(
            resolve_source(source), options, feature_names=feature_names, requires_classes=labelled
        )
    return dataclasses.replace(data, name=path.absolute().name or data.name)


def _list_sources(inputs: Any) -> list[Any]:
    """Return one entry per input. An array is one scan, unless it has an axis too many for that."""
    if is_pixel_array(inputs):
        return list(inputs) if np.ndim(inputs) > 3 else [inputs]
    is_single = isinstance(inputs, str | pd.DataFrame) or not isinstance(inputs, Iterable)
    return [inputs] if is_single else list(inputs)


def _log_summary(data: Dataset, sources: Sequence[object]) -> None:
    """Log the notes as one message, except those that were logged when a source was loaded."""
    logged = {note for source in sources if isinstance(source, Dataset) for note in source.notes}
    if notes := [note for note in data.notes if note not in logged]:
        logger.warning("Notes on the data:%s", "".join(f"\n  - {note}" for note in notes))


def _describe_columns(data: Dataset) -> str:
    names = data.feature_names if isinstance(data, FeatureTable) else ()
    examples = (f"{name} ({cell!r})" for name, cell in data.rows.iloc[0].items())
    return format_list([*examples, *names], 30)


def _index_inputs(
    sources: Sequence[Any], feature_names: Sequence[str], options: ReadOptions
) -> Dataset:
    loaded = [
        index_arrays([source], index)
        if is_pixel_array(source)
        else _load_table_or_get_path(source, feature_names, options)
        for index, source in enumerate(sources)
    ]
    if options.image_directory and all(isinstance(item, Path) for item in loaded):
        reject_sheet_options(format_list(loaded, 3), options)
    for item in loaded:
        if isinstance(item, FeatureTable):
            if len(loaded) == 1:
                return item
            raise InputError(
                f"A feature table must be the only input, but {item.rows['path'].iloc[0]} is from "
                f"a table among {len(loaded)} inputs. Predict on the table separately."
            )
    datasets = []
    # Consecutive paths are indexed together, so that their headers are read in parallel.
    for is_path, items in itertools.groupby(loaded, lambda item: isinstance(item, Path)):
        if is_path:
            rows = pd.DataFrame({"path": [to_path(item).as_posix() for item in items]})
            data = build_scan_index(rows, Path(), is_discovered=False, labelled=False)
            datasets.append(select_samples(data, options))
        else:
            datasets += [item for item in items if isinstance(item, ScanDataset)]
    data = concatenate_datasets(datasets)
    return dataclasses.replace(data, notes=(*data.notes, *list_volume_notes(sources)))


def _load_table_or_get_path(
    source: DataSource, feature_names: Sequence[str], options: ReadOptions
) -> Dataset | Path:
    """Load a table or an archive. For a scan or a directory of scans, return its path."""
    if isinstance(source, Dataset):
        return _check_dataset_type(source)
    if isinstance(source, pd.DataFrame):
        return make_root_relative(load_dataframe(source, options, False, feature_names))
    path = to_path(source)
    if is_archive(path):
        return load_archive(path, lambda files: _index_inputs([files], feature_names, options))
    table = load_table(path, options, feature_names)
    return path if table is None else table


def _check_dataset_type(data: Dataset) -> Dataset:
    if not isinstance(data, ScanDataset | FeatureTable):
        raise InputError(
            f"The data must be a ScanDataset or a FeatureTable, got a {type(data).__name__}. "
            "Use load_dataset, or construct one of those from covidjax.data.dataset."
        )
    return data
