"""The result of an evaluation, and its tables."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset
from covidjax.evaluation.cross_validation import CrossValidationResult

SUMMARY_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "auc",
    "kappa",
    "sensitivity",
    "specificity",
    "precision",
    "npv",
    "f1",
    "brier",
    "ece",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of :func:`covidjax.evaluate`.

    Attributes:
        metrics: The content of ``metrics.json``.
        method_results: Each method's models and predictions.
        data: All samples that were read.
        folds: The rows of ``data`` with the ``fold`` that tested each; None for a saved model.
        external: The evaluation on each external set, by its name.
    """

    metrics: dict[str, Any]
    method_results: dict[str, CrossValidationResult]
    data: Dataset
    folds: pd.DataFrame | None = None
    external: dict[str, "Evaluation"] = dataclasses.field(default_factory=dict)

    @property
    def predictions(self) -> pd.DataFrame:
        """One row per method and test sample."""
        classes = np.array(self.metrics["classes"])
        tables = []
        for name, result in self.method_results.items():
            table = result.table.copy()
            table.insert(0, "method", name)
            table.insert(2, "label", classes[result.outcomes.labels])
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def summary(self) -> pd.DataFrame:
        """Return one row per method, and for each metric NAME, NAME_low and NAME_high.

        The last two bound its 95 % interval. Repeats add NAME_mean and NAME_std, and a decision
        threshold adds ``threshold``, its mean over the folds.
        """
        rows = {}
        for name, metrics in self.metrics["methods"].items():
            row = {}
            repeats = metrics.get("repeats", {}).get("metrics", {})
            for key in filter(metrics.__contains__, SUMMARY_METRICS):
                row[key] = metrics[key]["value"]
                row |= {f"{key}_{bound}": metrics[key][bound] for bound in ("low", "high")}
                if key in repeats:
                    row |= {f"{key}_{moment}": repeats[key][moment] for moment in ("mean", "std")}
            if thresholds := [value for value in metrics["thresholds"] if value is not None]:
                row["threshold"] = np.mean(thresholds)
            rows[name] = row
        return pd.DataFrame.from_dict(rows, "index", dtype=float)

    def __repr__(self) -> str:
        summary = self.summary()
        texts = summary.map("{:.3f}".format).where(summary.notna(), "-")
        cells = {}
        for key in filter(texts.__contains__, SUMMARY_METRICS):
            cells[key] = texts[key] + " (" + texts[f"{key}_low"] + ", " + texts[f"{key}_high"] + ")"
        cells |= texts.filter(regex="_mean$|_std$|^threshold$").to_dict("series")
        lines = [f"Evaluation ({self.metrics['protocol']})", pd.DataFrame(cells).T.to_string()]
        lines += self.metrics["findings"] + self.metrics["warnings"]
        lines += [f"\n{name}: {evaluation!r}" for name, evaluation in self.external.items()]
        return "\n".join(lines)
