"""Intervals for the expected calibration error and its differences, by inverting a test.

The error is Σ |g|, where g has each bin's gap between confidence and accuracy, times its fraction
of the rows. Noise in g inflates that sum, so an interval that is centered on it rarely contains the
error of a calibrated model, 0. Instead, an interval holds every error that a Monte Carlo test does
not reject. The test scales g to the hypothesized error and adds noise, as a wild cluster bootstrap
with the null hypothesis imposed does.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covidjax.metrics.classification import Outcomes, bin_by_confidence
from covidjax.metrics.linearization import ALPHA, compute_degrees_of_freedom

DRAW_COUNT = 1999
BISECTION_STEP_COUNT = 14
TIE_TOLERANCE = 1e-6  # the draws are float32 and the observed value is float64

Simulator = Callable[[float], np.ndarray]  # from a true error to DRAW_COUNT observed errors


class CalibrationGaps(NamedTuple):
    """The gaps g of the bins that have rows, and what their noise depends on.

    Attributes:
        gaps: Shape (bins,).
        deviations: Each patient's contribution to ``gaps``, centered; shape (patients, bins).
        weights: Each patient's fraction of the rows, shape (patients,).
        fractions: Each bin's fraction of the rows, shape (bins,).
        confidences: Each bin's mean confidence, shape (bins,).
        fallback_scales: For a bin whose rows are all correct or all incorrect, the sum over the
            patients of their squared fractions of the rows; otherwise 0. Shape (bins,).
    """

    gaps: np.ndarray
    deviations: np.ndarray
    weights: np.ndarray
    fractions: np.ndarray
    confidences: np.ndarray
    fallback_scales: np.ndarray

    @property
    def value(self) -> float:
        return min(float(abs(self.gaps).sum()), 1.0)  # rounding can exceed the upper bound


def linearize_gaps(outcomes: Outcomes) -> CalibrationGaps:
    """Sum the calibration gaps by patient. ``outcomes.groups`` must count from 0."""
    labels, _, probabilities, patients = outcomes
    bin_indices, confidence, is_correct = bin_by_confidence(labels, probabilities)
    bins, bin_indices = np.unique(bin_indices, return_inverse=True)
    shape = patients.max() + 1, len(bins)
    cells = np.ravel_multi_index((patients, bin_indices), shape)
    fractions, confidence_sums, correct_sums = (
        np.bincount(cells, values, np.prod(shape)).reshape(shape) / len(labels)
        for values in (None, confidence, is_correct)
    )
    patient_gaps = confidence_sums - correct_sums
    gaps, weights = patient_gaps.sum(axis=0), fractions.sum(axis=1)
    is_constant = (correct_sums == fractions).all(axis=0) | ~correct_sums.any(axis=0)
    return CalibrationGaps(
        gaps,
        patient_gaps - np.outer(weights, gaps),
        weights,
        fractions.sum(axis=0),
        confidence_sums.sum(axis=0) / fractions.sum(axis=0),
        is_constant * np.square(fractions).sum(axis=0),
    )


def compute_error_bounds(observed: CalibrationGaps, seed: int) -> tuple[float, float]:
    """Return the bounds of the interval of the calibration error."""
    if len(observed.weights) < 2:
        return 0.0, 1.0
    [simulate_errors] = _make_simulators([observed], seed)
    value = observed.value

    def compute_p_value(error: float) -> float:
        return _compute_tail_probability(abs(simulate_errors(error) - error), abs(value - error))

    return _find_bound(compute_p_value, value, 0), _find_bound(compute_p_value, value, 1)


def compare_errors(
    first: CalibrationGaps, second: CalibrationGaps, seed: int
) -> tuple[float, float, float | None]:
    """Return the bounds of the interval of ``first`` minus ``second``, and the p-value."""
    if len(first.weights) < 2:
        return -1.0, 1.0, None
    simulate_first, simulate_second = _make_simulators([first, second], seed)
    value = first.value - second.value
    error_sum = _debias_error(first) + _debias_error(second)

    def compute_p_value(difference: float) -> float:
        # The two errors with that difference which are nearest to their debiased estimates.
        total = max(error_sum, abs(difference))
        draws = simulate_first((total + difference) / 2) - simulate_second((total - difference) / 2)
        sign = np.sign(value - difference)
        return min(1.0, 2 * _compute_tail_probability(sign * draws, sign * value))

    p_value = compute_p_value(0)

    def find_bound_toward(limit: float) -> float:
        if value * limit >= 0:
            return _find_bound(compute_p_value, value, limit)
        # The test need not be monotonic, so p_value selects the side of 0 that has the bound.
        if p_value < ALPHA:
            return _find_bound(compute_p_value, value, 0)
        return _find_bound(compute_p_value, 0, limit)

    return find_bound_toward(-1), find_bound_toward(1), p_value


def _debias_error(observed: CalibrationGaps) -> float:
    """Return the error after shrinking the gaps' squared norm by their total variance."""
    squared_norm = observed.gaps @ observed.gaps
    excess = squared_norm - np.square(observed.deviations).sum()
    return observed.value * np.sqrt(excess / squared_norm) if excess > 0 else 0.0


