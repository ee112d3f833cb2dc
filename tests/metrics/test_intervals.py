"""Intervals and paired tests, against SciPy, statsmodels and the published formulas."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats
from statsmodels.stats.inter_rater import cohens_kappa

from covidjax.metrics.classification import (
    Outcomes,
    compute_calibration_metrics,
    compute_unweighted_metrics,
)
from covidjax.metrics.intervals import (
    adjust_p_values,
    compute_statistics,
    estimate_differences,
    estimate_metrics,
    estimate_summary,
)
from experiments.coverage.populations import Setting, draw_outcomes
from experiments.coverage.protocol import simulate_setting


def draw_methods(*arguments, **options):
    outcomes = draw_outcomes(Setting(*arguments, **options), np.random.default_rng(0))
    return outcomes["calibrated"], outcomes["overconfident"]


def make_outcomes(labels, predicted, class_count=2):
    return Outcomes(labels, predicted, np.eye(class_count)[predicted], np.arange(len(labels)))


def estimate_all(outcomes):
    return estimate_summary(compute_statistics(outcomes, 1), seed=0)


def compare_outcomes(first, second):
    return estimate_differences(compute_statistics(first, 1), compute_statistics(second, 1), seed=0)


def get_bounds(estimate):
    return estimate["low"], estimate["high"]


def compute_concordance(outcomes):
    """Return DeLong's kernel, of shape (positives, negatives)."""
    scores = outcomes.probabilities[:, 1]
    return (np.sign(scores[outcomes.labels == 1, None] - scores[outcomes.labels == 0]) + 1) / 2


def compute_delong_variance(kernel):
    return sum(stats.sem(kernel.mean(axis)) ** 2 for axis in (0, 1))


@pytest.mark.parametrize("class_count", [2, 3, 5])
def test_ten_of_ten_has_jeffreys_lower_bound(class_count):
    labels = np.arange(10 * class_count) % class_count
    for metrics in compute_statistics(make_outcomes(labels, labels, class_count)).per_class:
        estimate = estimate_metrics(metrics)["sensitivity"]
        assert get_bounds(estimate) == pytest.approx((0.7828, 1), abs=1e-4)


def test_proportions_match_statsmodels():
    outcomes, _ = draw_methods((0.5, 0.3, 0.2), 90)
    is_actual, is_predicted = outcomes.labels == 1, outcomes.predicted == 1
    is_correct = is_actual == is_predicted
    estimates = estimate_all(outcomes)
    for name, trials in {
        "accuracy": outcomes.labels == outcomes.predicted,
        "sensitivity": is_correct[is_actual],
        "specificity": is_correct[~is_actual],
        "precision": is_correct[is_predicted],
        "npv": is_correct[~is_predicted],
    }.items():
        expected = sm.stats.proportion_confint(trials.sum(), len(trials), method="jeffreys")
        assert get_bounds(estimates[name]) == pytest.approx(expected)


def test_repeating_each_row_does_not_narrow_an_interval():
    outcomes, _ = draw_methods((0.5, 0.5), 100)
    actual = estimate_all(outcomes.select_rows(np.arange(100).repeat(9)))
    for name, expected in estimate_all(outcomes).items():
        assert actual[name] == pytest.approx(expected, abs=0.02)  # t replaces z for the AUC


def test_variance_matches_statsmodels_cluster_robust_regression():
    outcomes, _ = draw_methods((0.5, 0.5), 25, 8)
    regression = sm.OLS(1.0 * (outcomes.labels == outcomes.predicted), np.ones(200))
    [expected] = regression.fit(cov_type="cluster", cov_kwds={"groups": outcomes.groups}).bse
    deviations = compute_statistics(outcomes).summary["accuracy"].deviations
    assert np.linalg.norm(deviations) == pytest.approx(expected)


