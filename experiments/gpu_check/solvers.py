"""Timing jobs for many seeds of a head, against batched PyTorch at the same precision."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import numpy as np
from sklearn.model_selection import StratifiedKFold

import covidjax
from covidjax.heads import dln, single_layer
from experiments.benchmark.closed_form import CCBLS_CONFIG, CCBLS_GRID, HIDDEN_NODE_COUNT, PENALTIES
from experiments.benchmark.timing import Accuracy, Implementations, Job
from experiments.benchmark.workload import Inputs, has_torch_baselines, load_training_data


def make_bddln_job(seed_count: int, inputs: Inputs) -> Job:
    """Return a job that fits ``seed_count`` seeds of B-DDLN's classifier, case 1, in one call."""
    features, labels, source_name = load_training_data(inputs)
    targets = np.eye(2, dtype=np.float32)[labels]
    weights = np.ones(len(labels), np.float32)
    keys = jax.random.split(jax.random.key(0), seed_count)
    config = dln.PAPER_CONFIGS[1]
    variants = {"function": partial(dln.fit, keys, features, targets, weights, config)}
    baselines = _make_baselines(
        lambda solvers: solvers.fit_bddln(features, labels, config, seed_count)
    )
    title = f"{seed_count:,} B-DDLN seeds ({source_name})"
    return Job(title, variants, baselines, unit_count=1, unit="call")


def make_single_layer_job(kind: str, seed_count: int, inputs: Inputs, is_leave_out: bool) -> Job:
    """Return a job that sweeps seeds of a single-hidden-layer head.

    Args:
        kind: "elm" or "rvfl".
        seed_count: The number of seeds in one call.
        inputs: The source of the training data.
        is_leave_out: Whether each fit selects among ``PENALTIES`` by leave-one-out error.
    """
    features, labels, source_name = load_training_data(inputs)
    config = single_layer.Config(kind, HIDDEN_NODE_COUNT, PENALTIES if is_leave_out else 1.0)
    test_indices = np.arange(0, len(labels), 32)  # a sweep always predicts, so the baseline does
    settings = {"n_hidden": HIDDEN_NODE_COUNT, "penalty": [config.penalty]}
    folds = [(slice(None), test_indices)]
    run_sweep = partial(_run_sweep, kind, features, labels, settings, seeds=seed_count, folds=folds)
    baselines = _make_baselines(
        lambda solvers: Accuracy(
            solvers.score_single_layer(features, labels, test_indices, config, seed_count)
        )
    )
    solver = "13 penalties by leave-one-out" if is_leave_out else "one penalty"
    title = (
        f"{seed_count} seeds of {kind.upper()}, {HIDDEN_NODE_COUNT} nodes, {solver} ({source_name})"
    )
    return Job(title, {"sweep": run_sweep}, baselines, unit_count=1, unit="call")


def make_ccbls_job(inputs: Inputs) -> Job:
    """Return a job that cross-validates CCBLS at every point of ``CCBLS_GRID``."""
    features, labels, source_name = load_training_data(inputs)
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(features, labels))
    settings = CCBLS_GRID | {"penalty": [CCBLS_CONFIG.penalty]}
    variants = {"sweep": partial(_run_sweep, "ccbls", features, labels, settings, folds=folds)}
    baselines = _make_baselines(
        lambda solvers: Accuracy(
            solvers.score_ccbls_grid(features, labels, folds, CCBLS_CONFIG, CCBLS_GRID)
        )
    )
    title = f"CCBLS grid search, 40 points × 5 folds ({source_name})"
    return Job(title, variants, baselines, unit_count=1, unit="call")


def _run_sweep(*arguments: Any, **options: Any) -> Accuracy:
    """Call ``covidjax.sweep``, and return the mean accuracy of its fits."""
    return Accuracy(covidjax.sweep(*arguments, **options)["accuracy"].mean())


def _make_baselines(run_solver: Callable[[ModuleType], object]) -> Implementations:
    """Bind ``run_solver`` to the ``torch_solvers`` module, if PyTorch is installed."""
    if not has_torch_baselines():
        return {}
    from experiments.gpu_check import torch_solvers

    return {"PyTorch": partial(run_solver, torch_solvers)}
