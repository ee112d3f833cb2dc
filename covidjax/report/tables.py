"""The result tables, in one form that the page, the terminal, Markdown and LaTeX all render."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from covidjax.report import descriptions
from covidjax.report.descriptions import Metrics, get_set_name
from covidjax.report.formatting import METRIC_TITLES, format_p_value, format_percentages

HEADLINE_METRICS = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "auc")
CLASS_METRICS = ("sensitivity", "specificity", "precision", "npv", "f1", "auc")
Cell: TypeAlias = tuple[str, str]  # a value, and its interval or ""


class Row(NamedTuple):
    """A row of a table. Consecutive rows of one ``group`` have it as a heading, unless it is ""."""

    group: str
    label: str
    cells: Sequence[Cell]


class Table(NamedTuple):
    """Formatted results as plain text, which each output format must escape.

    Attributes:
        title: A heading, without a period.
        note: Sentences that give the units and methods.
        headers: The header of the labels, then that of each column of cells.
        rows: Empty if the evaluation has no such results.
    """

    title: str
    note: str
    headers: Sequence[str]
    rows: Sequence[Row]


def group_rows(rows: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    return [(name, list(group)) for name, group in itertools.groupby(rows, lambda row: row.group)]


def join_cell(cell: Cell) -> str:
    return " ".join(cell).strip()


def iterate_methods(test_sets: Sequence[Metrics]) -> Iterator[tuple[Metrics, str, dict[str, Any]]]:
    """Yield each test set's metrics with the name and the results of each of its methods."""
    for metrics in test_sets:
        for name, method in metrics["methods"].items():
            yield metrics, name, method


def build_overview_table(test_sets: Sequence[Metrics]) -> Table:
    """Return the headline metrics, with a row per test set and method."""
    keys = _select_metrics(test_sets, HEADLINE_METRICS[1:])
    rows = [
        Row(get_set_name(metrics), name, _format_cells(method, keys))
        for metrics, name, method in iterate_methods(test_sets)
    ]
    return Table("Overview", _describe_values(test_sets), ["Method", *_get_titles(keys)], rows)


def build_metrics_table(
    test_sets: Sequence[Metrics], keys: Sequence[str] = tuple(METRIC_TITLES)
) -> Table:
    """Return the metrics ``keys`` and any thresholds, with a column per method."""
    rows = []
    for metrics in test_sets:
        methods, group = metrics["methods"].values(), _name_group(test_sets, metrics)
        for key in _select_metrics([metrics], keys):
            cells = [format_percentages(method[key]) for method in methods]
            rows.append(Row(group, METRIC_TITLES[key], cells))
        thresholds = list(map(descriptions.format_thresholds, methods))
        if any(thresholds):
            label = "Threshold range" if "–" in "".join(thresholds) else "Threshold"
            rows.append(Row(group, label, [(text or "–", "") for text in thresholds]))
    note = _describe_values(test_sets) + " " + descriptions.describe_decision_rules(test_sets)
    return Table("Performance", note, ["Metric", *test_sets[0]["methods"]], rows)


def build_class_table(test_sets: Sequence[Metrics]) -> Table:
    """Return the one-vs-rest metrics, with a row per method and class."""
    rows = [
        Row(_name_group(test_sets, metrics, name), label, _format_cells(estimates, CLASS_METRICS))
        for metrics, name, method in iterate_methods(test_sets)
        for label, estimates in method["per_class"].items()
    ]
    note = "Percent. " + descriptions.describe_intervals(test_sets)
    return Table("Each class against the rest", note, ["Class", *_get_titles(CLASS_METRICS)], rows)


