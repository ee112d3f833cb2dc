"""Loading of an evaluation's saved models, its data and its external test sets."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from covidjax.data.dataset import Dataset, FeatureTable
from covidjax.data.fold_column import attach_fold_column, format_feature_cells
from covidjax.data.labels import normalize_class_name, normalize_column_name
from covidjax.data.loading import DataSource, load_dataset_with_options
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sheets.discovery import find_sheet
from covidjax.data.sheets.row_selection import UNUSED_PATTERNS_NOTE
from covidjax.data.sources.manifest import read_cells, standardize_columns
from covidjax.data.sources.paths import resolve_source
from covidjax.errors import InputError, format_list
from covidjax.inference.model import Model, load_model

ModelSource: TypeAlias = Model | str | Path
ModelSources: TypeAlias = ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]
DataSources: TypeAlias = DataSource | Sequence[DataSource] | Mapping[str, DataSource]


def load_models(sources: ModelSources) -> dict[str, Model]:
    """Return the models by their names in the report, with one spelling of the classes."""
    items = list_sources(sources)
    models = [item if isinstance(item, Model) else load_model(item) for item in items]
    if not models:
        raise InputError("`model` is empty. Give at least one model, or omit it.")
    names = [model.card["method"] for model in models]
    if len(models) > 1 or isinstance(sources, Mapping):
        names = _name_sources(sources, names)
    classes = models[0].classes
    for index, model in enumerate(models):
        if [*map(normalize_class_name, model.classes)] != [*map(normalize_class_name, classes)]:
            raise InputError(
                f"Each `model` must have the same classes, but {names[0]} has "
                f"{format_list(classes)} and {names[index]} has {format_list(model.classes)}. "
                "Evaluate them separately."
            )
        if model.classes != classes:
            card = model.card.copy()
            card["classes"] = classes
            card["positive"] = model.positive and classes[model.classes.index(model.positive)]
            models[index] = dataclasses.replace(model, card=card)
    return dict(zip(names, models, strict=True))


def load_evaluation_sets(
    source: DataSource,
    external: DataSources,
    options: ReadOptions,
    models: Mapping[str, Model],
    fold_column: str | Path | None,
) -> tuple[Dataset, dict[str, Dataset]]:
    """Return the data with its ``fold_column`` attached, and the external sets by name.

    An external set that is not loaded yet takes the data's label map and ``skip_unreadable``, and
    those of its ``columns`` and ``where`` that it has the columns for.
    """
    external_sources = list_sources(external)
    all_names = (name for model in models.values() for name in model.card["feature_names"] or ())
    feature_names: Sequence[str] = list(dict.fromkeys(all_names))
    if external_sources:
        data = _load_with_applicable_filters(source, options, feature_names)
    else:
        data = load_dataset_with_options(source, options, feature_names=feature_names)
    if fold_column:
        data = attach_fold_column(data, fold_column)  # so the external sets need no such feature
    if not external_sources:
        return data, {}

    options = data.read_options.with_overrides(ReadOptions(where=options.where))
    if isinstance(data, FeatureTable) and not models:
        feature_names = data.feature_names
    datasets = []
    for item in external_sources:
        if not isinstance(item, Dataset):
            header = _list_sheet_columns(item, {})
            columns = {
                k: n for k, n in options.columns.items() if normalize_column_name(n) in header
            }
            shared_options = ReadOptions(
                columns, options.label_map, options.where, skip_unreadable=options.skip_unreadable
            )
            item = _load_with_applicable_filters(item, shared_options, feature_names)
        datasets.append(item)
    applied_filters = {name for item in (data, *datasets) for name in item.read_options.where}
    if unknown := [name for name in options.where if name not in applied_filters]:
        raise InputError(f"`where` names the column {unknown[0]!r}, which none of the sets has.")
    names = _name_sources(external, [item.name for item in datasets], data.name)
    data, *datasets = map(_drop_unused_patterns_note, [data, *datasets])
    return data, dict(zip(names, datasets, strict=True))


def _drop_unused_patterns_note(data: Dataset) -> Dataset:
    """The sets share one label map, so each is expected to leave some patterns unused."""
    notes = tuple(note for note in data.notes if not note.startswith(UNUSED_PATTERNS_NOTE))
    return dataclasses.replace(data, notes=notes)


def attach_subgroup_features(data: Dataset, by: Sequence[str]) -> Dataset:
    """Copy the features that ``by`` names into a table's ``rows``. They remain features."""
    if not isinstance(data, FeatureTable):
        return data
    keys = set(map(normalize_column_name, by)) - set(map(normalize_column_name, data.rows))
    columns = {
        name: format_feature_cells(data, index)
        for index, name in enumerate(data.feature_names)
        if normalize_column_name(name) in keys
    }
    return dataclasses.replace(data, rows=data.rows.assign(**columns))


def list_sources(sources: Any) -> list[Any]:
    """Return the items of a list, the values of a mapping, or the one source."""
    if isinstance(sources, Mapping):
        return list(sources.values())
    is_single = isinstance(sources, str | pd.DataFrame) or not isinstance(sources, Iterable)
    return [sources] if is_single else list(sources)


def _name_sources(sources: object, default_names: list[str], reserved_name: str = "") -> list[str]:
    """Return a mapping's keys, or else the paths' ends, distinct and not ``reserved_name``."""
    if isinstance(sources, Mapping):
        return list(map(str, sources))
    paths = [
        Path(item).expanduser().resolve() if isinstance(item, str | os.PathLike) else Path(default)
        for item, default in zip(list_sources(sources), default_names, strict=True)
    ]
    counts = collections.Counter([reserved_name, *(path.name for path in paths)])
    names = [path.name if counts[path.name] == 1 else "/".join(path.parts[-2:]) for path in paths]
    return [
        name if [reserved_name, *names].count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(names, start=1)
    ]


def _load_with_applicable_filters(
    source: DataSource, options: ReadOptions, feature_names: Sequence[str]
) -> Dataset:
    """Load ``source``, without the filters in ``options.where`` whose columns it lacks."""
    if options.where:
        available = _list_sheet_columns(source, options.columns)
        if not available:  # the columns are known only after loading
            unfiltered = dataclasses.replace(options, where={}, label_map={})
            source = load_dataset_with_options(source, unfiltered, feature_names=feature_names)
            available = set(map(normalize_column_name, source.rows))
            options = ReadOptions(label_map=options.label_map, where=options.where)
        where = {k: v for k, v in options.where.items() if normalize_column_name(k) in available}
        options = dataclasses.replace(options, where=where)
    return load_dataset_with_options(source, options, feature_names=feature_names)


def _list_sheet_columns(source: DataSource, columns: Mapping[str, str]) -> set[str]:
    """Return the normalized names, own and standard, of the columns of the source's sheet."""
    if isinstance(source, pd.DataFrame):
        return set(map(normalize_column_name, source))
    if isinstance(source, Dataset):
        return set()
    path = resolve_source(source)
    sheet = find_sheet(path, ReadOptions(columns)) if path.is_dir() else path
    if sheet is None or not (is_sheet(sheet) and sheet.is_file()):
        return set()
    cells = read_cells(sheet, columns=columns)
    standard_names = standardize_columns(cells, columns, sheet)[0].columns
    return set(map(normalize_column_name, [*cells.columns, *standard_names]))
