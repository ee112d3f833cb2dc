"""Max pooling whose gradient needs no scatter."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


def apply_separable_max_pool(feature_maps: Array, padding: int) -> Array:
    """Apply 3 × 3 max pooling with stride 2 to NHWC ``feature_maps``, one axis at a time."""
    # Without the barrier, XLA would recompute the feature maps for each tap.
    feature_maps = jax.lax.optimization_barrier(feature_maps)
    for axis in (1, 2):
        pad_widths = [(0, 0)] * feature_maps.ndim
        pad_widths[axis] = (padding, padding)
        padded = jnp.pad(feature_maps, pad_widths, constant_values=-jnp.inf)
        span = padded.shape[axis] - 2
        slice_axis = partial(jax.lax.slice_in_dim, padded, stride=2, axis=axis)
        left, center, right = (slice_axis(start, start + span) for start in range(3))
        feature_maps = jnp.maximum(jnp.maximum(left, center), right)
    return feature_maps
