"""End-to-end commands. Each call is a new process, so start-up, compilation and decoding count."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.features.pretrained import download_weights
from covidjax.inference.methods import BackboneSpec
from experiments.benchmark.timing import Implementations, Job
from experiments.benchmark.workload import Inputs, has_torch_baselines

# Each command's output file or directory.
OUTPUT_NAMES = {
    "train": "model",
    "predict": "p.csv",
    "evaluate": "e",
    "audit": "a",
    "embed": "f.npz",
}
RESNET_OPTIONS = ("--features", "resnet18", "--region", "image")
TORCH_SCRIPTS_MODULE = "experiments.benchmark.torch_scripts"


def run_module(module: str, *arguments: object, cwd: Path | None = None, **environment: str) -> str:
    """Run ``python -m module`` with extra ``environment`` variables, and return its stdout."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", cwd=cwd, env=os.environ | environment
    )
    if result.returncode:
        raise covidjax.InputError(
            f"{module} exited with status {result.returncode}: {result.stderr}"
        )
    return result.stdout


def run_command(
    inputs: Inputs,
    *arguments: object,
    output_name: str,
    clear_cache: bool = True,
    checkout: Path | None = None,
) -> None:
    """Run a covidjax command.

    Args:
        inputs: The output and the cache go under ``command/`` in its scratch directory.
        arguments: The command line, without ``--out``.
        output_name: The output's name under ``command/out/``.
        clear_cache: If false, the command reuses the cache of the previous one.
        checkout: The directory of another version of covidjax, to run that one.
    """
    directory = inputs.scratch_directory / "command"
    shutil.rmtree(directory if clear_cache else directory / "out", ignore_errors=True)
    output_path = directory / "out" / output_name
    cache_directory = directory / "cache"
    run_module(
        "covidjax",
        *arguments,
        "--out",
        output_path,
        cwd=checkout,
        COVIDJAX_CACHE=str(cache_directory),
    )


def _make_cache_variants(inputs: Inputs, *arguments: object, output_name: str) -> Implementations:
    """Return a command's run on an empty cache, then its run on the cache that this fills."""
    command = partial(run_command, inputs, *arguments, output_name=output_name)
    return {"empty cache": command, "warm cache": partial(command, clear_cache=False)}


def make_command_job(command: str, image_count: int, inputs: Inputs) -> Job:
    """Return a job that runs ``command`` with the default method, on an empty and a warm cache."""
    model_arguments = [inputs.prepare_model()] if command == "predict" else []
    arguments = command, *model_arguments, inputs.prepare_phantoms(image_count)
    variants = _make_cache_variants(inputs, *arguments, output_name=OUTPUT_NAMES[command])
    title = f"`{command}` on {image_count} PNGs of 512²"
    return Job(title, variants, baselines={}, unit_count=1, unit="run", is_subprocess=True)


def make_scaling_job(image_count: int, inputs: Inputs) -> Job:
    """Return a job that trains on many small images, to show how time and memory scale."""
    arguments = "train", inputs.prepare_phantoms(image_count, size=64), *RESNET_OPTIONS
    return Job(
        title=f"`train` with ResNet-18 on {image_count:,} whole PNGs of 64², empty cache",
        variants={"command": partial(run_command, inputs, *arguments, output_name="model")},
        baselines={},
        unit_count=1,
        unit="run",
        is_subprocess=True,
        is_long_running=True,
    )


def make_resnet_predict_job(image_count: int, inputs: Inputs) -> Job:
    """Return a job that runs ``predict`` with ResNet-18, against a PyTorch script.

    Several images run on an empty cache. A single image runs with the compiled code cached, but
    not its features.
    """
    image_directory = inputs.prepare_phantoms(image_count, size=1024).parent
    arguments = "predict", inputs.prepare_model("resnet18"), image_directory
    run_predict_command = partial(run_command, inputs, *arguments, output_name="p.csv")

    def predict_uncached_image() -> None:
        with next(image_directory.glob("*.png")).open("ab") as file:
            file.write(b"\0")  # a trailing byte changes the file's hash, but not its pixels
        run_predict_command(clear_cache=False)

    is_single_image = image_count == 1
    if is_single_image:
        run_predict_command()  # fills the compilation cache
    variants = {"command": predict_uncached_image if is_single_image else run_predict_command}
    run_baseline = partial(
        run_module, TORCH_SCRIPTS_MODULE, "predict", _download_resnet_weights(), image_directory
    )
    baselines = {"PyTorch": run_baseline} if has_torch_baselines() else {}
    cache_state = "warm" if is_single_image else "empty"
    title = f"`predict` with ResNet-18 on {image_count:,} × 1024² PNG, {cache_state} cache"
    return Job(title, variants, baselines, unit_count=1, unit="run", is_subprocess=True)


def _download_resnet_weights() -> Path:
    return download_weights(str(BackboneSpec(BACKBONES["resnet18"]).weights_source)).path
