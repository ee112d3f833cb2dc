"""Exact leave-one-out and leave-one-group-out residuals, without refitting.

Let H be the hat matrix and r the residuals of the fit on all rows. A fit without the rows G has
the residuals (I − H[G, G])⁻¹ r[G] on those rows, where I is the identity matrix.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.core.batching import map_batched_items
from covidjax.core.least_squares.spectral import Spectrum, compute_ridge_path, decompose_system
from covidjax.core.least_squares.system import Chunk, Problem, System
from covidjax.core.linalg import compute_lower_gram, matmul, solve_positive_definite
from covidjax.core.padding import get_padded_length
from covidjax.core.streaming import ROW_CHUNK_SIZE, add_trees, reduce_rows

MIN_BLOCK_SIZE = 32  # smaller groups are packed together into blocks of this size


class Blocks(NamedTuple):
    """Blocks of equal size that each hold whole groups of rows."""

    row_indices: np.ndarray  # (block_count, block_size) row indices; −1 is padding
    group_ids: np.ndarray  # (block_count, block_size) group ids of those rows


class Selection(NamedTuple):
    """The solution at the penalty with the lowest holdout error."""

    coefficients: Array  # (classes, nodes)
    penalty: Array  # as an absolute value
    holdout_residuals: Array  # (classes, rows); see ``compute_holdout_errors``


def pack_groups(groups: np.ndarray) -> tuple[Blocks, ...]:
    """Pack the rows of each group into one block, using few distinct shapes.

    Args:
        groups: Shape (rows,). The group id of each row; rows of group −1 are omitted.

    Returns:
        One ``Blocks`` for each block size, in ascending order. The sizes are powers of two.
    """
    omitted_count = np.count_nonzero(groups < 0)
    sorted_indices = np.argsort(groups, kind="stable")[omitted_count:]
    group_starts = np.flatnonzero(np.diff(groups[sorted_indices])) + 1
    blocks_by_size: dict[int, list[list[int]]] = {}
    for group_indices in np.split(sorted_indices, group_starts):
        block_size = max(MIN_BLOCK_SIZE, 1 << (len(group_indices) - 1).bit_length())
        blocks = blocks_by_size.setdefault(block_size, [[]])
        if len(blocks[-1]) + len(group_indices) > block_size:
            blocks.append([])
        blocks[-1].extend(group_indices)
    packed_blocks = []
    for block_size, blocks in sorted(blocks_by_size.items()):
        padded_block_count = get_padded_length(len(blocks) * block_size, parts=2) // block_size
        row_indices = np.full((padded_block_count, block_size), -1, np.int32)
        for block_index, block in enumerate(blocks):
            row_indices[block_index, : len(block)] = block
        packed_blocks.append(Blocks(row_indices, groups[row_indices].astype(np.int32)))
    return tuple(packed_blocks)


def _compute_block_residuals(
    left_vectors: Array, residuals: Array, gains: Array, identity_weight: float, groups: Array
) -> Array:
    """Apply (I − H[G, G])⁻¹ to the residuals of each group G in one block.

    Here I − H = identity_weight × I + left_vectorsᵀ diag(gains) left_vectors.

    Args:
        left_vectors: Shape (rank, block_size). Zero for padding and for rows of weight 0.
        residuals: Shape (block_size, classes). Of the fit on all rows.
        gains: Shape (rank,).
        identity_weight: 1 in the primal form, 0 in the dual form.
        groups: Shape (block_size,). The group id of each row.

    Returns:
        Shape (block_size, classes).
    """
    is_same_group = groups[:, None] == groups
    low_rank_term = jnp.where(is_same_group, matmul(left_vectors.T * gains, left_vectors), 0)
    is_padding = ~left_vectors.any(axis=0)
    identity_term = jnp.diag(jnp.where(is_padding, 1, identity_weight))
    return solve_positive_definite(low_rank_term + identity_term, residuals)


def _compute_large_group_residuals(
    gather_rows: Callable[[Array], tuple[Array, Array]], gains: Array, row_indices: Array
) -> Array:
    """Return the holdout residuals of one group with more rows than the rank, in the primal form.

    The Woodbury identity gives a system of the rank's size, so the rows can be streamed.

    Args:
        gather_rows: Maps row indices to their left vectors, shape (rank, rows), and to the
            residuals of the fit on all rows, shape (penalties, classes, rows).
        gains: Shape (penalties, rank).
        row_indices: Shape (block_size,), a power of two.

    Returns:
        Shape (penalties, classes, block_size).
    """

    def accumulate_products(
        totals: tuple[Array, Array], indices: Array
    ) -> tuple[tuple[Array, Array], None]:
        return add_trees(totals, compute_products(indices)), None

    def compute_products(indices: Array) -> tuple[Array, Array]:
        vectors, residuals = gather_rows(indices)
        return compute_lower_gram(vectors), matmul(residuals, vectors.T)

    def solve_correction(inputs: tuple[Array, Array]) -> Array:
        penalty_gains, penalty_moments = inputs
        return solve_positive_definite(-jnp.diag(1 / penalty_gains) - gram, penalty_moments.T).T

    def correct_residuals(indices: Array) -> Array:
        vectors, residuals = gather_rows(indices)
        return residuals + matmul(corrections, vectors)

    chunks = row_indices.reshape(-1, min(len(row_indices), ROW_CHUNK_SIZE // 2))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_products, chunks[0]))
    (gram, moments), _ = jax.lax.scan(accumulate_products, zeros, chunks)
    corrections = map_batched_items(solve_correction, (gains, moments))
    return _concatenate_rows(jax.lax.map(correct_residuals, chunks))


def _concatenate_rows(chunks: Array) -> Array:
    """Rearrange (chunks, penalties, classes, rows) to (penalties, classes, chunks × rows)."""
    return jax.lax.collapse(jnp.moveaxis(chunks, 0, 2), 2)


def _gather_left_vectors(
    system: System, spectrum: Spectrum, chunk: Chunk, row_indices: Array
) -> Array:
    """Return (UΣ)ᵀ if the system is tall, else Uᵀ, at the ``row_indices`` that ``chunk`` holds."""
    if spectrum.left_vectors is None:
        return matmul(spectrum.right_vectors, chunk.columns)
    row_mask = (row_indices >= 0) & (system.problem.weights[row_indices] > 0)
    return jnp.where(row_mask, spectrum.left_vectors[:, row_indices], 0)


def _compute_chunk_residuals(
    left_vectors: Array, residuals: Array, gains: Array, identity_weight: float, groups: Array
) -> Array:
    """Return the holdout residuals of some blocks, for each penalty.

    Args:
        left_vectors: Shape (rank, block_count × block_size).
        residuals: Shape (penalties, classes, block_count × block_size).
        gains: Shape (penalties, rank).
        identity_weight: As in ``_compute_block_residuals``.
        groups: Shape (block_count, block_size).

    Returns:
        The shape of ``residuals``.
    """
    block_count, block_size = groups.shape
    if block_size == 1:  # leave-one-out needs only the diagonal of I − H
        diagonal = jnp.where(
            left_vectors.any(axis=0), identity_weight + matmul(gains, left_vectors**2), 1
        )
        return residuals / diagonal[:, None]
    block_vectors = left_vectors.reshape(-1, block_count, block_size).swapaxes(0, 1)
    map_over_blocks = jax.vmap(_compute_block_residuals, in_axes=(0, 0, None, None, 0))

    def compute_penalty_residuals(inputs: tuple[Array, Array]) -> Array:
        penalty_residuals, penalty_gains = inputs
        block_residuals = penalty_residuals.T.reshape(block_count, block_size, -1)
        holdout_residuals = map_over_blocks(
            block_vectors, block_residuals, penalty_gains, identity_weight, groups
        )
        return holdout_residuals.reshape(block_count * block_size, -1).T

    return map_batched_items(compute_penalty_residuals, (residuals, gains))


def compute_holdout_errors(
    system: System, spectrum: Spectrum, penalties: Array, groups: tuple[Blocks, ...] | None
) -> tuple[Array, Array]:
    """Return each penalty's errors when each group is held out in turn.

    Args:
        system: The rows of the fit.
        spectrum: The result of ``decompose_system`` for ``system``.
        penalties: Shape (penalties,).
        groups: The result of ``pack_groups``, or None for leave-one-out.

    Returns:
        The weighted squared error, shape (penalties,), and in float32 each row's residual times the
        root of its weight, shape (penalties, classes, rows).
    """
    shifted_eigenvalues = spectrum.eigenvalues + penalties[:, None]
    if system.is_wide:
        # H is close to I in the dual form, so I − H is summed directly to avoid cancellation.
        identity_weight = 0.0
        gains = penalties[:, None] / shifted_eigenvalues
    else:
        identity_weight = 1.0
        gains = -1 / shifted_eigenvalues
    scaled_moments = spectrum.moments * gains[:, None]
    # An intercept is one more left vector, which is unpenalized and so has gain −1.
    intercept_count = 1 if system.problem.intercept else 0
    gains = jnp.pad(gains, [(0, 0), (0, intercept_count)], constant_values=-1)

    def gather_rows(row_indices: Array) -> tuple[Array, Array]:
        chunk = system.gather_rows(row_indices)
        left_vectors = _gather_left_vectors(system, spectrum, chunk, row_indices)
        residuals = identity_weight * chunk.targets + matmul(scaled_moments, left_vectors)
        return jnp.concatenate([left_vectors, chunk.intercept]), residuals

    def accumulate_errors(
        totals: tuple[Array, Array], block_weights: Array, block_indices: Array, group_ids: Array
    ) -> tuple[Array, Array]:
        block_indices = jnp.where(block_weights[:, None], block_indices, -1)
        row_indices = block_indices.ravel()
        if not system.is_wide and block_indices.shape[1] > max(gains.shape[1], MIN_BLOCK_SIZE):
            compute_residuals = partial(_compute_large_group_residuals, gather_rows, gains)
            residuals = _concatenate_rows(map_batched_items(compute_residuals, block_indices))
        else:
            residuals = _compute_chunk_residuals(
                *gather_rows(row_indices), gains, identity_weight, group_ids
            )
        errors, all_residuals = totals
        # The residuals of padding, at index −1, are 0.
        all_residuals = all_residuals.at[..., row_indices].add(residuals.astype(jnp.float32))
        return errors + (residuals**2).sum(axis=(1, 2)), all_residuals

    singletons = np.arange(system.row_count, dtype=np.int32)[:, None]
    shape = len(penalties), system.class_count, system.row_count
    totals = jnp.zeros_like(penalties), jnp.zeros(shape, jnp.float32)
    for blocks in groups or [Blocks(singletons, singletons)]:
        block_count, block_size = blocks.row_indices.shape
        totals = reduce_rows(
            accumulate_errors,
            totals,
            jnp.ones(block_count),
            *blocks,
            max_chunk_size=max(ROW_CHUNK_SIZE // block_size, 1),
            mesh=system.problem.mesh,
        )
    return totals


def solve_ridge_with_best_penalty(
    problem: Problem,
    penalties: Array | np.ndarray,
    groups: tuple[Blocks, ...] | None = None,
    validation_weights: Array | None = None,
    relative: bool = False,
    holdout_problem: Problem | None = None,
) -> Selection:
    """Solve ``problem`` at the candidate penalty with the lowest holdout error.

    Args:
        problem: The least-squares problem.
        penalties: Shape (penalties,). The positive candidates; the largest wins a tie.
        groups: The result of ``pack_groups``, or None for leave-one-out.
        validation_weights: Shape (rows,). The weights of validation rows, whose squared error is
            added to the holdout error. Those rows must have weight 0 in ``problem``.
        relative: Whether ``penalties`` are fractions of ‖D‖². They must then be a NumPy array.
        holdout_problem: The rows to leave out, if ``problem`` is a result of ``compress_system``:
            a tall sample of the rows that were compressed.
    """
    system = System(problem)
    spectrum = decompose_system(system, penalties.min(), relative)
    scale = jnp.maximum(spectrum.eigenvalues.sum(), 1e-20) if relative else 1
    penalties = jnp.asarray(penalties, system.dtype) * scale
    coefficients = compute_ridge_path(system, spectrum, penalties)
    holdout_system = system if holdout_problem is None else System(holdout_problem)
    errors, holdout_residuals = compute_holdout_errors(holdout_system, spectrum, penalties, groups)

    def add_validation_errors(total: Array, chunk: Chunk) -> Array:
        residuals = chunk.targets - matmul(coefficients, chunk.columns)
        return total + (residuals**2).sum(axis=(1, 2))

    if validation_weights is not None:
        validation = dataclasses.replace(problem, weights=validation_weights, intercept=False)
        errors = System(validation).reduce_chunks(add_validation_errors, errors)
    errors = jnp.where(jnp.isfinite(errors), errors, jnp.inf)
    # JAX lowers argmax outside the float64 scope, so its operand and result must be 32-bit.
    best_penalties = jnp.where(errors == errors.min(), penalties, 0).astype(jnp.float32)
    best_index = jax.lax.argmax(best_penalties, 0, jnp.int32)
    return Selection(coefficients[best_index], penalties[best_index], holdout_residuals[best_index])
