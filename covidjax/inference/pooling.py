"""Pooling of per-slice values into one row per scan.

Disease may be confined to a few slices, which an average would hide. The disease's log-odds l are
therefore pooled by log-mean-exp, log(mean(exp(r·l))) / r, which lies between their mean and their
maximum. It depends on the fraction of slices with each score, and not on the number of slices.
"""

import numpy as np

from covidjax.data.dataset import ScanDataset
from covidjax.features.extractor import Extractor
from covidjax.inference.card import SlicePooling

MIN_SCORE = 1e-7  # keeps the log-odds of a unanimous vote finite


def average_slices(values: np.ndarray, scan_indices: np.ndarray) -> np.ndarray:
    """Average (slices, width) ``values`` over each scan, given the ascending ``scan_indices``."""
    _, starts, slice_counts = np.unique(scan_indices, return_index=True, return_counts=True)
    if len(starts) == len(values):
        return values
    return np.add.reduceat(values, starts) / slice_counts[:, None].astype(np.float32)


def pool_class_scores(
    class_scores: np.ndarray, scan_indices: np.ndarray, pooling: SlicePooling | None
) -> np.ndarray:
    """Return (scans, classes) scores from those of the slices; without ``pooling``, their mean.

    The classes other than the disease share the remainder in proportion to their mean scores.
    """
    means = average_slices(class_scores, scan_indices)
    if pooling is None or len(means) == len(class_scores):
        return means
    _, starts, slice_counts = np.unique(scan_indices, return_index=True, return_counts=True)
    sharpness = pooling["sharpness"]
    is_disease = np.arange(class_scores.shape[1]) == pooling["class_index"]
    scores = np.maximum(class_scores.astype(np.float64), MIN_SCORE)
    log_odds = np.log(scores[:, is_disease].sum(axis=1) / scores[:, ~is_disease].sum(axis=1))
    log_means = np.logaddexp.reduceat(sharpness * log_odds, starts) - np.log(slice_counts)
    odds = np.exp(log_means / sharpness)[:, None]
    others = average_slices(scores * ~is_disease, scan_indices)
    pooled = np.where(is_disease, odds, others / others.sum(axis=1, keepdims=True)) / (1 + odds)
    return np.where(slice_counts[:, None] == 1, means, pooled)


def compute_slice_weights(scan_indices: np.ndarray) -> np.ndarray:
    """Return a sample weight for each slice, such that every scan's weights sum to 1."""
    return (1 / np.bincount(scan_indices)[scan_indices]).astype(np.float32)


def extract_pooled_features(extractor: Extractor, data: ScanDataset) -> np.ndarray:
    """Return (scans, feature_count) features. Those of a volume are the mean over its slices."""
    slices = extractor.extract_slice_features(data)
    return average_slices(slices.features, slices.scan_indices)
