"""Exact quantiles by radix selection, as XLA's sort is very slow on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

KEY_BITS = 32
DIGIT_BITS = (12, 10, 10)  # a partition of KEY_BITS, most significant digit first
SIGN_BIT = np.uint32(1 << 31)


def compute_histogram(bin_indices: Array, bin_count: int) -> Array:
    """Count the occurrences of each index in [0, ``bin_count``), ignoring all other values."""
    counts = jnp.zeros(bin_count, jnp.int32)
    return counts.at[bin_indices.ravel()].add(1, mode="drop", wrap_negative_indices=False)


def _select_order_statistics(values: Array, mask: Array, ranks: Array) -> Array:
    """Return ``sort(values[mask])[ranks]``, determining each result's bits one digit at a time."""
    bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
    keys = jnp.where(bits >= SIGN_BIT, ~bits, bits | SIGN_BIT)  # sorts in the order of the floats
    prefixes = jnp.zeros(len(ranks), jnp.uint32)  # the leading key bits determined for each rank
    remaining_bits = KEY_BITS
    for digit_bits in DIGIT_BITS:
        # Each value and each rank is assigned the histogram of the first rank with its prefix.
        # For the first digit all prefixes are empty, so there is one histogram.
        histogram_by_value = jnp.zeros(values.shape, jnp.int32)
        histogram_by_rank = jnp.zeros(1, jnp.int32)
        if remaining_bits < KEY_BITS:
            histogram_by_value += len(ranks)  # out of range, which drops values with no match
            histogram_by_rank = (prefixes[:, None] == prefixes).argmax(axis=1)
            for index in reversed(range(len(ranks))):
                has_prefix = (keys >> remaining_bits) == prefixes[index]
                histogram_by_value = jnp.where(has_prefix, index, histogram_by_value)
        histogram_count = len(histogram_by_rank)
        remaining_bits -= digit_bits
        radix = 1 << digit_bits
        digits = ((keys >> remaining_bits) & (radix - 1)).astype(jnp.int32)
        bin_indices = jnp.where(mask, (histogram_by_value << digit_bits) | digits, -1)
        counts = compute_histogram(bin_indices, histogram_count * radix)
        cumulative_counts = counts.reshape(histogram_count, -1)[histogram_by_rank].cumsum(axis=1)
        is_lower_digit = cumulative_counts <= ranks[:, None]
        prefixes = (prefixes << digit_bits) | is_lower_digit.sum(axis=1).astype(jnp.uint32)
        ranks -= jnp.where(is_lower_digit, cumulative_counts, 0).max(axis=1)
    selected_bits = jnp.where(prefixes >= SIGN_BIT, prefixes ^ SIGN_BIT, ~prefixes)
    return jax.lax.bitcast_convert_type(selected_bits, jnp.float32)


def compute_percentiles(values: Array, mask: Array, percents: tuple[int, ...]) -> Array:
    """Return ``np.percentile(values[mask], percents)`` for float32 ``values``."""
    max_rank = mask.sum() - 1
    percent_array = np.array(percents, np.int32)
    # This is divmod(max_rank × percent, 100): exact in integers, and split to avoid int32 overflow.
    lower_ranks = max_rank // 100 * percent_array + max_rank % 100 * percent_array // 100
    remainders = max_rank % 100 * percent_array % 100
    upper_ranks = jnp.minimum(lower_ranks + 1, max_rank)
    ranks = jnp.concatenate([lower_ranks, upper_ranks])
    lower, upper = jnp.split(_select_order_statistics(values, mask, ranks), 2)
    return lower + (upper - lower) * remainders / 100
