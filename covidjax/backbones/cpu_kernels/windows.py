"""Sliding windows of NHWC feature maps as shifted slices, which XLA fuses into one loop."""

import jax
import jax.numpy as jnp
from jax import Array


def pad_feature_maps(feature_maps: Array, padding: int) -> Array:
    """Zero-pad both spatial axes of ``feature_maps`` by ``padding`` pixels on each side."""
    return jnp.pad(feature_maps, [(0, 0), (padding, padding), (padding, padding), (0, 0)])


def slice_taps(feature_maps: Array, kernel_size: int, stride: int) -> list[Array]:
    """Return the taps: for each position of a square kernel, the inputs that it multiplies.

    Args:
        feature_maps: Shape (batch, height, width, channels), already padded.
        kernel_size: The kernel's height and width.
        stride: The stride on both spatial axes.

    Returns:
        kernel_size² arrays of shape (batch, output_height, output_width, channels), in row-major
        order of the kernel positions.
    """
    row_span = feature_maps.shape[1] - kernel_size + 1
    column_span = feature_maps.shape[2] - kernel_size + 1
    taps = []
    for row in range(kernel_size):
        rows = jax.lax.slice_in_dim(feature_maps, row, row + row_span, stride, axis=1)
        for column in range(kernel_size):
            taps.append(jax.lax.slice_in_dim(rows, column, column + column_span, stride, axis=2))
    return taps


def get_transpose_padding(
    feature_maps: Array, kernel_size: int, stride: int, padding: int
) -> list[tuple[int, int]]:
    """Return the padding with which a transposed convolution restores the input's shape.

    Args:
        feature_maps: The forward convolution's input, shape (batch, height, width, channels).
        kernel_size: The forward convolution's kernel height and width.
        stride: The forward convolution's stride.
        padding: The forward convolution's padding on each side.

    Returns:
        (before, after) for each of the two spatial axes.
    """
    before = kernel_size - 1 - padding
    return [
        (before, before + (length + 2 * padding - kernel_size) % stride)
        for length in feature_maps.shape[1:3]
    ]
