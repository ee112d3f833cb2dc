"""A least-squares problem, and its weighted and centered form that the solvers read in chunks."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from covidjax.core.linalg import compute_lower_gram, matmul
from covidjax.core.streaming import ROW_CHUNK_SIZE, add_trees, reduce_rows

Tree = TypeVar("Tree")  # a pytree of arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The inputs of a weighted least-squares fit, as a pytree.

    Attributes:
        design: Maps features to the transposed design matrix, of shape (nodes, rows) and the same
            dtype.
        features: Shape (rows, feature_count).
        targets: Shape (rows, classes).
        weights: Shape (rows,).
        intercept: Whether the design matrix's first column is unpenalized.
        mesh: The devices that each pass over the rows is sharded across, if there are several.
        column_count: If set, the columns from this index on are zeroed.
    """

    design: jax.tree_util.Partial
    features: Array
    targets: Array
    weights: Array
    intercept: bool = dataclasses.field(default=False, metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})
    column_count: Array | None = None

    def truncate_columns(self, column_count: Array) -> "Problem":
        """Return a copy that uses only the first ``column_count`` columns."""
        return dataclasses.replace(self, column_count=column_count)

    def compute_columns(self, features: Array) -> Array:
        """Return the (nodes, rows) design matrix of ``features``, with truncated columns zeroed."""
        columns = self.design(features)
        if self.column_count is None:
            return columns
        return jnp.where(jnp.arange(len(columns))[:, None] < self.column_count, columns, 0)


class Chunk(NamedTuple):
    """Rows of a problem, scaled by √weight, with any intercept column projected out."""

    columns: Array  # (nodes, rows)
    targets: Array  # (classes, rows)
    intercept: Array  # (1, rows), of unit norm over all chunks; (0, rows) without an intercept


class System:
    """A problem's weighted and centered rows in one floating-point type.

    The design matrix is cached if it is wide or fits in one chunk. Otherwise each pass over the
    rows recomputes it chunk by chunk.
    """

    def __init__(self, problem: Problem, dtype: DTypeLike = jnp.float64) -> None:
        self.problem = problem
        self.dtype = dtype
        self.row_count, self.class_count = problem.targets.shape
        self.node_count = len(problem.design(problem.features[:1].astype(dtype)))
        self.is_wide = self.row_count < self.node_count
        self._arrays = problem.weights, problem.features, problem.targets
        if problem.intercept:
            column_sums, target_sums = self._compute_intercept_products()
            # The first sum is the intercept column's squared norm.
            self._intercept_norm = jnp.sqrt(column_sums[0])
            self._column_means = (column_sums / column_sums[0]).at[0].set(1)
            self._target_means = target_sums / column_sums[0]
        should_cache = self.is_wide or self.row_count <= ROW_CHUNK_SIZE
        self._cached_rows = self._make_chunk(*self._arrays) if should_cache else None

    def make_zeros(self, *shape: int) -> Array:
        return jnp.zeros(shape, self.dtype)

    def _compute_intercept_products(self) -> tuple[Array, Array]:
        """Return the weighted inner products of the intercept with each column and each target."""

        def accumulate_products(sums: tuple[Array, Array], *arrays: Array) -> tuple[Array, Array]:
            column_sums, target_sums = sums
            columns, targets = self._apply_weights(*arrays)
            column_sums = column_sums + matmul(columns, columns[0])
            target_sums = target_sums + matmul(targets, columns[0])
            return column_sums, target_sums

        zeros = self.make_zeros(self.node_count), self.make_zeros(self.class_count)
        return reduce_rows(accumulate_products, zeros, *self._arrays, mesh=self.problem.mesh)

    def _apply_weights(
        self, weights: Array, features: Array, targets: Array
    ) -> tuple[Array, Array]:
        """Return the (nodes, rows) columns and (classes, rows) targets, scaled by √weights."""
        sqrt_weights = jnp.sqrt(weights.astype(self.dtype))
        columns = self.problem.compute_columns(features.astype(self.dtype))
        return columns * sqrt_weights, targets.T.astype(self.dtype) * sqrt_weights

    def _make_chunk(self, weights: Array, features: Array, targets: Array) -> Chunk:
        columns, targets = self._apply_weights(weights, features, targets)
        if not self.problem.intercept:
            return Chunk(columns, targets, columns[:0])
        intercept = columns[:1]
        centered_columns = columns - self._column_means[:, None] * intercept
        centered_targets = targets - self._target_means[:, None] * intercept
        return Chunk(centered_columns, centered_targets, intercept / self._intercept_norm)

    def reduce_chunks(
        self,
        accumulate: Callable[[Tree, Chunk], Tree],
        initial: Tree,
        merge: Callable[[Tree, Tree], Tree] = add_trees,
    ) -> Tree:
        """Run ``total = accumulate(total, chunk)`` over all rows, starting from ``initial``.

        ``merge`` combines the totals of two devices.
        """
        if self._cached_rows is not None:
            return accumulate(initial, self._cached_rows)

        def accumulate_rows(total: Tree, *arrays: Array) -> Tree:
            return accumulate(total, self._make_chunk(*arrays))

        return reduce_rows(
            accumulate_rows, initial, *self._arrays, mesh=self.problem.mesh, merge=merge
        )

    def gather_rows(self, indices: Array) -> Chunk:
        """Return the rows at ``indices``. An index of −1 gives a row of zeros."""
        if self._cached_rows is not None:
            return Chunk(
                *(jnp.where(indices >= 0, array[:, indices], 0) for array in self._cached_rows)
            )
        weights, features, targets = (array[indices] for array in self._arrays)
        return self._make_chunk(jnp.where(indices >= 0, weights, 0), features, targets)

    def compute_normal_equations(self) -> tuple[Array, Array]:
        """Return the Gram matrix DᵀD (lower triangle only) and the moments TᵀD."""

        def accumulate_chunk(totals: tuple[Array, Array], chunk: Chunk) -> tuple[Array, Array]:
            gram, moments = totals
            chunk_moments = matmul(chunk.targets, chunk.columns.T)
            return gram + compute_lower_gram(chunk.columns), moments + chunk_moments

        gram = self.make_zeros(self.node_count, self.node_count)
        moments = self.make_zeros(self.class_count, self.node_count)
        return self.reduce_chunks(accumulate_chunk, (gram, moments))

    def add_intercept(self, coefficients: Array) -> Array:
        """Add the intercept to (..., classes, nodes) ``coefficients`` fitted to centered rows."""
        if not self.problem.intercept:
            return coefficients
        intercept = self._target_means - matmul(coefficients, self._column_means)
        return coefficients.at[..., 0].add(intercept)
