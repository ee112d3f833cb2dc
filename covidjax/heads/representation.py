"""Representation-based classifiers: SRC, CRC and CCRC.

Each encodes a sample y as a linear combination a of the training samples, which are the columns of
the dictionary D. With D꜀ and a꜀ the parts of D and a that belong to class c, the code a minimizes::

    "src"   ‖y − Da‖² + λ₁‖a‖₁                          (Wright et al., 2009)
    "crc"   ‖y − Da‖² + λ₁‖a‖²                          (Zhang, Yang and Feng, 2011)
    "ccrc"  ‖y − Da‖² + λ₁‖a‖² + λ₂ Σ꜀ ‖y − D꜀a꜀‖²       (Yuan et al., 2018)

The prediction is the class with the smallest residual ‖y − D꜀a꜀‖. Each sample gets a constant
coordinate before it is normalized to unit length, so that y and −y can be told apart. A row's
weight multiplies its column of D by √weight.

CRC and CCRC are linear in y. With G꜀ = D꜀D꜀ᵀ and S꜀ = G꜀(λ₁ + λ₂G꜀)⁻¹::

    D꜀a꜀ = (1 + λ₂) S꜀ (1 + Σₖ Sₖ)⁻¹ y

so they store these matrices instead of the samples, and need no rows × rows matrix.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.batching import map_batched_items
from covidjax.core.lasso import solve_lasso
from covidjax.core.linalg import compute_qr_q, matmul, solve_positive_definite
from covidjax.core.precision import jit_with_x64, to_float32
from covidjax.core.scaling import apply_scaling, fit_scaling
from covidjax.core.streaming import reduce_rows
from covidjax.errors import get_registry_entry
from covidjax.heads.interface import HostOrDeviceArray
from covidjax.heads.settings import check_finite_minimum, make_traced_field, register_config

FIT_DTYPE = jnp.float64
ADMM_ITERATION_COUNT = 100
ADMM_RHO_FACTOR = 10  # ρ / λ₁


@register_config
@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a representation-based classifier.

    Attributes:
        kind: "src", "crc" or "ccrc".
        lambda1: The regularization strength λ₁ on the code.
        lambda2: The weight λ₂ of CCRC's competitive term.
        standardize: Whether to standardize the features first.
    """

    kind: str = "ccrc"
    lambda1: float = make_traced_field(0.1)
    lambda2: float = make_traced_field(0.1)
    standardize: bool = True

    def __post_init__(self) -> None:
        get_registry_entry(dict.fromkeys(("src", "crc", "ccrc")), self.kind, "kind")
        check_finite_minimum("lambda1", self.lambda1, 1e-9)
        check_finite_minimum("lambda2", self.lambda2, 0)


class State(NamedTuple):
    """A fitted classifier. A sample has ``dimension`` coordinates, in ``basis`` if that is set."""

    center: Array  # (feature_count,)
    scale: Array  # (feature_count,)
    basis: Array | None = None  # of the training samples' span, if rows <= feature_count
    # CRC and CCRC: the maps from y to D꜀a꜀, (classes, dimension, dimension)
    reconstruction_matrices: Array | None = None
    atoms: Array | None = None  # SRC: D, (dimension, rows)
    class_masks: Array | None = None  # SRC: the atoms' one-hot labels, (classes, rows)
    shifted_gram_inverse: Array | None = None  # SRC: (DDᵀ + ρ)⁻¹, with ADMM's penalty parameter ρ
    lambda1: Array | None = None  # SRC: λ₁


def _normalize_samples(state: State, features: Array) -> Array:
    """Return the unit-length samples y, projected onto ``state.basis``, shape (dimension, rows)."""
    samples = apply_scaling(features, state.center, state.scale).T / features.shape[1] ** 0.5
    samples = jnp.pad(samples, [(0, 1), (0, 0)], constant_values=1)
    samples /= jnp.linalg.norm(samples, axis=0)
    return samples if state.basis is None else matmul(state.basis, samples)


