"""Hyperparameter sweeps, compared with individual fits and with NumPy."""

import dataclasses
from functools import partial

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedKFold

import covidjax
from covidjax.heads import HEADS, single_layer
from covidjax.training import sweep

ROW_COUNT = 122
FEATURES, LABELS = datasets.make_classification(ROW_COUNT, n_features=8, flip_y=0.2, random_state=0)
GROUPS = np.arange(ROW_COUNT) // 2
FOLDS = list(GroupKFold(2).split(FEATURES, LABELS, GROUPS))  # uneven: 60 and 62 rows
SMALL_CCBLS = {"n_windows": 2, "window_size": 3, "group_size": 4}


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("rvfl", {"penalty": [0.01, 10], "n_hidden": [5, 30], "weight_scale": [0.3, 2]}),
        ("elm", {"n_hidden": [5, 150]}),
        ("ridge", {"n_hidden": [1, 7], "penalty": 1.0}),
        ("ccbls", {"n_enhancement": [2, 8], "lambda2": [0, 1], "penalty": 1e-3, **SMALL_CCBLS}),
        ("ccrc", {"lambda1": [0.01, 1]}),
        ("dln", {"n_hidden": 6, "threshold": 0.6}),
    ],
)
def test_sweep_matches_individual_fits(head, settings):
    run_sweep = partial(
        covidjax.sweep, head, FEATURES, LABELS, settings, seeds=[3, 8], folds=FOLDS, groups=GROUPS
    )
    results = run_sweep()
    with covidjax.use_implementation("plain"):
        batched_results = run_sweep()
    pd.testing.assert_frame_equal(batched_results, results)
    combination_count = np.prod([np.size(values) for values in settings.values()])
    assert len(results) == 4 * combination_count  # 2 seeds × 2 folds

    features = FEATURES.astype("f4")
    targets = np.eye(2, dtype="f4")[LABELS]
    for row in results.to_dict("records"):
        config = dataclasses.replace(HEADS[head].config, **{name: row[name] for name in settings})
        train_indices, test_indices = FOLDS[row["fold"] - 1]
        weights = np.isin(np.arange(ROW_COUNT), train_indices).astype("f4")
        key = jax.random.key(row["seed"])
        state = HEADS[head].fit(key, features, targets, weights, config, GROUPS)
        class_scores = HEADS[head].scores(state, features)[test_indices]
        test_labels = LABELS[test_indices]
        expected_accuracy = accuracy_score(test_labels, class_scores.argmax(axis=1))
        assert row["accuracy"] == pytest.approx(expected_accuracy)
        assert row["auc"] == pytest.approx(roc_auc_score(test_labels, class_scores[:, 1]))


@pytest.mark.parametrize("head", ["rvfl", "snn", "ridge"])
@pytest.mark.parametrize("penalty", [10.0, 1e-9])
@pytest.mark.slow
def test_sweep_with_many_nodes_matches_float64_numpy(head, penalty):
    """The result is accurate whether or not float32 is sufficient for ``penalty``."""
    features, labels = datasets.make_classification(
        n_samples=1300, n_features=260, n_redundant=0, random_state=0
    )
    features = features.astype("f4")
    train_indices = np.arange(1000)
    test_indices = np.arange(1000, 1300)
    folds = [(train_indices, test_indices)]
    settings = {"n_hidden": 330, "penalty": penalty}
    results = covidjax.sweep(head, features, labels, settings, seeds=4, folds=folds)

    config = single_layer.Config(head, **settings)
    targets = np.eye(2, dtype="f4")[labels[train_indices]]
    for seed, auc in enumerate(results["auc"]):
        key = jax.random.key(seed)
        state = single_layer.fit(key, features[train_indices], targets, np.ones(1000), config)
        design = np.float64(single_layer.compute_design_matrix(state, features)).T
        train_design = design[train_indices]
        is_penalized = np.arange(design.shape[1]) >= config.intercept  # excludes the intercept
        regularized_gram = train_design.T @ train_design + penalty * np.diag(is_penalized)
        right_hand_side = train_design.T @ (2 * labels[train_indices] - 1)
        expected = design[test_indices] @ np.linalg.solve(regularized_gram, right_hand_side)
        assert auc == pytest.approx(roc_auc_score(labels[test_indices], expected), abs=5e-4)
        actual = single_layer.outputs(state, features[test_indices])[:, 1]
        np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def test_sweep_traces_once_across_folds_values_and_chunks(monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(sweep, "_score_task", chex.assert_max_traces(sweep._score_task, n=1))
    settings = {"lambda1": [0.1, 10.0]}
    unchunked_results = covidjax.sweep("crc", FEATURES, LABELS, settings, groups=GROUPS)
    monkeypatch.setattr(sweep, "MEMORY_BUDGET_BYTES", 2 * 4 * FEATURES.size)
    chunked_results = covidjax.sweep("crc", FEATURES, LABELS, settings, groups=GROUPS)
    assert unchunked_results.equals(chunked_results)


@pytest.mark.parametrize(
    ("splitter", "groups"), [(GroupKFold(2), GROUPS), (StratifiedKFold(2), None)]
)
def test_sweep_uses_the_folds_of_a_splitter(splitter, groups):
    run_sweep = partial(covidjax.sweep, "ridge", FEATURES, LABELS, {"penalty": 1.0}, groups=groups)
    expected = run_sweep(folds=splitter.split(FEATURES, LABELS, groups))
    pd.testing.assert_frame_equal(run_sweep(folds=splitter), expected)


def test_sweep_accepts_numpy_integers_scalar_weights_and_large_offsets():
    settings = {"n_hidden": [3, 9], "standardize": True}
    expected = covidjax.sweep("elm", FEATURES, LABELS, settings, seeds=2, folds=2)
    settings = {"n_hidden": np.array([3, 9]), "standardize": np.True_}
    options = {"seeds": np.int64(2), "folds": np.int32(2), "weights": 1}
    actual = covidjax.sweep("elm", FEATURES + 1.6e9, LABELS, settings, **options)
    pd.testing.assert_frame_equal(actual, expected)


def test_sweep_subtracts_offsets_only_where_the_model_is_unchanged():
    settings = {"n_hidden": 9, "penalty": 1.0, "standardize": [True, False]}
    results = covidjax.sweep("elm", FEATURES + 1e6, LABELS, settings, folds=FOLDS)
    aucs = results.groupby("standardize")["auc"].mean()
    assert aucs[True] > 0.7
    assert aucs[False] == 0.5  # the raw values saturate every node


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"nodes": [1]}}, "Unknown setting of elm 'nodes'"),
        ({"weights": np.where(GROUPS == 1, np.nan, 1)}, "weights must .* got nan at index 2"),
        ({"weights": np.where(GROUPS == 1, -1, 1)}, "weights must be non-negative"),
        ({"weights": np.zeros(ROW_COUNT)}, "weights is zero for every row"),
        ({"weights": GROUPS == 0, "folds": FOLDS}, "no training row of positive weight"),
        ({"folds": GroupKFold(2)}, "'groups' parameter should not be None"),
        ({"folds": [([0, 1], [ROW_COUNT])]}, "folds cannot split the 122 rows"),
        ({"seeds": [-1]}, "seeds must be"),
    ],
)
def test_sweep_rejects_invalid_options(options, message):
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.sweep("elm", FEATURES, LABELS, **options)
