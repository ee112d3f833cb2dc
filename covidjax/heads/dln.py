"""B-DDLN's classifier: one dynamic learning network (DLN), or a bagged ensemble of them.

A network has fixed random input weights V, uniform in (−1, 1). For features X and the softsign
function g, its hidden outputs are::

    Q = g(XV)                  "softsign", the paper's case 1
    Q[:, j] = g(XV)[:, j]^j    "power", its case 2

Its output weights W are trained by :mod:`covidjax.heads.ndla`. Each ensemble member trains on all
rows of the smallest class and a random subset of the other classes. The prediction is the members'
plurality vote, with ties resolved to the positive class (Zhang, Chen, Sun and Luo, 2021).

>>> features = jax.random.normal(jax.random.key(0), (200, 5))
>>> labels = (features[:, 0] > 0).astype(int)
>>> state = fit(jax.random.key(1), features, jnp.eye(2)[labels], jnp.ones(200), Config())
>>> bool((scores(state, features).argmax(axis=1) == labels).mean() > 0.95)
True
"""

import dataclasses
import itertools
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.core import sampling
from covidjax.core.batching import is_traced, map_items
from covidjax.core.implementation import dispatch_by_platform
from covidjax.core.linalg import matmul
from covidjax.core.padding import get_padded_length
from covidjax.core.scaling import apply_scaling, fit_scaling
from covidjax.errors import get_registry_entry
from covidjax.heads import ndla
from covidjax.heads.interface import HostOrDeviceArray, Rows
from covidjax.heads.settings import check_minimum, check_row_shapes, check_setting, register_config

IS_POWER_BY_ACTIVATION = {"softsign": False, "power": True}
# With n_hidden=None, these two determine the number of hidden nodes.
MAX_AUTO_NODE_COUNT = 150
AUTO_ROWS_PER_NODE = 3


@register_config
@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a DLN ensemble. The members cycle through the values of a tuple.

    Attributes:
        n_members: The number of networks in the ensemble.
        n_hidden: The number of hidden nodes. None uses a third of the member's rows, up to 150.
        alpha: The step size α, the fraction of the error that one round aims to remove.
        mapping: The mapping function Φ: "linear", "tanh" or "sinh".
        threshold: The training loss below which a member stops. With None, the round with the best
            validation accuracy is selected.
        activation: "softsign" or "power".
        max_rounds: The maximum number of training rounds.
        validation_fraction: The fraction of groups that a member without a threshold holds out for
            early stopping, unless validation rows are passed. With 0 it runs ``max_rounds``.
        patience: The number of rounds without a better validation accuracy before early stopping.
        max_class_ratio: Undersample each class to this multiple of the smallest class. None
            disables undersampling.
        standardize: Whether to standardize the features, scale V to their number and add biases,
            so that features of any scale work. The paper does not.
        positive: The index of the class that wins a tied vote. With None, the class with the
            higher mean softmax wins.
    """

    n_members: int = 31
    n_hidden: int | tuple[int, ...] | None = None
    alpha: float | tuple[float, ...] = 0.05
    mapping: str | tuple[str, ...] = tuple(ndla.MAPPINGS)
    threshold: float | tuple[float, ...] | None = None
    activation: str = "softsign"
    max_rounds: int = 300
    validation_fraction: float = 0.15
    patience: int = 30
    max_class_ratio: float | None = 1.2
    standardize: bool = True
    positive: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | np.ndarray):
                check_setting(name, value, is_valid=len(value) > 0, expected="nonempty")
                object.__setattr__(self, name, tuple(value))  # jit needs a hashable value.
        check_minimum("n_members", self.n_members, 1)
        if self.n_hidden is not None:
            is_valid = min(self.get_member_values("n_hidden")) >= 1
            check_setting("n_hidden", self.n_hidden, is_valid=is_valid, expected=">= 1")
        if self.threshold is not None:
            is_valid = min(self.get_member_values("threshold")) > 0
            check_setting("threshold", self.threshold, is_valid=is_valid, expected="> 0")
        check_minimum("max_rounds", self.max_rounds, 0)
        check_minimum("patience", self.patience, 1)
        check_setting(
            "validation_fraction",
            self.validation_fraction,
            is_valid=0 <= self.validation_fraction < 1,
            expected="in [0, 1)",
        )
        if self.max_class_ratio is not None:
            check_minimum("max_class_ratio", self.max_class_ratio, 1)
        get_registry_entry(IS_POWER_BY_ACTIVATION, self.activation, "activation")
        for alpha, mapping in zip(
            self.get_member_values("alpha"), self.get_member_values("mapping"), strict=True
        ):
            max_alpha = get_registry_entry(ndla.MAX_ALPHA, mapping, "mapping")
            expected = f"in (0, {max_alpha}) with mapping {mapping!r}"
            check_setting("alpha", alpha, is_valid=0 < alpha < max_alpha, expected=expected)

    @property
    def needs_validation(self) -> bool:
        """Whether the members need validation rows for early stopping."""
        return self.threshold is None and self.validation_fraction > 0

    @property
    def max_node_counts(self) -> list[int]:
        """Each member's maximum number of hidden nodes."""
        return [
            node_count or MAX_AUTO_NODE_COUNT for node_count in self.get_member_values("n_hidden")
        ]

    def get_member_values(self, setting: str) -> list[Any]:
        """Return each member's value of the field named ``setting``."""
        value = getattr(self, setting)
        values = value if isinstance(value, tuple) else (value,)
        return list(itertools.islice(itertools.cycle(values), self.n_members))


