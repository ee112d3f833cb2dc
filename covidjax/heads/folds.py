"""Fitting one head on several cross-validation folds of the same rows."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from covidjax.core.implementation import resolve_implementation
from covidjax.core.precision import map_items_with_escalation
from covidjax.core.streaming import ROW_CHUNK_SIZE
from covidjax.heads import HEADS, HeadConfig, HeadState
from covidjax.heads.interface import FitResult, HostOrDeviceArray, Rows
from covidjax.heads.readout import pack_weighted_groups


def fit_folds(
    head_name: str, key: Array, rows: Rows[HostOrDeviceArray], config: HeadConfig, masks: np.ndarray
) -> Iterator[HeadState]:
    """Yield the fitted state of each fold.

    An accelerator fits the folds as one batch. They run sequentially where a single fit already
    uses all of the hardware: on a CPU, and when the rows are sharded across several devices.

    Args:
        head_name: A key of ``HEADS``.
        key: The PRNG key, the same for every fold.
        rows: The rows of all folds.
        config: The head's settings.
        masks: Each fold's training mask, shape (folds, rows).
    """
    head = HEADS[head_name]
    fold_weights = rows.weights * masks
    assert head.fit is not None
    is_sharded = jax.local_device_count() > 1 and masks.shape[1] > ROW_CHUNK_SIZE
    if resolve_implementation() == "cpu" or is_sharded:
        features, targets, _, groups, validation = rows
        for weights in fold_weights:
            yield head.fit(key, features, targets, weights, config, groups, validation)
        return
    if head.family:
        rows = rows._replace(groups=pack_weighted_groups(rows.groups, rows.weights))
    dtypes = head.list_dtypes(config, rows.features.shape[1])
    results = map_items_with_escalation(
        _fit_fold, dtypes, fold_weights, key, rows, config, head_name=head_name
    )
    for index in range(len(masks)):
        yield jax.tree.map(lambda array, index=index: np.array(array[index]), results.state)


def _fit_fold(
    weights: Array,
    key: Array,
    rows: Rows[Array],
    config: HeadConfig,
    *,
    head_name: str,
    dtype: DTypeLike,
) -> tuple[FitResult[HeadState], Array]:
    """Return the result of ``Head.try_fit`` with one fold's row ``weights``, shape (rows,)."""
    return HEADS[head_name].try_fit(key, rows._replace(weights=weights), config, dtype)
