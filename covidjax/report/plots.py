"""The figures of one test set, as files and as data URIs for the page."""

import base64
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from covidjax.data.labels import find_class_index
from covidjax.evaluation.cross_validation import CrossValidationResult
from covidjax.evaluation.result import Evaluation
from covidjax.inference.pooling import average_slices
from covidjax.report import curves
from covidjax.report import figure_layout as layout
from covidjax.report.descriptions import Metrics, format_thresholds
from covidjax.report.figure_layout import COLORS, LINE_HEIGHT, LINE_STYLES, count_lines, wrap_name
from covidjax.report.formatting import format_percentages

MAX_CLASS_PANELS = 9
MAX_ANNOTATED_CLASSES = 12  # a larger confusion matrix has neither counts nor class names
MAX_SCATTER_POINTS = 1500
SCATTER_DPI = 200
NAME_WIDTH = 24  # in characters
CURVE_PLOTS: dict[str, tuple[curves.PlotFn, str]] = {
    "roc": (curves.plot_roc, "ROC curves, with the AUC in percent. Dots mark the decision rules."),
    "precision_recall": (
        curves.plot_precision_recall,
        "Precision against recall. The dotted line is the prevalence.",
    ),
    "calibration": (
        curves.plot_calibration,
        "Calibration, in bins of equal count. The diagonal is ideal.",
    ),
    "decision_curve": (
        curves.plot_decision_curve,
        "Decision curves, at this set's prevalence. A method is useful at the thresholds where it "
        "is above both gray lines.",
    ),
}


class PageFigure(NamedTuple):
    """A PNG as a data URI, with its width in inches."""

    uri: str
    caption: str
    width: float


def write_figures(evaluation: Evaluation, directory: Path, prefix: str) -> list[PageFigure]:
    """Write the figures of the evaluation's own test set, and return the curves for the page.

    Args:
        evaluation: Its external sets are not drawn.
        directory: An existing directory for the PDF and PNG files.
        prefix: The start of each file name.
    """

    def write_figure(figure: Figure, name: str) -> bytes:
        png = layout.encode_png(figure)
        (directory / f"{prefix}{name}.png").write_bytes(png)
        layout.write_pdf(figure, directory / f"{prefix}{name}.pdf")
        return png

    page_figures = []
    with layout.use_figure_style():
        write_figure(draw_confusion_matrices(evaluation.metrics), "confusion")
        for name, (_, caption) in CURVE_PLOTS.items():
            if figure := draw_curves(evaluation, name):
                page_figures.append(_make_page_figure(figure, write_figure(figure, name), caption))
    return page_figures


def draw_curves(evaluation: Evaluation, name: str) -> Figure | None:
    """Draw one of ``CURVE_PLOTS`` with a panel per class. Return None if one class was tested."""
    metrics = evaluation.metrics
    outcomes = {method: result.outcomes for method, result in evaluation.method_results.items()}
    labels = next(iter(outcomes.values())).labels
    class_indices = _select_classes(metrics, labels)
    if not class_indices:
        return None
    panels = []
    for class_index in class_indices:
        methods = []
        for index, (method, outcome) in enumerate(outcomes.items()):
            estimates = metrics["methods"][method]["per_class"][metrics["classes"][class_index]]
            label = wrap_name(method, NAME_WIDTH)
            if name == "roc":
                separator = ": " if len(class_indices) < 3 or len(label) < 11 else ":\n"
                label += separator + " ".join(["AUC", *format_percentages(estimates["auc"])])
            color, line_style = COLORS[index % len(COLORS)], LINE_STYLES[index % len(LINE_STYLES)]
            style = {"label": label, "color": color, "linestyle": line_style}
            methods.append(
                curves.ClassPredictions(outcome.probabilities[:, class_index], estimates, style)
            )
        panels.append(methods)
    titles = [wrap_name(metrics["classes"][index], NAME_WIDTH) for index in class_indices]
    legend_line_count = sum(count_lines(method.style["label"]) for method in panels[0])
    extra_left = 0.0
    if name == "decision_curve":
        legend_line_count += 2
        # The rarer the class, the more decimals the ticks of the net benefit have.
        prevalence = np.bincount(labels)[class_indices].min() / len(labels)
        extra_left = layout.measure_width("0") * np.ceil(np.log10(5 / prevalence))
    figure, all_axes = layout.create_panels(
        len(panels), max(map(count_lines, titles)), 0, extra_left, legend_line_count
    )
    for axes, class_index, methods, title in zip(
        all_axes, class_indices, panels, titles, strict=True
    ):
        CURVE_PLOTS[name][0](axes, labels == class_index, methods)
        _set_title(axes, title)
        # A name that starts with an underscore would be missing from an automatic legend.
        texts = {method.style["label"] for method in methods} | {"Treat all", "Treat none"}
        _add_legend(axes, [line for line in axes.lines if line.get_label() in texts])
    return figure


