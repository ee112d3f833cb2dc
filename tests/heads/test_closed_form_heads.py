"""The closed-form heads, compared with their loss functions or with NumPy references."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import rankdata
from sklearn.linear_model import Lasso

import covidjax
from covidjax.core.scaling import apply_ranks, fit_ranks
from covidjax.core.streaming import ROW_CHUNK_SIZE
from covidjax.heads import HEADS, autoencoders, broad, representation, single_layer
from experiments.benchmark.closed_form import compute_ccbls_outputs

pytestmark = pytest.mark.usefixtures("blas_threads")

KEY = jax.random.key(0)


def make_problem(row_count=60, feature_count=5, class_count=3):
    """Return the features, one-hot targets and unit weights of Gaussian classes."""
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    noise = rng.normal(size=(row_count, feature_count))
    features = noise + rng.normal(size=(class_count, feature_count))[labels]
    return features.astype("f4"), np.eye(class_count, dtype="f4")[labels], np.ones(row_count, "f4")


@pytest.mark.parametrize("kind", ["snn", "elm", "rvfl"])
def test_zero_penalty_matches_pseudoinverse(kind):
    features, targets, weights = make_problem()
    config = single_layer.Config(
        kind, n_hidden=40, penalty=0.0, weight_scale=1.0, standardize=False
    )
    state = single_layer.fit(KEY, features, targets, weights * (np.arange(60) < 30), config)
    hidden = expit(
        features.astype(float) @ np.float64(state.input_weights).T + np.float64(state.biases)
    )
    extra_columns = {"snn": weights, "elm": hidden[:, :0], "rvfl": features}[kind]
    design = np.column_stack([hidden, extra_columns])
    expected = design @ np.linalg.pinv(design[:30]) @ (2 * targets[:30] - 1)
    np.testing.assert_allclose(single_layer.outputs(state, features), expected, atol=1e-4)


def test_patient_groups_select_larger_penalty():
    rng = np.random.default_rng(0)
    patients = np.arange(120) // 4
    features = rng.normal(size=(30, 40))[patients] + 0.05 * rng.normal(size=(120, 40))
    rows = features.astype("f4"), np.eye(2, dtype="f4")[patients % 2], np.ones(120, "f4")
    config = HEADS["ridge"].config
    ungrouped_state = single_layer.fit(KEY, *rows, config)
    grouped_state = single_layer.fit(KEY, *rows, config, patients)
    assert grouped_state.penalty > 30 * ungrouped_state.penalty


@pytest.mark.usefixtures("implementation")
def test_jit_vmap_matches_eager_without_enabling_x64():
    features, targets, weights = make_problem()
    config = single_layer.Config("elm", n_hidden=20)
    keys = jax.random.split(KEY, 2)

    def compute_scores(key):
        state = single_layer.fit(key, features, targets, weights, config, np.arange(60) // 2)
        return single_layer.scores(state, features)

    chex.assert_trees_all_close(
        jax.jit(jax.vmap(compute_scores))(keys)[1], compute_scores(keys[1]), atol=1e-6
    )
    assert jnp.ones(1).dtype == jnp.float32


def test_float64_fallback_runs_eagerly_and_under_jit():
    rows = make_problem()
    config = single_layer.Config("elm", n_hidden=300, penalty=0.0)

    def compute_outputs(key=KEY):
        return single_layer.outputs(single_layer.fit(key, *rows, config), rows[0])

    for outputs in (compute_outputs(), jax.jit(compute_outputs)(KEY), jax.jit(compute_outputs)()):
        np.testing.assert_allclose(outputs, 2 * rows[1] - 1, atol=1e-4)


@pytest.mark.usefixtures("implementation")
def test_vmap_retries_only_failed_fits_in_float64():
    rows = make_problem()
    config = single_layer.Config("elm", n_hidden=300)

    def fit_with_penalty(penalty):
        return single_layer.fit(KEY, *rows, dataclasses.replace(config, penalty=penalty))

    states = jax.jit(jax.vmap(fit_with_penalty))(jnp.array([10.0, 0.0, 30.0]))
    # Only a float64 solve leaves a nonzero low part in the pair of float32 coefficients.
    assert states.coefficients[:, 1].any(axis=(1, 2)).tolist() == [False, True, False]
    unregularized_state = jax.tree.map(lambda array: array[1], states)
    outputs = single_layer.outputs(unregularized_state, rows[0])
    np.testing.assert_allclose(outputs, 2 * rows[1] - 1, atol=1e-4)


def test_fit_raises_without_finite_solution():
    features, targets, weights = make_problem()
    config = single_layer.Config("elm", n_hidden=300, penalty=0.0)
    with pytest.raises(covidjax.InputError, match="no finite solution"):
        single_layer.fit(KEY, features, np.nan * targets, weights, config)


@pytest.mark.parametrize("head", ["kernel", "dln"])
def test_batched_calibration_folds_match_sequential_folds(head, write_table):
    # On separable classes a DLN saturates, and rounding then decides the rows near its boundary.
    table = write_table(features=np.random.default_rng(0).normal(size=(120, 6)))
    expected = covidjax.train(table, head=head).predict(table)["p_COVID"]
    with covidjax.use_implementation("plain"):
        actual = covidjax.train(table, head=head).predict(table)["p_COVID"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("head", ["rvfl", "ccbls", "ccrc", "kernel"])
def test_fit_does_not_materialize_design_matrix(head):
    def measure_temporary_bytes(row_count):
        shapes = (row_count, 8), (row_count, 2), (row_count,)
        arguments = [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]
        lowered = jax.jit(HEADS[head].fit).lower(KEY, *arguments, HEADS[head].config)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # 400 bytes per row is the size of 50 float64 node outputs.
    assert measure_temporary_bytes(500 * ROW_CHUNK_SIZE) < 500 * ROW_CHUNK_SIZE * 400


def make_autoencoder_inputs():
    """Return the inputs X, the random features Z, and the pair (ZᵀZ, ZᵀX)."""
    inputs = make_problem()[0]
    random_features = np.tanh(inputs @ np.random.default_rng(1).normal(size=(5, 4))).astype("f4")
    return (
        inputs,
        random_features,
        (random_features.T @ random_features, random_features.T @ inputs),
    )


def test_ccrae_solution_has_zero_loss_gradient():
    inputs, random_features, products = make_autoencoder_inputs()

    def compute_loss(weights):
        competitive_loss = ((inputs - random_features.T[:, :, None] * weights[:, None]) ** 2).sum()
        return (
            ((inputs - random_features @ weights) ** 2).sum()
            + 2 * (weights**2).sum()
            + 0.3 * competitive_loss
        )

    assert (
        np.abs(jax.grad(compute_loss)(autoencoders.solve_ccrae(*products, 2.0, 0.3))).max() < 1e-3
    )


def test_ccrae_with_zero_lambda2_matches_elmae():
    inputs, random_features, products = make_autoencoder_inputs()
    expected = (
        np.linalg.inv(random_features.T @ random_features + 2 * np.eye(4))
        @ random_features.T
        @ inputs
    )
    np.testing.assert_allclose(autoencoders.solve_ccrae(*products, 2.0, 0.0), expected, atol=1e-5)
    np.testing.assert_allclose(autoencoders.solve_elmae(*products, 2.0, 0.7), expected, atol=1e-5)


def test_sparse_autoencoder_matches_sklearn_lasso():
    inputs, random_features, products = make_autoencoder_inputs()
    lasso = Lasso(12 / (2 * 60), fit_intercept=False, tol=1e-8)
    expected = lasso.fit(np.float64(random_features), inputs).coef_.T
    assert (expected == 0).any()
    np.testing.assert_allclose(
        autoencoders.solve_sparse_autoencoder(*products, 12.0, 0.0), expected, atol=1e-3
    )


@pytest.mark.parametrize("row_count", [200, ROW_CHUNK_SIZE + 9])
def test_ccbls_matches_numpy_reference_at_paper_penalty(row_count):
    features, targets, weights = make_problem(row_count, feature_count=12)
    config = broad.Config(
        n_windows=2,
        window_size=4,
        n_enhancement=20,
        group_size=10,
        lambda2=0.5,
        penalty=broad.PAPER_PENALTY,
    )
    mapping_key, enhancement_key = jax.random.split(KEY)
    uniform_draws = jax.random.uniform(mapping_key, (8, 13), minval=-1)
    normal_draws = [
        jax.random.normal(jax.random.fold_in(enhancement_key, group), (10, 9)) for group in (0, 1)
    ]
    test_features = features[:50] + 0.1
    expected = compute_ccbls_outputs(
        np.float64(features),
        targets,
        np.float64(test_features),
        config,
        np.float64(uniform_draws),
        np.float64(normal_draws),
    )
    state = broad.fit(KEY, features, targets, weights, config)
    np.testing.assert_allclose(broad.outputs(state, test_features), expected, atol=2e-3)


def normalize_samples(features):
    augmented = np.column_stack([features / np.sqrt(features.shape[1]), np.ones(len(features))])
    return (augmented / np.linalg.norm(augmented, axis=1, keepdims=True)).T


@pytest.mark.parametrize("feature_count", [5, 80])
@pytest.mark.parametrize("kind", ["src", "crc", "ccrc"])
def test_representation_residuals_match_loss_minimizer(kind, feature_count):
    features, targets, weights = make_problem(feature_count=feature_count)
    atoms = normalize_samples(features)
    sample = normalize_samples(features[:1] + 0.5)[:, 0]
    class_masks = targets.T

    def compute_loss(code):
        competitive_loss = 0
        if kind == "ccrc":
            competitive_loss = ((sample - (class_masks * code) @ atoms.T) ** 2).sum()
        return ((sample - atoms @ code) ** 2).sum() + 0.1 * code @ code + 0.4 * competitive_loss

    zero = jnp.zeros(60)
    code = np.linalg.solve(
        jax.jit(jax.hessian(compute_loss))(zero), -jax.jit(jax.grad(compute_loss))(zero)
    )
    if kind == "src":
        lasso = Lasso(0.1 / (2 * len(atoms)), fit_intercept=False, tol=1e-8, max_iter=10**5)
        code = lasso.fit(atoms, sample).coef_
    expected = ((sample - (class_masks * code) @ atoms.T) ** 2).sum(axis=1)
    config = representation.Config(kind, lambda1=0.1, lambda2=0.4, standardize=False)
    state = representation.fit(KEY, features, targets, weights, config)
    actual = representation.compute_residuals(state, features[:1] + 0.5)[0]
    np.testing.assert_allclose(actual, expected, atol=0.02 if kind == "src" else 1e-4)


@pytest.mark.parametrize(
    "head",
    [name for name in HEADS if HEADS[name].fit and "dln" not in name and "paper" not in name],
)
def test_trained_head_round_trips_through_save_and_load(head, write_table, tmp_path):
    table = write_table(split=np.repeat(["train", "val", "test"], [72, 18, 30]))
    model = covidjax.train(table, head=head)
    model.save(tmp_path / "model")
    predictions = covidjax.load_model(tmp_path / "model").predict(table)
    assert predictions.equals(model.predict(table))
    assert (predictions["prediction"] == np.load(table)["label"])[90:].mean() > 0.8


@pytest.mark.parametrize(
    ("head", "settings", "message"),
    [
        ("elm", {"penalty": -1}, "penalty must be finite and >= 0, got -1"),
        ("elm", {"penalty": [0, 1]}, r"penalty candidates must be > 0, got \[0, 1\]"),
        ("ccbls", {"lambda1": 0}, "lambda1 must be finite and >= 1e-12, got 0"),
        ("crc", {"kind": "x"}, "kind 'x'"),
    ],
)
def test_config_error_reports_setting_and_value(head, settings, message):
    with pytest.raises(covidjax.InputError, match=message):
        dataclasses.replace(HEADS[head].config, **settings)


def test_ranks_are_invariant_to_monotonic_transforms():
    def compute_ranks(values):
        return apply_ranks(values, fit_ranks(values, np.ones(len(values))))

    values = np.random.default_rng(0).normal(size=(129, 2)).astype("f4")
    expected = (rankdata(values, axis=0) - 65) / 128 * 12**0.5
    for transformed in values, np.exp(5 * values):
        np.testing.assert_allclose(compute_ranks(transformed), expected, atol=12**0.5 / 32)
    assert not compute_ranks(np.ones((5, 1), "f4")).any()
