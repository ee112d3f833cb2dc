"""The 270 radiomics features against pyradiomics, which runs one process per core."""

import logging
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from covidjax.data.sources.phantoms import make_phantom
from covidjax.radiomics import radiomics_features
from experiments.benchmark.commands import run_command
from experiments.benchmark.timing import Implementations, Job, ReportedSeconds
from experiments.benchmark.workload import Inputs

logger = logging.getLogger(__name__)

BASELINE_SCRIPT = Path(__file__).with_name("pyradiomics_baseline.py")


def _make_images(image_count: int, size: int) -> np.ndarray:
    """Return phantoms with whole gray levels from 0 to 255, shape (image_count, size, size)."""
    phantoms = (
        make_phantom(seed=0, patient=patient, visit=0, is_diseased=patient % 2 == 1, size=size)
        for patient in range(image_count)
    )
    return np.round([255 * phantom.image for phantom in phantoms])


def _make_baselines(images: np.ndarray) -> Implementations:
    interpreter = os.environ.get("PYRADIOMICS_PYTHON")
    if not interpreter:
        logger.warning(
            "Skipping the pyradiomics baseline: PYRADIOMICS_PYTHON is not set. See docs/speed.md."
        )
        return {}

    def run_pyradiomics() -> ReportedSeconds:
        with tempfile.TemporaryDirectory() as directory:
            input_file = Path(directory, "in.npz")
            output_file = Path(directory, "out.npz")
            np.savez(input_file, images=images, masks=np.ones(images.shape, bool))
            # -P keeps this directory off sys.path, where this module would shadow pyradiomics.
            subprocess.run(
                [interpreter, "-P", BASELINE_SCRIPT, input_file, output_file], check=True
            )
            with np.load(output_file) as results:
                return ReportedSeconds(float(results["seconds"]))

    return {"pyradiomics": run_pyradiomics}


def make_features_job(size: int, inputs: Inputs) -> Job:
    """Return a job that calls ``radiomics_features`` on 16 images of ``size`` × ``size``."""
    images = _make_images(16, size)
    variants = {"function": partial(radiomics_features, images)}
    title = f"270 radiomics features, {size}²"
    return Job(title, variants, _make_baselines(images), len(images), "image")


def make_embed_job(inputs: Inputs) -> Job:
    """Return a job that runs ``embed --features radiomics`` on an empty cache."""
    manifest = inputs.prepare_phantoms(120)
    images = [cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) for file in manifest.parent.glob("*.png")]
    arguments = "embed", manifest, "--features", "radiomics"
    variants = {"command": partial(run_command, inputs, *arguments, output_name="f.npz")}
    baselines = _make_baselines(np.array(images, float))
    title = f"`embed --features radiomics` on {len(images)} PNGs of 512², empty cache"
    return Job(title, variants, baselines, len(images), "image", is_subprocess=True)
