"""Kernel ridge with a Gaussian kernel: the infinite-width limit of a random-feature network.

On standardized features, k(x, z) = exp(−γ‖x − z‖² / 2d), where d is the number of nonconstant
features. The nodes are L⁻¹k(Z, x) for landmark rows Z with k(Z, Z) = LLᵀ (the Nyström method), and
the readout is a ridge regression with an unpenalized intercept. With at most ``n_landmarks`` rows,
this is exact kernel ridge. With more, the landmarks are a random sample, and the fit time is linear
in the number of rows.

>>> features = jax.random.normal(jax.random.key(0), (200, 2))
>>> labels = (features[:, 0] * features[:, 1] > 0).astype(int)
>>> state = fit(jax.random.key(1), features, jnp.eye(2)[labels], jnp.ones(200), Config())
>>> bool((scores(state, features).argmax(axis=1) == labels).mean() > 0.9)
True
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.implementation import dispatch_by_platform
from covidjax.core.linalg import compute_cholesky, matmul, solve_lower_triangular
from covidjax.core.precision import to_float32
from covidjax.core.scaling import apply_scaling, fit_scaling
from covidjax.heads.closed_form import Family
from covidjax.heads.readout import Penalty, validate_penalty
from covidjax.heads.settings import (
    check_finite_minimum,
    check_minimum,
    make_traced_field,
    register_config,
)

JITTER = 1e-5  # added to the diagonal of k(Z, Z), which duplicate landmarks make singular


@register_config
@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of the kernel ridge head.

    Attributes:
        gamma: The kernel's γ. A larger value gives a more local fit.
        penalty: λ, as in :class:`covidjax.heads.single_layer.Config`.
        n_landmarks: The maximum number of training rows that the state stores.
    """

    gamma: float = make_traced_field(1.0)
    penalty: Penalty = make_traced_field(None)
    n_landmarks: int = 2048
    intercept: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_finite_minimum("gamma", self.gamma, 1e-30)
        check_minimum("n_landmarks", self.n_landmarks, 1)
        validate_penalty(self)


class State(NamedTuple):
    """A fitted kernel ridge head."""

    center: Array  # (feature_count,)
    scale: Array  # (feature_count,), including the factor √(γ / d)
    landmarks: Array  # Z, (landmarks, feature_count)
    whitening: Array  # L⁻¹, with zeros for the landmarks of weight 0, which are padding
    coefficients: Array | None = None  # two float32 arrays that sum to the readout's Wᵀ
    penalty: Array | None = None


def _multiply_columns(matrix: Array, columns: Array) -> Array:
    """Return ``matrix @ columns``. For one column, a CPU makes no float64 copy of ``matrix``."""
    if columns.shape[1] > 1:
        return matmul(matrix, columns)
    return dispatch_by_platform(
        matrix, columns, cpu=lambda left, right: (left * right.T).sum(1)[:, None], plain=matmul
    )


def _compute_kernel_matrix(landmarks: Array, inputs: Array) -> Array:
    """Return exp(−‖z − x‖² / 2) for each landmark z and input x, shape (landmarks, rows)."""
    squared_norms = (landmarks**2).sum(axis=1)[:, None] + (inputs**2).sum(axis=1)
    return jnp.exp(jnp.minimum(_multiply_columns(landmarks, inputs.T) - squared_norms / 2, 0))


def _build_nodes(key: Array, features: Array, weights: Array, config: Config) -> State:
    """Select and whiten the landmarks. See :class:`covidjax.heads.closed_form.BuildFn`."""
    center, scale = fit_scaling(features, weights)
    scale = to_float32(scale * jnp.sqrt(config.gamma / jnp.maximum(jnp.count_nonzero(scale), 1)))
    indices: slice | Array = slice(None)
    if len(features) > config.n_landmarks:
        # Gumbel top-k: weighted sampling without replacement.
        priorities = jnp.log(weights) + jax.random.gumbel(key, weights.shape, jnp.float32)
        indices = jax.lax.top_k(priorities, config.n_landmarks)[1]
    is_active = (weights[indices] > 0).astype(jnp.float32)
    landmarks = jnp.where(is_active[:, None], apply_scaling(features[indices], center, scale), 0)
    landmarks_float64 = landmarks.astype(jnp.float64)
    kernel_matrix = _compute_kernel_matrix(landmarks_float64, landmarks_float64)
    kernel_matrix = kernel_matrix * is_active * is_active[:, None]
    cholesky_factor = compute_cholesky(kernel_matrix + jnp.diag(1 - is_active + JITTER))
    whitening = solve_lower_triangular(cholesky_factor, jnp.diag(is_active.astype(jnp.float64)))
    return State(center, scale, landmarks, to_float32(whitening))


def compute_design_matrix(state: State, features: Array) -> Array:
    """Return the transposed design matrix, shape (1 + landmarks, rows), intercept first."""
    inputs = apply_scaling(features, state.center, state.scale)
    kernel_matrix = _compute_kernel_matrix(state.landmarks.astype(inputs.dtype), inputs)
    nodes = _multiply_columns(state.whitening.astype(inputs.dtype), kernel_matrix)
    return jnp.concatenate([jnp.ones_like(nodes[:1]), nodes])


FAMILY = Family(_build_nodes, compute_design_matrix, width_setting="", min_relative_penalty=1e-6)
fit = FAMILY.fit
outputs = FAMILY.outputs
scores = FAMILY.scores
