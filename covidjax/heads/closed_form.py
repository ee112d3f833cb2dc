"""Fitting, scoring and grid evaluation for heads with fixed nodes and a least-squares readout."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from covidjax.core import least_squares, precision
from covidjax.core.batching import is_traced, map_batched_items, map_under_vmap
from covidjax.core.devices import get_solver_mesh
from covidjax.core.linalg import matmul
from covidjax.core.retry import retry_failed_items
from covidjax.core.streaming import ROW_CHUNK_SIZE
from covidjax.core.threads import limit_blas_threads
from covidjax.heads.interface import (
    ConfigT_contra,
    FitResult,
    HostOrDeviceArray,
    Rows,
    StateT_co,
    StateT_contra,
)
from covidjax.heads.readout import (
    ClosedFormConfig,
    ConfigT,
    PackedGroups,
    StateT,
    compute_class_scores,
    is_fixed_penalty,
    pack_weighted_groups,
    select_penalty,
    solve_readout,
)
from covidjax.heads.settings import (
    check_row_shapes,
    list_traced_fields,
)

GRID_POINT_BATCH_SIZE = 16


class BuildFn(Protocol[StateT_co, ConfigT_contra]):
    """The function that creates a family's nodes."""

    def __call__(
        self, key: Array, features: Array, weights: Array, config: ConfigT_contra
    ) -> StateT_co:
        """Return a state whose ``coefficients`` and ``penalty`` are not set yet.

        Args:
            key: The PRNG key that draws the nodes.
            features: Shape (rows, feature_count).
            weights: Row weights, shape (rows,).
            config: The head's settings.
        """


class DesignFn(Protocol[StateT_contra]):
    """The function that evaluates a family's nodes."""

    def __call__(self, state: StateT_contra, features: Array) -> Array:
        """Return the transposed design matrix, (nodes, rows), in the dtype of ``features``."""


