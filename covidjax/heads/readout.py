"""The least-squares readout of a closed-form head, at a fixed or a selected penalty."""

import dataclasses
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from covidjax.core import least_squares, precision
from covidjax.core.batching import is_traced
from covidjax.errors import InputError
from covidjax.heads.interface import (
    FitResult,
    HostOrDeviceArray,
)
from covidjax.heads.settings import (
    check_finite_minimum,
    check_setting,
)

# A fixed value, candidates to select from by holdout error, or None for the default candidates.
Penalty: TypeAlias = float | tuple[float, ...] | None
PackedGroups: TypeAlias = tuple[least_squares.Blocks, ...]


class ClosedFormConfig(Protocol):
    """The config of a closed-form head: a frozen dataclass with the readout's settings."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def penalty(self) -> Penalty:
        """The ridge regularization strength λ."""

    @property
    def intercept(self) -> bool:
        """Whether the first column of the design matrix is an unpenalized intercept."""


class ClosedFormState(Protocol):
    """The state of a closed-form head: a named tuple with ``coefficients`` and ``penalty``."""

    @property
    def coefficients(self) -> Array | None:
        """Two float32 arrays that sum to the float64 readout Wᵀ, shape (2, classes, nodes)."""

    def _replace(self, *, coefficients: Array, penalty: Array) -> Self: ...


StateT = TypeVar("StateT", bound=ClosedFormState)
ConfigT = TypeVar("ConfigT", bound=ClosedFormConfig)


def validate_penalty(config: ClosedFormConfig) -> None:
    """Check ``config.penalty``, and convert a sequence of candidates to a tuple of floats."""
    penalty = config.penalty
    if isinstance(penalty, list | tuple | np.ndarray) and not is_traced(penalty):
        check_setting("penalty", penalty, is_valid=len(penalty) > 0, expected="nonempty")
        check_setting("penalty candidates", penalty, is_valid=min(penalty) > 0, expected="> 0")
        object.__setattr__(config, "penalty", tuple(map(float, penalty)))
    elif is_fixed_penalty(penalty):
        check_finite_minimum("penalty", penalty, 0)


def pack_weighted_groups(
    groups: HostOrDeviceArray | PackedGroups | None, weights: HostOrDeviceArray
) -> PackedGroups | None:
    """Pack ``groups`` into blocks for leave-one-group-out errors.

    Args:
        groups: Each row's group index, shape (rows,). None and packed groups are returned as is.
        weights: Row weights, shape (rows,). Rows of weight 0 are omitted, unless this is a tracer.
    """
    if groups is None:
        return None
    if isinstance(groups, tuple) and isinstance(groups[0], least_squares.Blocks):
        return groups
    if is_traced(groups):
        raise InputError(
            "groups must be a concrete array because it determines array shapes, got a tracer. "
            "Under jit or vmap, close over groups instead of passing it as an argument."
        )
    is_included = True if is_traced(weights) else np.asarray(weights) > 0
    return least_squares.pack_groups(np.where(is_included, groups, -1))


def is_fixed_penalty(penalty: Penalty) -> TypeGuard[float]:
    """Return whether ``penalty`` is a single value, so that no selection is needed."""
    return penalty is not None and not isinstance(penalty, tuple)


@jax.jit
def compute_class_scores(outputs: Array) -> Array:
    return jax.nn.softmax(2 * outputs)


def select_penalty(
    min_relative_penalty: float,
    problem: least_squares.Problem,
    config: ClosedFormConfig,
    groups: PackedGroups | None,
    validation_weights: Array | None = None,
    holdout_problem: least_squares.Problem | None = None,
) -> least_squares.Selection:
    """Solve ``problem`` with the candidate penalty of lowest holdout error.

    Args:
        min_relative_penalty: The smallest of the default candidates, two per decade.
        problem: The readout's least-squares problem.
        config: Its ``penalty`` holds the candidates, or is None for the default ones.
        groups: The groups to leave out. With None, rows are left out one at a time.
        validation_weights: The weights of the validation rows, shape (rows,), if there are any.
        holdout_problem: The rows to leave out, if ``problem`` holds them only in compressed form.
    """
    decade_count = round(-np.log10(min_relative_penalty))
    is_relative = config.penalty is None
    candidates = (
        np.logspace(0, -decade_count, 2 * decade_count + 1)
        if is_relative
        else jnp.array(config.penalty)
    )
    return least_squares.solve_ridge_with_best_penalty(
        problem, candidates, groups, validation_weights, is_relative, holdout_problem
    )


def solve_readout(
    min_relative_penalty: float,
    state: StateT,
    problem: least_squares.Problem,
    config: ClosedFormConfig,
    dtype: DTypeLike = jnp.float64,
    groups: PackedGroups | None = None,
    validation_weights: Array | None = None,
    holdout_problem: least_squares.Problem | None = None,
) -> tuple[FitResult[StateT], Array]:
    """Return ``state`` with the readout that solves ``problem``, and whether the solve converged.

    The arguments after ``dtype`` are those of ``select_penalty``. A fixed penalty ignores them.
    """
    if is_fixed_penalty(config.penalty):
        penalty = jnp.asarray(config.penalty, dtype)
        solution = least_squares.solve_ridge(problem, penalty[None], dtype=dtype)
        coefficients = solution.coefficients[0, 0]
        converged, holdout_scores = solution.converged, None
    else:
        coefficients, penalty, residuals = select_penalty(
            min_relative_penalty, problem, config, groups, validation_weights, holdout_problem
        )
        converged = jnp.isfinite(coefficients).all()
        rows = holdout_problem or problem
        outputs = (
            rows.targets
            - residuals.T / jnp.sqrt(jnp.where(rows.weights > 0, rows.weights, jnp.nan))[:, None]
        )
        holdout_scores = compute_class_scores(outputs.astype(jnp.float32))
    state = state._replace(
        coefficients=precision.split_float64(coefficients), penalty=precision.to_float32(penalty)
    )
    return FitResult(state, holdout_scores), converged
