"""Data augmentation: random changes of pose and exposure, as large as those between real scans."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

MAX_ROTATION = 0.15  # radians
MAX_LOG_ZOOM = 0.1
MAX_SHIFT = 0.05  # of a side
MAX_LOG_GAMMA = 0.2


def augment_image(key: Array, image: Array) -> Array:
    """Rotate, zoom, shift and gamma-correct one (height, width) image in [0, 1].

    It is never mirrored: the heart's side is anatomy. A (2, height, width) lung crop moves together
    with its mask, and keeps its intensities, which are standardized.
    """
    draws = jax.random.uniform(key, (5,), minval=-1, maxval=1)
    angle, zoom = MAX_ROTATION * draws[0], jnp.exp(MAX_LOG_ZOOM * draws[1])
    shape = image.shape[-2:]
    center = (jnp.array(shape) - 1) / 2
    rows, columns = jnp.indices(shape) - center[:, None, None]
    origin = center * (1 + 2 * MAX_SHIFT * draws[2:4])
    cos, sin = zoom * jnp.cos(angle), zoom * jnp.sin(angle)
    source = [origin[0] + cos * rows - sin * columns, origin[1] + sin * rows + cos * columns]
    warp_image = partial(map_coordinates, coordinates=source, order=1, mode="nearest")
    if image.ndim == 3:
        return jax.vmap(warp_image)(image)
    return jnp.clip(warp_image(image), 0, 1) ** jnp.exp(MAX_LOG_GAMMA * draws[4])
