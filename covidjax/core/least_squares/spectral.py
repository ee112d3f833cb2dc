"""Ridge regression from one spectral decomposition, which serves every penalty including 0."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from covidjax.core.least_squares.system import Chunk, System
from covidjax.core.linalg import compute_eigh, compute_lower_gram, compute_qr_r, compute_svd, matmul
from covidjax.core.retry import retry_failed_items

# Below this fraction of ‖D‖², a penalty is sensitive to rounding in a Gram matrix's eigenvalues.
MIN_GRAM_RELATIVE_PENALTY = 5e-10
# Beyond the rank, Householder pivots shrink to denormals. XLA's threads flush those to zero and
# BLAS's threads do not, which gives NaN. This floor is far below any rounding error.
MIN_PIVOT = 1e-100

# The fields of a Spectrum, without its cutoff.
_Factors = tuple[Array, Array, Array, Array | None]


class Spectrum(NamedTuple):
    """The singular value decomposition D = UΣVᵀ of a design matrix, with its targets T.

    The coefficients at penalty λ are Wᵀ = moments / (eigenvalues + λ) @ right_vectors.
    """

    eigenvalues: Array  # of the Gram matrix: the squared singular values
    right_vectors: Array  # Vᵀ if D is tall, ΣVᵀ if it is wide
    moments: Array  # TᵀUΣ if D is tall, TᵀU if it is wide
    left_vectors: Array | None  # None if D is tall, Uᵀ if it is wide
    cutoff: Array  # smaller eigenvalues are rounding error


def compress_system(system: System, factor: Array | None = None) -> Array:
    """Return the R of the QR of [D, T], whose rows define an equivalent least-squares problem.

    Unlike a Gram matrix, it preserves singular values down to 10⁻¹⁶ of the largest.

    Args:
        system: Provides the design matrix D and the targets T.
        factor: An earlier result, whose rows are merged in.

    Returns:
        Shape (nodes + classes, nodes + classes).
    """

    def merge_rows(factor: Array, rows: Array) -> Array:
        factor += MIN_PIVOT * jnp.eye(len(factor), dtype=factor.dtype)
        return compute_qr_r(jnp.concatenate([factor, rows]))

    def merge_chunk(factor: Array, chunk: Chunk) -> Array:
        return merge_rows(factor, jnp.concatenate([chunk.columns, chunk.targets]).T)

    if factor is None:
        size = system.node_count + system.class_count
        factor = system.make_zeros(size, size)
    return system.reduce_chunks(merge_chunk, factor, merge_rows)


def _compute_spectrum_by_eigh(system: System) -> _Factors:
    """Factorize D by the eigendecomposition of the smaller of DDᵀ and DᵀD."""
    if system.is_wide:
        columns, targets, _ = system.gather_rows(jnp.arange(system.row_count))
        eigenvalues, left_vectors = compute_eigh(compute_lower_gram(columns.T))
        eigenvalues = jnp.maximum(eigenvalues, 0)
        right_vectors = matmul(columns, left_vectors).T
        return eigenvalues, right_vectors, matmul(targets, left_vectors), left_vectors.T
    gram, moments = system.compute_normal_equations()
    eigenvalues, right_vectors = compute_eigh(gram)
    return jnp.maximum(eigenvalues, 0), right_vectors.T, matmul(moments, right_vectors), None


def _compute_spectrum_by_svd(system: System) -> _Factors:
    """Factorize D by SVD, which is slower but does not square the condition number."""
    if system.is_wide:
        columns, targets, _ = system.gather_rows(jnp.arange(system.row_count))
        pivot_floor = MIN_PIVOT * jnp.eye(system.row_count, dtype=columns.dtype)
        right_vectors, singular_values, left_vectors = compute_svd(
            jnp.concatenate([pivot_floor, columns])
        )
        eigenvalues = singular_values**2
        right_vectors = (right_vectors[system.row_count :] * singular_values).T
        return eigenvalues, right_vectors, matmul(targets, left_vectors.T), left_vectors
    factor = compress_system(system)[: system.node_count]
    left_vectors, singular_values, right_vectors = compute_svd(factor[:, : system.node_count])
    eigenvalues = singular_values**2
    moments = matmul(factor[:, system.node_count :].T, left_vectors) * singular_values
    return eigenvalues, right_vectors, moments, None


def decompose_system(
    system: System, min_penalty: Array | float, relative: bool = False
) -> Spectrum:
    """Factorize the design matrix D, in the primal form if it is tall and the dual if it is wide.

    Args:
        system: The rows to factorize.
        min_penalty: The smallest penalty for which the result must be accurate.
        relative: Whether ``min_penalty`` is a fraction of ‖D‖². It must then not be traced.
    """
    if not relative:
        squared_norm = system.reduce_chunks(
            lambda total, chunk: total + (chunk.columns**2).sum(), system.make_zeros()
        )
        is_accurate = min_penalty > MIN_GRAM_RELATIVE_PENALTY * squared_norm
        factors = retry_failed_items(
            lambda problem: _compute_spectrum_by_svd(System(problem)),
            _compute_spectrum_by_eigh(system),
            is_accurate,
            system.problem,
        )
    elif min_penalty >= MIN_GRAM_RELATIVE_PENALTY:
        factors = _compute_spectrum_by_eigh(system)
    else:
        factors = _compute_spectrum_by_svd(system)
    eigenvalues = factors[0]
    rank_tolerance = max(system.row_count, system.node_count, 100) * jnp.finfo(system.dtype).eps
    return Spectrum(*factors, cutoff=rank_tolerance**2 * eigenvalues.max())


def compute_ridge_path(system: System, spectrum: Spectrum, penalties: Array) -> Array:
    """Return the coefficients at each of ``penalties``, of shape (penalties, classes, nodes)."""
    is_above_cutoff = spectrum.eigenvalues > spectrum.cutoff
    gains = jnp.where(is_above_cutoff, 1 / (spectrum.eigenvalues + penalties[:, None]), 0)
    return system.add_intercept(matmul(spectrum.moments * gains[:, None], spectrum.right_vectors))