def draw_confusion_matrices(metrics: Metrics) -> Figure:
    """Draw each method's counts, shaded by their fraction of the true class."""
    class_count = len(metrics["classes"])
    is_annotated = class_count <= MAX_ANNOTATED_CLASSES
    names = [wrap_name(name, 14 if class_count < 6 else 40) for name in metrics["classes"]]
    names = names if is_annotated else []
    name_width = layout.measure_width("\n".join(names))
    is_rotated = (name_width + 0.08) * class_count > 2.9 - max(name_width, 0.25)
    name_height = LINE_HEIGHT * (max(map(count_lines, names), default=1) - 1)
    titles = []
    for name, method in metrics["methods"].items():
        thresholds = format_thresholds(method)
        rule = f"threshold {thresholds} %" if thresholds else "most probable class"
        titles.append(f"{wrap_name(name, NAME_WIDTH)}\n{rule}")
    figure, all_axes = layout.create_panels(
        len(titles),
        max(map(count_lines, titles)),
        extra_bottom=max(name_width - 0.1, 0) if is_rotated else name_height,
        extra_left=max(name_width - 0.25, 0),
        max_column_count=2,
    )
    for axes, method, title in zip(all_axes, metrics["methods"].values(), titles, strict=True):
        counts = np.array(method["confusion_matrix"])
        fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, rasterized=not is_annotated)
        for (row, column), count in np.ndenumerate(counts) if is_annotated else ():
            color = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(column + 0.5, row + 0.5, str(count), color=color, ha="center", va="center")
        ticks = np.arange(len(names)) + 0.5
        axes.set_xticks(ticks, names, rotation=90 * is_rotated)
        axes.set_yticks(ticks, names)
        axes.set(xlabel="Predicted class", ylabel="True class", ylim=(class_count, 0))
        axes.spines[:].set_visible(True)
        axes.tick_params(length=0)
        _set_title(axes, title)
    return figure


def render_feature_scatter(result: CrossValidationResult) -> PageFigure | None:
    """Return the tested features' first two principal components, if they have two."""
    model = result.models[0]
    rows = np.arange(len(result.table))
    if model.card.get("epochs"):  # each fold's trained network has its own feature space
        rows = rows[result.table["fold"] == 1]
    rows = np.random.default_rng(0).permutation(rows)[:MAX_SCATTER_POINTS]
    slices, _ = model.extract_slice_features(
        model.attach_preprocessing(result.test_data.subset(rows))
    )
    features = average_slices(slices.features, slices.scan_indices)
    features = StandardScaler().fit_transform(features.astype(np.float64))
    if min(features.shape) < 2 or not features.any():
        return None
    points = PCA(2, random_state=0).fit_transform(features)
    outcomes = result.outcomes
    labels, predicted = outcomes.labels[rows], outcomes.predicted[rows]
    colors = np.take(COLORS, labels, mode="wrap")
    with layout.use_figure_style():
        names = [wrap_name(name, 40) for name in model.classes if len(model.classes) <= len(COLORS)]
        figure, (axes,) = layout.create_panels(1, legend_line_count=sum(map(count_lines, names)))
        for mask, marker, opacity in (
            (labels == predicted, ".", 0.5),
            (labels != predicted, "x", 1),
        ):
            x, y = points[mask].T
            axes.scatter(x, y, s=16, c=colors[mask], marker=marker, alpha=opacity, linewidths=0.8)
        axes.set(xticks=[], yticks=[], xlabel="First component", ylabel="Second component")
        for name, color in zip(names, COLORS, strict=False):
            axes.plot([], [], ".", color=color, label=name)
        _add_legend(axes, list(axes.lines))
        png = layout.encode_png(figure, SCATTER_DPI)
    caption = "The features' first two principal components. Crosses are misclassifications."
    return _make_page_figure(figure, png, caption)


def _select_classes(metrics: Metrics, labels: np.ndarray) -> list[int]:
    """Return the classes to plot, the positive one first. Of two, the other one is redundant."""
    indices = np.unique(labels).tolist()
    if len(indices) < 2:
        return []
    if metrics["positive"] is not None:
        positive_index = find_class_index(metrics["classes"], metrics["positive"])
        indices.sort(key=lambda index: index != positive_index)
        if len(metrics["classes"]) == 2:
            return indices[:1]
    return indices[:MAX_CLASS_PANELS]


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, y=1, pad=4)  # a given `y` skips the slow search for a free position


def _add_legend(axes: Axes, lines: list[Line2D]) -> None:
    """Add a legend below the axes, where it cannot hide a curve."""
    height = axes.bbox.height / axes.figure.dpi
    anchor = (-0.3 / height, -(layout.MARGINS[1] + 0.04) / height)
    labels = [str(line.get_label()) for line in lines]
    axes.legend(
        lines, labels, loc="upper left", bbox_to_anchor=anchor, borderaxespad=0, borderpad=0
    )


def _make_page_figure(figure: Figure, png: bytes, caption: str) -> PageFigure:
    uri = "data:image/png;base64," + base64.b64encode(png).decode()
    return PageFigure(uri, caption, figure.get_figwidth())
