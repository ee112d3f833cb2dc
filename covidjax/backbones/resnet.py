"""ResNet-18 (He, Zhang, Ren and Sun, 2016), with timm's and torchvision's layer structure."""

import dataclasses
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones import recipes, texture_pooling
from covidjax.backbones.backbone import Backbone, Pretrained
from covidjax.backbones.layers import SALIENCY_LAYER, BatchNorm, Conv, apply_rgb_stem, max_pool
from covidjax.backbones.region_pooling import pool_mean

STAGE_NAMES: tuple[str, ...] = ("layer1", "layer2", "layer3", "layer4")


class Block(nn.Module):
    """The basic residual block."""

    output_channels: int
    stride: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, feature_maps: Array, train: bool) -> Array:
        conv = partial(Conv, self.output_channels, dtype=self.dtype)
        norm = partial(BatchNorm, use_running_average=not train, dtype=self.dtype)
        branch = conv((3, 3), self.stride, padding=1, name="conv1")(feature_maps)
        branch = nn.relu(norm(name="bn1")(branch))
        branch = norm(name="bn2")(conv((3, 3), padding=1, name="conv2")(branch))
        shortcut = feature_maps
        if self.stride > 1:
            shortcut = conv((1, 1), self.stride, padding=0, name="downsample_0")(shortcut)
            shortcut = norm(name="downsample_1")(shortcut)
        return nn.relu(shortcut + branch)


class ResNet18(nn.Module):
    """ResNet-18 without its classifier.

    Takes grayscale images of shape (batch, height, width) in [0, 1]. Returns the feature maps
    ``stem`` and ``layer1`` to ``layer4``, and ``features``, the 960 channel means of all four
    stages: the early stages retain texture that the ImageNet-trained last stage discards.

    Attributes:
        use_texture_pooling: Whether to blur and standardize the images, run only three stages, and
            return their 896 channel means and standard deviations as ``features``.
        dtype: The computation dtype.
    """

    use_texture_pooling: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        stage_names = STAGE_NAMES
        if self.use_texture_pooling:
            stage_names = STAGE_NAMES[:3]
            images = texture_pooling.blur_and_standardize_images(images, masks)
        feature_maps = apply_rgb_stem(
            images, 64, (7, 7), strides=2, padding=3, dtype=self.dtype, name="conv1"
        )
        norm = BatchNorm(use_running_average=not train, dtype=self.dtype, name="bn1")
        activations = {"stem": nn.relu(norm(feature_maps))}
        feature_maps = max_pool(activations["stem"])
        for stage, stage_name in enumerate(stage_names):
            strides = (1, 1) if stage == 0 else (2, 1)
            for block_index, stride in enumerate(strides):
                block = Block(64 * 2**stage, stride, self.dtype, name=f"{stage_name}_{block_index}")
                feature_maps = block(feature_maps, train)
            if stage_name == "layer2":
                feature_maps = self.perturb(SALIENCY_LAYER, feature_maps)
                activations[SALIENCY_LAYER] = feature_maps
            activations[stage_name] = feature_maps

        stage_outputs = [activations[name] for name in stage_names]
        if self.use_texture_pooling:
            features = texture_pooling.pool_texture(stage_outputs, masks)
        else:
            channel_means = [pool_mean(output, masks) for output in stage_outputs]
            features = jnp.concatenate(channel_means, axis=1)
        return activations | {"features": features}


_PRETRAINED = Pretrained(
    hub_name="timm/resnet18.a1_in1k",
    revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
    identifying_pattern=r"layer1\.0\.conv1\.weight",
    unused_pattern=r"fc\..*",
)
_RESNET = Backbone(
    name="resnet18",
    module=ResNet18(),
    image_size=224,
    recipe=recipes.FINE_TUNING,
    pretrained=_PRETRAINED,
    cpu_chunk_size=2,
)
VARIANTS = (
    _RESNET,
    dataclasses.replace(
        _RESNET,
        name="resnet18-texture",
        module=ResNet18(use_texture_pooling=True),
        pretrained=dataclasses.replace(_PRETRAINED, unused_pattern=r"(fc|layer4)\..*"),
        is_bicubic=True,
    ),
)