SINGLE_NETWORK_CONFIG = Config(n_members=1, mapping="linear", max_class_ratio=None)
_make_paper_config = partial(
    Config, n_members=3, max_rounds=1000, max_class_ratio=1000 / 736, standardize=False
)
PAPER_CONFIGS = {  # the paper's Table 3, by case
    1: _make_paper_config(
        n_hidden=(50, 55, 60), alpha=(0.01, 0.02, 0.04), threshold=(0.2506, 0.3270, 0.2947)
    ),
    2: _make_paper_config(
        n_hidden=(42, 40, 41),
        alpha=(0.01, 0.04, 0.01),
        threshold=(0.2154, 0.2711, 0.2935),
        activation="power",
    ),
}


class State(NamedTuple):
    """A fitted ensemble. Smaller members are padded with nodes whose output weights are zero."""

    input_weights: Array  # Vᵀ, (members, nodes, feature_count)
    biases: Array  # (members, nodes)
    output_weights: Array  # Wᵀ, (members, classes, nodes)
    center: Array  # (feature_count,)
    scale: Array  # (feature_count,)
    is_power_activation: Array  # whether the activation function is "power"
    positive_index: Array  # the index of the class that wins ties, or −1


def _compute_hidden_outputs(projections: Array, biases: Array, is_power: Array | bool) -> Array:
    """Return Qᵀ for the ``projections`` (XV)ᵀ. Both have shape (nodes, rows)."""
    hidden_outputs = jax.nn.soft_sign(projections + biases[:, None])

    def compute_node_powers(base: Array) -> Array:
        # Exponentiation by squaring gets the sign exactly right, and is much faster than pow.
        result = jnp.ones_like(base)
        exponents = jnp.arange(len(base))[:, None]
        for bit in range((len(base) - 1).bit_length()):
            result = jnp.where((exponents >> bit) & 1, result * base, result)
            base = base * base
        return result

    return jax.lax.cond(is_power, compute_node_powers, lambda base: base, hidden_outputs)


@jax.jit
def _standardize_features(rows: Rows[Array]) -> tuple[Array, Array, Array]:
    """Return the center and scale of the training rows, and the scaled features of all rows."""
    weights = rows.weights if rows.validation is None else rows.weights * ~rows.validation
    center, scale = fit_scaling(rows.features, weights)
    scale *= jnp.sqrt(3 / jnp.maximum(jnp.count_nonzero(scale), 1))
    return center, scale, apply_scaling(rows.features, center, scale)


