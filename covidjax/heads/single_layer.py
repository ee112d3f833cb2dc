"""Ridge regression, and DC-Net's three randomized networks (Zhang, Lu, Wang et al., 2022).

For features X, a weight scale s, and fixed random weights A and biases b, both uniform in (−1, 1),
the hidden outputs are H = sigmoid(sXA + b). The design matrix of the least-squares readout is::

    "ridge"  X, with an unpenalized intercept
    "snn"    [1, H]    Schmidt, Kraaijveld and Duin's network
    "elm"    H         the extreme learning machine
    "rvfl"   [X, H]    the random vector functional link network

The paper uses s = 1 and the unregularized pseudoinverse, whose accuracy collapses when
nodes ≈ rows. Here the penalty is selected by leave-one-out error, unless it is set.

>>> features = jax.random.normal(jax.random.key(0), (200, 2))
>>> labels = (features[:, 0] * features[:, 1] > 0).astype(int)
>>> state = fit(jax.random.key(1), features, jnp.eye(2)[labels], jnp.ones(200), Config("elm", 50))
>>> bool((scores(state, features).argmax(axis=1) == labels).mean() > 0.9)
True
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.linalg import matmul
from covidjax.core.sampling import draw_symmetric_uniform
from covidjax.core.scaling import apply_scaling, fit_scaling
from covidjax.errors import get_registry_entry
from covidjax.heads.closed_form import Family
from covidjax.heads.readout import Penalty, validate_penalty
from covidjax.heads.settings import (
    check_finite_minimum,
    check_node_count,
    make_traced_field,
    register_config,
)


class DesignLayout(NamedTuple):
    """The column blocks of a design matrix, in order."""

    has_constant: bool  # a column of ones
    has_direct_link: bool  # the features themselves
    has_hidden_nodes: bool


DESIGN_LAYOUTS = {
    "ridge": DesignLayout(has_constant=True, has_direct_link=True, has_hidden_nodes=False),
    "snn": DesignLayout(has_constant=True, has_direct_link=False, has_hidden_nodes=True),
    "elm": DesignLayout(has_constant=False, has_direct_link=False, has_hidden_nodes=True),
    "rvfl": DesignLayout(has_constant=False, has_direct_link=True, has_hidden_nodes=True),
}
HIDDEN_INPUT_STD = 2.0  # the standard deviation of a hidden node's input, for standardized features
MIN_FLOAT32_NODE_COUNT = 256  # Smaller problems are no faster in float32.


@register_config
@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a single-layer head.

    Attributes:
        kind: "ridge", "snn", "elm" or "rvfl".
        n_hidden: The number of hidden nodes.
        penalty: The ridge regularization strength λ; 0 gives the pseudoinverse. A tuple lists
            candidates, and None uses a wide default range. The candidate with the lowest
            leave-one-out error is selected, or leave-one-group-out error if there are groups.
        weight_scale: s. None derives it from the number of features, assuming that they are
            standardized.
        standardize: Whether to standardize the features first.
    """

    kind: str = "rvfl"
    n_hidden: int = 1000
    penalty: Penalty = make_traced_field(None)
    weight_scale: float | None = make_traced_field(None)
    standardize: bool = True

    def __post_init__(self) -> None:
        get_registry_entry(DESIGN_LAYOUTS, self.kind, "kind")
        check_node_count("n_hidden", self.n_hidden, 1)
        if self.weight_scale is not None:
            check_finite_minimum("weight_scale", self.weight_scale, 0)
        validate_penalty(self)

    @property
    def intercept(self) -> bool:
        """Whether the constant column is unpenalized."""
        return self.kind == "ridge"


class State(NamedTuple):
    """A fitted single-layer head. The fields of blocks that its design matrix lacks are None."""

    center: Array  # (feature_count,)
    scale: Array  # (feature_count,)
    constant: Array | None = None  # 1, the value of the constant column
    direct_link_weight: Array | None = None  # 1, or (feature_count, 1) in an incremental fit
    input_weights: Array | None = None  # sAᵀ, (n_hidden, feature_count)
    biases: Array | None = None  # b, (n_hidden,)
    coefficients: Array | None = None  # two float32 arrays that sum to the readout's Wᵀ
    penalty: Array | None = None


def _build_nodes(key: Array, features: Array, weights: Array, config: Config) -> State:
    """Fit the scaling and draw the nodes. See :class:`covidjax.heads.closed_form.BuildFn`."""
    one = jnp.float32(1)
    center, scale = fit_scaling(features, weights, config.standardize)
    layout = DESIGN_LAYOUTS[config.kind]
    state = State(
        center,
        scale,
        constant=one if layout.has_constant else None,
        direct_link_weight=one if layout.has_direct_link else None,
    )
    if not layout.has_hidden_nodes:
        return state
    default_scale = HIDDEN_INPUT_STD * jnp.sqrt(3 / jnp.maximum(jnp.count_nonzero(scale), 1))
    weight_scale = jnp.float32(
        default_scale if config.weight_scale is None else config.weight_scale
    )
    draws = draw_symmetric_uniform(key, (config.n_hidden, len(scale) + 1))
    return state._replace(input_weights=weight_scale * draws[:, :-1], biases=draws[:, -1])


def count_nodes(config: Config, feature_count: int) -> int:
    """Return the number of columns of the design matrix."""
    layout = DESIGN_LAYOUTS[config.kind]
    node_count = 1 if layout.has_constant else 0
    if layout.has_direct_link:
        node_count += feature_count
    if layout.has_hidden_nodes:
        node_count += config.n_hidden
    return node_count


def _should_try_float32(config: Config, feature_count: int) -> bool:
    return count_nodes(config, feature_count) >= MIN_FLOAT32_NODE_COUNT


def compute_design_matrix(state: State, features: Array) -> Array:
    """Return the transposed design matrix of ``features``, shape (nodes, rows)."""
    inputs = apply_scaling(features, state.center, state.scale).T
    blocks = [inputs[:0]]
    if state.constant is not None:
        blocks.append(jnp.full_like(inputs[:1], state.constant))
    if state.direct_link_weight is not None:
        blocks.append(state.direct_link_weight * inputs)
    if state.input_weights is not None and state.biases is not None:
        input_weights = state.input_weights.astype(inputs.dtype)
        blocks.append(jax.nn.sigmoid(matmul(input_weights, inputs) + state.biases[:, None]))
    return jnp.concatenate(blocks)


FAMILY = Family(
    _build_nodes,
    compute_design_matrix,
    width_setting="n_hidden",
    min_relative_penalty=1e-9,
    should_try_float32=_should_try_float32,
)
fit = FAMILY.fit
outputs = FAMILY.outputs
scores = FAMILY.scores
