import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as reference

from covidjax.inference.calibration import fit_calibration
from covidjax.metrics.classification import compute_calibration_metrics, compute_metrics


@given(seed=st.integers(0, 999), class_count=st.integers(2, 4))
def test_metrics_match_sklearn(seed, class_count):
    rng = np.random.default_rng(seed)
    labels = np.arange(80) % class_count
    weights = rng.integers(1, 4, 80)
    class_scores = rng.random((80, class_count)) + 0.3 * np.eye(class_count)[labels]
    class_scores = class_scores.round(1)  # creates ties
    predicted = class_scores.argmax(axis=1)
    overall, per_class = compute_metrics(labels, class_scores, weights[None].astype(float))
    options = {"sample_weight": weights}
    for name, reference_metric in [
        ("accuracy", reference.accuracy_score),
        ("balanced_accuracy", reference.balanced_accuracy_score),
        ("kappa", reference.cohen_kappa_score),
    ]:
        assert overall[name][0] == pytest.approx(reference_metric(labels, predicted, **options))
    for index in range(class_count):
        y_true = labels == index
        y_pred = predicted == index
        expected = {
            "sensitivity": reference.recall_score(y_true, y_pred, **options),
            "specificity": reference.recall_score(~y_true, ~y_pred, **options),
            "precision": reference.precision_score(y_true, y_pred, **options),
            "npv": reference.precision_score(~y_true, ~y_pred, **options),
            "f1": reference.f1_score(y_true, y_pred, **options),
            "auc": reference.roc_auc_score(y_true, class_scores[:, index], **options),
        }
        actual = {name: values[0, index] for name, values in per_class.items()}
        assert actual == pytest.approx(expected)


def test_calibration_corrects_overconfidence_and_bias():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 5000)
    labels = (rng.random(5000) < special.expit(logits)).astype(int)
    class_scores = special.expit(np.outer(3 * logits + 1, [-1, 1]))
    probabilities = fit_calibration(class_scores, labels)(class_scores)
    np.testing.assert_allclose(probabilities[:, 1], special.expit(logits), atol=0.03)
    weights = np.ones((1, 5000))
    before = compute_calibration_metrics(labels, class_scores, weights)
    after = compute_calibration_metrics(labels, probabilities, weights)
    expected_brier = reference.brier_score_loss(labels, probabilities[:, 1])
    assert after["brier"][0] == pytest.approx(expected_brier)
    assert after["ece"][0] < 0.02 < 0.1 < before["ece"][0]
