"""Batched execution of independent items, such as ensemble members, seeds and folds.

An accelerator processes as many items in parallel as fit in its memory. A CPU is fastest on one
item at a time: the item's arrays stay in cache, and its loops exit as soon as it has converged.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import Mesh

from covidjax.core import devices
from covidjax.core.implementation import (
    dispatch_by_platform,
    resolve_implementation,
    use_implementation,
)
from covidjax.core.threads import limit_blas_threads, map_items_in_threads

# Pytrees of arrays. A batch has the type of one item, with an extra leading axis on each leaf.
Item = TypeVar("Item")
Result = TypeVar("Result")
# Keyword arguments as (name, value) pairs, which are hashable and so can be static under jit.
StaticKwargs = tuple[tuple[str, object], ...]

# The memory budget for an item, in multiples of its largest intermediate array.
PEAK_MEMORY_FACTOR = 12


def is_traced(*trees: object) -> bool:
    """Return whether any leaf of ``trees`` is a tracer of ``jit``, ``vmap`` or the like."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def map_batched_items(function: Callable[[Item], Result], items: Item) -> Result:
    """Map over the leading axis of ``items`` inside a trace: a loop on a CPU, else ``vmap``."""
    return dispatch_by_platform(
        items, cpu=partial(jax.lax.map, function), plain=partial(_vmap_item_chunks, function)
    )


def _vmap_item_chunks(function: Callable[[Item], Result], items: Item) -> Result:
    """Apply ``vmap(function)`` to the fewest equal chunks of ``items`` that fit device memory."""
    function = jax.jit(function)  # make_jaxpr and vmap then share one trace
    item_count = _count_items(items)
    jaxpr = jax.make_jaxpr(function)(_index_items(items, 0)).jaxpr
    item_bytes = PEAK_MEMORY_FACTOR * _find_largest_array_bytes(jaxpr)
    max_chunk_size = max(devices.get_memory_limit() // item_bytes, 1)
    chunk_count = math.ceil(item_count / max_chunk_size)
    if chunk_count == 1:
        return jax.vmap(function)(items)
    # Repeating items to fill the last chunk avoids compiling a second shape.
    chunk_size = math.ceil(item_count / chunk_count)
    indices = np.resize(np.arange(item_count, dtype=np.int32), (chunk_count, chunk_size))
    results = jax.lax.map(lambda chunk: jax.vmap(function)(_index_items(items, chunk)), indices)
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2)[:item_count], results)


def _find_largest_array_bytes(jaxpr: Jaxpr) -> int:
    """Return the size of the largest array that ``jaxpr`` or a nested jaxpr computes."""
    byte_counts = [1]
    for equation in jaxpr.eqns:
        outputs = (variable.aval for variable in equation.outvars)
        arrays = [output for output in outputs if isinstance(output, jax.core.ShapedArray)]
        byte_counts += [array.size * array.dtype.itemsize for array in arrays]
        byte_counts += map(_find_largest_array_bytes, jaxprs_in_params(equation.params))
    return max(byte_counts)


