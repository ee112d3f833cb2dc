"""The heads in PyTorch, batched over seeds. Like covidjax's, each starts from NumPy arrays."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad, softsign

from covidjax.heads import broad, dln, single_layer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda errors: errors,
    "tanh": torch.tanh,
    "sinh": torch.sinh,
}
ROUNDS_PER_SYNC = 10  # checking whether all seeds have stopped synchronizes host and device
LEAVE_OUT_SEED_BATCH_SIZE = 25  # bounds the device memory

Penalty = float | tuple[float, ...] | None  # as in the heads' configs; never None here


def fit_bddln(
    features: np.ndarray, labels: np.ndarray, config: dln.Config, seed_count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Train B-DDLN's members for two classes, and copy their weights to the host.

    Args:
        features: Shape (rows, feature_count).
        labels: 0 or 1, shape (rows,).
        config: The members' settings.
        seed_count: The number of independent ensembles.

    Returns:
        Each member's input weights, shape (seeds, nodes, feature_count), and output weights, shape
        (seeds, 2, nodes).
    """
    inputs = _copy_arrays_to_device(features)
    device_labels = _copy_arrays_to_device(labels)
    class_indices = [torch.where(device_labels == label)[0] for label in (0, 1)]
    max_class_size = round((config.max_class_ratio or 1) * min(map(len, class_indices)))
    member_settings = zip(
        *map(config.get_member_values, ("n_hidden", "alpha", "mapping", "threshold")), strict=True
    )
    members = []
    for node_count, alpha, mapping, threshold in member_settings:
        sampled_indices = [
            indices[_draw_uniform(seed_count, len(indices)).argsort()[:, :max_class_size]]
            for indices in class_indices
        ]
        row_indices = torch.cat(sampled_indices, dim=1)
        # The rows are ordered by class, so all seeds have the same targets.
        targets = one_hot(device_labels[row_indices[0]]).T.float()
        signed_targets = 2 * targets - 1
        input_weights = _draw_uniform(seed_count, node_count, inputs.shape[1])
        hidden = softsign((input_weights @ inputs.T).take_along_dim(row_indices[:, None], dim=2))
        pseudoinverse = torch.cholesky_solve(hidden, torch.linalg.cholesky(hidden @ hidden.mT))
        output_weights = _draw_uniform(seed_count, 2, node_count)
        for round_index in range(config.max_rounds):
            outputs = softsign(output_weights @ hidden)
            loss = (outputs.logsumexp(1) - (outputs * targets).sum(1)).mean(1)
            is_active = loss >= threshold
            if round_index % ROUNDS_PER_SYNC == 0 and not is_active.any():
                break
            next_outputs = outputs - alpha * MAPPINGS[mapping](outputs - signed_targets)
            next_weights = (next_outputs / (1 - next_outputs.abs())) @ pseudoinverse.mT
            output_weights = torch.where(is_active[:, None, None], next_weights, output_weights)
        members.append((input_weights.cpu().numpy(), output_weights.cpu().numpy()))
    return members


def score_single_layer(
    features: np.ndarray,
    labels: np.ndarray,
    test_indices: np.ndarray,
    config: single_layer.Config,
    seed_count: int,
) -> float:
    """Fit ELM or RVFL on all rows, and return the mean test accuracy over the seeds.

    Args:
        features: Shape (rows, feature_count).
        labels: Class indices, shape (rows,).
        test_indices: The rows to predict.
        config: If its penalty is a tuple, each fit selects one by leave-one-out, in float64.
        seed_count: The number of independent hidden layers.
    """
    is_leave_out = isinstance(config.penalty, tuple)
    dtype = torch.float64 if is_leave_out else torch.float32
    solve_readout = _solve_ridge_leave_one_out if is_leave_out else _solve_ridge
    batch_size = LEAVE_OUT_SEED_BATCH_SIZE if is_leave_out else seed_count
    inputs = _standardize_columns(_copy_arrays_to_device(features).to(dtype))
    device_labels = _copy_arrays_to_device(labels)
    targets = 2 * one_hot(device_labels).to(dtype) - 1
    weight_scale = single_layer.HIDDEN_INPUT_STD * (3 / inputs.shape[1]) ** 0.5
    predictions = []
    for seeds in torch.arange(seed_count).split(batch_size):
        uniforms = _draw_uniform(len(seeds), inputs.shape[1] + 1, config.n_hidden).to(dtype)
        design = torch.sigmoid(inputs @ (weight_scale * uniforms[:, 1:]) + uniforms[:, :1])
        if config.kind == "rvfl":
            design = torch.cat([inputs.expand(len(seeds), -1, -1), design], dim=2)
        readout = solve_readout(design, targets, config.penalty)
        predictions.append((design[:, test_indices] @ readout).argmax(2))
    return (torch.cat(predictions) == device_labels[test_indices]).float().mean().item()


