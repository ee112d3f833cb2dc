"""Convolution of grayscale images replicated to RGB, with a third of the multiplications."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from covidjax.backbones.cpu_kernels import direct
from covidjax.core.implementation import dispatch_by_platform


def convolve_replicated_grayscale(
    rgb_images: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    *,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    **options: Any,
) -> Array:
    """Return ``lax.conv_general_dilated`` of ``rgb_images``, using one input channel on a CPU.

    Args:
        rgb_images: ``(grayscale - mean) / std``, shape (batch, height, width, 3).
        kernel: Shape (kernel_size, kernel_size, 3, output_channels).
        strides: The stride on each spatial axis; both must be equal.
        padding: The (before, after) zero padding on each spatial axis; all must be equal.
        mean: The mean that was subtracted from each color channel.
        std: The standard deviation that each color channel was divided by.
        **options: Further arguments of ``lax.conv_general_dilated``.

    Returns:
        Shape (batch, output_height, output_width, output_channels).
    """

    def run_xla_convolution(rgb_images: Array, kernel: Array) -> Array:
        return jax.lax.conv_general_dilated(rgb_images, kernel, strides, padding, **options)

    if kernel.dtype != jnp.float32:
        return run_xla_convolution(rgb_images, kernel)

    def convolve_single_channel(rgb_images: Array, kernel: Array) -> Array:
        kernel_size = len(kernel)
        stride = strides[0]
        pad_width = padding[0][0]
        grayscale = rgb_images[..., :1] * std[0] + mean[0]
        kernel /= np.array(std, np.float32)[:, None]
        grayscale_kernel = kernel.sum(axis=2, keepdims=True)
        outputs = direct.convolve_direct(grayscale, grayscale_kernel, stride, pad_width)

        def make_window_masks(length: int) -> np.ndarray:
            """Return (windows, kernel_size) values: 1 inside the image and 0 in the padding."""
            is_inside = np.pad(np.ones(length, np.float32), pad_width)
            return sliding_window_view(is_inside, kernel_size)[::stride]

        # The mean is not subtracted from the padding, so its offset differs at the borders.
        row_masks = make_window_masks(grayscale.shape[1])
        column_masks = make_window_masks(grayscale.shape[2])
        tap_offsets = np.array(mean, np.float32) @ kernel
        offset = row_masks @ (column_masks @ tap_offsets).reshape(kernel_size, -1)
        return outputs - _add_batch_axis(offset.reshape(outputs.shape[1:]), len(outputs))

    return dispatch_by_platform(
        rgb_images, kernel, cpu=convolve_single_channel, plain=run_xla_convolution
    )


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _add_batch_axis(array: Array, batch_size: int) -> Array:
    """Repeat ``array`` along a new first axis of length ``batch_size``."""
    return jnp.broadcast_to(array, (batch_size, *array.shape))


# In the backward pass, XLA adds slices much faster than it reduces over the first axis.
_add_batch_axis.defvjp(
    fwd=lambda array, batch_size: (_add_batch_axis(array, batch_size), None),
    bwd=lambda _batch_size, _residuals, cotangent: (sum(cotangent),),
)
