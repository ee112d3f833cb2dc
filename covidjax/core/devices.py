"""Device meshes and array placement. One device uses the same code path as several."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

# Pytrees of arrays.
Tree = TypeVar("Tree")
Batch = TypeVar("Batch")
Result = TypeVar("Result")

BATCH_AXIS = "batch"
SHARDED = PartitionSpec(BATCH_AXIS)
REPLICATED = PartitionSpec()
DEFAULT_MEMORY_BYTES = 2**33  # assumed for a device that reports no limit, such as a CPU


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (BATCH_AXIS,))


@functools.cache
def get_local_mesh() -> Mesh:
    return make_mesh(jax.local_devices())


def get_memory_limit() -> int:
    """Return the number of bytes that one local device can allocate."""
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return memory_stats.get("bytes_limit", DEFAULT_MEMORY_BYTES)


def lacks_float64() -> bool:
    return jax.default_backend() == "tpu"


def get_solver_mesh(dtype: DTypeLike) -> Mesh:
    """Return a mesh of the local devices, or of the host CPU if they do not support ``dtype``."""
    if dtype == np.float64 and lacks_float64():
        return make_mesh(jax.local_devices(backend="cpu")[:1])
    return get_local_mesh()


def run_on_float64_device(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a compiled ``function`` to run on the host CPU if the default device lacks float64."""

    @functools.wraps(function)
    def call_function_on_device(*arguments: object) -> Result:
        if not lacks_float64():
            return function(*arguments)
        cpu_device = get_solver_mesh(np.float64).devices[0]

        def move_leaf_to_cpu(leaf: object) -> object:
            is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
            return jax.device_put(leaf, cpu_device) if is_concrete else leaf

        with jax.default_device(cpu_device):
            return function(*jax.tree.map(move_leaf_to_cpu, arguments))

    return call_function_on_device


def replicate_tree(tree: Tree, mesh: Mesh) -> Tree:
    return jax.device_put(tree, NamedSharding(mesh, REPLICATED))


def shard_over_batch(
    mesh: Mesh, function: Callable[[Batch, Tree], Result]
) -> Callable[[Batch, Tree], Result]:
    """Wrap ``function(batch, replicated)`` to run on one shard of ``batch`` per device.

    The results are concatenated along their leading axis.
    """
    return jax.shard_map(
        function, mesh=mesh, in_specs=(SHARDED, REPLICATED), out_specs=SHARDED, check_vma=False
    )
