"""The values of black and white for a scan that has no fixed scale."""

import numpy as np

from covidjax.imaging.readers.stack import sample_pixels

MAX_MARKER_FRACTION = 0.05  # of the pixels, at each end of the range
MIN_CONTRAST_GAIN = 3  # below this, a marker does not flatten the image, and stays in the range
MIN_SATURATED_FRACTION = 0.25  # of a marker's pixels; the others are its antialiased edge


def compute_intensity_range(images: list[np.ndarray]) -> tuple[float, float]:
    """Return the minimum and maximum of ``images``, without NaN and without saturated markers.

    A marker, such as a burned-in letter, is a small set of equal pixels far from all other values.
    """
    low = np.fmin.reduce([np.fmin.reduce(image, axis=None) for image in images])
    high = np.fmax.reduce([np.fmax.reduce(image, axis=None) for image in images])
    sample = np.sort(np.concatenate([sample_pixels(image) for image in images]))
    if not sample.size:
        return low, high
    tail_count = int(MAX_MARKER_FRACTION * sample.size)
    bulk_low, bulk_high = sample[tail_count], sample[-1 - tail_count]
    spread = bulk_high - bulk_low
    if not 0 < MIN_CONTRAST_GAIN * spread <= high - low:
        return low, high
    inner_high = _find_unsaturated_maximum(images, high, bulk_high + spread)
    inner_low = -_find_unsaturated_maximum([-image for image in images], -low, spread - bulk_low)
    is_flattened = MIN_CONTRAST_GAIN * (inner_high - inner_low) <= high - low
    return (inner_low, inner_high) if is_flattened else (low, high)


def _find_unsaturated_maximum(images: list[np.ndarray], maximum: float, fence: float) -> float:
    """Return the largest value up to ``fence`` if those above it are a marker, else ``maximum``."""
    outlier_count = sum(np.count_nonzero(image > fence) for image in images)
    saturated_count = sum(np.count_nonzero(image == maximum) for image in images)
    if saturated_count < MIN_SATURATED_FRACTION * outlier_count:
        return maximum
    return max(image.max(where=image <= fence, initial=-np.inf) for image in images)
