"""Each metric's cluster-robust variance, by Taylor linearization over patients.

To first order, every metric is a sum of means over subsets of the rows. For one mean, let patient i
have the fraction hᵢ of those rows, and let eᵢ be the sum of its residuals over their number. Then::

    dᵢ = eᵢ / √(1 − hᵢ),    variance = Σ dᵢ²

This is the bias-reduced linearization of Bell and McCaffrey (2002), or CR2. The deviations dᵢ of
several means add up, which gives the variance of an average over classes or of a paired difference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from covidjax.metrics.classification import Outcomes, compute_brier_scores

ALPHA = 0.05
MIN_VARIANCE = 1e-20  # anything less is rounding error
MAX_SAMPLE_SIZE = 1e9  # keeps the Beta quantiles finite


class Linearization(NamedTuple):
    """A metric in [0, 1], and what its interval needs.

    Attributes:
        value: The observed value.
        deviations: Each patient's dᵢ. They are NaN if one of the means has a single patient.
        weights: Each patient's hᵢ, averaged over the means.
        min_size: The effective sample size if each patient's rows are perfectly correlated.
        max_size: The effective sample size of a proportion if all rows are independent.
        is_unclustered_auc: Whether DeLong's method applies as published, with no t quantile.
    """

    value: float
    deviations: np.ndarray
    weights: np.ndarray
    min_size: float
    max_size: float = MAX_SAMPLE_SIZE
    is_unclustered_auc: bool = False


Linearizations = dict[str, Linearization | None]  # by metric name; None if it is undefined


def linearize_metrics(outcomes: Outcomes) -> tuple[Linearizations, list[Linearizations]]:
    """Return the overall metrics and each class's. ``outcomes.groups`` must count from 0.

    So that it lies in [0, 1], "kappa" is (1 + κ) / 2. So that it is a proportion, "f1" is the
    Jaccard index, F1 / (2 − F1).
    """
    labels, predicted, probabilities, patients = outcomes
    per_class = [_linearize_class(outcomes, index) for index in range(probabilities.shape[1])]
    brier = _linearize_mean(compute_brier_scores(labels, probabilities), patients)
    overall = {
        "accuracy": _linearize_mean(labels == predicted, patients),
        "balanced_accuracy": _linearize_balanced_accuracy(
            [mean for metrics in per_class if (mean := metrics["sensitivity"])]
        ),
        "auc": _linearize_macro_auc([auc for metrics in per_class if (auc := metrics["auc"])]),
        "kappa": _linearize_kappa(outcomes),
        "brier": brier._replace(max_size=MAX_SAMPLE_SIZE),
    }
    return overall, per_class


def compute_degrees_of_freedom(variances: np.ndarray, weights: np.ndarray) -> float:
    """Return Satterthwaite's degrees of freedom for the sum of the patients' ``variances``.

    They are low if a few patients account for most of the sum, or are expected to from their
    ``weights``.
    """
    # A patient's variance grows as its weight (independent rows) or up to its square (equal rows).
    patient_count = _compute_effective_count(weights**1.5)
    if variances.sum() > MIN_VARIANCE:
        patient_count = min(patient_count, 2 * _compute_effective_count(variances))
    return max(patient_count - 1, 1)


def _compute_effective_count(weights: np.ndarray) -> float:
    return weights.sum() ** 2 / (weights @ weights)


def _linearize_class(outcomes: Outcomes, index: int) -> Linearizations:
    is_actual, is_predicted = outcomes.labels == index, outcomes.predicted == index
    denominators = {
        "sensitivity": is_actual,
        "specificity": ~is_actual,
        "precision": is_predicted,
        "npv": ~is_predicted,
        "f1": is_actual | is_predicted,
    }
    is_correct = is_actual == is_predicted
    return {
        name: _linearize_mean(is_correct, outcomes.groups, mask) if mask.any() else None
        for name, mask in denominators.items()
    } | {"auc": _linearize_auc(is_actual, outcomes.probabilities[:, index], outcomes.groups)}


def _linearize_mean(
    values: np.ndarray, patients: np.ndarray, mask: np.ndarray | None = None
) -> Linearization:
    """Linearize the mean of (rows,) ``values`` over the rows in ``mask``, by default all."""
    row_counts = np.bincount(patients, mask)
    sums = np.bincount(patients, values if mask is None else values * mask)
    row_count = row_counts.sum()
    mean = sums.sum() / row_count
    weights = row_counts / row_count
    scales = row_count * np.sqrt(np.where(weights < 1, 1 - weights, np.nan))
    kish_size = _compute_effective_count(row_counts)
    return Linearization(mean, (sums - mean * row_counts) / scales, weights, kish_size, row_count)


def _linearize_auc(
    is_positive: np.ndarray, scores: np.ndarray, patients: np.ndarray
) -> Linearization | None:
    """Sum DeLong's placement values by patient, as Obuchowski (1997) does."""
    if is_positive.all() or not is_positive.any():
        return None
    ranks = np.unique(scores, return_inverse=True)[1]

    def compute_placements(mask: np.ndarray) -> np.ndarray:
        """Return the fraction of the rows in ``mask`` below each row, with ties counting half."""
        counts = np.bincount(ranks, mask)
        return (counts.cumsum() - counts / 2)[ranks] / counts.sum()

    positive = _linearize_mean(compute_placements(~is_positive), patients, is_positive)
    negative = _linearize_mean(1 - compute_placements(is_positive), patients, ~is_positive)
    return Linearization(
        positive.value,
        positive.deviations + negative.deviations,
        (positive.weights + negative.weights) / 2,
        min(positive.min_size, negative.min_size),  # Birnbaum and Klose's bound on the variance
        is_unclustered_auc=len(positive.weights) == len(patients),
    )


def _linearize_kappa(outcomes: Outcomes) -> Linearization | None:
    """For independent rows, this gives the variance of Fleiss, Cohen and Everitt (1969)."""
    labels, predicted, probabilities, patients = outcomes
    actual_rates, predicted_rates = (
        np.bincount(indices, minlength=probabilities.shape[1]) / len(labels)
        for indices in (labels, predicted)
    )
    chance_error = 1 - float(actual_rates @ predicted_rates)
    if chance_error == 0:
        return None
    is_correct = labels == predicted
    kappa = 1 - (1 - is_correct.mean()) / chance_error
    influences = is_correct - (1 - kappa) * (predicted_rates[labels] + actual_rates[predicted])
    mean = _linearize_mean(influences / (2 * chance_error), patients)
    min_size = chance_error * mean.min_size
    return Linearization((1 + kappa) / 2, mean.deviations, mean.weights, min_size)


def _linearize_balanced_accuracy(sensitivities: Sequence[Linearization]) -> Linearization:
    average = _average_classes(sensitivities)
    max_size = len(sensitivities) ** 2 / sum(1 / mean.max_size for mean in sensitivities)
    return average._replace(min_size=1 / average.weights.max(), max_size=max_size)


def _linearize_macro_auc(aucs: Sequence[Linearization]) -> Linearization | None:
    if not aucs:
        return None
    return _average_classes(aucs)._replace(is_unclustered_auc=aucs[0].is_unclustered_auc)


def _average_classes(per_class: Sequence[Linearization]) -> Linearization:
    values, deviations, weights, min_sizes, *_ = map(np.array, zip(*per_class, strict=True))
    min_size = 1 / np.mean(1 / min_sizes)
    return Linearization(values.mean(), deviations.mean(axis=0), weights.mean(axis=0), min_size)