def _make_simulators(methods: list[CalibrationGaps], seed: int) -> list[Simulator]:
    """Draw the ``methods``' noise jointly, from a multivariate t distribution."""
    rng = np.random.default_rng(seed)
    weights = methods[0].weights
    deviations = np.hstack([method.deviations for method in methods])
    deviations /= np.sqrt(1 - weights)[:, None]
    freedom = compute_degrees_of_freedom(np.square(deviations).sum(axis=1), weights)
    # Multiplying each patient's row by a normal variate gives this covariance. Unlike a Cholesky
    # factor, the symmetric root also exists if it is singular.
    columns = np.column_stack([deviations, weights])
    eigenvalues, eigenvectors = np.linalg.eigh(columns.T @ columns)
    root = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
    noise = root @ rng.standard_normal((len(root), DRAW_COUNT))
    noise *= np.sqrt(freedom / rng.chisquare(freedom, DRAW_COUNT))
    *gap_noises, weight_noise = np.split(noise, np.cumsum([len(method.gaps) for method in methods]))
    return [
        _make_simulator(method, gap_noise, weight_noise, rng)
        for method, gap_noise in zip(methods, gap_noises, strict=True)
    ]


def _make_simulator(
    observed: CalibrationGaps,
    gap_noise: np.ndarray,
    weight_noise: np.ndarray,
    rng: np.random.Generator,
) -> Simulator:
    direction = observed.gaps / observed.value if observed.value else observed.fractions
    variances = np.square(observed.deviations).sum(axis=0)
    fallback_noise = rng.standard_normal(gap_noise.shape)
    # The simulated gaps are linear in these rows, so that each evaluation is one matrix product.
    terms = np.vstack(
        [np.ones(DRAW_COUNT), gap_noise, weight_noise, fallback_noise], dtype=np.float32
    )
    identity = np.eye(len(direction))

    def simulate_errors(error: float) -> np.ndarray:
        gaps = error * direction
        # A bin without variation gets the binomial variance of its hypothesized accuracy.
        accuracies = (observed.confidences - gaps / observed.fractions).clip(0, 1)
        missing_variances = observed.fallback_scales * accuracies * (1 - accuracies) - variances
        fallback_stds = identity * np.sqrt(missing_variances.clip(0))
        # The third term centers the patients' deviations on the hypothesized gaps.
        coefficients = np.column_stack([gaps, identity, observed.gaps - gaps, fallback_stds])
        return abs(coefficients.astype(np.float32) @ terms).sum(axis=0)

    return simulate_errors


def _compute_tail_probability(draws: np.ndarray, value: float) -> float:
    return (1 + int(np.count_nonzero(draws >= value - TIE_TOLERANCE))) / (1 + len(draws))


def _find_bound(compute_p_value: Callable[[float], float], value: float, limit: float) -> float:
    """Return where the test starts to reject, between an accepted ``value`` and ``limit``."""
    if compute_p_value(limit) >= ALPHA:
        return float(limit)
    for _ in range(BISECTION_STEP_COUNT):
        middle = (value + limit) / 2
        value, limit = (middle, limit) if compute_p_value(middle) >= ALPHA else (value, middle)
    return float(limit)