@jit_with_x64
def _fit_state(features: Array, targets: Array, weights: Array, config: Config) -> State:
    """Return the fitted state. This is the traced body of ``fit``."""
    state = State(*fit_scaling(features, weights, config.standardize))
    if len(features) <= features.shape[1]:
        basis = compute_qr_q(_normalize_samples(state, features) * (weights > 0)).T
        state = state._replace(basis=basis)
    dimension = len(_normalize_samples(state, features[:1]))
    identity = jnp.eye(dimension)

    def accumulate_class_grams(
        total: Array, chunk_weights: Array, chunk_features: Array, chunk_targets: Array
    ) -> Array:
        samples = _normalize_samples(state, chunk_features.astype(jnp.float64))
        return total + map_batched_items(
            lambda class_mask: matmul(samples * class_mask * chunk_weights, samples.T),
            chunk_targets.T,
        )

    zeros = jnp.zeros((targets.shape[1], dimension, dimension))
    class_grams = reduce_rows(accumulate_class_grams, zeros, weights, features, targets)  # G꜀
    if config.kind == "src":
        shifted_gram = class_grams.sum(axis=0) + ADMM_RHO_FACTOR * config.lambda1 * identity
        return state._replace(
            atoms=to_float32(_normalize_samples(state, features) * jnp.sqrt(weights)),
            class_masks=targets.T.astype(jnp.float32),
            shifted_gram_inverse=to_float32(solve_positive_definite(shifted_gram, identity)),
            lambda1=jnp.float32(config.lambda1),
        )
    lambda2 = config.lambda2 if config.kind == "ccrc" else 0.0
    class_factors = map_batched_items(  # S꜀
        lambda gram: solve_positive_definite(config.lambda1 * identity + lambda2 * gram, gram),
        class_grams,
    )
    common_factor = solve_positive_definite(
        identity + class_factors.sum(axis=0), (1 + lambda2) * identity
    )
    return state._replace(reconstruction_matrices=to_float32(matmul(class_factors, common_factor)))


def fit(
    key: Array,
    features: HostOrDeviceArray,
    targets: HostOrDeviceArray,
    weights: HostOrDeviceArray,
    config: Config,
    groups: HostOrDeviceArray | None = None,
    validation: HostOrDeviceArray | None = None,
) -> State:
    """Return the fitted state. See :class:`covidjax.heads.interface.FitFn` for the arguments.

    The fit is deterministic and needs no holdout split, so ``key`` and ``groups`` are unused.
    """
    training_weights = weights if validation is None else weights * ~validation
    return _fit_state(features, targets, training_weights, config)


def _compute_sparse_codes(state: State, samples: Array) -> Array:
    """Return SRC's codes a of the normalized ``samples``, shape (training rows, samples)."""
    atoms = state.atoms
    assert atoms is not None
    assert state.shifted_gram_inverse is not None
    assert state.lambda1 is not None
    admm_rho = ADMM_RHO_FACTOR * state.lambda1
    inverse_times_atoms = matmul(state.shifted_gram_inverse, atoms)

    def solve_shifted_system(rhs: Array) -> Array:
        """Return (DᵀD + ρ)⁻¹ ``rhs``, by the Woodbury identity."""
        return (rhs - matmul(atoms.T, matmul(inverse_times_atoms, rhs))) / admm_rho

    cross_products = matmul(atoms.T, samples)
    return solve_lasso(
        solve_shifted_system, cross_products, state.lambda1, admm_rho, ADMM_ITERATION_COUNT
    )


@jax.jit
def compute_residuals(state: State, features: Array) -> Array:
    """Return the squared residuals ‖y − D꜀a꜀‖² of ``features``, shape (rows, classes)."""
    samples = _normalize_samples(state, features)
    if state.reconstruction_matrices is None:
        codes = _compute_sparse_codes(state, samples)
        reconstructions = jax.lax.map(
            lambda class_mask: matmul(state.atoms * class_mask, codes), state.class_masks
        )
    else:
        reconstructions = matmul(state.reconstruction_matrices, samples)
    # The component of y orthogonal to the basis adds equally to all classes; y has unit length.
    orthogonal_residuals = jnp.maximum(1 - (samples**2).sum(axis=0), 0)
    return (((samples - reconstructions) ** 2).sum(axis=1) + orthogonal_residuals).T


@jax.jit
def scores(state: State, features: Array) -> Array:
    """Return uncalibrated class scores that decrease with the residual, shape (rows, classes)."""
    return jax.nn.softmax(-2 * jnp.log(compute_residuals(state, features) + 1e-12))
