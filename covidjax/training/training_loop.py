"""The training loop for any network, with early stopping and resumable checkpoints."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import serialization

from covidjax.backbones.initialization import Variables, merge_variables
from covidjax.backbones.recipes import Recipe
from covidjax.core import devices
from covidjax.core.implementation import resolve_implementation, use_implementation
from covidjax.errors import InputError
from covidjax.inference.serialization import encode_recipe
from covidjax.runtime import distributed
from covidjax.runtime.progress import track_progress
from covidjax.storage.cache import hash_values, lock_run_directory
from covidjax.storage.checkpoints import load_latest_checkpoint, save_latest_checkpoint
from covidjax.storage.source_hash import hash_source
from covidjax.training import augmentation, train_step
from covidjax.training.train_step import Batches, LossFn, Trainer, TrainState

logger = logging.getLogger(__name__)

MAX_QUEUED_CALLS = 2
HISTORY_COLUMNS = ["loss", "validation_loss", "validation_accuracy"]
# Limits the time spent on checkpoints, which would dominate if epochs are short.
CHECKPOINT_TIME_FRACTION = 0.1
History = list[list[float]]  # the HISTORY_COLUMNS of each epoch
# The keys are "history", "best" (that epoch's variables) and, until training ends, "state".
Checkpoint = dict[str, Any]
# From step indices to their images and labels, whose leading axes are (steps, batch).
BatchLoader = Callable[[np.ndarray], tuple[np.ndarray | jax.Array, np.ndarray]]


class TrainingTask(Protocol):
    """The data of a training run.

    Attributes:
        sample_count: The number of training samples per epoch.
        metric_name: The name, for the log, of the second result of ``compute_validation_metrics``.
    """

    sample_count: int
    metric_name: str

    def make_batch_loader(self, epoch: int, step_count: int, batch_size: int) -> BatchLoader:
        """Return one epoch's batches. They may depend only on the seed, so that runs resume."""

    def compute_validation_metrics(self, variables: Variables) -> tuple[float, float]:
        """Return the validation loss, and a measure of accuracy in [0, 1]."""


class TrainingSetup(NamedTuple):
    """What to train.

    Attributes:
        network: Takes ``(images, train)``, and returns activations that include ``logits``.
        variables: Its initial variables.
        task: The training and validation data.
        frozen_variables: The part of ``variables`` that is not trained.
        compute_loss: The mean loss of a batch, from its logits and labels.
    """

    network: nn.Module
    variables: Variables
    task: TrainingTask
    frozen_variables: Variables
    compute_loss: LossFn = train_step.compute_cross_entropy


class TrainingResult(NamedTuple):
    """The best epoch's ``variables``, and a ``history`` with one row per epoch."""

    variables: Variables
    history: pd.DataFrame


def run_training(
    inputs_hash: str, recipe: Recipe, seed: int, prepare: Callable[[], TrainingSetup]
) -> TrainingResult:
    """Train a network, resume an interrupted run, or return a finished one from the cache.

    Args:
        inputs_hash: A hash of the code, data and variables that ``prepare`` uses.
        recipe: The optimizer, the schedule and the rule for early stopping.
        seed: The seed of augmentation and dropout.
        prepare: Builds the network and its data. It is not called if the run has finished.
    """
    code = hash_source("covidjax.core", augmentation.__name__, train_step.__name__, __name__)
    run_id = hash_values(code, inputs_hash, encode_recipe(recipe), seed)
    is_primary_host = distributed.get_process_index() == 0
    lock = lock_run_directory(run_id) if is_primary_host else contextlib.nullcontext(Path())
    with lock as directory:
        checkpoint = distributed.run_on_primary_host(lambda: load_latest_checkpoint(directory))
        if not (checkpoint and _should_stop(checkpoint["history"].tolist(), recipe)):
            checkpoint = _run_epochs(prepare(), recipe, seed, directory, checkpoint)
    history = pd.DataFrame(checkpoint["history"], columns=HISTORY_COLUMNS)
    return TrainingResult(checkpoint["best"], history)


def _create_trainer(setup: TrainingSetup, recipe: Recipe, seed: int) -> Trainer:
    mesh = devices.make_mesh(jax.devices())
    return Trainer(
        setup.network,
        recipe,
        mesh,
        frozen_variables=devices.replicate_tree(setup.frozen_variables, mesh),
        seed=np.uint32(seed),
        steps_per_epoch=math.ceil(setup.task.sample_count / recipe.batch_size),
        epochs=recipe.epochs,
        compute_loss=setup.compute_loss,
    )


