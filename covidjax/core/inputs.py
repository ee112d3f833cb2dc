"""Conversion of a caller's features, weights and settings to the types that the heads take."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from covidjax.errors import InputError

FEATURE_DTYPES = (np.float64, np.float32)  # kept as they are; any other becomes the first
MAX_OFFSET_ROW_COUNT = 256  # an offset only has to lie among its column's values
MIN_OFFSET_TO_SPREAD_RATIO = 100  # below this, float32 keeps five digits of a column's variation


def compute_column_offsets(features: np.ndarray, weights: np.ndarray, config: object) -> np.ndarray:
    """Return the value to subtract from each column, so that float32 keeps its variation.

    Args:
        features: Shape (rows, feature_count).
        weights: Shape (rows,). Rows of weight 0 are ignored.
        config: The head's settings. If a shift would change the head's model, the offsets are 0.

    Returns:
        Shape (feature_count,): the median of a column that is far from 0, and otherwise 0.
    """
    is_shift_invariant = (
        getattr(config, "standardize", True)
        or getattr(config, "ranks", False)
        or getattr(config, "intercept", False)
    )
    if features.dtype == np.float32 or not is_shift_invariant:
        return np.zeros(features.shape[1])
    indices = np.flatnonzero(weights)
    sample = features[indices[:: math.ceil(len(indices) / MAX_OFFSET_ROW_COUNT)]]
    medians = np.quantile(sample, 0.5, axis=0, method="lower")
    spreads = np.median(np.abs(sample - medians), axis=0)
    return np.where(np.abs(medians) > MIN_OFFSET_TO_SPREAD_RATIO * spreads, medians, 0)


def round_features(features: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the finite ``features`` minus ``offsets`` as float32, subtracting before rounding.

    >>> round_features(np.array([[1.6e9 + 0.25]]), offsets=np.array([1.6e9]))
    array([[0.25]], dtype=float32)
    """
    if features.dtype == np.float32 and not offsets.any():
        return np.ascontiguousarray(features)
    with np.errstate(over="ignore"):
        rounded = np.subtract(features, offsets, out=np.empty(features.shape, np.float32))
    if np.isinf(rounded).any():
        row, column = np.argwhere(np.isinf(rounded))[0]
        raise InputError(
            f"Features must be within the range of float32, got {features[row, column]} in column "
            f"{column}. Rescale that column."
        )
    return rounded


def validate_weights(weights: ArrayLike | None, row_count: int, name: str) -> np.ndarray:
    """Return float32 weights of shape (row_count,), or raise an error that names ``name``.

    A scalar applies to every row, and None stands for 1.
    """
    try:
        values = np.asarray(1 if weights is None else weights, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from error
    if values.shape not in [(), (row_count,)]:
        raise InputError(
            f"{name} must be a scalar or have shape ({row_count},), got {values.shape}."
        )
    values = np.broadcast_to(values, row_count)
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    invalid_indices = np.flatnonzero(~np.isfinite(rounded) | (values < 0))
    if len(invalid_indices):
        raise InputError(
            f"{name} must be non-negative and finite in float32, got {values[invalid_indices[0]]} "
            f"at index {invalid_indices[0]}. Use 0 to ignore a row."
        )
    if not rounded.any():
        raise InputError(f"{name} is zero for every row; at least one weight must be positive.")
    return rounded


def convert_numpy_values(value: Any) -> Any:
    """Return a setting with Python numbers and lists instead of NumPy scalars and arrays."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return type(value)(map(convert_numpy_values, value))
    return value
