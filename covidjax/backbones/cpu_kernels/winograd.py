"""Winograd convolution F(4 × 4, 3 × 3) (Lavin and Gray, 2016): a quarter of the multiplications.

Each 4 × 4 output tile is Aᵀ[(G k Gᵀ) ⊙ (Bᵀ d B)]A, where k is the 3 × 3 kernel, d is a 6 × 6 input
tile, and B, G and A are the input, kernel and output transforms. Over all channels and tiles, the
elementwise product ⊙ becomes 36 matrix products.
"""

import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

ArrayT = TypeVar("ArrayT", np.ndarray, Array)

OUTPUT_TILE_SIZE = 4
INPUT_TILE_SIZE = 6
B = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
).T
G = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32)
    / 24
)
A = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32
).T
MAX_CHUNK_ELEMENTS = 2**20  # of the input, so that a chunk's transform stays in the CPU cache


def transform_kernel(kernel: ArrayT) -> ArrayT:
    """Return G k Gᵀ of an HWIO ``kernel``, shape (36, input_channels, output_channels)."""
    return (np.kron(G, G) @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


@jax.custom_vjp
def convolve_winograd(feature_maps: Array, kernel: Array, transformed_kernel: Array) -> Array:
    """Convolve ``feature_maps`` with a 3 × 3 ``kernel``, at stride 1 and padding 1.

    Args:
        feature_maps: Shape (batch, height, width, input_channels).
        kernel: Shape (3, 3, input_channels, output_channels). Only the backward pass reads it.
        transformed_kernel: ``transform_kernel(kernel)``. The gradient goes to ``kernel`` instead.

    Returns:
        Shape (batch, height, width, output_channels).
    """
    return _apply_transformed_kernel(feature_maps, transformed_kernel)


def _run_forward_pass(
    feature_maps: Array, kernel: Array, transformed_kernel: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Return the output and the residuals: the forward rule of ``convolve_winograd``."""
    return convolve_winograd(feature_maps, kernel, transformed_kernel), (feature_maps, kernel)


def _compute_gradients(
    residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array, None]:
    """Return the input and kernel gradients: the backward rule of ``convolve_winograd``."""
    feature_maps, kernel = residuals
    flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    input_gradient = _apply_transformed_kernel(cotangent, transform_kernel(flipped_kernel))
    return input_gradient, _compute_kernel_gradient(feature_maps, cotangent), None


convolve_winograd.defvjp(_run_forward_pass, _compute_gradients)


def _transform_tiles(feature_maps: Array, matrix: np.ndarray, halo: int) -> Array:
    """Return M d Mᵀ for each tile d of ``feature_maps``, where M is ``matrix``.

    Args:
        feature_maps: Shape (batch, height, width, channels).
        matrix: Shape (6, 4 + 2 × halo).
        halo: The pixels by which each 4 × 4 tile is extended on each side.

    Returns:
        Shape (36, tile_count, channels).
    """
    # The trailing padding also rounds each axis up to a whole number of tiles.
    pad_widths = [(halo, halo + (-length) % OUTPUT_TILE_SIZE) for length in feature_maps.shape[1:3]]
    tiles = jnp.pad(feature_maps, [(0, 0), *pad_widths, (0, 0)])
    tile_size = matrix.shape[1]
    for axis in (-2, -3):
        span = tiles.shape[axis] - tile_size + 1
        taps = [
            lax.slice_in_dim(tiles, start, start + span, OUTPUT_TILE_SIZE, axis)
            for start in range(tile_size)
        ]
        tiles = jnp.stack([_sum_weighted_taps(taps, weights) for weights in matrix])
    return tiles.reshape(INPUT_TILE_SIZE**2, -1, tiles.shape[-1])


def _sum_weighted_taps(taps: list[Array], weights: np.ndarray) -> Array:
    """Return the sum of ``taps`` multiplied by scalar ``weights``, skipping zero weights."""
    terms = [lax.mul(weight, tap) for weight, tap in zip(weights, taps, strict=True) if weight != 0]
    return functools.reduce(lax.add, terms)


def _split_batch_into_chunks(feature_maps: Array) -> Array:
    """Reshape the batch axis of ``feature_maps`` to (chunk_count, chunk_size)."""
    max_chunk_size = max(MAX_CHUNK_ELEMENTS // feature_maps[0].size, 1)
    power_of_two = 2 ** (max_chunk_size.bit_length() - 1)
    chunk_size = math.gcd(len(feature_maps), power_of_two)
    return feature_maps.reshape(-1, chunk_size, *feature_maps.shape[1:])


@jax.jit  # so that layers of the same shape are traced once
def _apply_transformed_kernel(feature_maps: Array, transformed_kernel: Array) -> Array:
    """Convolve NHWC ``feature_maps``, padded by 1, with the result of ``transform_kernel``."""
    batch_size, height, width, _ = feature_maps.shape
    tile_size = OUTPUT_TILE_SIZE
    row_count = math.ceil(height / tile_size)
    column_count = math.ceil(width / tile_size)

    def convolve_chunk(chunk: Array) -> Array:
        products = _transform_tiles(chunk, B.T, halo=1) @ transformed_kernel
        tiles = jnp.dot(np.kron(A.T, A.T), products.reshape(INPUT_TILE_SIZE**2, -1))
        tiles = tiles.reshape(tile_size, tile_size, len(chunk), row_count, column_count, -1)
        # To (image, tile row, row in tile, tile column, column in tile, channel).
        tiles = tiles.transpose(2, 3, 0, 4, 1, 5)
        outputs = tiles.reshape(len(chunk), row_count * tile_size, column_count * tile_size, -1)
        return outputs[:, :height, :width]

    output_chunks = lax.map(convolve_chunk, _split_batch_into_chunks(feature_maps))
    return output_chunks.reshape(batch_size, height, width, -1)


@jax.jit
def _compute_kernel_gradient(feature_maps: Array, cotangent: Array) -> Array:
    """Return the HWIO kernel's gradient from the NHWC input and the output's ``cotangent``."""

    def accumulate_gradient(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        input_chunk, cotangent_chunk = chunk
        input_tiles = _transform_tiles(input_chunk, B.T, halo=1)
        return total + input_tiles.mT @ _transform_tiles(cotangent_chunk, A, halo=0), None

    input_chunks = _split_batch_into_chunks(feature_maps)
    zeros = jnp.zeros((INPUT_TILE_SIZE**2, feature_maps.shape[3], cotangent.shape[3]))
    cotangent_chunks = cotangent.reshape(*input_chunks.shape[:4], -1)
    total, _ = lax.scan(accumulate_gradient, zeros, (input_chunks, cotangent_chunks))
    gradient = jnp.dot(np.kron(G, G).T, total.reshape(INPUT_TILE_SIZE**2, -1))
    return gradient.reshape(3, 3, *total.shape[1:])
