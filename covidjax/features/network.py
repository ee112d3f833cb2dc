"""The compiled forward pass of a backbone, from resized images to features."""

import functools
from collections.abc import Hashable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from covidjax.backbones import Backbone
from covidjax.backbones.initialization import Variables
from covidjax.backbones.region_pooling import call_backbone
from covidjax.core import devices
from covidjax.core.implementation import dispatch_by_platform
from covidjax.storage.export_cache import call_cached_export

MAX_ACCELERATOR_BATCH_SIZE = 64
# Accelerator memory per input pixel, for the feature maps of a few concurrent calls.
BYTES_PER_PIXEL = 4000
# A change to the code of these modules invalidates cached features and exported programs.
NETWORK_MODULES = (
    "covidjax.backbones",
    "covidjax.radiomics",
    "covidjax.core.batching",
    "covidjax.core.devices",
    "covidjax.core.implementation",
    __name__,
)


def compute_activations(module: nn.Module, variables: Variables, inputs: ArrayLike) -> Any:
    """Return all activations for either shape of ``inputs``; see ``region_pooling``."""
    # At an accelerator's default precision, predictions would differ from those on a CPU.
    with jax.default_matmul_precision("highest"):
        return call_backbone(functools.partial(module.apply, variables), jnp.asarray(inputs))


def extract_features(module: nn.Module, variables: Variables, inputs: ArrayLike) -> Array:
    """Return the (batch, feature_count) features of resized images or lung crops."""
    return compute_activations(module, variables, inputs)["features"]


def get_inference_batch_size(backbone: Backbone) -> int:
    """Return the number of images per call, over all local devices."""
    if jax.default_backend() == "cpu":
        return jax.local_device_count() * backbone.cpu_batch_size
    capacity = devices.get_memory_limit() // (BYTES_PER_PIXEL * backbone.image_size**2)
    power_of_two = 1 << max(capacity.bit_length() - 1, 0)
    return jax.local_device_count() * min(power_of_two, MAX_ACCELERATOR_BATCH_SIZE)


@functools.partial(jax.jit, static_argnames=("module", "mesh", "chunk_size"))
def extract_sharded_features(
    module: nn.Module, mesh: Mesh, chunk_size: int | None, variables: Variables, images: Array
) -> Array:
    """Run ``extract_features`` with the batch sharded over devices.

    Args:
        module: The backbone's Flax module.
        mesh: The devices.
        chunk_size: If set, a CPU processes its shard in chunks of this many images.
        variables: The module's variables, replicated over ``mesh``.
        images: Shape (batch, size, size), or (batch, 2, size, size) with lung masks.

    Returns:
        Shape (batch, feature_count).
    """

    def extract_device_features(images: Array, variables: Variables) -> Array:
        extract = functools.partial(extract_features, module, variables)
        if chunk_size is None or len(images) <= chunk_size:
            return extract(images)

        def extract_chunked_features(images: Array) -> Array:
            chunks = images.reshape(-1, chunk_size, *images.shape[1:])
            return jax.lax.map(extract, chunks).reshape(len(images), -1)

        return dispatch_by_platform(images, cpu=extract_chunked_features, plain=extract)

    return devices.shard_over_batch(mesh, extract_device_features)(images, variables)


def call_network(
    function: jax.stages.Wrapped,
    static_arguments: tuple[Hashable, ...],
    *arrays: Variables | ArrayLike,
) -> Any:
    """Return ``function(*static_arguments, *arrays)``, through the cache of exported programs."""
    return call_cached_export(function, static_arguments, NETWORK_MODULES, *arrays)
