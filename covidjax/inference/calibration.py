"""Probability calibration by temperature scaling with a bias per class.

probabilities = softmax(slope · log(class_scores) + offsets), with slope > 0.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array

PRIOR_STD = 2.0  # of the Gaussian prior on log(slope) and each offset, centered on the identity
MAX_DEVIATIONS = 6.0  # median absolute deviations; 4 standard deviations of a Gaussian
MIN_ROWS_FOR_MEDIAN = 3
LOG_OF_ZERO = -690.0  # finite, and near the logarithm of the smallest float64
ArrayT = TypeVar("ArrayT", np.ndarray, Array)


class Calibration(NamedTuple):
    """A scalar ``slope``, the inverse temperature, and ``offsets`` of shape (classes,)."""

    slope: np.ndarray
    offsets: np.ndarray

    @classmethod
    def create_identity(cls, class_count: int) -> "Calibration":
        return cls(np.ones(()), np.zeros(class_count))

    def __call__(self, class_scores: ArrayT) -> ArrayT:
        """Return (rows, classes) probabilities: in float64 for NumPy, and traceably for JAX."""
        xp = class_scores.__array_namespace__()
        logits = self.slope * _compute_finite_log(class_scores) + self.offsets
        exponentials = xp.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)


def fit_calibration(class_scores: np.ndarray, labels: np.ndarray) -> Calibration:
    """Minimize the penalized cross-entropy on held-out rows.

    The targets are smoothed as in Platt (1999), so that error-free rows do not give probability 1.
    If a class has no row, the offsets stay 0.

    Args:
        class_scores: A head's scores on rows that it was not fitted on, shape (rows, classes).
        labels: Class indices, shape (rows,).
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    class_count = class_scores.shape[1]
    counts = np.bincount(labels, minlength=class_count)
    label_smoothing = 1 / (counts[labels, None] + 2)
    is_true_class = labels[:, None] == np.arange(class_count)
    targets = np.where(is_true_class, 1 - label_smoothing, label_smoothing / (class_count - 1))
    log_scores = _winsorize_log_scores(_compute_finite_log(class_scores), labels)
    offset_mask = 1.0 if counts.all() else 0.0
    # The slope acts about the mean score. Otherwise a rare class needs offsets far from the prior.
    center = log_scores.mean(axis=0) * offset_mask

    def make_calibration(parameters: np.ndarray) -> Calibration:
        slope = np.exp(parameters[0])
        return Calibration(np.array(slope), parameters[1:] * offset_mask + (1 - slope) * center)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, offsets = make_calibration(parameters)
        log_probabilities = log_softmax(slope * log_scores + offsets, axis=1)
        residuals = np.exp(log_probabilities) - targets
        prior_gradient = parameters / PRIOR_STD**2
        slope_gradient = slope * (residuals * (log_scores - center)).sum()
        gradient = np.array([slope_gradient, *residuals.sum(axis=0) * offset_mask])
        log_likelihood = (targets * log_probabilities).sum()
        return parameters @ prior_gradient / 2 - log_likelihood, gradient + prior_gradient

    bounds = [(-10, 10)] * (1 + class_count)
    result = minimize(compute_loss_and_gradient, np.zeros(1 + class_count), jac=True, bounds=bounds)
    return make_calibration(result.x)


def _winsorize_log_scores(log_scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Center each row, and clip each column to the range that the bulk of any class spans.

    The cross-entropy is unbounded, so one extreme row would otherwise set the slope. The range is
    by class, because a rare class that is well separated is extreme among all rows.
    """
    centered = log_scores - log_scores.mean(axis=1, keepdims=True)
    bounds = []
    for label in np.unique(labels):
        rows = centered[labels == label]
        if len(rows) >= MIN_ROWS_FOR_MEDIAN:
            median = np.median(rows, axis=0)
            radius = MAX_DEVIATIONS * np.median(abs(rows - median), axis=0)
            bounds += [median - radius, median + radius]
    if len(bounds) < 4:  # the range of one class would clip the signal
        return centered
    return centered.clip(np.min(bounds, axis=0), np.max(bounds, axis=0))


def _compute_finite_log(values: ArrayT) -> ArrayT:
    xp = values.__array_namespace__()
    is_zero = values == 0
    nonzero = xp.where(is_zero, 1, values.astype(float))  # the widest dtype that is enabled
    return xp.where(is_zero, LOG_OF_ZERO, xp.log(nonzero))
