"""Offsets, weights, NumPy scalars and metadata routing, for every kind of estimator."""

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from covidjax import InputError, estimators

SIGNAL = np.random.default_rng(0).normal(size=(128, 2))
LABELS = SIGNAL[:, 0] > 0
INTEGER = np.int64(4)  # every integer parameter below is a NumPy integer


def test_float64_feature_with_a_large_offset_keeps_its_signal():
    signal = np.random.default_rng(0).normal(size=400)
    features, labels = 1.6e9 + 20 * signal[:, None], signal > 0
    classifier = estimators.ELMClassifier(n_hidden=50, random_state=0).fit(features, labels)
    assert classifier.score(features, labels) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        estimators.RidgeHeadClassifier(standardize=False),
        estimators.RVFLClassifier(INTEGER, random_state=INTEGER),
        estimators.KernelRidgeClassifier(n_landmarks=8 * INTEGER, random_state=0),
        estimators.CCBLSClassifier(INTEGER, INTEGER, INTEGER, group_size=INTEGER, random_state=0),
        estimators.CCRCClassifier(),
        estimators.BaggedDLNClassifier(
            INTEGER, n_hidden=[INTEGER], max_rounds=INTEGER, patience=INTEGER, random_state=0
        ),
        estimators.CCRAE(INTEGER, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_result_is_independent_of_column_offsets(estimator):
    def compute_outputs(features):
        fitted = clone(estimator).fit(features, LABELS)
        return (getattr(fitted, "predict_proba", None) or fitted.transform)(features)

    shifted = SIGNAL + np.array([1.6e9, -3e7])
    expected = compute_outputs(SIGNAL)
    np.testing.assert_allclose(compute_outputs(shifted), expected, atol=1e-3)


def test_offset_ignores_outliers_and_rows_of_zero_weight():
    features = (1_600_000_000 + 20 * SIGNAL).astype(np.int64)
    weights = np.arange(128) < 50
    features[~weights] = 0
    features[0, 1] = -(10**15)
    classifier = estimators.RidgeHeadClassifier(1.0).fit(features, LABELS, weights)
    assert classifier.score(features, LABELS, weights) > 0.9


@pytest.mark.parametrize(
    ("sample_weight", "class_weight", "message"),
    [
        (np.nan, None, "sample_weight must be non-negative and finite.*got nan"),
        (1e300, None, r"got 1e\+300"),
        (np.arange(128) - 1, None, "got -1.0 at index 0"),
        (0, None, "zero for every row"),
        ([1, 2], None, r"have shape \(128,\), got \(2,\)"),
        ("balanced", None, "must be numbers"),
        (None, {True: -1}, "class_weight must be non-negative"),
        (None, {True: np.inf}, "class_weight must be non-negative"),
        (LABELS, None, "at least 2 classes of nonzero weight"),
    ],
)
def test_invalid_weights_are_rejected(sample_weight, class_weight, message):
    with pytest.raises(InputError, match=message):
        estimators.CRCClassifier(class_weight=class_weight).fit(SIGNAL, LABELS, sample_weight)


def test_scalar_weight_applies_to_every_row():
    actual = estimators.RidgeHeadClassifier(400.0).fit(SIGNAL, LABELS, 4)
    expected = estimators.RidgeHeadClassifier(100.0).fit(SIGNAL, LABELS)
    np.testing.assert_allclose(
        actual.predict_proba(SIGNAL), expected.predict_proba(SIGNAL), atol=1e-6
    )


def test_metadata_routing_passes_groups_to_fit():
    rng = np.random.default_rng(0)
    patients = np.arange(120) // 4
    features, labels = rng.normal(size=(30, 40))[patients], rng.integers(2, size=30)[patients]
    classifier = estimators.RidgeHeadClassifier()
    with sklearn.config_context(enable_metadata_routing=True):
        results = cross_validate(
            make_pipeline(FunctionTransformer(), classifier),
            features,
            labels,
            cv=GroupKFold(2),
            params={"groups": patients},
            return_estimator=True,
            return_indices=True,
        )
    train = results["indices"]["train"][0]
    rows = features[train], labels[train]
    actual = results["estimator"][0][-1].penalty_
    assert actual == classifier.fit(*rows, groups=patients[train]).penalty_
    assert actual > 100 * classifier.fit(*rows).penalty_  # a patient's other rows leak
