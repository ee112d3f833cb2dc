"""The segmenter's data splits, and its evaluation against reference masks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import covidjax
from covidjax.backbones.initialization import Variables
from covidjax.data.dataset import ScanDataset
from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.scan import Scan
from covidjax.runtime.progress import track_progress
from covidjax.segmentation.segmenter import segment_images
from experiments.presentation import track_steps
from experiments.segmentation.training import Sample, compute_dice

VALIDATION_FRACTION = 0.12  # of each source's train rows
MAX_VALIDATION_COUNT = 24  # per source, so that the largest does not dominate
SIDE_BARS = ((0, 0), (48, 48))
# name -> (a function of an image, and the padding that it adds)
PERTURBATIONS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Any]] = {
    "white border of 8 pixels": (lambda image: np.pad(image, 8, constant_values=1), 8),
    "black side bars of 48 pixels": (lambda image: np.pad(image, SIDE_BARS), SIDE_BARS),
    "gamma of 0.8": (lambda image: image**0.8, 0),
}


def load_samples(manifest: Path, split: str) -> list[Sample]:
    """Read the 2-D images and masks of one ``split`` of a manifest."""
    data = covidjax.load_dataset(manifest, labelled=False)
    assert isinstance(data, ScanDataset)
    missing = {"mask", "split", "source", "modality"} - set(data.rows)
    if missing:
        raise covidjax.InputError(f"--data needs the columns {sorted(missing)}; see {manifest}.")
    data = data.subset(data.in_split(split))
    if not len(data):
        raise covidjax.InputError(f"--data has no rows whose split is {split!r}. Add some.")
    samples = []
    rows = zip(data.scans, data.rows.to_dict("records"), strict=True)
    for scan, row in track_progress(rows, f"Reading {split} rows", len(data)):
        if scan.mask is None:
            raise covidjax.InputError(f"--data has no mask for {scan.path}. Add one.")
        [image] = read_slices(scan, Preprocessing()).images
        [mask] = read_slices(Scan(scan.mask), Preprocessing()).images
        is_ct = row["modality"].lower() == "ct"
        samples.append(Sample(image, mask.round(), row["source"], is_ct))
    return samples


def split_off_validation(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the training samples, and the last rows of each source as validation samples.

    There are no patient ids, so a patient may be in both. Consecutive rows make that less likely.
    """
    training: list[Sample] = []
    validation: list[Sample] = []
    for source in dict.fromkeys(sample.source for sample in samples):
        rows = [sample for sample in samples if sample.source == source]
        count = min(max(round(VALIDATION_FRACTION * len(rows)), 1), MAX_VALIDATION_COUNT)
        training_count = max(len(rows) - count, 1)
        training += rows[:training_count]
        validation += rows[training_count:]
    return training, validation


def score_masks(samples: Sequence[Sample], variables: Variables) -> pd.DataFrame:
    """Return the Dice coefficient and the recall by source, at each mask's own resolution."""
    masks = segment_images([sample.image for sample in samples], variables)
    records = []
    for sample, actual in zip(samples, masks, strict=True):
        expected = sample.mask > 0.5
        recall = opaque_recall = np.nan
        if expected.any():
            is_opaque = expected & (sample.image >= np.quantile(sample.image[expected], 0.9))
            recall, opaque_recall = actual[expected].mean(), actual[is_opaque].mean()
        records.append((sample.source, compute_dice(actual, expected), recall, opaque_recall))
    names = ["source", "dice", "recall", "opaque_recall"]
    groups = pd.DataFrame(records, columns=names).groupby("source")
    columns = {
        "images": groups.size(),
        "Dice": groups["dice"].mean(),
        "Dice, 5th percentile": groups["dice"].quantile(0.05),
        "recall": groups["recall"].mean(),
        "recall of the brightest tenth": groups["opaque_recall"].mean(),
    }
    return pd.DataFrame(columns).reset_index()


def score_robustness(samples: Sequence[Sample], variables: Variables) -> pd.DataFrame:
    """Return, by modality, the mean Dice between an image's mask and that of a modified copy."""
    images = [sample.image for sample in samples]
    originals = segment_images(images, variables)
    modalities = pd.Series(["CT" if sample.is_ct else "X-ray" for sample in samples])
    scores = {}
    for name in track_steps(PERTURBATIONS, "Perturbations"):
        modify_image, padding = PERTURBATIONS[name]
        masks = segment_images([modify_image(image) for image in images], variables)
        expected = (np.pad(mask, padding) for mask in originals)
        scores[name] = pd.Series(map(compute_dice, masks, expected)).groupby(modalities).mean()
    return pd.DataFrame(scores).T.reset_index(names="modification")
