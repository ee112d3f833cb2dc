"""The least-squares solvers against NumPy, scikit-learn and brute-force refits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge, RidgeCV

from covidjax.core import least_squares, linalg
from covidjax.core.streaming import ROW_CHUNK_SIZE

pytestmark = pytest.mark.usefixtures("blas_threads")

TINY_PENALTY = 2.0**-30
DESIGN_SHAPES = {
    "tall": (90, 12),
    "wide": (40, 60),
    "near_square": (400, 330),
    "streamed": (ROW_CHUNK_SIZE + 101, 12),
}


@pytest.fixture(autouse=True)
def _enable_float64():
    with jax.enable_x64(True):
        yield


def make_arrays(shape_name, rank_deficient=False, decay_decades=0):
    """Return a design matrix, targets and weights. ``decay_decades`` worsens the conditioning."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=DESIGN_SHAPES[shape_name])
    left_vectors, singular_values, right_vectors = np.linalg.svd(design, full_matrices=False)
    decay = np.logspace(0, -decay_decades, len(singular_values))
    design = (left_vectors * singular_values * decay) @ right_vectors
    if rank_deficient:
        design[:, 2] = design[:, 1]
        design[:, 3] = 3
        design[:, 4] = 0
        design[5] = design[6]
    design[:, 0] = 1
    targets = design[:, 1:3] + rng.normal(size=(len(design), 2))
    weights = rng.integers(4, size=len(design)).astype(float)
    return design, targets, weights


def make_conditioning_variants(shape_name):
    """Return well-conditioned, rank-deficient and ill-conditioned arrays."""
    return (
        make_arrays(shape_name),
        make_arrays(shape_name, rank_deficient=True),
        make_arrays(shape_name, decay_decades=7),
    )


def solve_reference(design, targets, weights, penalty, intercept=False):
    """Solve the stacked system [√weights × design; √penalty × I] by SVD."""
    if intercept:
        column_means = np.average(design, axis=0, weights=weights)[1:]
        target_means = np.average(targets, axis=0, weights=weights)
        slopes = solve_reference(
            design[:, 1:] - column_means, targets - target_means, weights, penalty
        )
        return np.column_stack([target_means - slopes @ column_means, slopes])
    sqrt_weights = np.sqrt(weights)[:, None]
    penalty_rows = np.sqrt(penalty) * np.eye(design.shape[1])
    stacked_design = np.vstack([sqrt_weights * design, penalty_rows])
    stacked_targets = np.vstack([sqrt_weights * targets, np.zeros_like(penalty_rows[:, :2])])
    return np.linalg.lstsq(stacked_design, stacked_targets)[0].T


def make_problem(arrays, intercept=False):
    return least_squares.Problem(jax.tree_util.Partial(jnp.transpose), *arrays, intercept)


@partial(jax.jit, static_argnames=("intercept", "dtype"))
def solve_with_status(arrays, penalties, widths=None, intercept=False, dtype=jnp.float64):
    return least_squares.solve_ridge(make_problem(arrays, intercept), penalties, widths, dtype)


def solve_coefficients(*args, **kwargs):
    coefficients, converged = solve_with_status(*args, **kwargs)
    assert converged
    return coefficients


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape_name", "intercept"),
    [("tall", False), *((name, True) for name in DESIGN_SHAPES), ("wide", False)],
)
def test_ridge_matches_numpy_at_every_penalty(shape_name, intercept):
    for arrays in make_conditioning_variants(shape_name):
        for penalty in 10.0, 1e-4, TINY_PENALTY, 0.0:
            actual = solve_coefficients(arrays, np.array([penalty]), intercept=intercept)
            assert_close(actual[0, 0], solve_reference(*arrays, penalty, intercept))


def test_float32_solve_is_accurate_or_reports_failure():
    statuses = set()
    for arrays in make_conditioning_variants("near_square"):
        for penalty in 10.0, 1e-4, TINY_PENALTY, 0.0:
            options = {"intercept": True, "dtype": jnp.float32}
            actual, converged = solve_with_status(arrays, np.array([penalty]), **options)
            statuses.add((penalty, bool(converged)))
            assert np.isfinite(actual).all()
            if converged:
                expected = solve_reference(*arrays, penalty, intercept=True)
                assert_close(actual[0, 0], expected, tolerance=1e-3)
    assert (10.0, False) not in statuses
    assert (0.0, True) not in statuses


@pytest.mark.parametrize("shape", [(320, 1000), (1000, 320)])
def test_identical_rows_do_not_underflow_to_nan(shape):
    design = np.tile(np.random.default_rng(0).normal(size=shape[1]), (shape[0], 1))
    arrays = design, np.ones((len(design), 2)), np.ones(len(design))
    assert_close(solve_coefficients(arrays, np.array([0.0]))[0, 0], solve_reference(*arrays, 0.0))


def test_ridge_reports_failure_for_nan_input():
    design, targets, weights = make_arrays("tall")
    design[0, 1] = np.nan
    assert not solve_with_status((design, targets, weights), np.array([1.0])).converged


