"""Texture features of the gray-level co-occurrence (GLCM) and dependence (GLDM) matrices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.radiomics.quantiles import compute_histogram

GLCM_NAMES = (
    "Autocorrelation", "JointAverage", "ClusterProminence", "ClusterShade", "ClusterTendency",
    "Contrast", "Correlation", "DifferenceAverage", "DifferenceEntropy", "DifferenceVariance",
    "JointEnergy", "JointEntropy", "Imc1", "Imc2", "Idm", "Idmn", "Id", "Idn", "InverseVariance",
    "MaximumProbability", "SumEntropy", "SumSquares",
)  # fmt: skip
GLDM_NAMES = (
    "DependenceEntropy", "DependenceNonUniformity", "DependenceNonUniformityNormalized",
    "DependenceVariance", "GrayLevelNonUniformity", "GrayLevelVariance", "HighGrayLevelEmphasis",
    "LargeDependenceEmphasis", "LargeDependenceHighGrayLevelEmphasis",
    "LargeDependenceLowGrayLevelEmphasis", "LowGrayLevelEmphasis", "SmallDependenceEmphasis",
    "SmallDependenceHighGrayLevelEmphasis", "SmallDependenceLowGrayLevelEmphasis",
)  # fmt: skip
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))  # (row offset, column offset)
MAX_DEPENDENCE = 9  # a pixel and its eight neighbors


def compute_ratio(numerator: Array, denominator: Array, default: float = 0) -> Array:
    """Return ``numerator / denominator`` where ``denominator`` is positive, else ``default``."""
    return jnp.where(denominator > 0, numerator / denominator, default)


def compute_entropy(probabilities: Array) -> Array:
    """Return the Shannon entropy of ``probabilities`` in bits."""
    return -(probabilities * jnp.log2(jnp.where(probabilities > 0, probabilities, 1))).sum()


def quantize_image(image: Array, mask: Array, bin_width: float) -> tuple[Array, Array]:
    """Convert intensities to gray levels, numbered from 0 at the region's minimum.

    Args:
        image: Shape (height, width).
        mask: The region of interest, with the shape of ``image``.
        bin_width: The intensity range of one gray level.

    Returns:
        The (height + 2, width + 2) gray levels, with −1 outside ``mask`` and in the one-pixel
        border, and the number of gray levels that the region spans.
    """
    bins = jnp.floor(image / bin_width)
    # XLA may multiply by the reciprocal instead, which can misplace a value on a bin edge.
    bins += ((bins + 1) * bin_width <= image) * 1.0 - (bins * bin_width > image)
    gray_levels = jnp.where(mask, bins - jnp.where(mask, bins, jnp.inf).min(), -1)
    return jnp.pad(gray_levels.astype(jnp.int32), 1, constant_values=-1), gray_levels.max() + 1


def _get_neighbors(gray_levels: Array, row_offset: int, column_offset: int) -> Array:
    """Return the gray level at the given offset from each pixel inside the border."""
    padded_height, padded_width = gray_levels.shape
    return gray_levels[
        1 + row_offset : padded_height - 1 + row_offset,
        1 + column_offset : padded_width - 1 + column_offset,
    ]


def compute_cooccurrence_matrices(gray_levels: Array, gray_level_count: int) -> Array:
    """Return the symmetric GLCMs of the ``gray_levels`` from ``quantize_image``.

    The result has shape (directions, gray_level_count, gray_level_count).
    """
    centers = _get_neighbors(gray_levels, 0, 0)
    histograms = []
    for direction in DIRECTIONS:
        neighbors = _get_neighbors(gray_levels, *direction)
        pair_indices = jnp.where(neighbors >= 0, centers * gray_level_count + neighbors, -1)
        histograms.append(compute_histogram(pair_indices, gray_level_count**2))
    shape = -1, gray_level_count, gray_level_count
    directed_counts = jnp.stack(histograms).reshape(shape).astype(jnp.float32)
    return directed_counts + directed_counts.swapaxes(1, 2)


def compute_dependence_matrix(gray_levels: Array, gray_level_count: int) -> Array:
    """Return the GLDM of the ``gray_levels`` from ``quantize_image``.

    It has shape (gray_level_count, MAX_DEPENDENCE). Entry (i, j) counts the pixels of gray level i
    that have j neighbors of the same gray level.
    """
    centers = _get_neighbors(gray_levels, 0, 0)
    equal_neighbor_counts: Array | int = 0
    for row_offset, column_offset in DIRECTIONS:
        for sign in (1, -1):
            neighbors = _get_neighbors(gray_levels, sign * row_offset, sign * column_offset)
            equal_neighbor_counts += (neighbors == centers).astype(jnp.int32)
    bin_indices = centers * MAX_DEPENDENCE + equal_neighbor_counts
    counts = compute_histogram(bin_indices, gray_level_count * MAX_DEPENDENCE)
    return counts.reshape(gray_level_count, MAX_DEPENDENCE).astype(jnp.float32)


def compute_glcm_features(matrices: Array, gray_level_span: Array) -> list[Array]:
    """Return one scalar for each of ``GLCM_NAMES``, averaged over the directions that have pairs.

    Args:
        matrices: The GLCMs, of shape (directions, gray_level_count, gray_level_count).
        gray_level_span: The number of gray levels that the region spans.
    """
    features = jax.vmap(_compute_direction_features, (0, None))(matrices, gray_level_span)
    has_pairs = matrices.any(axis=(1, 2))
    return [
        compute_ratio((features[name] * has_pairs).sum(), has_pairs.sum()) for name in GLCM_NAMES
    ]


def _compute_direction_features(counts: Array, gray_level_span: Array) -> dict[str, Array]:
    """Return the features of one direction's GLCM ``counts``, by name."""
    gray_level_count = len(counts)
    joint = compute_ratio(counts, counts.sum())
    # The matrix is symmetric, so its two marginal distributions are equal.
    marginal = compute_ratio(counts.sum(axis=1), counts.sum())
    gray_levels = jnp.arange(1.0, gray_level_count + 1)
    rows, columns = jnp.indices(counts.shape)
    # The probability mass functions (PMFs) of |i − j| and i + j for a pair of gray levels (i, j).
    difference_pmf = jnp.zeros(gray_level_count).at[jnp.abs(rows - columns)].add(joint)
    differences = gray_levels - 1
    sum_pmf = jnp.zeros(2 * gray_level_count - 1).at[rows + columns].add(joint)
    mean = (marginal * gray_levels).sum()
    mean_difference = (difference_pmf * differences).sum()
    variance = (marginal * (gray_levels - mean) ** 2).sum()
    covariance = (joint * jnp.outer(gray_levels - mean, gray_levels - mean)).sum()
    centered_sums = np.arange(2, 2 * gray_level_count + 1) - 2 * mean
    probability_ratios = jnp.where(joint > 0, joint / jnp.outer(marginal, marginal), 1)
    mutual_information = jnp.maximum((joint * jnp.log2(probability_ratios)).sum(), 0)
    return {
        "Autocorrelation": covariance + mean**2,
        "JointAverage": mean,
        "ClusterProminence": (sum_pmf * centered_sums**4).sum(),
        "ClusterShade": (sum_pmf * centered_sums**3).sum(),
        "ClusterTendency": (sum_pmf * centered_sums**2).sum(),
        "Contrast": (difference_pmf * differences**2).sum(),
        "Correlation": compute_ratio(covariance, variance, default=1),
        "DifferenceAverage": mean_difference,
        "DifferenceEntropy": compute_entropy(difference_pmf),
        "DifferenceVariance": (difference_pmf * (differences - mean_difference) ** 2).sum(),
        "JointEnergy": (joint**2).sum(),
        "JointEntropy": compute_entropy(joint),
        "Imc1": compute_ratio(-mutual_information, compute_entropy(marginal)),
        "Imc2": jnp.sqrt(-jnp.expm1(-2 * mutual_information)),
        "Idm": (difference_pmf / (1 + differences**2)).sum(),
        "Idmn": (difference_pmf / (1 + (differences / gray_level_span) ** 2)).sum(),
        "Id": (difference_pmf / (1 + differences)).sum(),
        "Idn": (difference_pmf / (1 + differences / gray_level_span)).sum(),
        "InverseVariance": compute_ratio(difference_pmf, differences**2).sum(),
        "MaximumProbability": joint.max(),
        "SumEntropy": compute_entropy(sum_pmf),
        "SumSquares": variance,
    }


