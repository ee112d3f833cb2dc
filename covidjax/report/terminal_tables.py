"""Summaries of results for the terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from covidjax.metrics.intervals import Estimate
from covidjax.report import descriptions, tables
from covidjax.report.descriptions import Metrics
from covidjax.report.formatting import TITLES, format_percentages

SUMMARY_METRICS = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "auc", "brier")
LABEL_WIDTH = 18  # in a wide table, where Rich would break the words of the labels
COMPARED_METRICS = ("balanced_accuracy", "auc")


def format_evaluation_summary(metrics: Metrics) -> Group:
    """Return each test set's results, findings and warnings, after an overview of several."""
    test_sets = descriptions.list_test_sets(metrics)
    parts: list[RenderableType] = [Text(descriptions.get_title(metrics), style="bold")]
    if metrics["external"]:
        parts += _format_table(tables.build_overview_table(test_sets))
    for test_set in test_sets:
        name = descriptions.get_set_name(test_set)
        parts.append(Text(f"\n{name}: {test_set['tested']}; {test_set['protocol']}", style="bold"))
        table = tables.build_metrics_table([test_set], SUMMARY_METRICS)
        if test_set["positive"] is None:
            table = table._replace(rows=[*table.rows, *_list_class_rows(test_set)])
        parts += _format_table(table)
        parts += _format_table(tables.build_difference_table([test_set], COMPARED_METRICS))
        parts += _format_table(tables.build_repeat_table([test_set], SUMMARY_METRICS))
        parts += _format_messages(test_set)
    return Group(*parts)


def format_audit_summary(results: dict[str, Any]) -> Group:
    """Return a table of each shortcut's accuracy and chance, then the findings and warnings."""
    rows = {TITLES[name]: result for name, result in results["shortcuts"].items()}
    ablations = results.get("stress", {})
    for name in ("without_centre", "by_patient", "by_image"):
        if name in ablations:
            rows[f"{ablations[name]['method']}, {name.replace('_', ' ')}"] = ablations[name]
    if not rows:
        return Group(*_format_messages(results))
    table = Table("% (95 % interval)", "Accuracy", "Chance")
    for title, result in rows.items():
        chance = f"{100 * result['chance']['accuracy']:.1f}"
        table.add_row(Text(title), _format_estimate(result["accuracy"]), chance)
    return Group(table, *_format_messages(results))


def _format_estimate(estimate: Estimate) -> str:
    return " ".join(format_percentages(estimate))


def _list_class_rows(metrics: Metrics) -> list[tables.Row]:
    per_class = [method["per_class"] for method in metrics["methods"].values()]
    return [
        tables.Row(
            "",
            f"Sensitivity, {name}",
            [format_percentages(estimates[name]["sensitivity"]) for estimates in per_class],
        )
        for name in metrics["classes"]
    ]


def _format_table(table: tables.Table) -> list[RenderableType]:
    """Return ``table`` and its note, or nothing if it has no rows. ``Text`` disables markup."""
    if not table.rows:
        return []
    columns = (Column(Text(header), overflow="fold") for header in table.headers)
    rendered = Table(*columns, title=table.title)
    rendered.columns[0].width = LABEL_WIDTH if len(table.headers) > 4 else None
    for group, rows in tables.group_rows(table.rows):
        rendered.add_section()
        if group:
            rendered.add_row(Text(group, style="bold"))
        for row in rows:
            rendered.add_row(*map(Text, [row.label, *map(tables.join_cell, row.cells)]))
    return [rendered, Text(table.note, style="dim")]


def _format_messages(results: dict[str, Any]) -> list[Text]:
    findings = [Text(f"! {finding}", style="yellow") for finding in results["findings"]]
    return findings + [Text(f"- {warning}") for warning in results["warnings"]]
