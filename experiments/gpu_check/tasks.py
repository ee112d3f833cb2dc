"""The list of checks and timings, and their grouping into processes."""

import itertools
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median

import jax

from covidjax.backbones import BACKBONES
from covidjax.heads import HEADS
from experiments.benchmark import networks
from experiments.benchmark.timing import Accuracy, Job, JobFactory
from experiments.benchmark.workload import Inputs
from experiments.gpu_check import commands, parity, solvers
from experiments.gpu_check.scheduler import NamedResult, Result, Task

CHECKS_PER_PROCESS = 7
MAX_REPEAT_COUNT = 7
MAX_REPEAT_SECONDS = 2.0  # no repeat starts after this, so a slow job is timed once


def list_timing_groups(is_small: bool) -> list[dict[str, JobFactory]]:
    """Return the timing jobs, in one group per process.

    The solver jobs share two processes, because they need much device memory.
    """
    seed_counts = (2,) if is_small else (10, 100)
    bddln_seed_counts = seed_counts if is_small else (*seed_counts, 1000)
    image_count = 8 if is_small else 1024
    fixed_penalty_jobs: dict[str, JobFactory] = {"time/ccbls-grid": solvers.make_ccbls_job}
    other_jobs: dict[str, JobFactory] = {
        f"time/bddln-{seed_count}": partial(solvers.make_bddln_job, seed_count)
        for seed_count in bddln_seed_counts
    }
    for kind, seed_count in itertools.product(("elm", "rvfl"), seed_counts):
        make_job = partial(solvers.make_single_layer_job, kind, seed_count)
        fixed_penalty_jobs[f"time/{kind}-{seed_count}"] = partial(make_job, is_leave_out=False)
        other_jobs[f"time/{kind}-leave-out-{seed_count}"] = partial(make_job, is_leave_out=True)
    groups = [fixed_penalty_jobs, other_jobs]
    for name in ("mdabn", "dinov2", "resnet18"):
        groups.append({f"time/{name}-training": partial(networks.make_training_job, name)})
        groups.append(
            {f"time/{name}-inference": partial(networks.make_inference_job, name, image_count)}
        )
    groups.append({"time/evaluate": partial(commands.make_evaluate_job, 24 if is_small else 2000)})
    return groups


def list_tasks(is_selected: Callable[[str], bool], is_small: bool) -> dict[str, Task]:
    """Return the selected tasks, each keyed by the space-separated names of its results."""
    tasks: dict[str, Task] = {}
    for name in filter(is_selected, ("commands/fusion", "commands/trained")):
        tasks[name] = partial(commands.check_commands, name, is_small)
    head_checks = [f"head/{name}" for name in [*HEADS, *parity.FIXED_PENALTIES]]
    backbone_checks = [f"backbone/{name}" for name in BACKBONES]
    parity_checks = list(filter(is_selected, head_checks + backbone_checks))
    process_count = math.ceil(len(parity_checks) / CHECKS_PER_PROCESS)
    for process_index in range(process_count):
        names = parity_checks[process_index::process_count]
        tasks[" ".join(names)] = partial(parity.run_checks, names, is_small)
    for group in list_timing_groups(is_small):
        if factories := {name: make_job for name, make_job in group.items() if is_selected(name)}:
            tasks[" ".join(factories)] = partial(run_timings, factories)
    return tasks


def assign_task_errors(results: Iterable[NamedResult]) -> Iterator[NamedResult]:
    """Give a stopped task's error to its unfinished checks, or to the task if there are none."""
    finished_names: set[str] = set()
    for task_name, result in results:
        names = [name for name in task_name.split() if name not in finished_names]
        finished_names.update(names)
        yield from ((name, result) for name in names or [task_name])


def run_timings(factories: Mapping[str, JobFactory]) -> Iterator[NamedResult | None]:
    """Warm up each job in the scheduler's shared phase, then time it in the exclusive phase."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        warm_jobs = {}
        for name, make_job in factories.items():
            try:
                job = make_job(Inputs(Path(scratch_directory)))
                first_call_seconds = {} if job.is_subprocess else _time_implementations(job)[0]
                warm_jobs[name] = job, first_call_seconds
                if job.baselines:
                    _release_torch_memory()
            except Exception:
                yield name, {"error": traceback.format_exc()}
        yield None  # waits for the exclusive phase
        for name, (job, first_call_seconds) in warm_jobs.items():
            try:
                yield name, _time_job(job) | {"first_call_seconds": first_call_seconds}
            except Exception:
                yield name, {"error": traceback.format_exc()}


def _release_torch_memory() -> None:
    """Free PyTorch's cached GPU memory. Raises if only one of PyTorch and JAX uses a GPU."""
    import torch

    if torch.cuda.is_available() != (jax.default_backend() == "gpu"):
        raise RuntimeError(
            f"JAX's backend is {jax.default_backend()!r}, but torch.cuda.is_available() is "
            f"{torch.cuda.is_available()}. Install builds of both for the same device."
        )
    torch.cuda.empty_cache()


def _time_job(job: Job) -> Result:
    """Return the median times of interleaved calls, and the speed-up over the fastest baseline.

    The calls run in the thread of the warm-up, because cuDNN caches its plans per thread.
    """
    start_time = time.perf_counter()
    repeats: list[dict[str, float]] = []
    while len(repeats) < MAX_REPEAT_COUNT and time.perf_counter() - start_time < MAX_REPEAT_SECONDS:
        seconds, accuracies = _time_implementations(job)
        repeats.append(seconds)
    medians = {name: median(repeat[name] for repeat in repeats) for name in repeats[0]}
    [variant] = job.variants
    speedup = None
    if job.baselines:
        speedup = min(medians[baseline] for baseline in job.baselines) / medians[variant]
    return {
        "title": job.title,
        "unit": job.unit,
        "turns": len(repeats),
        "milliseconds": {name: 1e3 * value / job.unit_count for name, value in medians.items()},
        "accuracy": accuracies,
        "speed_up": speedup,
    }


def _time_implementations(job: Job) -> tuple[dict[str, float], dict[str, float]]:
    """Call each implementation once, and return the seconds and any accuracies, by name."""
    seconds: dict[str, float] = {}
    accuracies: dict[str, float] = {}
    for name, implementation in {**job.variants, **job.baselines}.items():
        start_time = time.perf_counter()
        result = jax.block_until_ready(implementation())
        seconds[name] = time.perf_counter() - start_time
        if isinstance(result, Accuracy):
            accuracies[name] = result
    return seconds, accuracies
