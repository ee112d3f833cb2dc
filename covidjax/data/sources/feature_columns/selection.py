"""Selection of the columns that a model was trained on, from a table that is loaded already."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from covidjax.data.dataset import FeatureTable
from covidjax.data.sources.feature_columns.number_parsing import parse_columns
from covidjax.errors import InputError, format_list


def make_positional_names(column_count: int) -> tuple[str, ...]:
    """Name the columns of a matrix. No name matches one of a matrix with another width."""
    return tuple(f"column {number} of {column_count}" for number in range(1, column_count + 1))


def select_features(table: FeatureTable, names: Sequence[str], feature_count: int) -> FeatureTable:
    """Return ``table`` with exactly a model's features, in the order of its training data.

    Args:
        table: The columns that loading excluded are taken from its ``rows``.
        names: The model's feature names; empty if its table had none.
        feature_count: The number of the model's features.
    """
    table_names = table.feature_names or make_positional_names(table.features.shape[1])
    available_names = {*table_names, *table.rows}
    selected_names = tuple(names) or make_positional_names(feature_count)
    if not available_names.issuperset(selected_names) and not (names and table.feature_names):
        if len(table_names) != feature_count:
            raise InputError(
                f"The model takes {feature_count} features, got {len(table_names)}. "
                "Extract them in the same way as for training."
            )
        return table
    if selected_names == table_names:
        return table
    check_feature_names(selected_names, available_names)
    columns = dict(zip(table_names, table.features.T, strict=True))
    excluded_names = [name for name in selected_names if name not in columns]
    columns |= parse_columns(table.rows[excluded_names])
    matrix = np.column_stack([columns[name] for name in selected_names])
    features = convert_features(matrix, selected_names, pd.Index(table.rows["path"]), table.name)
    notes = list(table.notes)
    if excluded_names:
        notes.append(format_column_note("Restored as the model's features", excluded_names))
    if unused_names := sorted(set(table_names) - set(selected_names)):
        notes.append(format_column_note("Not among the model's features", unused_names))
    # A ValidatedTable is converted, because its hashes are those of the old columns.
    return table.convert_type(
        FeatureTable, features=features, feature_names=selected_names, notes=tuple(notes)
    )


def check_feature_names(names: Sequence[str], available_names: Collection[str]) -> None:
    if missing_names := [name for name in names if name not in available_names]:
        raise InputError(
            f"The table lacks the model's features {format_list(missing_names)}. Add those columns."
        )


def convert_features(
    matrix: np.ndarray, names: Sequence[str], row_names: pd.Index, source: object
) -> np.ndarray:
    """Return the (rows, feature_count) ``matrix`` as floats, or raise if it is not finite."""
    with np.errstate(over="ignore"):
        features = matrix.astype(np.float32)
    if not features.size:
        raise InputError(f"{source} contains no features: the matrix has shape {features.shape}.")
    invalid_cells = np.argwhere(~np.isfinite(features))
    if len(invalid_cells):
        row, column = invalid_cells[0]
        raise InputError(
            f"{source} has {len(invalid_cells)} feature values that are NaN, infinite or not plain "
            f"numbers. The first is in row {row_names[row]}, column "
            f"{names[column] if names else column}. Impute those values, or remove their rows or "
            "columns. Write numbers without units and thousands separators."
        )
    return matrix.astype(np.float64, copy=False) if matrix.dtype.itemsize >= 8 else features


def format_column_note(description: str, names: Sequence[str]) -> str:
    """Return a sentence for ``Dataset.notes`` that counts and lists the columns ``names``."""
    noun = "column" if len(names) == 1 else "columns"
    return f"{description}: {len(names)} {noun} ({format_list(names, 5)})."
