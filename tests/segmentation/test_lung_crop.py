"""Boxes, and the lung region as a backbone's input."""

import jax
import numpy as np
import pytest

from covidjax.backbones import BACKBONES
from covidjax.backbones.initialization import initialize_variables
from covidjax.backbones.region_pooling import pool_mean_and_std
from covidjax.features.network import extract_features
from covidjax.segmentation import boxes
from covidjax.segmentation.lung_crop import crop_to_lungs

IMAGE = np.random.default_rng(0).random((64, 64), np.float32)
MASK = np.pad(np.ones((32, 16), np.float32), ((8, 24), (40, 8)))


def test_content_box_excludes_bars_inside_a_frame():
    image = np.pad(np.pad(IMAGE[:56, :40], ((0, 0), (10, 6))), 4, constant_values=1)
    assert (64 * boxes.find_content_box(image)).tolist() == [[4, 14], [60, 54]]
    assert boxes.find_content_box(np.ones((64, 64))).tolist() == [[0, 0], [1, 1]]


def test_crop_and_paste_match_slicing():
    box = np.array([[8, 24], [40, 56]], np.float32) / 64
    crop = boxes.crop_box(IMAGE, box, 32)
    np.testing.assert_allclose(crop, IMAGE[8:40, 24:56], atol=1e-5)
    expected = np.pad(IMAGE[8:40, 24:56], ((8, 24), (24, 8)))
    np.testing.assert_allclose(boxes.paste_box(crop, box, 64), expected, atol=1e-5)


def test_crop_contains_the_standardized_lungs_and_nothing_else():
    pixels, weights = np.asarray(crop_to_lungs(48, IMAGE, MASK))
    assert weights.mean() > 0.7
    assert max(weights[[0, -1]].max(), weights[:, [0, -1]].max()) < 0.1
    lungs = pixels[weights > 0.99]
    assert (lungs.mean(), lungs.std()) == pytest.approx((0.5, 0.25), abs=0.02)
    modified = np.where(MASK, 0.2 + 0.5 * IMAGE, 1)
    np.testing.assert_allclose(crop_to_lungs(48, modified, MASK)[0], pixels, atol=1e-4)


def test_pooling_matches_numpy_on_the_selected_positions():
    feature_maps = np.random.default_rng(0).normal(size=(1, 64, 64, 3)).astype(np.float32)
    mean, std = pool_mean_and_std(feature_maps, MASK[None])
    selected = feature_maps[0][MASK > 0]
    np.testing.assert_allclose([mean[0], std[0]], [selected.mean(0), selected.std(0)], atol=1e-4)


def test_transformer_ignores_patches_outside_the_mask():
    module = BACKBONES["dinov2"].module.clone(width=8, depth=2, head_count=2, patch_size=4)
    variables = initialize_variables(module, 64, seed=0)
    modified = IMAGE.copy()
    modified[:, :32] = 1
    images = np.array([IMAGE, modified])
    extract = jax.jit(extract_features, static_argnums=0)
    masked = extract(module, variables, np.stack([images, [MASK, MASK]], axis=1))
    np.testing.assert_allclose(masked[0], masked[1], atol=1e-3)
    assert np.ptp(extract(module, variables, images), axis=0).max() > 0.1
