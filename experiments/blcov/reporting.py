"""The paper's tables and figures, with published and measured values side by side."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay, auc, roc_curve

from covidjax.data.dataset import Dataset, FeatureTable
from covidjax.metrics.classification import compute_unweighted_metrics
from experiments.blcov import published
from experiments.blcov.protocol import ClassifierResult, Task
from experiments.presentation import track_steps

# Each task with its results, keyed by classifier name.
TaskResults = list[tuple[Task[FeatureTable], dict[str, ClassifierResult]]]


def identify_dataset(data: Dataset) -> str:
    """Return the name of the public dataset with the class sizes of ``data``, or else ""."""
    class_sizes = tuple(sorted(data.rows["label"].value_counts()))
    return published.DATASETS_BY_CLASS_SIZES.get(class_sizes, "")


def build_accuracy_table(task_results: TaskResults, dataset_name: str) -> pd.DataFrame:
    """Return accuracies in percent, with a row per task and classifier and a column per split."""
    rows: dict[tuple[str, str], dict[str, object]] = {}
    for task, results in task_results:
        published_accuracies = published.ACCURACY.get((dataset_name, task.name), {})
        for name, result in results.items():
            published_accuracy = published_accuracies.get(name, np.nan)
            row = rows.setdefault(
                (task.name, name),
                {"task": task.name, "classifier": name, "published": published_accuracy},
            )
            overall, _ = compute_unweighted_metrics(result.labels, result.class_scores)
            row[f"by {task.split}"] = 100 * overall["accuracy"]
    return pd.DataFrame(list(rows.values()))


def build_class_table(task_results: TaskResults, dataset_name: str) -> pd.DataFrame:
    """Return CCBLS's sensitivity, precision and F1 in percent, for each task and class."""
    rows = []
    for task, results in task_results:
        result = results["CCBLS"]
        _, per_class = compute_unweighted_metrics(result.labels, result.class_scores)
        published_metrics = published.CLASS_METRICS.get((dataset_name, task.name))
        for index, name in enumerate(task.data.classes):
            metrics = [100 * per_class[key][index] for key in ("sensitivity", "precision", "f1")]
            published_text = "–"
            if published_metrics:
                published_text = " / ".join(map(str, published_metrics[index]))
            rows.append((task.name, task.split, name, *metrics, published_text))
    columns = ["task", "by", "class", "sensitivity", "precision", "F1", "published"]
    return pd.DataFrame(rows, columns=columns)


def plot_confusion_and_roc(task_results: TaskResults) -> Figure:
    """Draw CCBLS's confusion matrix above its one-vs-rest ROC curves, in a column per task."""
    figure = Figure(figsize=(4.4 * max(len(task_results), 2), 8), layout="constrained")
    columns = figure.subplots(2, len(task_results), squeeze=False).T
    for (matrix_axes, roc_axes), (task, results) in zip(columns, task_results, strict=True):
        result = results["CCBLS"]
        classes = _escape_mathtext(task.data.classes)
        ConfusionMatrixDisplay.from_predictions(
            result.labels,
            result.class_scores.argmax(axis=1),
            labels=range(len(classes)),
            display_labels=classes,
            ax=matrix_axes,
            colorbar=False,
            cmap="Blues",
        )
        matrix_axes.set_title(f"{task.name}, by {task.split}")
        for index, name in enumerate(classes):
            curve = roc_curve(result.labels == index, result.class_scores[:, index])[:2]
            roc_axes.plot(*curve, label=f"{name}: AUC {auc(*curve):.3f}")
        roc_axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
        roc_axes.legend(loc="lower right")
    return figure


def plot_fit_times(table: pd.DataFrame) -> Figure:
    """Draw Figure 8 from the result of ``measure_fit_times``."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name in ("BLS", "CCBLS"):
        axes.plot(table["enhancement nodes"], table[f"{name}, ms"], "o-", label=name)
    axes.set(xlabel="Enhancement nodes", ylabel="Training time, ms", ylim=(0, None))
    axes.legend()
    return figure


def plot_umap(representations: dict[str, np.ndarray], data: Dataset) -> Figure:
    """Draw a UMAP embedding of each (rows, dimensions) array, colored by the labels of ``data``."""
    from umap import UMAP

    figure = Figure(figsize=(14, 3.9), layout="constrained")
    labels = data.label_indices(data.classes)
    panels = figure.subplots(1, len(representations))
    for axes, title in zip(panels, track_steps(representations, "UMAP"), strict=True):
        points = UMAP(random_state=0, n_jobs=1).fit_transform(representations[title])
        for index, name in enumerate(_escape_mathtext(data.classes)):
            axes.scatter(*points[labels == index].T, s=6, label=name)
        axes.set(title=title, xticks=[], yticks=[])
    figure.axes[0].legend()
    return figure


def _escape_mathtext(classes: list[str]) -> list[str]:
    return [name.replace("$", r"\$") for name in classes]
