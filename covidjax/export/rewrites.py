"""Equivalent forms of the JAX primitives whose conversion ONNX Runtime rejects or runs slowly.

Each function takes its primitive's operands and parameters.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def _contract_as_matrices(
    left: Array, right: Array, dimension_numbers: lax.DotDimensionNumbers, **options: Any
) -> Array:
    """Return ``lax.dot_general`` as a product of matrices, with at most one batch axis.

    Other forms become ONNX's Einsum, whose weights ONNX Runtime does not pack in advance.
    """
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left_free = [axis for axis in range(left.ndim) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(right.ndim) if axis not in (*right_summed, *right_batch)]
    shape = [left.shape[axis] for axis in (*left_batch, *left_free)]
    shape += [right.shape[axis] for axis in right_free]
    left = _merge_axes(left, left_batch, left_free, left_summed)
    right = _merge_axes(right, right_batch, right_summed, right_free)
    batch_axes = tuple(range(left.ndim - 2))
    matrix_numbers = ((left.ndim - 1,), (right.ndim - 2,)), (batch_axes, batch_axes)
    dtype = options["preferred_element_type"]
    return lax.reshape(
        lax.dot_general(left, right, matrix_numbers, preferred_element_type=dtype), shape
    )


def _merge_axes(
    array: Array, batch_axes: Sequence[int], row_axes: Sequence[int], column_axes: Sequence[int]
) -> Array:
    """Return ``array`` as (batch, rows, columns), or as (rows, columns) without ``batch_axes``."""
    if row_axes and column_axes and row_axes[0] > column_axes[0]:
        # ONNX Runtime fuses a transposition of the last two axes into the product.
        return _merge_axes(array, batch_axes, column_axes, row_axes).mT
    groups = [batch_axes, row_axes, column_axes] if batch_axes else [row_axes, column_axes]
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return lax.reshape(lax.transpose(array, [*batch_axes, *row_axes, *column_axes]), shape)


def _pool_channels_separately(
    feature_maps: Array,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    **options: Any,
) -> Array:
    """Max-pool one image's NHWC ``feature_maps``. ONNX Runtime pools over at most three axes."""
    pooled = lax.reduce_window(
        lax.squeeze(feature_maps, [0]).transpose(2, 0, 1),
        -jnp.inf,
        lax.max,
        (1, *window_dimensions[1:3]),
        (1, *window_strides[1:3]),
        [(0, 0), *padding[1:3]],
    )
    return lax.expand_dims(pooled.transpose(1, 2, 0), [0])


def _subtract_by_addition(left: Array, right: Array) -> Array:
    """ONNX Runtime folds the addition of a constant into a convolution, but not a subtraction."""
    is_broadcast = jnp.ndim(left) == 4 and jnp.shape(right) == (1, 1, 1, left.shape[3])
    return lax.add(left, lax.neg(right)) if is_broadcast else lax.sub(left, right)


REWRITES: dict[str, Callable[..., Array]] = {
    "dot_general": _contract_as_matrices,
    "reduce_window_max": _pool_channels_separately,
    "sub": _subtract_by_addition,
}
