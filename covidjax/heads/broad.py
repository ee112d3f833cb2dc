"""Broad learning systems: BLS, ELMAE-BLS, and BLCov's CCBLS (Wu and Duan, 2022).

A bias is appended to the features X. Each window draws a random matrix R, scales the random
features Z = XR to [−1, 1], and refines them with one of :mod:`covidjax.heads.autoencoders`. The
results, scaled to [0, 1] and passed through the activation function, are the mapped features. With
A the mapped features and a bias, each group of enhancement nodes draws an orthonormal R and
computes::

    tanh(s · AR)                               BLS
    tanh(s · AWᵀ),  W = diag(HᵀH)⁻¹HᵀA, H = AR   CCBLS, which minimizes Σᵢ ‖A − hᵢwᵢ‖²

Here hᵢ are the columns of H, wᵢ are the rows of W, and s scales the group's largest absolute
training input to 0.8. The design matrix of the readout is [mapped, enhancement].
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.batching import map_batched_items
from covidjax.core.linalg import compute_qr_q, matmul
from covidjax.core.precision import jit_with_x64, to_float32
from covidjax.core.scaling import apply_ranks, apply_scaling, fit_ranks, fit_scaling
from covidjax.core.streaming import compute_column_range, reduce_rows
from covidjax.errors import get_registry_entry
from covidjax.heads.autoencoders import AUTOENCODERS
from covidjax.heads.closed_form import Family
from covidjax.heads.interface import HostOrDeviceArray
from covidjax.heads.readout import Penalty, validate_penalty
from covidjax.heads.settings import (
    check_finite_minimum,
    check_minimum,
    check_node_count,
    make_traced_field,
    register_config,
)

PAPER_PENALTY = 2.0**-30
MAX_ENHANCEMENT_INPUT = 0.8


def _compute_tanh(inputs: Array) -> Array:
    return 2 * jax.nn.sigmoid(2 * inputs) - 1  # four times as fast as XLA's float64 tanh


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda inputs: inputs,
    "tanh": _compute_tanh,
    "sigmoid": jax.nn.sigmoid,
}


@register_config
@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a broad learning system.

    Attributes:
        autoencoder: "ccrae", "elmae" or "sparse".
        competitive: Whether the enhancement nodes use CCBLS's competitive weights.
        n_windows: The number of windows of mapped features.
        window_size: The number of mapped features per window.
        n_enhancement: The number of enhancement nodes.
        group_size: The number of enhancement nodes per group.
        lambda1: The autoencoder's regularization strength λ₁.
        lambda2: The weight λ₂ of CCRAE's competitive term.
        activation: The mapped features' activation function: "linear", "tanh" or "sigmoid".
        penalty: The readout's λ, as in :class:`covidjax.heads.single_layer.Config`. The paper
            uses 2⁻³⁰.
        standardize: Whether to standardize the features first.
        ranks: Whether to rank-transform the features instead, which is robust to heavy tails.
    """

    autoencoder: str = "ccrae"
    competitive: bool = True
    n_windows: int = 20
    window_size: int = 10
    n_enhancement: int = 500
    group_size: int = 100
    lambda1: float = make_traced_field(1e-3)
    lambda2: float = make_traced_field(0.01)
    activation: str = "linear"
    penalty: Penalty = make_traced_field(None)
    standardize: bool = True
    ranks: bool = False

    intercept = False

    def __post_init__(self) -> None:
        get_registry_entry(AUTOENCODERS, self.autoencoder, "autoencoder")
        get_registry_entry(ACTIVATIONS, self.activation, "activation")
        check_minimum("n_windows", self.n_windows, 1)
        check_minimum("window_size", self.window_size, 1)
        check_minimum("group_size", self.group_size, 1)
        check_node_count("n_enhancement", self.n_enhancement, 0)
        check_finite_minimum("lambda1", self.lambda1, 1e-12)
        check_finite_minimum("lambda2", self.lambda2, 0)
        validate_penalty(self)


