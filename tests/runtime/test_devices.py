"""Multi-device and multi-host runs match single-device results."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import covidjax

pytestmark = pytest.mark.slow

HOST_PROGRAM = """
import os, pathlib, sys
from covidjax import cli
from covidjax.training import backbone_trainer

def log_opened_png(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".png"):
        os.write(1, f"opened {pathlib.Path(arguments[0]).name}\\n".encode())

sys.addaudithook(log_opened_png)
if os.environ["SHOULD_CRASH"] == "1":
    backbone_trainer.ClassificationTask.compute_validation_metrics = lambda *_: os._exit(9)
cli.main()
"""
TRAIN_OPTIONS = {"features": "bddln-mini", "head": "ridge", "epochs": 1}


@pytest.fixture(autouse=True)
def _force_cpu_platform(monkeypatch):
    """Simulate the devices and hosts on the CPU, even if a GPU is available."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def test_four_devices_match_single_device(phantoms, tmp_path):
    def run_on_devices(device_count):
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": str(device_count),
            "COVIDJAX_CACHE": str(tmp_path / str(device_count)),
        }
        program = Path(__file__).with_name("on_devices.py")
        output_path = tmp_path / f"{device_count}.npz"
        command = [sys.executable, program, phantoms, output_path]
        subprocess.run(command, check=True, env=environment)
        return np.load(output_path)

    expected = run_on_devices(1)
    actual = run_on_devices(4)
    assert actual["device_count"] == 4
    assert actual["weight_device_count"] == 4
    assert actual["solver_device_count"] == 4
    assert actual["fallback_device_id"] == 3
    assert actual["float32_solver_device_count"] == 4
    for name in ("losses", "features", "merged_qr_factors", "summed_gram_matrices", "sweep"):
        # In training, rounding flips some maxima and ReLUs, which moves features by about 1e-3.
        tolerance = 5e-3 if name == "features" else 1e-3
        np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, err_msg=name)


@pytest.fixture
def run_on_two_hosts(tmp_path):
    def run_command(*arguments, crashing_rank=None):
        """Return the two hosts' exit codes, standard outputs and standard errors."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        directories = [tmp_path / "host0", tmp_path / "host1"]
        processes = []
        for rank, directory in enumerate(directories):
            directory.mkdir(exist_ok=True)
            environment = os.environ | {
                "COVIDJAX_CACHE": str(directory / "cache"),
                "SHOULD_CRASH": "1" if rank == crashing_rank else "0",
                "JAX_COORDINATOR_BIND_ADDRESS": address,
            }
            host_options = "--coordinator", address, "--hosts", 2, "--rank", rank
            command = [sys.executable, "-c", HOST_PROGRAM, *map(str, host_options + arguments)]
            with (directory / "out").open("w") as stdout, (directory / "err").open("w") as stderr:
                process = subprocess.Popen(
                    command, stdout=stdout, stderr=stderr, cwd=directory, env=environment
                )
                processes.append(process)
        try:
            exit_codes = [process.wait(timeout=140) for process in processes]
        finally:
            for process in processes:
                process.kill()
        outputs = [(directory / "out").read_text() for directory in directories]
        errors = [(directory / "err").read_text() for directory in directories]
        return exit_codes, outputs, errors

    return run_command


def make_train_arguments(data_path):
    options = [f"--{name}={value}" for name, value in TRAIN_OPTIONS.items()]
    return "train", data_path, *options, "--out", "model"


def parse_opened_files(output):
    return {line for line in output.splitlines() if line.startswith("opened")}


def test_two_hosts_shard_scans_and_match_single_host(run_on_two_hosts, phantoms, tmp_path):
    exit_codes, outputs, errors = run_on_two_hosts(*make_train_arguments(phantoms))
    assert exit_codes == [0, 0], errors
    first_shard, second_shard = map(parse_opened_files, outputs)
    data = covidjax.load_dataset(phantoms)
    assert min(len(first_shard), len(second_shard)) > 30
    scan_count = (~data.in_split("test")).sum()
    assert len(first_shard | second_shard) == len(first_shard) + len(second_shard) == scan_count
    assert not (tmp_path / "host1/model").exists()
    model_path = tmp_path / "host0/model"
    distributed_model = covidjax.load_model(model_path)
    single_host_model = covidjax.train(data, **TRAIN_OPTIONS)
    expected = single_host_model.predict(data)["p_COVID"]
    np.testing.assert_allclose(distributed_model.predict(data)["p_COVID"], expected, atol=0.02)

    exit_codes, _, errors = run_on_two_hosts(
        "evaluate", phantoms, "--model", model_path, "--out", "report"
    )
    assert exit_codes == [0, 0], errors
    table = pd.read_csv(tmp_path / "host0/report/predictions.csv")
    test_predictions = distributed_model.predict(data)[data.in_split("test")]
    np.testing.assert_allclose(table["p_COVID"], test_predictions["p_COVID"], atol=1e-5)
    assert not (tmp_path / "host1/report").exists()


def test_host_crash_stops_other_host_without_output(run_on_two_hosts, phantoms, tmp_path):
    exit_codes, _, errors = run_on_two_hosts(*make_train_arguments(phantoms), crashing_rank=1)
    assert exit_codes[0] != 0
    assert exit_codes[1] == 9
    assert "Another host has stopped" in errors[0]
    assert sorted(path.name for path in (tmp_path / "host0").iterdir()) == ["cache", "err", "out"]
