"""Classification metrics, for a batch of row weights."""

from typing import NamedTuple

import numpy as np

CALIBRATION_BIN_COUNT = 10

MetricArrays = dict[str, np.ndarray]  # keyed by metric name


class Outcomes(NamedTuple):
    """A method's predictions on the test rows.

    Attributes:
        labels: True class indices, shape (rows,).
        predicted: Predicted class indices, shape (rows,).
        probabilities: Shape (rows, classes).
        groups: Patient ids, shape (rows,). Rows with the same id may be correlated.
    """

    labels: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    groups: np.ndarray

    def select_rows(self, selection: np.ndarray) -> "Outcomes":
        """Return the rows in ``selection``, a mask or an array of indices."""
        return Outcomes(*(array[selection] for array in self))


def compute_metrics(
    labels: np.ndarray,
    class_scores: np.ndarray,
    weights: np.ndarray,
    predicted: np.ndarray | None = None,
) -> tuple[MetricArrays, MetricArrays]:
    """Compute the classification metrics under each weight vector in ``weights``.

    Args:
        labels: True class indices, shape (rows,).
        class_scores: Shape (rows, classes).
        weights: Shape (batch, rows).
        predicted: Predicted class indices, shape (rows,). The default is the highest-scoring class.

    Returns:
        Overall metrics of shape (batch,) and one-vs-rest metrics of shape (batch, classes). An
        undefined metric, such as the precision of a class that is never predicted, is NaN.
    """
    if predicted is None:
        predicted = class_scores.argmax(axis=1)
    class_count = class_scores.shape[1]
    total_weight = weights.sum(axis=1, keepdims=True)
    actual_counts = _sum_per_bin(weights, labels, class_count)
    predicted_counts = _sum_per_bin(weights, predicted, class_count)
    true_positives = _sum_per_bin(weights, labels, class_count, labels == predicted)
    true_negatives = total_weight - actual_counts - predicted_counts + true_positives
    with np.errstate(invalid="ignore", divide="ignore"):
        aucs = [
            _compute_auc(labels == index, class_scores[:, index], weights)
            for index in range(class_count)
        ]
        per_class = {
            "sensitivity": true_positives / actual_counts,
            "specificity": true_negatives / _sum_other_classes(actual_counts),
            "precision": true_positives / predicted_counts,
            "npv": true_negatives / _sum_other_classes(predicted_counts),
            "f1": 2 * true_positives / (actual_counts + predicted_counts),
            "auc": np.stack(aucs, axis=1),
        }
        accuracy = (true_positives / total_weight).sum(axis=1)
        chance_agreement = (actual_counts * predicted_counts / total_weight**2).sum(axis=1)
        overall = {
            "accuracy": accuracy,
            "balanced_accuracy": _compute_macro_average(per_class["sensitivity"]),
            "auc": _compute_macro_average(per_class["auc"]),
            "kappa": (accuracy - chance_agreement) / (1 - chance_agreement),
        }
    return overall, per_class


def compute_unweighted_metrics(
    labels: np.ndarray, class_scores: np.ndarray, predicted: np.ndarray | None = None
) -> tuple[dict[str, float], MetricArrays]:
    """Return the result of ``compute_metrics`` for unit weights, without the batch axis."""
    overall, per_class = compute_metrics(labels, class_scores, np.ones((1, len(labels))), predicted)
    return (
        {name: float(values[0]) for name, values in overall.items()},
        {name: values[0] for name, values in per_class.items()},
    )


def compute_calibration_metrics(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> MetricArrays:
    """Compute the Brier score, halved to lie in [0, 1], and the expected calibration error.

    Args:
        labels: True class indices, shape (rows,).
        probabilities: Shape (rows, classes).
        weights: Shape (batch, rows).

    Returns:
        The arrays "brier" and "ece", of shape (batch,).
    """
    bin_indices, confidence, is_correct = bin_by_confidence(labels, probabilities)
    gaps = _sum_per_bin(weights, bin_indices, CALIBRATION_BIN_COUNT, confidence - is_correct)
    total_weight = weights.sum(axis=1)
    return {
        "brier": weights @ compute_brier_scores(labels, probabilities) / total_weight,
        "ece": abs(gaps).sum(axis=1) / total_weight,
    }


def compute_brier_scores(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each row's Brier score, halved to lie in [0, 1]."""
    return np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(axis=1) / 2


def bin_by_confidence(
    labels: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's calibration bin, highest probability, and whether that class is correct."""
    confidence = probabilities.max(axis=1)
    bin_indices = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1)
    return bin_indices.astype(int), confidence, probabilities.argmax(axis=1) == labels


def _sum_per_bin(
    weights: np.ndarray, bin_indices: np.ndarray, bin_count: int, values: np.ndarray | None = None
) -> np.ndarray:
    """Compute the weighted sum of ``values`` over the rows of each bin.

    Args:
        weights: Shape (batch, rows).
        bin_indices: Each row's bin, shape (rows,).
        bin_count: The number of bins.
        values: Shape (rows,). The default is all ones, which gives weighted counts.

    Returns:
        Shape (batch, bin_count).
    """
    weighted_values = weights if values is None else weights * values
    return np.array([np.bincount(bin_indices, row, bin_count) for row in weighted_values], float)


def _sum_other_classes(counts: np.ndarray) -> np.ndarray:
    """Return the other classes' total for each of (batch, classes) ``counts``, or NaN for 0."""
    other_counts = counts.sum(axis=1, keepdims=True) - counts
    return np.where(other_counts > 0, other_counts, np.nan)


def _compute_auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the ROC AUC for each weight vector, as a normalized Mann–Whitney U statistic.

    This is the probability that a positive row outscores a negative one, with ties counting half.
    """
    unique_scores, ranks = np.unique(scores, return_inverse=True)
    positives = _sum_per_bin(weights, ranks, len(unique_scores), is_positive)
    negatives = _sum_per_bin(weights, ranks, len(unique_scores), ~is_positive)
    concordant_pairs = positives * (negatives.cumsum(axis=1) - negatives / 2)
    return concordant_pairs.sum(axis=1) / (positives.sum(axis=1) * negatives.sum(axis=1))


def _compute_macro_average(values: np.ndarray) -> np.ndarray:
    """Average (batch, classes) ``values`` over the classes for which they are defined."""
    return np.nansum(values, axis=1) / np.isfinite(values).sum(axis=1)