def score_ccbls_grid(
    features: np.ndarray,
    labels: np.ndarray,
    folds: Sequence[tuple[np.ndarray, np.ndarray]],
    config: broad.Config,
    grid: Mapping[str, Sequence[Any]],
) -> float:
    """Return the mean test accuracy of CCBLS over a grid, batched over folds and lambdas.

    Args:
        features: Shape (rows, feature_count).
        labels: Class indices, shape (rows,).
        folds: Pairs of training and test indices. They are truncated to equal lengths.
        config: The window size, the group size and the penalty.
        grid: The values of ``n_windows``, ``n_enhancement``, ``lambda1`` and ``lambda2``.
    """
    inputs = _copy_arrays_to_device(features).double()
    device_labels = _copy_arrays_to_device(labels)
    train_indices = _stack_indices([indices for indices, _ in folds])
    test_indices = _stack_indices([indices for _, indices in folds])
    train = slice(train_indices.shape[1])  # the test rows are stacked below the training rows
    inputs = inputs[torch.cat([train_indices, test_indices], dim=1)]
    std, mean = torch.std_mean(inputs[:, train], dim=1, keepdim=True)
    inputs = _append_bias_column((inputs - mean) / std)
    targets = 2.0 * one_hot(device_labels[train_indices]) - 1
    lambdas = _copy_arrays_to_device(
        np.array(list(itertools.product(grid["lambda1"], grid["lambda2"])))
    )
    group_count = max(grid["n_enhancement"]) // config.group_size
    accuracies = []
    for window_count in grid["n_windows"]:
        mapped = _compute_mapped_nodes(inputs, train, lambdas, window_count, config.window_size)
        enhancement = _compute_enhancement_nodes(mapped, train, group_count, config.group_size)
        full_design = torch.cat([mapped[..., :-1], enhancement], dim=3)
        for enhancement_count in grid["n_enhancement"]:
            design = full_design[..., : mapped.shape[3] - 1 + enhancement_count]
            readout = _solve_ridge(design[..., train, :], targets.double(), config.penalty)
            predictions = (design[..., train.stop :, :] @ readout).argmax(3)
            accuracies.append((predictions == device_labels[test_indices]).float().mean())
    return torch.stack(accuracies).mean().item()


def _compute_mapped_nodes(
    inputs: Tensor, train: slice, lambdas: Tensor, window_count: int, window_size: int
) -> Tensor:
    """Return CCBLS's mapped nodes and a bias column.

    Args:
        inputs: Shape (folds, rows, feature_count + 1).
        train: The training rows.
        lambdas: Pairs of lambda1 and lambda2, shape (pairs, 2).
        window_count: The number of windows.
        window_size: The number of nodes in a window.

    Returns:
        Shape (pairs, folds, rows, window_count * window_size + 1).
    """

    def scale_columns_to_unit_range(columns: Tensor) -> Tensor:
        low, high = columns[..., train, :].aminmax(dim=-2, keepdim=True)
        return (columns - low) / (high - low)

    lambda1, lambda2 = lambdas.T.reshape(2, -1, 1, 1, 1)
    uniforms = _draw_uniform(inputs.shape[2], window_count * window_size).double()
    projections = 2 * scale_columns_to_unit_range(inputs[:, train] @ uniforms) - 1
    windows = projections.mT.unflatten(1, (window_count, -1))
    moments = (projections.mT @ inputs[:, train]).unflatten(1, (window_count, -1))
    gram = windows @ windows.mT
    regularized = gram + torch.diag_embed(lambda1 + lambda2 * gram.diagonal(dim1=-2, dim2=-1))
    weights = torch.linalg.solve(regularized, moments[None]).flatten(2, 3)
    return _append_bias_column(scale_columns_to_unit_range(inputs @ weights.mT))


