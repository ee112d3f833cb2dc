"""Backbone training: checkpoints, early stopping, fine-tuning, schedules and optimizers."""

import dataclasses
import subprocess
import sys

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import covidjax
from covidjax.backbones import BACKBONES, recipes
from covidjax.data.splits import make_validation_mask
from covidjax.training import backbone_trainer, train_step, training_loop
from covidjax.training.train_step import Trainer

MINI_BACKBONE = BACKBONES["bddln-mini"]
BASE_RECIPE = dataclasses.replace(MINI_BACKBONE.recipe, epochs=4, patience=2)
# Trains until it exits with status 9 at the crash point. "rename" is just before the checkpoint of
# epoch 2 is committed; "delete" is partway through its deletion, after epoch 3 has been saved.
CRASH_PROGRAM = """
import dataclasses
import os
import sys
from pathlib import Path

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.data.splits import make_validation_mask
from covidjax.training import backbone_trainer, training_loop

crash_point, manifest_path = sys.argv[1:]

def crash_during_checkpoint(event, arguments):
    if event == "os.rename" and crash_point == "rename":
        if Path(arguments[1]).name == "epoch_2":
            os._exit(9)
    if event == "shutil.rmtree" and Path(arguments[0]).name == "epoch_2":
        next(Path(arguments[0]).rglob("_METADATA")).unlink()
        os._exit(9)

sys.addaudithook(crash_during_checkpoint)
training_loop.CHECKPOINT_TIME_FRACTION = float("inf")
data = covidjax.load_dataset(manifest_path)
backbone = BACKBONES["bddln-mini"]
recipe = dataclasses.replace(backbone.recipe, epochs=4, patience=4)
backbone = dataclasses.replace(backbone, recipe=recipe)
validation_mask = make_validation_mask(data, seed=0)
backbone_trainer.train_network(backbone, data, validation_mask, seed=0, initial_variables={})
"""
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def train_backbone(phantoms, monkeypatch):
    """Return a function that trains ``MINI_BACKBONE``, with a checkpoint after every epoch."""
    data = covidjax.load_dataset(phantoms)
    monkeypatch.setattr(training_loop, "CHECKPOINT_TIME_FRACTION", np.inf)

    def run_training(initial_variables=None, **recipe_overrides):
        recipe = dataclasses.replace(BASE_RECIPE, **recipe_overrides)
        backbone = dataclasses.replace(MINI_BACKBONE, recipe=recipe)
        validation_mask = make_validation_mask(data, seed=0)
        return backbone_trainer.train_network(
            backbone, data, validation_mask, seed=0, initial_variables=initial_variables or {}
        )

    return run_training


def mock_validation_losses(monkeypatch, losses):
    """Make validation return ``losses`` in order, or raise where one is ``KeyboardInterrupt``.

    Returns:
        A list to which each validation call appends the dense layer's kernel.
    """
    kernels = []
    remaining_losses = iter(losses)

    def compute_validation_metrics(run, variables):
        kernels.append(np.array(variables["params"]["dense"]["kernel"]))
        loss = next(remaining_losses)
        if loss is KeyboardInterrupt:
            raise KeyboardInterrupt
        return loss, 0.5

    monkeypatch.setattr(
        backbone_trainer.ClassificationTask,
        "compute_validation_metrics",
        compute_validation_metrics,
    )
    return kernels


