"""Flax's layers with the defaults that the backbones share."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from covidjax.backbones.cpu_kernels import batch_norm
from covidjax.backbones.cpu_kernels.convolution import Convolution
from covidjax.backbones.cpu_kernels.grayscale_stem import convolve_replicated_grayscale
from covidjax.backbones.cpu_kernels.pooling import apply_separable_max_pool
from covidjax.core.implementation import dispatch_by_platform

# The key of the activation, and of its perturbation, that heat maps are computed from.
SALIENCY_LAYER = "watched"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

KERNEL_INIT = nn.initializers.glorot_uniform()
Conv = partial(
    nn.Conv, use_bias=False, kernel_init=KERNEL_INIT, conv_general_dilated_cls=Convolution
)
Dense = partial(nn.Dense, kernel_init=KERNEL_INIT)
BatchNorm = batch_norm.BatchNorm


def normalize_rgb_channels(
    images: Array, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD
) -> Array:
    """Repeat grayscale ``images`` along a new last axis, and standardize each color channel."""
    return (images[..., None] - jnp.array(mean, images.dtype)) / jnp.array(std, images.dtype)


def apply_rgb_stem(
    images: Array,
    features: int,
    kernel_size: tuple[int, int],
    mean: tuple[float, ...] = IMAGENET_MEAN,
    std: tuple[float, ...] = IMAGENET_STD,
    **options: Any,
) -> Array:
    """Apply the first convolution of a network for color images to grayscale ``images``.

    Args:
        images: Shape (batch, height, width), in [0, 1].
        features: The number of output channels.
        kernel_size: The kernel's height and width, which must be equal.
        mean: The mean of each color channel, for normalization.
        std: The standard deviation of each color channel, for normalization.
        **options: Further arguments of ``Conv``.

    Returns:
        Shape (batch, output_height, output_width, features).
    """
    convolve = partial(convolve_replicated_grayscale, mean=mean, std=std)
    conv = Conv(
        features,
        kernel_size,
        conv_general_dilated=convolve,
        conv_general_dilated_cls=None,
        **options,
    )
    return conv(normalize_rgb_channels(images, mean, std))


def max_pool(feature_maps: Array, padding: int = 1) -> Array:
    """Apply 3 × 3 max pooling with stride 2 to NHWC ``feature_maps``."""
    return dispatch_by_platform(
        feature_maps,
        cpu=partial(apply_separable_max_pool, padding=padding),
        plain=lambda inputs: nn.max_pool(inputs, (3, 3), (2, 2), [(padding, padding)] * 2),
    )
