"""Fitting a single-layer head on a stream of batches, in bounded memory.

Hidden nodes depend on the feature scaling, which a few rows cannot determine. So the first rows
are stored, and the result is that of ``single_layer.fit`` on them. Once they exceed the capacity:

- The nodes are fixed, and each batch is merged into the R of the QR of [design matrix, targets],
  which defines the same least-squares problem as all rows so far.
- The stored rows become a uniform random sample. Their leave-one-out errors select the penalty.
- If later rows would saturate the nodes, as in a stream that is sorted by class, the nodes are
  rescaled. R is then recomputed from the sample, which approximates the earlier rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.core import least_squares, precision
from covidjax.core.inputs import compute_column_offsets, round_features
from covidjax.core.padding import MIN_BATCH_SIZE, pad_rows
from covidjax.heads.interface import Rows
from covidjax.heads.readout import solve_readout
from covidjax.heads.single_layer import DESIGN_LAYOUTS, FAMILY, Config, State, count_nodes

MIN_CAPACITY = 4096  # stored rows
CAPACITY_PER_NODE = 2
MAX_INPUT_VARIANCE = 2  # of the hidden nodes, relative to when they were scaled
MAX_ROW_VARIANCE = 100  # a clip, so that fewer than 1 % of outliers cannot cause a rescaling


class _Sample(NamedTuple):
    """Stored rows. Those with the lowest random ``priorities`` are a uniform sample."""

    features: np.ndarray  # in the caller's precision
    targets: np.ndarray
    weights: np.ndarray
    priorities: np.ndarray
    multiplicities: np.ndarray  # the number of rows that each represents in the QR factor


class _Summary(NamedTuple):
    """The fixed nodes, and the rows so far as a least-squares problem on their outputs."""

    nodes: State
    offsets: np.ndarray  # subtracted from the features before they are rounded to float32
    scaled_column_count: int  # the nonconstant columns when the nodes were scaled
    qr_factor: np.ndarray | None = None  # as from ``split_float64``


class IncrementalFit:
    """Accumulates batches. The readout is solved when ``solution`` is read."""

    def __init__(self, key: Array, config: Config) -> None:
        self._key_data = jax.device_get(jax.random.key_data(key))
        self._config = config
        self._rng = np.random.default_rng(self._key_data)
        self._row_count = 0
        self._total_weight = 0.0
        self._sample: _Sample | None = None
        self._summary: _Summary | None = None

    def add_batch(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add finite float32 or float64 ``features``, their one-hot ``targets`` and ``weights``.

        At least one weight must be positive.
        """
        # Raises on overflow now; a stored row would make every later solve fail.
        round_features(features, np.zeros(features.shape[1]))
        mask = weights > 0
        row_count = int(mask.sum())
        priorities, ones = self._rng.random(row_count), np.ones(row_count, np.float32)
        rows = _Sample(features[mask], targets[mask], weights[mask], priorities, ones)
        if self._sample is not None:
            rows = _Sample(*map(np.concatenate, zip(self._sample, rows, strict=True)))
        node_count = count_nodes(self._config, features.shape[1])
        capacity = max(MIN_CAPACITY, CAPACITY_PER_NODE * node_count)
        if len(rows.weights) > capacity:
            self._summary, rows = self._merge_batch(rows, len(rows.weights) - row_count)
            indices = np.argpartition(rows.priorities, capacity)[:capacity]
            rows = _Sample(*(array[indices] for array in rows))
        self._sample = rows
        self._row_count += row_count
        self._total_weight += weights.sum(dtype=float)
        vars(self).pop("solution", None)

    def _merge_batch(self, rows: _Sample, stored_count: int) -> tuple[_Summary, _Sample]:
        """Return the new summary and ``rows``, in which the batch follows the stored rows."""
        multiplicities = np.ones_like(rows.weights)
        multiplicities[:stored_count] = self._row_count / max(stored_count, 1)
        weights = rows.weights * multiplicities
        summary = self._summary
        if summary is not None and self._config.standardize:
            summary = _adapt_scaling(summary, rows.features, weights)
        start = stored_count
        if summary is None:
            summary = self._make_nodes(rows.features, weights)
            rows = rows._replace(multiplicities=multiplicities)
            start = 0
        qr_factor = summary.qr_factor
        for index in range(start, len(weights), MIN_CAPACITY):
            chunk = slice(index, index + MIN_CAPACITY)
            features = round_features(rows.features[chunk], summary.offsets)
            padded_rows = _pad_to_power_of_two(features, rows.targets[chunk], weights[chunk])
            qr_factor = _merge_rows(summary.nodes, qr_factor, padded_rows)
        return summary._replace(qr_factor=np.asarray(qr_factor)), rows

    def _make_nodes(self, features: np.ndarray, weights: np.ndarray) -> _Summary:
        offsets = compute_column_offsets(features, weights, self._config)
        key = jax.random.wrap_key_data(self._key_data)
        nodes = _build_nodes(key, round_features(features, offsets), weights, self._config)
        return _Summary(jax.device_get(nodes), offsets, max(int(np.count_nonzero(nodes.scale)), 1))

    @functools.cached_property
    def solution(self) -> tuple[State, np.ndarray]:
        """The state for all batches so far, and the offsets for ``round_features``."""
        assert self._sample is not None
        features, targets, weights, _, multiplicities = self._sample
        if self._summary is None:
            offsets = compute_column_offsets(features, weights, self._config)
            rows = _pad_to_power_of_two(round_features(features, offsets), targets, weights)
            key = jax.random.wrap_key_data(self._key_data)
            state = FAMILY.fit(key, rows.features, rows.targets, rows.weights, self._config)
        else:
            nodes, offsets, _, qr_factor = self._summary
            rows = Rows(round_features(features, offsets), targets, weights * multiplicities)
            total_weight = np.float32(self._total_weight)
            state, converged = _solve_summary(nodes, qr_factor, total_weight, rows, self._config)
            precision.check_convergence(converged)
        return jax.device_get(state), offsets


