"""Training of a backbone as a classifier, under a dense layer."""

import logging
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.special import log_softmax

from covidjax.backbones import Backbone
from covidjax.backbones.initialization import Variables, initialize_variables
from covidjax.data.dataset import ScanDataset
from covidjax.data.validation import validate_dataset
from covidjax.features.extractor import Extractor
from covidjax.features.regions import WHOLE_IMAGE, Region
from covidjax.heads import dense
from covidjax.storage.cache import hash_values
from covidjax.storage.source_hash import hash_source
from covidjax.training import train_step
from covidjax.training.image_store import ImageStore
from covidjax.training.train_step import Network
from covidjax.training.training_loop import BatchLoader, TrainingSetup, run_training

logger = logging.getLogger(__name__)

VALIDATION_CHUNK_SIZE = 256


class TrainedNetwork(NamedTuple):
    """The best epoch's extractor and dense layer, and a ``history`` with one row per epoch."""

    extractor: Extractor
    dense: dense.State
    history: pd.DataFrame


class ClassificationTask:
    """Batches of labeled slices. Each scan is sampled equally often, whatever its slice count."""

    metric_name = "accuracy"

    def __init__(
        self,
        backbone: Backbone,
        region: Region,
        data: ScanDataset,
        validation_mask: np.ndarray,
        seed: int,
    ) -> None:
        self._backbone = backbone
        self._validation_mask = validation_mask
        self._seed = seed
        self._labels = data.label_indices(data.classes)
        self._images = ImageStore(data, backbone, region)
        scan_indices = np.flatnonzero(~validation_mask)
        mean_slice_count = round(self._images.slice_counts[scan_indices].mean())
        self._epoch_scans = scan_indices.repeat(mean_slice_count)
        self.sample_count = len(self._epoch_scans)

    def make_batch_loader(self, epoch: int, step_count: int, batch_size: int) -> BatchLoader:
        slice_counts = self._images.slice_counts
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(self._epoch_scans)
        scan_indices = np.resize(order, (step_count, batch_size))  # the last batch wraps around
        last_slices = slice_counts.cumsum()[scan_indices] - 1
        slice_indices = last_slices - rng.integers(slice_counts[scan_indices])

        def load_batches(steps: np.ndarray) -> tuple[np.ndarray | jax.Array, np.ndarray]:
            images = self._images.get_device_images(slice_indices[steps])
            return images, self._labels[scan_indices[steps]]

        return load_batches

    def compute_validation_metrics(self, variables: Variables) -> tuple[float, float]:
        """Return the validation loss and accuracy, with each scan weighted equally."""
        slice_counts = self._images.slice_counts
        all_scan_indices = np.arange(len(slice_counts)).repeat(slice_counts)
        slice_indices = np.flatnonzero(self._validation_mask[all_scan_indices])
        scan_indices = all_scan_indices[slice_indices]

        backbone_variables, head = _split_backbone_and_head(variables)
        extractor = Extractor(self._backbone, backbone_variables)
        boundaries = range(VALIDATION_CHUNK_SIZE, len(slice_indices), VALIDATION_CHUNK_SIZE)
        chunks = np.split(slice_indices, boundaries)
        features = [
            extractor.extract_batch_features(self._images.get_images(chunk)) for chunk in chunks
        ]
        logits = np.concatenate(features) @ head.kernel + head.bias

        labels = self._labels[scan_indices]
        losses = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
        is_correct = logits.argmax(axis=1) == labels
        weights = 1 / slice_counts[scan_indices]
        loss, accuracy = np.average([losses, is_correct], axis=1, weights=weights)
        return float(loss), float(accuracy)


def train_network(
    backbone: Backbone,
    data: ScanDataset,
    validation_mask: np.ndarray,
    seed: int,
    initial_variables: Variables,
    region: Region = WHOLE_IMAGE,
) -> TrainedNetwork:
    """Train a backbone under a dense layer.

    The run is cached under a hash of all its inputs. Calling again therefore resumes an interrupted
    run, and returns a finished one without training.

    Args:
        backbone: The network and its recipe.
        data: The labeled scans.
        validation_mask: The rows for early stopping, shape (rows,). The others are trained on.
        seed: The seed of initialization, shuffling, augmentation and dropout.
        initial_variables: Pretrained variables. Any that are missing are initialized at random.
        region: What the network sees of a scan.
    """
    data = validate_dataset(data)
    recipe = backbone.recipe
    assert recipe is not None
    if backbone.base:
        logger.info("Phase 1 of %s: %s alone.", backbone.name, backbone.base.name)
        base = train_network(backbone.base, data, validation_mask, seed, initial_variables, region)
        initial_variables = base.extractor.variables
        logger.info("Phase 2 of %s: the remaining layers.", backbone.name)

    def prepare_training() -> TrainingSetup:
        module = backbone.module.clone(dtype=train_step.choose_training_dtype())
        network = Network(module, len(data.classes), recipe.hidden_width)
        pretrained = {name: {"backbone": tree} for name, tree in initial_variables.items()}
        return TrainingSetup(
            network,
            initialize_variables(network, backbone.image_size, seed, pretrained),
            ClassificationTask(backbone, region, data, validation_mask, seed),
            frozen_variables=pretrained if backbone.base else {},
        )

    inputs_hash = hash_values(
        hash_source(ImageStore.__module__, __name__),
        Extractor(backbone, initial_variables, region=region).fingerprint,
        data.preprocessing,
        data.content_hashes,
        data.label_indices(data.classes),
        validation_mask,
    )
    result = run_training(inputs_hash, recipe, seed, prepare_training)
    variables, dense_state = _split_backbone_and_head(result.variables)
    return TrainedNetwork(
        Extractor(backbone, variables, region=region), dense_state, result.history
    )


def _split_backbone_and_head(variables: Variables) -> tuple[Variables, dense.State]:
    """Return the backbone's variables, and the linear layers above it merged into one."""
    params = variables["params"]
    layers = jax.device_get([params[name] for name in ("hidden", "dense") if name in params])
    return {name: tree["backbone"] for name, tree in variables.items()}, dense.merge_layers(layers)
