"""A cache of ``jax.export`` programs: tracing a network is far slower than running it once."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import flax
import jax
import numpy as np

from covidjax.core.implementation import resolve_implementation, use_implementation
from covidjax.storage.cache import CacheStore, hash_values
from covidjax.storage.source_hash import hash_source

if TYPE_CHECKING:
    import chex

_trace_lock = threading.Lock()


def call_cached_export(
    function: Any,
    static_arguments: tuple[Hashable, ...],
    module_names: tuple[str, ...],
    *arrays: "chex.ArrayTree",
) -> Any:
    """Return ``function(*static_arguments, *arrays)``, reusing its trace across processes.

    Args:
        function: A jitted function.
        static_arguments: Its leading, static arguments.
        module_names: A code change in these modules, or in the module of ``function``,
            invalidates the trace.
        *arrays: Its remaining arguments. Each combination of shapes and dtypes is traced once.
    """
    leaves, tree_definition = jax.tree.flatten(arrays)
    leaf_specs = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    source_hash = hash_source(function.__module__, *module_names)
    with _trace_lock:
        context = source_hash, resolve_implementation(), jax.enable_x64.value
        program = _load_program(function, static_arguments, tree_definition, leaf_specs, *context)
    return program(*arrays)


@functools.cache
def _load_program(
    function: Any,
    static_arguments: tuple[Hashable, ...],
    tree_definition: jax.tree_util.PyTreeDef,
    leaf_specs: tuple[tuple[tuple[int, ...], np.dtype], ...],
    source_hash: str,
    implementation: str,
    is_x64_enabled: bool,
) -> Callable[..., "chex.ArrayTree"]:
    """Load the exported program from the cache, exporting ``function`` first on a cache miss.

    Args:
        function: A jitted function.
        static_arguments: Its leading, static arguments.
        tree_definition: The pytree structure of its remaining arguments.
        leaf_specs: The shape and dtype of each leaf of those arguments.
        source_hash: The hash of the traced code.
        implementation: The implementation to trace with, from ``resolve_implementation``.
        is_x64_enabled: Whether JAX's 64-bit mode is on.

    Returns:
        A jitted function of the non-static arguments.
    """
    environment = jax.__version__, flax.__version__, jax.default_backend()
    key = hash_values(function.__name__, static_arguments, tree_definition, leaf_specs)
    with CacheStore(hash_values(source_hash, environment, implementation, is_x64_enabled)) as store:
        entries = store.get_values([key])
        if not entries:
            arrays = tree_definition.unflatten(jax.ShapeDtypeStruct(*spec) for spec in leaf_specs)
            with use_implementation(implementation):
                exported = jax.export.export(function)(*static_arguments, *arrays)
                entries[key] = bytes(exported.serialize())
            store.put_values(entries)
    return jax.jit(jax.export.deserialize(bytearray(entries[key])).call)
