"""Preprocessing and pooling for the texture features, which suppress file artifacts."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.backbones.region_pooling import pool_mean_and_std

# Finer detail depends more on a file's resolution and compression than on the lungs.
BLUR_SIGMA_PIXELS = 0.8
TARGET_MEAN = 0.5
TARGET_STD = 0.25
MIN_STD = 1e-3  # keeps a blank image blank


def standardize_images(images: Array, masks: Array | None) -> Array:
    """Give (batch, size, size) ``images`` the target mean and deviation within their ``masks``."""
    mean, std = pool_mean_and_std(images[..., None], masks)
    scale = TARGET_STD / jnp.maximum(std[..., None], MIN_STD)
    return TARGET_MEAN + scale * (images - mean[..., None])


def blur_and_standardize_images(images: Array, masks: Array | None = None) -> Array:
    """Gaussian-blur (batch, size, size) ``images``, and then standardize them."""
    coordinates = np.arange(images.shape[1], dtype=np.float32)
    distances = abs(coordinates - coordinates[:, None]) / BLUR_SIGMA_PIXELS
    blur_matrix = np.exp(-(distances**2) / 2) * (distances < 4)  # truncated at 4 sigma
    blur_matrix /= blur_matrix.sum(axis=1, keepdims=True)
    return standardize_images(blur_matrix @ images @ blur_matrix.T, masks)


def pool_texture(layer_outputs: list[Array], masks: Array | None) -> Array:
    """Concatenate the per-channel means and standard deviations of NHWC ``layer_outputs``."""
    statistics = [value for maps in layer_outputs for value in pool_mean_and_std(maps, masks)]
    return jnp.concatenate(statistics, axis=1)