def test_kappa_variance_matches_statsmodels():
    outcomes, _ = draw_methods((0.5, 0.3, 0.2), 200)
    expected = cohens_kappa(stats.contingency.crosstab(*outcomes[:2]).count).var_kappa
    deviations = 2 * compute_statistics(outcomes).summary["kappa"].deviations
    assert deviations @ deviations == pytest.approx(expected * 200 / 199)


def test_auc_interval_matches_delong_with_ties():
    outcomes, _ = draw_methods((0.7, 0.3), 150)
    outcomes = outcomes._replace(probabilities=outcomes.probabilities.round(1))
    kernel = compute_concordance(outcomes)
    auc = kernel.mean()
    logit_std = np.sqrt(compute_delong_variance(kernel)) / (auc * (1 - auc))
    expected = special.expit(stats.norm.interval(0.95, special.logit(auc), logit_std))
    assert get_bounds(estimate_all(outcomes)["auc"]) == pytest.approx(expected)


def test_clustered_auc_variance_matches_obuchowski():
    labels, patients = np.arange(120) % 2, np.arange(120) // 6
    rng = np.random.default_rng(0)
    scores = special.expit(labels * rng.normal(1, 1, 20)[patients] + rng.normal(size=120))
    outcomes = Outcomes(labels, labels, np.column_stack([1 - scores, scores]), patients)
    kernel = compute_concordance(outcomes)
    x, y = ((kernel.mean(axis) - kernel.mean()).reshape(20, 3).sum(axis=1) for axis in (1, 0))
    expected = 20 / 19 * (x @ x + y @ y + 2 * x @ y) / 60**2
    deviations = compute_statistics(outcomes).summary["auc"].deviations
    assert deviations @ deviations == pytest.approx(expected)


def test_high_auc_interval_is_near_the_percentile_bootstrap():
    negatives = stats.norm.ppf((np.arange(150) + 0.5) / 150)
    positives = negatives + 3.02
    labels, scores = np.arange(300) // 150, special.expit(np.append(negatives, positives))
    outcomes = Outcomes(labels, labels, np.column_stack([1 - scores, scores]), np.arange(300))
    expected = stats.bootstrap(
        (positives, negatives),
        lambda x, y: np.mean(x[:, None] > y),
        n_resamples=1000,
        method="percentile",
        random_state=0,
    ).confidence_interval
    estimate = estimate_all(outcomes)["auc"]
    assert estimate["value"] == pytest.approx(0.984, abs=0.001)
    assert get_bounds(estimate) == pytest.approx(expected, abs=0.005)


def test_paired_tests_match_delong_and_scipy():
    first, second = draw_methods((0.5, 0.5), 600)
    differences = compare_outcomes(first, second)
    kernel = compute_concordance(first) - compute_concordance(second)
    expected = stats.norm.interval(0.95, kernel.mean(), np.sqrt(compute_delong_variance(kernel)))
    assert get_bounds(differences["auc"]) == pytest.approx(expected, abs=5e-4)
    test = stats.ttest_rel(*(1.0 * (each.labels == each.predicted) for each in (first, second)))
    assert differences["accuracy"]["p_value"] == pytest.approx(test.pvalue, abs=0.002)
    assert get_bounds(differences["accuracy"]) == pytest.approx(
        test.confidence_interval(), abs=5e-4
    )


@pytest.mark.parametrize(("row_count", "error_count"), [(100, 4), (100, 8), (5, 5), (10, 10)])
def test_few_discordant_rows_agree_with_exact_mcnemar_test(row_count, error_count):
    labels = np.arange(row_count) % 2
    worse = make_outcomes(labels, labels ^ (np.arange(row_count) < error_count))
    p_value = compare_outcomes(make_outcomes(labels, labels), worse)["accuracy"]["p_value"]
    assert (p_value < 0.05) == (stats.binomtest(0, error_count).pvalue < 0.05)


def test_holm_correction_matches_statsmodels():
    p_values = [0.04, 0.001, 0.6, 0.03, 0.7, 0.03]
    undefined, *actual = adjust_p_values([None, *p_values])
    assert undefined is None
    assert actual == pytest.approx(sm.stats.multipletests(p_values, method="holm")[1])


