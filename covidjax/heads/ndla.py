"""The neural dynamic learning algorithm (NDLA) of Zhang, Chen, Sun and Luo (2021).

Let Q be the hidden outputs, Q⁺ their pseudoinverse, W the output weights, Ȳ the targets in {−1, 1},
α the step size and Φ the mapping function. With the softsign g(z) = z / (1 + |z|) and its inverse
ĝ(y) = y / (1 − |y|), round k is the paper's equation 25::

    Y(k) = g(Q W(k))
    W(k+1) = Q⁺ ĝ(Y(k) − α Φ(Y(k) − Ȳ))

The code computes the same iterates in a different form. Q is factorized once, and each round adds
the projection of a small step, so that rounding errors in the factors do not accumulate. Outputs
are represented by their distances from the targets, because 1 − |y| loses all float32 precision
once y saturates. Arrays have shape (nodes or classes, rows), the layout that is fastest to read.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from covidjax.core.linalg import compute_inner_products, matmul, orthonormalize_columns

MAPPINGS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda error: error,
    "tanh": jnp.tanh,
    "sinh": jnp.sinh,
}
# The largest α with αΦ(e)/e < 1 for all errors |e| < 2, which keeps ĝ's argument inside (−1, 1).
MAX_ALPHA = {"linear": 1.0, "tanh": 1.0, "sinh": 0.55}
# Outputs approach their targets geometrically, so without a floor the weights would overflow.
MIN_ERROR = 2.0**-30


class LearningRule(NamedTuple):
    """One network's hyperparameters, as scalar arrays.

    Attributes:
        alpha: The step size α.
        mapping_index: The index of Φ in ``MAPPINGS``.
        threshold: The training loss ε′ below which training stops. With 0, the round with the best
            validation accuracy is selected instead.
    """

    alpha: Array
    mapping_index: Array
    threshold: Array


class History(NamedTuple):
    """Training metrics for rounds 0 to ``max_rounds``, constant from ``last_round`` on."""

    best_round: Array  # the round whose weights are returned
    last_round: Array  # the round at which training stopped
    loss: Array  # (max_rounds + 1,), like the other metrics
    validation_loss: Array
    validation_accuracy: Array


class _LoopState(NamedTuple):
    round_index: Array
    coordinates: Array  # of Z in the orthonormal basis of Q
    preactivations: Array  # Z = QW
    metrics: Array  # (max_rounds + 1, 1 or 3), in the order of History's fields
    best_round: Array
    best_coordinates: Array


def compute_next_error(error: Array, alpha: Array | float, mapping: str) -> Array:
    """Return e − αΦ(e), equation 12. It shrinks the ``error`` e exactly when 0 < αΦ(e)/e < 2.

    >>> float(compute_next_error(jnp.array(2.0), 0.25, "linear"))
    1.5
    """
    return error - alpha * MAPPINGS[mapping](error)


def _compute_step(
    mapping: str, alpha: Array, preactivations: Array, signed_targets: Array
) -> Array:
    """Return the step ĝ(Y − αΦ(Y − Ȳ)) − Z for Y = g(Z), shape (classes, rows).

    Args:
        mapping: The name of Φ.
        alpha: The step size α.
        preactivations: Z, shape (classes, rows).
        signed_targets: Ȳ, shape (classes, rows).
    """
    margin = signed_targets * preactivations
    error = (1 + 2 * jnp.maximum(-margin, 0)) / (1 + jnp.abs(margin))  # |Y − Ȳ|
    error = compute_next_error(error, alpha, mapping)
    saturation_gap = jnp.maximum(jnp.minimum(error, 2 - error), MIN_ERROR)  # 1 − |y|
    return signed_targets * ((1 - error) / saturation_gap - margin)


def _compute_metrics(
    preactivations: Array, targets: Array, metric_weights: Array, has_validation: bool
) -> Array:
    """Return the training loss, then the validation loss and accuracy if ``has_validation``.

    Args:
        preactivations: Z, shape (classes, rows).
        targets: One-hot labels, shape (classes, rows).
        metric_weights: The normalized training and validation row weights, shape (2, rows).
        has_validation: Whether to compute the validation metrics.
    """
    outputs = jax.nn.soft_sign(preactivations)
    true_class_outputs = (outputs * targets).sum(axis=0)
    row_losses = jax.nn.logsumexp(outputs, axis=0) - true_class_outputs
    training_loss, validation_loss = matmul(metric_weights, row_losses)
    if not has_validation:
        return jnp.stack([training_loss])
    is_correct = true_class_outputs >= outputs.max(axis=0)
    return jnp.stack([training_loss, validation_loss, matmul(is_correct, metric_weights[1])])


def _build_history(final_state: _LoopState) -> History:
    """Return the history. Without validation rows, the validation metrics are zero."""
    round_count, metric_count = final_state.metrics.shape
    metrics = final_state.metrics[jnp.minimum(jnp.arange(round_count), final_state.round_index)]
    curves = jnp.pad(metrics.T, [(0, 3 - metric_count), (0, 0)])
    return History(final_state.best_round, final_state.round_index, *curves)


def train_output_weights(
    hidden_outputs: Array,
    initial_weights: Array,
    targets: Array,
    training_weights: Array,
    validation_weights: Array | None,
    rule: LearningRule,
    max_rounds: int,
    patience: int,
) -> tuple[Array, History]:
    """Run NDLA until the loss is below the threshold, or validation accuracy stops improving.

    Args:
        hidden_outputs: Qᵀ, shape (nodes, rows).
        initial_weights: W(0)ᵀ, shape (classes, nodes).
        targets: One-hot labels, shape (classes, rows).
        training_weights: Row weights in the least squares and the loss; 0 excludes a row.
        validation_weights: Row weights in the validation metrics, or None to skip those.
        rule: α, Φ and the loss threshold.
        max_rounds: The maximum number of updates.
        patience: The number of rounds without a better validation accuracy before early stopping.

    Returns:
        The selected round's Wᵀ, shape (classes, nodes), and the history.
    """
    basis = orthonormalize_columns(hidden_outputs, training_weights)
    signed_targets = 2 * targets - 1
    has_validation = validation_weights is not None
    uses_early_stopping: Array | bool = False
    if validation_weights is None:
        metric_weights = jnp.stack([training_weights, training_weights])
    else:
        uses_early_stopping = (rule.threshold == 0) & (validation_weights.sum() > 0)
        metric_weights = jnp.stack([training_weights, validation_weights])
    metric_weights /= jnp.maximum(metric_weights.sum(axis=1, keepdims=True), 1e-30)

    def project_outputs_onto_basis(values: Array) -> Array:
        return compute_inner_products(values * training_weights, basis.vectors)

    def should_continue_training(state: _LoopState) -> Array:
        has_stalled = uses_early_stopping & (state.round_index - state.best_round >= patience)
        has_rounds_left = state.round_index < max_rounds
        is_above_threshold = state.metrics[state.round_index, 0] >= rule.threshold
        return has_rounds_left & is_above_threshold & ~has_stalled

    def run_round(state: _LoopState) -> _LoopState:
        round_index = state.round_index + 1
        branches = [partial(_compute_step, mapping) for mapping in MAPPINGS]
        step = jax.lax.switch(
            rule.mapping_index, branches, rule.alpha, state.preactivations, signed_targets
        )
        coordinates = state.coordinates + project_outputs_onto_basis(step)
        preactivations = matmul(coordinates, basis.vectors)
        round_metrics = _compute_metrics(preactivations, targets, metric_weights, has_validation)
        metrics = state.metrics.at[round_index].set(round_metrics)
        # Until αk = 1 the outputs mostly reflect the random initialization, which can score well
        # on a small validation set by chance.
        is_past_warmup = uses_early_stopping & (round_index * rule.alpha > 1)
        is_best = ~is_past_warmup | (metrics[round_index, -1] >= metrics[state.best_round, -1])
        best_round = jnp.where(is_best, round_index, state.best_round)
        best_coordinates = jnp.where(is_best, coordinates, state.best_coordinates)
        return _LoopState(
            round_index, coordinates, preactivations, metrics, best_round, best_coordinates
        )

    preactivations = matmul(initial_weights, hidden_outputs)
    coordinates = project_outputs_onto_basis(preactivations)
    initial_metrics = _compute_metrics(preactivations, targets, metric_weights, has_validation)
    zero = jnp.int32(0)
    metrics = jnp.tile(initial_metrics, (max_rounds + 1, 1))
    initial_state = _LoopState(zero, coordinates, preactivations, metrics, zero, coordinates)
    final_state = jax.lax.while_loop(should_continue_training, run_round, initial_state)

    history = _build_history(final_state)
    trained_weights = matmul(final_state.best_coordinates, basis.transform)
    return jnp.where(final_state.best_round == 0, initial_weights, trained_weights), history
