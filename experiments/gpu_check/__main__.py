"""``python -m experiments.gpu_check [PATTERN...] [--json FILE]``"""

import fnmatch
import json
import os
import time
from pathlib import Path
from typing import Annotated

import jax
import typer
from typer import Argument, Option

from covidjax import InputError
from covidjax.cli import runner
from covidjax.core.threads import count_cores
from covidjax.storage.atomic_write import check_output_file, write_file_atomically
from covidjax.training.provenance import get_library_versions
from experiments.gpu_check.scheduler import Result, run_tasks
from experiments.gpu_check.tasks import assign_task_errors, list_tasks

MAX_MEMORY_FRACTION = 0.25  # of the device's memory, for JAX in one process
BYTES_PER_PROCESS = 4 * 2**30  # the device memory that a process needs on average
DEFAULT_JSON_FILE = Path("results/gpu_check.json")


def main(
    patterns: Annotated[
        list[str] | None,
        Argument(help="Glob patterns, such as head/elm, backbone/*, commands/* or time/*."),
    ] = None,
    json_file: Annotated[
        Path, Option("--json", help="The results file, rewritten after each result.")
    ] = DEFAULT_JSON_FILE,
    timeout: Annotated[float, Option(min=1, help="Seconds until all tasks are stopped.")] = 450,
) -> None:
    """Compare the accelerator's results with the CPU's, and time it against PyTorch.

    Without an accelerator, it compares the plain and the CPU-tuned implementation on small inputs.
    """
    # The processes share the device.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(MAX_MEMORY_FRACTION)
    os.environ["JAX_TRACEBACK_FILTERING"] = "off"  # so that a traceback ends with its error
    start_time = time.monotonic()
    output_file = check_output_file(json_file, ".json")
    device = jax.devices()[0]

    def is_selected(name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])

    tasks = list_tasks(is_selected, is_small=device.platform == "cpu")
    if not tasks:
        raise InputError(f"No check matches {patterns}. See --help for examples.")
    process_count = count_cores()
    if memory_stats := device.memory_stats():
        device_bytes = memory_stats["bytes_limit"] / MAX_MEMORY_FRACTION
        process_count = min(process_count, max(int(device_bytes / BYTES_PER_PROCESS), 1))
    machine = {
        "device": device.device_kind,
        "cores": count_cores(),
        "versions": get_library_versions(),
    }
    results: dict[str, Result] = {}
    for name, result in assign_task_errors(run_tasks(tasks, process_count, timeout)):
        results[name] = result
        elapsed_seconds = round(time.monotonic() - start_time)
        print(f"{elapsed_seconds:4} s  {name}: {format_result(result)}", flush=True)
        with write_file_atomically(output_file) as staging_path:
            report = machine | {"seconds": elapsed_seconds, "results": results}
            staging_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    if failures := [name for name, result in results.items() if _is_failure(result)]:
        raise InputError(f"{len(failures)} checks failed: {', '.join(failures)}. See {json_file}.")


def _is_failure(result: Result) -> bool:
    return "error" in result or not result.get("passed", True)  # a timing has no "passed"


def format_result(result: Result) -> str:
    """Summarize an error, a check or a timing in one line."""
    if "error" in result:
        last_line = result["error"].strip().splitlines()[-1]
        return f"ERROR {last_line[:200]}"
    if "passed" in result:
        return "passed" if result["passed"] else f"FAILED {result}"
    times = ", ".join(f"{name} {value:.3g} ms" for name, value in result["milliseconds"].items())
    return f"{times}: {result['speed_up']:.2f}×" if result["speed_up"] else times


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
