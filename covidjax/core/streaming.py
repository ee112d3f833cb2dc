"""Chunked reductions over rows, so that no array of size rows × nodes is materialized."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from covidjax.core.devices import shard_over_batch

Tree = TypeVar("Tree")  # a pytree of arrays

ROW_CHUNK_SIZE = 4096


def add_trees(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)


def reduce_rows(
    accumulate: Callable[..., Tree],
    initial: Tree,
    weights: Array,
    *arrays: Array | np.ndarray,
    max_chunk_size: int = ROW_CHUNK_SIZE,
    mesh: Mesh | None = None,
    merge: Callable[[Tree, Tree], Tree] = add_trees,
) -> Tree:
    """Run ``total = accumulate(total, weights, *arrays)`` over chunks of rows.

    The last chunk overlaps the previous one, with weight 0 on the repeated rows.

    Args:
        accumulate: Adds one chunk to the total. It must ignore rows of weight 0.
        initial: The initial total.
        weights: Shape (rows,).
        *arrays: Each of shape (rows, ...).
        max_chunk_size: Up to this many rows are processed in one call. More are split into chunks
            of at most half this size, because the running total then takes memory too.
        mesh: If set, its devices divide the chunks, and each starts from a total of zero.
        merge: Combines two totals, to add each device's total to ``initial``.

    Returns:
        The final total, with the structure and shapes of ``initial``.
    """
    row_count = len(weights)
    device_count = mesh.size if mesh else 1
    if row_count <= max_chunk_size:
        return accumulate(initial, weights, *arrays)
    step_count = math.ceil(row_count / (math.ceil(max_chunk_size / 2) * device_count))
    chunk_size = math.ceil(row_count / (step_count * device_count))

    def accumulate_chunk(device_index: int | Array, step: Array, total: Tree) -> Tree:
        start = (step * device_count + device_index) * chunk_size
        clamped_start = jnp.minimum(start, row_count - chunk_size)
        chunk_weights, *chunk_arrays = (
            jax.lax.dynamic_slice_in_dim(array, clamped_start, chunk_size)
            for array in (weights, *arrays)
        )
        is_new_row = clamped_start + jnp.arange(chunk_size) >= start
        return accumulate(total, jnp.where(is_new_row, chunk_weights, 0), *chunk_arrays)

    if mesh is None:
        return jax.lax.fori_loop(0, step_count, partial(accumulate_chunk, 0), initial)

    def reduce_device_rows(device_indices: Array, zeros: Tree) -> Tree:
        run_step = partial(accumulate_chunk, device_indices[0])
        device_total = jax.lax.fori_loop(0, step_count, run_step, zeros)
        return jax.tree.map(lambda array: array[None], device_total)

    def merge_device_total(total: Tree, device_total: Tree) -> tuple[Tree, None]:
        return merge(total, device_total), None

    device_totals = shard_over_batch(mesh, reduce_device_rows)(
        jnp.arange(device_count), jax.tree.map(jnp.zeros_like, initial)
    )
    return jax.lax.scan(merge_device_total, initial, device_totals)[0]


def compute_column_range(
    compute_columns: Callable[[Array], Array], features: Array, weights: Array
) -> tuple[Array, Array]:
    """Return each column's minimum and maximum over the rows of positive weight.

    Args:
        compute_columns: Maps a chunk of ``features`` to values of shape (columns, chunk rows).
        features: Shape (rows, feature_count).
        weights: Shape (rows,).

    Returns:
        Two arrays of shape (columns,).
    """

    def update_bounds(
        bounds: tuple[Array, Array], chunk_weights: Array, chunk_features: Array
    ) -> tuple[Array, Array]:
        columns = compute_columns(chunk_features)
        row_mask = chunk_weights > 0
        minimum = jnp.where(row_mask, columns, jnp.inf).min(axis=1)
        maximum = jnp.where(row_mask, columns, -jnp.inf).max(axis=1)
        return jnp.minimum(bounds[0], minimum), jnp.maximum(bounds[1], maximum)

    column_spec = jax.eval_shape(compute_columns, features[:1])
    infinity = jnp.full(column_spec.shape[0], jnp.inf, column_spec.dtype)
    return reduce_rows(update_bounds, (infinity, -infinity), weights, features)
