"""Traceable equivalents of the OpenCV resizing that prediction uses.

Each output row is a weighted sum of a few consecutive input rows, its taps, and likewise for the
columns. The indices and weights are computed from the shapes, which may be symbolic. The cost is
linear in the number of pixels.
"""

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.backbones.dinov2 import compute_cubic_weights


def resample_image(image: Array, size: int, is_bicubic: bool = False) -> Array:
    """Return ``imaging.resizing.resize_image(image, size, is_bicubic)``, up to rounding."""
    is_reduced = [jnp.asarray(length) >= size for length in image.shape]
    for axis in range(2):
        length = image.shape[0]
        # A bilinear resize interpolates along both axes if either one is enlarged.
        is_averaged = is_reduced[axis] if is_bicubic else is_reduced[0] & is_reduced[1]
        # These taps cover both an output pixel's area and the support of the cubic kernel.
        indices, distances = _find_taps(length, size, 4 + 2 * (length // (2 * size)))
        weights = jnp.where(
            is_averaged,
            _compute_area_weights(indices, length, size),
            compute_cubic_weights(distances) if is_bicubic else jnp.maximum(1 - distances, 0),
        )
        image = _sum_weighted_rows(image, indices, weights).T
    return image


def resample_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Return ``segmenter.resize_mask(mask, shape)``, up to rounding."""
    # The columns come first, so that only the smaller arrays are transposed.
    for size in shape[::-1]:
        mask = mask.T
        indices, distances = _find_taps(len(mask), size, 2)
        mask = _sum_weighted_rows(mask, indices, 1 - distances)
    return mask > 0.5


def _find_taps(length: int, size: int, tap_count: int) -> tuple[Array, Array]:
    """Return the input indices around each output pixel's center, and their distances from it.

    Args:
        length: The number of input pixels. Indices may lie outside of them.
        size: The number of output pixels.
        tap_count: An even number. Both results have shape (size, tap_count).
    """
    # Positions are integers in units of 1 / (2 × size) input pixels, so they are exact.
    unit = 2 * jnp.asarray(size)
    centers = (2 * jnp.arange(size)[:, None] + 1) * jnp.asarray(length) - jnp.asarray(size)
    next_indices = jax.lax.div(centers + unit, unit)
    indices = next_indices + jnp.arange(tap_count) - jnp.asarray(tap_count // 2)
    return indices, abs(indices * unit - centers) / unit


def _compute_area_weights(indices: Array, length: int, size: int) -> Array:
    """Return the fraction of each output pixel that the input pixels at ``indices`` cover."""
    width = jnp.asarray(length)
    starts = indices * size - jnp.arange(size)[:, None] * width
    return (jnp.clip(starts + size, 0, width) - jnp.clip(starts, 0, width)) / width


def _sum_weighted_rows(image: Array, indices: Array, weights: Array) -> Array:
    """Return one row for each row of ``indices``. The image's border rows are replicated."""
    rows = image[jnp.clip(indices, 0, jnp.asarray(image.shape[0] - 1))]
    return jnp.matmul(weights[:, None], rows, precision="highest")[:, 0]
