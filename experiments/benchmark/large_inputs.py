"""The steps whose cost could grow faster than their input, on large synthetic inputs."""

from functools import partial

import cv2
import numpy as np
import pandas as pd

from covidjax.data.duplicates import find_duplicate_groups
from covidjax.data.sources.phantoms import make_phantom
from covidjax.data.thumbnails import THUMBNAIL_SIZE
from covidjax.storage.atomic_write import write_npz
from experiments.benchmark.commands import run_command
from experiments.benchmark.timing import Job
from experiments.benchmark.workload import Inputs

FEATURE_COUNT = 1536  # that of the default method
FACTOR_COUNT = 32
ROWS_PER_PATIENT = 4
ANATOMY_COUNT = 500


def make_table_job(has_large_patient: bool, row_count: int, inputs: Inputs) -> Job:
    """Return a job that trains the default head on a table, in which one patient may have half."""
    rng = np.random.default_rng(0)
    patients = np.arange(row_count) // ROWS_PER_PATIENT
    if has_large_patient:
        patients[: row_count // 2] = 0
    labels = patients % 2
    factors = rng.standard_normal((row_count, FACTOR_COUNT), np.float32)
    factors[:, 0] += 2 * labels
    features = factors @ rng.standard_normal((FACTOR_COUNT, FEATURE_COUNT), np.float32)
    features += rng.standard_normal(features.shape, np.float32)
    table = inputs.scratch_directory / "large.npz"
    rows = pd.DataFrame({"label": np.where(labels, "COVID", "normal"), "patient": patients})
    write_npz(features, rows, table)
    title = f"`train` on {row_count:,} × {FEATURE_COUNT} features"
    title += ", half of them of one patient" if has_large_patient else ""
    variants = {"command": partial(run_command, inputs, "train", table, output_name="model")}
    return Job(title, variants, {}, 1, "run", is_subprocess=True, is_long_running=True)


def make_duplicates_job(image_count: int, inputs: Inputs) -> Job:
    """Return a job that searches thumbnails of phantoms, each with a smooth pattern of its own."""
    rng = np.random.default_rng(0)
    size = THUMBNAIL_SIZE
    anatomies = [
        make_phantom(0, index, 0, False, size=size).image for index in range(ANATOMY_COUNT)
    ]

    def make_thumbnail(index: int) -> np.ndarray:
        pattern = cv2.resize(rng.normal(0, 0.05, (8, 8)), (size, size))
        return (255 * (anatomies[index % ANATOMY_COUNT] + pattern).clip(0, 1)).astype(np.uint8)

    thumbnails = np.array(list(map(make_thumbnail, range(image_count))))
    variants = {"function": partial(find_duplicate_groups, thumbnails)}
    title = f"The duplicate search among {image_count:,} thumbnails"
    return Job(title, variants, {}, 1, "run", is_long_running=True)
