"""Penalized least squares, the solver behind every closed-form head.

For a design matrix D, targets T, row weights w and a penalty λ ≥ 0, it finds::

    W = argmin Σᵢ wᵢ ‖tᵢ − dᵢW‖² + λ‖W‖²

where dᵢ and tᵢ are row i of D and T. At λ = 0 it finds the minimum-norm W. A float64 solve must run
inside :func:`covidjax.core.precision.jit_with_x64`.

The solvers hold arrays transposed: D as (nodes, rows), T as (classes, rows), and the coefficients
W as (classes, nodes). D is "wide" if it has fewer rows than nodes (columns), and "tall" otherwise.
"""

from covidjax.core.least_squares.direct import Solution, solve_ridge
from covidjax.core.least_squares.leave_out import (
    Blocks,
    Selection,
    compute_holdout_errors,
    pack_groups,
    solve_ridge_with_best_penalty,
)
from covidjax.core.least_squares.spectral import (
    Spectrum,
    compress_system,
    compute_ridge_path,
    decompose_system,
)
from covidjax.core.least_squares.system import Problem, System

__all__ = [
    "Blocks",
    "Problem",
    "Selection",
    "Solution",
    "Spectrum",
    "System",
    "compress_system",
    "compute_holdout_errors",
    "compute_ridge_path",
    "decompose_system",
    "pack_groups",
    "solve_ridge",
    "solve_ridge_with_best_penalty",
]