def _draw_row_weights(key: Array, rows: Rows[Array], config: Config) -> tuple[Array, Array | None]:
    """Return one member's training and validation weights, each of shape (rows,)."""
    undersampling_key, holdout_key = jax.random.split(key)
    weights = rows.weights / rows.weights.max()
    validation_mask = rows.validation
    if validation_mask is None and config.needs_validation:
        groups = jnp.arange(len(weights)) if rows.groups is None else rows.groups
        validation_mask = sampling.draw_holdout_mask(
            holdout_key, rows.targets, weights, groups, config.validation_fraction
        )
    training_weights = weights
    validation_weights = None
    if validation_mask is not None:
        training_weights = weights * ~validation_mask
        validation_weights = weights * validation_mask
    if config.max_class_ratio is not None:
        training_weights *= sampling.draw_undersampling_mask(
            undersampling_key, rows.targets, training_weights, config.max_class_ratio
        )
    return training_weights, validation_weights


def _make_learning_rule(config: Config, member_index: Array) -> ndla.LearningRule:
    mapping_indices = [
        list(ndla.MAPPINGS).index(name) for name in config.get_member_values("mapping")
    ]
    thresholds = [threshold or 0 for threshold in config.get_member_values("threshold")]
    return ndla.LearningRule(
        alpha=jnp.array(config.get_member_values("alpha"), jnp.float32)[member_index],
        mapping_index=jnp.array(mapping_indices, jnp.int32)[member_index],
        threshold=jnp.array(thresholds, jnp.float32)[member_index],
    )


def _draw_initial_weights(
    key: Array, rows: Rows[Array], training_weights: Array, config: Config, member_index: Array
) -> tuple[Array, Array, Array]:
    """Draw one member's parameters, padded with zeros to the largest member's node count.

    Args:
        key: The PRNG key of the draw.
        rows: Provides the numbers of features and classes.
        training_weights: The member's row weights, which set its node count if n_hidden is None.
        config: The ensemble's settings.
        member_index: The member's index in the ensemble.

    Returns:
        Vᵀ, shape (nodes, feature_count); the biases, shape (nodes,); and W(0), shape
        (nodes, classes).
    """
    feature_count = rows.features.shape[1]
    class_count = rows.targets.shape[1]
    padded_node_count = max(config.max_node_counts)
    node_count = jnp.array(config.max_node_counts, jnp.int32)[member_index]
    if config.n_hidden is None:
        # Kish's effective sample size, which is below the row count if the weights differ.
        effective_row_count = jnp.round(training_weights.sum() ** 2 / (training_weights**2).sum())
        node_count = jnp.clip(
            effective_row_count // AUTO_ROWS_PER_NODE, 2 * class_count, node_count
        )
    node_mask = jnp.arange(padded_node_count) < node_count
    draws = sampling.draw_symmetric_uniform(
        key, (padded_node_count, feature_count + 1 + class_count)
    )
    input_weights, biases, output_weights = jnp.split(
        draws * node_mask[:, None], [feature_count, feature_count + 1], axis=1
    )
    biases = biases[:, 0] * config.standardize  # The paper's networks have no biases.
    if config.standardize:  # The first node is constant, and serves as the intercept.
        input_weights = input_weights.at[0].set(0)
        biases = biases.at[0].set(1)
    return input_weights, biases, output_weights


