"""Metrics with confidence intervals: overall, per class, per subgroup and between methods."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from covidjax.data.dataset import ORIGIN_COLUMNS, Dataset
from covidjax.data.labels import find_class_index
from covidjax.data.sources.manifest import normalize_column_name
from covidjax.data.sources.manifest_validation import canonicalize_values
from covidjax.errors import InputError
from covidjax.evaluation.cross_validation import CrossValidationResult
from covidjax.evaluation.statistics_description import describe_statistics
from covidjax.metrics.classification import Outcomes
from covidjax.metrics.intervals import (
    MethodStatistics,
    adjust_p_values,
    compute_statistics,
    estimate_differences,
    estimate_metrics,
    estimate_summary,
)

MAX_SUBGROUPS = 50
MAX_UNBINNED_VALUES = 8  # a numeric column with more distinct values is binned into quartiles
BLANK_SUBGROUP = "(blank)"


def resolve_subgroup_columns(data: Dataset, requested: Sequence[str]) -> list[str]:
    """Return the origin columns that vary, followed by the ``requested`` columns."""
    available = {normalize_column_name(name): name for name in data.rows}
    columns = [
        name
        for name in ORIGIN_COLUMNS
        if name in data.rows and 1 < data.rows[name].nunique() <= MAX_SUBGROUPS
    ]
    for name in requested:
        column = available.get(normalize_column_name(name))
        if column is None:
            raise InputError(
                f"`by={name!r}`: the data has no such column, only {', '.join(data.rows)}."
            )
        subgroup_count = _assign_subgroups(data.rows[column]).nunique()
        if subgroup_count > MAX_SUBGROUPS:
            raise InputError(
                f"`by={name!r}`: the column has {subgroup_count} values, more than "
                f"{MAX_SUBGROUPS}. Merge them into fewer subgroups."
            )
        columns.append(column)
    return list(dict.fromkeys(columns))


def score_results(
    results: dict[str, CrossValidationResult],
    positive: str | None,
    subgroup_columns: list[str],
    seed: int,
) -> dict[str, Any]:
    """Return the keys ``methods``, ``differences`` and ``statistics`` of ``metrics.json``.

    Args:
        results: Each method's predictions, on the same test rows.
        positive: The class whose sensitivity, specificity and so on are reported as overall.
        subgroup_columns: The columns to compute subgroup metrics for.
        seed: The seed of the Monte Carlo test of the calibration error.
    """
    from sklearn.metrics import confusion_matrix

    test_data = next(iter(results.values())).test_data
    subgroup_rows = {name: _list_subgroup_rows(test_data.rows[name]) for name in subgroup_columns}
    methods = {}
    statistics = {}
    for name, result in results.items():
        classes = result.models[0].classes
        outcomes = result.outcomes
        positive_index = None if positive is None else find_class_index(classes, positive)
        statistics[name] = compute_statistics(outcomes, positive_index)
        per_class = map(estimate_metrics, statistics[name].per_class)
        subgroups = {
            column: {
                value: _score_subgroup(outcomes.select_rows(rows), classes, positive_index, seed)
                for value, rows in subgroup_rows[column]
            }
            for column in subgroup_columns
        }
        confusion = confusion_matrix(
            outcomes.labels, outcomes.predicted, labels=range(len(classes))
        )
        methods[name] = estimate_summary(statistics[name], seed) | {
            "per_class": dict(zip(classes, per_class, strict=True)),
            "confusion_matrix": confusion.tolist(),
            "subgroups": subgroups,
            "thresholds": [model.card["threshold"] for model in result.models],
        }
    return {
        "methods": methods,
        "differences": _compare_methods(statistics, seed),
        "statistics": describe_statistics(test_data, len(results)),
    }


def _score_subgroup(
    outcomes: Outcomes, classes: list[str], positive_index: int | None, seed: int
) -> dict[str, Any]:
    class_counts = np.bincount(outcomes.labels, minlength=len(classes)).tolist()
    return {
        "count": len(outcomes.labels),
        "class_counts": dict(zip(classes, class_counts, strict=True)),
    } | estimate_summary(compute_statistics(outcomes, positive_index), seed)


def _compare_methods(statistics: dict[str, MethodStatistics], seed: int) -> list[dict[str, Any]]:
    """Test each pair of methods, and correct each metric's p-values for the number of pairs."""
    pairs = {
        (first, second): estimate_differences(statistics[first], statistics[second], seed)
        for first, second in itertools.combinations(statistics, 2)
    }
    for name in next(iter(pairs.values()), ()):
        family = [differences[name] for differences in pairs.values()]
        adjusted = adjust_p_values([estimate["p_value"] for estimate in family])
        for estimate, p_value in zip(family, adjusted, strict=True):
            estimate["p_adjusted"] = p_value
    return [
        {"first": first, "second": second} | differences
        for (first, second), differences in pairs.items()
    ]


def _list_subgroup_rows(cells: pd.Series) -> list[tuple[str, np.ndarray]]:
    subgroups = cells.groupby(_assign_subgroups(cells), observed=True)
    return [(str(value), rows.index.to_numpy()) for value, rows in subgroups]


def _assign_subgroups(cells: pd.Series) -> pd.Series:
    """Return each cell's subgroup: its value or, for a continuous column, its quartile's range."""
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    numbers = numbers.where(np.isfinite(numbers))
    texts = canonicalize_values(cells).replace("", BLANK_SUBGROUP)
    if numbers.nunique() <= MAX_UNBINNED_VALUES:
        return texts
    bins = numbers.groupby(np.searchsorted(numbers.quantile([0.25, 0.5, 0.75]), numbers))
    ranges = bins.transform("min").map("{:g} to ".format) + bins.transform("max").map("{:g}".format)
    names = ranges.where(numbers.notna(), texts)
    return names.astype(pd.CategoricalDtype(names[numbers.sort_values().index].unique()))
