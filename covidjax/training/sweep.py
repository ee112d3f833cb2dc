"""The public ``sweep`` function: one head over many seeds, folds and settings."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from covidjax.core.implementation import resolve_implementation
from covidjax.core.inputs import (
    FEATURE_DTYPES,
    compute_column_offsets,
    convert_numpy_values,
    round_features,
    validate_weights,
)
from covidjax.core.least_squares import Blocks, pack_groups
from covidjax.core.padding import get_padded_length, pad_rows
from covidjax.core.precision import map_items_with_escalation
from covidjax.data.dataset import Dataset
from covidjax.data.splits import DEFAULT_FOLD_COUNT, make_folds
from covidjax.errors import InputError, get_registry_entry
from covidjax.heads import HEADS, HeadConfig
from covidjax.heads.interface import Rows
from covidjax.metrics.classification import compute_metrics
from covidjax.runtime.progress import track_progress

# On a CPU, each running fit holds a copy of the training rows. This limits their total size.
MEMORY_BUDGET_BYTES = 2**30
METRICS = ("accuracy", "balanced_accuracy", "auc")
PADDING_BUCKETS = 32  # per doubling of the row count

Split = tuple[np.ndarray, np.ndarray]  # training and test indices
Grid = dict[str, tuple[Any, ...]]  # setting -> its values


class Splitter(Protocol):
    """A scikit-learn splitter, such as ``GroupKFold``."""

    def split(self, X: Any, y: Any, groups: Any) -> Iterable[Split]: ...


class _FoldIndices(NamedTuple):
    """Row indices padded with −1, and the training rows' groups in the form that the head takes."""

    train: np.ndarray
    test: np.ndarray
    groups: np.ndarray | tuple[Blocks, ...] | None


def sweep(
    head: str,
    features: ArrayLike,
    labels: ArrayLike,
    settings: Mapping[str, Any] | None = None,
    *,
    seeds: int | Iterable[int] = 1,
    folds: int | Splitter | Iterable[Split] = DEFAULT_FOLD_COUNT,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> pd.DataFrame:
    """Train and test a head at every combination of settings, seed and fold.

    Args:
        head: A registered name, such as "rvfl" or "ccbls".
        features: Shape (rows, feature_count).
        labels: Each row's class, shape (rows,).
        settings: For fields of the head's config, a list of values to try, or one fixed value.
        seeds: The seeds, or their number, counting from 0.
        folds: The number of stratified folds, a scikit-learn splitter, or pairs of training and
            test indices.
        groups: Each row's patient, shape (rows,). The head's holdouts and stratified folds keep
            them whole, and a splitter receives them.
        weights: Non-negative sample weights for training and testing, shape (rows,) or scalar.

    Returns:
        One row per fit, with the settings, ``seed``, ``fold``, ``accuracy``, ``balanced_accuracy``
        and ``auc``.

    >>> from sklearn.datasets import load_wine
    >>> table = sweep("elm", *load_wine(return_X_y=True), {"n_hidden": [2, 50], "penalty": 1})
    >>> int(table.groupby("n_hidden")["accuracy"].mean().idxmax())
    50
    """
    from sklearn.utils import check_consistent_length, check_X_y

    grid = _parse_grid(head, settings or {})
    seeds = _parse_seeds(seeds)
    matrix, label_values = check_X_y(features, labels, dtype=FEATURE_DTYPES)
    check_consistent_length(label_values, groups)
    sample_weights = validate_weights(weights, len(matrix), "weights")
    classes, label_indices = np.unique(label_values, return_inverse=True)
    group_ids = None if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]
    if len(classes) < 2:
        raise InputError(f"labels must contain at least two classes, got {len(classes)}.")
    splits = _make_splits(folds, matrix, label_values, group_ids)
    _check_splits(splits, sample_weights)

    targets = np.eye(len(classes), dtype=np.float32)[label_indices]
    padded_length = get_padded_length(len(matrix), PADDING_BUCKETS)

    @functools.lru_cache(maxsize=1)  # the offsets change only with settings such as `standardize`
    def upload_rows(offsets: tuple[float, ...]) -> Rows[Array]:
        arrays = round_features(matrix, np.array(offsets)), targets, sample_weights
        return Rows(*jax.device_put(pad_rows(arrays, padded_length)))

    fold_indices = _stack_folds(splits, group_ids, should_pack=HEADS[head].family is not None)
    shared_grid = _select_shared_settings(head, grid)
    separate_grid = {name: values for name, values in grid.items() if name not in shared_grid}
    max_shared_values = {name: max(values) for name, values in shared_grid.items()}
    all_tasks = list(itertools.product(seeds, range(len(splits))))
    task_batches = _make_task_batches(all_tasks, matrix)
    calls = list(itertools.product(_list_points(separate_grid), task_batches))

    records = []
    for fixed_values, tasks in track_progress(calls, "Sweeping", len(calls)):
        config = dataclasses.replace(HEADS[head].config, **fixed_values, **max_shared_values)
        rows = upload_rows(tuple(compute_column_offsets(matrix, sample_weights, config)))
        dtypes = HEADS[head].list_dtypes(config, matrix.shape[1])
        axes = tuple(shared_grid.items())
        batch_scores = map_items_with_escalation(
            _score_task, dtypes, tasks, fold_indices, rows, config, head_name=head, axes=axes
        )
        points = [fixed_values | point for point in _list_points(shared_grid)]
        for (seed, fold), task_scores in zip(tasks.tolist(), batch_scores, strict=True):
            test = splits[fold][1]
            for point, class_scores in zip(points, task_scores, strict=True):
                metrics = _list_metrics(label_indices[test], class_scores, sample_weights[test])
                records.append([*map(point.get, grid), seed, fold + 1, *metrics])
    results = pd.DataFrame(records, columns=[*grid, "seed", "fold", *METRICS])
    return results.sort_values(["seed", "fold"], kind="stable", ignore_index=True)