def _fit_member(
    member: tuple[Array, Array],
    rows: Rows[Array],
    config: Config,
    max_row_count: int,
    key_impl: str,
) -> tuple[tuple[Array, Array, Array], ndla.History]:
    """Train one ensemble member.

    Args:
        member: The raw data of the ensemble's PRNG key, and the member's index.
        rows: All rows, with scaled features.
        config: The ensemble's settings.
        max_row_count: An upper bound on the member's number of rows with nonzero weight.
        key_impl: The PRNG implementation of the key.

    Returns:
        The member's input weights, biases and output weights, as in ``State``, and its history.
    """
    key_data, member_index = member
    key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl=key_impl), member_index)
    weight_key, row_key = jax.random.split(key)
    training_weights, validation_weights = _draw_row_weights(row_key, rows, config)
    row_indices = jnp.arange(max_row_count)
    if max_row_count < len(training_weights):
        total_weights = training_weights
        if validation_weights is not None:
            total_weights = training_weights + validation_weights
        row_indices = jnp.argsort(total_weights == 0)[:max_row_count]  # nonzero weights first
    targets, training_weights, validation_weights = jax.tree.map(
        lambda array: array[row_indices], (rows.targets, training_weights, validation_weights)
    )
    input_weights, biases, initial_output_weights = _draw_initial_weights(
        weight_key, rows, training_weights, config, member_index
    )
    projections = dispatch_by_platform(
        input_weights,
        rows.features,
        row_indices,
        cpu=lambda matrix, features, indices: matmul(matrix, features[indices].T),
        # Under vmap this is one product for all members, without a copy of the rows for each.
        plain=lambda matrix, features, indices: matmul(matrix, features.T)[:, indices],
    )
    is_power = IS_POWER_BY_ACTIVATION[config.activation]
    hidden_outputs = _compute_hidden_outputs(projections, biases, is_power)
    rule = _make_learning_rule(config, member_index)
    output_weights, history = ndla.train_output_weights(
        hidden_outputs,
        initial_output_weights.T,
        targets.T,
        training_weights,
        validation_weights,
        rule,
        config.max_rounds,
        config.patience,
    )
    return (input_weights, biases, output_weights), history


def _list_members(
    key_data: HostOrDeviceArray, member_count: int
) -> tuple[HostOrDeviceArray, np.ndarray]:
    """Return, for each member of each ensemble, the ensemble's raw key and the member's index."""
    keys = key_data.reshape(-1, key_data.shape[-1]).repeat(member_count, axis=0)
    return keys, np.arange(len(keys), dtype=np.int32) % member_count


@lru_cache
def _get_training_config(config: Config) -> Config:
    """Return ``config`` without ``positive``, which only voting uses, to avoid recompilation."""
    return dataclasses.replace(config, positive=None)


def _compute_max_row_count(rows: Rows[HostOrDeviceArray], config: Config) -> int:
    """Return an upper bound on a member's rows, so that training skips the undersampled ones."""
    draws_validation = config.needs_validation and rows.validation is None
    is_count_unknown = is_traced(rows) or (draws_validation and rows.groups is not None)
    if is_count_unknown or config.max_class_ratio is None:
        return len(rows.targets)
    active_mask = np.asarray(rows.weights) > 0
    training_mask = active_mask
    if rows.validation is not None:
        training_mask = active_mask & ~np.asarray(rows.validation)
    class_counts = training_mask @ np.asarray(rows.targets)
    max_class_count = np.ceil(config.max_class_ratio * class_counts[class_counts > 0].min())
    training_count = np.minimum(class_counts, max_class_count).sum()
    if draws_validation:
        validation_count = config.validation_fraction * active_mask.sum()
    else:
        validation_count = (active_mask ^ training_mask).sum()
    padded_count = get_padded_length(int(training_count + validation_count) + 1, parts=32)
    return min(padded_count, len(active_mask))