def _compute_enhancement_nodes(
    mapped: Tensor, train: slice, group_count: int, group_size: int
) -> Tensor:
    """Return CCBLS's enhancement nodes.

    Args:
        mapped: The result of ``_compute_mapped_nodes``.
        train: The training rows.
        group_count: The number of groups.
        group_size: The number of nodes in a group.

    Returns:
        Shape (pairs, folds, rows, group_count * group_size).
    """
    train_mapped = mapped[..., train, :]
    normals = torch.randn(group_count, mapped.shape[3], group_size, device=DEVICE)
    bases = torch.linalg.qr(normals)[0].transpose(0, 1).flatten(1).double()
    hidden = train_mapped @ bases
    nodes = mapped @ (train_mapped.mT @ hidden / hidden.square().sum(2, keepdim=True))
    nodes = nodes.unflatten(3, (group_count, -1))
    max_abs = nodes[:, :, train].abs().amax((2, 4), keepdim=True)
    return torch.tanh(0.8 * nodes / max_abs).flatten(3)


def _solve_ridge(design: Tensor, targets: Tensor, penalty: Penalty) -> Tensor:
    """Return the (..., nodes, classes) readout of a (..., rows, nodes) design, by Cholesky."""
    gram = design.mT @ design
    gram.diagonal(dim1=-2, dim2=-1).add_(penalty)
    factor, _ = torch.linalg.cholesky_ex(gram)
    forward_solution = torch.linalg.solve_triangular(factor, design.mT @ targets, upper=False)
    return torch.linalg.solve_triangular(factor.mT, forward_solution, upper=True)


def _solve_ridge_leave_one_out(design: Tensor, targets: Tensor, penalties: Penalty) -> Tensor:
    """Like ``_solve_ridge``, at each seed's penalty with the lowest leave-one-out error."""
    eigenvalues, eigenvectors = torch.linalg.eigh(design.mT @ design)
    rotated = design @ eigenvectors
    inverse_eigenvalues = 1 / (eigenvalues[..., None] + _copy_arrays_to_device(np.array(penalties)))
    # The readouts in the eigenbasis, shape (seeds, nodes, penalties, classes).
    readouts = (rotated.mT @ targets)[:, :, None] * inverse_eigenvalues[..., None]
    residuals = targets[:, None] - (rotated @ readouts.flatten(2)).unflatten(2, readouts.shape[2:])
    leverages = rotated.square() @ inverse_eigenvalues
    errors = (residuals / (1 - leverages)[..., None]).square().sum((1, 3))
    return eigenvectors @ readouts[torch.arange(len(readouts)), :, errors.argmin(1)]


def _copy_arrays_to_device(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(DEVICE)


def _stack_indices(index_arrays: list[np.ndarray]) -> Tensor:
    """Stack ``index_arrays`` on the device, each truncated to the length of the shortest."""
    min_length = min(map(len, index_arrays))
    return _copy_arrays_to_device(np.array([indices[:min_length] for indices in index_arrays]))


def _draw_uniform(*shape: int) -> Tensor:
    return torch.empty(shape, device=DEVICE).uniform_(-1, 1)


def _standardize_columns(inputs: Tensor) -> Tensor:
    return (inputs - inputs.mean(0)) / inputs.std(0)


def _append_bias_column(inputs: Tensor) -> Tensor:
    return pad(inputs, (0, 1), value=1)
