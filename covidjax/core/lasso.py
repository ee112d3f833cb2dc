"""L1-penalized least squares by ADMM (Boyd et al., 2011, section 6.4)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def solve_lasso(
    solve_shifted: Callable[[Array], Array],
    moments: Array,
    penalty: Array | float,
    shift: Array | float,
    iteration_count: int,
) -> Array:
    """Approximate the W that minimizes ‖T − DW‖² + penalty × ‖W‖₁.

    D is the design matrix, T the targets and W the coefficients.

    Args:
        solve_shifted: Applies (DᵀD + shift × I)⁻¹, in the primal or the dual form.
        moments: DᵀT, of shape (columns of D, columns of T).
        penalty: The weight of the L1 norm.
        shift: ADMM's augmented Lagrangian parameter ρ.
        iteration_count: The number of ADMM iterations.

    Returns:
        The sparse coefficients W, with the shape of ``moments``.
    """
    threshold = penalty / (2 * shift)

    def run_admm_step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, scaled_dual = state
        dense = solve_shifted(moments + shift * (coefficients - scaled_dual)) + scaled_dual
        # Subtracting the clipped value is soft thresholding.
        scaled_dual = jnp.clip(dense, -threshold, threshold)
        return dense - scaled_dual, scaled_dual

    zeros = jnp.zeros_like(moments)
    coefficients, _ = jax.lax.fori_loop(0, iteration_count, run_admm_step, (zeros, zeros))
    return coefficients
