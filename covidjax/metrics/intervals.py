"""95 % confidence intervals and paired tests that allow for correlated rows of one patient.

A metric p in [0, 1] with the cluster-robust variance v has Korn and Graubard's (1998) effective
sample size::

    n = p (1 − p) / v · (z / t)²

where z and t are the 97.5 % quantiles of the normal and Student's distribution. Its interval is
Jeffreys' for n p successes in n trials or, for an AUC, the normal interval of logit(p). For a
proportion, n lies between the numbers of patients and of rows, so it is exact if they are equal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from covidjax.metrics.calibration_error import (
    CalibrationGaps,
    compare_errors,
    compute_error_bounds,
    linearize_gaps,
)
from covidjax.metrics.classification import Outcomes
from covidjax.metrics.linearization import (
    ALPHA,
    MIN_VARIANCE,
    Linearization,
    Linearizations,
    compute_degrees_of_freedom,
    linearize_metrics,
)

NORMAL_QUANTILE = special.ndtri(1 - ALPHA / 2)

# The observed "value" and the interval's bounds "low" and "high". All are None if undefined.
# A difference also has a "p_value".
Estimate = dict[str, float | None]
ESTIMATE_KEYS = ("value", "low", "high")
DIFFERENCE_KEYS = (*ESTIMATE_KEYS, "p_value")


class Transform(NamedTuple):
    """An increasing function from the value of a ``Linearization`` to the reported metric."""

    apply: Callable[[float], float] = lambda value: value
    compute_slope: Callable[[float], float] = lambda value: 1


TRANSFORMS = {
    "f1": Transform(lambda value: 2 * value / (1 + value), lambda value: 2 / (1 + value) ** 2),
    "kappa": Transform(lambda value: 2 * value - 1, lambda value: 2),
}


class MethodStatistics(NamedTuple):
    """What one method's intervals and its comparisons with others are computed from.

    Attributes:
        summary: The overall metrics and the positive class's. "auc" is the macro average.
        per_class: Each class's one-vs-rest metrics.
        calibration: The terms of the expected calibration error.
    """

    summary: Linearizations
    per_class: list[Linearizations]
    calibration: CalibrationGaps


def compute_statistics(outcomes: Outcomes, positive_index: int | None = None) -> MethodStatistics:
    outcomes = outcomes._replace(
        probabilities=outcomes.probabilities.astype(float), groups=pd.factorize(outcomes.groups)[0]
    )
    overall, per_class = linearize_metrics(outcomes)
    summary = overall if positive_index is None else per_class[positive_index] | overall
    return MethodStatistics(summary, per_class, linearize_gaps(outcomes))


def estimate_summary(statistics: MethodStatistics, seed: int) -> dict[str, Estimate]:
    """Estimate the summary metrics and, with random draws from ``seed``, the calibration error."""
    calibration = statistics.calibration
    error = calibration.value, *compute_error_bounds(calibration, seed)
    return estimate_metrics(statistics.summary) | {"ece": _make_estimate(ESTIMATE_KEYS, error)}


def estimate_metrics(metrics: Linearizations) -> dict[str, Estimate]:
    return {name: _estimate_metric(name, metric) for name, metric in metrics.items()}


def estimate_differences(
    first: MethodStatistics, second: MethodStatistics, seed: int
) -> dict[str, Estimate]:
    """Estimate and test ``first`` minus ``second``, which must be of the same rows."""
    differences = {
        name: _estimate_difference(name, metric, second.summary[name])
        for name, metric in first.summary.items()
    }
    value = first.calibration.value - second.calibration.value
    comparison = compare_errors(first.calibration, second.calibration, seed)
    return differences | {"ece": _make_estimate(DIFFERENCE_KEYS, (value, *comparison))}


def adjust_p_values(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's step-down correction. A None stays None and is not counted as a test."""
    tests = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    running_max = 0.0
    for rank, (p_value, index) in enumerate(tests):
        running_max = max(running_max, (len(tests) - rank) * p_value)
        adjusted[index] = min(running_max, 1.0)
    return adjusted


def _estimate_metric(name: str, metric: Linearization | None) -> Estimate:
    if metric is None:
        return dict.fromkeys(ESTIMATE_KEYS)
    value = metric.value
    size = _compute_effective_size(metric)
    if name == "auc" and 0 < value < 1:
        margin = NORMAL_QUANTILE / np.sqrt(size * value * (1 - value))
        low, high = special.expit(special.logit(value) + np.array([-margin, margin]))
    else:
        shape = size * value + 0.5, size * (1 - value) + 0.5
        low, high = special.betaincinv(*shape, [ALPHA / 2, 1 - ALPHA / 2])
    numbers = value, min(low, value), max(high, value)
    transform = TRANSFORMS.get(name, Transform())
    return _make_estimate(ESTIMATE_KEYS, [transform.apply(number) for number in numbers])


def _compute_effective_size(metric: Linearization) -> float:
    variances = np.square(metric.deviations)
    if not variances.sum() > MIN_VARIANCE:  # 0 or NaN: the data cannot show the correlation
        return metric.min_size
    size = metric.value * (1 - metric.value) / variances.sum()
    if not metric.is_unclustered_auc:
        freedom = compute_degrees_of_freedom(variances, metric.weights)
        size *= (NORMAL_QUANTILE / special.stdtrit(freedom, 1 - ALPHA / 2)) ** 2
    return min(max(size, metric.min_size), metric.max_size)


def _estimate_difference(
    name: str, first: Linearization | None, second: Linearization | None
) -> Estimate:
    """Apply Student's t to the difference between the patients' deviations."""
    if first is None or second is None:
        return dict.fromkeys(DIFFERENCE_KEYS)
    transform, compute_slope = TRANSFORMS.get(name, Transform())
    value = transform(first.value) - transform(second.value)
    limit = transform(1) - transform(0)
    size = min(first.min_size, second.min_size)
    variances = np.square(
        compute_slope(first.value) * first.deviations
        - compute_slope(second.value) * second.deviations
    )
    variance = variances.sum()
    freedom = compute_degrees_of_freedom(variances, first.weights + second.weights)
    if not variance > MIN_VARIANCE:
        if size <= 1:
            return _make_estimate(DIFFERENCE_KEYS, (value, -limit, limit, None))
        # McNemar's variance under the null hypothesis, with at least one discordant patient.
        variance = limit**2 * max(abs(value) / limit, 1 / size) / size
    margin = special.stdtrit(freedom, 1 - ALPHA / 2) * np.sqrt(variance)
    p_value = 2 * special.stdtr(freedom, -abs(value) / np.sqrt(variance))
    numbers = value, max(value - margin, -limit), min(value + margin, limit), p_value
    return _make_estimate(DIFFERENCE_KEYS, numbers)


def _make_estimate(keys: Sequence[str], numbers: Sequence[float | None]) -> Estimate:
    return {
        key: None if number is None else float(number)
        for key, number in zip(keys, numbers, strict=True)
    }
