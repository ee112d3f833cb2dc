"""The DLN ensemble's pure functions, and the sampling that it uses."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import covidjax
from covidjax.core import padding, sampling
from covidjax.heads import dln

KEY = jax.random.key(0)
MIXED_CONFIG = dln.Config(
    n_members=3, n_hidden=(8, 12, 16), alpha=(0.02, 0.04, 0.08), threshold=(0.4, 0.3, 0.35)
)
SMALL_CONFIG = dln.Config(n_members=3)


def make_problem(row_count=300, seed=0):
    """Return the features, one-hot targets and unit weights of two imbalanced classes."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(row_count) % 4 == 0).astype(int)
    features = rng.normal(size=(row_count, 10)) + 1.2 * labels[:, None]
    return (
        features.astype(np.float32),
        np.eye(2, dtype=np.float32)[labels],
        np.ones(row_count, np.float32),
    )


def compute_accuracy(state, features, targets):
    return (dln.scores(state, features).argmax(axis=1) == targets.argmax(axis=1)).mean()


def test_members_use_per_member_sizes_and_thresholds():
    state, history = dln.fit_with_history(KEY, *make_problem(), MIXED_CONFIG)
    assert np.count_nonzero(state.output_weights[:, 0], axis=1).tolist() == [8, 12, 16]
    assert len(set(history.last_round.tolist())) == 3
    for loss, last_round, threshold in zip(
        history.loss, history.last_round, MIXED_CONFIG.threshold, strict=True
    ):
        assert loss[last_round] < threshold <= loss[:last_round].min()


def test_fit_matches_eager_under_jit_and_vmap():
    features, targets, weights = make_problem()
    keys = jax.random.split(KEY, 3)

    def fit_ensemble(key, weights):
        return dln.fit(key, features, targets, weights, MIXED_CONFIG)

    states = [fit_ensemble(key, weights) for key in keys]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    jitted = jax.jit(fit_ensemble)(keys[0], weights)
    chex.assert_trees_all_close(jitted, jax.tree.map(lambda leaf: leaf[0], expected), atol=1e-3)
    chex.assert_trees_all_close(
        jax.vmap(fit_ensemble, (0, None))(keys, weights), expected, atol=1e-3
    )
    chex.assert_trees_all_close(fit_ensemble(keys, weights), expected)


def test_plain_implementation_matches_default():
    expected = dln.fit(KEY, *make_problem(), MIXED_CONFIG)
    with covidjax.use_implementation("plain"):
        actual = dln.fit(KEY, *make_problem(), MIXED_CONFIG)
    chex.assert_trees_all_close(actual, expected, atol=1e-3)


def test_fit_without_jit_matches_compiled_fit():
    config = dataclasses.replace(MIXED_CONFIG, n_members=1, max_rounds=3)
    features, targets, weights = make_problem()
    expected = dln.fit(KEY, features, targets, weights, config)
    with jax.disable_jit():  # A traced argument keeps the work on this thread, where jit is off.
        actual = jax.vmap(lambda row_weights: dln.fit(KEY, features, targets, row_weights, config))(
            weights[None]
        )
    chex.assert_trees_all_close(jax.tree.map(lambda leaf: leaf[0], actual), expected, atol=1e-3)


