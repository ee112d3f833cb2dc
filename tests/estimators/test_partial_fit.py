"""``partial_fit``, compared with ``fit`` on all rows."""

import pickle

import numpy as np
import pytest
from sklearn import datasets
from sklearn.base import clone

from covidjax import InputError
from covidjax.estimators import ELMClassifier, RidgeHeadClassifier, RVFLClassifier
from covidjax.heads import incremental

DIGITS, DIGIT_LABELS = datasets.load_digits(return_X_y=True)


@pytest.fixture
def small_capacity(monkeypatch):
    monkeypatch.setattr(incremental, "MIN_CAPACITY", 128)


def fit_batches(estimator, features, labels, batch_size):
    estimator = clone(estimator)
    for start in range(0, len(labels), batch_size):
        batch = slice(start, start + batch_size)
        estimator.partial_fit(features[batch], labels[batch], np.unique(labels))
    return estimator


@pytest.mark.parametrize("batch_size", [1, 50])
def test_partial_fit_equals_fit_while_all_rows_are_stored(batch_size):
    features, labels = datasets.load_iris(return_X_y=True)  # sorted: each batch has one class
    features[:, 2] += 1.6e9
    estimator = RVFLClassifier(20, class_weight={1: 3}, random_state=0)
    actual = fit_batches(estimator, features, labels, batch_size)
    expected = estimator.fit(features, labels)
    assert actual.penalty_ == pytest.approx(expected.penalty_, rel=1e-4)
    np.testing.assert_allclose(
        actual.predict_proba(features), expected.predict_proba(features), atol=1e-4
    )


@pytest.mark.usefixtures("small_capacity")
@pytest.mark.parametrize(
    "estimator",
    [
        RidgeHeadClassifier(50.0),
        RidgeHeadClassifier(0.5, standardize=False),
        ELMClassifier(60, penalty=2.0**-30, standardize=False, random_state=0),
    ],
)
def test_partial_fit_with_fixed_penalty_equals_fit_beyond_capacity(estimator):
    order = np.argsort(DIGIT_LABELS, kind="stable")  # many pixels are constant in the first class
    features, labels = DIGITS[order] / 16, DIGIT_LABELS[order]
    actual = fit_batches(estimator, features, labels, 60).predict_proba(features)
    expected = clone(estimator).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [ELMClassifier(60, random_state=0), RVFLClassifier(30, random_state=0)],
)
def test_partial_fit_has_accuracy_of_fit_beyond_capacity(estimator, is_sorted):
    rng = np.random.default_rng(0)
    indices = 2 * rng.integers(len(DIGITS) // 2, size=30_000)
    noise = 3 * rng.normal(size=(len(indices), 64)) * (DIGITS[indices] > 0)
    features, labels = DIGITS[indices] + noise + 1.6e9, DIGIT_LABELS[indices]
    if is_sorted:
        features, labels = features[np.argsort(labels)], np.sort(labels)
    test_rows = DIGITS[1::2] + 1.6e9, DIGIT_LABELS[1::2]
    actual = fit_batches(estimator, features, labels, 1000).score(*test_rows)
    assert actual > clone(estimator).fit(features, labels).score(*test_rows) - 0.02


@pytest.mark.slow
def test_partial_fit_recovers_from_a_first_batch_of_one_row():
    classifier = ELMClassifier(n_hidden=300, random_state=0)
    classifier.partial_fit(DIGITS[:1], DIGIT_LABELS[:1], np.arange(10))
    assert np.isfinite(classifier.predict_proba(DIGITS)).all()
    classifier.partial_fit(DIGITS[1:1200], DIGIT_LABELS[1:1200])
    assert classifier.score(DIGITS[1200:], DIGIT_LABELS[1200:]) > 0.85


@pytest.mark.usefixtures("blas_threads")
@pytest.mark.parametrize("is_beyond_capacity", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_partial_fit_on_small_batches_is_finite_with_blas_threads(is_beyond_capacity, monkeypatch):
    features = np.random.default_rng(0).normal(size=(200, 30))
    labels = features[:, 0] > 0
    classifier = ELMClassifier(random_state=0)
    if is_beyond_capacity:  # The QR of rank-deficient rows depends on `spectral.MIN_PIVOT`.
        monkeypatch.setattr(incremental, "CAPACITY_PER_NODE", 0)
        monkeypatch.setattr(incremental, "MIN_CAPACITY", 9)
        classifier.set_params(penalty=1.0)
    for batch in (slice(0, 10), slice(10, 20)):
        classifier.partial_fit(features[batch], labels[batch], [False, True])
        assert np.isfinite(classifier.predict_proba(features)).all()


@pytest.mark.usefixtures("small_capacity")
def test_pickled_estimator_has_bounded_size_and_continues():
    features, labels = DIGITS / 16, DIGIT_LABELS
    estimator = RidgeHeadClassifier(50.0)
    complete = fit_batches(estimator, features, labels, 60)
    content = pickle.dumps(fit_batches(estimator, features[:300], labels[:300], 60))
    assert len(pickle.dumps(complete)) < 1.01 * len(content)
    resumed = pickle.loads(content).partial_fit(features[300:], labels[300:])
    np.testing.assert_allclose(
        resumed.predict_proba(features), complete.predict_proba(features), atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": [0, 1, 2]}, r"classes must stay \(0, 1\).*got \(0, 1, 2\)"),
        ({"y": [0, 7]}, r"labels \(7\) that are not in classes"),
        ({"sample_weight": [1, np.nan]}, "got nan at index 1"),
        ({"X": [[0], [1e300]]}, "range of float32"),
    ],
)
def test_rejected_batch_leaves_the_estimator_unchanged(arguments, message):
    batch = {"X": [[0.0], [1.0]], "y": [0, 1]}
    estimator = RidgeHeadClassifier(1.0).partial_fit(**batch, classes=[0, 1])
    with pytest.raises(InputError, match=message):
        estimator.partial_fit(**batch | arguments)
    estimator.partial_fit(**batch, classes=[1, 0])
    expected = RidgeHeadClassifier(1.0).fit(**batch, sample_weight=2).predict_proba([[0.2]])
    np.testing.assert_allclose(estimator.predict_proba([[0.2]]), expected, atol=1e-6)


def test_fit_and_partial_fit_discard_each_others_state():
    features = [[0.0], [1.0]]
    estimator = RidgeHeadClassifier(1.0).fit(features, [0, 1])
    with pytest.warns(UserWarning, match="cannot continue from fit"):
        estimator.partial_fit(features, [1, 0])
    assert estimator.predict(features).tolist() == [1, 0]
    assert estimator.fit(features, [0, 1]).predict(features).tolist() == [0, 1]
