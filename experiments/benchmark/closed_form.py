"""Sweeps of the closed-form heads, against loops in NumPy and scikit-learn."""

import dataclasses
import itertools
import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold

from covidjax import estimators, sweep
from covidjax.core.linalg import matmul
from covidjax.heads import broad, single_layer
from experiments.benchmark.timing import Implementations, Job, make_blas_baselines
from experiments.benchmark.workload import Inputs, load_training_data

SEED_COUNT = 10
HIDDEN_NODE_COUNT = 1000
PENALTIES = tuple(np.logspace(-3, 3, 13))
CCBLS_CONFIG = broad.Config(penalty=broad.PAPER_PENALTY)
CCBLS_GRID: dict[str, list[Any]] = {
    "n_windows": [10, 20],
    "n_enhancement": [100, 200, 300, 400, 500],
    "lambda1": [1e-3, 1.0],
    "lambda2": [0.01, 1.0],
}


def make_matmul_job(inputs: Inputs) -> Job:
    """Return a job that measures peak throughput, the bound of the matmul-dominated jobs."""
    left, right = np.random.default_rng(0).random((2, 2000, 2000), np.float32)
    variants = {"JAX": partial(jax.jit(matmul), *jax.device_put((left, right)))}
    baselines = {"NumPy": lambda: left @ right}
    title = "A float32 product of 2,000² matrices"
    return Job(title, variants, baselines, unit_count=16, unit="billion operations")


def make_single_layer_job(inputs: Inputs, kind: str, is_leave_out: bool) -> Job:
    """Return a job that fits seeds of ``kind``, "elm" or "rvfl".

    If ``is_leave_out``, each fit selects among ``PENALTIES`` by leave-one-out error.
    """
    features, labels, source_name = load_training_data(inputs)
    penalty = PENALTIES if is_leave_out else 1.0
    test_indices = np.arange(64)  # a sweep always predicts, so every implementation does

    def run_baseline() -> None:
        warnings.simplefilter("ignore", LinAlgWarning)  # the system is ill-conditioned in float32
        # As in covidjax, leave-one-out runs in float64 and a fixed penalty in float32.
        dtype = np.float64 if is_leave_out else np.float32
        scaled = features.astype(dtype)
        scaled = (scaled - scaled.mean(axis=0)) / scaled.std(axis=0)
        feature_count = scaled.shape[1]
        weight_scale = single_layer.HIDDEN_INPUT_STD * np.sqrt(3 / feature_count)
        ridge_type = RidgeClassifierCV if is_leave_out else RidgeClassifier
        for seed in range(SEED_COUNT):
            rng = np.random.default_rng(seed)
            uniforms = rng.uniform(-1, 1, (feature_count + 1, HIDDEN_NODE_COUNT))
            # The pre-activations are negated, for an in-place sigmoid.
            hidden = scaled @ (-weight_scale * uniforms[1:]).astype(dtype)
            hidden -= uniforms[0].astype(dtype)
            np.reciprocal(1 + np.exp(hidden, out=hidden), out=hidden)
            design = np.hstack([scaled, hidden]) if kind == "rvfl" else hidden
            ridge = ridge_type(penalty, fit_intercept=False)
            ridge.fit(design, labels).predict(design[test_indices])

    def fit_estimators() -> None:
        estimator_type = getattr(estimators, f"{kind.upper()}Classifier")
        for seed in range(SEED_COUNT):
            estimator = estimator_type(HIDDEN_NODE_COUNT, penalty=penalty, random_state=seed)
            estimator.fit(features, labels).predict(features[test_indices])

    settings = {"n_hidden": HIDDEN_NODE_COUNT, "penalty": [penalty]}
    folds = [(np.arange(len(labels)), test_indices)]
    variants: Implementations = {
        "sweep": partial(sweep, kind, features, labels, settings, seeds=SEED_COUNT, folds=folds),
        "estimator": fit_estimators,
    }
    baselines = make_blas_baselines("scikit-learn", run_baseline)
    solver = "13 penalties by leave-one-out, float64" if is_leave_out else "one penalty, float32"
    title = (
        f"{SEED_COUNT} seeds of {kind.upper()}, {HIDDEN_NODE_COUNT} nodes, {solver} ({source_name})"
    )
    return Job(title, variants, baselines, SEED_COUNT, "seed")


