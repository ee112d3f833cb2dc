"""Boxes around an image's content and its lungs, and resampling to and from a box.

These are pure functions with static shapes. A box has shape (2, 2): the (row, column) of its first
corner and of the opposite one, as fractions of the image's height and width.
"""

import jax
import jax.numpy as jnp
from jax import Array

# A row or column whose values, in [0, 1], vary less than this belongs to a border or to padding.
MIN_CONTENT_STD = 0.01
# The lungs' box extends this many standard deviations from their centroid, along (rows, columns).
LUNG_BOX_RADII = (2.2, 1.9)
MIN_BOX_RADIUS = 0.08  # limits the magnification at the apex and the base


def find_content_box(image: Array) -> Array:
    """Return the box of a square ``image`` without its uniform borders, bars and padding."""
    size = len(image)
    is_inside = jnp.ones((2, size), bool)
    for _ in range(2):  # the second round finds bars inside a frame of another color
        is_content = jnp.stack(
            [
                image.std(axis=1, where=is_inside[1]) > MIN_CONTENT_STD,
                image.std(axis=0, where=is_inside[0, :, None]) > MIN_CONTENT_STD,
            ]
        )
        # Without any content, both argmaxes are 0, which gives the whole image.
        start, stop = is_content.argmax(axis=1), size - is_content[:, ::-1].argmax(axis=1)
        is_inside = (jnp.arange(size) >= start[:, None]) & (jnp.arange(size) < stop[:, None])
    return jnp.stack([start, stop]).astype(jnp.float32) / size


def find_lung_box(mask: Array) -> Array:
    """Return the box around a square, soft ``mask``.

    It is computed from the mask's moments, which a few wrong pixels barely move.
    """
    coordinates = (jnp.arange(len(mask), dtype=jnp.float32) + 0.5) / len(mask)
    profiles = jnp.stack([mask.sum(axis=1), mask.sum(axis=0)]) + 1e-9
    profiles /= profiles.sum(axis=1, keepdims=True)
    center = (profiles * coordinates).sum(axis=1)
    std = jnp.sqrt((profiles * jnp.square(coordinates - center[:, None])).sum(axis=1))
    radii = jnp.maximum(std * jnp.array(LUNG_BOX_RADII, jnp.float32), MIN_BOX_RADIUS)
    return jnp.stack([center - radii, center + radii])


def crop_box(image: Array, box: Array, size: int) -> Array:
    """Resample ``box`` of a square ``image`` to (size, size), with zeros outside the image."""
    scale = size / (box[1] - box[0])
    return jax.image.scale_and_translate(
        image, (size, size), (0, 1), scale / len(image), -box[0] * scale, "linear"
    )


def paste_box(crop: Array, box: Array, size: int) -> Array:
    """Invert ``crop_box``: return (size, size) values with ``crop`` in ``box``, else zeros."""
    image_corners = jnp.arange(2, dtype=jnp.float32)[:, None]
    return crop_box(crop, (image_corners - box[0]) / (box[1] - box[0]), size)