class State(NamedTuple):
    """A fitted broad learning system. The last column of each weight matrix holds its biases."""

    center: Array  # (feature_count,)
    scale: Array  # (feature_count,)
    mapping_weights: Array  # (mapped features, feature_count + 1)
    activation: HostOrDeviceArray  # an index into ACTIVATIONS
    rank_quantiles: Array | None = None  # the quantiles of the rank transform
    enhancement_weights: Array | None = None  # (enhancement nodes, mapped features + 1)
    coefficients: Array | None = None  # two float32 arrays that sum to the readout's Wᵀ
    penalty: Array | None = None


def _apply_affine(matrix: Array, inputs: Array) -> Array:
    """Apply ``matrix``, whose last column is the bias, to ``inputs`` of shape (inputs, rows)."""
    matrix = matrix.astype(inputs.dtype)
    return matmul(matrix[:, :-1], inputs) + matrix[:, -1:]


def _append_bias(inputs: Array) -> Array:
    """Append a constant input of 1 to ``inputs`` of shape (inputs, rows)."""
    return jnp.pad(inputs, [(0, 1), (0, 0)], constant_values=1)


def _normalize_features(state: State, features: Array) -> Array:
    """Return the rank-transformed or standardized ``features``, shape (feature_count, rows)."""
    if state.rank_quantiles is not None:
        return apply_ranks(features, state.rank_quantiles).T
    return apply_scaling(features, state.center, state.scale).T


def _compute_mapped_features(state: State, features: Array) -> Array:
    """Return the outputs of the mapping layer, shape (mapped features, rows)."""
    inputs = _normalize_features(state, features)
    return jax.lax.switch(
        state.activation, list(ACTIVATIONS.values()), _apply_affine(state.mapping_weights, inputs)
    )


def compute_design_matrix(state: State, features: Array) -> Array:
    """Return the transposed design matrix, shape (mapped features + enhancement nodes, rows)."""
    mapped = _compute_mapped_features(state, features)
    if state.enhancement_weights is None:
        return mapped
    return jnp.concatenate(
        [mapped, _compute_tanh(_apply_affine(state.enhancement_weights, mapped))]
    )


def _fit_mapping_layer(
    key: Array, features: Array, weights: Array, state: State, config: Config
) -> Array:
    """Draw each window's random features, and refine them with the autoencoder.

    Args:
        key: The PRNG key that draws the random matrices R.
        features: Shape (rows, feature_count).
        weights: Row weights, shape (rows,).
        state: Provides the feature normalization.
        config: The head's settings.

    Returns:
        ``State.mapping_weights``, shape (n_windows * window_size, feature_count + 1).
    """
    input_count = features.shape[1] + 1
    matrix_shape = (config.n_windows * config.window_size, input_count)
    windowed_shape = (config.n_windows, config.window_size, input_count)

    def rescale_outputs(matrix: Array) -> Array:
        """Return ``matrix`` such that each output spans [0, 1] over the training rows."""
        minimum, maximum = compute_column_range(
            lambda chunk: _apply_affine(matrix, _normalize_features(state, chunk)),
            features,
            weights,
        )
        inverse_range = jnp.where(maximum > minimum, 1 / (maximum - minimum), 0)
        return matrix.at[:, -1].add(-minimum) * inverse_range[:, None]

    draws = jax.random.uniform(key, matrix_shape, jnp.float32, minval=-1, maxval=1)
    projection = (2 * rescale_outputs(draws.astype(jnp.float64))).at[:, -1].add(-1)

    def accumulate_cross_products(total: Array, chunk_weights: Array, chunk: Array) -> Array:
        inputs = _normalize_features(state, chunk.astype(jnp.float64))
        weighted_outputs = _apply_affine(projection, inputs) * chunk_weights
        return total + matmul(weighted_outputs, _append_bias(inputs).T)

    cross_products = reduce_rows(
        accumulate_cross_products, jnp.zeros_like(projection), weights, features
    ).reshape(windowed_shape)
    # ZᵀZ = (ZᵀX)R, because Z = XR.
    gram = matmul(cross_products, projection.reshape(windowed_shape).swapaxes(1, 2))
    solve_windows = jax.vmap(AUTOENCODERS[config.autoencoder], in_axes=(0, 0, None, None))
    refined = solve_windows(gram, cross_products, config.lambda1, config.lambda2)
    return to_float32(rescale_outputs(refined.reshape(-1, input_count)))


