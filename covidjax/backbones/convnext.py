"""ConvNeXt-Tiny (Liu et al., 2022), with timm's layer structure."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones import recipes
from covidjax.backbones.backbone import Backbone, Pretrained
from covidjax.backbones.layers import SALIENCY_LAYER, Conv, Dense, normalize_rgb_channels
from covidjax.backbones.region_pooling import pool_mean

LayerNorm = partial(nn.LayerNorm, epsilon=1e-6)


class Block(nn.Module):
    """A 7 × 7 depthwise convolution, then a pointwise two-layer MLP, as a residual branch."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, feature_maps: Array) -> Array:
        width = feature_maps.shape[3]
        conv = partial(Conv, padding=3, use_bias=True, dtype=self.dtype)
        branch = conv(width, (7, 7), feature_group_count=width, name="conv_dw")(feature_maps)
        branch = LayerNorm(dtype=self.dtype, name="norm")(branch)
        branch = Dense(4 * width, dtype=self.dtype, name="fc1")(branch)
        branch = nn.gelu(branch, approximate=False)
        branch = Dense(width, dtype=self.dtype, name="fc2")(branch)
        gamma = self.param("gamma", nn.initializers.constant(1e-6), (width,), jnp.float32)
        return feature_maps + gamma.astype(self.dtype) * branch


class ConvNeXt(nn.Module):
    """ConvNeXt without its classifier.

    Takes grayscale images of shape (batch, height, width) in [0, 1]. Returns the feature maps
    ``stem`` and ``stages_0`` to ``stages_3``, and ``features``, the layer-normalized channel means
    of the last stage.
    """

    depths: tuple[int, ...] = (3, 3, 9, 3)
    width: int = 96
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        conv = partial(Conv, padding=0, use_bias=True, dtype=self.dtype)
        norm = partial(LayerNorm, dtype=self.dtype)
        feature_maps = conv(self.width, (4, 4), strides=4, name="stem_0")(
            normalize_rgb_channels(images)
        )
        feature_maps = norm(name="stem_1")(feature_maps)
        activations = {"stem": feature_maps}
        for stage, depth in enumerate(self.depths):
            if stage > 0:
                feature_maps = norm(name=f"downsample_{stage}_0")(feature_maps)
                feature_maps = conv(
                    self.width * 2**stage, (2, 2), strides=2, name=f"downsample_{stage}_1"
                )(feature_maps)
            for block_index in range(depth):
                block = Block(self.dtype, name=f"blocks_{stage}_{block_index}")
                feature_maps = block(feature_maps)
            if stage == 1:
                feature_maps = self.perturb(SALIENCY_LAYER, feature_maps)
                activations[SALIENCY_LAYER] = feature_maps
            activations[f"stages_{stage}"] = feature_maps
        return activations | {"features": norm(name="norm")(pool_mean(feature_maps, masks))}


_PRETRAINED = Pretrained(
    hub_name="timm/convnext_tiny.fb_in22k",
    revision="342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    identifying_pattern=r"stages\.0\.blocks\.0\.gamma",
    renames={r"^stages\.(\d)\.(\w+)": r"\2.\1", r"^head\.|mlp\.": ""},
    unused_pattern=r"fc\..*",
)
VARIANTS = (
    Backbone(
        name="convnext-tiny",
        module=ConvNeXt(),
        image_size=224,
        recipe=recipes.TRANSFORMER_FINE_TUNING,
        pretrained=_PRETRAINED,
        is_centered=True,
        is_bicubic=True,
        cpu_batch_size=2,
    ),
)