def fit_with_history(
    key: Array,
    features: HostOrDeviceArray,
    targets: HostOrDeviceArray,
    weights: HostOrDeviceArray,
    config: Config,
    groups: HostOrDeviceArray | None = None,
    validation: HostOrDeviceArray | None = None,
) -> tuple[State, ndla.History]:
    """Train all members in parallel, and return the state and each member's history.

    See :class:`covidjax.heads.interface.FitFn` for the arguments. An array of keys trains one
    ensemble per key, like ``vmap`` over ``key``, but on all CPU cores.
    """
    check_row_shapes(features, targets, weights)
    features, targets, weights = (
        array if array.dtype == np.float32 else array.astype(np.float32)
        for array in (features, targets, weights)
    )
    rows = Rows(features, targets, weights, groups, validation)
    center = np.zeros(features.shape[1], np.float32)
    scale = np.ones(features.shape[1], np.float32)
    if config.standardize:
        center, scale, features = _standardize_features(rows)
    key_data: HostOrDeviceArray = jax.random.key_data(key)
    if not is_traced(key_data):
        key_data = np.asarray(key_data)
    batch_shape = key_data.shape[:-1]
    member_results = map_items(
        _fit_member,
        _list_members(key_data, config.n_members),
        rows._replace(features=features),
        key_impl=jax.random.key_impl(key),
        config=_get_training_config(config),
        max_row_count=_compute_max_row_count(rows, config),
    )
    (input_weights, biases, output_weights), history = jax.tree.map(
        lambda array: array.reshape(*batch_shape, config.n_members, *array.shape[1:]),
        member_results,
    )
    is_power = np.array(IS_POWER_BY_ACTIVATION[config.activation])
    positive = np.array(-1 if config.positive is None else config.positive, np.int32)
    shared_fields: tuple[Any, ...] = (center, scale, is_power, positive)
    if batch_shape:
        shared_fields = jax.tree.map(
            lambda array: jnp.broadcast_to(array, batch_shape + array.shape), shared_fields
        )
    return State(input_weights, biases, output_weights, *shared_fields), history


def fit(
    key: Array,
    features: HostOrDeviceArray,
    targets: HostOrDeviceArray,
    weights: HostOrDeviceArray,
    config: Config,
    groups: HostOrDeviceArray | None = None,
    validation: HostOrDeviceArray | None = None,
) -> State:
    """Return the state of ``fit_with_history``, which takes the same arguments."""
    return fit_with_history(key, features, targets, weights, config, groups, validation)[0]


@jax.jit
def compute_member_preactivations(state: State, features: Array) -> Array:
    """Return each member's QW, whose softsign is its outputs Y, shape (members, rows, classes)."""
    features = apply_scaling(features, state.center, state.scale)

    def apply_member(input_weights: Array, biases: Array, output_weights: Array) -> Array:
        projections = matmul(input_weights, features.T)
        hidden_outputs = _compute_hidden_outputs(projections, biases, state.is_power_activation)
        return matmul(output_weights, hidden_outputs).T

    return jax.vmap(apply_member)(state.input_weights, state.biases, state.output_weights)


def compute_vote_scores(preactivations: Array, positive: Array | int) -> Array:
    """Return class scores whose argmax is the members' plurality vote, shape (rows, classes).

    The members' mean softmax counts as one additional vote. It ranks rows with equal vote counts,
    but cannot change the plurality. With one member, the scores are its softmax (equation 8).

    Args:
        preactivations: Shape (members, rows, classes).
        positive: The index of the class that wins ties, or −1.
    """
    member_count, _, class_count = preactivations.shape
    soft_vote = jax.nn.softmax(jax.nn.soft_sign(preactivations)).mean(axis=0)
    if member_count == 1:
        return soft_vote
    # The softsign saturates, after which rounding would decide a vote.
    vote_counts = jax.nn.one_hot(preactivations.argmax(axis=-1), class_count).sum(axis=0)
    has_max_votes = vote_counts == vote_counts.max(axis=1, keepdims=True)
    positive_has_max_votes = has_max_votes & (jnp.arange(class_count) == positive)
    is_tied = has_max_votes.sum(axis=1, keepdims=True) > 1
    is_tie_winner = positive_has_max_votes & is_tied
    soft_vote = jnp.where(
        is_tie_winner.any(axis=1, keepdims=True), (soft_vote + is_tie_winner) / 2, soft_vote
    )
    return (vote_counts + soft_vote) / (member_count + 1)


@jax.jit
def scores(state: State, features: Array) -> Array:
    """Return uncalibrated, vote-based class scores, shape (rows, classes). Each row sums to 1."""
    return compute_vote_scores(compute_member_preactivations(state, features), state.positive_index)