def build_subgroup_table(test_sets: Sequence[Metrics]) -> Table:
    """Return the headline metrics, with a row per method and subgroup."""
    keys = _select_metrics(test_sets, HEADLINE_METRICS)
    rows = [
        Row(
            _name_group(test_sets, metrics, name, f"by {column}"),
            value,
            [(str(subgroup["count"]), ""), *_format_cells(subgroup, keys)],
        )
        for metrics, name, method in iterate_methods(test_sets)
        for column, subgroups in method["subgroups"].items()
        for value, subgroup in subgroups.items()
    ]
    subgroup_sets = [s for s, _, method in iterate_methods(test_sets) if method["subgroups"]]
    note = _describe_values(subgroup_sets or test_sets) + " A dash marks an undefined metric."
    return Table("Subgroups", note, ["Subgroup", "Samples", *_get_titles(keys)], rows)


def build_difference_table(
    test_sets: Sequence[Metrics], keys: Sequence[str] = HEADLINE_METRICS
) -> Table:
    """Return the paired differences of the metrics ``keys``, with their p-values."""
    rows = [
        Row(
            _name_group(test_sets, metrics, f"{pair['first']} − {pair['second']}"),
            METRIC_TITLES[key],
            [
                format_percentages(pair[key], is_signed=True),
                (format_p_value(pair[key]["p_value"]), ""),
                (format_p_value(pair[key]["p_adjusted"]), ""),
            ],
        )
        for metrics in test_sets
        for pair in metrics["differences"]
        for key in keys
        if key in pair
    ]
    template = "The p-values are from a {test}. Adjustment: {correction}."
    tests = descriptions.attribute_to_sets(
        test_sets, lambda s: template.format_map(s["statistics"])
    )
    note = f"Percentage points, on the same samples, with 95 % intervals. {tests}"
    return Table("Paired differences", note, ["Metric", "Difference", "p", "Adjusted p"], rows)


def build_repeat_table(
    test_sets: Sequence[Metrics], keys: Sequence[str] = tuple(METRIC_TITLES)
) -> Table:
    """Return the mean and standard deviation over seeds. Only the first set can have repeats."""
    metrics = test_sets[0]
    repeats = [m["repeats"]["metrics"] for m in metrics["methods"].values() if "repeats" in m]
    rows = [
        Row(
            _name_group(test_sets, metrics),
            METRIC_TITLES[key],
            [_format_mean_and_std(repeat[key]) for repeat in repeats],
        )
        for key in keys
        if repeats and key in repeats[0]
    ]
    note = (
        f"Percent, as mean ± standard deviation over {metrics['design']['repeat_count']} seeds. "
        "The samples are the same for every seed, so this is not a confidence interval."
    )
    return Table("Repeats", note, ["Metric", *metrics["methods"]], rows)


def _name_group(test_sets: Sequence[Metrics], metrics: Metrics, *parts: str) -> str:
    """Join ``parts``, after the name of the set of ``metrics`` if there are several sets."""
    return ", ".join([get_set_name(metrics), *parts] if len(test_sets) > 1 else parts)


def _select_metrics(test_sets: Sequence[Metrics], keys: Sequence[str]) -> list[str]:
    """Return the ``keys`` that every method has. Some need a positive class."""
    return [key for key in keys if all(key in method for *_, method in iterate_methods(test_sets))]


def _get_titles(keys: Sequence[str]) -> list[str]:
    return [METRIC_TITLES[key] for key in keys]


def _format_cells(estimates: dict[str, Any], keys: Sequence[str]) -> list[Cell]:
    return [format_percentages(estimates[key]) for key in keys]


def _format_mean_and_std(summary: dict[str, Any]) -> Cell:
    values = (summary[key] for key in ("mean", "std") if summary[key] is not None)
    return " ± ".join(f"{100 * value:.1f}".replace("-", "−") for value in values) or "–", ""


def _describe_values(test_sets: Sequence[Metrics]) -> str:
    positive = test_sets[0]["positive"]
    positive_class = "" if positive is None else f" The positive class is {positive}."
    leaked_sets = [metrics for metrics in test_sets if metrics["design"]["kept_overlap_count"]]
    note = f"Percent. {descriptions.describe_intervals(test_sets)}{positive_class}"
    return " ".join([note, *map(descriptions.describe_training_overlap, leaked_sets)])