def score_splits(
    head: str, config: HeadConfig, rows: Rows[np.ndarray], splits: list[tuple[int, Split]]
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Fit the head on each split with its seed, in batches as ``sweep`` does.

    Yields:
        The class scores of its test rows, and any holdout scores of its training rows.
    """
    padded_length = get_padded_length(len(rows.features), PADDING_BUCKETS)
    device_rows = Rows(*jax.device_put(pad_rows(rows[:3], padded_length)))
    should_pack = HEADS[head].family is not None
    fold_indices = _stack_folds([split for _, split in splits], rows.groups, should_pack)
    pairs = [(seed, index) for index, (seed, _) in enumerate(splits)]
    dtypes = HEADS[head].list_dtypes(config, rows.features.shape[1])
    for tasks in _make_task_batches(pairs, rows.features):
        test_scores, holdout_scores = jax.device_get(
            map_items_with_escalation(
                _fit_task, dtypes, tasks, fold_indices, device_rows, config, head_name=head
            )
        )
        for task_index, split_index in enumerate(tasks[:, 1]):
            train, test = splits[split_index][1]
            holdout = (
                None
                if holdout_scores is None
                else np.asarray(holdout_scores[task_index, : len(train)])
            )
            yield np.asarray(test_scores[task_index, : len(test)]), holdout


def _parse_grid(head_name: str, settings: Mapping[str, Any]) -> Grid:
    """Validate the head and every point of the grid, before any fit."""
    head = get_registry_entry(HEADS, head_name, "head")
    if head.fit is None:
        raise InputError(
            f"The head {head_name} is trained with its network, so it cannot be swept. "
            "Choose another head."
        )
    grid = {}
    for name, values in settings.items():
        get_registry_entry(vars(head.config), name, f"setting of {head_name}")
        values = convert_numpy_values(values)
        is_sequence = isinstance(values, list | tuple | range)
        grid[name] = tuple(values) if is_sequence else (values,)
        if not grid[name]:
            raise InputError(f"settings[{name!r}] must contain at least one value, got {values!r}.")
    for point in _list_points(grid):
        dataclasses.replace(head.config, **point)  # the config validates its fields
    return grid


def _parse_seeds(seeds: int | Iterable[int]) -> list[int]:
    seeds = convert_numpy_values(seeds)
    values = convert_numpy_values(list(range(seeds) if isinstance(seeds, int) else seeds))
    if not values or not all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in values):
        raise InputError(
            f"seeds must be a positive count, or at least one integer in [0, 2**32), got {seeds}."
        )
    return values


def _list_points(grid: Grid) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _select_shared_settings(head_name: str, grid: Grid) -> Grid:
    """Return the settings for which one call of the head covers all values."""
    head = HEADS[head_name]
    names = head.family.list_shared_settings(head.config) if head.family else set()
    return {
        name: values
        for name, values in grid.items()
        if name in names and all(map(np.isscalar, values))
    }


def _make_task_batches(pairs: list[tuple[int, int]], features: np.ndarray) -> list[np.ndarray]:
    """Return the (seed, fold) ``pairs`` in batches of shape (tasks, 2)."""
    tasks = np.array(pairs, np.uint32)
    if resolve_implementation() != "cpu":
        return [tasks]
    bytes_per_task = features.size * np.float32().nbytes
    batch_size = max(MEMORY_BUDGET_BYTES // bytes_per_task, 1) * jax.local_device_count()
    return np.split(tasks, range(batch_size, len(tasks), batch_size))


def _list_metrics(labels: np.ndarray, class_scores: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return the ``METRICS``. Rows of ``class_scores`` beyond the ``labels`` are padding."""
    overall, _ = compute_metrics(labels, class_scores[: len(labels)], weights[None].astype(float))
    return [overall[name][0] for name in METRICS]


def _make_splits(
    folds: int | Splitter | Iterable[Split],
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray | None,
) -> list[Split]:
    from sklearn.model_selection import check_cv

    if isinstance(folds, int | np.integer):
        rows = pd.DataFrame({"label": labels} | ({} if groups is None else {"patient": groups}))
        generated = make_folds(Dataset(rows.astype(str)), "patient", int(folds), seed=0)
        folds = [(fold.train, fold.test) for fold in generated]
    indices = np.arange(len(labels))
    try:
        splits = check_cv(folds).split(features, labels, groups)
        return [(indices[train], indices[test]) for train, test in splits]
    except (ValueError, IndexError) as error:
        raise InputError(f"folds cannot split the {len(labels)} rows: {error}") from error


def _check_splits(splits: list[Split], weights: np.ndarray) -> None:
    if not splits:
        raise InputError("folds must contain at least one fold, got none.")
    for number, (train, _) in enumerate(splits, 1):
        if not weights[train].any():
            raise InputError(
                f"Fold {number} has no training row of positive weight. Change folds or weights."
            )


def _stack_folds(splits: list[Split], groups: np.ndarray | None, should_pack: bool) -> _FoldIndices:
    """Stack the folds along a new first axis. ``should_pack`` arranges groups in ``Blocks``."""
    train_length = get_padded_length(max(len(train) for train, _ in splits), PADDING_BUCKETS)
    test_length = get_padded_length(max(len(test) for _, test in splits), PADDING_BUCKETS)
    blocks = pack_groups(groups) if should_pack and groups is not None else None

    def pad_indices(indices: np.ndarray, length: int) -> np.ndarray:
        return np.pad(indices, (0, length - len(indices)), constant_values=-1).astype(np.int32)

    def pad_fold(split: Split) -> _FoldIndices:
        train = pad_indices(split[0], train_length)
        test = pad_indices(split[1], test_length)
        if groups is None:
            return _FoldIndices(train, test, None)
        if blocks is None:
            return _FoldIndices(train, test, pd.factorize(groups[train])[0].astype(np.int32))
        # Maps a row to its index among the training rows. The extra entry maps −1 to −1.
        train_indices = np.full(len(groups) + 1, -1, np.int32)
        train_indices[split[0]] = np.arange(len(split[0]))
        fold_blocks = tuple(Blocks(train_indices[rows], group_ids) for rows, group_ids in blocks)
        return _FoldIndices(train, test, fold_blocks)

    return jax.tree.map(lambda *arrays: np.array(arrays), *map(pad_fold, splits))


def _score_task(
    task: Array,
    fold_indices: _FoldIndices,
    all_rows: Rows,
    config: HeadConfig,
    *,
    head_name: str,
    axes: tuple[tuple[str, tuple[Any, ...]], ...],
    dtype: DTypeLike,
) -> tuple[Array, Array]:
    """Fit and test the head for one seed and fold.

    Args:
        task: The seed and the fold's index, shape (2,).
        fold_indices: The result of ``_stack_folds``.
        all_rows: The features, targets and weights of all samples.
        config: The head's settings.
        head_name: A key of ``HEADS``.
        axes: The items of the shared grid.
        dtype: The dtype to solve in.

    Returns:
        Class scores of shape (grid points, test rows, classes), and whether the fits converged.
    """
    if family := HEADS[head_name].family:
        key, rows, test_features = _gather_task(task, fold_indices, all_rows)
        return family.score_grid(key, rows, test_features, config, dict(axes), dtype)
    (class_scores, _), converged = _fit_task(
        task, fold_indices, all_rows, config, head_name=head_name, dtype=dtype
    )
    return class_scores[None], converged


def _fit_task(
    task: Array,
    fold_indices: _FoldIndices,
    all_rows: Rows,
    config: HeadConfig,
    *,
    head_name: str,
    dtype: DTypeLike,
) -> tuple[tuple[Array, Array | None], Array]:
    """Like ``_score_task`` without a grid, but with any holdout scores beside the class scores."""
    key, rows, test_features = _gather_task(task, fold_indices, all_rows)
    head = HEADS[head_name]
    (state, holdout_scores), converged = head.try_fit(key, rows, config, dtype)
    return (head.scores(state, test_features), holdout_scores), converged


def _gather_task(
    task: Array, fold_indices: _FoldIndices, all_rows: Rows
) -> tuple[Array, Rows, Array]:
    """Return a task's PRNG key, its training rows and its test features."""
    seed, fold = task
    train, test, groups = jax.tree.map(lambda array: array[fold], fold_indices)
    weights = all_rows.weights[train] * (train >= 0)
    rows = Rows(all_rows.features[train], all_rows.targets[train], weights, groups)
    return jax.random.key(seed), rows, all_rows.features[test]