def test_ridge_solution_is_stationary_and_matches_sklearn():
    arrays = make_arrays("tall")
    design, targets, weights = arrays

    def compute_loss(coefficients):
        errors = weights @ (targets - design @ coefficients.T) ** 2
        return errors.sum() + 3 * (coefficients[:, 1:] ** 2).sum()

    compute_gradient = jax.grad(compute_loss)
    actual = solve_coefficients(arrays, np.array([3.0]), intercept=True)[0, 0]
    gradient_at_zero = compute_gradient(jnp.zeros_like(actual))
    assert np.abs(compute_gradient(actual)).max() < 1e-5 * np.abs(gradient_at_zero).max()
    ridge = Ridge(3).fit(design[:, 1:], targets, weights)
    assert_close(actual, np.column_stack([ridge.intercept_, ridge.coef_]))


@pytest.mark.parametrize("shape_name", ["tall", "wide"])
def test_width_and_penalty_grid_matches_separate_solves(shape_name):
    arrays = make_arrays(shape_name, decay_decades=5)
    design, targets, weights = arrays
    widths = np.array([3, 8, design.shape[1]])
    for penalties in np.array([TINY_PENALTY, 1.0]), np.array([0, 1.0]):
        actual = solve_coefficients(arrays, penalties, widths)
        for penalty_index, width_index in np.ndindex(actual.shape[:2]):
            column_mask = np.arange(design.shape[1]) < widths[width_index]
            expected = solve_reference(
                design * column_mask, targets, weights, penalties[penalty_index]
            )
            assert_close(actual[penalty_index, width_index], expected)


def compute_holdout_errors(arrays, penalties, groups, intercept):
    blocks = None if groups is None else least_squares.pack_groups(groups)

    @jax.jit
    def compute_errors(arrays):
        system = least_squares.System(make_problem(arrays, intercept))
        spectrum = least_squares.decompose_system(system, penalties.min())
        return least_squares.compute_holdout_errors(system, spectrum, penalties, blocks)[0]

    return compute_errors(arrays)


@pytest.mark.parametrize(
    ("shape_name", "group_sizes", "intercept", "min_penalty"),
    [
        ("tall", None, True, 0.01),
        ("wide", None, False, TINY_PENALTY),
        ("tall", [1, 2, 7, 20], False, TINY_PENALTY),
        ("wide", [1, 2, 7], True, 0.01),
        ("streamed", [5, 30, 30, 200], True, 0.01),
        ("streamed", [2500, *[25] * 70], True, 0.01),
    ],
)
def test_holdout_errors_match_refits(shape_name, group_sizes, intercept, min_penalty):
    arrays = make_arrays(shape_name, rank_deficient=shape_name != "wide")
    design, targets, weights = arrays
    groups = np.arange(len(design))
    if group_sizes:
        groups = np.repeat(groups, np.resize(group_sizes, len(design)))[: len(design)]
        groups = np.random.default_rng(1).permutation(groups)
    penalties = np.array([min_penalty, 1, 100])
    expected = np.zeros(3)
    for group in np.unique(groups):
        holdout_mask = groups == group
        train_weights = np.where(holdout_mask, 0, weights)
        for index, penalty in enumerate(penalties):
            coefficients = solve_reference(design, targets, train_weights, penalty, intercept)
            residuals = targets[holdout_mask] - design[holdout_mask] @ coefficients.T
            expected[index] += (weights[holdout_mask] @ residuals**2).sum()
    actual = compute_holdout_errors(arrays, penalties, groups if group_sizes else None, intercept)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_leave_one_out_errors_match_sklearn():
    design, targets, _ = make_arrays("wide")
    penalties = np.logspace(-2, 3, 6)
    reference = RidgeCV(penalties, store_cv_results=True).fit(design[:, 1:], targets)
    arrays = design, targets, np.ones(40)
    actual = compute_holdout_errors(arrays, penalties, groups=None, intercept=True)
    np.testing.assert_allclose(actual, reference.cv_results_.sum(axis=(0, 1)), rtol=1e-6)


@pytest.mark.usefixtures("implementation")
def test_concurrent_batched_factorizations_do_not_deadlock():
    """A batched LAPACK call blocks one pool thread while it waits for tasks on the same pool."""
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(100, size, 200)) for size in (50, 55, 60)]
    batches = [factor @ factor.swapaxes(1, 2) for factor in factors]

    @jax.jit
    def solve_batches(batches):
        return [
            jax.vmap(linalg.solve_positive_definite)(matrices, matrices) for matrices in batches
        ]

    lowered_lines = solve_batches.lower(batches).as_text().splitlines()
    lapack_calls = [line for line in lowered_lines if "@lapack" in line]
    assert lapack_calls
    assert not any("tensor<100x" in call for call in lapack_calls)
    for solutions in solve_batches(batches):
        np.testing.assert_allclose(solutions[-1], np.eye(solutions.shape[1]), atol=1e-9)


@pytest.mark.parametrize("vector_count", [1, 317, 701])
def test_blocked_gram_lower_triangle_matches_numpy(vector_count):
    vectors = np.random.default_rng(0).normal(size=(vector_count, 9))
    actual = np.tril(jax.jit(linalg.compute_lower_gram)(vectors))
    np.testing.assert_allclose(actual, np.tril(vectors @ vectors.T), atol=1e-12)
