"""Depthwise convolution as a sum of shifted products. On a CPU, XLA's is about 10 times slower."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.backbones.cpu_kernels.windows import (
    get_transpose_padding,
    pad_feature_maps,
    slice_taps,
)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_depthwise(feature_maps: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Convolve each channel of ``feature_maps`` with the same channel of ``kernel``.

    Args:
        feature_maps: Shape (batch, height, width, channels).
        kernel: Shape (kernel_size, kernel_size, 1, channels).
        stride: The stride on both spatial axes.
        padding: The zero padding on each side, in pixels.

    Returns:
        Shape (batch, output_height, output_width, channels).
    """
    return _sum_weighted_taps(_materialize_taps(feature_maps, len(kernel), stride, padding), kernel)


def _materialize_taps(
    feature_maps: Array, kernel_size: int, stride: int, padding: int
) -> list[Array]:
    """Return ``slice_taps`` of the padded ``feature_maps``, which are computed only once."""
    # Without the barrier, XLA would recompute the feature maps for each tap.
    padded = jax.lax.optimization_barrier(pad_feature_maps(feature_maps, padding))
    return slice_taps(padded, kernel_size, stride)


def _sum_weighted_taps(taps: list[Array], kernel: Array) -> Array:
    """Return the sum of ``taps``, each multiplied by its per-channel weights in ``kernel``."""
    kernel_size = len(kernel)
    tap_weights = kernel.reshape(len(taps), -1)
    products = [jnp.multiply(tap, weights) for tap, weights in zip(taps, tap_weights, strict=True)]
    # Summing by column gives short, independent dependency chains, which the CPU pipelines.
    column_sums = (reduce(jnp.add, products[column::kernel_size]) for column in range(kernel_size))
    return reduce(jnp.add, column_sums)


def _run_forward_pass(
    feature_maps: Array, kernel: Array, stride: int, padding: int
) -> tuple[Array, tuple[Array, Array]]:
    """Return the output and the residuals: the forward rule of ``convolve_depthwise``."""
    return convolve_depthwise(feature_maps, kernel, stride, padding), (feature_maps, kernel)


def _compute_gradients(
    stride: int, padding: int, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Return the input and kernel gradients: the backward rule of ``convolve_depthwise``."""
    feature_maps, kernel = residuals
    kernel_size = len(kernel)
    transpose_padding = get_transpose_padding(feature_maps, kernel_size, stride, padding)
    spatial_padding = [(before, after, stride - 1) for before, after in transpose_padding]
    dilated = jax.lax.pad(cotangent, np.float32(0), [(0, 0, 0), *spatial_padding, (0, 0, 0)])
    cotangent_taps = slice_taps(dilated, kernel_size, stride=1)
    input_gradient = _sum_weighted_taps(cotangent_taps, kernel[::-1, ::-1])

    input_taps = _materialize_taps(feature_maps, kernel_size, stride, padding)
    products = [tap * cotangent for tap in input_taps]
    zeros = [np.float32(0)] * len(products)
    # One variadic reduction materializes no product, and XLA vectorizes it on the short batch axis.
    pixel_sums = jax.lax.reduce(products, zeros, partial(jax.tree.map, jnp.add), (0,))
    kernel_gradient = jnp.stack([sums.sum(axis=(0, 1)) for sums in pixel_sums])
    return input_gradient, kernel_gradient.reshape(kernel.shape)


convolve_depthwise.defvjp(_run_forward_pass, _compute_gradients)
