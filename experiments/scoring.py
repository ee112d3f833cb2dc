"""The metrics and timing that the papers' tables have in common."""

import timeit
from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from covidjax.data.dataset import Dataset
from covidjax.errors import InputError, format_list
from covidjax.metrics.classification import compute_unweighted_metrics
from covidjax.training.fit_options import resolve_fit_options

POSITIVE_CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "auc")


def require_positive_class(data: Dataset, requested_class: str | None) -> str:
    """Return the name of the positive class: ``requested_class``, or else the COVID class."""
    options = resolve_fit_options(data.classes, requested_class, seed=0, sensitivity=None)
    if options.positive is None:
        raise InputError(
            "The paper's tables need a positive class. "
            f"Set --positive to one of {format_list(data.classes)}."
        )
    return options.positive


def convert_margins_to_scores(margins: np.ndarray) -> np.ndarray:
    """Return (rows, classes) class scores for an SVM's decision function.

    ``margins`` has shape (rows, classes), or (rows,) for two classes.
    """
    return softmax(margins if margins.ndim == 2 else np.outer(margins, [-1, 1]), axis=1)


def compute_percent_metrics(
    labels: np.ndarray,
    class_scores: np.ndarray,
    positive_index: int,
    predicted: np.ndarray | None = None,
) -> dict[str, float]:
    """Return the accuracy and the ``POSITIVE_CLASS_METRICS``, in percent.

    Args:
        labels: True class indices, shape (rows,).
        class_scores: Shape (rows, classes).
        positive_index: The index of the positive class.
        predicted: Predicted class indices, shape (rows,); by default the argmax of the scores.
    """
    overall, per_class = compute_unweighted_metrics(labels, class_scores, predicted)
    metrics = {name: 100 * per_class[name][positive_index] for name in POSITIVE_CLASS_METRICS}
    return {"accuracy": 100 * overall["accuracy"]} | metrics


def measure_median_ms(function: Callable[[], object]) -> float:
    """Return the median time of five calls in milliseconds, after a warm-up call that compiles."""
    return 1e3 * float(np.median(timeit.repeat(function, number=1, repeat=6)[1:]))