def _pad_to_power_of_two(*arrays: np.ndarray) -> Rows[np.ndarray]:
    """Pad features, targets and weights, so that all batch sizes need few compilations."""
    length = max(MIN_BATCH_SIZE, 1 << (len(arrays[0]) - 1).bit_length())
    return Rows(*pad_rows(arrays, length))


def _adapt_scaling(summary: _Summary, features: np.ndarray, weights: np.ndarray) -> _Summary | None:
    """Scale the columns that vary for the first time. Return None if the nodes need rescaling.

    Such a column was 0 after centering in all earlier rows, so the QR factor holds for any scale.
    """
    nodes = summary.nodes
    deviations = round_features(features, summary.offsets) - np.asarray(nodes.center, np.float64)
    squares = deviations**2
    variances = np.average(squares, axis=0, weights=weights)
    is_new = (nodes.scale == 0) & (variances > np.finfo(np.float32).tiny)
    scale = jax.device_get(nodes.scale).copy()
    scale[is_new] = variances[is_new] ** -0.5
    row_variances = squares @ scale.astype(np.float64) ** 2 / summary.scaled_column_count
    input_variance = np.average(np.minimum(row_variances, MAX_ROW_VARIANCE), weights=weights)
    if nodes.input_weights is not None and input_variance > MAX_INPUT_VARIANCE:
        return None
    return summary._replace(nodes=nodes._replace(scale=scale))


_build_nodes = precision.jit_with_x64(FAMILY.build)


@precision.jit_with_x64
def _merge_rows(nodes: State, qr_factor: Array | None, rows: Rows[Array]) -> Array:
    system = least_squares.System(FAMILY.make_problem(nodes, rows, intercept=False))
    previous_factor = None if qr_factor is None else precision.join_float64(qr_factor)
    return precision.split_float64(least_squares.compress_system(system, previous_factor))


@precision.jit_with_x64
def _solve_summary(
    nodes: State, qr_factor: Array, total_weight: Array, sample: Rows[Array], config: Config
) -> tuple[State, Array]:
    """Return ``nodes`` with the readout that ``qr_factor`` defines, and whether it converged."""
    factor = precision.join_float64(qr_factor)
    design, targets = jnp.split(factor, [count_nodes(config, len(nodes.scale))], axis=1)
    layout = DESIGN_LAYOUTS[config.kind]
    if config.standardize and layout.has_direct_link:
        # The direct link is linear, so it can be standardized exactly for all rows. R's rows after
        # that of the constant column are centered.
        start = int(layout.has_constant)
        columns = slice(start, start + len(nodes.scale))
        variances = (design[start:, columns] ** 2).sum(axis=0) / total_weight
        link_weights = precision.to_float32(jnp.where(nodes.scale > 0, variances**-0.5, 0))
        design = design.at[:, columns].multiply(link_weights)
        nodes = nodes._replace(direct_link_weight=link_weights[:, None])
    transpose = jax.tree_util.Partial(jnp.transpose)
    problem = least_squares.Problem(
        transpose, design, targets, jnp.ones(len(factor)), config.intercept
    )
    holdout_problem = FAMILY.make_problem(nodes, sample, config.intercept)
    result, converged = solve_readout(
        FAMILY.min_relative_penalty, nodes, problem, config, holdout_problem=holdout_problem
    )
    return result.state, converged
