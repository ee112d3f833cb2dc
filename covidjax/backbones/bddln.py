"""The feature extractor of B-DDLN (Zhang, Chen, Sun and Luo, 2021)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones import recipes
from covidjax.backbones.backbone import Backbone
from covidjax.backbones.layers import SALIENCY_LAYER, Conv, max_pool
from covidjax.backbones.region_pooling import pool_mean

# The slope and epsilon are Keras's defaults, which the authors use. With Keras's momentum of 0.99,
# the running statistics would lag on small datasets.
leaky_relu = partial(nn.leaky_relu, negative_slope=0.3)
BatchNorm = partial(nn.BatchNorm, epsilon=1e-3, momentum=0.9)


class Block(nn.Module):
    """A residual block with the stride on its second convolution and batch norm before the sum."""

    output_channels: int
    stride: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, feature_maps: Array, train: bool) -> Array:
        # The layer names are checkpoint keys.
        conv = partial(Conv, self.output_channels, dtype=self.dtype)
        norm = partial(BatchNorm, use_running_average=not train, dtype=self.dtype)
        branch = conv((3, 3), padding=1, name="Conv_0")(feature_maps)
        branch = leaky_relu(norm(name="BatchNorm_0")(branch))
        branch = conv((3, 3), self.stride, padding=1, name="Conv_1")(branch)
        branch = leaky_relu(norm(name="BatchNorm_1")(branch))
        branch = norm(name="BatchNorm_2")(branch)
        shortcut = feature_maps
        if self.stride > 1:
            shortcut = conv((1, 1), self.stride, padding=0, name="Conv_2")(shortcut)
            shortcut = norm(name="BatchNorm_3")(shortcut)
        return leaky_relu(shortcut + branch)


class BddlnExtractor(nn.Module):
    """A stem and four stages: ResNet-18 with LeakyReLU and a stride of 2 in every stage.

    Takes grayscale images of shape (batch, height, width) in [0, 1]. Returns the feature maps
    ``stem`` and ``layer1`` to ``layer4``, and ``features``, the 8 × ``width`` channel means of
    ``layer4``.

    Unlike the authors' network, it takes one input channel instead of three identical ones, and has
    no convolution biases, which batch norm would cancel.
    """

    width: int = 64
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        stem = Conv(self.width, (7, 7), 2, padding=3, dtype=self.dtype, name="Conv_0")
        norm = BatchNorm(use_running_average=not train, dtype=self.dtype, name="BatchNorm_0")
        activations = {"stem": leaky_relu(norm(stem(images[..., None])))}
        feature_maps = max_pool(activations["stem"])
        for stage in range(4):
            output_channels = self.width * 2**stage
            for block_index, stride in enumerate((2, 1), start=2 * stage):
                block = Block(output_channels, stride, self.dtype, name=f"Block_{block_index}")
                feature_maps = block(feature_maps, train)
            activations[f"layer{stage + 1}"] = feature_maps
            if stage == 0:
                feature_maps = self.perturb(SALIENCY_LAYER, feature_maps)
                activations[SALIENCY_LAYER] = feature_maps
        return activations | {"features": pool_mean(feature_maps, masks)}


VARIANTS = (
    Backbone("bddln", BddlnExtractor(), image_size=224, recipe=recipes.BDDLN_PAPER),
    Backbone("bddln-mini", BddlnExtractor(width=8), image_size=96, recipe=recipes.FROM_SCRATCH),
)
