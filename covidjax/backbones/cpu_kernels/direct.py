"""XLA's convolution, with a custom backward pass that stays fast inside a loop.

Inside a loop, XLA's CPU backend is tens of times slower on the layouts of JAX's default gradient.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.backbones.cpu_kernels.windows import (
    get_transpose_padding,
    pad_feature_maps,
    slice_taps,
)

IM2COL_CHUNK_SIZE = 4  # images per patch matrix, so that it stays in the CPU cache
MAX_SMALL_PRODUCT_COUNT = 40_000_000  # up to here, im2col gains nothing and is slow to compile

_convolve_nhwc = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_direct(feature_maps: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Convolve ``feature_maps`` with a square ``kernel``.

    Args:
        feature_maps: Shape (batch, height, width, input_channels).
        kernel: Shape (kernel_size, kernel_size, input_channels, output_channels).
        stride: The stride on both spatial axes.
        padding: The zero padding on each side, in pixels.

    Returns:
        Shape (batch, output_height, output_width, output_channels).
    """
    return _convolve_nhwc(feature_maps, kernel, (stride, stride), [(padding, padding)] * 2)


def _run_forward_pass(
    feature_maps: Array, kernel: Array, stride: int, padding: int
) -> tuple[Array, tuple[Array, Array]]:
    """Return the output and the residuals: the forward rule of ``convolve_direct``."""
    return convolve_direct(feature_maps, kernel, stride, padding), (feature_maps, kernel)


def _compute_gradients(
    stride: int, padding: int, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Return the input and kernel gradients: the backward rule of ``convolve_direct``."""
    feature_maps, kernel = residuals
    kernel_size = len(kernel)
    transpose_padding = get_transpose_padding(feature_maps, kernel_size, stride, padding)
    flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    input_gradient = _convolve_nhwc(
        cotangent, flipped_kernel, (1, 1), transpose_padding, lhs_dilation=(stride, stride)
    )
    is_small = cotangent.size * math.prod(kernel.shape[:3]) <= MAX_SMALL_PRODUCT_COUNT
    compute_gradient = _convolve_over_batch if is_small else _multiply_patch_matrices
    return input_gradient, compute_gradient(feature_maps, kernel, cotangent, stride, padding)


def _convolve_over_batch(
    feature_maps: Array, kernel: Array, cotangent: Array, stride: int, padding: int
) -> Array:
    """Return the kernel's gradient as one convolution, whose channels are the batch."""
    # The barriers keep XLA from folding the transposes into the convolution's layout.
    operands = feature_maps.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3)
    inputs, filters = jax.lax.optimization_barrier(operands)
    paddings = [(padding, padding)] * 2
    gradient = _convolve_nhwc(inputs, filters, (1, 1), paddings, rhs_dilation=(stride, stride))
    return jax.lax.optimization_barrier(gradient).transpose(1, 2, 0, 3)[
        : len(kernel), : len(kernel)
    ]


def _multiply_patch_matrices(
    feature_maps: Array, kernel: Array, cotangent: Array, stride: int, padding: int
) -> Array:
    """Return the kernel's gradient by im2col, which runs faster on large layers."""
    kernel_size = len(kernel)

    def accumulate_gradient(total: Array, chunk: list[Array]) -> tuple[Array, None]:
        input_chunk, cotangent_chunk = chunk
        taps = slice_taps(pad_feature_maps(input_chunk, padding), kernel_size, stride)
        patches = jnp.stack(taps, axis=-2).reshape(-1, math.prod(kernel.shape[:3]))
        chunk_gradient = patches.T @ cotangent_chunk.reshape(len(patches), -1)
        return total + chunk_gradient.reshape(total.shape), None

    chunk_size = math.gcd(len(feature_maps), IM2COL_CHUNK_SIZE)
    chunks = [
        array.reshape(-1, chunk_size, *array.shape[1:]) for array in (feature_maps, cotangent)
    ]
    return jax.lax.scan(accumulate_gradient, jnp.zeros_like(kernel), chunks)[0]


convolve_direct.defvjp(_run_forward_pass, _compute_gradients)