def map_under_vmap(
    function: Callable[..., Result],
    scope: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> Callable[..., Result]:
    """Wrap ``function`` so that a caller's ``vmap`` of it runs as ``map_batched_items``.

    Args:
        function: Takes positional pytrees, and must not close over a tracer.
        scope: Creates a context that must be active while ``function`` is traced or batched.
    """

    def call_function_in_scope(*arguments: object) -> Result:
        with scope():
            return function(*arguments)

    def apply_batching_rule(
        _axis_size: int, in_batched: list[object], *arguments: object
    ) -> tuple[Result, object]:
        def map_batch_items(*arguments: object) -> Result:
            leaves, structure = jax.tree.flatten(arguments)
            is_batched = jax.tree.leaves(in_batched)

            def call_item_function(item_leaves: dict[int, Array]) -> Result:
                merged_leaves = (item_leaves.get(index, leaf) for index, leaf in enumerate(leaves))
                return function(*jax.tree.unflatten(structure, merged_leaves))

            batched_leaves = dict(itertools.compress(enumerate(leaves), is_batched))
            return map_batched_items(call_item_function, batched_leaves)

        results = map_under_vmap(map_batch_items, scope)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    batchable_function = jax.custom_batching.custom_vmap(call_function_in_scope)
    batchable_function.def_vmap(apply_batching_rule)

    def dispatch_call(*arguments: object) -> Result:
        if is_traced(arguments):
            return batchable_function(*arguments)
        return call_function_in_scope(*arguments)

    return dispatch_call


def map_items(
    function: Callable[..., Result],
    items: object,
    *shared_args: object,
    mesh: Mesh | None = None,
    **static_kwargs: object,
) -> Result:
    """Compile and run ``vmap(lambda item: function(item, *shared_args, **static_kwargs))(items)``.

    Args:
        function: Computes the result for one item.
        items: A pytree whose leaves have shape (item_count, ...).
        *shared_args: Pytrees that are passed unchanged for each item.
        mesh: Outside a trace, the devices that the items are sharded over; by default all local
            ones. A single CPU device uses a thread pool instead.
        **static_kwargs: Hashable compile-time constants.

    Returns:
        A pytree whose leaves have shape (item_count, ...). Outside a trace they are NumPy arrays.
    """
    kwargs = tuple(static_kwargs.items())
    if is_traced(items, shared_args):
        return map_under_vmap(partial(_map_items_on_device, function, kwargs))(items, shared_args)
    mesh = mesh or devices.get_local_mesh()
    item_count = _count_items(items)
    items = jax.device_get(items)
    shared_args = devices.replicate_tree(shared_args, mesh)
    implementation = resolve_implementation(mesh.devices[0].platform)
    with use_implementation(implementation), limit_blas_threads():
        if implementation == "cpu" and mesh.size == 1:
            # XLA would run the loop over items on one core.
            def run_item(index: int) -> Result:
                item = _index_items(items, index)
                return jax.device_get(_call_function(function, kwargs, item, shared_args))

            return _stack_results(map_items_in_threads(run_item, range(item_count)), item_count)
        padded_count = math.ceil(item_count / mesh.size) * mesh.size
        padded_items = _index_items(items, np.resize(np.arange(item_count), padded_count))
        results = _map_items_on_mesh(mesh, function, kwargs, padded_items, shared_args)
        return _index_items(jax.device_get(results), slice(item_count))


@partial(jax.jit, static_argnums=(0, 1))
def _call_function(
    function: Callable[..., Result],
    kwargs: StaticKwargs,
    item: object,
    shared_args: tuple[object, ...],
) -> Result:
    return function(item, *shared_args, **dict(kwargs))


@partial(jax.jit, static_argnums=(0, 1))
def _map_items_on_device(
    function: Callable[..., Result],
    kwargs: StaticKwargs,
    items: object,
    shared_args: tuple[object, ...],
) -> Result:
    return map_batched_items(
        lambda item: _call_function(function, kwargs, item, shared_args), items
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _map_items_on_mesh(
    mesh: Mesh,
    function: Callable[..., Result],
    kwargs: StaticKwargs,
    items: object,
    shared_args: tuple[object, ...],
) -> Result:
    map_on_shard = partial(_map_items_on_device, function, kwargs)
    return devices.shard_over_batch(mesh, map_on_shard)(items, shared_args)


def _count_items(items: object) -> int:
    return len(jax.tree.leaves(items)[0])


def _index_items(items: Item, index: int | slice | np.ndarray | Array) -> Item:
    return jax.tree.map(lambda array: array[index], items)


def _stack_results(results: Iterator[Result], item_count: int) -> Result:
    """Copy ``results`` into preallocated arrays one by one, to avoid doubling peak memory."""
    first_result = next(results)
    stacked = jax.tree.map(
        lambda array: np.empty((item_count, *array.shape), array.dtype), first_result
    )
    for index, result in enumerate(itertools.chain([first_result], results)):
        for buffer, array in zip(jax.tree.leaves(stacked), jax.tree.leaves(result), strict=True):
            buffer[index] = array
    return stacked
