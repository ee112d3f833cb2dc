"""Pooling of feature maps over the whole image, or over the lungs.

A backbone's input is a batch of images, shape (batch, size, size), or of images stacked with their
lung masks, shape (batch, 2, size, size). A mask is a pooling weight in [0, 1] for each pixel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

VARIANCE_EPSILON = 1e-12  # keeps the square root's gradient finite on constant feature maps
MIN_WEIGHT = 1e-6  # keeps the result finite for an empty mask


def call_backbone(backbone: Callable[..., Any], inputs: Array, train: bool = False) -> Any:
    """Return the activations of a bound ``backbone`` for either shape of ``inputs``."""
    if inputs.ndim == 3:
        return backbone(inputs, train)
    return backbone(inputs[:, 0], train, masks=inputs[:, 1])


def compute_position_weights(masks: Array, grid_shape: tuple[int, ...]) -> Array:
    """Resize (batch, size, size) ``masks`` to positive weights of shape (batch, *grid_shape)."""
    return jax.image.resize(masks, (len(masks), *grid_shape), "linear") + MIN_WEIGHT


def pool_mean(feature_maps: Array, masks: Array | None) -> Array:
    """Return the (batch, channels) means of NHWC ``feature_maps``, within ``masks`` if given."""
    if masks is None:
        return feature_maps.mean(axis=(1, 2))
    weights = compute_position_weights(masks, feature_maps.shape[1:3])
    weights /= weights.sum(axis=(1, 2), keepdims=True)
    return jnp.einsum("bhw,bhwc->bc", weights, feature_maps).astype(feature_maps.dtype)


def pool_mean_and_std(feature_maps: Array, masks: Array | None) -> tuple[Array, Array]:
    """Return ``pool_mean`` and the standard deviations over the same positions."""
    mean = pool_mean(feature_maps, masks)
    variance = pool_mean(jnp.square(feature_maps - mean[:, None, None]), masks)
    return mean, jnp.sqrt(variance + VARIANCE_EPSILON)
