"""Random sampling. Row subsets are masks, so that shapes stay static under ``jit`` and ``vmap``."""

import jax
import jax.numpy as jnp
from jax import Array


def draw_symmetric_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw float32 values in [−1, 1). A draw of fewer rows gives the first rows of a larger one."""
    return jax.random.uniform(key, shape, jnp.float32, -1, 1)


def draw_stratified_mask(key: Array, class_mask: Array, sample_counts: Array) -> Array:
    """Sample rows of each class without replacement.

    Args:
        key: The PRNG key.
        class_mask: Shape (rows, classes). The rows that are eligible for each class.
        sample_counts: Shape (classes,), or a scalar. The maximum number of rows to draw per class.

    Returns:
        The mask of the drawn rows, of shape (rows,).
    """
    permutation = jnp.argsort(jax.random.bits(key, (len(class_mask),), jnp.uint32))
    shuffled_mask = jnp.asarray(class_mask)[permutation]
    is_drawn = (shuffled_mask & (shuffled_mask.cumsum(axis=0) <= sample_counts)).any(axis=1)
    return jnp.zeros_like(is_drawn).at[permutation].set(is_drawn)


def draw_undersampling_mask(key: Array, targets: Array, weights: Array, ratio: float) -> Array:
    """Select the whole minority class and a random subset of each larger class.

    Args:
        key: The PRNG key.
        targets: One-hot labels of shape (rows, classes).
        weights: Shape (rows,). Rows of weight 0 are never selected.
        ratio: The maximum size of a class, as a multiple of the minority class's size.

    Returns:
        The mask of the selected rows, of shape (rows,).
    """
    class_mask = (targets > 0) & (weights > 0)[:, None]
    class_counts = class_mask.sum(axis=0)
    minority_count = jnp.min(class_counts, where=class_counts > 0, initial=len(targets))
    return draw_stratified_mask(key, class_mask, jnp.round(ratio * minority_count))


def draw_holdout_mask(
    key: Array, targets: Array, weights: Array, groups: Array, fraction: float
) -> Array:
    """Select a random ``fraction`` of each class's groups to hold out.

    Args:
        key: The PRNG key.
        targets: One-hot labels of shape (rows, classes). A group with several labels is assigned
            to the highest class index among them.
        weights: Shape (rows,). The labels of rows of weight 0 are ignored.
        groups: Shape (rows,). Group indices in [0, rows).
        fraction: The group count is rounded down, so a class with few groups holds out none.

    Returns:
        The mask of the held-out rows, of shape (rows,).
    """
    labels = jnp.where(weights > 0, targets.argmax(axis=1), -1)
    group_labels = jax.ops.segment_max(labels, groups, num_segments=len(groups))
    class_mask = group_labels[:, None] == jnp.arange(targets.shape[1])
    holdout_counts = jnp.floor(fraction * class_mask.sum(axis=0))
    return draw_stratified_mask(key, class_mask, holdout_counts)[groups]