class Float32Predicate(Protocol[ConfigT_contra]):
    """The function that selects the first dtype of a fit with a fixed penalty."""

    def __call__(self, config: ConfigT_contra, feature_count: int) -> bool:
        """Return whether to try float32 before float64."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Family(Generic[StateT, ConfigT]):
    """One type of hidden nodes, combined with the shared least-squares readout.

    Attributes:
        build: Creates the nodes; see :class:`BuildFn`.
        design: Evaluates the nodes; see :class:`DesignFn`.
        width_setting: The name of the setting that counts the last columns of the design matrix,
            or "". The columns at a smaller value must be a prefix of those at a larger one, so
            that a sweep over the setting needs one factorization.
        min_relative_penalty: The smallest default candidate penalty, as a fraction of the design
            matrix's squared norm.
        should_try_float32: See :class:`Float32Predicate`. With None, fits always use float64.
        mesh: The devices across which a fit shards its rows.
    """

    build: BuildFn[StateT, ConfigT]
    design: DesignFn[StateT]
    width_setting: str
    min_relative_penalty: float
    should_try_float32: Float32Predicate[ConfigT] | None = None
    mesh: Mesh | None = None

    def list_dtypes(self, config: ConfigT, feature_count: int) -> tuple[DTypeLike, ...]:
        """Return the dtypes to try, in order, until a solve converges."""
        prefers_float32 = self.should_try_float32 and self.should_try_float32(config, feature_count)
        if prefers_float32 and is_fixed_penalty(config.penalty):
            return jnp.float32, jnp.float64
        return (jnp.float64,)

    def fit(
        self,
        key: Array,
        features: HostOrDeviceArray,
        targets: HostOrDeviceArray,
        weights: HostOrDeviceArray,
        config: ConfigT,
        groups: HostOrDeviceArray | PackedGroups | None = None,
        validation: HostOrDeviceArray | None = None,
    ) -> StateT:
        """Return the fitted state. :class:`covidjax.heads.interface.FitFn` lists the arguments."""
        rows = Rows(features, targets, weights, groups, validation)
        return self.fit_rows(key, rows, config).state

    def fit_rows(self, key: Array, rows: Rows[Any], config: ConfigT) -> FitResult[StateT]:
        """Return the state that ``fit`` does, with any holdout scores."""
        features, targets, weights, groups, _ = rows
        check_row_shapes(features, targets, weights)
        packed_groups = (
            None if is_fixed_penalty(config.penalty) else pack_weighted_groups(groups, weights)
        )
        rows = rows._replace(groups=packed_groups)
        mesh = get_solver_mesh(jnp.float64)
        if mesh.size > 1 and len(weights) > ROW_CHUNK_SIZE and not is_traced(key, rows, config):
            sharded = dataclasses.replace(self, mesh=mesh)
            return jax.device_get(_fit_head_with_retry(sharded, key, jax.device_get(rows), config))
        if not is_fixed_penalty(config.penalty):
            return _fit_head_with_retry(self, key, rows, config)
        with limit_blas_threads():  # With a fixed penalty, LAPACK does little of the work.
            return _fit_head_with_retry(self, key, rows, config)

    def try_fit(
        self, key: Array, rows: Rows[Array], config: ConfigT, dtype: DTypeLike
    ) -> tuple[FitResult[StateT], Array]:
        """Fit once in ``dtype``. See :meth:`covidjax.heads.Head.try_fit`."""
        return _FIT_BY_DTYPE[dtype](self, key, rows, config)

    def outputs(self, state: StateT, features: HostOrDeviceArray) -> Array:
        """Return the readout's values, shape (rows, classes). Their targets are −1 and 1."""
        return _compute_outputs(self, state, features)

    def scores(self, state: StateT, features: HostOrDeviceArray) -> Array:
        """Return uncalibrated class scores, shape (rows, classes). Each row sums to 1."""
        return compute_class_scores(self.outputs(state, features))

    def make_problem(
        self, state: StateT, rows: Rows[Array], intercept: bool
    ) -> least_squares.Problem:
        """Return the readout's least-squares problem, with targets of −1 and 1."""
        design = jax.tree_util.Partial(self.design, state)
        signed_targets = 2.0 * rows.targets - 1
        return least_squares.Problem(
            design, rows.features, signed_targets, rows.weights, intercept, self.mesh
        )

    def list_shared_settings(self, config: ConfigT) -> set[str]:
        """Return the names of the settings that one ``score_grid`` call can vary."""
        return {*list_traced_fields(config), self.width_setting}

    def score_grid(
        self,
        key: Array,
        rows: Rows[Array],
        test_features: Array,
        config: ConfigT,
        axes: Mapping[str, tuple[float, ...]],
        dtype: DTypeLike,
    ) -> tuple[Array, Array]:
        """Fit and score each point of the Cartesian product of ``axes``, reusing common work.

        Args:
            key: The PRNG key that draws the nodes, the same at each point.
            rows: The training rows, with packed groups.
            test_features: Shape (test rows, feature_count).
            config: The other settings, and the largest value of each axis.
            axes: The values to try, for a subset of ``list_shared_settings``.
            dtype: The dtype of the solves.

        Returns:
            Class scores of shape (points, test rows, classes), and a scalar flag that is true if
            every solve converged.
        """
        grid = _make_grid(self.width_setting, config, axes)
        class_scores, converged = _SCORE_GRID_BY_DTYPE[dtype](
            self, key, rows, test_features, config, grid
        )
        # Reorder the points from the solver's axis order to that of `axes`.
        solver_order = [*grid.node_settings, "penalty", self.width_setting]
        grid_shape = [len(axes[name]) if name in axes else 1 for name in solver_order]
        score_shape = class_scores.shape[-2:]
        class_scores = class_scores.reshape(*grid_shape, *score_shape)
        source_axes = [solver_order.index(name) for name in axes]
        class_scores = jnp.moveaxis(class_scores, source_axes, range(len(axes)))
        return class_scores.reshape(-1, *score_shape), converged


# A jitted solver, which takes pytrees and returns its result and a convergence flag.
_SolverFn: TypeAlias = Callable[..., tuple[Any, Array]]


def _compile_solver_per_dtype(solver: _SolverFn) -> dict[DTypeLike, _SolverFn]:
    """Return ``solver`` jitted for float32 and for float64, which it takes as its first argument.

    The float32 version contains no float64 operation, so it can stay on a TPU.
    """
    return {
        jnp.float32: jax.jit(partial(solver, jnp.float32)),
        jnp.float64: precision.jit_with_x64(partial(solver, jnp.float64)),
    }


def _fit_head_in_dtype(
    dtype: DTypeLike,
    family: Family[StateT, ConfigT],
    key: Array,
    rows: Rows[Array],
    config: ConfigT,
) -> tuple[FitResult[StateT], Array]:
    """Build the nodes and solve for the readout. This is the traced body of ``Family.try_fit``."""
    validation_weights = None
    if rows.validation is not None:
        validation_weights = rows.weights * rows.validation
        rows = rows._replace(weights=rows.weights * ~rows.validation)
    state = family.build(key, rows.features, rows.weights, config)
    problem = family.make_problem(state, rows, config.intercept)
    return solve_readout(
        family.min_relative_penalty, state, problem, config, dtype, rows.groups, validation_weights
    )


_FIT_BY_DTYPE = _compile_solver_per_dtype(_fit_head_in_dtype)


