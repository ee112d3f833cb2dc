"""NDLA, compared with a float64 NumPy reference of the paper's equations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import covidjax
from covidjax.core.linalg import orthonormalize_columns
from covidjax.heads import ndla

REFERENCE_MAPPINGS = {"linear": lambda error: error, "tanh": np.tanh, "sinh": np.sinh}
MAX_ROUNDS = 300


def apply_softsign(inputs):
    return inputs / (1 + np.abs(inputs))


def compute_reference_outputs(hidden_outputs, weights, targets, alpha, mapping, round_count):
    """Return the outputs Y(0) … Y(round_count) of the paper's equation 25."""
    outputs = [apply_softsign(hidden_outputs @ weights)]
    pseudoinverse = np.linalg.pinv(hidden_outputs)
    for _ in range(round_count):
        next_outputs = outputs[-1] - alpha * REFERENCE_MAPPINGS[mapping](
            outputs[-1] - (2 * targets - 1)
        )
        weights = pseudoinverse @ (next_outputs / (1 - np.abs(next_outputs)))
        outputs.append(apply_softsign(hidden_outputs @ weights))
    return np.array(outputs)


@jax.jit
def train_jitted(
    hidden_outputs, initial_weights, targets, row_weights, validation_weights, rule, patience
):
    return ndla.train_output_weights(
        hidden_outputs.T,
        initial_weights.T,
        targets.T,
        row_weights,
        validation_weights,
        rule,
        MAX_ROUNDS,
        patience,
    )


def make_rule(alpha, mapping, threshold=0.0):
    return ndla.LearningRule(
        np.float32(alpha), list(ndla.MAPPINGS).index(mapping), np.float32(threshold)
    )


def train_network(
    hidden_outputs,
    initial_weights,
    targets,
    rule,
    row_weights=None,
    validation_weights=None,
    patience=20,
):
    row_weights = np.ones(len(hidden_outputs)) if row_weights is None else row_weights
    weights, history = train_jitted(
        hidden_outputs, initial_weights, targets, row_weights, validation_weights, rule, patience
    )
    return np.asarray(weights, np.float64).T, jax.device_get(history)


def compute_losses(outputs, targets):
    return -(targets * log_softmax(outputs, axis=-1)).sum(axis=-1).mean(axis=-1)


