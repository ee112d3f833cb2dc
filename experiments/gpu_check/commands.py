"""End-to-end commands on phantoms, with random weights instead of pretrained ones."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
from flax.traverse_util import flatten_dict

from covidjax.backbones import BACKBONES
from covidjax.backbones.conversion import TORCH_TO_FLAX_AXES, get_torch_name
from covidjax.backbones.initialization import get_variable_shapes
from covidjax.features.pretrained import WEIGHTS_FILE
from covidjax.inference.methods import METHODS
from experiments.benchmark.commands import TORCH_SCRIPTS_MODULE, run_command, run_module
from experiments.benchmark.timing import Job
from experiments.benchmark.workload import Inputs, has_torch_baselines
from experiments.gpu_check.parity import draw_variables
from experiments.gpu_check.scheduler import NamedResult

MAX_PROBABILITY_ERROR = 1e-3
# A CPU reaches 0.8 to 0.9 on these phantoms. The small run has too few of them to check it.
MIN_AUC = 0.65
DINOV2_CONFIG_FILES = {
    "config.json": {
        "model_type": "dinov2",
        "hidden_size": 384,
        "num_hidden_layers": 12,
        "num_attention_heads": 6,
        "patch_size": 14,
    },
    "preprocessor_config.json": {"image_mean": 0.45, "image_std": 0.225, "crop_size": 224},
}


def write_fusion_weights(directory: Path) -> list[str]:
    """Write random weights for the default method, and return their ``--weights`` options."""
    backbone_names = METHODS["fusion"].features
    options = []
    for name in backbone_names.split("+"):
        backbone = BACKBONES[name]
        variables = draw_variables(get_variable_shapes(backbone.module, backbone.image_size))
        tensors = {}
        for path, array in flatten_dict(variables).items():
            if path[-1] == "kernel":
                array = array.transpose(np.argsort(TORCH_TO_FLAX_AXES[array.ndim]))
            tensors[get_torch_name(path)] = np.ascontiguousarray(array)
        weights_file = directory / f"{name}-{WEIGHTS_FILE}"
        safetensors.numpy.save_file(tensors, weights_file)
        options.append(f"--weights={name}={weights_file}")
    for file_name, config in DINOV2_CONFIG_FILES.items():
        (directory / file_name).write_text(json.dumps(config), encoding="utf-8")
    return options


def check_commands(name: str, is_small: bool) -> Iterator[NamedResult]:
    """Run ``train``, ``evaluate`` and ``predict``, and compare predictions with the CPU's.

    ``name`` is "commands/fusion" for the default method, or "commands/trained" to train a network.
    """
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory = Path(scratch_directory)
        model_directory = directory / "model"
        manifest = Inputs(directory).prepare_phantoms(24 if is_small else 200, size=128)
        run_covidjax = partial(
            run_module,
            "covidjax",
            COVIDJAX_CACHE=str(directory / "cache"),
            COVIDJAX_IMPLEMENTATION="plain",
        )
        if name == "commands/fusion":
            train_options = write_fusion_weights(directory)
            evaluate_options = train_options
        else:
            epochs = 1 if is_small else 15
            train_options = ["--features=bddln-mini", "--head=bagged-dln", f"--epochs={epochs}"]
            evaluate_options = ["--model", str(model_directory)]
        run_covidjax("train", manifest, *train_options, "--out", model_directory)
        run_covidjax("evaluate", manifest, *evaluate_options, "--out", directory / "report")
        run_predict_command = partial(run_covidjax, "predict", model_directory, manifest, "--out")
        run_predict_command(directory / "device.csv")
        run_predict_command(
            directory / "cpu.csv", JAX_PLATFORMS="cpu", COVIDJAX_IMPLEMENTATION="cpu"
        )
        actual = pd.read_csv(directory / "device.csv")["p_COVID"]
        expected = pd.read_csv(directory / "cpu.csv")["p_COVID"]
        error = float((actual - expected).abs().max(skipna=False))
        [metrics] = json.loads((directory / "report/metrics.json").read_bytes())["methods"].values()
    auc = metrics["auc"]["value"]
    passed = error < MAX_PROBABILITY_ERROR and (is_small or auc >= MIN_AUC)
    yield name, {"passed": passed, "max_probability_error": error, "synthetic_auc": auc}


def make_evaluate_job(image_count: int, inputs: Inputs) -> Job:
    """Return a job that runs ``evaluate``, against a PyTorch script on whole images."""
    manifest = inputs.prepare_phantoms(image_count)
    arguments = "evaluate", manifest, *write_fusion_weights(inputs.scratch_directory)
    run_baseline = partial(run_module, TORCH_SCRIPTS_MODULE, "cross-validate", manifest)
    return Job(
        title=f"`evaluate` on {image_count:,} PNGs of 512², empty cache",
        variants={"command": partial(run_command, inputs, *arguments, output_name="report")},
        baselines={"PyTorch and scikit-learn": run_baseline} if has_torch_baselines() else {},
        unit_count=1,
        unit="run",
        is_subprocess=True,
        is_long_running=True,
    )
