"""The directory ``tables/``: numbers as CSV, and formatted tables as Markdown and LaTeX."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset
from covidjax.evaluation.result import Evaluation
from covidjax.report import markup, tables
from covidjax.report.descriptions import Metrics, get_set_name, list_evaluations, list_test_sets
from covidjax.report.formatting import METRIC_TITLES
from covidjax.report.tables import Row, Table, iterate_methods
from covidjax.storage.atomic_write import write_csv

OVERLAP_LABEL = "Excluded for overlap"
Record = dict[str, Any]  # one row of a CSV file


def write_tables(evaluation: Evaluation, directory: Path) -> None:
    """Create ``directory`` with each table that has rows, and ``all.tex``, which inputs them."""
    test_sets = list_test_sets(evaluation.metrics)
    cohort_records = list(_iterate_cohort_records(evaluation))
    contents = {
        "cohort": (_build_cohort_table(cohort_records), cohort_records),
        "metrics": (tables.build_metrics_table(test_sets), _iterate_metric_records(test_sets)),
        "per_class": (tables.build_class_table(test_sets), _iterate_class_records(test_sets)),
        "differences": (tables.build_difference_table(test_sets), _iterate_pair_records(test_sets)),
        "subgroups": (tables.build_subgroup_table(test_sets), _iterate_subgroup_records(test_sets)),
        "repeats": (tables.build_repeat_table(test_sets), _iterate_repeat_records(test_sets)),
    }
    contents = {name: content for name, content in contents.items() if content[0].rows}
    directory.mkdir()
    for name, (table, records) in contents.items():
        write_csv(pd.DataFrame(list(records)), directory / f"{name}.csv")
        markup.write_text(markup.format_markdown_table(table), directory / f"{name}.md")
        markup.write_text(markup.format_latex_table(table, name), directory / f"{name}.tex")
    markup.write_text(markup.format_latex_document(list(contents)), directory / "all.tex")


def _iterate_cohort_records(evaluation: Evaluation) -> Iterator[Record]:
    """Yield the counts of samples, patients, classes and subgroups of each set."""
    for test_set in list_evaluations(evaluation):
        metrics = test_set.metrics
        name, result = next(iter(test_set.method_results.items()))
        set_name, classes = get_set_name(metrics), metrics["classes"]
        if metrics["design"]["scheme"] == "given split":
            training_name = f"{metrics['design']['data_name']} (training)"
            yield from _count_samples(training_name, result.training_data[0], classes)
        yield from _count_samples(set_name, result.test_data, classes)
        for column, subgroups in metrics["methods"][name]["subgroups"].items():
            for value, subgroup in subgroups.items():
                count = subgroup["count"]
                yield _make_count_record(set_name, column, value, count, len(result.test_data))
        if overlap_count := len(metrics["training_overlap"]):
            yield _make_count_record(set_name, OVERLAP_LABEL, "", overlap_count)


def _count_samples(set_name: str, data: Dataset, classes: list[str]) -> Iterator[Record]:
    yield _make_count_record(set_name, "Samples", "", len(data))
    if data.has_patients:
        yield _make_count_record(set_name, "Patients", "", len(set(data.rows["patient"]) - {""}))
    if missing_count := data.missing_patient_id_count:
        yield _make_count_record(set_name, "No patient id", "", missing_count, len(data))
    class_counts = np.bincount(data.label_indices(classes), minlength=len(classes))
    for label, count in zip(classes, class_counts, strict=True):
        yield _make_count_record(set_name, "Class", label, count, len(data))


def _make_count_record(
    set_name: str, characteristic: str, value: str, count: int, total: int | None = None
) -> Record:
    record = {"set": set_name, "characteristic": characteristic, "value": value, "count": count}
    return record | {"fraction": count / total if total else None}


def _build_cohort_table(records: Sequence[Record]) -> Table:
    set_names = list(dict.fromkeys(record["set"] for record in records))
    cells_by_label: dict[str, dict[str, tables.Cell]] = {}
    # The totals come first, even if only a later set has them.
    for record in sorted(records, key=lambda record: bool(record["value"])):
        label = ": ".join(filter(None, (record["characteristic"], record["value"])))
        percent = "" if record["fraction"] is None else f"({100 * record['fraction']:.1f})"
        cells_by_label.setdefault(label, {})[record["set"]] = (str(record["count"]), percent)
    rows = [
        Row("", label, [cells.get(name, ("–", "")) for name in set_names])
        for label, cells in cells_by_label.items()
    ]
    note = "Counts, with the percentage of each set's samples in parentheses."
    if OVERLAP_LABEL in cells_by_label:
        note += " Samples that overlap with the training data are in no other count."
    return Table("Cohort", note, ["Characteristic", *set_names], rows)


def _iterate_estimates(identifiers: Record, estimates: dict[str, Any]) -> Iterator[Record]:
    """Yield a record for each metric in ``estimates``, which starts with ``identifiers``."""
    for key in METRIC_TITLES:
        if key in estimates:
            yield identifiers | {"metric": key} | estimates[key]


def _iterate_metric_records(test_sets: Sequence[Metrics]) -> Iterator[Record]:
    for metrics, name, method in iterate_methods(test_sets):
        thresholds = [value for value in method["thresholds"] if value is not None]
        for record in _iterate_estimates({"set": get_set_name(metrics), "method": name}, method):
            yield record | {
                "interval_method": metrics["statistics"]["intervals"].get(record["metric"]),
                "decision_rule": method["decision_rule"],
                "min_threshold": min(thresholds, default=None),
                "max_threshold": max(thresholds, default=None),
            }


def _iterate_class_records(test_sets: Sequence[Metrics]) -> Iterator[Record]:
    for metrics, name, method in iterate_methods(test_sets):
        for label, estimates in method["per_class"].items():
            identifiers = {"set": get_set_name(metrics), "method": name, "class": label}
            yield from _iterate_estimates(identifiers, estimates)


def _iterate_pair_records(test_sets: Sequence[Metrics]) -> Iterator[Record]:
    for metrics in test_sets:
        for pair in metrics["differences"]:
            names = {"first": pair["first"], "second": pair["second"]}
            yield from _iterate_estimates({"set": get_set_name(metrics)} | names, pair)


def _iterate_subgroup_records(test_sets: Sequence[Metrics]) -> Iterator[Record]:
    for metrics, name, method in iterate_methods(test_sets):
        for column, subgroups in method["subgroups"].items():
            for value, subgroup in subgroups.items():
                identifiers = {"set": get_set_name(metrics), "method": name, "column": column}
                identifiers |= {"subgroup": value, "count": subgroup["count"]}
                yield from _iterate_estimates(identifiers, subgroup)


def _iterate_repeat_records(test_sets: Sequence[Metrics]) -> Iterator[Record]:
    for metrics, name, method in iterate_methods(test_sets):
        if repeats := method.get("repeats"):
            identifiers = {"set": get_set_name(metrics), "method": name}
            for record in _iterate_estimates(identifiers, repeats["metrics"]):
                values = zip(repeats["seeds"], record.pop("values"), strict=True)
                yield record | {f"seed_{seed}": value for seed, value in values}