def compute_gldm_features(counts: Array) -> list[Array]:
    """Return one scalar for each of ``GLDM_NAMES``, from the dependence matrix ``counts``."""
    pixel_count = counts.sum()
    probabilities = counts / pixel_count
    gray_levels, dependences = np.indices(counts.shape, np.float32) + 1
    normalized_nonuniformity = (probabilities.sum(axis=0) ** 2).sum()

    def compute_mean(values: Array | np.ndarray) -> Array:
        return (probabilities * values).sum()

    features = {
        "DependenceEntropy": compute_entropy(probabilities),
        "DependenceNonUniformity": normalized_nonuniformity * pixel_count,
        "DependenceNonUniformityNormalized": normalized_nonuniformity,
        "DependenceVariance": compute_mean((dependences - compute_mean(dependences)) ** 2),
        "GrayLevelNonUniformity": (probabilities.sum(axis=1) ** 2).sum() * pixel_count,
        "GrayLevelVariance": compute_mean((gray_levels - compute_mean(gray_levels)) ** 2),
    }
    # Each emphasis is the mean of a dependence weight times a gray-level weight.
    dependence_weights = {
        "": 1,
        "LargeDependence": dependences**2,
        "SmallDependence": dependences**-2,
    }
    gray_level_weights = {"": 1, "HighGrayLevel": gray_levels**2, "LowGrayLevel": gray_levels**-2}
    for dependence_name, dependence_weight in dependence_weights.items():
        for gray_level_name, gray_level_weight in gray_level_weights.items():
            weights = np.multiply(dependence_weight, gray_level_weight)
            features[f"{dependence_name}{gray_level_name}Emphasis"] = compute_mean(weights)
    return [features[name] for name in GLDM_NAMES]
