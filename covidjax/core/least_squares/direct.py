"""Ridge regression at fixed penalties, by the cheapest factorization that is accurate enough.

The normal equations are solved by Cholesky, followed by iterative refinement with residuals from
the original rows (corrected semi-normal equations; Björck, 1987). If the refinement does not
converge, a float32 solve reports that to its caller, and a float64 solve falls back to QR and SVD.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.core.batching import map_batched_items
from covidjax.core.least_squares.spectral import compute_ridge_path, decompose_system
from covidjax.core.least_squares.system import Chunk, Problem, System
from covidjax.core.linalg import (
    compute_cholesky,
    compute_lower_gram,
    matmul,
    solve_lower_triangular,
    solve_transposed_triangular,
)
from covidjax.core.retry import retry_failed_items

MAX_REFINEMENT_STEPS = 6
TOLERANCES = {"float32": 1e-3, "float64": 1e-6}  # relative to the largest coefficient


class Solution(NamedTuple):
    """The result of ``solve_ridge``."""

    coefficients: Array  # (penalties, widths, classes, nodes)
    converged: Array  # a scalar: whether all of the coefficients are valid


def solve_ridge(
    problem: Problem, penalties: Array, widths: Array | None = None, dtype: DTypeLike = jnp.float64
) -> Solution:
    """Solve ``problem`` for each combination of ``penalties`` and ``widths``.

    Args:
        problem: The least-squares problem.
        penalties: Shape (penalties,). They share one Gram matrix.
        widths: Shape (widths,). Each is a number of leading columns to fit with; by default there
            is one width, of all columns. They share one Cholesky factor, because its leading block
            is the factor of the narrower problem.
        dtype: float32 or float64.

    Returns:
        The coefficients and a convergence flag. If a float32 solve does not converge, the
        coefficients are zero.
    """
    system = System(problem, dtype)
    penalties = penalties.astype(dtype)
    if (
        widths is not None and system.node_count > 2 * system.row_count
    ):  # the dual form is far smaller
        coefficients, converged = map_batched_items(
            lambda width: solve_ridge(problem.truncate_columns(width), penalties, dtype=dtype),
            widths,
        )
        return Solution(coefficients[:, :, 0].swapaxes(0, 1), converged.all())
    solver = _CholeskySolver(system, widths)
    coefficients, converged = map_batched_items(solver.solve_ridge_at_penalty, penalties)
    coefficients = system.add_intercept(coefficients)
    converged = converged.all()
    if dtype == jnp.float32:
        return Solution(jnp.where(converged, coefficients, 0), converged)
    coefficients = retry_failed_items(
        _solve_ridge_by_svd, coefficients, converged, problem, penalties, widths
    )
    return Solution(coefficients, jnp.isfinite(coefficients).all())


def _solve_ridge_by_svd(problem: Problem, penalties: Array, widths: Array | None) -> Array:
    """Return (penalties, widths, classes, nodes) coefficients, with one SVD for each width."""

    def solve_ridge_path(problem: Problem) -> Array:
        system = System(problem)
        spectrum = decompose_system(system, min_penalty=0.0, relative=True)
        return compute_ridge_path(system, spectrum, penalties)

    if widths is None:
        return solve_ridge_path(problem)[:, None]
    paths = map_batched_items(
        lambda width: solve_ridge_path(problem.truncate_columns(width)), widths
    )
    return paths.swapaxes(0, 1)


class _RefinementState(NamedTuple):
    step_count: int | Array
    unknowns: Array  # the dual variables α with W = Dᵀα, or W itself in the primal form
    coefficients: Array  # (widths × classes, nodes)
    relative_change: Array  # the size of the last correction, relative to the coefficients
    converged: Array


class _CholeskySolver:
    """Cholesky with iterative refinement, on a Gram matrix that all penalties and widths share.

    The widths are solved together, as extra right-hand sides of the normal equations.
    """

    def __init__(self, system: System, widths: Array | None) -> None:
        self.system = system
        self.is_dual = system.is_wide and widths is None
        widths = jnp.array([system.node_count]) if widths is None else widths
        self.width_count = len(widths)
        width_masks = jnp.arange(system.node_count) < widths[:, None]
        self.column_mask = jnp.repeat(width_masks, system.class_count, axis=0)
        if self.is_dual:
            self.all_rows = system.gather_rows(jnp.arange(system.row_count))
            self.gram = compute_lower_gram(self.all_rows.columns.T)
            self.right_hand_side = self.all_rows.targets
        else:
            self.gram, moments = system.compute_normal_equations()
            self.right_hand_side = jnp.tile(moments, (self.width_count, 1))
        self.diagonal_indices = jnp.arange(len(self.gram))
        self.finfo = jnp.finfo(system.dtype)
        self.tolerance = TOLERANCES[jnp.dtype(system.dtype).name]

    def solve_ridge_at_penalty(self, penalty: Array) -> tuple[Array, Array]:
        """Return the (widths, classes, nodes) coefficients, and whether they converged."""
        diagonal = self.diagonal_indices, self.diagonal_indices
        factor = compute_cholesky(self.gram.at[diagonal].add(penalty))
        # With a penalty below the Gram matrix's rounding error, refinement can appear to converge
        # on a wrong solution.
        rounding_error = self.finfo.eps * self.gram[diagonal].sum()  # jnp.trace copies the matrix

        def should_refine(state: _RefinementState) -> Array:
            has_steps_left = state.step_count < MAX_REFINEMENT_STEPS
            return has_steps_left & ~state.converged & (penalty > rounding_error)

        unknowns, coefficients, relative_change = self._apply_correction(
            factor,
            unknowns=jnp.zeros_like(self.right_hand_side),
            coefficients=self.system.make_zeros(*self.column_mask.shape),
            equation_residuals=self.right_hand_side,
        )
        is_accurate = rounding_error < 0.1 * self.tolerance * penalty
        state = _RefinementState(0, unknowns, coefficients, relative_change, is_accurate)
        refine_solution = partial(self._refine_solution, factor, penalty)
        state = jax.lax.while_loop(should_refine, refine_solution, state)
        coefficients = state.coefficients.reshape(self.width_count, self.system.class_count, -1)
        return coefficients, state.converged

    def _refine_solution(
        self, factor: Array, penalty: Array, state: _RefinementState
    ) -> _RefinementState:
        """Run one step of iterative refinement with the Cholesky ``factor`` for ``penalty``."""

        def compute_residuals(chunk: Chunk) -> Array:
            targets = jnp.tile(chunk.targets, (self.width_count, 1))
            return targets - matmul(state.coefficients, chunk.columns)

        def accumulate_chunk(total: Array, chunk: Chunk) -> Array:
            return total + matmul(compute_residuals(chunk), chunk.columns.T)

        penalty_term = -penalty * state.unknowns
        if self.is_dual:
            equation_residuals = penalty_term + compute_residuals(self.all_rows)
        else:
            equation_residuals = self.system.reduce_chunks(accumulate_chunk, penalty_term)
        unknowns, coefficients, change = self._apply_correction(
            factor, state.unknowns, state.coefficients, equation_residuals
        )
        # Corrections shrink geometrically, so the ratio of the last two predicts the next.
        remaining_error = change * jnp.minimum(2 * change / state.relative_change, 1)
        return _RefinementState(
            state.step_count + 1, unknowns, coefficients, change, remaining_error <= self.tolerance
        )

    def _apply_correction(
        self, factor: Array, unknowns: Array, coefficients: Array, equation_residuals: Array
    ) -> tuple[Array, Array, Array]:
        """Solve for the correction that cancels ``equation_residuals``, and add it.

        Args:
            factor: The Cholesky factor of the penalized Gram matrix.
            unknowns: Shape (classes, rows) in the dual form, else that of ``coefficients``.
            coefficients: Shape (widths × classes, nodes).
            equation_residuals: Of the normal equations, with the shape of ``unknowns``.

        Returns:
            The updated unknowns and coefficients, and the largest relative change of the latter.
        """
        forward_solution = solve_lower_triangular(factor, equation_residuals.T)
        if not self.is_dual:
            forward_solution = jnp.where(self.column_mask.T, forward_solution, 0)
        step = solve_transposed_triangular(factor, forward_solution).T
        # W is updated incrementally, because Dᵀα loses precision once α is large.
        change = matmul(step, self.all_rows.columns.T) if self.is_dual else step
        coefficients += change
        magnitudes = jnp.maximum(jnp.abs(coefficients).max(axis=1), self.finfo.tiny)
        return unknowns + step, coefficients, (jnp.abs(change).max(axis=1) / magnitudes).max()
