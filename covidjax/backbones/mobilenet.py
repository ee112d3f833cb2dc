"""MobileNetV2 (Sandler et al., 2018), in timm's structure, and MDA-BN (Owais et al., 2021)."""

import dataclasses
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones import recipes
from covidjax.backbones.backbone import Backbone, Pretrained
from covidjax.backbones.layers import SALIENCY_LAYER, BatchNorm, Conv, Dense, apply_rgb_stem
from covidjax.backbones.region_pooling import pool_mean

STAGE_CHANNELS = (16, 24, 32, 64, 96, 160, 320)
STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)
EXPANSION_FACTOR = 6
BOOSTED_DEPTHS = (1, 2, 2, 2, 2, 2, 1)  # blocks per stage in MDA-BN's boosted network
SALIENCY_STAGE = 2


class Block(nn.Module):
    """The inverted residual block. Returns its output and the depthwise convolution's input."""

    output_channels: int
    stride: int
    use_expansion: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, feature_maps: Array, train: bool) -> tuple[Array, Array]:
        conv = partial(Conv, padding=0, dtype=self.dtype)
        norm = partial(BatchNorm, use_running_average=not train, dtype=self.dtype)
        # timm numbers the batch norms consecutively, with or without the expansion.
        norm_names = iter(("bn1", "bn2", "bn3"))
        expanded = feature_maps
        if self.use_expansion:
            expanded = conv(EXPANSION_FACTOR * expanded.shape[3], (1, 1), name="conv_pw")(expanded)
            expanded = nn.relu6(norm(name=next(norm_names))(expanded))
        width = expanded.shape[3]
        branch = conv(
            width, (3, 3), self.stride, padding=1, feature_group_count=width, name="conv_dw"
        )(expanded)
        branch = nn.relu6(norm(name=next(norm_names))(branch))
        projection_name = "conv_pwl" if self.use_expansion else "conv_pw"
        branch = conv(self.output_channels, (1, 1), name=projection_name)(branch)
        branch = norm(name=next(norm_names))(branch)
        output = feature_maps + branch if feature_maps.shape == branch.shape else branch
        return output, expanded


class MobileNetV2(nn.Module):
    """MobileNetV2 without its classifier, and with any subset of MDA-BN's five C blocks.

    Takes grayscale images of shape (batch, height, width) in [0, 1]. Returns each block's feature
    maps as ``blocks_<stage>_<index>``, the last convolution's as ``head``, each C block's
    one-channel feature map as ``level1`` to ``level5``, and ``features``.

    Attributes:
        depths: The number of blocks in each stage.
        levels: The levels, from 1 to 5, that have a C block. That of level n is a 1 × 1 convolution
            to one channel, batch norm, ReLU6 and a dense layer with 2n outputs.
        use_global_pooling: Whether ``features`` includes the 1280 channel means of ``head``.
        freeze_batch_stats: Whether batch norms outside the C blocks always run in inference mode.
        dtype: The computation dtype.
    """

    depths: tuple[int, ...] = (1, 2, 3, 4, 3, 3, 1)
    levels: tuple[int, ...] = ()
    use_global_pooling: bool = True
    freeze_batch_stats: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        update_batch_stats = train and not self.freeze_batch_stats
        conv = partial(Conv, padding=0, dtype=self.dtype)
        norm = partial(BatchNorm, use_running_average=not update_batch_stats, dtype=self.dtype)
        feature_maps = apply_rgb_stem(
            images, 32, (3, 3), strides=2, padding=1, dtype=self.dtype, name="conv_stem"
        )
        feature_maps = nn.relu6(norm(name="bn1")(feature_maps))
        activations = {}
        level_inputs = []
        for stage, depth in enumerate(self.depths):
            for block_index in range(depth):
                name = f"blocks_{stage}_{block_index}"
                stride = STAGE_STRIDES[stage] if block_index == 0 else 1
                feature_maps, expanded = Block(
                    output_channels=STAGE_CHANNELS[stage],
                    stride=stride,
                    use_expansion=stage > 0,
                    dtype=self.dtype,
                    name=name,
                )(feature_maps, update_batch_stats)
                activations[name] = feature_maps
                if stride > 1:
                    level_inputs.append(expanded)
            if stage == SALIENCY_STAGE:
                feature_maps = self.perturb(SALIENCY_LAYER, feature_maps)
                activations[SALIENCY_LAYER] = feature_maps
        feature_maps = conv(1280, (1, 1), name="conv_head")(feature_maps)
        activations["head"] = nn.relu6(norm(name="bn2")(feature_maps))
        level_inputs.append(activations["head"])

        features = []
        for level in self.levels:
            name = f"level{level}"
            level_map = conv(1, (1, 1), name=f"{name}_conv")(level_inputs[level - 1])
            level_map = norm(use_running_average=not train, name=f"{name}_bn")(level_map)
            activations[name] = nn.relu6(level_map)
            dense = Dense(2 * level, dtype=self.dtype, name=f"{name}_dense")
            features.append(dense(activations[name].reshape(len(images), -1)))
        if self.use_global_pooling:
            features.append(pool_mean(activations["head"], masks))
        return activations | {"features": jnp.concatenate(features, axis=1)}


_PRETRAINED = Pretrained(
    hub_name="timm/mobilenetv2_100.ra_in1k",
    revision="5afa12513b048c79b9147a5d210e9bdc50035481",
    identifying_pattern=r"conv_stem\.weight",
    unused_pattern=r"classifier\..*",
)
_BOOSTED_PRETRAINED = dataclasses.replace(
    _PRETRAINED, unused_pattern=r"(classifier|blocks\.\d\.[23])\..*"
)
_BOOSTED = Backbone(
    name="mdabn-boosted",
    module=MobileNetV2(BOOSTED_DEPTHS),
    image_size=224,
    recipe=recipes.MDABN,
    pretrained=_BOOSTED_PRETRAINED,
    cpu_chunk_size=1,
)
VARIANTS = (
    dataclasses.replace(
        _BOOSTED,
        name="mdabn",
        module=MobileNetV2(BOOSTED_DEPTHS, levels=(1, 2, 3, 4, 5), freeze_batch_stats=True),
        recipe=recipes.MDABN_AGGREGATION,
        pretrained=dataclasses.replace(_BOOSTED_PRETRAINED, missing_pattern="level.*"),
        base=_BOOSTED,
    ),
    _BOOSTED,
    dataclasses.replace(_BOOSTED, name="mobilenetv2", module=MobileNetV2(), pretrained=_PRETRAINED),
)
