"""Plots of one class against the rest, with all methods overlaid."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

CALIBRATION_BIN_COUNT = 8
DECISION_THRESHOLDS = np.arange(1, 100) / 100
TICKS = np.arange(6) / 5
LIMITS = np.array([-0.02, 1.02])
REFERENCE_STYLE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8}


class ClassPredictions(NamedTuple):
    """One method's predictions for one class.

    Attributes:
        probabilities: The probability of the class, shape (rows,).
        estimates: The class's entry in the method's ``per_class`` metrics.
        style: The keyword arguments of the method's line, including its ``label``.
    """

    probabilities: np.ndarray
    estimates: dict[str, Any]
    style: dict[str, Any]


# Takes the axes, the (rows,) mask of the class's true members, and each method's predictions.
PlotFn = Callable[[Axes, np.ndarray, Sequence[ClassPredictions]], None]


def compute_net_benefit(
    is_member: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return (TP − FP · t / (1 − t)) / n for each threshold t (Vickers and Elkin, 2006).

    TP and FP count the members and the other rows, of n, whose probability is at least t.

    >>> compute_net_benefit(np.array([True, False]), np.array([0.9, 0.3]), np.array([0.2, 0.5]))
    array([0.375, 0.5  ])
    """
    true_positives, false_positives = (
        mask.sum() - np.searchsorted(np.sort(probabilities[mask]), thresholds)
        for mask in (is_member, ~is_member)
    )
    return (true_positives - false_positives * thresholds / (1 - thresholds)) / len(is_member)


def plot_roc(axes: Axes, is_member: np.ndarray, methods: Sequence[ClassPredictions]) -> None:
    axes.plot([0, 1], [0, 1], ":", **REFERENCE_STYLE)
    for probabilities, estimates, style in methods:
        false_positive_rates, true_positive_rates, _ = roc_curve(is_member, probabilities)
        axes.plot(false_positive_rates, true_positive_rates, **style)
        point = 1 - estimates["specificity"]["value"], estimates["sensitivity"]["value"]
        axes.plot(*point, "o", color=style["color"], markeredgecolor="white", zorder=3)
    _set_square_axes(axes, "1 − specificity", "Sensitivity")


def plot_precision_recall(
    axes: Axes, is_member: np.ndarray, methods: Sequence[ClassPredictions]
) -> None:
    axes.axhline(is_member.mean(), linestyle=":", **REFERENCE_STYLE)
    for probabilities, _, style in methods:
        precision, recall, _ = precision_recall_curve(is_member, probabilities)
        axes.plot(recall, precision, drawstyle="steps-post", **style)
    _set_square_axes(axes, "Recall", "Precision")


def plot_calibration(
    axes: Axes, is_member: np.ndarray, methods: Sequence[ClassPredictions]
) -> None:
    axes.plot([0, 1], [0, 1], ":", **REFERENCE_STYLE)
    for probabilities, _, style in methods:
        observed, predicted = calibration_curve(
            is_member, probabilities.clip(0, 1), n_bins=CALIBRATION_BIN_COUNT, strategy="quantile"
        )
        axes.plot(predicted, observed, marker="o", markersize=3, **style)
    limit = _choose_axis_limit(max(np.max(line.get_xydata()) for line in axes.lines[1:]))
    _set_square_axes(axes, "Predicted probability", "Observed frequency", limit)


def plot_decision_curve(
    axes: Axes, is_member: np.ndarray, methods: Sequence[ClassPredictions]
) -> None:
    prevalence = is_member.mean()  # the highest possible net benefit
    limit = _choose_axis_limit(10 * prevalence)
    thresholds = limit * DECISION_THRESHOLDS
    for probabilities, _, style in methods:
        axes.plot(thresholds, compute_net_benefit(is_member, probabilities, thresholds), **style)
    treat_all = compute_net_benefit(is_member, np.ones(len(is_member)), thresholds)
    axes.plot(thresholds, treat_all, label="Treat all", zorder=1, **REFERENCE_STYLE)
    axes.axhline(0, linestyle=":", label="Treat none", zorder=1, **REFERENCE_STYLE)
    axes.set(xlabel="Threshold probability", xticks=limit * TICKS, xlim=limit * LIMITS)
    axes.set(ylabel="Net benefit", ylim=(-0.25 * prevalence, 1.05 * prevalence))
    axes.locator_params("y", nbins=5, steps=[1, 2, 5, 10])


def _choose_axis_limit(max_probability: float) -> float:
    """Return the end of a probability axis, which is below 1 for a rare class."""
    return next((limit for limit in (0.05, 0.1, 0.25, 0.5) if max_probability <= limit), 1)


def _set_square_axes(axes: Axes, x_label: str, y_label: str, limit: float = 1) -> None:
    axes.set(xlabel=x_label, xticks=limit * TICKS, xlim=limit * LIMITS)
    axes.set(ylabel=y_label, yticks=limit * TICKS, ylim=limit * LIMITS)
