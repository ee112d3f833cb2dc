"""The pure functions from resized images to probabilities, in two stages."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from covidjax.backbones.initialization import Variables
from covidjax.features.extractor import Extractor
from covidjax.features.network import extract_features
from covidjax.heads import HeadState
from covidjax.heads.interface import ScoreFn
from covidjax.inference.calibration import Calibration
from covidjax.segmentation.lung_crop import crop_to_lungs
from covidjax.segmentation.segmenter import compute_lung_mask

Networks = tuple[tuple[nn.Module, int], ...]  # each backbone's module and input size
Images = ArrayLike | tuple[ArrayLike, ...]


class ImageFeatures(NamedTuple):
    """What the networks compute for a batch of images.

    Attributes:
        features: All backbones' features, concatenated, shape (batch, feature_count).
        is_valid: Shape (batch,). False where lungs are needed but not found.
        first_inputs: The images that the first backbone received, shape (batch, size, size).
        lung_masks: For the lung region, soft masks with the shape of the images.
    """

    features: Array
    is_valid: Array
    first_inputs: Array
    lung_masks: Array | None = None


def list_networks(extractor: Extractor) -> Networks:
    return tuple((part.backbone.module, part.backbone.image_size) for part in extractor.parts)


def compute_image_features(
    networks: Networks,
    segmenter_variables: Variables | None,
    variables: Sequence[Variables],
    images: Images,
) -> ImageFeatures:
    """Run the segmenter, if there is one, and the backbones.

    Args:
        networks: Each backbone's module and input size.
        segmenter_variables: The segmenter's variables, or None for a model of the whole image.
        variables: Each backbone's Flax variables.
        images: Shape (batch, size, size) in [0, 1]. The size is the segmenter's working size, or
            else the backbones' input size. If those differ, a tuple with one array per backbone.
    """
    if segmenter_variables is None:
        inputs = images if isinstance(images, tuple) else (images,) * len(networks)
        first_inputs, masks = jnp.asarray(inputs[0]), None
        is_valid = jnp.ones(first_inputs.shape[0], bool)
    else:
        images = jnp.asarray(images)
        masks = jax.vmap(partial(compute_lung_mask, segmenter_variables))(images)
        crops = [jax.vmap(partial(crop_to_lungs, size))(images, masks) for _, size in networks]
        inputs, first_inputs, is_valid = tuple(crops), crops[0][:, 0], masks.any(axis=(1, 2))
    features = [
        extract_features(module, part_variables, part_inputs)
        for (module, _), part_variables, part_inputs in zip(
            networks, variables, inputs, strict=True
        )
    ]
    return ImageFeatures(jnp.hstack(features), is_valid, first_inputs, masks)


def classify_features(
    score_features: ScoreFn,
    head_state: HeadState,
    calibration: Calibration,
    features: Array,
    is_valid: Array,
) -> Array:
    """Return calibrated (batch, classes) probabilities, with NaN in the rows that are not valid.

    Args:
        score_features: The head's ``scores`` function.
        head_state: The head's fitted parameters.
        calibration: The map from class scores to probabilities.
        features: Shape (batch, feature_count).
        is_valid: Shape (batch,).
    """
    return jnp.where(is_valid[:, None], calibration(score_features(head_state, features)), jnp.nan)


def compute_probabilities(
    networks: Networks,
    score_features: ScoreFn,
    segmenter_variables: Variables | None,
    variables: Sequence[Variables],
    head_state: HeadState,
    calibration: Calibration,
    images: Images,
) -> Array:
    """Return ``classify_features`` of ``compute_image_features``, which describe the arguments."""
    features, is_valid, *_ = compute_image_features(
        networks, segmenter_variables, variables, images
    )
    return classify_features(score_features, head_state, calibration, features, is_valid)
