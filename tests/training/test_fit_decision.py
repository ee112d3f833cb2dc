"""Calibration with outliers, and the decision for imbalanced classes."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import covidjax
from covidjax.heads import single_layer
from covidjax.heads.interface import Rows
from covidjax.inference.calibration import fit_calibration
from covidjax.inference.thresholds import needs_balanced_threshold


def make_data(is_positive, shift, seed=0, feature_count=6):
    features = np.random.default_rng(seed).normal(size=(len(is_positive), feature_count))
    return features + shift * is_positive[:, None], np.where(is_positive, "COVID", "normal")


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("logit", [-3000, 3000])
def test_extreme_rows_barely_change_the_calibration(class_count, logit):
    rng, labels = np.random.default_rng(0), np.arange(400) % class_count
    logits = 0.3 * (rng.normal(size=(400, class_count)) + 1.5 * np.eye(class_count)[labels])
    scores = softmax(logits, axis=1)
    logits[:2, 0] = logit
    actual = fit_calibration(softmax(logits, axis=1), labels)(scores)
    np.testing.assert_allclose(actual, fit_calibration(scores, labels)(scores), atol=0.07)


def test_calibration_recovers_the_posterior_of_a_rare_class():
    labels = (np.arange(40_000) % 100 == 0).astype(int)
    values = np.random.default_rng(0).normal(size=len(labels)) + 2 * labels
    scores = softmax(np.outer(0.02 * values - 4, [0, 1]), axis=1)  # flat, as a ridge's are
    expected = expit(2 * values - 2 + np.log(1 / 99))
    np.testing.assert_allclose(fit_calibration(scores, labels)(scores)[:, 1], expected, atol=0.05)


def test_one_outlier_does_not_flatten_the_probabilities():
    features, labels = make_data(np.arange(240) % 2, 0.8, feature_count=8)
    features[0, 0] += 3000
    model = covidjax.train(covidjax.Dataset.from_arrays(features, labels), head="ridge")
    assert model.predict(features[1:])["p_COVID"].std() > 0.15


@pytest.mark.parametrize("is_positive_rare", [True, False])
def test_default_decision_finds_a_rare_class(is_positive_rare):
    is_positive = (np.arange(4000) % 200 == 0) == is_positive_rare
    data = covidjax.Dataset.from_arrays(*make_data(is_positive, 0.7))
    result = covidjax.evaluate(data, head="ridge")
    summary = result.summary().iloc[0]
    assert min(summary["sensitivity"], summary["specificity"]) > 0.65
    assert summary["threshold"] == pytest.approx(is_positive.mean(), abs=0.002)
    assert "threshold" in result.predictions
    assert "balances sensitivity" in result.metrics["methods"]["ridge"]["decision_rule"]


@pytest.mark.parametrize(
    ("counts", "recall", "expected"),
    [
        ([10, 51], 1.0, True),
        ([10, 40, 40], 0.3, False),
        ([10, 40, 40], 0.2, True),
        ([10, 30], 0.0, False),
        ([51, 5, 5], 1.0, True),
        ([0, 30], 0.0, False),
    ],
)
def test_threshold_is_balanced_for_a_rare_or_missed_class(counts, recall, expected):
    labels = np.repeat(range(len(counts)), counts)
    predicted = labels.copy()
    predicted[round(recall * counts[0]) : counts[0]] = 1
    assert needs_balanced_threshold(np.eye(len(counts))[predicted], labels, 0) == expected


def test_balanced_classes_have_no_threshold(write_table):
    assert covidjax.train(write_table(), head="ridge").card["threshold"] is None


@pytest.mark.parametrize("row_count", [40, 400])
def test_holdout_scores_equal_refits_without_each_patient(row_count):
    features, labels = make_data(np.arange(row_count) % 2, 0.7, feature_count=60)
    targets, groups = np.eye(2)[(labels == "COVID") * 1], np.arange(row_count) // 4
    weights = np.random.default_rng(1).uniform(0.5, 2, row_count)
    weights[-1] = 0
    rows = Rows(*(np.float32(array) for array in (features, targets, weights)), groups)
    config = single_layer.Config("ridge", penalty=(3.0,), standardize=False)
    _, actual = single_layer.FAMILY.fit_rows(jax.random.key(0), rows, config)
    outputs = cross_val_predict(
        Ridge(3.0),
        features,
        2 * targets - 1,
        groups=groups,
        cv=LeaveOneGroupOut(),
        params={"sample_weight": weights},
    )
    np.testing.assert_allclose(actual[:-1], softmax(2 * outputs, axis=1)[:-1], atol=1e-4)
    assert np.isnan(actual[-1]).all()
