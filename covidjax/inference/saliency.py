"""Saliency maps (heat maps): which regions of an image raise a class's log-odds under the head.

A network's map is gradient × (activation − baseline) at its saliency layer. Radiomics features are
not differentiable, so their map comes from occlusion. The baseline is the mean over training
images; without it, the anatomy that all images share would dominate the map.
"""

import itertools
from functools import partial
from typing import NamedTuple

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covidjax.backbones.initialization import Variables
from covidjax.backbones.layers import SALIENCY_LAYER
from covidjax.core.devices import run_on_float64_device
from covidjax.data.dataset import ScanDataset
from covidjax.features.extractor import Extractor
from covidjax.features.network import call_network, compute_activations
from covidjax.features.regions import RegionSlice
from covidjax.heads import HeadState
from covidjax.heads.interface import ScoreFn
from covidjax.imaging.resizing import resize_image
from covidjax.imaging.scan import Scan
from covidjax.runtime import distributed
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.segmentation.lung_crop import restore_image_frame

HEATMAP_SIZE = 14  # finer maps are pooled to this size, as their single positions are noisy
FRAME_SIZE = 64  # of a lung crop's map, once it is placed in the whole image
OCCLUSION_GRID_SIZE = 7
MAX_BASELINE_SCANS = 32
BASELINE_SLICE_STRIDE = 8
BASELINE_IMAGE_SIZE = 32  # too coarse to preserve any burned-in text


class Heatmap(NamedTuple):
    """An image and its low-resolution saliency maps, each of which covers the whole image.

    Attributes:
        image: Grayscale in [0, 1], shape (height, width), at its original size.
        label: The class that is explained.
        heat: Each region's contribution to the class's log-odds, on a coarse square grid.
        levels: For MDA-BN, the map of each C block. These are not specific to a class.
        lung_mask: For a lung model, the lungs that it saw, as booleans with the image's shape.
    """

    image: np.ndarray
    label: str
    heat: np.ndarray
    levels: dict[str, np.ndarray]
    lung_mask: np.ndarray | None = None


def compute_baselines(extractor: Extractor, data: ScanDataset) -> dict[str, np.ndarray]:
    """Return each backbone's saliency baseline, averaged over evenly spaced scans of ``data``."""

    def compute_scan_baselines(scan: Scan) -> dict[str, np.ndarray]:
        slices = extractor.region.read_slices(scan, data.preprocessing)
        return {part.backbone.name: _compute_baseline(part, slices) for part in extractor.parts}

    rows = np.linspace(0, len(data) - 1, min(MAX_BASELINE_SCANS, len(data))).astype(int)
    hosts = distributed.assign_hosts(data.rows["path"].iloc[rows])
    local_data = data.subset(rows[hosts == distributed.get_process_index()])
    shard = list(
        map_items_with_progress(
            compute_scan_baselines, local_data.scans, "Preparing heat maps", local_data.has_volumes
        )
    )
    baselines = itertools.chain.from_iterable(distributed.gather_host_values(shard))
    return jax.tree.map(lambda *arrays: np.mean(arrays, axis=0), *baselines)


