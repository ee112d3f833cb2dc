"""Runs each sharded computation on all available devices, for test_devices.py.

Usage: on_devices.py DATASET_DIRECTORY OUTPUT_NPZ
"""

import dataclasses
import sys

import jax
import numpy as np

import covidjax
from covidjax.backbones import BACKBONES, recipes
from covidjax.core import devices
from covidjax.core.streaming import ROW_CHUNK_SIZE
from covidjax.data.splits import make_validation_mask
from covidjax.heads import closed_form, single_layer
from covidjax.inference.pooling import extract_pooled_features
from covidjax.training.backbone_trainer import train_network

results = {"device_count": jax.device_count()}
rng = np.random.default_rng(0)

# SGD, because Adam's normalization would amplify rounding errors to full-size steps.
backbone = BACKBONES["bddln-mini"]
data = covidjax.load_dataset(sys.argv[1])
recipe = dataclasses.replace(
    backbone.recipe, optimizer=recipes.make_matlab_sgdm, epochs=1, batch_size=21
)
backbone = dataclasses.replace(backbone, recipe=recipe, image_size=32)
trained = train_network(backbone, data, make_validation_mask(data, 0), 0, {})
# After one epoch the logits are nearly tied, so rounding decides the accuracy.
results["losses"] = trained.history[["loss", "validation_loss"]].to_numpy()
results["features"] = extract_pooled_features(trained.extractor, data.subset(np.arange(37)))
results["weight_device_count"] = len(
    jax.tree.leaves(trained.extractor.replicated_variables)[0].devices()
)

row_count = 2 * ROW_CHUNK_SIZE + 3
features = rng.standard_normal((row_count, 5), np.float32)
labels = (features[:, 0] * features[:, 1] > 0).astype(int)
training_rows = features, np.eye(2, dtype=np.float32)[labels], np.ones(row_count, np.float32)
meshes = []
original_fit = closed_form._fit_head_with_retry


def record_mesh_and_fit(family, *arguments):
    meshes.append(family.mesh)
    return original_fit(family, *arguments)


closed_form._fit_head_with_retry = record_mesh_and_fit
for name, penalty in {"merged_qr_factors": 0.0, "summed_gram_matrices": None}.items():
    config = single_layer.Config("rvfl", n_hidden=12, penalty=penalty)
    state = single_layer.fit(jax.random.key(0), *training_rows, config, np.arange(row_count) // 3)
    results[name] = single_layer.outputs(state, features[:50])
results["solver_device_count"] = min(mesh.size if mesh else 1 for mesh in meshes)

grid = {"n_hidden": 12, "penalty": 1.0}
sweep = covidjax.sweep("elm", features[:91], labels[:91], grid, seeds=5, folds=3)
results["sweep"] = sweep[["seed", "fold", "auc"]].to_numpy()

# Simulate an accelerator without float64, with the last device as its CPU fallback.
devices.lacks_float64 = lambda: True
jax.local_devices = lambda backend: jax.devices()[-1:]
results["float32_solver_device_count"] = devices.get_solver_mesh(np.float32).size
results["fallback_device_id"] = single_layer.outputs(jax.device_get(state), features[:50]).device.id
np.savez(sys.argv[2], **results)