def make_dataset(row_count=400, feature_count=30, class_count=2, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % class_count
    features = (
        0.3 * rng.normal(size=(row_count, feature_count))
        + 0.15 * rng.normal(size=(class_count, feature_count))[labels]
    )
    return features, np.eye(class_count)[labels]


def make_network(features, targets, node_count, case=1, seed=0):
    """Return the hidden outputs Q and the initial output weights W(0) of a random network."""
    rng = np.random.default_rng(seed)
    hidden_outputs = apply_softsign(features @ rng.uniform(-1, 1, (features.shape[1], node_count)))
    hidden_outputs = hidden_outputs ** np.arange(node_count) if case == 2 else hidden_outputs
    return hidden_outputs, rng.uniform(-1, 1, (node_count, targets.shape[1]))


def assert_matches_reference(features, targets, node_count, case, alpha, mapping, round_count):
    hidden_outputs, initial_weights = make_network(features, targets, node_count, case)
    expected = compute_reference_outputs(
        hidden_outputs, initial_weights, targets, alpha, mapping, round_count
    )
    losses = compute_losses(expected, targets)
    # A threshold between two rounds' losses stops training at that round without recompilation.
    previous_min_losses = np.minimum.accumulate(losses)[:-1]
    reachable_rounds = np.flatnonzero(losses[1:] < previous_min_losses - 2e-5) + 1
    assert len(reachable_rounds) > round_count / 2
    for round_index in reachable_rounds:
        threshold = (losses[round_index] + previous_min_losses[round_index - 1]) / 2
        weights, history = train_network(
            hidden_outputs, initial_weights, targets, make_rule(alpha, mapping, threshold)
        )
        assert history.last_round == history.best_round == round_index
        np.testing.assert_allclose(
            apply_softsign(hidden_outputs @ weights), expected[round_index], atol=1e-3
        )
    np.testing.assert_allclose(
        history.loss[: round_index + 1], losses[: round_index + 1], atol=1e-5
    )


@pytest.mark.parametrize("mapping", REFERENCE_MAPPINGS)
@pytest.mark.parametrize(("case", "class_count"), [(1, 2), (2, 2), (1, 3), (1, 5)])
def test_float32_iterates_match_equation_25(case, class_count, mapping):
    features, targets = make_dataset(class_count=class_count)
    assert_matches_reference(
        features, targets, node_count=24, case=case, alpha=0.04, mapping=mapping, round_count=60
    )


@pytest.mark.parametrize(
    ("case", "mapping", "node_count", "alpha", "round_count"),
    [
        (1, "linear", 50, 0.01, 159),
        (1, "tanh", 55, 0.02, 59),
        (1, "sinh", 60, 0.04, 31),
        (2, "linear", 42, 0.01, 290),
        (2, "tanh", 40, 0.04, 40),
        (2, "sinh", 41, 0.01, 109),
    ],
)
def test_iterates_match_equation_25_on_published_features(
    real_data_root, case, mapping, node_count, alpha, round_count
):
    dataset = covidjax.load_dataset(real_data_root / "data/bddln-features")
    dataset = dataset.subset(dataset.in_split("train"))
    targets = np.eye(2)[dataset.label_indices(dataset.classes)]
    assert_matches_reference(
        dataset.features.astype(float), targets, node_count, case, alpha, mapping, round_count
    )


@given(
    error=st.floats(0.01, 2) | st.floats(-2, -0.01),
    gain=st.floats(0.01, 1.99) | st.floats(2.01, 5),
    mapping=st.sampled_from(list(REFERENCE_MAPPINGS)),
)
def test_error_shrinks_only_for_gain_below_two(error, gain, mapping):
    """Check the paper's Theorem 1, where the gain is αΦ(e)/e."""
    alpha = gain * error / REFERENCE_MAPPINGS[mapping](error)
    has_shrunk = abs(ndla.compute_next_error(jnp.float32(error), alpha, mapping)) < abs(error)
    assert has_shrunk == (gain < 2)


@given(
    seed=st.integers(0, 999),
    alpha=st.floats(0.005, 0.02),
    mapping=st.sampled_from(list(REFERENCE_MAPPINGS)),
)
def test_underdetermined_network_matches_error_recurrence(seed, alpha, mapping):
    features, targets = make_dataset(row_count=8, seed=seed)
    hidden_outputs, initial_weights = make_network(features, targets, 24, seed=seed)
    error = apply_softsign(hidden_outputs @ initial_weights) - (2 * targets - 1)
    for _ in range(MAX_ROUNDS):
        error = error - alpha * REFERENCE_MAPPINGS[mapping](error)
    weights, _ = train_network(hidden_outputs, initial_weights, targets, make_rule(alpha, mapping))
    np.testing.assert_allclose(
        apply_softsign(hidden_outputs @ weights) - (2 * targets - 1), error, atol=1e-4
    )
    min_norm_weights = np.linalg.pinv(hidden_outputs) @ hidden_outputs @ weights
    assert np.linalg.norm(weights) < 1.001 * np.linalg.norm(min_norm_weights)


def test_overdetermined_network_deviates_from_recurrence():
    features, targets = make_dataset()
    hidden_outputs, initial_weights = make_network(features, targets, 24)
    weights, _ = train_network(hidden_outputs, initial_weights, targets, make_rule(0.04, "linear"))
    assert 2 * 0.96**MAX_ROUNDS < 1e-4
    assert np.abs(apply_softsign(hidden_outputs @ weights) - (2 * targets - 1)).max() > 1


@given(
    seed=st.integers(0, 999),
    rank=st.integers(1, 23),
    mapping=st.sampled_from(list(REFERENCE_MAPPINGS)),
)
def test_rank_deficient_training_matches_pseudoinverse(seed, rank, mapping):
    features, targets = make_dataset(seed=seed)
    hidden_outputs, initial_weights = make_network(features, targets, 24, seed=seed)
    hidden_outputs = hidden_outputs[:, np.arange(24) % rank]
    expected = compute_reference_outputs(
        hidden_outputs, initial_weights, targets, 0.002, mapping, MAX_ROUNDS
    )[-1]
    weights, _ = train_network(hidden_outputs, initial_weights, targets, make_rule(0.002, mapping))
    np.testing.assert_allclose(apply_softsign(hidden_outputs @ weights), expected, atol=1e-3)


@given(
    seed=st.integers(0, 999),
    scale=st.sampled_from([0, 1e-20, 1, 1e6]),
    mapping=st.sampled_from(list(REFERENCE_MAPPINGS)),
)
def test_saturated_outputs_stay_finite(seed, scale, mapping):
    features, targets = make_dataset(row_count=8, seed=seed)
    hidden_outputs, initial_weights = make_network(scale * features, targets, 24, seed=seed)
    chex.assert_tree_all_finite(
        train_network(hidden_outputs, initial_weights, targets, make_rule(0.5, mapping))
    )


def test_row_weights_match_repeated_rows():
    features, targets = make_dataset()
    hidden_outputs, initial_weights = make_network(features, targets, 24)
    repeats = np.arange(400) % 3
    row_indices = np.repeat(np.arange(400), repeats)
    expected = compute_reference_outputs(
        hidden_outputs[row_indices],
        initial_weights,
        targets[row_indices],
        0.005,
        "tanh",
        MAX_ROUNDS,
    )[-1]
    weights, _ = train_network(
        hidden_outputs, initial_weights, targets, make_rule(0.005, "tanh"), repeats.astype(float)
    )
    np.testing.assert_allclose(
        apply_softsign(hidden_outputs[row_indices] @ weights), expected, atol=1e-3
    )


def test_early_stopping_selects_best_validation_round():
    features, targets = make_dataset()
    hidden_outputs, initial_weights = make_network(features, targets, 24)
    validation_mask = np.arange(400) >= 300
    weights, history = train_network(
        hidden_outputs,
        initial_weights,
        targets,
        make_rule(0.04, "linear"),
        row_weights=(~validation_mask).astype(float),
        validation_weights=validation_mask.astype(float),
    )
    outputs = apply_softsign(hidden_outputs[validation_mask] @ weights)
    accuracy = (outputs.argmax(axis=1) == targets[validation_mask].argmax(axis=1)).mean()
    assert history.last_round == history.best_round + 20
    assert accuracy == pytest.approx(history.validation_accuracy[25:].max())
    expected_loss = compute_losses(outputs, targets[validation_mask])
    assert history.validation_loss[history.best_round] == pytest.approx(expected_loss, abs=1e-5)


@given(seed=st.integers(0, 999), log_condition=st.floats(0, 4.5))
def test_basis_is_orthonormal_and_spans_columns(seed, log_condition):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(row_count, 20)))[0] for row_count in (200, 20))
    design = left * np.logspace(0, -log_condition, 20) @ right
    basis = jax.jit(orthonormalize_columns)(design.T.astype(np.float32), jnp.ones(200))
    np.testing.assert_allclose(basis.vectors.T @ basis.vectors, left @ left.T, atol=2e-3)