def test_fit_traces_once_for_equal_padded_shapes(monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(dln, "_fit_member", chex.assert_max_traces(dln._fit_member, n=1))
    for seed, row_count in enumerate((297, 299, 300)):
        padded = padding.pad_rows(
            make_problem(row_count, seed), padding.get_padded_length(row_count)
        )
        config = dataclasses.replace(MIXED_CONFIG, positive=seed % 2)
        assert (
            compute_accuracy(dln.fit(jax.random.key(seed), *padded, config), *make_problem()[:2])
            > 0.8
        )


def test_zero_weight_rows_have_no_effect():
    features, targets, weights = make_problem()
    weights[200:] = 0
    corrupted_features = features.copy()
    corrupted_features[200:] = 1e30
    flipped_targets = targets.copy()
    flipped_targets[200:] = targets[200:, ::-1]
    expected = dln.fit(KEY, features, targets, weights, SMALL_CONFIG)
    chex.assert_trees_all_equal(
        dln.fit(KEY, corrupted_features, flipped_targets, weights, SMALL_CONFIG), expected
    )


def test_validation_rows_are_excluded_from_training():
    features, targets, weights = make_problem()
    validation_mask = np.arange(300) >= 200
    actual = dln.fit(KEY, features, targets, weights, MIXED_CONFIG, validation=validation_mask)
    expected = dln.fit(KEY, features, targets, weights * ~validation_mask, MIXED_CONFIG)
    chex.assert_trees_all_close(actual, expected, atol=1e-3)


@given(log_scales=arrays(float, 10, elements=st.floats(-25, 25)), offset=st.floats(-100, 100))
def test_default_accuracy_is_robust_to_feature_scale(log_scales, offset):
    def make_rescaled_problem(seed):
        features, targets, weights = make_problem(seed=seed)
        return ((features + offset) * 10**log_scales).astype(np.float32), targets, weights

    assert (
        compute_accuracy(
            dln.fit(KEY, *make_rescaled_problem(0), SMALL_CONFIG), *make_rescaled_problem(1)[:2]
        )
        > 0.88
    )


@given(
    columns=st.lists(st.integers(0, 2), min_size=10, max_size=10),
    distinct_row_count=st.integers(1, 300),
)
def test_scores_are_finite_for_degenerate_features(columns, distinct_row_count):
    features, targets, weights = make_problem()
    features[:, 2] = 7.1
    features = features[np.arange(300) % distinct_row_count][:, columns]
    class_scores = dln.scores(
        dln.fit(KEY, features, targets, weights, SMALL_CONFIG), 1e30 * make_problem()[0]
    )
    np.testing.assert_allclose(class_scores.sum(axis=1), 1, rtol=1e-5)


def test_power_activation_uses_node_index_as_exponent():
    features, targets, weights = make_problem()
    state = dln.fit(KEY, features, targets, weights, dln.PAPER_CONFIGS[2])
    inputs = features @ state.input_weights[0].T.astype(float)
    outputs = (inputs / (1 + abs(inputs))) ** np.arange(42) @ state.output_weights[0].T
    expected = outputs / (1 + abs(outputs))
    outputs = jax.nn.soft_sign(dln.compute_member_preactivations(state, features)[0])
    np.testing.assert_allclose(outputs, expected, atol=1e-3)


@given(
    outputs=arrays(
        np.float32, (4, 20, 3), elements=st.floats(-0.9375, 0.9375, width=32, allow_subnormal=False)
    ),
    positive=st.integers(-1, 2),
)
def test_plurality_vote_resolves_ties_to_positive_class(outputs, positive):
    predictions = dln.compute_vote_scores(outputs, positive).argmax(axis=1)
    for member_votes, prediction in zip(outputs.argmax(axis=2).T, predictions, strict=True):
        vote_counts = np.bincount(member_votes, minlength=3)
        top_classes = np.flatnonzero(vote_counts == vote_counts.max())
        if positive in top_classes:
            assert prediction == positive
        else:
            assert prediction in top_classes


def test_undersampling_draws_paper_class_counts_uniformly():
    labels = np.repeat([0, 1, 1], [736, 1368, 50])
    weights = (np.arange(len(labels)) < 2104).astype(float)
    draw_masks = jax.vmap(
        lambda key: sampling.draw_undersampling_mask(key, np.eye(2)[labels], weights, 1000 / 736)
    )
    masks = np.asarray(draw_masks(jax.random.split(KEY, 200)))
    assert (masks @ np.eye(2)[labels] == [736, 1000]).all()
    assert not masks[:, 2104:].any()
    np.testing.assert_allclose(masks[:, 736:2104].mean(axis=0), 1000 / 1368, atol=0.14)


@given(seed=st.integers(0, 999))
def test_holdout_mask_does_not_split_groups(seed):
    groups = np.random.default_rng(seed).permutation(np.arange(120) // 3)
    targets = np.eye(2)[groups % 2]
    validation_mask = jax.jit(sampling.draw_holdout_mask)(
        jax.random.key(seed), targets, jnp.ones(120), groups, 0.25
    )
    assert not set(groups[validation_mask]) & set(groups[~validation_mask])
    assert (validation_mask @ targets).tolist() == [15, 15]


def test_smaller_uniform_draw_is_prefix_of_larger_draw():
    small, large = (sampling.draw_symmetric_uniform(KEY, (row_count, 21)) for row_count in (5, 19))
    np.testing.assert_array_equal(small, large[:5])


def test_input_weights_are_uniform():
    values = np.sort(sampling.draw_symmetric_uniform(KEY, (201, 101)), axis=None)
    np.testing.assert_allclose(values, np.linspace(-1, 1, len(values)), atol=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 0}, r"alpha must be in \(0, 1\.0\) with mapping 'linear', got 0"),
        ({"alpha": 0.6}, r"alpha must be in \(0, 0\.55\) with mapping 'sinh', got 0\.6"),
        ({"mapping": "cosh"}, "mapping 'cosh'"),
        ({"n_hidden": 0}, "n_hidden must be >= 1, got 0"),
        ({"n_members": 0}, "n_members must be >= 1, got 0"),
        ({"threshold": -1}, "threshold must be > 0, got -1"),
    ],
)
def test_config_error_reports_setting_and_value(settings, message):
    with pytest.raises(covidjax.InputError, match=message):
        dln.Config(**settings)


def test_saturated_outputs_do_not_tie():
    preactivations = np.tile(np.float32([1e8, 2e8]), (3, 1, 1))
    assert dln.compute_vote_scores(preactivations, -1)[0, 1] > 0.8
