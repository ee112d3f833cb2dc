"""Accuracy under each split, and robustness to perturbations and distribution shift."""

import dataclasses
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import covidjax
from covidjax.data.dataset import Dataset, ValidatedDataset
from covidjax.data.splits import make_folds
from covidjax.evaluation.cross_validation import cross_validate
from covidjax.inference.methods import Method
from covidjax.inference.model import Model
from covidjax.metrics.classification import compute_calibration_metrics
from covidjax.runtime.progress import track_progress
from covidjax.training.fit_options import FitOptions
from experiments.fusion.perturbations import PERTURBATIONS
from experiments.presentation import track_steps

TableRow = dict[str, object]

FOLD_COUNT = 5


def assign_holdout_split(data: ValidatedDataset) -> ValidatedDataset:
    """Return ``data`` with a split whose test rows were held out when fusion was designed.

    A given split is kept. Otherwise a hash of the patient id selects a fifth of the patients or, if
    there are no ids, every fifth row is selected.
    """
    if data.in_split("test").any():
        return data
    if not data.has_patients:
        is_holdout = [row % 5 == 0 for row in range(len(data))]
    elif data.missing_patient_id_count:
        raise covidjax.InputError(
            "This experiment needs a patient id for every image or for none, but "
            f"{data.missing_patient_id_count} of {len(data)} images have no patient id."
        )
    else:
        is_holdout = [zlib.crc32(patient.encode()) % 5 == 0 for patient in data.rows["patient"]]
    rows = data.rows.assign(split=np.where(is_holdout, "test", "train"))
    return dataclasses.replace(data, rows=rows)


def evaluate_splits(method: Method, data: ValidatedDataset, seed_count: int) -> Iterator[TableRow]:
    """Yield the metrics of five folds by image and by patient, and of the holdout split.

    The folds are repeated for ``seed_count`` seeds. With more than two classes, a last row
    evaluates the first two alone.
    """
    tasks = [
        ("five folds by image", data.drop_patient_ids(), "image", seed_count),
        ("five folds by patient", data, "patient", seed_count),
        ("untouched part", assign_holdout_split(data), "given", 1),
    ]
    if not data.has_patients:
        del tasks[1]
    if len(data.classes) > 2:
        binary_data = data.subset(data.rows["label"].isin(data.classes[:2]).to_numpy())
        title = f"{' and '.join(binary_data.classes)}, by image"
        tasks.append((title, binary_data.drop_patient_ids(), "image", seed_count))
    for title, task_data, split, task_seed_count in track_steps(
        tasks, "Splits", lambda task: task[0]
    ):
        yield {"split": title} | _evaluate_method(method, task_data, split, task_seed_count)


def _evaluate_method(
    method: Method, data: ValidatedDataset, split: str, seed_count: int
) -> TableRow:
    """Cross-validate ``method`` once per seed.

    Args:
        method: The backbones and the head.
        data: All samples.
        split: The kind of folds, as in ``make_folds``.
        seed_count: The number of repetitions, each with its own folds.

    Returns:
        The number of test rows, and in percent the accuracy's mean and standard deviation and the
        mean expected calibration error.
    """
    seed_metrics = []
    for seed in track_progress(range(seed_count), "Seeds", seed_count):
        folds = make_folds(data, split, FOLD_COUNT, seed)
        result = cross_validate(method, data, folds, FitOptions(seed=seed))
        labels, predicted, probabilities, _ = result.outcomes
        weights = np.ones((1, len(labels)))
        [calibration_error] = compute_calibration_metrics(labels, probabilities, weights)["ece"]
        seed_metrics.append((100 * np.mean(labels == predicted), 100 * calibration_error))
    mean_accuracy, mean_calibration_error = np.mean(seed_metrics, axis=0)
    accuracy_std, _ = np.std(seed_metrics, axis=0)
    return {
        "tested": len(labels),
        "accuracy": mean_accuracy,
        "deviation": accuracy_std,
        "calibration error": mean_calibration_error,
    }


def evaluate_robustness(
    model: Model, test_data: Dataset, out_of_distribution_data: Dataset, temporary_directory: Path
) -> Iterator[TableRow]:
    """Yield the percentages of predictions that change, and that are flagged or refused.

    A refusal counts as a change.

    Args:
        model: The trained model.
        test_data: The images to predict, unmodified and under each of ``PERTURBATIONS``.
        out_of_distribution_data: Images of another dataset, for the last row.
        temporary_directory: Where the perturbed images are written.
    """
    baseline = model.predict(test_data)

    def build_row(name: str, table: pd.DataFrame, is_paired: bool = True) -> TableRow:
        changed_percent = None
        if is_paired:
            changed_percent = 100 * (table["prediction"] != baseline["prediction"]).mean()
        flagged_percent = 100 * table["unfamiliar"].fillna(True).mean()
        return {"inputs": name, "changed": changed_percent, "flagged": flagged_percent}

    yield build_row("as they are", baseline)
    images = [
        Image.fromarray(np.rint(255 * covidjax.read_image(file)).astype(np.uint8))
        for file in test_data.files
    ]
    for name in track_steps(PERTURBATIONS, "Perturbations"):
        suffix, perturb_image = PERTURBATIONS[name]
        files = [temporary_directory / f"{index}{suffix}" for index in range(len(test_data))]
        for image, file in zip(images, files, strict=True):
            perturb_image(image).save(file, quality=85, compress_level=1)
        yield build_row(name, model.predict(files))
    yield build_row("the other set", model.predict(out_of_distribution_data), is_paired=False)
