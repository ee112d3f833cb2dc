"""Out-of-distribution (OOD) detection, which sets the ``unfamiliar`` flag of a prediction.

A slice is flagged if its features are far from the training mean or from the training data's
principal subspace, or if its thumbnail is anticorrelated with the mean training thumbnail. The
subspace detects another modality when the training data has outliers of its own. The thumbnail
detects inverted images, which texture features barely distinguish from normal ones.
"""

from typing import NamedTuple

import numpy as np

from covidjax.inference.calibration import ArrayT

FLAGGED_FRACTION = 0.01  # of the training rows, at most, by the distance and by the thumbnail
COMPONENT_COUNT = 16
# The residual's threshold is Tukey's outer fence, clipped to these quantiles.
RESIDUAL_QUANTILES = (0.95, 0.99)
FENCE_WIDTH = 3  # interquartile ranges above the third quartile
MIN_SUBSPACE_GROUP_COUNT = 20  # with fewer patients, that threshold is too uncertain
MAX_ROWS = 4096  # to fit on, and to process per chunk
# The threshold is a training row's own distance, which rounding must not push above it.
ROUNDING_MARGIN = 1e-4


class OODDetector(NamedTuple):
    """Statistics of the training data.

    Attributes:
        center: Each feature's mean, shape (feature_count,).
        scale: Each feature's reciprocal standard deviation; 0 if the feature is constant.
        max_distance: The threshold on a row's mean absolute z-score.
        mean_thumbnail: The mean of the normalized thumbnails, shape (pixels,).
        min_similarity: The threshold on a normalized thumbnail's dot product with that mean.
        components: The z-scores' principal axes, shape (COMPONENT_COUNT, feature_count), if any.
        max_residual: The threshold on the mean absolute z-score that those axes leave.
    """

    center: np.ndarray
    scale: np.ndarray
    max_distance: np.ndarray
    mean_thumbnail: np.ndarray
    min_similarity: np.ndarray
    components: np.ndarray | None = None
    max_residual: np.ndarray | None = None


def fit_ood_detector(features: np.ndarray, thumbnails: np.ndarray) -> OODDetector:
    """Fit on (rows, feature_count) ``features`` and (rows, pixels) ``thumbnails``.

    A feature table's thumbnails are zero, which disables the second check.
    """
    stride = len(features) // MAX_ROWS + 1
    features = features[::stride].astype(np.float64)
    center = features.mean(axis=0)
    scale = 1 / np.where(np.ptp(features, axis=0) > 0, features.std(axis=0), np.inf)
    distances = _compute_distances(features, center, scale)
    max_distance = np.quantile(distances, 1 - FLAGGED_FRACTION, method="higher")

    thumbnails = _normalize_thumbnails(thumbnails[::stride])
    mean_thumbnail = thumbnails.mean(axis=0)
    similarities = thumbnails @ mean_thumbnail
    min_similarity = min(np.quantile(similarities, FLAGGED_FRACTION, method="lower"), 0.0)
    return OODDetector(
        center, scale, np.array(max_distance), mean_thumbnail, np.array(min_similarity)
    )


def add_subspace_check(
    detector: OODDetector, features: np.ndarray, groups: np.ndarray
) -> OODDetector:
    """Return ``detector`` with a principal subspace, if there are enough patients and features.

    Args:
        detector: The result of ``fit_ood_detector``.
        features: The rows that it was fitted on, shape (rows, feature_count).
        groups: Each row's patient, shape (rows,).
    """
    from sklearn.utils.extmath import randomized_svd

    def fit_components(rows: np.ndarray) -> np.ndarray:
        return randomized_svd(rows, min(COMPONENT_COUNT, len(rows) // 4), n_iter=2, random_state=0)[
            2
        ]

    stride = len(features) // MAX_ROWS + 1
    group_ids, group_indices = np.unique(groups[::stride], return_inverse=True)
    if len(group_ids) < MIN_SUBSPACE_GROUP_COUNT or features.shape[1] < 4 * COMPONENT_COUNT:
        return detector
    z_scores = ((features[::stride] - detector.center) * detector.scale).astype(np.float32)
    # A subspace fits its own rows too well, so each half of the patients is scored by the other's.
    halves = z_scores[group_indices % 2 == 0], z_scores[group_indices % 2 == 1]
    residuals = np.concatenate(
        [_compute_residuals(half, fit_components(other)) for half, other in (halves, halves[::-1])]
    )
    first, third, low, high = np.quantile(
        residuals, [0.25, 0.75, *RESIDUAL_QUANTILES], method="higher"
    )
    max_residual = np.clip(third + FENCE_WIDTH * (third - first), low, high)
    return detector._replace(
        components=fit_components(z_scores), max_residual=np.array(max_residual)
    )


def is_out_of_distribution(detector: OODDetector, features: ArrayT, thumbnails: ArrayT) -> ArrayT:
    """Return a mask of the rows that fail any check. Shapes are as in ``fit_ood_detector``.

    This is traceable for JAX arrays.
    """
    xp = features.__array_namespace__()
    chunks = xp.array_split(features, len(features) // MAX_ROWS + 1)
    is_distant = xp.concatenate([_is_distant(detector, chunk) for chunk in chunks])
    similarities = _normalize_thumbnails(thumbnails) @ detector.mean_thumbnail
    return is_distant | (similarities < detector.min_similarity)


def _is_distant(detector: OODDetector, features: ArrayT) -> ArrayT:
    distances = _compute_distances(features, detector.center, detector.scale)
    is_distant = distances > detector.max_distance * (1 + ROUNDING_MARGIN)
    if detector.components is None or detector.max_residual is None:
        return is_distant
    z_scores = (features - detector.center) * detector.scale
    return is_distant | (_compute_residuals(z_scores, detector.components) > detector.max_residual)


def _compute_residuals(z_scores: ArrayT, components: np.ndarray) -> ArrayT:
    return abs(z_scores - z_scores @ components.T @ components).mean(axis=1)


def _compute_distances(features: ArrayT, center: np.ndarray, scale: np.ndarray) -> ArrayT:
    return abs(features - center) @ scale / len(scale)


def _normalize_thumbnails(thumbnails: ArrayT) -> ArrayT:
    xp = thumbnails.__array_namespace__()
    centered = thumbnails - thumbnails.mean(axis=1, keepdims=True)
    return centered / xp.maximum(xp.linalg.norm(centered, axis=1, keepdims=True), 1e-6)
