"""Repeated cross-validation: the mean and standard deviation of each metric over seeds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from covidjax.data.dataset import FeatureTable, ValidatedDataset
from covidjax.data.splits import Fold, can_hold_out_groups, make_inner_folds
from covidjax.evaluation.cross_validation import ProtocolResult, cross_validate
from covidjax.evaluation.method_testing import FoldPlan
from covidjax.features.slice_features import SliceFeatures
from covidjax.heads import HEADS
from covidjax.heads.interface import Rows
from covidjax.inference.methods import Method
from covidjax.inference.pooling import compute_slice_weights, pool_class_scores
from covidjax.inference.thresholds import predict_classes
from covidjax.metrics.classification import (
    Outcomes,
    compute_calibration_metrics,
    compute_unweighted_metrics,
)
from covidjax.runtime.progress import track_progress
from covidjax.training.fit_decision import fit_decision
from covidjax.training.fit_model import CALIBRATION_FOLD_COUNT, set_positive_class
from covidjax.training.fit_options import FitOptions
from covidjax.training.sweep import Split, score_splits

SEED_BATCH_SIZE = 10  # bounds the memory of the splits' indices


class _Run(NamedTuple):
    options: FitOptions
    folds: list[Fold]


def repeat_cross_validation(
    method: Method,
    protocol: ProtocolResult,
    plan: FoldPlan,
    options: FitOptions,
    repeat_count: int,
) -> dict[str, Any]:
    """Return the key ``repeats`` of a method. Each seed draws its own folds, and its own head."""
    seeds = [(options.seed + index) % 2**32 for index in range(repeat_count)]
    data = method.attach_preprocessing(plan.select_fit_data(protocol.data))
    outcomes = [protocol.method_results[method.name].outcomes]
    batches = [
        seeds[start : start + SEED_BATCH_SIZE] for start in range(1, len(seeds), SEED_BATCH_SIZE)
    ]
    for batch in track_progress(batches, f"Repeating {method.name}", len(batches)):
        runs = [_Run(options._replace(seed=seed), plan.make_folds(data, seed)) for seed in batch]
        has_validation = any(fold.validation.any() for fold in runs[0].folds)
        # A sweep trains no network, searches no grid per fold, and has no validation rows.
        if method.epochs or HEADS[method.head].grid or has_validation:
            outcomes += [
                cross_validate(method, data, run.folds, run.options).outcomes for run in runs
            ]
        else:
            outcomes += _sweep_runs(method, data, runs)
    positive = data.classes.index(options.positive) if options.positive else None
    results = [_compute_run_metrics(item, positive) for item in outcomes]
    metrics = {name: _summarize_values([item[name] for item in results]) for name in results[0]}
    return {"seeds": seeds, "metrics": metrics}


def _sweep_runs(method: Method, data: ValidatedDataset, runs: list[_Run]) -> Iterator[Outcomes]:
    """Yield what ``cross_validate`` would for each run, with all fits of the head in one sweep."""
    if isinstance(data, FeatureTable):
        table = data.round_features(data.compute_offsets(method.head_config))
        slices = SliceFeatures.from_matrix(table.features)
    else:
        assert method.frozen_extractor is not None
        slices = method.frozen_extractor.extract_slice_features(data)
    scans, labels = slices.scan_indices, data.label_indices(data.classes)
    groups = data.groups[scans] if data.is_grouped or len(scans) > len(data) else None
    targets = np.eye(len(data.classes), dtype=np.float32)[labels[scans]]
    rows = Rows(slices.features, targets, compute_slice_weights(scans), groups)

    config = set_positive_class(method.head_config, data.classes, runs[0].options)
    # Each outer split is followed by the inner ones that calibrate it, if the head needs any.
    splits: list[tuple[int, Split]] = []
    inner_test_masks: list[list[np.ndarray]] = []
    for options, folds in runs:
        for fold in folds:
            indices, masks = np.flatnonzero(fold.train), []
            if not HEADS[method.head].has_holdout_scores(config):
                masks = make_inner_folds(
                    data.subset(indices),
                    fold.validation[indices],
                    CALIBRATION_FOLD_COUNT,
                    options.seed,
                )
            inner_test_masks.append([np.isin(scans, indices[mask]) for mask in masks])
            for is_test in (fold.test[scans], *inner_test_masks[-1]):
                is_train = fold.train[scans] & ~is_test
                splits.append((options.seed, (np.flatnonzero(is_train), np.flatnonzero(is_test))))
    split_scores = score_splits(method.head, config, rows, splits)

    for options, folds in runs:
        positive = data.classes.index(options.positive) if options.positive else None
        probabilities = np.zeros((len(data), len(data.classes)))
        predicted = np.full(len(data), -1)
        for fold in folds:
            training_data, is_train = data.subset(fold.train), fold.train[scans]
            test_scores, holdout_scores = next(split_scores)
            if holdout_scores is None or not can_hold_out_groups(training_data):
                holdout_scores = np.full(targets[is_train].shape, np.nan)
            for is_held_out in inner_test_masks.pop(0):
                holdout_scores[is_held_out[is_train]] = next(split_scores)[0]
            training_scans = np.cumsum(fold.train)[scans[is_train]] - 1
            decision = fit_decision(method, training_data, holdout_scores, training_scans, options)
            pooled = pool_class_scores(test_scores, scans[fold.test[scans]], decision.pooling)
            probabilities[fold.test] = decision.calibration(pooled)
            predicted[fold.test] = predict_classes(
                probabilities[fold.test], positive, decision.threshold
            )
        yield Outcomes(labels, predicted, probabilities, data.groups).select_rows(predicted >= 0)


def _compute_run_metrics(outcomes: Outcomes, positive: int | None) -> dict[str, float]:
    labels, predicted, probabilities, _ = outcomes
    metrics, per_class = compute_unweighted_metrics(labels, probabilities, predicted)
    if positive is not None:
        metrics = {name: float(values[positive]) for name, values in per_class.items()} | metrics
    calibration = compute_calibration_metrics(labels, probabilities, np.ones((1, len(labels))))
    return metrics | {name: float(values[0]) for name, values in calibration.items()}


def _summarize_values(values: list[float]) -> dict[str, Any]:
    """Return the mean and the sample standard deviation, which are None if any value is NaN."""
    is_defined = np.isfinite(values).all()
    return {
        "mean": float(np.mean(values)) if is_defined else None,
        "std": float(np.std(values, ddof=1)) if is_defined else None,
        "values": [value if np.isfinite(value) else None for value in values],
    }