def compute_saliency(
    extractor: Extractor,
    baselines: dict[str, np.ndarray],
    score_features: ScoreFn,
    head_state: HeadState,
    region_slice: RegionSlice,
    class_index: int,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Compute the saliency map of one image.

    Args:
        extractor: The model's backbones.
        baselines: The result of ``compute_baselines``.
        score_features: The head's ``scores`` function.
        head_state: The head's fitted parameters.
        region_slice: The image, from the extractor's region.
        class_index: The class to explain.

    Returns:
        The sum of the backbones' maps, and MDA-BN's level maps. Each covers the whole image.
    """
    inputs = [region_slice.make_input(part.backbone)[None] for part in extractor.parts]
    features = [
        p.extract_single_image_features(batch)
        for p, batch in zip(extractor.parts, inputs, strict=True)
    ]
    feature_gradients = jax.device_get(
        _compute_feature_gradients(score_features, head_state, features, class_index)
    )
    total = np.zeros((HEATMAP_SIZE, HEATMAP_SIZE), np.float32)
    level_maps: dict[str, np.ndarray] = {}
    for index, part in enumerate(extractor.parts):
        resized = inputs[index][0]
        baseline = baselines[part.backbone.name]
        if part.backbone.recipe is None:
            blocks = [vector.repeat(1 + OCCLUSION_GRID_SIZE**2, axis=0) for vector in features]
            blocks[index], windows = _extract_occluded_features(part, baseline, resized)
            class_scores = score_features(head_state, np.hstack(blocks))
            log_odds = np.asarray(_compute_log_odds(class_scores, class_index))
            drops = (log_odds[0] - log_odds[1:]).reshape(OCCLUSION_GRID_SIZE, OCCLUSION_GRID_SIZE)
            heat = windows.T @ drops @ windows
            total += cv2.resize(heat, total.shape, interpolation=cv2.INTER_AREA)
        else:
            static_arguments = part.backbone.module, part.backbone.is_centered
            arrays = part.single_device_variables, baseline, resized, feature_gradients[index]
            heat, part_level_maps = jax.device_get(
                call_network(_compute_gradient_saliency, static_arguments, *arrays)
            )
            total += heat
            level_maps |= part_level_maps
    if region_slice.lung_mask is None:
        return total, level_maps
    restore = partial(restore_image_frame, FRAME_SIZE, mask=region_slice.lung_mask)
    weights = resize_image(region_slice.lung_mask, FRAME_SIZE)
    return jax.tree.map(lambda values: weights * np.asarray(restore(values)), (total, level_maps))


def _compute_baseline(part: Extractor, slices: list[RegionSlice]) -> np.ndarray:
    """Return the mean activation of one scan's slices or, for radiomics, their mean image."""
    if part.backbone.recipe is None:
        images = (
            s.image if s.lung_mask is None else s.make_input(part.backbone)[0] for s in slices
        )
        return np.mean([resize_image(image, BASELINE_IMAGE_SIZE) for image in images], axis=0)
    static_arguments = (part.backbone.module,)
    inputs = [
        region_slice.make_input(part.backbone) for region_slice in slices[::BASELINE_SLICE_STRIDE]
    ]
    activations = [
        call_network(_get_saliency_layer, static_arguments, part.single_device_variables, array)
        for array in inputs
    ]
    return np.mean(activations, axis=0)


@run_on_float64_device
@partial(jax.jit, static_argnums=0)
def _compute_feature_gradients(
    score_features: ScoreFn, head_state: HeadState, features: list[Array], class_index: int
) -> list[Array]:
    """Differentiate the class's log-odds with respect to each backbone's (1, width) features."""

    def compute_class_log_odds(parts: list[Array]) -> Array:
        return _compute_log_odds(score_features(head_state, jnp.hstack(parts)), class_index)[0]

    return jax.grad(compute_class_log_odds)(features)


def _compute_log_odds(class_scores: Array, class_index: int) -> Array:
    is_target = jnp.arange(class_scores.shape[1]) == class_index
    target_scores = (class_scores * is_target).sum(axis=1)
    other_scores = (class_scores * ~is_target).sum(axis=1)
    return jnp.log(target_scores + 1e-30) - jnp.log(other_scores + 1e-30)


@partial(jax.jit, static_argnums=0)
def _get_saliency_layer(module: nn.Module, variables: Variables, image: Array) -> Array:
    return compute_activations(module, variables, image[None])[SALIENCY_LAYER]


@partial(jax.jit, static_argnums=(0, 1))
def _compute_gradient_saliency(
    module: nn.Module,
    is_centered: bool,
    variables: Variables,
    baseline: Array,
    image: Array,
    feature_gradients: Array,
) -> tuple[Array, dict[str, Array]]:
    """Return one network's saliency map, and its level maps if it has any.

    Args:
        module: The network.
        is_centered: See ``Backbone.is_centered``.
        variables: The network's variables.
        baseline: The saliency layer's mean activation, shape (1, height, width, channels).
        image: Shape (size, size), or (2, size, size) with a lung mask.
        feature_gradients: The log-odds' gradient with respect to the features, (1, feature_count).
    """

    def compute_linearized_log_odds(perturbation: Array) -> tuple[Array, dict[str, Array]]:
        perturbed = variables | {"perturbations": {SALIENCY_LAYER: perturbation}}
        activations = compute_activations(module, perturbed, image[None])
        return (feature_gradients * activations["features"]).sum(), activations

    compute_gradient = jax.grad(compute_linearized_log_odds, has_aux=True)
    gradient, activations = compute_gradient(jnp.zeros_like(baseline))
    heat = (gradient * (activations[SALIENCY_LAYER] - baseline)).sum(axis=(0, 3))
    scale = HEATMAP_SIZE / len(heat)
    # Padded, strided layers center their first position on the image's corner, not inside a cell.
    shift = 0.0 if is_centered else -0.5
    heat = jax.image.scale_and_translate(
        heat / scale**2,
        shape=(HEATMAP_SIZE, HEATMAP_SIZE),
        spatial_dims=(0, 1),
        scale=jnp.full(2, scale),
        translation=jnp.full(2, shift * scale),
        method="linear",
    )
    level_names = [name for name in activations if name.startswith("level")]
    return heat, {name: activations[name][0, ..., 0] for name in level_names}


def _extract_occluded_features(
    part: Extractor, baseline: np.ndarray, array: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Occlude each window of a grid in turn, and extract the features.

    A window is blended into the baseline image plus the mirrored image's fine detail. A hard edge
    or an unnaturally smooth patch would itself change texture features.

    Args:
        part: The backbone.
        baseline: The mean training image, at a low resolution.
        array: The backbone's input: an image, or a lung crop and its mask.

    Returns:
        The features of the image and then of each occlusion, shape (1 + grid², feature_count), and
        the windows' blending weights along one axis, shape (grid, size).
    """
    image = array if array.ndim == 2 else array[0]
    coordinates = np.linspace(-1, OCCLUSION_GRID_SIZE, len(image), dtype=np.float32)
    distances = abs(coordinates - np.arange(OCCLUSION_GRID_SIZE, dtype=np.float32)[:, None])
    windows = np.clip(2 - 2 * distances, 0, 1)
    upsample = partial(cv2.resize, dsize=image.shape, interpolation=cv2.INTER_CUBIC)
    detail = image - upsample(resize_image(image, BASELINE_IMAGE_SIZE))
    change = upsample(baseline) + detail[:, ::-1] - image
    if array.ndim == 3:
        change = np.stack([change * array[1], np.zeros_like(change)])
    occluded = [array + np.outer(row, column) * change for row in windows for column in windows]
    return part.extract_batch_features(np.array([array, *occluded])), windows
