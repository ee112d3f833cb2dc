"""The linear autoencoders that refine a broad learning system's random features.

Each solves for weights W that reconstruct the inputs X from the random features Z = XR, where R is
a random matrix. The refined features are XWᵀ. With zᵢ the columns of Z, wᵢ the rows of W, λ₁ the
regularization strength and λ₂ the weight of the competitive term, they minimize::

    "ccrae"   ‖X − ZW‖² + λ₁‖W‖² + λ₂ Σᵢ ‖X − zᵢwᵢ‖²    (Wu and Duan, 2022)
    "elmae"   ‖X − ZW‖² + λ₁‖W‖²
    "sparse"  ‖X − ZW‖² + λ₁‖W‖₁                       (Chen and Liu, 2018)

All take ZᵀZ and ZᵀX, which do not depend on λ₁ and λ₂.
"""

from typing import Protocol

import jax.numpy as jnp
from jax import Array

from covidjax.core.lasso import solve_lasso
from covidjax.core.linalg import matmul, solve_positive_definite

ADMM_ITERATION_COUNT = 50


class AutoencoderFn(Protocol):
    """The solver of one autoencoder."""

    def __call__(
        self, gram: Array, cross_products: Array, lambda1: Array | float, lambda2: Array | float
    ) -> Array:
        """Return W, shape (window_size, input_count).

        Args:
            gram: ZᵀZ, shape (window_size, window_size).
            cross_products: ZᵀX, shape (window_size, input_count).
            lambda1: λ₁.
            lambda2: λ₂, which only CCRAE uses.
        """


def solve_ccrae(
    gram: Array, cross_products: Array, lambda1: Array | float, lambda2: Array | float
) -> Array:
    """Return W = (1 + λ₂)(ZᵀZ + λ₁I + λ₂ diag(ZᵀZ))⁻¹ZᵀX. See :class:`AutoencoderFn`."""
    regularizer = jnp.diag(lambda1 + lambda2 * jnp.diagonal(gram))
    return (1 + lambda2) * solve_positive_definite(gram + regularizer, cross_products)


def solve_elmae(
    gram: Array, cross_products: Array, lambda1: Array | float, lambda2: Array | float
) -> Array:
    """Return the ridge solution W, which is CCRAE's at λ₂ = 0. See :class:`AutoencoderFn`."""
    return solve_ccrae(gram, cross_products, lambda1, 0.0)


def solve_sparse_autoencoder(
    gram: Array, cross_products: Array, lambda1: Array | float, lambda2: Array | float
) -> Array:
    """Return the lasso solution W, computed by ADMM. See :class:`AutoencoderFn`."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    admm_rho = jnp.maximum(lambda1, 1)
    inverse = solve_positive_definite(gram + admm_rho * identity, identity)
    return solve_lasso(
        lambda rhs: matmul(inverse, rhs), cross_products, lambda1, admm_rho, ADMM_ITERATION_COUNT
    )


AUTOENCODERS: dict[str, AutoencoderFn] = {
    "ccrae": solve_ccrae,
    "elmae": solve_elmae,
    "sparse": solve_sparse_autoencoder,
}
