"""Backbones against PyTorch and ONNX Runtime, with random weights and at the same precision."""

import dataclasses

import numpy as np

from covidjax.backbones import BACKBONES, Backbone
from covidjax.backbones.initialization import initialize_variables
from covidjax.core import devices
from covidjax.core.implementation import resolve_implementation, use_implementation
from covidjax.features.extractor import Extractor
from covidjax.features.network import get_inference_batch_size
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.training import train_step
from experiments.benchmark.timing import Implementations, Job
from experiments.benchmark.workload import Inputs, has_torch_baselines

# MDA-BN's first phase trains its boosted network; the second costs little more than inference.
TRAINING_BACKBONE_NAMES = {"mdabn": "mdabn-boosted"}


def _make_random_images(backbone: Backbone, *batch_shape: int) -> np.ndarray:
    size = backbone.image_size
    return np.random.default_rng(0).random((*batch_shape, size, size), np.float32)


def make_inference_job(backbone_name: str, image_count: int, inputs: Inputs) -> Job:
    """Return a job that extracts the features of ``image_count`` random images."""
    backbone = BACKBONES[backbone_name]
    variables = initialize_variables(backbone.module, backbone.image_size, seed=0)
    extractor = Extractor(backbone, variables)
    images = _make_random_images(backbone, image_count)
    batch_size = get_inference_batch_size(backbone)
    batches = np.split(images, range(batch_size, image_count, batch_size))  # as the extractor does

    def extract_features() -> object:
        return list(
            map_items_with_progress(extractor.extract_batch_features, batches, backbone_name)
        )

    baselines: Implementations = {}
    if has_torch_baselines():
        from experiments.benchmark.torch_baselines import make_inference_baselines

        baselines = make_inference_baselines(backbone_name, images)
    title = f"`{backbone_name}` on {image_count} images"
    return Job(title, {"covidjax": extract_features}, baselines, image_count, "image")


def make_training_job(backbone_name: str, inputs: Inputs) -> Job:
    """Return a job that runs one compiled call of training steps, without augmentation."""
    backbone = BACKBONES[TRAINING_BACKBONE_NAMES.get(backbone_name, backbone_name)]
    assert backbone.recipe is not None
    recipe = dataclasses.replace(backbone.recipe, augment=False)
    mesh = devices.get_local_mesh()
    module = backbone.module.clone(dtype=train_step.choose_training_dtype())
    network = train_step.Network(module, class_count=2)
    trainer = train_step.Trainer(
        network, recipe, mesh, frozen_variables={}, seed=0, steps_per_epoch=100, epochs=10
    )
    images = _make_random_images(backbone, trainer.steps_per_call, recipe.batch_size)
    labels = np.resize([0, 1], images.shape[:2])
    batches = devices.replicate_tree(train_step.Batches(images, labels, len(images)), mesh)
    state = train_step.create_train_state(trainer, initialize_variables(network, 224, seed=0))

    def run_steps() -> None:
        nonlocal state
        with use_implementation(resolve_implementation()):
            state, loss = train_step.run_train_steps(trainer, state, batches)
        if not np.isfinite(loss):
            raise FloatingPointError(f"The training loss of {backbone_name} is {loss}.")

    baselines: Implementations = {}
    if has_torch_baselines():
        from experiments.benchmark.torch_baselines import make_training_baseline

        baselines = {"PyTorch": make_training_baseline(backbone.name, images, labels)}
    title = f"Training steps of `{backbone_name}`"
    return Job(title, {"covidjax": run_steps}, baselines, labels.size, "image")
