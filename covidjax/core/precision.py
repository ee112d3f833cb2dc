"""Scoped float64 for the solvers, without changing JAX's global configuration."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from covidjax.core.batching import is_traced, map_items, map_under_vmap
from covidjax.core.devices import get_solver_mesh, run_on_float64_device
from covidjax.errors import InputError

Result = TypeVar("Result")  # a pytree of arrays
Arguments = tuple[object, ...]  # positional pytrees


def jit_with_x64(function: Callable[..., object]) -> Callable[..., Any]:
    """Compile a ``function`` that may use float64 internally, but takes and returns 32-bit arrays.

    A caller's ``vmap`` is applied inside the float64 scope, as JAX would otherwise truncate to
    float32. The arguments must be positional pytrees.
    """
    scoped_function = map_under_vmap(function, scope=functools.partial(jax.enable_x64, True))
    return run_on_float64_device(jax.jit(functools.wraps(function)(scoped_function)))


def jit_differentiable_with_x64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compile ``function`` like ``jit_with_x64``, with a gradient for its last argument."""
    compiled_function = jit_with_x64(function)

    @jit_with_x64
    def compute_vjp(arguments: Arguments, cotangent: Array) -> Array:
        _, pullback = jax.vjp(functools.partial(function, *arguments[:-1]), arguments[-1])
        return pullback(cotangent)[0]

    @jax.custom_vjp
    def compute_output(constants: Arguments, inputs: Array) -> Array:
        return compiled_function(*constants, inputs)

    def run_forward_pass(constants: Arguments, inputs: Array) -> tuple[Array, Arguments]:
        return compiled_function(*constants, inputs), (*constants, inputs)

    def run_backward_pass(arguments: Arguments, cotangent: Array) -> tuple[None, Array]:
        return None, compute_vjp(arguments, cotangent)

    compute_output.defvjp(run_forward_pass, run_backward_pass)
    return run_on_float64_device(
        jax.jit(lambda *arguments: compute_output(arguments[:-1], arguments[-1]))
    )


def map_items_with_escalation(
    function: Callable[..., tuple[Result, Array]],
    dtypes: Sequence[DTypeLike],
    items: object,
    *shared_args: object,
    **static_kwargs: object,
) -> Result:
    """Run ``map_items`` in each of ``dtypes`` in turn, on the items that have not yet converged.

    Args:
        function: As for ``map_items``, but it also takes the keyword ``dtype``, and returns its
            result and a convergence flag.
        dtypes: The floating-point types to try, from the narrowest to the widest.
        items: A pytree whose leaves have shape (item_count, ...).
        *shared_args: Pytrees that are passed unchanged for each item.
        **static_kwargs: Hashable compile-time constants.

    Returns:
        The results, as a pytree whose leaves have shape (item_count, ...).

    Raises:
        InputError: If an item does not converge in the last of ``dtypes``.
    """
    dtype, *wider_dtypes = dtypes
    mesh = get_solver_mesh(dtype)
    results, converged = map_items(
        function, items, *shared_args, mesh=mesh, dtype=dtype, **static_kwargs
    )
    if converged.all():
        return results
    if not wider_dtypes:
        check_convergence(converged)
    failed_items = jax.tree.map(lambda array: array[~converged], items)
    retried = map_items_with_escalation(
        function, wider_dtypes, failed_items, *shared_args, **static_kwargs
    )
    results = jax.tree.map(np.array, results)  # the originals may be read-only
    for array, update in zip(jax.tree.leaves(results), jax.tree.leaves(retried), strict=True):
        array[~converged] = update
    return results


def check_convergence(converged: Array | np.ndarray) -> None:
    """Raise ``InputError`` if any of ``converged`` is false. Traced flags cannot be checked."""
    if not is_traced(converged) and not converged.all():
        raise InputError(
            f"{np.count_nonzero(~converged)} of {converged.size} fits have no finite solution. "
            "Check that features, targets and weights are finite, and that each fold has rows of "
            "positive weight."
        )


def to_float32(array: Array) -> Array:
    """Round to float32 explicitly, as XLA may elide a plain cast whose result is widened again."""
    return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=23).astype(jnp.float32)


def split_float64(array: Array) -> Array:
    """Return the float32 high and low parts of a float64 ``array``, stacked on a new first axis.

    The pair preserves 48 significant bits, and is valid outside a float64 scope.
    """
    high = to_float32(array)
    return jnp.stack([high, to_float32(array - high)])


def join_float64(pair: Array) -> Array:
    """Return the float64 array that ``split_float64`` encoded as ``pair``."""
    return pair[0].astype(jnp.float64) + pair[1]