def test_perfect_scores_have_nonzero_width():
    labels = np.arange(40) % 2
    for estimate in estimate_all(make_outcomes(labels, labels)).values():
        assert 0.04 < estimate["high"] - estimate["low"] < 0.3


def test_identical_methods_do_not_differ():
    outcomes, _ = draw_methods((0.5, 0.5), 20, 3)
    for estimate in compare_outcomes(outcomes, outcomes).values():
        assert estimate["low"] < estimate["value"] == 0 < estimate["high"]
        assert estimate["p_value"] == 1


@pytest.mark.parametrize(("row_count", "is_plausible"), [(10, True), (200, False)])
def test_calibration_interval_without_errors_depends_on_the_row_count(row_count, is_plausible):
    labels = np.arange(row_count) % 2
    outcomes = make_outcomes(labels, labels)
    outcomes = outcomes._replace(probabilities=0.1 + 0.8 * outcomes.probabilities)
    assert (estimate_all(outcomes)["ece"]["low"] == 0) == is_plausible


def test_one_patient_gives_wide_intervals_and_no_p_value():
    first, second = (each._replace(groups=np.zeros(80)) for each in draw_methods((0.5, 0.5), 80))
    assert all(each["high"] - each["low"] > 0.7 for each in estimate_all(first).values())
    assert all(each["p_value"] is None for each in compare_outcomes(first, second).values())


def test_undefined_metrics_are_none():
    estimates = estimate_all(make_outcomes(np.zeros(5, int), np.zeros(5, int)))
    undefined = {name for name, estimate in estimates.items() if set(estimate.values()) == {None}}
    assert undefined == {"sensitivity", "precision", "f1", "auc", "kappa"}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(seed=st.integers(0, 9999), row_count=st.integers(1, 30), class_count=st.integers(2, 4))
@example(seed=300, row_count=4, class_count=4)  # calibration errors that differ only by rounding
@example(seed=995, row_count=14, class_count=3)  # their test rejects 0, but not -0.5
@example(seed=22941, row_count=9, class_count=4)  # a calibration error that rounds above 1
def test_small_samples_give_ordered_finite_estimates(seed, row_count, class_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    groups = rng.integers(rng.integers(1, 20), size=row_count)
    logits = rng.choice([0, 1, 1000]) * rng.normal(size=(2, row_count, class_count))
    first, second = (
        Outcomes(labels, each.argmax(axis=1), each, groups) for each in special.softmax(logits, 2)
    )
    estimates, differences = estimate_all(first), compare_outcomes(first, second)
    json.dumps([estimates, differences], allow_nan=False)

    overall, per_class = compute_unweighted_metrics(labels, first.probabilities)
    calibration = compute_calibration_metrics(labels, first.probabilities, np.ones((1, row_count)))
    expected = {name: values[1] for name, values in per_class.items()} | overall
    expected |= {name: values[0] for name, values in calibration.items()}
    actual = {name: np.float64(estimate["value"]) for name, estimate in estimates.items()}
    assert actual == pytest.approx(expected, nan_ok=True)
    for estimate in [*estimates.values(), *differences.values()]:
        if estimate["value"] is not None:
            assert estimate["low"] <= estimate["value"] <= estimate["high"]
            assert estimate["low"] < estimate["high"]
        if estimate.get("p_value") is not None:
            assert (estimate["p_value"] >= 0.05) == (estimate["low"] < 0 < estimate["high"])
            assert estimate["p_value"] >= 0.05 or abs(estimate["value"]) > 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["2A", "2E", "5C"])
def test_simulated_coverage_and_level_are_nominal(setting):
    percentages = simulate_setting(setting, trial_count=300, seed=0)
    coverages = percentages.drop("level")
    assert coverages.min() > 90  # the standard error is 1.3 points
    assert 93.5 < coverages.mean() < 97.5
    assert percentages["level"].max() < 9
