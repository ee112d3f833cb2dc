"""DC-Net's AlexNets (Zhang, Lu, Wang et al., 2022), with Caffe's layer structure."""

import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones import recipes
from covidjax.backbones.backbone import Backbone, Pretrained
from covidjax.backbones.layers import (
    SALIENCY_LAYER,
    BatchNorm,
    Conv,
    Dense,
    apply_rgb_stem,
    max_pool,
)

# Caffe expects BGR values from 0 to 255, with the channel means subtracted.
CAFFE_MEAN = (103.939 / 255, 116.779 / 255, 123.68 / 255)
CAFFE_STD = (1 / 255,) * 3
# (output channels, kernel size, group count) by layer number, for conv2 to conv5.
CONV_SETTINGS = {2: (256, 5, 2), 3: (384, 3, 1), 4: (384, 3, 2), 5: (256, 3, 2)}


def normalize_local_response(feature_maps: Array) -> Array:
    """Divide ``feature_maps`` by (1 + 10⁻⁴ × the mean square of 5 adjacent channels) ^ 0.75."""
    channel_indices = jnp.arange(feature_maps.shape[3])
    band_matrix = (abs(channel_indices - channel_indices[:, None]) <= 2) * (1e-4 / 5)
    squares = jnp.square(feature_maps)
    inverse_sqrt = jax.lax.rsqrt(1 + squares @ band_matrix.astype(feature_maps.dtype))
    return feature_maps * inverse_sqrt * jnp.sqrt(inverse_sqrt)


class AlexNet(nn.Module):
    """AlexNet whose last dense layer has 512 units: Net-1 with ``batch_norm``, else Net-0.

    Takes grayscale images of shape (batch, 227, 227) in [0, 1]. Returns the feature maps ``conv1``
    to ``conv5``, and the 512 ``features``. Training requires an RNG stream named "dropout". It has
    no global pooling, so ``masks`` is unused.
    """

    batch_norm: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        conv = partial(Conv, use_bias=True, dtype=self.dtype)
        norm = partial(BatchNorm, use_running_average=not train, dtype=self.dtype)
        feature_maps = apply_rgb_stem(
            images,
            features=96,
            kernel_size=(11, 11),
            mean=CAFFE_MEAN,
            std=CAFFE_STD,
            strides=4,
            padding=0,
            use_bias=True,
            dtype=self.dtype,
            name="conv1",
        )
        activations = {}
        for layer_number in range(1, 6):
            if layer_number > 1:
                output_channels, kernel_size, group_count = CONV_SETTINGS[layer_number]
                feature_maps = conv(
                    output_channels,
                    (kernel_size, kernel_size),
                    padding=kernel_size // 2,
                    feature_group_count=group_count,
                    name=f"conv{layer_number}",
                )(feature_maps)
            if self.batch_norm:
                feature_maps = norm(name=f"bn{layer_number}")(feature_maps)
            feature_maps = nn.relu(feature_maps)
            activations[f"conv{layer_number}"] = feature_maps
            if layer_number <= 2:
                feature_maps = max_pool(normalize_local_response(feature_maps), padding=0)
        activations[SALIENCY_LAYER] = self.perturb(SALIENCY_LAYER, feature_maps)

        pooled = max_pool(activations[SALIENCY_LAYER], padding=0)
        hidden = pooled.transpose(0, 3, 1, 2).reshape(len(pooled), -1)  # Caffe flattens NCHW
        for name in ("fc6", "fc7"):
            hidden = nn.relu(Dense(4096, dtype=self.dtype, name=name)(hidden))
            hidden = nn.Dropout(0.5, deterministic=not train, name=f"{name}_dropout")(hidden)
        return activations | {"features": Dense(512, dtype=self.dtype, name="embedding")(hidden)}


_PRETRAINED = Pretrained(
    hub_name=None,
    revision=None,
    identifying_pattern=r"(fc6|layer6)\.weight",
    renames={r"^layer([1-5])\.": r"conv\1.", r"^layer([6-8])\.": r"fc\1."},  # from ONNX
    unused_pattern=r"fc8\..*",
    missing_pattern=r"(bn\d|embedding)\..*",
    recipe=recipes.DCNET_PAPER,
)
_DCNET = Backbone(
    name="dcnet",
    module=AlexNet(),
    image_size=227,
    recipe=recipes.DCNET_FROM_SCRATCH,
    pretrained=_PRETRAINED,
    is_centered=True,
    cpu_batch_size=16,
)
VARIANTS = _DCNET, dataclasses.replace(_DCNET, name="dcnet-net0", module=AlexNet(batch_norm=False))
