"""Run a fallback on only the failed items of a batch.

Under ``vmap``, ``lax.cond`` would run it on every item.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.batching import is_traced

Result = TypeVar("Result")  # a pytree of arrays

# Failed items are gathered into chunks of this size, or of this fraction of a larger batch.
MIN_CHUNK_SIZE = 8
CHUNK_FRACTION = 1 / 8


def retry_failed_items(
    fallback: Callable[..., Result], result: Result, succeeded: Array, *arguments: object
) -> Result:
    """Return ``result`` if ``succeeded``, else ``fallback(*arguments)``.

    Args:
        fallback: Must not close over a tracer. Outside a trace, it is compiled only if needed.
        result: The first attempt's result, with the structure that ``fallback`` returns.
        succeeded: A scalar flag for whether ``result`` is valid.
        *arguments: The pytrees to pass to ``fallback``.

    >>> values = jnp.array([4.0, -9.0])
    >>> jax.vmap(lambda x: retry_failed_items(jnp.negative, x, x > 0, x))(values).tolist()
    [4.0, 9.0]
    """
    if not is_traced(succeeded):
        return result if succeeded else fallback(*arguments)
    leaves, structure = jax.tree.flatten(arguments)

    def call_leaf_function(leaves: list[Array]) -> Result:
        return fallback(*jax.tree.unflatten(structure, leaves))

    return _retry_items(call_leaf_function, [], result, succeeded, leaves)


def _retry_items(
    fallback: Callable[[list[Array]], Result],
    batch_masks: list[list[bool]],
    result: Result,
    succeeded: Array,
    arguments: list[Array],
) -> Result:
    """Call ``_run_fallback`` with a batching rule that adds each ``vmap`` to ``batch_masks``."""
    batchable_retry = jax.custom_batching.custom_vmap(partial(_run_fallback, fallback, batch_masks))

    @batchable_retry.def_vmap
    def add_batch_axis(
        axis_size: int,
        in_batched: list[Any],
        result: Result,
        succeeded: Array,
        arguments: list[Array],
    ) -> tuple[Result, object]:
        def broadcast_leaf(array: Array, is_batched: bool) -> Array:
            return array if is_batched else jax.lax.broadcast(array, (axis_size,))

        result_mask, succeeded_mask, argument_mask = in_batched
        result, succeeded = jax.tree.map(
            broadcast_leaf, (result, succeeded), (result_mask, succeeded_mask)
        )
        result = _retry_items(fallback, [argument_mask, *batch_masks], result, succeeded, arguments)
        return result, jax.tree.map(lambda _: True, result)

    return batchable_retry(result, succeeded, arguments)


def _run_fallback(
    fallback: Callable[[list[Array]], Result],
    batch_masks: list[list[bool]],
    result: Result,
    succeeded: Array,
    arguments: list[Array],
) -> Result:
    """Recompute the failed items of ``result`` with ``fallback``, one chunk at a time.

    Args:
        fallback: Computes one item's result from that item's ``arguments``.
        batch_masks: For each enclosing ``vmap``, outermost first, which ``arguments`` it batches.
        result: A pytree whose leaves have one leading axis per ``vmap``.
        succeeded: One flag per item, with one axis per ``vmap``.
        arguments: The flattened arguments, each with the leading axes that ``batch_masks`` marks.

    Returns:
        ``result`` with the failed items replaced.
    """
    if not batch_masks:
        return jax.lax.cond(succeeded, lambda: result, lambda: fallback(arguments))
    chunk_size = min(succeeded.size, max(MIN_CHUNK_SIZE, int(CHUNK_FRACTION * succeeded.size)))

    def run_item(*coordinates: Array) -> Result:
        item_arguments = arguments
        for index, mask in zip(coordinates, batch_masks, strict=True):
            item_arguments = [
                argument[index] if is_batched else argument
                for argument, is_batched in zip(item_arguments, mask, strict=True)
            ]
        return fallback(item_arguments)

    def has_pending_items(carry: tuple[Result, Array]) -> Array:
        _, is_done = carry
        return ~is_done.all()

    def run_chunk(carry: tuple[Result, Array]) -> tuple[Result, Array]:
        result, is_done = carry
        is_pending, flat_indices = jax.lax.top_k(jnp.float32(~is_done.ravel()), chunk_size)
        # A partial chunk is padded by repeating the first failed item.
        flat_indices = jnp.where(is_pending > 0, flat_indices, flat_indices[0])
        indices = jnp.unravel_index(flat_indices, is_done.shape)
        retried = jax.vmap(run_item)(*indices)
        result = jax.tree.map(lambda array, update: array.at[indices].set(update), result, retried)
        return result, is_done.at[indices].set(True)

    return jax.lax.while_loop(has_pending_items, run_chunk, (result, succeeded))[0]