@map_under_vmap
def _fit_head_with_retry(
    family: Family[StateT, ConfigT], key: Array, rows: Rows[Any], config: ConfigT
) -> FitResult[StateT]:
    """Return the result of ``Family.try_fit`` in the first of ``list_dtypes`` that converges."""
    dtype, *wider_dtypes = family.list_dtypes(config, rows.features.shape[1])
    result, converged = family.try_fit(key, rows, config, dtype)
    for dtype in wider_dtypes:
        result, converged = retry_failed_items(
            _FIT_BY_DTYPE[dtype], (result, converged), converged, family, key, rows, config
        )
    precision.check_convergence(converged)
    return result


def _apply_readout(
    family: Family[StateT, ConfigT], state: StateT, coefficients: Array, features: Array
) -> Array:
    """Return the float32 outputs of the readout, shape (..., rows, classes).

    Args:
        family: Evaluates the nodes.
        state: The nodes' parameters.
        coefficients: Wᵀ, shape (..., classes, nodes).
        features: Shape (rows, feature_count).
    """
    # A tiny penalty gives large coefficients that cancel, so the nodes need the same precision.
    outputs = matmul(coefficients, family.design(state, features.astype(coefficients.dtype)))
    return jnp.clip(outputs, -1e30, 1e30).swapaxes(-1, -2).astype(jnp.float32)


@precision.jit_differentiable_with_x64
def _compute_outputs(family: Family[StateT, ConfigT], state: StateT, features: Array) -> Array:
    assert state.coefficients is not None
    return _apply_readout(family, state, precision.join_float64(state.coefficients), features)


class _Grid(NamedTuple):
    """The axes of a sweep, grouped by the stage of the fit that they affect.

    Attributes:
        node_settings: The settings that change the nodes, each of shape (points,).
        penalties: The fixed penalties, or None to select one by holdout error.
        dropped_column_counts: For each width, the number of trailing columns to drop.
    """

    node_settings: dict[str, np.ndarray]
    penalties: Array | None
    dropped_column_counts: Array | None


def _make_grid(
    width_setting: str, config: ClosedFormConfig, axes: Mapping[str, tuple[float, ...]]
) -> _Grid:
    names = [name for name in axes if name not in (width_setting, "penalty")]
    points = np.array(list(itertools.product(*(axes[name] for name in names))), np.float32)
    dropped_column_counts: Any = None  # a NumPy array here, and a JAX array once it is traced
    if widths := axes.get(width_setting):
        dropped_column_counts = max(widths) - np.array(widths, np.int32)
        if config.intercept:  # The ridge head has no hidden nodes: its last columns are features.
            dropped_column_counts = np.zeros_like(dropped_column_counts)
    penalties = None
    if is_fixed_penalty(config.penalty):
        penalties = jnp.array(axes.get("penalty", [config.penalty]), jnp.float32)
    return _Grid(dict(zip(names, points.T, strict=True)), penalties, dropped_column_counts)


def _score_grid_in_dtype(
    dtype: DTypeLike,
    family: Family[StateT, ConfigT],
    key: Array,
    rows: Rows[Array],
    test_features: Array,
    config: ConfigT,
    grid: _Grid,
) -> tuple[Array, Array]:
    """Fit and score each point of ``grid``. This is the traced body of ``Family.score_grid``.

    The leading axes of the class scores are in the order node settings, penalty, width.
    """

    def build_nodes(settings: dict[str, Array]) -> StateT:
        point_config = dataclasses.replace(config, **settings)
        return family.build(key, rows.features, rows.weights, point_config)

    def select_coefficients(problem: least_squares.Problem) -> Array:
        return select_penalty(
            family.min_relative_penalty, problem, config, rows.groups
        ).coefficients

    def score_nodes(state: StateT) -> tuple[Array, Array]:
        problem = family.make_problem(state, rows, config.intercept)
        widths = None
        if grid.dropped_column_counts is not None:
            widths = least_squares.System(problem, dtype).node_count - grid.dropped_column_counts
        if grid.penalties is not None:
            coefficients, converged = least_squares.solve_ridge(
                problem, grid.penalties, widths, dtype
            )
        else:
            if widths is None:
                coefficients = select_coefficients(problem)
            else:
                coefficients = map_batched_items(
                    lambda width: select_coefficients(problem.truncate_columns(width)), widths
                )
            converged = jnp.isfinite(coefficients).all()
        outputs = _apply_readout(family, state, coefficients, test_features)
        return compute_class_scores(outputs), converged

    if not grid.node_settings:
        return score_nodes(build_nodes({}))
    # Each batch is vmapped, so work that does not depend on these settings runs once per batch.
    states = jax.lax.map(build_nodes, grid.node_settings, batch_size=GRID_POINT_BATCH_SIZE)
    class_scores, converged = map_batched_items(score_nodes, states)
    return class_scores, converged.all()


_SCORE_GRID_BY_DTYPE = _compile_solver_per_dtype(_score_grid_in_dtype)
