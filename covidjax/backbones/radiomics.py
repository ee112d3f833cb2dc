"""BLCov's radiomics features, as a backbone without trainable parameters."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covidjax.backbones.backbone import Backbone
from covidjax.radiomics import radiomics_features

STEPS_PER_GRAY_LEVEL = 256


def scale_images_to_gray_levels(images: Array, steps: int = STEPS_PER_GRAY_LEVEL) -> Array:
    """Min-max scale each of ``images`` to [0, 255], rounded to multiples of 1 / ``steps``."""
    images -= images.min(axis=(-2, -1), keepdims=True)
    images /= jnp.maximum(images.max(axis=(-2, -1), keepdims=True), 1e-30)
    # Rounding removes the floating-point noise that decoding and resizing add to constant regions.
    return jnp.round(images * (255 * steps)) / steps


class Radiomics(nn.Module):
    """Computes 270 radiomics ``features`` for each grayscale image, within its mask if given."""

    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        regions = None if masks is None else masks > 0.5
        return {"features": radiomics_features(scale_images_to_gray_levels(images), regions)}


VARIANTS = (Backbone("radiomics", Radiomics(), image_size=512),)
