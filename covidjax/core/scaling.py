"""Feature standardization and rank transforms, so that a head's defaults suit any input scale."""

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.streaming import compute_column_range, reduce_rows

# Large enough to saturate any hidden node, and small enough that sums stay finite.
MAX_SCALED_MAGNITUDE = 1e15
KNOT_COUNT = 33


def fit_scaling(features: Array, weights: Array, standardize: bool = True) -> tuple[Array, Array]:
    """Return each column's weighted mean and reciprocal standard deviation.

    Args:
        features: Shape (rows, feature_count).
        weights: Shape (rows,).
        standardize: If false, return the identity transform: zeros and ones.

    Returns:
        The center and the scale, each of shape (feature_count,). A constant column has scale 0.
    """
    if not standardize:
        return jnp.zeros(features.shape[1], jnp.float32), jnp.ones(features.shape[1], jnp.float32)
    finfo = jnp.finfo(features.dtype)
    normalized_weights = (weights / weights.sum()).astype(features.dtype)
    minimum, maximum = compute_column_range(jnp.transpose, features, normalized_weights)
    # Dividing by the largest magnitude keeps the squares from overflowing or underflowing.
    max_abs = jnp.clip(jnp.maximum(maximum, -minimum), finfo.tiny / finfo.eps, finfo.max / 8)

    def compute_moment(origin: Array, power: int) -> Array:
        def accumulate_chunk(total: Array, chunk_weights: Array, chunk_features: Array) -> Array:
            deviations = jnp.where(chunk_weights[:, None] > 0, chunk_features / max_abs - origin, 0)
            return total + (chunk_weights[:, None] * deviations**power).sum(axis=0)

        return reduce_rows(accumulate_chunk, jnp.zeros_like(max_abs), normalized_weights, features)

    # Summing deviations from the midrange avoids the rounding error of a large common offset.
    midrange = (minimum / max_abs + maximum / max_abs) / 2
    mean = midrange + compute_moment(midrange, 1)
    std = jnp.sqrt(compute_moment(mean, 2))
    return mean * max_abs, jnp.where(std > 2 * finfo.eps, 1 / (std * max_abs), 0)


def apply_scaling(features: Array, center: Array, scale: Array) -> Array:
    """Standardize ``features`` with the ``center`` and ``scale`` from ``fit_scaling``."""
    return jnp.clip((features - center) * scale, -MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE)


def fit_ranks(features: Array, weights: Array) -> Array:
    """Return (KNOT_COUNT, feature_count) evenly spaced quantiles of the rows of positive weight."""
    masked_features = jnp.where((weights > 0)[:, None], features, jnp.nan)
    probabilities = jnp.linspace(0, 1, KNOT_COUNT, dtype=jnp.float32)
    return jnp.nanquantile(masked_features, probabilities, axis=0).astype(jnp.float32)


def apply_ranks(features: Array, knots: Array) -> Array:
    """Replace each value by its interpolated rank among the training rows.

    Unlike standardization, this keeps a few outliers from compressing the rest of a column.

    Args:
        features: Shape (rows, feature_count).
        knots: The quantiles from ``fit_ranks``, of shape (KNOT_COUNT, feature_count).

    Returns:
        The ranks, centered and scaled to unit variance, with the shape of ``features``.
    """

    def accumulate_interval(ranks: Array, interval: tuple[Array, Array]) -> tuple[Array, None]:
        lower, upper = interval
        fraction = jnp.clip((features - lower) / (upper - lower), 0, 1)
        # An interval of zero width is a step function, with ties counted as one half.
        increment = jnp.where(upper > lower, fraction, (jnp.sign(features - lower) + 1) / 2)
        return ranks + increment, None

    edges = knots.astype(features.dtype)
    ranks, _ = jax.lax.scan(accumulate_interval, jnp.zeros_like(features), (edges[:-1], edges[1:]))
    return (ranks / (KNOT_COUNT - 1) - 0.5) * 12**0.5  # uniform on [0, 1] has variance 1/12
