"""Batched execution: CPU threads, accelerator chunks, and the retry of failed items."""

import os
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covidjax
from covidjax.core import devices, threads
from covidjax.core.batching import PEAK_MEMORY_FACTOR, map_batched_items, map_items
from covidjax.core.implementation import get_implementation
from covidjax.core.precision import jit_with_x64, map_items_with_escalation
from covidjax.core.retry import MIN_CHUNK_SIZE, retry_failed_items
from covidjax.core.threads import map_items_in_threads


def scale_item(item, factors):
    return {"rows": item["rows"] * factors, "index": item["index"]}


def make_batch(item_count):
    rows = np.random.default_rng(item_count).random((item_count, 3), np.float32)
    return {"rows": rows, "index": np.arange(item_count, dtype=np.int32)}


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("item_count", [1, 2, 3, 8, 9, 101])
def test_map_items_preserves_item_count_and_order(item_count):
    batch = make_batch(item_count)
    factors = np.float32([1, 2, 4])
    chex.assert_trees_all_equal(map_items(scale_item, batch, factors), scale_item(batch, factors))


def test_map_items_traces_once_for_all_batch_sizes():
    traces = []

    def record_trace(item):
        traces.append(item)
        return scale_item(item, 2)

    for item_count in (101, 102, 150):
        assert len(map_items(record_trace, make_batch(item_count))["rows"]) == item_count
    assert len(traces) == 1


@pytest.mark.parametrize(("capacity", "chunk_size"), [(100, 10), (4, 4), (7, 5), (0.1, 1)])
def test_map_batched_sizes_chunks_to_device_memory(monkeypatch, capacity, chunk_size):
    item_bytes = PEAK_MEMORY_FACTOR * 4 * 31**2
    monkeypatch.setattr(devices, "get_memory_limit", lambda: int(capacity * item_bytes))
    vectors = np.random.default_rng(0).random((10, 31), np.float32)

    @jax.jit
    def compute_outer_maxima(vectors):
        return map_batched_items(lambda vector: jnp.outer(vector, vector).max(axis=0), vectors)

    expected = vectors * vectors.max(axis=1)[:, None]
    with covidjax.use_implementation("plain"):
        assert f"tensor<{chunk_size}x31x31xf32>" in compute_outer_maxima.lower(vectors).as_text()
        np.testing.assert_allclose(compute_outer_maxima(vectors), expected, rtol=1e-6)


@pytest.mark.usefixtures("implementation")
def test_jit_with_x64_preserves_float64_under_nested_vmap():
    @jit_with_x64
    def add_and_subtract_offset(small, large):
        return ((small.astype(jnp.float64) + large) - large).astype(jnp.float32)

    small = np.float32([1, 2, 3])
    large = np.float32([2**30, 2**31])
    nested_vmap = jax.jit(jax.vmap(jax.vmap(add_and_subtract_offset, (0, None)), (None, 0)))
    np.testing.assert_array_equal(nested_vmap(small, large), [small, small])


@pytest.mark.parametrize(
    "failed_indices", [[], [(1, 2)], [(0, 0), (3, 9), (2, 4)], np.ndindex(4, 10)]
)
def test_fallback_runs_only_on_failed_items(failed_indices):
    failed_indices = set(failed_indices)
    retried_indices = []

    def encode_and_record_index(row, column):
        jax.debug.callback(
            lambda *index: retried_indices.append(tuple(map(int, index))), row, column
        )
        return 100 * row + column

    def retry_item(row, column, succeeded):
        return retry_failed_items(encode_and_record_index, jnp.int32(-1), succeeded, row, column)

    rows, columns = np.indices((4, 10))
    succeeded = np.reshape([index not in failed_indices for index in np.ndindex(4, 10)], (4, 10))
    nested_vmap = jax.jit(jax.vmap(jax.vmap(retry_item, (None, 0, 0)), (0, None, 0)))
    actual = nested_vmap(np.arange(4), np.arange(10), succeeded)
    np.testing.assert_array_equal(actual, np.where(succeeded, -1, 100 * rows + columns))
    jax.effects_barrier()
    assert set(retried_indices) == failed_indices
    assert len(retried_indices) < len(failed_indices) + MIN_CHUNK_SIZE


def get_dtype_size(min_bytes, dtype):
    """Return the byte size of ``dtype``, and report convergence if it is at least ``min_bytes``."""
    return jnp.int32(np.dtype(dtype).itemsize), np.dtype(dtype).itemsize >= min_bytes


@pytest.mark.usefixtures("implementation")
def test_escalation_retries_failed_items_then_raises():
    dtypes = jnp.float32, jnp.float64
    sizes = map_items_with_escalation(get_dtype_size, dtypes, np.array([4, 8, 1, 8]))
    assert sizes.tolist() == [4, 8, 4, 8]
    with pytest.raises(covidjax.InputError, match="no finite solution"):
        map_items_with_escalation(get_dtype_size, dtypes, np.array([4, 16]))


def test_implementation_propagates_to_worker_threads():
    with covidjax.use_implementation("plain"):
        assert set(map_items_in_threads(lambda _: get_implementation(), range(5))) == {"plain"}


def test_use_implementation_rejects_unknown_name():
    with pytest.raises(covidjax.InputError, match=r"implementation must be one of .* got 'gpu'"):
        covidjax.use_implementation("gpu")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_count_cores_respects_cpu_affinity():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from covidjax.core.threads import count_cores; print(count_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"


@pytest.mark.parametrize(
    ("core_count", "outer_count", "max_threads", "expected_count"),
    [(1, 1, None, 2), (63, 1, None, 64), (63, 64, None, 64), (63, 16, 8, 64)],
)
def test_nested_thread_pools_share_all_cores(
    monkeypatch, core_count, outer_count, max_threads, expected_count
):
    monkeypatch.setattr(threads, "count_cores", lambda: core_count)
    barrier = threading.Barrier(expected_count, timeout=60)  # breaks if there are fewer threads
    running, running_counts = set(), []

    def wait_for_other_threads(_):
        running.add(threading.get_ident())
        running_counts.append(len(running))
        barrier.wait()
        running.remove(threading.get_ident())

    def run_inner_pool(_):
        return list(map_items_in_threads(wait_for_other_threads, range(128)))

    list(map_items_in_threads(run_inner_pool, range(outer_count), max_threads))
    assert max(running_counts) == expected_count