def test_resumed_training_matches_uninterrupted_run(train_backbone, monkeypatch, tmp_path):
    mock_validation_losses(monkeypatch, [4, 3, 2, 1])
    expected = train_backbone()
    assert expected.history["loss"].iloc[-1] < expected.history["loss"].iloc[0]

    monkeypatch.setenv("COVIDJAX_CACHE", str(tmp_path / "second_cache"))
    mock_validation_losses(monkeypatch, [4, 3, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        train_backbone()
    validated_kernels = mock_validation_losses(monkeypatch, [2, 1])
    resumed = train_backbone()
    chex.assert_trees_all_equal(resumed.extractor.variables, expected.extractor.variables)
    assert resumed.history.equals(expected.history)

    # A finished run is loaded from the cache, without another epoch.
    assert train_backbone().extractor.fingerprint == expected.extractor.fingerprint
    assert len(validated_kernels) == 2


def test_early_stopping_restores_best_epoch(train_backbone, monkeypatch):
    validated_kernels = mock_validation_losses(monkeypatch, [1, 2, 3, 0])
    network = train_backbone()
    assert len(network.history) == 3
    np.testing.assert_array_equal(network.dense.kernel, validated_kernels[0])


@pytest.mark.slow
def test_training_resumes_after_crash_during_checkpoint(
    train_backbone, phantoms, monkeypatch, tmp_path
):
    expected = train_backbone(patience=4)
    monkeypatch.setenv("COVIDJAX_CACHE", str(tmp_path / "second_cache"))
    for crash_point in ("rename", "delete"):
        process = subprocess.run([sys.executable, "-c", CRASH_PROGRAM, crash_point, phantoms])
        assert process.returncode == 9
    resumed = train_backbone(patience=4)
    chex.assert_trees_all_equal(resumed.extractor.variables, expected.extractor.variables)


def test_divergence_raises_and_preserves_last_checkpoint(train_backbone, empty_cache):
    def compute_diverging_multiplier(step, steps_per_epoch, epochs):
        return jnp.where(step < steps_per_epoch, 1, 1e38)

    with pytest.raises(covidjax.InputError, match="diverged in epoch 2"):
        train_backbone(schedule=compute_diverging_multiplier)
    assert [directory.name for directory in empty_cache.glob("runs/*/epoch_*")] == ["epoch_1"]


def test_fine_tuning_starts_from_copy_of_initial_weights(train_backbone):
    initial_variables = train_backbone().extractor.variables
    initial_kernel = initial_variables["params"]["Conv_0"]["kernel"]
    initial_kernel[:] = 5
    tuned_variables = train_backbone(initial_variables).extractor.variables
    tuned_kernel = tuned_variables["params"]["Conv_0"]["kernel"]
    assert 0 < np.abs(tuned_kernel - 5).max() < 0.1
    assert (initial_kernel == 5).all()


@pytest.mark.slow
def test_bfloat16_training_loss_is_close_to_float32(train_backbone, monkeypatch):
    float32_losses = train_backbone(epochs=2).history["loss"]
    # Use the dtype and the implementation of an accelerator.
    monkeypatch.setattr(train_step, "choose_training_dtype", lambda: jnp.bfloat16)
    with covidjax.use_implementation("plain"):
        network = train_backbone(epochs=2)
    assert not network.history["loss"].equals(float32_losses)
    np.testing.assert_allclose(network.history["loss"], float32_losses, rtol=0.15)
    chex.assert_tree_all_finite(network.extractor.variables)


def test_warmup_cosine_schedule_matches_formula():
    steps = np.arange(200)
    multipliers = np.array(
        recipes.compute_warmup_cosine_decay(steps, steps_per_epoch=20, epochs=10)
    )
    expected_warmup = (steps[:20] + 0.5) / 20
    expected_decay = (1 + np.cos(np.pi * (steps[20:] - 19.5) / 180)) / 2
    np.testing.assert_allclose(multipliers[:20], expected_warmup, atol=1e-6)
    np.testing.assert_allclose(multipliers[20:], expected_decay, atol=1e-6)


def test_step_decay_schedule_matches_formula():
    steps = np.arange(200)
    multipliers = recipes.compute_step_decay(steps, steps_per_epoch=7, epochs=30)
    np.testing.assert_allclose(multipliers, 0.1 ** (steps // 70), rtol=1e-6)


def test_bddln_optimizer_matches_keras_nesterov_with_decay():
    trainer = Trainer(
        network=None,
        recipe=recipes.BDDLN_PAPER,
        mesh=None,
        frozen_variables={},
        seed=0,
        steps_per_epoch=10,
        epochs=35,
    )
    optimizer = trainer.make_optimizer()
    state = optimizer.init(jnp.zeros(()))
    velocity = 0.0
    for step, gradient in enumerate([1.0, -2.0, 0.5]):
        learning_rate = 1 / (1 + 0.01 * step)  # inverse time decay
        velocity = 0.9 * velocity - learning_rate * gradient
        update, state = optimizer.update(jnp.array(gradient), state)
        assert update == pytest.approx(0.9 * velocity - learning_rate * gradient)
