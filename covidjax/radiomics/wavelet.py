"""Single-level wavelet transforms: coif1 with periodic borders, decimated or not, and Haar."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

BAND_NAMES = ("LH", "HL", "HH", "LL")  # the first letter is the filter along a row

_SQRT_7 = math.sqrt(7)
# Daubechies' closed form of the coif1 filter, scaled to sum to 1.
LOW_PASS_TAPS = [
    (_SQRT_7 - 3) / 32,
    (1 - _SQRT_7) / 32,
    (14 - 2 * _SQRT_7) / 32,
    (14 + 2 * _SQRT_7) / 32,
    (5 + _SQRT_7) / 32,
    (1 - _SQRT_7) / 32,
]
HIGH_PASS_TAPS = [(-1) ** (index + 1) * tap for index, tap in enumerate(reversed(LOW_PASS_TAPS))]
# An upper bound on the ratio of a sub-band's intensity range to the image's.
MAX_RANGE_GAIN = 2 * sum(map(abs, LOW_PASS_TAPS)) ** 2
ROUNDING_TOLERANCE = 2 * float(np.finfo(np.float32).eps)


def _apply_filter(image: Array, taps: list[float], axis: int) -> Array:
    """Convolve ``image`` with ``taps`` along ``axis``, with periodic borders.

    The taps multiply the differences from the center pixel, so that constant regions and linear
    ramps give detail coefficients of exactly zero. Zero is a bin edge, so a coefficient that is
    nonzero only by rounding would get a device-dependent gray level.
    """
    size = image.shape[axis]
    radius = len(taps) // 2
    period = size + size % 2  # pyradiomics first wrap-pads an odd size to an even one
    right_indices = np.arange(size, size + radius) % period % size
    left_indices = np.arange(1 - radius, 0) % period % size
    padded = jnp.concatenate(
        [image.take(left_indices, axis), image, image.take(right_indices, axis)], axis
    )
    terms = [
        tap * (jax.lax.slice_in_dim(padded, start, start + size, axis=axis) - image)
        for start, tap in enumerate(reversed(taps))
    ]
    if taps is LOW_PASS_TAPS:  # these taps sum to 1, and the high-pass taps to 0
        terms.append(image)
    total = sum(terms)
    return jnp.where(jnp.abs(total) > ROUNDING_TOLERANCE * sum(map(jnp.abs, terms)), total, 0)


def compute_sub_bands(image: Array) -> list[Array]:
    """Return the undecimated coif1 sub-bands of a 2-D ``image``, in ``BAND_NAMES`` order."""
    # The high-pass filter is applied first, while the pixel differences are still exact.
    vertical_detail = _apply_filter(image, HIGH_PASS_TAPS, axis=0)
    horizontal_detail = _apply_filter(image, HIGH_PASS_TAPS, axis=1)
    low_low = _apply_filter(_apply_filter(image, LOW_PASS_TAPS, axis=0), LOW_PASS_TAPS, axis=1)
    low_high = _apply_filter(vertical_detail, LOW_PASS_TAPS, axis=1)
    high_low = _apply_filter(horizontal_detail, LOW_PASS_TAPS, axis=0)
    high_high = _apply_filter(horizontal_detail, HIGH_PASS_TAPS, axis=0)
    return [2 * band for band in (low_high, high_low, high_high, low_low)]


def compute_decimated_bands(image: Array) -> list[Array]:
    """Return the coif1 sub-bands of ``image``, downsampled by 2 along both axes."""
    return [band[::2, ::2] for band in compute_sub_bands(image)]


def compute_haar_bands(image: Array) -> list[Array]:
    """Return the decimated Haar sub-bands of an even-sized ``image``, in ``BAND_NAMES`` order."""
    top_left, top_right = image[::2, ::2], image[::2, 1::2]
    bottom_left, bottom_right = image[1::2, ::2], image[1::2, 1::2]
    return [
        (top_left + top_right - bottom_left - bottom_right) / 2,
        (top_left - top_right + bottom_left - bottom_right) / 2,
        (top_left - top_right - bottom_left + bottom_right) / 2,
        (top_left + top_right + bottom_left + bottom_right) / 2,
    ]
