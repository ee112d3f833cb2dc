"""Uploads to ``covidjax serve`` on loopback. Each call starts a server, and checks every answer."""

import contextlib
import itertools
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil

import covidjax
from experiments.benchmark.timing import MEMORY_POLL_SECONDS, Job, ReportedSeconds
from experiments.benchmark.workload import Inputs

logger = logging.getLogger(__name__)

IMAGE_COUNT = 16
WARM_UP_SECONDS = 2
TIMED_SECONDS = 10
LOAD_SECONDS = 60
LOAD_CLIENT_COUNT = 8
MAX_MEMORY_GROWTH = 0.05  # from the second quarter of a load test to the last
SERVER_TOLERANCE = 1e-3
ONNX_TOLERANCE = 1e-2
BASELINE_SCRIPT = Path(__file__).with_name("onnx_server.py")


class Sample(NamedTuple):
    """A file's content, and the probabilities that ``Model.predict`` gives it."""

    content: bytes
    probabilities: np.ndarray


class Server(NamedTuple):
    url: str
    process: psutil.Process


class LoadResult(NamedTuple):
    """The answer count, the elapsed time, and the server's resident memory at regular times."""

    request_count: int
    seconds: float
    resident_bytes: list[int]


def make_upload_job(client_count: int, inputs: Inputs) -> Job:
    """Return a job in which each client uploads one PNG after another."""
    model_directory = inputs.prepare_model()
    samples = prepare_samples(model_directory, inputs.prepare_phantoms(IMAGE_COUNT))
    onnx_file = inputs.prepare_onnx_file()

    def time_server(arguments: list[object], tolerance: float) -> ReportedSeconds:
        with start_server(arguments) as server:
            result = run_load(server, samples, tolerance, client_count, TIMED_SECONDS)
        return ReportedSeconds(result.seconds / result.request_count)

    thread_counts = {"ONNX Runtime": os.cpu_count(), "ONNX Runtime, a request per core": 1}
    clients = "one client" if client_count == 1 else f"{client_count} clients at once"
    return Job(
        title=f"`serve`, PNGs of 512² from {clients}",
        variants={
            "command": partial(time_server, list_arguments(model_directory), SERVER_TOLERANCE)
        },
        baselines={
            name: partial(time_server, [BASELINE_SCRIPT, onnx_file, count], ONNX_TOLERANCE)
            for name, count in thread_counts.items()
        },
        unit_count=1,
        unit="upload",
        is_subprocess=True,
    )


def make_load_job(inputs: Inputs) -> Job:
    """Return a job that fails unless a minute's answers are right and memory stays flat."""
    model_directory = inputs.prepare_model()
    samples = prepare_samples(model_directory, inputs.prepare_phantoms(IMAGE_COUNT))

    def check_server() -> ReportedSeconds:
        with start_server(list_arguments(model_directory)) as server:
            result = run_load(server, samples, SERVER_TOLERANCE, LOAD_CLIENT_COUNT, LOAD_SECONDS)
        megabytes = [np.median(part) / 1e6 for part in np.array_split(result.resident_bytes, 4)]
        message = "%d correct answers. Median memory in each quarter: %.0f, %.0f, %.0f, %.0f MB."
        logger.info(message, result.request_count, *megabytes)
        if megabytes[3] > (1 + MAX_MEMORY_GROWTH) * megabytes[1]:
            raise RuntimeError(f"The server's memory grew by over {MAX_MEMORY_GROWTH:.0%}.")
        return ReportedSeconds(result.seconds / result.request_count)

    return Job(
        title=f"`serve`, {LOAD_CLIENT_COUNT} clients for {LOAD_SECONDS} s",
        variants={"command": check_server},
        baselines={},
        unit_count=1,
        unit="upload",
        is_subprocess=True,
        is_long_running=True,
    )


def list_arguments(model_directory: Path) -> list[object]:
    return ["-m", "covidjax", "serve", model_directory, "--port", 0]


def prepare_samples(model_directory: Path, manifest: Path) -> list[Sample]:
    data = covidjax.load_dataset(manifest)
    probabilities = covidjax.load_model(model_directory).predict(data).filter(regex="^p_")
    return list(map(Sample, map(Path.read_bytes, data.files), probabilities.to_numpy()))


@contextlib.contextmanager
def start_server(arguments: list[object]) -> Iterator[Server]:
    """Run Python with ``arguments``, and yield the URL that it prints and its process."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            assert process.stdout is not None
            if not (match := re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())):
                raise RuntimeError(f"The server did not start: {command}.")
            yield Server(match[0], psutil.Process(process.pid))
        finally:
            process.terminate()


def run_load(
    server: Server,
    samples: list[Sample],
    tolerance: float,
    client_count: int,
    seconds: float,
) -> LoadResult:
    """After a warm-up, send ``samples`` for ``seconds``. Raises on a wrong answer."""
    with (
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(client_count) as pool,
    ):

        def send_samples(first_index: int, deadline: float) -> int:
            for count in itertools.count(1):
                content, expected = samples[(first_index + count) % len(samples)]
                response = client.post("/v1/predict", files={"files": ("scan.png", content)})
                [prediction] = response.raise_for_status().json()["predictions"]
                actual = list(prediction["probabilities"].values())
                if not abs(expected - actual).max() <= tolerance:
                    raise RuntimeError(f"The probabilities must be {expected}, got {actual}.")
                if time.perf_counter() > deadline:
                    break
            return count

        def run_clients(seconds: float) -> LoadResult:
            start_time = time.perf_counter()
            futures = [
                pool.submit(send_samples, i, start_time + seconds) for i in range(client_count)
            ]
            resident_bytes = []
            while wait(futures, MEMORY_POLL_SECONDS).not_done:
                resident_bytes.append(server.process.memory_info().rss)
            elapsed_seconds = time.perf_counter() - start_time
            return LoadResult(sum(f.result() for f in futures), elapsed_seconds, resident_bytes)

        run_clients(WARM_UP_SECONDS)
        return run_clients(seconds)
