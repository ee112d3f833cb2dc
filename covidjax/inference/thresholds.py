"""Decision thresholds, and the class that a row of probabilities gives."""

import logging
from collections.abc import Sequence

import numpy as np

from covidjax.inference.card import ModelCard

logger = logging.getLogger(__name__)

# Ratios of class sizes. Beyond the first, the most probable class may seldom be the smaller one.
IMBALANCED_RATIO = 3
RARE_RATIO = 5
MIN_RECALL = 0.25


def predict_classes(
    probabilities: np.ndarray, positive: int | None, threshold: float | None
) -> np.ndarray:
    """Return the predicted class index for each row of (rows, classes) ``probabilities``.

    With a ``threshold``, it is ``positive`` exactly when that class reaches the threshold, and
    otherwise the most probable other class. Without one, it is the most probable class.
    """
    if threshold is None or positive is None:
        return probabilities.argmax(axis=1)
    is_positive = np.arange(probabilities.shape[1]) == positive
    best_negatives = np.where(is_positive, -1, probabilities).argmax(axis=1)
    return np.where(probabilities[:, positive] >= threshold, positive, best_negatives)


def find_accuracy_threshold(probabilities: np.ndarray, labels: np.ndarray, positive: int) -> float:
    """Return the most accurate threshold in steps of 0.001, as in MDA-BN. Ties go toward 0.5.

    >>> probabilities = np.array([[0.9, 0.1], [0.7, 0.3], [0.6, 0.4]])
    >>> find_accuracy_threshold(probabilities, np.array([0, 1, 1]), positive=0)
    0.701
    """
    thresholds = np.array(sorted(range(1, 1000), key=lambda step: abs(step - 500))) / 1000
    correct_counts = [
        (predict_classes(probabilities, positive, threshold) == labels).sum()
        for threshold in thresholds
    ]
    return float(thresholds[np.argmax(correct_counts)])


def find_sensitivity_threshold(sensitivity: float, positive_probabilities: np.ndarray) -> float:
    """Return the highest threshold whose expected sensitivity is at least ``sensitivity``.

    This is the conformal quantile of the held-out positive samples' probabilities: a new sample is
    equally likely to fall into any gap between them. If there are too few to guarantee the
    sensitivity, the threshold is their minimum.

    >>> find_sensitivity_threshold(0.9, np.arange(1, 40) / 40)
    0.1
    """
    count = len(positive_probabilities)
    rank = int((1 - sensitivity) * (count + 1) + 1e-9)
    if rank == 0:
        message = "%d held-out positive samples are too few to guarantee a sensitivity of %g."
        logger.warning(message, count, sensitivity)
    return float(np.sort(positive_probabilities)[min(max(rank, 1), count) - 1])


def needs_balanced_threshold(probabilities: np.ndarray, labels: np.ndarray, positive: int) -> bool:
    """Whether the positive class, or all others together, are rare, or are few and mostly missed.

    Args:
        probabilities: Of held-out samples, shape (rows, classes).
        labels: Their class indices, shape (rows,).
        positive: The index of the positive class.
    """
    counts = np.bincount(labels, minlength=probabilities.shape[1])
    count, other_counts = counts[positive], np.delete(counts, positive)
    if not (count and other_counts.any()):
        return False
    ratio = max(other_counts.max() / count, count / other_counts.sum())
    is_positive = labels == positive
    is_correct = (probabilities.argmax(axis=1) == positive) == is_positive
    recall = min(is_correct[is_positive].mean(), is_correct[~is_positive].mean())
    return bool(ratio > RARE_RATIO or (ratio > IMBALANCED_RATIO and recall < MIN_RECALL))


def find_balanced_threshold(probabilities: np.ndarray, positive: int) -> float:
    """Return the threshold for the highest expected balanced accuracy, given calibrated rows.

    That is reached by predicting the class with the highest ratio of probability to prevalence. The
    threshold is where the positive class's ratio equals that of the best other class, on average.
    It varies less than an empirical optimum, which a few positive samples would decide.

    >>> round(find_balanced_threshold(np.array([[0.15, 0.85], [0.05, 0.95]]), positive=0), 6)
    0.1
    """
    probabilities = np.maximum(probabilities, 1e-30)
    prevalences = probabilities.mean(axis=0)
    others = np.delete(probabilities, positive, axis=1)
    other_ratios = others / others.sum(axis=1, keepdims=True) / np.delete(prevalences, positive)
    odds = prevalences[positive] * other_ratios.max(axis=1).mean()
    return float(odds / (1 + odds))


def describe_decision_rule(cards: Sequence[ModelCard]) -> str:
    """Return a phrase for how the models of these ``cards``, one per fold, choose a class."""

    def describe_rule(card: ModelCard) -> str:
        if card["threshold"] is None:
            return "the most probable class"
        if card["sensitivity"]:
            target = f"targets a sensitivity of {100 * card['sensitivity']:g} %"
        elif card.get("is_threshold_balanced"):
            target = "balances sensitivity and specificity"
        else:
            target = "maximizes accuracy"
        return f"a threshold that {target} on held-out training samples"

    return " or, in other folds, ".join(dict.fromkeys(map(describe_rule, cards)))
