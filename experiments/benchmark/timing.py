"""Timing of a job's implementations, interleaved so that machine noise affects all equally."""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, TypedDict

import jax
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from experiments.benchmark.workload import Inputs

COOLDOWN_SECONDS = 0.3  # the previous call's worker threads busy-wait after it returns
MEMORY_POLL_SECONDS = 0.1

Implementation = Callable[[], object]
Implementations = Mapping[str, Implementation]


class Job(NamedTuple):
    """Several implementations of the same workload.

    Attributes:
        title: The workload's description in the results.
        variants: The covidjax implementations, by name.
        baselines: Other libraries' implementations, by name.
        unit_count: The units of work in one call. Times are reported per unit.
        unit: The unit's name, such as "image".
        is_subprocess: Whether each call starts a new process, and so needs no warm-up call.
        is_long_running: Whether to time a single call, whatever the requested repeat count.
    """

    title: str
    variants: Implementations
    baselines: Implementations
    unit_count: int
    unit: str
    is_subprocess: bool = False
    is_long_running: bool = False


JobFactory = Callable[[Inputs], Job]


class ReportedSeconds(float):
    """An implementation's return value: the time that its subprocess measured, less start-up."""


class Accuracy(float):
    """An implementation's return value: its accuracy, for jobs where speed alone would mislead."""


class Speedup(TypedDict):
    """The median, minimum and maximum over the repeats of baseline time / variant time."""

    value: float
    low: float
    high: float


class BenchmarkResult(TypedDict):
    """A job's measurements. Each dict is keyed by implementation name.

    Attributes:
        milliseconds: The median time per unit.
        compile_seconds: A variant's first call less its median; None for a subprocess.
        megabytes: The peak resident memory that the first call added.
        accuracy: The ``Accuracy`` that the first call returned, if any.
        speed_up: Keyed by variant, then by baseline.
    """

    title: str
    unit: str
    milliseconds: dict[str, float]
    compile_seconds: dict[str, float | None]
    megabytes: dict[str, float]
    accuracy: dict[str, float | None]
    speed_up: dict[str, dict[str, Speedup]]


class _Measurement(NamedTuple):
    seconds: float
    accuracy: float | None


def make_blas_baselines(name: str, baseline: Implementation) -> Implementations:
    """Return ``baseline`` on all BLAS threads and on one, which can be faster on small matrices."""

    def run_single_threaded_baseline() -> object:
        with threadpool_limits(1):
            return baseline()

    return {name: baseline, f"{name}, one thread": run_single_threaded_baseline}


def _measure_call(implementation: Implementation) -> _Measurement:
    time.sleep(COOLDOWN_SECONDS)
    start_time = time.perf_counter()
    result = jax.block_until_ready(implementation())
    seconds = result if isinstance(result, ReportedSeconds) else time.perf_counter() - start_time
    return _Measurement(seconds, result if isinstance(result, Accuracy) else None)


def _get_resident_bytes() -> int:
    """Return the resident memory of this process and its descendants."""
    root = psutil.Process()
    total_bytes = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes


def _measure_call_and_memory(implementation: Implementation) -> tuple[_Measurement, int]:
    """Return a call's measurement and the peak increase of resident memory, in bytes."""
    resident_bytes = [_get_resident_bytes()]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(_measure_call, implementation)
        while wait([future], MEMORY_POLL_SECONDS).not_done:
            resident_bytes.append(_get_resident_bytes())
    return future.result(), max(*resident_bytes, _get_resident_bytes()) - resident_bytes[0]


def run_benchmark(job: Job, repeat_count: int) -> BenchmarkResult:
    """Time each implementation of ``job``, and compare each variant with each baseline."""
    implementations = {**job.variants, **job.baselines}
    first_calls: dict[str, _Measurement] = {}
    peak_bytes: dict[str, int] = {}
    for name, implementation in implementations.items():
        first_calls[name], peak_bytes[name] = _measure_call_and_memory(implementation)
    repeats = [first_calls] if job.is_subprocess else []
    while len(repeats) < (1 if job.is_long_running else repeat_count):
        repeats.append({name: _measure_call(call) for name, call in implementations.items()})
    seconds = {name: np.array([calls[name].seconds for calls in repeats]) for name in first_calls}
    median_seconds = {name: float(np.median(values)) for name, values in seconds.items()}

    def estimate_compile_seconds(variant: str) -> float | None:
        if job.is_subprocess:
            return None
        return max(first_calls[variant].seconds - median_seconds[variant], 0)

    def compute_speedup(variant: str, baseline: str) -> Speedup:
        low, median, high = np.percentile(seconds[baseline] / seconds[variant], [0, 50, 100])
        return {"value": median, "low": low, "high": high}

    return {
        "title": job.title,
        "unit": job.unit,
        "milliseconds": {
            name: 1e3 * median / job.unit_count for name, median in median_seconds.items()
        },
        "compile_seconds": {variant: estimate_compile_seconds(variant) for variant in job.variants},
        "megabytes": {name: peak / 1e6 for name, peak in peak_bytes.items()},
        "accuracy": {name: call.accuracy for name, call in first_calls.items()},
        "speed_up": {
            variant: {baseline: compute_speedup(variant, baseline) for baseline in job.baselines}
            for variant in job.variants
        },
    }
