"""Self-contained HTML pages for evaluations, audits and predictions, and their directories."""

import json
import operator
import os
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from covidjax.core.threads import map_items_in_threads
from covidjax.data.dataset import Dataset, ScanDataset
from covidjax.evaluation.audit import Audit
from covidjax.evaluation.result import Evaluation
from covidjax.inference.model import Model
from covidjax.report import descriptions, formatting, markup, tables
from covidjax.report.image_previews import (
    render_duplicates,
    render_lung_outlines,
    render_misclassifications,
    render_scan,
)
from covidjax.report.methods_section import build_methods_paragraphs
from covidjax.report.table_files import write_tables
from covidjax.runtime import distributed
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.storage.atomic_write import write_csv, write_directory_atomically

MAX_PREVIEWED_SCANS = 200


def write_report(result: Evaluation | Audit, folder: str | Path) -> None:
    """Write ``report.html`` and the files beside it.

    For an evaluation these are ``metrics.json``, ``predictions.csv``, ``methods.md``, ``tables/``,
    ``figures/`` and, if the data was split, ``folds.csv``. For an audit it is ``audit.json``.

    The directory is written atomically. It must be new, empty, or an earlier report.
    """

    def write_directory() -> None:
        with write_directory_atomically(folder, "report") as staging:
            if isinstance(result, Evaluation):
                write_evaluation_files(result, staging)
                _write_folds(result, staging, Path(folder).expanduser().resolve())
            else:
                _write_audit_files(result, staging)

    distributed.run_on_primary_host(write_directory)


def write_evaluation_files(evaluation: Evaluation, directory: Path) -> None:
    """Write an evaluation's page, data files, tables and figures into an existing directory."""
    metrics = evaluation.metrics
    (directory / "figures").mkdir()
    sections = []
    for number, test_set in enumerate(descriptions.list_evaluations(evaluation)):
        name = formatting.sanitize_file_name(test_set.metrics["design"]["data_name"])
        # The number keeps the files apart if two names differ only in case or punctuation.
        prefix = f"external-{number}-{name}-" if number else ""
        sections.append(_write_test_set(test_set, directory, prefix))
    context = {
        "metrics": metrics,
        "sections": sections,
        "paragraphs": build_methods_paragraphs(evaluation),
    }
    _render_template("evaluation.html", directory / "report.html", **context)
    _render_template("methods.md", directory / "methods.md", **context)
    _write_json(metrics, directory / "metrics.json")
    write_tables(evaluation, directory / "tables")


def _write_folds(evaluation: Evaluation, staging: Path, output_directory: Path) -> None:
    """Write any ``folds.csv``. For scans on disk, its column ``directory`` makes it a manifest."""
    folds, data = evaluation.folds, evaluation.data
    if folds is None:
        return
    if isinstance(data, ScanDataset) and data.arrays is None and not data.disk_paths:
        root = data.root.resolve()
        if root.anchor == output_directory.anchor:  # no relative path leads to another drive
            root = Path(os.path.relpath(root, output_directory))
        folds = folds.assign(directory=root.as_posix())
    write_csv(folds, staging / "folds.csv")


def write_case_sheet(model: Model, data: Dataset, table: pd.DataFrame, file: Path) -> None:
    """Write a page with each scan of ``data``, its row of ``table`` and its heat map."""
    records = table.to_dict("records")

    def add_previews(row: int) -> dict[Any, Any]:
        record = records[row]
        previews = None
        if model.extractor and row < MAX_PREVIEWED_SCANS and not record["error"]:
            previews = render_scan(model, data.subset(np.array([row])), record["prediction"])
        return record | {"previews": previews}

    cases = list(
        map_items_with_progress(
            add_previews, range(len(records)), "Drawing cases", data.has_volumes
        )
    )
    _render_template(
        "cases.html", file, cases=cases, card=model.card, max_previews=MAX_PREVIEWED_SCANS
    )


def _write_test_set(test_set: Evaluation, directory: Path, prefix: str) -> dict[str, Any]:
    """Write one set's predictions and figures, and return the content of its page section."""
    write_csv(test_set.predictions, directory / f"{prefix}predictions.csv")
    results, audit = test_set.method_results, test_set.metrics["audit"]

    def render_previews() -> dict[str, Any]:
        return {
            "errors": {name: render_misclassifications(result) for name, result in results.items()},
            "duplicates": render_duplicates(test_set.data, audit["duplicates"]),
            "outlines": render_lung_outlines(test_set.data, audit),
        }

    def draw_figures() -> dict[str, Any]:
        from covidjax.report import plots  # Matplotlib is slow to import

        return {
            "figures": plots.write_figures(test_set, directory / "figures", prefix),
            "scatters": {name: plots.render_feature_scatter(r) for name, r in results.items()},
        }

    # The networks release the GIL, which Matplotlib needs.
    previews, figures = map_items_in_threads(operator.call, [render_previews, draw_figures])
    threshold_classes = {name: result.models[0].positive for name, result in results.items()}
    content = {"metrics": test_set.metrics, "data": test_set.data}
    return content | previews | figures | {"threshold_classes": threshold_classes}


def _write_audit_files(audit: Audit, directory: Path) -> None:
    duplicates = render_duplicates(audit.data, audit.results["duplicates"])
    outlines = render_lung_outlines(audit.data, audit.results)
    file = directory / "report.html"
    _render_template(
        "audit.html",
        file,
        results=audit.results,
        data=audit.data,
        duplicates=duplicates,
        outlines=outlines,
    )
    _write_json(audit.results, directory / "audit.json")


def _render_template(template_name: str, file: Path, **context: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("covidjax.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "format_percentages": formatting.format_percentages,
        "format_probability": formatting.format_probability,
        "format_settings": formatting.format_settings,
        "escape_markdown": markup.escape_markdown,
    }
    environment.globals |= {
        "titles": formatting.TITLES,
        "descriptions": descriptions,
        "tables": tables,
    }
    markup.write_text(environment.get_template(template_name).render(context), file)


def _write_json(content: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
