"""Previews of scans for the HTML pages, as data URIs."""

import base64
import contextlib
import dataclasses
from typing import Any

import cv2
import numpy as np

from covidjax.core.threads import map_items_in_threads
from covidjax.data.dataset import Dataset, ScanDataset
from covidjax.evaluation.cross_validation import CrossValidationResult
from covidjax.features.extractor import Extractor
from covidjax.features.lung_thumbnails import limit_slice_count
from covidjax.features.regions import Region
from covidjax.imaging.decoding import UnreadableImageError
from covidjax.imaging.preprocessing import read_middle_slice
from covidjax.imaging.slice_selection import subsample_indices
from covidjax.inference.model import Model
from covidjax.report.overlays import render_overlay

MAX_MISCLASSIFICATIONS = 6
MAX_DUPLICATE_GROUPS = 6
MAX_LUNG_OUTLINES = 6
# In pixels, of the longer side.
SMALL_SIZE = 256
LARGE_SIZE = 448


def render_misclassifications(result: CrossValidationResult) -> list[dict[str, Any]]:
    """Return the most confident errors, each with a heat map from the model that made it."""
    labels, predicted, probabilities, _ = result.outcomes
    confidence = probabilities[np.arange(len(probabilities)), predicted]
    error_rows = [row for row in np.argsort(-confidence) if labels[row] != predicted[row]]
    # Folds with a frozen backbone share their extractor, and so its baselines.
    baselines: dict[Extractor, dict[str, np.ndarray] | None] = {}

    def get_explainable_model(fold: int) -> Model:
        model = result.models[fold]
        if model.extractor is None or model.saliency_baselines is not None:
            return model
        if model.extractor not in baselines:
            completed = model.with_saliency_baselines(result.training_data[fold])
            baselines[model.extractor] = completed.saliency_baselines
        return dataclasses.replace(model, saliency_baselines=baselines[model.extractor])

    def render_error(item: tuple[int, Model]) -> dict[str, Any]:
        row, model = item
        prediction = result.table["prediction"][row]
        image = None
        if model.extractor:
            heatmap = model.heatmap(result.test_data.subset(np.array([row])), prediction)
            image = _encode_data_uri(heatmap.image, heatmap.heat, SMALL_SIZE, heatmap.lung_mask)
        return {
            "path": result.table["path"][row],
            "label": model.classes[labels[row]],
            "prediction": prediction,
            "probability": confidence[row],
            "image": image,
        }

    rows = error_rows[:MAX_MISCLASSIFICATIONS]
    items = [(row, get_explainable_model(result.table["fold"][row] - 1)) for row in rows]
    return list(map_items_in_threads(render_error, items))


def render_duplicates(data: Dataset, groups: list[list[str]]) -> list[dict[str, Any]]:
    """Return two images from each of the first duplicate ``groups``, which are lists of paths."""
    if not isinstance(data, ScanDataset):
        return []
    previews = []
    for number, paths in enumerate(groups[:MAX_DUPLICATE_GROUPS], start=1):
        pair = data.subset(data.rows["path"].isin(paths[:2]).to_numpy())
        for scan, row in zip(pair.scans, pair.rows.to_dict("records"), strict=True):
            pixels, _ = read_middle_slice(scan, data.preprocessing)
            image = _encode_data_uri(pixels, None, SMALL_SIZE)
            previews.append(
                {"group": number, "path": row["path"], "label": row["label"], "image": image}
            )
    return previews


def render_lung_outlines(data: Dataset, audit: dict[str, Any]) -> list[dict[str, Any]]:
    """Return evenly spaced scans with their lungs outlined, if the ``audit`` found lungs."""
    if not isinstance(data, ScanDataset) or "mask_shape" not in audit["shortcuts"]:
        return []
    region = Region.from_name("lungs")
    preprocessing = limit_slice_count(data.preprocessing)
    sample = data.subset(subsample_indices(np.arange(len(data)), MAX_LUNG_OUTLINES))
    previews = []
    for scan, row in zip(sample.scans, sample.rows.to_dict("records"), strict=True):
        with contextlib.suppress(UnreadableImageError):  # a scan without lungs has no outline
            slices = region.read_slices(scan, preprocessing)
            region_slice = slices[len(slices) // 2]
            image = _encode_data_uri(
                region_slice.image, None, SMALL_SIZE, region_slice.make_full_size_mask()
            )
            previews.append({"path": row["path"], "label": row["label"], "image": image})
    return previews


def render_scan(model: Model, scan: Dataset, label: str) -> dict[str, Any]:
    """Return one scan without an overlay, with its heat map, and with each level map."""
    image, _, heat, level_maps, lung_mask = model.heatmap(scan, label)
    return {
        "image": _encode_data_uri(image, None, LARGE_SIZE),
        "heat": _encode_data_uri(image, heat, LARGE_SIZE, lung_mask),
        "levels": [_encode_data_uri(image, m, SMALL_SIZE // 2) for m in level_maps.values()],
    }


def _encode_data_uri(
    image: np.ndarray, heat: np.ndarray | None, max_size: int, lung_mask: np.ndarray | None = None
) -> str:
    pixels = render_overlay(image, np.zeros((1, 1)) if heat is None else heat, max_size, lung_mask)
    _, content = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 88])
    return "data:image/jpeg;base64," + base64.b64encode(content.tobytes()).decode()
