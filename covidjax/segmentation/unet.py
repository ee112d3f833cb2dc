"""The lung segmenter's network: a small U-Net (Ronneberger et al., 2015) for both modalities."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones.layers import BatchNorm, Conv, Dense

IMAGE_SIZE = 128
MIN_STD = 1e-3  # keeps a blank image blank


class ConvBlock(nn.Module):
    """A 3 × 3 convolution, batch norm and ReLU."""

    channels: int
    stride: int = 1
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, feature_maps: Array, train: bool) -> Array:
        conv = Conv(self.channels, (3, 3), self.stride, padding=1, dtype=self.dtype, name="conv")
        return nn.relu(BatchNorm(not train, dtype=self.dtype, name="norm")(conv(feature_maps)))


class LungUNet(nn.Module):
    """Maps (batch, size, size) images of any intensity range to lung ``logits`` of that shape.

    Each 2 × 2 block of pixels becomes four channels at the input, and four logits at the output,
    so no layer runs at full resolution. Skip connections are added rather than concatenated.

    Attributes:
        widths: The number of channels at each resolution, from half the image size downward.
        dtype: The dtype to compute in.
    """

    widths: tuple[int, ...] = (16, 48, 64, 96, 96)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> dict[str, Array]:
        def apply_block(inputs: Array, channels: int, name: str, stride: int = 1) -> Array:
            return ConvBlock(channels, stride, self.dtype, name=name)(inputs, train)

        images = images - images.mean(axis=(1, 2), keepdims=True)
        images /= jnp.maximum(images.std(axis=(1, 2), keepdims=True), MIN_STD)
        feature_maps = _space_to_depth(images)
        skips = []
        for depth, width in enumerate(self.widths):
            feature_maps = apply_block(feature_maps, width, f"down{depth}", 2 if depth else 1)
            if depth:
                feature_maps += apply_block(feature_maps, width, f"encoder{depth}")
            skips.append(feature_maps)

        # A global term tells every position the modality, and whether the image is of a chest.
        context = feature_maps.mean(axis=(1, 2), keepdims=True)
        feature_maps += Dense(self.widths[-1], dtype=self.dtype, name="context")(context)
        for depth in reversed(range(len(self.widths) - 1)):
            width = self.widths[depth]
            projected = Dense(width, dtype=self.dtype, name=f"up{depth}")(feature_maps)
            merged = skips[depth] + projected.repeat(2, axis=1).repeat(2, axis=2)
            feature_maps = merged + apply_block(merged, width, f"decoder{depth}")
        feature_maps = apply_block(feature_maps, self.widths[0], "refine")
        return {"logits": _depth_to_space(Dense(4, name="output")(feature_maps))}


def _space_to_depth(images: Array) -> Array:
    """Rearrange (batch, size, size) to (batch, size / 2, size / 2, 4)."""
    batch_size, height, width = images.shape
    blocks = images.reshape(batch_size, height // 2, 2, width // 2, 2).swapaxes(2, 3)
    return blocks.reshape(batch_size, height // 2, width // 2, 4)


def _depth_to_space(feature_maps: Array) -> Array:
    """Invert ``_space_to_depth``."""
    batch_size, height, width, _ = feature_maps.shape
    blocks = feature_maps.reshape(batch_size, height, width, 2, 2).swapaxes(2, 3)
    return blocks.reshape(batch_size, 2 * height, 2 * width)
