"""Initialization and merging of Flax variable trees."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

Variables = dict[str, Any]  # nested dicts of arrays: collection, module path, variable name


def merge_variables(*trees: Variables) -> Variables:
    """Return the union of ``trees``. Where paths collide, the last tree's leaf is used."""
    flat_variables = {}
    for tree in trees:
        flat_variables.update(flatten_dict(tree))
    return unflatten_dict(flat_variables)


def drop_variables(tree: Variables, excluded: Variables) -> Variables:
    """Return ``tree`` without the variables whose paths occur in ``excluded``."""
    excluded_paths = flatten_dict(excluded)
    return unflatten_dict(
        {path: leaf for path, leaf in flatten_dict(tree).items() if path not in excluded_paths}
    )


@functools.cache
def get_variable_shapes(module: nn.Module, image_size: int) -> Variables:
    """Return the variables of ``module`` as ``jax.ShapeDtypeStruct`` leaves, by tracing only."""
    return _initialize_missing_variables.eval_shape(module, image_size, np.uint32(0), {})


def initialize_variables(
    module: nn.Module, image_size: int, seed: int, preset_variables: Variables | None = None
) -> Variables:
    """Return the initial variables of ``module``.

    Args:
        module: A network that takes images of shape (batch, image_size, image_size).
        image_size: The height and width of the input, in pixels.
        seed: The seed of the random initializers.
        preset_variables: Variables to use unchanged, such as pretrained weights.

    Returns:
        ``preset_variables``, and all other variables from their layers' initializers.
    """
    preset_variables = preset_variables or {}
    missing = _initialize_missing_variables(module, image_size, np.uint32(seed), preset_variables)
    return merge_variables(missing, preset_variables)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialize_missing_variables(
    module: nn.Module, image_size: int, seed: jax.Array, preset_variables: Variables
) -> Variables:
    """Return only the variables that are not preset. See ``initialize_variables``."""
    images = jnp.zeros((1, image_size, image_size), jnp.float32)
    key = jax.random.key(seed, impl="rbg")  # compiles in a third of the default generator's time
    variables = module.init(key, images, mutable=["params", "batch_stats"])
    # Dropping them inside jit lets XLA eliminate the preset variables' initializers.
    return drop_variables(dict(variables), preset_variables)