def _run_epochs(
    setup: TrainingSetup, recipe: Recipe, seed: int, directory: Path, checkpoint: Checkpoint | None
) -> Checkpoint:
    """Train from ``checkpoint``, if any, and return the final one, which is in ``directory``."""
    trainer = _create_trainer(setup, recipe, seed)
    state = train_step.create_train_state(trainer, setup.variables)
    best_variables: Variables = {}
    history: History = []
    if checkpoint:
        state = serialization.from_state_dict(state, checkpoint["state"])
        state = devices.replicate_tree(state, trainer.mesh)
        best_variables = checkpoint["best"]
        history = checkpoint["history"].tolist()
        logger.info("Resuming after epoch %d.", len(history))
    next_checkpoint_time = 0.0
    while not _should_stop(history, recipe):
        state, loss = _train_epoch(trainer, setup.task, state, len(history))
        variables = merge_variables(trainer.frozen_variables, state.variables)
        variables = jax.tree.map(lambda array: array.addressable_data(0), variables)
        # All hosts use the primary host's metrics, so that they stop in the same epoch.
        metrics = distributed.gather_host_values(
            [loss, *setup.task.compute_validation_metrics(variables)]
        )[0]
        history.append(metrics)
        if not np.isfinite(metrics).all():
            raise InputError(
                f"Training diverged in epoch {len(history)}: the loss is not finite. Any earlier "
                f"checkpoint is kept in {directory}. Try a `seed` other than {seed}."
            )
        message = "Epoch %d/%d: loss %.3f, validation loss %.3f, validation %s %.3f"
        metric_name = setup.task.metric_name
        logger.info(message, len(history), recipe.epochs, *metrics[:2], metric_name, metrics[2])
        if _count_epochs_since_best(history, recipe) == 0:
            best_variables = _copy_variables(variables)  # the next step donates the state's buffers
        start_time = time.monotonic()
        is_checkpoint_due = distributed.gather_host_values(start_time >= next_checkpoint_time)[0]
        if is_checkpoint_due and not _should_stop(history, recipe):
            state_tree = serialization.to_state_dict(state)
            _save_checkpoint(directory, history, best=best_variables, state=state_tree)
            duration = time.monotonic() - start_time
            next_checkpoint_time = start_time + duration / CHECKPOINT_TIME_FRACTION
    return _save_checkpoint(directory, history, best=jax.tree.map(np.array, best_variables))


def _train_epoch(
    trainer: Trainer, task: TrainingTask, state: TrainState, epoch: int
) -> tuple[TrainState, float]:
    """Return the state after one epoch, and the mean training loss."""
    batch_size = min(trainer.recipe.batch_size, task.sample_count)
    step_count = math.ceil(task.sample_count / batch_size)
    load_batches = task.make_batch_loader(epoch, step_count, batch_size)
    calls = np.split(np.arange(step_count), range(0, step_count, trainer.steps_per_call)[1:])
    losses: list[jax.Array] = []
    for steps in track_progress(calls, f"Epoch {epoch + 1}", len(calls)):
        images, labels = load_batches(np.resize(steps, trainer.steps_per_call))
        batches = Batches(images, labels, len(steps))
        with use_implementation(resolve_implementation()):  # so that only this one is traced
            state, loss = train_step.run_train_steps(trainer, state, batches)
        losses.append(loss)
        # The host runs only a few calls ahead of the device, to bound memory.
        jax.block_until_ready(losses[-MAX_QUEUED_CALLS - 1 : -MAX_QUEUED_CALLS])
    return state, float(np.sum(jax.device_get(losses))) / step_count


@jax.jit
def _copy_variables(variables: Variables) -> Variables:
    return jax.tree.map(jnp.copy, variables)


def _save_checkpoint(directory: Path, history: History, **trees: Variables) -> Checkpoint:
    checkpoint: Checkpoint = {**trees, "history": np.array(history)}
    distributed.run_on_primary_host(
        lambda: save_latest_checkpoint(directory, len(history), checkpoint)
    )
    return checkpoint


def _should_stop(history: History, recipe: Recipe) -> bool:
    is_last_epoch = len(history) >= recipe.epochs
    return is_last_epoch or _count_epochs_since_best(history, recipe) >= recipe.patience


def _count_epochs_since_best(history: History, recipe: Recipe) -> int:
    """The best epoch has the lowest validation loss, after the accuracy if that is monitored."""
    if not history:
        return 0
    is_accuracy_monitored = recipe.monitor == "accuracy"
    keys = [(-accuracy if is_accuracy_monitored else 0, loss) for _, loss, accuracy in history]
    return len(keys) - 1 - keys.index(min(keys))
