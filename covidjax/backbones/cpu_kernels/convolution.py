"""The convolution that ``nn.Conv`` calls: CPU-tuned on a CPU, and XLA's on other platforms."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from covidjax.backbones.cpu_kernels import depthwise, direct, winograd
from covidjax.backbones.cpu_kernels.windows import pad_feature_maps
from covidjax.backbones.initialization import Variables
from covidjax.core.implementation import dispatch_by_platform

PRECOMPUTED_COLLECTION = "precomputed"  # holds the Winograd-transformed kernels
MIN_WINOGRAD_CHANNELS = 48
MIN_WINOGRAD_TRAINING_SIZE = 4  # a smaller feature map does not fill one tile

Padding = str | Sequence[tuple[int, int]]


def add_precomputed_kernels(variables: Variables) -> Variables:
    """Return ``variables`` with Winograd-transformed kernels added, for inference on a CPU."""
    transformed_kernels = {
        path: winograd.transform_kernel(np.asarray(leaf))
        for path, leaf in flatten_dict(variables.get("params", {})).items()
        if _should_use_winograd(leaf)
    }
    return variables | {PRECOMPUTED_COLLECTION: unflatten_dict(transformed_kernels)}


def _should_use_winograd(kernel: Array) -> bool:
    is_3x3 = kernel.ndim == 4 and kernel.shape[:2] == (3, 3)
    return is_3x3 and kernel.shape[2] >= MIN_WINOGRAD_CHANNELS


class Convolution(nn.Module):
    """An NHWC ``lax.conv_general_dilated``, for ``nn.Conv(conv_general_dilated_cls=...)``."""

    def __call__(
        self,
        feature_maps: Array,
        kernel: Array,
        strides: Sequence[int],
        padding: Padding,
        **options: Any,
    ) -> Array:
        def run_xla_convolution(
            feature_maps: Array, kernel: Array, _: Array | None = None
        ) -> Array:
            return jax.lax.conv_general_dilated(feature_maps, kernel, strides, padding, **options)

        if (
            self.is_initializing()
            or isinstance(padding, str)
            or not _has_cpu_implementation(kernel, strides, padding, options)
        ):
            return run_xla_convolution(feature_maps, kernel)
        stride = strides[0]
        pad_width = padding[0][0]
        transformed_kernel: Array | None = None
        if stride == 1 and pad_width == 1 and _should_use_winograd(kernel):
            assert isinstance(self.parent, nn.Conv)
            transformed_kernel = self.parent.get_variable(PRECOMPUTED_COLLECTION, "kernel")
            # The transform saves time only if it is precomputed, or amortized over training.
            is_training = self.is_mutable_collection("batch_stats")
            is_large = feature_maps.shape[1] >= MIN_WINOGRAD_TRAINING_SIZE
            if transformed_kernel is None and is_training and is_large:
                transformed_kernel = winograd.transform_kernel(kernel)
        return dispatch_by_platform(
            feature_maps,
            kernel,
            transformed_kernel,
            cpu=partial(_run_cpu_convolution, stride=stride, padding=pad_width),
            plain=run_xla_convolution,
        )


def _has_cpu_implementation(
    kernel: Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    options: Mapping[str, Any],
) -> bool:
    """Return whether ``_run_cpu_convolution`` supports these convolution arguments.

    It requires float32, no dilation, and the same kernel size, stride and padding on both axes.
    """
    if kernel.ndim != 4 or kernel.dtype != jnp.float32:
        return False
    is_square = kernel.shape[0] == kernel.shape[1] and strides[0] == strides[1]
    has_uniform_padding = len({*padding[0], *padding[1]}) == 1
    is_dilated = {*options["lhs_dilation"], *options["rhs_dilation"]} != {1}
    return is_square and has_uniform_padding and not is_dilated


def _run_cpu_convolution(
    feature_maps: Array, kernel: Array, transformed_kernel: Array | None, stride: int, padding: int
) -> Array:
    """Run a depthwise, Winograd, direct or pointwise convolution, depending on ``kernel``.

    Args:
        feature_maps: Shape (batch, height, width, input_channels).
        kernel: Shape (kernel_size, kernel_size, input_channels / group_count, output_channels).
        transformed_kernel: ``winograd.transform_kernel(kernel)``, or None to not use Winograd.
        stride: The stride on both spatial axes.
        padding: The zero padding on each side, in pixels.

    Returns:
        Shape (batch, output_height, output_width, output_channels).
    """
    kernel_size, _, group_channels, output_channels = kernel.shape
    input_channels = feature_maps.shape[3]
    group_count = input_channels // group_channels
    if group_count == output_channels == input_channels:
        return depthwise.convolve_depthwise(feature_maps, kernel, stride, padding)

    def convolve_group(group_index: int) -> Array:
        group_inputs = jnp.split(feature_maps, group_count, axis=3)[group_index]
        group_kernel = jnp.split(kernel, group_count, axis=3)[group_index]
        if transformed_kernel is not None:
            group_transform = jnp.split(transformed_kernel, group_count, axis=2)[group_index]
            return winograd.convolve_winograd(group_inputs, group_kernel, group_transform)
        if kernel_size > 1:
            return direct.convolve_direct(group_inputs, group_kernel, stride, padding)
        pixels = pad_feature_maps(group_inputs, padding)[:, ::stride, ::stride]
        outputs = pixels.reshape(-1, group_channels) @ group_kernel[0, 0]
        return outputs.reshape(*pixels.shape[:3], -1)

    return jnp.concatenate([convolve_group(index) for index in range(group_count)], axis=3)
