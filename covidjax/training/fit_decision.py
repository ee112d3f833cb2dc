"""The stages that are fitted on held-out class scores: pooling, calibration and the threshold."""

import logging
from typing import NamedTuple

import numpy as np

from covidjax.data.dataset import Dataset
from covidjax.errors import InputError
from covidjax.heads import HEADS
from covidjax.inference import thresholds
from covidjax.inference.calibration import Calibration, fit_calibration
from covidjax.inference.card import SlicePooling
from covidjax.inference.methods import Method
from covidjax.inference.pooling import pool_class_scores
from covidjax.training.fit_options import FitOptions
from covidjax.training.fit_pooling import fit_pooling

logger = logging.getLogger(__name__)


class Decision(NamedTuple):
    """What turns the class scores of slices into a scan's probabilities and class.

    Attributes:
        pooling: How a volume's slices are pooled.
        calibration: The map from class scores to probabilities.
        holdout_count: The number of samples that had held-out scores.
        threshold: The positive class's decision threshold; None for the most probable class.
        is_threshold_balanced: Whether the threshold was set because a class is rare.
    """

    pooling: SlicePooling | None
    calibration: Calibration
    holdout_count: int
    threshold: float | None = None
    is_threshold_balanced: bool = False


def fit_decision(
    method: Method,
    data: Dataset,
    holdout_scores: np.ndarray,
    scan_indices: np.ndarray,
    options: FitOptions,
) -> Decision:
    """Fit the stages that follow the head.

    Args:
        method: The backbones and the head.
        data: The training samples.
        holdout_scores: Shape (slices, classes), with NaN for the slices that were never held out.
        scan_indices: Each slice's row in ``data``, ascending, shape (slices,).
        options: The positive class and the target sensitivity.
    """
    is_scored = ~np.isnan(holdout_scores[:, 0])
    slice_scores, scan_indices = holdout_scores[is_scored].astype(float), scan_indices[is_scored]
    labels = data.label_indices(data.classes)[np.unique(scan_indices)]
    positive = data.classes.index(options.positive) if options.positive else None
    pooling = fit_pooling(slice_scores, scan_indices, labels, positive) if method.parts else None
    class_scores = pool_class_scores(slice_scores, scan_indices, pooling)
    is_calibrated = options.calibrated and len(labels) > 0
    calibration = Calibration.create_identity(len(data.classes))
    if is_calibrated:
        calibration = fit_calibration(class_scores, labels)
    elif options.calibrated:
        logger.warning("With one patient in a class, the probabilities cannot be calibrated.")
    decision = Decision(pooling, calibration, len(labels))
    if positive is None:
        return decision

    probabilities = calibration(class_scores)
    if options.sensitivity is not None:
        if positive not in labels:
            raise InputError(
                f"`sensitivity` needs held-out samples of {options.positive}, but there are none. "
                "Add patients of that class."
            )
        positives = probabilities[labels == positive, positive]
        threshold = thresholds.find_sensitivity_threshold(options.sensitivity, positives)
        return decision._replace(threshold=threshold)
    if is_calibrated and thresholds.needs_balanced_threshold(probabilities, labels, positive):
        threshold = thresholds.find_balanced_threshold(probabilities, positive)
        return decision._replace(threshold=threshold, is_threshold_balanced=True)
    if HEADS[method.head].fit is None:  # MDA-BN's dense head tunes its threshold
        threshold = thresholds.find_accuracy_threshold(probabilities, labels, positive)
        return decision._replace(threshold=threshold)
    return decision
