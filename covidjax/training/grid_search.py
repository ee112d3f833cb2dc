"""Selection of a head's hyperparameters by cross-validation inside the training data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from covidjax.data.dataset import FeatureTable
from covidjax.data.splits import make_inner_folds
from covidjax.heads import HEADS, HeadConfig
from covidjax.training.sweep import sweep

INNER_FOLD_COUNT = 5


def get_search_grid(head_name: str, fixed_settings: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return the candidate values of each setting that is searched."""
    grid = HEADS[head_name].grid or {}
    return {name: values for name, values in grid.items() if name not in fixed_settings}


def search_grid(
    head_name: str,
    fixed_settings: Mapping[str, Any],
    table: FeatureTable,
    weights: np.ndarray,
    validation_mask: np.ndarray,
    seed: int,
) -> tuple[HeadConfig, float | None]:
    """Search the head's registered grid.

    Args:
        head_name: A key of ``HEADS``.
        fixed_settings: Fields of the head's config that are set, and so are not searched.
        table: The training samples.
        weights: Sample weights, shape (rows,).
        validation_mask: Rows that are never trained on and form one more test fold, shape (rows,).
        seed: The seed of the folds and of the head.

    Returns:
        The best config and its score, the mean of balanced accuracy and AUC. Without a grid, or
        with too few patients for two folds, the config with ``fixed_settings``, and None.
    """
    config = dataclasses.replace(HEADS[head_name].config, **fixed_settings)
    grid = get_search_grid(head_name, fixed_settings)
    test_masks = make_inner_folds(table, validation_mask, INNER_FOLD_COUNT, seed) if grid else []
    if not (grid and test_masks):
        return config, None
    if validation_mask.any():
        test_masks.append(validation_mask)
    results = sweep(
        head_name,
        table.features,
        table.label_indices(table.classes),
        grid | {name: [value] for name, value in fixed_settings.items()},
        seeds=[seed],
        folds=[(~validation_mask & ~test_mask, test_mask) for test_mask in test_masks],
        weights=weights,
    )
    # On a few hundred rows, accuracy alone changes in coarse steps.
    scores = results.groupby(list(grid))[["balanced_accuracy", "auc"]].mean().mean(axis=1)
    best_point = scores.index.to_frame().loc[[scores.idxmax()]].to_dict("records")[0]
    settings = {str(name): value for name, value in best_point.items()}
    return dataclasses.replace(config, **settings), float(scores.max())
