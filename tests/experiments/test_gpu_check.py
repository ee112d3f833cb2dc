"""The GPU check and its scheduler, run on the CPU with small inputs."""

import json
import os
import time
from functools import partial

import numpy as np
import pytest

from covidjax.backbones import BACKBONES
from covidjax.heads import HEADS
from experiments.gpu_check import parity
from experiments.gpu_check.scheduler import run_tasks
from experiments.gpu_check.tasks import assign_task_errors, list_tasks

pytestmark = pytest.mark.slow


def test_tasks_cover_all_heads_backbones_and_timings():
    names = set(" ".join(list_tasks(lambda name: True, is_small=False)).split())
    assert {f"head/{name}" for name in HEADS} | {f"backbone/{name}" for name in BACKBONES} < names
    assert {"time/bddln-1000", "time/rvfl-leave-out-100", "time/dinov2-training"} < names


def test_stopped_task_fails_only_its_unfinished_checks():
    passed, error = {"passed": True}, {"error": "timeout"}
    results = assign_task_errors([("a", passed), ("a b c", error)])
    assert list(results) == [("a", passed), ("b", error), ("c", error)]


def test_crash_after_the_last_check_is_reported():
    results = [("a", {"passed": True}), ("b", {"passed": True}), ("a b", {"error": "status 1"})]
    assert list(assign_task_errors(results)) == results


def test_gpu_check_writes_checks_and_timings_to_json(run_module, tmp_path):
    checks = ["head/ridge", "head/dense", "backbone/bddln-mini", "commands/fusion"]
    options = "--json", tmp_path / "check.json"
    run_module("experiments.gpu_check", *checks, "time/elm-2", *options, JAX_PLATFORMS="cpu")
    report = json.loads((tmp_path / "check.json").read_text())
    timing = report["results"].pop("time/elm-2")
    passed = {name: result["passed"] for name, result in report["results"].items()}
    assert passed == dict.fromkeys(checks, True)
    assert timing["accuracy"]["sweep"] > 0.9
    assert timing["milliseconds"]["sweep"] > 0


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_parity_check_fails_on_incorrect_device_output(monkeypatch, factor):
    run_implementation = parity._run_implementation

    def run_with_error(implementation, *arguments):
        output = run_implementation(implementation, *arguments)
        return output * factor if implementation == "plain" else output

    monkeypatch.setattr(parity, "_run_implementation", run_with_error)
    results = dict(parity.run_checks(["head/dense", "backbone/bddln-mini"], is_small=True))
    assert [result["passed"] for result in results.values()] == [False, False]


def record_intervals(name):
    """Yield the start and end times of a shared phase, then of an exclusive phase."""
    start = time.time()
    time.sleep(0.2)
    yield f"{name}/shared", {"interval": (start, time.time())}
    yield None
    start = time.time()
    time.sleep(0.2)
    yield f"{name}/exclusive", {"interval": (start, time.time())}


def test_scheduler_isolates_crashes_and_exclusive_phases():
    tasks = {"crash": partial(os._exit, 3), "raise": partial(int, "x")}
    tasks |= {name: partial(record_intervals, name) for name in "abc"}
    results = dict(run_tasks(tasks, max_processes=2, timeout=200))
    assert results.pop("crash") == {"error": "exit status 3"}
    assert "ValueError" in results.pop("raise")["error"]
    for name in ("a/exclusive", "b/exclusive", "c/exclusive"):
        start, end = results[name]["interval"]
        for other_name in results.keys() - {name}:
            other_start, other_end = results[other_name]["interval"]
            assert other_end <= start or end <= other_start


def test_hung_task_does_not_block_exclusive_phases(monkeypatch):
    monkeypatch.setattr("experiments.gpu_check.scheduler.SHARED_TIME_FRACTION", 0)
    tasks = {"hang": partial(time.sleep, 600), "a": partial(record_intervals, "a")}
    results = dict(run_tasks(tasks, max_processes=2, timeout=200))
    assert {name: list(result) for name, result in results.items()} == {
        "hang": ["error"],
        "a/shared": ["interval"],
        "a/exclusive": ["interval"],
    }


def test_scheduler_reports_timed_out_tasks():
    tasks = dict.fromkeys("ab", partial(time.sleep, 600))
    results = dict(run_tasks(tasks, max_processes=1, timeout=0.5))
    assert results == {name: {"error": "not finished within 0.5 s"} for name in "ab"}
