"""Padding of row counts to a few bucket sizes, so that similar inputs share a compilation."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

Tree = TypeVar("Tree")  # a pytree of arrays

MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 1024


def get_padded_length(row_count: int, parts: int = 8) -> int:
    """Round ``row_count`` up to a bucket size.

    Below 1024 the buckets are multiples of 64. From there on, each interval between powers of two
    has ``parts`` buckets, so padding adds at most ``row_count / parts`` rows.

    >>> [get_padded_length(row_count) for row_count in (5, 897, 899, 902)]
    [64, 960, 960, 960]
    """
    step = 64 if row_count < 1024 else (1 << row_count.bit_length()) // (2 * parts)
    return math.ceil(row_count / step) * step


def pad_rows(tree: Tree, length: int) -> Tree:
    """Zero-pad each array to ``length`` rows. Heads ignore the padding, as its weight is zero."""

    def pad_array(array: np.ndarray) -> np.ndarray:
        zeros = np.zeros((length - len(array), *array.shape[1:]), array.dtype)
        return np.concatenate([array, zeros]) if len(zeros) else array

    return jax.tree.map(pad_array, tree)


def map_rows(
    function: Callable[[Tree, np.ndarray], ArrayLike],
    state: Tree,
    rows: np.ndarray,
    batch_size: int | None = None,
) -> np.ndarray:
    """Return ``function(state, rows)``, in padded batches to limit memory and recompilation.

    The default ``batch_size`` suits feature vectors, and depends on the number of rows.
    """
    next_power_of_two = 1 << (len(rows) - 1).bit_length()
    batch_size = batch_size or min(max(MIN_BATCH_SIZE, next_power_of_two), MAX_BATCH_SIZE)
    state = jax.device_put(state)
    outputs = []
    for start in range(0, len(rows), batch_size):
        batch = pad_rows(rows[start : start + batch_size], batch_size)
        outputs.append(np.asarray(function(state, batch)))
    return np.concatenate(outputs)[: len(rows)]
