"""DINOv2 (Oquab et al., 2024), a vision transformer, with ``transformers``' layer structure."""

import dataclasses
import math
from functools import partial
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones import recipes, texture_pooling
from covidjax.backbones.backbone import Backbone, Pretrained, Tensors
from covidjax.backbones.dinov2_config import BASE_IMAGE_SIZE, configure_backbone
from covidjax.backbones.layers import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    KERNEL_INIT,
    SALIENCY_LAYER,
    Dense,
    normalize_rgb_channels,
)
from covidjax.backbones.region_pooling import MIN_WEIGHT, compute_position_weights, pool_mean

ArrayT = TypeVar("ArrayT", np.ndarray, Array)


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, then a two-layer MLP, each with LayerScale."""

    head_count: int
    hidden_width: int
    use_swiglu: bool
    qkv_bias: bool
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: Array, attention_bias: Array | None) -> Array:
        width = tokens.shape[2]
        multi_head_shape = (*tokens.shape[:2], self.head_count, -1)
        dense = partial(Dense, dtype=self.dtype)
        norm = partial(nn.LayerNorm, self.epsilon, dtype=self.dtype)
        attention_scale = self.param("layer_scale1", nn.initializers.ones, (width,))
        mlp_scale = self.param("layer_scale2", nn.initializers.ones, (width,))

        normalized = norm(name="norm1")(tokens)
        query, key, value = (
            dense(width, use_bias=self.qkv_bias, name=name)(normalized).reshape(multi_head_shape)
            for name in ("query", "key", "value")
        )
        attention = jax.nn.dot_product_attention(query, key, value, attention_bias)
        attention = attention.reshape(tokens.shape)
        tokens += attention_scale.astype(self.dtype) * dense(width, name="output")(attention)

        normalized = norm(name="norm2")(tokens)
        if self.use_swiglu:
            projected = dense(2 * self.hidden_width, name="fc1")(normalized)
            gate, hidden = jnp.split(projected, 2, axis=2)
            hidden *= nn.silu(gate)
        else:
            hidden = nn.gelu(dense(self.hidden_width, name="fc1")(normalized), approximate=False)
        return tokens + mlp_scale.astype(self.dtype) * dense(width, name="fc2")(hidden)


class Dinov2(nn.Module):
    """DINOv2, including its input normalization. The defaults are those of the small model.

    Takes grayscale images of shape (batch, size, size) in [0, 1]. Returns each block's patch tokens
    as feature maps ``layer1``, ``layer2`` and so on, and ``features``: the class token and the mean
    patch token, after the final layer norm. With ``masks``, attention to a patch and its pooling
    weight are in proportion to its share of lung.

    Attributes:
        texture_blocks: If not empty, the images are blurred and standardized, and ``features`` are
            the patch tokens' means and standard deviations after these blocks. They are numbered
            as in a model of 12 blocks, and scaled to ``depth``. Later blocks are not run.
        patch_fraction: With ``masks``, the blocks process only this fraction of the patches, those
            with the most lung. The others' tokens are zero in the feature maps.
        width: The token dimension.
        depth: The number of blocks in the full model.
        head_count: The number of attention heads.
        hidden_width: The hidden dimension of each MLP.
        use_swiglu: Whether the MLPs use SwiGLU, rather than GELU.
        qkv_bias: Whether the query, key and value projections have biases.
        epsilon: The epsilon of the layer norms.
        patch_size: The height and width of a patch, in pixels.
        mean: The mean of each input channel, for normalization.
        std: The standard deviation of each input channel, for normalization.
        dtype: The computation dtype.
    """

    texture_blocks: tuple[int, ...] = ()
    patch_fraction: float = 1.0
    width: int = 384
    depth: int = 12
    head_count: int = 6
    hidden_width: int = 1536
    use_swiglu: bool = False
    qkv_bias: bool = True
    epsilon: float = 1e-6
    patch_size: int = 14
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    dtype: DTypeLike = jnp.float32

    @property
    def pooled_blocks(self) -> list[int]:
        """The numbers, from 1, of the blocks whose outputs give ``features``."""
        return [math.ceil(self.depth * n / 12) for n in self.texture_blocks] or [self.depth]

    @property
    def block_count(self) -> int:
        """The number of blocks that the forward pass runs."""
        return max(self.pooled_blocks)

    @nn.compact
    def __call__(
        self, images: Array, train: bool = False, masks: Array | None = None
    ) -> dict[str, Array]:
        if self.texture_blocks:
            images = texture_pooling.blur_and_standardize_images(images, masks)
        patches = self._embed_patches(images)
        activations = {SALIENCY_LAYER: self.perturb(SALIENCY_LAYER, patches)}
        batch_size, grid_size, _, width = patches.shape
        class_token = self.param("cls_token", nn.initializers.zeros, (1, 1, width))
        position_embeddings = self.param(
            "positions", nn.initializers.zeros, (1, 1 + grid_size**2, width)
        )
        tokens = activations[SALIENCY_LAYER].reshape(batch_size, -1, width)
        tokens += position_embeddings[:, 1:]
        attention_bias = selection = None
        if masks is not None:
            weights = compute_position_weights(masks, patches.shape[1:3]).reshape(batch_size, -1)
            if self.patch_fraction < 1:
                selection, weights = _select_patches(weights, self.patch_fraction)
                tokens = selection @ tokens
                masks = (weights[:, None] @ selection).reshape(patches.shape[:3])
            attention_bias = jnp.pad(jnp.log(weights), ((0, 0), (1, 0)))[:, None, None]
        class_tokens = (class_token + position_embeddings[:, :1]).repeat(batch_size, axis=0)
        tokens = jnp.concatenate([class_tokens, tokens], axis=1).astype(self.dtype)

        def arrange_patches(tokens: Array) -> Array:
            patch_tokens = tokens[:, 1:] if selection is None else selection.mT @ tokens[:, 1:]
            return patch_tokens.reshape(patches.shape).astype(self.dtype)

        for block_index in range(self.block_count):
            tokens = Block(
                head_count=self.head_count,
                hidden_width=self.hidden_width,
                use_swiglu=self.use_swiglu,
                qkv_bias=self.qkv_bias,
                epsilon=self.epsilon,
                dtype=self.dtype,
                name=f"layer_{block_index}",
            )(tokens, attention_bias)
            activations[f"layer{block_index + 1}"] = arrange_patches(tokens)
        if self.texture_blocks:
            outputs = [activations[f"layer{number}"] for number in self.pooled_blocks]
            features = texture_pooling.pool_texture(outputs, masks)
        else:
            tokens = nn.LayerNorm(self.epsilon, dtype=self.dtype, name="layernorm")(tokens)
            patch_mean = pool_mean(arrange_patches(tokens), masks)
            features = jnp.hstack([tokens[:, 0], patch_mean])
        return activations | {"features": features}

    def _embed_patches(self, images: Array) -> Array:
        """Return the patch embeddings of ``images``, shape (batch, grid_size, grid_size, width)."""
        patch_size = self.patch_size
        grid_size = images.shape[1] // patch_size
        kernel_shape = (patch_size, patch_size, len(self.mean), self.width)
        kernel = self.param("kernel", KERNEL_INIT, kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        patches = images.reshape(-1, grid_size, patch_size, grid_size, patch_size).swapaxes(2, 3)
        rgb_patches = normalize_rgb_channels(patches, self.mean, self.std).astype(self.dtype)
        return jnp.tensordot(rgb_patches, kernel.astype(self.dtype), 3) + bias.astype(self.dtype)


def _select_patches(weights: Array, fraction: float) -> tuple[Array, Array]:
    """Return the largest ``weights``: a one-hot (batch, selected, patches) matrix, and the values.

    The largest weight that is left out is subtracted, so the features are continuous in the mask.
    """
    patch_count = weights.shape[1]
    largest, indices = jax.lax.top_k(weights, int(fraction * patch_count) + 1)
    selection = jax.nn.one_hot(indices[:, :-1], patch_count, dtype=weights.dtype)
    return selection, largest[:, :-1] - largest[:, -1:] + MIN_WEIGHT


def adapt_tensors(backbone: Backbone, tensors: Tensors) -> Tensors:
    """Drop unused layers, join split SwiGLU projections, and resize the position embeddings."""
    module = backbone.module
    unused_prefixes = tuple(f"layer.{index}." for index in range(module.block_count, module.depth))
    if module.texture_blocks:
        unused_prefixes += ("layernorm.",)
    tensors = {
        name: tensor for name, tensor in tensors.items() if not name.startswith(unused_prefixes)
    }
    for gate_name in [name for name in tensors if ".gate_proj." in name]:
        if (up_name := gate_name.replace("gate_proj", "up_proj")) in tensors:
            halves = [tensors.pop(gate_name), tensors.pop(up_name)]
            tensors[gate_name.replace("gate_proj", "fc1")] = np.concatenate(halves)
    if "positions" in tensors:
        grid_size = backbone.image_size // module.patch_size
        tensors["positions"] = _resize_position_embeddings(tensors["positions"], grid_size)
    return tensors


def _resize_position_embeddings(embeddings: np.ndarray, grid_size: int) -> np.ndarray:
    """Resize ``embeddings`` from (1, 1 + patch_count, width) to (1, 1 + grid_size², width)."""
    class_embedding, patch_embeddings = np.split(embeddings[0].astype(np.float32), [1])
    source_size = math.isqrt(len(patch_embeddings))
    matrix = make_bicubic_matrix(source_size, grid_size)
    resized = matrix @ patch_embeddings.T.reshape(-1, source_size, source_size) @ matrix.T
    return np.vstack([class_embedding, resized.reshape(len(resized), -1).T])[None]


def make_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return the (output_size, input_size) matrix of PyTorch's bicubic resize along one axis."""
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    tap_indices = np.floor(centers).astype(int) + np.arange(-1, 3)
    weights = compute_cubic_weights(abs(centers - tap_indices))
    one_hot_taps = np.eye(input_size)[tap_indices.clip(0, input_size - 1)]
    return np.einsum("ot,oti->oi", weights, one_hot_taps)


