"""Multi-host execution under ``jax.distributed``.

All hosts run the same program and get the same results. Each host reads its shard of the scans,
and only the primary host (process 0) writes outputs.
"""

import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from jax.experimental.multihost_utils import process_allgather

from covidjax.errors import InputError

T = TypeVar("T")

HOST_TIMEOUT_SECONDS = 20  # for another host's heartbeat and for its shutdown

# Set during run_on_primary_host, so that nested code does not wait for the other hosts.
_single_host_mode = threading.Event()


def initialize_hosts(coordinator: str | None, host_count: int | None, rank: int | None) -> None:
    """Block until all hosts have connected to ``coordinator``.

    An argument that is None is detected from Slurm, Open MPI or the TPU pod.
    """
    try:
        jax.distributed.initialize(
            coordinator,
            host_count,
            rank,
            heartbeat_timeout_seconds=HOST_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=HOST_TIMEOUT_SECONDS,
        )
    except (ValueError, IndexError) as error:
        raise InputError(
            f"Cannot connect to the other hosts ({error}). Without a cluster launcher, pass "
            "`coordinator=HOST:PORT`, `hosts` and `rank`."
        ) from error


def get_process_count() -> int:
    return 1 if _single_host_mode.is_set() else jax.process_count()


def get_process_index() -> int:
    return 0 if _single_host_mode.is_set() else jax.process_index()


def assign_hosts(paths: Iterable[object]) -> np.ndarray:
    """Return the index of the host that reads each of ``paths``.

    The index is a hash of the path, so every subset of a dataset hits the same per-host caches.
    """
    host_count = get_process_count()
    return np.array([zlib.crc32(ascii(path).encode()) % host_count for path in paths], int)


def gather_host_values(value: T) -> list[T]:
    """Return every host's ``value``, in host order.

    ``value`` may contain arrays, bytes, strings and numbers, nested in lists and in dicts with
    string keys.
    """
    if get_process_count() == 1:
        return [value]
    payload = np.frombuffer(msgpack_serialize(value), np.uint8)
    try:
        lengths = process_allgather(np.uint32(len(payload)))
        padded_length = 1 << int(lengths.max()).bit_length()  # a power of 2 limits recompilation
        payloads = process_allgather(np.pad(payload, (0, padded_length - len(payload))))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise InputError(
            f"Another host has stopped, so host {get_process_index()} is exiting. "
            f"Run the same command on all hosts to resume. {error}"
        ) from error
    return [
        msgpack_restore(padded[:length].tobytes())
        for padded, length in zip(payloads, lengths, strict=True)
    ]


def run_on_primary_host(function: Callable[[], T]) -> T:
    """Call ``function`` on the primary host only, and return its result on every host."""
    if get_process_count() == 1:
        return function()
    result: Any = None  # the other hosts' placeholder, which is discarded
    if get_process_index() == 0:
        _single_host_mode.set()
        try:
            result = function()
        finally:
            _single_host_mode.clear()
    return gather_host_values(result)[0]
