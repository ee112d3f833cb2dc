"""First-order features: statistics of the intensity distribution in a region."""

import jax.numpy as jnp
from jax import Array

from covidjax.radiomics.quantiles import compute_percentiles
from covidjax.radiomics.texture import compute_entropy, compute_ratio

FIRST_ORDER_NAMES = (
    "10Percentile", "90Percentile", "Energy", "Entropy", "InterquartileRange", "Kurtosis",
    "Maximum", "MeanAbsoluteDeviation", "Mean", "Median", "Minimum", "Range",
    "RobustMeanAbsoluteDeviation", "RootMeanSquared", "Skewness", "TotalEnergy", "Uniformity",
    "Variance",
)  # fmt: skip


def compute_first_order_features(image: Array, mask: Array, histogram: Array) -> list[Array]:
    """Return one scalar for each of ``FIRST_ORDER_NAMES``, taking a pixel to have unit area.

    Args:
        image: Shape (height, width).
        mask: The region of interest, with the shape of ``image``.
        histogram: Shape (gray_level_count,). The region's pixel count at each gray level.
    """

    def compute_mean(values: Array, where: Array = mask) -> Array:
        return compute_ratio(jnp.where(where, values, 0).sum(), where.sum())

    p10, p25, median, p75, p90 = compute_percentiles(image, mask, (10, 25, 50, 75, 90))
    minimum = jnp.where(mask, image, jnp.inf).min()
    maximum = jnp.where(mask, image, -jnp.inf).max()
    centered = image - median  # exactly zero in a constant region
    mean_offset = compute_mean(centered)
    mean = median + mean_offset
    deviations = centered - mean_offset
    variance, third_moment, fourth_moment = (compute_mean(deviations**power) for power in (2, 3, 4))
    robust_mask = mask & (image >= p10) & (image <= p90)
    mean_square = variance + mean**2
    probabilities = histogram / histogram.sum()
    features = {
        "10Percentile": p10,
        "90Percentile": p90,
        "Energy": mean_square * mask.sum(),
        "Entropy": compute_entropy(probabilities),
        "InterquartileRange": p75 - p25,
        "Kurtosis": compute_ratio(fourth_moment, variance**2),
        "Maximum": maximum,
        "MeanAbsoluteDeviation": compute_mean(jnp.abs(deviations)),
        "Mean": mean,
        "Median": median,
        "Minimum": minimum,
        "Range": maximum - minimum,
        "RobustMeanAbsoluteDeviation": compute_mean(
            jnp.abs(centered - compute_mean(centered, robust_mask)), robust_mask
        ),
        "RootMeanSquared": jnp.sqrt(mean_square),
        "Skewness": compute_ratio(third_moment, variance**1.5),
        "TotalEnergy": mean_square * mask.sum(),
        "Uniformity": (probabilities**2).sum(),
        "Variance": variance,
    }
    return [features[name] for name in FIRST_ORDER_NAMES]