def compute_ccbls_outputs(
    features: np.ndarray,
    one_hot: np.ndarray,
    test_features: np.ndarray,
    config: broad.Config,
    uniforms: np.ndarray,
    normals: np.ndarray,
) -> np.ndarray:
    """Fit CCBLS directly from its equations, and return its outputs for ``test_features``.

    Args:
        features: The training rows, shape (rows, feature_count).
        one_hot: Their labels, shape (rows, classes).
        test_features: Shape (test_rows, feature_count).
        config: The window count, the two lambdas and the penalty.
        uniforms: The mapped nodes' random weights, shape (mapped_nodes, feature_count + 1).
        normals: The enhancement nodes' random weights, shape
            (groups, mapped_nodes + 1, group_size).

    Returns:
        Shape (test_rows, classes).
    """
    train = slice(len(features))  # the test rows are stacked below the training rows

    def append_bias_column(matrix: np.ndarray) -> np.ndarray:
        return np.column_stack([matrix, np.ones(len(matrix))])

    def scale_columns_to_unit_range(matrix: np.ndarray) -> np.ndarray:
        return (matrix - matrix[train].min(axis=0)) / np.ptp(matrix[train], axis=0)

    inputs = append_bias_column(
        (np.vstack([features, test_features]) - features.mean(axis=0)) / features.std(axis=0)
    )
    projections = 2 * scale_columns_to_unit_range(inputs[train] @ uniforms.T) - 1
    moments = projections.T @ inputs[train]
    window_weights = []
    for window in np.split(np.arange(len(uniforms)), config.n_windows):
        gram = projections[:, window].T @ projections[:, window]
        regularized = gram + np.diag(config.lambda1 + config.lambda2 * np.diag(gram))
        window_weights.append((1 + config.lambda2) * np.linalg.solve(regularized, moments[window]))
    mapped = append_bias_column(scale_columns_to_unit_range(inputs @ np.vstack(window_weights).T))
    design_blocks = [mapped[:, :-1]]
    for group_normals in normals:
        basis = np.linalg.qr(group_normals)[0]
        hidden = mapped[train] @ (basis if len(basis) == mapped.shape[1] else basis.T)
        nodes = mapped @ (mapped[train].T @ hidden / (hidden**2).sum(axis=0))
        design_blocks.append(np.tanh(0.8 / np.abs(nodes[train]).max() * nodes))
    design = np.hstack(design_blocks)
    penalties = np.full(design.shape[1], config.penalty)
    normal_matrix = design[train].T @ design[train] + np.diag(penalties)
    readout = np.linalg.solve(normal_matrix, design[train].T @ (2 * one_hot - 1))
    return design[train.stop :] @ readout


def make_ccbls_grid_job(inputs: Inputs) -> Job:
    """Return a job that cross-validates CCBLS at every point of ``CCBLS_GRID``."""
    features, labels, source_name = load_training_data(inputs)
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(features, labels))
    points = [
        dict(zip(CCBLS_GRID, values, strict=True))
        for values in itertools.product(*CCBLS_GRID.values())
    ]

    def run_baseline() -> None:
        rng = np.random.default_rng(0)
        one_hot = np.eye(labels.max() + 1)[labels]
        for train_indices, test_indices in folds:
            train_features = features[train_indices].astype(np.float64)
            train_one_hot = one_hot[train_indices]
            test_features = features[test_indices].astype(np.float64)
            for point in points:
                config = dataclasses.replace(CCBLS_CONFIG, **point)
                mapped_count = config.n_windows * config.window_size
                group_count = config.n_enhancement // config.group_size
                uniforms = rng.uniform(-1, 1, (mapped_count, features.shape[1] + 1))
                normals = rng.normal(size=(group_count, mapped_count + 1, config.group_size))
                compute_ccbls_outputs(
                    train_features, train_one_hot, test_features, config, uniforms, normals
                )

    settings = CCBLS_GRID | {"penalty": [CCBLS_CONFIG.penalty]}
    variants = {"sweep": partial(sweep, "ccbls", features, labels, settings, folds=folds)}
    baselines = make_blas_baselines("NumPy", run_baseline)
    title = f"CCBLS grid search, {len(points)} points × 5 folds, float64 ({source_name})"
    return Job(title, variants, baselines, len(folds) * len(points), "fit")
