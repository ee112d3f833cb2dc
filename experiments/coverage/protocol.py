"""How often the intervals contain the population's value, and how often the tests reject."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from covidjax.metrics.classification import compute_calibration_metrics, compute_unweighted_metrics
from covidjax.metrics.intervals import (
    Estimate,
    compute_statistics,
    estimate_differences,
    estimate_metrics,
    estimate_summary,
)
from covidjax.metrics.linearization import ALPHA
from covidjax.runtime.progress import track_progress
from experiments.coverage.populations import METHODS, Setting, draw_outcomes

POPULATION_SIZE = 400_000
PREVALENCES = {
    2: ((0.5, 0.5), (0.75, 0.25)),
    5: ((0.2,) * 5, (0.3, 0.25, 0.15, 0.15, 0.15)),
}
# By the class count and a letter.
SETTINGS = {
    f"{class_count}{letter}": setting
    for class_count, (balanced, imbalanced) in PREVALENCES.items()
    for letter, setting in {
        "A": Setting(balanced, 200),
        "B": Setting(imbalanced, 300),
        "C": Setting(balanced, 20, 20),
        "D": Setting(balanced, 30, 10, correlation=0.85),
        "E": Setting(balanced, 30, 10, is_unequal=True),
        "F": Setting(imbalanced, 30, 10, is_unequal=True),
    }.items()
}
TABLE_TITLES = {
    "intervals": "Coverage of the intervals, in percent",
    "differences": "Coverage of the intervals of paired differences, in percent",
    "level": "Tests that reject a true null hypothesis at the 5 % level, in percent",
}


def compute_population_metrics(setting: Setting, rng: np.random.Generator) -> dict[str, dict]:
    """Return each method's metrics on a large sample, with the keys of the simulation."""
    population = setting._replace(patient_count=POPULATION_SIZE, image_count=1, is_unequal=False)
    metrics = {}
    for method, (labels, predicted, probabilities, _) in draw_outcomes(population, rng).items():
        overall, per_class = compute_unweighted_metrics(labels, probabilities, predicted)
        calibration = compute_calibration_metrics(labels, probabilities, np.ones((1, len(labels))))
        metrics[method] = (
            {name: values[-1] for name, values in per_class.items()}
            | {f"class {name}": values for name, values in per_class.items()}
            | {name: values[0] for name, values in calibration.items()}
            | overall
        )
        if METHODS[method].sharpness == 1:
            metrics[method]["ece"] = 0
    return metrics


def simulate_setting(name: str, trial_count: int, seed: int) -> pd.Series:
    """Return the percentages of one of the ``SETTINGS``, by table and metric."""
    rng = np.random.default_rng(seed)
    population = compute_population_metrics(SETTINGS[name], rng)
    events = [
        event
        for _ in track_progress(range(trial_count), f"Setting {name}", trial_count)
        for event in _run_trial(SETTINGS[name], population, rng)
    ]
    table = pd.DataFrame(events, columns=["table", "metric", name]).astype({name: float})
    return 100 * table.groupby(["table", "metric"], sort=False)[name].mean()


def _run_trial(
    setting: Setting, population: dict[str, dict], rng: np.random.Generator
) -> Iterator[tuple[str, str, bool | None]]:
    """Yield the table, the metric, and whether it covers or rejects, or None if undefined."""
    seed = int(rng.integers(2**31))
    statistics = {
        method: compute_statistics(outcomes, positive_index=-1)
        for method, outcomes in draw_outcomes(setting, rng).items()
    }
    calibrated, overconfident = statistics["calibrated"], statistics["overconfident"]
    expected = population["overconfident"]
    for name, estimate in estimate_summary(overconfident, seed).items():
        yield "intervals", name, _is_covered(estimate, expected[name])
    yield "intervals", "ece, calibrated", _is_covered(estimate_summary(calibrated, seed)["ece"], 0)
    for index, metrics in enumerate(overconfident.per_class):
        for name, estimate in estimate_metrics(metrics).items():
            key = f"class {name}"
            yield "intervals", key, _is_covered(estimate, expected[key][index])
    for name, estimate in estimate_differences(calibrated, overconfident, seed).items():
        difference = population["calibrated"][name] - expected[name]
        yield "differences", name, _is_covered(estimate, difference)
    for name, estimate in estimate_differences(calibrated, statistics["equivalent"], seed).items():
        yield "level", name, None if estimate["p_value"] is None else estimate["p_value"] < ALPHA


def _is_covered(estimate: Estimate, expected: float) -> bool | None:
    low, high = estimate["low"], estimate["high"]
    return None if low is None or high is None else low <= expected <= high