def _fit_enhancement_layer(
    key: Array, features: Array, weights: Array, state: State, config: Config
) -> Array:
    """Draw the enhancement nodes, apply CCBLS's competitive update, and scale each group.

    Args:
        key: The PRNG key that draws the orthonormal matrices R.
        features: Shape (rows, feature_count).
        weights: Row weights, shape (rows,).
        state: Provides the fitted mapping layer.
        config: The head's settings.

    Returns:
        ``State.enhancement_weights``, shape (n_enhancement, mapped features + 1).
    """
    input_count = len(state.mapping_weights) + 1
    group_size = config.group_size

    def draw_orthonormal_matrix(group_index: Array) -> Array:
        tall_shape = (max(input_count, group_size), min(input_count, group_size))
        draws = jax.random.normal(jax.random.fold_in(key, group_index), tall_shape, jnp.float32)
        orthonormal = compute_qr_q(draws)
        return orthonormal if group_size > input_count else orthonormal.T

    def accumulate_gram(total: Array, chunk_weights: Array, chunk: Array) -> Array:
        mapped = _append_bias(_compute_mapped_features(state, chunk))
        return total + matmul(mapped * chunk_weights, mapped.T)

    group_indices = jnp.arange(math.ceil(config.n_enhancement / group_size), dtype=jnp.int32)
    matrix = map_batched_items(draw_orthonormal_matrix, group_indices)
    matrix = matrix.reshape(-1, input_count).astype(jnp.float64)
    if config.competitive:
        gram = reduce_rows(
            accumulate_gram, jnp.zeros((input_count, input_count)), weights, features
        )
        cross_products = matmul(matrix, gram)  # HᵀA
        squared_norms = (cross_products * matrix).sum(axis=1, keepdims=True)  # diag(HᵀH)
        matrix = cross_products / jnp.maximum(squared_norms, 1e-30)
    minimum, maximum = compute_column_range(
        lambda chunk: _apply_affine(matrix, _compute_mapped_features(state, chunk)),
        features,
        weights,
    )
    group_max_abs = jnp.maximum(maximum, -minimum).reshape(-1, group_size).max(axis=1)
    max_abs = group_max_abs.repeat(group_size)
    return to_float32(MAX_ENHANCEMENT_INPUT * matrix / max_abs[:, None])[: config.n_enhancement]


def _build_nodes(key: Array, features: Array, weights: Array, config: Config) -> State:
    """Draw and refine the nodes. See :class:`covidjax.heads.closed_form.BuildFn`.

    Most passes over the rows use float32, because the readout is fitted to whichever nodes result.
    """
    mapping_key, enhancement_key = jax.random.split(key)
    activation = jnp.int32(list(ACTIVATIONS).index(config.activation))
    center, scale = fit_scaling(features, weights, config.standardize)
    state = State(center, scale, mapping_weights=jnp.zeros(()), activation=activation)
    if config.ranks:
        state = state._replace(rank_quantiles=fit_ranks(features, weights))
    mapping = _fit_mapping_layer(mapping_key, features, weights, state, config)
    state = state._replace(mapping_weights=mapping)
    if not config.n_enhancement:
        return state
    enhancement = _fit_enhancement_layer(enhancement_key, features, weights, state, config)
    return state._replace(enhancement_weights=enhancement)


# CCBLS's enhancement nodes are almost linear in A, so their signal lies in tiny singular values.
FAMILY = Family(
    _build_nodes, compute_design_matrix, width_setting="n_enhancement", min_relative_penalty=1e-17
)
fit = FAMILY.fit
outputs = FAMILY.outputs
scores = FAMILY.scores
fit_nodes = jit_with_x64(_build_nodes)


@jax.jit
def transform(state: State, features: Array) -> Array:
    """Return the nodes' float32 outputs for ``features``, shape (rows, nodes)."""
    return compute_design_matrix(state, features).T
