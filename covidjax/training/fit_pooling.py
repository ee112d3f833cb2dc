"""The choice of how a volume's slices are pooled, from held-out scores."""

import numpy as np

from covidjax.inference.calibration import fit_calibration
from covidjax.inference.card import SlicePooling
from covidjax.inference.pooling import pool_class_scores

# The sharpness for calibrated log-odds. A healthy slice's likelihood ratio has a mean of 1, so its
# power has a mean below 1 for any sharpness below 1: more slices do not give more false alarms.
DEFAULT_SHARPNESS = 0.85
SHARPNESS_CANDIDATES = (0.75, 1.5, 3.0, 6.0)


def fit_pooling(
    class_scores: np.ndarray,
    scan_indices: np.ndarray,
    labels: np.ndarray,
    positive_index: int | None,
) -> SlicePooling | None:
    """Return the pooling whose calibrated probabilities have the lowest cross-entropy.

    Without volumes of two classes, the sharpness is the default. If there is no positive class
    either, nothing identifies the disease, and the result is None.

    Args:
        class_scores: The scores of held-out slices, shape (slices, classes).
        scan_indices: The ascending scan of each slice, shape (slices,).
        labels: The class index of each of those scans, shape (scans,).
        positive_index: The disease. If it is None, each class is a candidate.
    """
    is_volume = np.unique(scan_indices, return_counts=True)[1] > 1
    if len(np.unique(labels[is_volume])) < 2:
        if positive_index is None:
            return None
        slope = 1.0
        if len(labels):
            means = pool_class_scores(class_scores, scan_indices, None)
            slope = float(fit_calibration(means, labels).slope)
        return {"class_index": positive_index, "sharpness": DEFAULT_SHARPNESS * slope}

    def compute_cross_entropy(pooling: SlicePooling) -> float:
        pooled = pool_class_scores(class_scores, scan_indices, pooling)
        probabilities = fit_calibration(pooled, labels)(pooled)
        return -np.log(probabilities[np.arange(len(labels)), labels] + 1e-12).mean()

    indices = range(class_scores.shape[1]) if positive_index is None else [positive_index]
    candidates = [
        SlicePooling(class_index=index, sharpness=sharpness)
        for index in indices
        for sharpness in SHARPNESS_CANDIDATES
    ]
    return min(candidates, key=compute_cross_entropy)