def compute_cubic_weights(distances: ArrayT) -> ArrayT:
    """Evaluate the cubic convolution kernel of PyTorch and OpenCV at nonnegative ``distances``.

    It has the parameter a = −0.75, whereas JAX's has a = −0.5.
    """
    inner_weights = (1.25 * distances - 2.25) * distances * distances + 1
    outer_weights = -0.75 * (((distances - 5) * distances + 8) * distances - 4)
    xp = distances.__array_namespace__()
    return xp.where(distances < 1, inner_weights, xp.where(distances < 2, outer_weights, 0))


_PRETRAINED = Pretrained(
    hub_name="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    identifying_pattern=r".*embeddings\.cls_token",
    renames={
        r"^(dinov2\.)?(encoder\.|embeddings\.(patch_embeddings\.projection\.)?)?": "",
        r"(attention\.)+|mlp\.|\.lambda1$": "",
        # Recent versions of transformers use the names that end in "_proj".
        "q_proj": "query",
        "k_proj": "key",
        "v_proj": "value",
        r"output\.dense|o_proj": "output",
        "weights_in": "fc1",
        "weights_out|down_proj": "fc2",
        "position_embeddings": "positions",
    },
    adapt_tensors=adapt_tensors,
    unused_pattern=r"mask_token|classifier\..*",
    settings_files=("config.json", "preprocessor_config.json"),
    configure_backbone=configure_backbone,
)
_DINOV2 = Backbone(
    name="dinov2",
    module=Dinov2(),
    image_size=BASE_IMAGE_SIZE,
    recipe=recipes.TRANSFORMER_FINE_TUNING,
    pretrained=_PRETRAINED,
    is_centered=True,
    is_bicubic=True,
    cpu_batch_size=2,
)
VARIANTS = (
    _DINOV2,
    dataclasses.replace(_DINOV2, name="dinov2-texture", module=Dinov2(texture_blocks=(6,))),
    dataclasses.replace(
        _DINOV2,
        name="dinov2-compact",
        module=Dinov2(texture_blocks=(5, 7), patch_fraction=2 / 3),
        image_size=168,
        cpu_batch_size=4,
    ),
)
