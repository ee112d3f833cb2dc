"""Full-precision matrix products and factorizations for the heads."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.implementation import dispatch_by_platform
from covidjax.core.retry import retry_failed_items

Result = TypeVar("Result")

# By default, accelerators multiply float32 matrices at reduced precision.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

SERIES_TERM_COUNT = 7
MAX_SERIES_NORM = 0.2
MAX_MATRIX_VECTOR_ROWS = 4
GRAM_BLOCK_SIZE = 192
MAX_GRAM_BLOCKS = 9


def serialize_factorization_on_cpu(factorize: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap ``factorize`` so that its ``vmap`` is sequential on a CPU and batched elsewhere.

    Concurrent batched LAPACK calls deadlock XLA's CPU thread pool, so this applies to the plain
    implementation too.
    """

    @wraps(factorize)
    def dispatch_factorization(*matrices: Array) -> Result:
        sequential = jax.custom_batching.sequential_vmap(factorize)
        return jax.lax.platform_dependent(*matrices, cpu=sequential, default=factorize)

    return jax.jit(dispatch_factorization)


@serialize_factorization_on_cpu
def compute_eigh(matrix: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of a symmetric ``matrix``.

    Only the lower triangle is read.
    """
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return eigenvalues, eigenvectors


@serialize_factorization_on_cpu
def compute_cholesky(matrix: Array) -> Array:
    """Return the lower triangular L with LLᵀ = ``matrix``, reading the lower triangle only."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


class Basis(NamedTuple):
    """An orthonormal basis of a design matrix's columns: ``vectors = mixing @ columns``."""

    vectors: Array  # (columns, rows); zero beyond the rank
    transform: Array  # (columns, columns); the change-of-basis matrix


def orthonormalize_columns(columns: Array, weights: Array) -> Basis:
    """Factorize a design matrix Q for repeated weighted least squares.

    Whitening by a Gram matrix is several times faster than a Householder QR, but squares the
    condition number. So a first pass, with a diagonal shift for stability, only preconditions Q,
    and a second pass orthonormalizes it (shifted Cholesky QR; Fukaya et al., 2020). In float32,
    singular values down to a few millionths of the largest are kept, and smaller ones are treated
    as zero. If a tall Q is rank-deficient, the fit is exact but the solution's norm is only
    approximately minimal.

    Args:
        columns: Qᵀ, of shape (columns, rows).
        weights: Shape (rows,).

    Returns:
        The basis. For targets t, the solution Q⁺t is ``mixing.T @ vectors @ (weights * t)``.
    """
    finfo = jnp.finfo(columns.dtype)
    identity = jnp.eye(len(columns), dtype=columns.dtype)

    gram = matmul(columns * weights, columns.T)
    squared_norms = jnp.diagonal(gram)
    is_nonzero = squared_norms > finfo.tiny / finfo.eps
    # Equal column norms improve a tall Q's conditioning, but would change a wide Q's minimum-norm
    # solution.
    is_tall = jnp.count_nonzero(weights) >= is_nonzero.sum()
    inverse_norms = jax.lax.rsqrt(jnp.where(is_tall, squared_norms, squared_norms.max()))
    scale = jnp.where(is_nonzero, inverse_norms, 0)
    gram *= scale * scale[:, None]
    # A larger shift keeps rounding errors out of a wide Q's null space.
    relative_shift = jnp.where(is_tall, 8, 1000) * finfo.eps
    shift = relative_shift * jnp.maximum(jnp.abs(gram).sum(axis=0).max(), 1)
    preconditioner = solve_lower_triangular(
        compute_cholesky(gram + shift * identity), jnp.diag(scale)
    )
    preconditioned = matmul(preconditioner, columns)

    whitening = _compute_whitening(
        matmul(preconditioned * weights, preconditioned.T), is_nonzero, identity
    )
    return Basis(matmul(whitening, preconditioned), matmul(whitening, preconditioner))


def _compute_whitening(gram: Array, is_nonzero: Array, identity: Array) -> Array:
    """Return a whitening matrix for a ``gram`` near ``identity`` on the nonzero columns."""
    # The binomial series of (I + deviation)^(−1/2) is cheaper than eigh, where it converges.
    deviation = gram - identity * is_nonzero
    whitening = identity
    for order in range(SERIES_TERM_COUNT, 0, -1):
        whitening = identity + (0.5 - order) / order * matmul(deviation, whitening)
    converged = jnp.linalg.norm(deviation) < MAX_SERIES_NORM
    return retry_failed_items(_compute_whitening_by_eigh, whitening, converged, gram)


def _compute_whitening_by_eigh(gram: Array) -> Array:
    eigenvalues, eigenvectors = compute_eigh(gram)
    cutoff = 64 * jnp.finfo(gram.dtype).eps
    scales = jnp.where(eigenvalues > cutoff, jax.lax.rsqrt(eigenvalues), 0)
    return (eigenvectors * scales).T[::-1]  # the zero rows beyond the rank come last


def compute_inner_products(left: Array, right: Array) -> Array:
    """Return ``left @ right.T``. For a few rows, XLA's CPU matrix-vector kernel is faster."""

    def multiply_matrices(left: Array, right: Array) -> Array:
        return matmul(left, right.T)

    def multiply_rows(left: Array, right: Array) -> Array:
        return jnp.stack([matmul(right, row) for row in left])

    cpu = multiply_rows if len(left) <= MAX_MATRIX_VECTOR_ROWS else multiply_matrices
    return dispatch_by_platform(left, right, cpu=cpu, plain=multiply_matrices)


def compute_lower_gram(vectors: Array) -> Array:
    """Return ``vectors @ vectors.T``, of which only the lower triangle is valid."""
    return dispatch_by_platform(
        vectors, cpu=_multiply_lower_blocks, plain=lambda vectors: matmul(vectors, vectors.T)
    )


def _multiply_lower_blocks(vectors: Array) -> Array:
    """Return the Gram matrix with zero blocks above the diagonal; XLA has no symmetric product."""
    block_size = GRAM_BLOCK_SIZE * math.ceil(len(vectors) / (GRAM_BLOCK_SIZE * MAX_GRAM_BLOCKS))
    blocks = [vectors[start : start + block_size] for start in range(0, len(vectors), block_size)]

    def multiply_blocks(row: int, column: int) -> Array:
        if column > row:
            return jnp.zeros((len(blocks[column]), len(blocks[row])), vectors.dtype)
        return matmul(blocks[column], blocks[row].T)

    # Building the transpose gives the column-major layout that LAPACK needs.
    indices = range(len(blocks))
    return jnp.block([[multiply_blocks(row, column) for row in indices] for column in indices]).T


@serialize_factorization_on_cpu
def solve_lower_triangular(factor: Array, right_hand_side: Array) -> Array:
    """Return L⁻¹B for the lower triangular ``factor`` L and the ``right_hand_side`` B."""
    return jax.lax.linalg.triangular_solve(factor, right_hand_side, left_side=True, lower=True)


@serialize_factorization_on_cpu
def solve_transposed_triangular(factor: Array, right_hand_side: Array) -> Array:
    """Return L⁻ᵀB for the lower triangular ``factor`` L and the ``right_hand_side`` B."""
    return jax.lax.linalg.triangular_solve(
        factor, right_hand_side, left_side=True, lower=True, transpose_a=True
    )


def solve_positive_definite(matrix: Array, right_hand_side: Array) -> Array:
    """Return ``matrix⁻¹ @ right_hand_side``, or NaN if ``matrix`` is not positive definite."""
    factor = compute_cholesky(matrix)
    return solve_transposed_triangular(factor, solve_lower_triangular(factor, right_hand_side))


@serialize_factorization_on_cpu
def compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return U, σ and Vᵀ of the thin singular value decomposition U diag(σ) Vᵀ."""
    left_vectors, singular_values, right_vectors = jnp.linalg.svd(matrix, full_matrices=False)
    return left_vectors, singular_values, right_vectors


@serialize_factorization_on_cpu
def compute_qr_r(matrix: Array) -> Array:
    """Return the square R of the Householder QR of a tall ``matrix``."""
    return jnp.linalg.qr(matrix, mode="r")


@serialize_factorization_on_cpu
def compute_qr_q(matrix: Array) -> Array:
    """Return the thin Q of the Householder QR of a tall ``matrix``."""
    return jnp.linalg.qr(matrix)[0]
