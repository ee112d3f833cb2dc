"""Batch norm as one affine transform, whose gradient needs fewer passes over the feature maps."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.backbones.initialization import Variables
from covidjax.core.implementation import dispatch_by_platform


class BatchNorm(nn.Module):
    """``nn.BatchNorm`` for NHWC feature maps, with the same variables and PyTorch's defaults."""

    use_running_average: bool
    momentum: float = 0.9
    epsilon: float = 1e-5
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, feature_maps: Array) -> Array:
        shape = feature_maps.shape[3:]
        params = {
            "scale": self.param("scale", nn.initializers.ones, shape, jnp.float32),
            "bias": self.param("bias", nn.initializers.zeros, shape, jnp.float32),
        }
        stats = {
            "mean": self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32),
            "var": self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32),
        }
        stat_values = {name: variable.value for name, variable in stats.items()}
        outputs, updated_stats = dispatch_by_platform(
            feature_maps,
            params,
            stat_values,
            cpu=self._apply_affine_batch_norm,
            plain=self._apply_flax_batch_norm,
        )
        if not self.use_running_average and not self.is_initializing():
            for name, variable in stats.items():
                variable.value = updated_stats[name]
        return outputs

    @nn.nowrap
    def _apply_flax_batch_norm(
        self, feature_maps: Array, params: Variables, stats: Variables
    ) -> tuple[Array, Variables]:
        """Return the outputs and the updated running statistics of ``nn.BatchNorm``."""
        layer = nn.BatchNorm(
            self.use_running_average,
            momentum=self.momentum,
            epsilon=self.epsilon,
            dtype=self.dtype,
            parent=None,
        )
        outputs, updated_variables = layer.apply(
            {"params": params, "batch_stats": stats}, feature_maps, mutable="batch_stats"
        )
        return outputs, updated_variables["batch_stats"]

    @nn.nowrap
    def _apply_affine_batch_norm(
        self, feature_maps: Array, params: Variables, stats: Variables
    ) -> tuple[Array, Variables]:
        """Return the same as ``_apply_flax_batch_norm``, as ``feature_maps * gain + offset``."""
        feature_maps = feature_maps.astype(jnp.float32)
        moments = stats
        if not self.use_running_average:
            mean = feature_maps.mean(axis=(0, 1, 2))
            variance = jnp.maximum((feature_maps**2).mean(axis=(0, 1, 2)) - mean**2, 0)
            moments = {"mean": mean, "var": variance}
            stats = {
                name: self.momentum * stats[name] + (1 - self.momentum) * moments[name]
                for name in stats
            }
        gain = params["scale"] * jax.lax.rsqrt(moments["var"] + self.epsilon)
        outputs = feature_maps * gain + (params["bias"] - moments["mean"] * gain)
        return outputs.astype(self.dtype), stats
