"""The lung region as a backbone's input: cropped, normalized, and blank outside the lungs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.backbones.texture_pooling import TARGET_MEAN, standardize_images
from covidjax.segmentation.boxes import crop_box, find_lung_box, paste_box


@partial(jax.jit, static_argnums=0)
def crop_to_lungs(size: int, image: Array, mask: Array) -> Array:
    """Return the image and the mask within the lungs' box, shape (2, size, size).

    The image is standardized by the lungs' pixels, and fades to their mean outside the mask.

    Args:
        size: The backbone's input size.
        image: A square image in [0, 1].
        mask: Its soft lung mask, of the same shape.
    """
    box = find_lung_box(mask)
    weights = crop_box(mask, box, size)
    # Masking comes first, so that no pixel outside the lungs is interpolated into them.
    pixels = crop_box(image * mask, box, size) / jnp.maximum(weights, 1e-6)
    with jax.default_matmul_precision("highest"):
        pixels = standardize_images(pixels[None], weights[None])[0]
    return jnp.stack([TARGET_MEAN + weights * (pixels - TARGET_MEAN), weights])


@partial(jax.jit, static_argnums=0)
def restore_image_frame(size: int, values: Array, mask: Array) -> Array:
    """Map square ``values``, which cover the crop for ``mask``, onto a (size, size) image."""
    return paste_box(values, find_lung_box(mask), size)
