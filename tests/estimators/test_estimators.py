import pickle

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import datasets
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import covidjax
from covidjax import estimators
from covidjax.estimators import BaggedDLNClassifier, DLNClassifier


@pytest.mark.parametrize("name", ["breast_cancer", "wine", "digits"])
@pytest.mark.slow
def test_bagged_dln_defaults_match_ridge_baseline_accuracy(name):
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV())
    splitter = ShuffleSplit(2000 // len(labels), test_size=0.5, random_state=0)
    accuracy, baseline_accuracy = (
        cross_val_score(estimator, features, labels, cv=splitter).mean()
        for estimator in (BaggedDLNClassifier(random_state=0), ridge)
    )
    assert accuracy > baseline_accuracy - 0.015


def test_from_paper_matches_table_3():
    ensemble = BaggedDLNClassifier.from_paper(case=2, random_state=0)
    assert (ensemble.n_hidden, ensemble.activation, ensemble.standardize) == (
        (42, 40, 41),
        "power",
        False,
    )
    network = DLNClassifier.from_paper(1, "sinh")
    assert (network.n_hidden, network.alpha, network.threshold) == (60, 0.04, 0.2947)
    with pytest.raises(ValueError, match="case must be 1 or 2"):
        BaggedDLNClassifier.from_paper(case=3)


def test_bagged_dln_supports_dataframes_grid_search_and_pickle():
    features, labels = datasets.load_wine(return_X_y=True, as_frame=True)
    labels = labels.map({0: "normal", 1: "COVID-19", 2: "non-COVID"})
    search = GridSearchCV(BaggedDLNClassifier(2, random_state=0), {"n_hidden": [[10, 20]]}, cv=2)
    ensemble = pickle.loads(pickle.dumps(search.fit(features, labels).best_estimator_))
    assert ensemble.score(features, labels) > 0.9
    assert ensemble.classes_[ensemble.state_.positive_index] == "COVID-19"
    assert all(curve[-1] < curve[0] for curve in ensemble.loss_curves_)


def test_groups_prevent_validation_leakage():
    rng = np.random.default_rng(0)
    patients = np.arange(400) // 4
    features = rng.normal(size=(100, 30))[patients]
    labels = rng.integers(2, size=100)[patients]
    network = DLNClassifier(validation_fraction=0.3, random_state=0)
    assert network.fit(features, labels).validation_scores_.max() > 0.9  # data leakage
    assert network.fit(features, labels, groups=patients).validation_scores_.max() < 0.8


@pytest.mark.parametrize(("name", "margin"), [("ELM", -0.015), ("RVFL", 0.01), ("CCBLS", -0.015)])
def test_closed_form_defaults_match_ridge_baseline_on_digits(name, margin):
    features, labels = datasets.load_digits(return_X_y=True)
    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV()).fit(features[::4], labels[::4])
    classifier = getattr(estimators, f"{name}Classifier")(random_state=0)
    classifier.fit(features[::4], labels[::4])
    test_rows = features[1::2], labels[1::2]
    assert classifier.score(*test_rows) > ridge.score(*test_rows) + margin


def test_snn_and_bls_match_ridge_baseline_on_bddln_features(real_data_root):
    data = covidjax.load_dataset(real_data_root / "data/bddln-features")
    rows = data.features, data.rows["label"]
    split_masks = data.in_split("train"), data.in_split("test")
    split_indices = tuple(map(np.flatnonzero, split_masks))
    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV())
    baseline_accuracy = cross_val_score(ridge, *rows, cv=[split_indices]).mean()
    for head in ("snn", "bls"):
        results = covidjax.sweep(head, *rows, seeds=2, folds=[split_masks])
        assert results["accuracy"].mean() > baseline_accuracy - 0.015


def test_sample_and_class_weights_match_sklearn():
    features, labels = datasets.load_wine(return_X_y=True)
    weights = np.arange(178) % 4
    class_weight = {0: 1, 1: 5, 2: 0.1}
    classifier = estimators.RidgeHeadClassifier(30.0, standardize=False, class_weight=class_weight)
    reference = RidgeClassifier(30.0, class_weight=class_weight).fit(features, labels, weights)
    class_scores = classifier.fit(features, labels, weights).predict_proba(features)
    np.testing.assert_allclose(
        class_scores, softmax(2 * reference.decision_function(features), 1), atol=1e-3
    )


def test_ccrae_supports_pipelines_and_pandas_output():
    features, labels = datasets.load_wine(return_X_y=True, as_frame=True)
    encoder = estimators.CCRAE(6, random_state=0).set_output(transform="pandas")
    pipeline = make_pipeline(encoder, RidgeClassifier()).fit(features, labels)
    assert pipeline.score(features, labels) > 0.9
    encoded = encoder.transform(features)
    assert encoded.columns[0] == "ccrae0"
    np.testing.assert_allclose([encoded.min(), encoded.max()], [[0] * 6, [1] * 6], atol=1e-5)
