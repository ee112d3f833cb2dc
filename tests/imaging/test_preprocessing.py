"""The preprocessing steps, against NumPy forms of their definitions."""

import cv2
import numpy as np
import pytest
import tifffile

from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.preprocessing_steps import (
    ApplyMask,
    LazySlices,
    NormalizeIntensity,
    OccludeCenter,
    SelectChestSlices,
    SubsampleSlices,
)
from covidjax.imaging.readers.stack import Stack
from covidjax.imaging.scan import Scan

PIXELS = np.random.default_rng(0).integers(50, 200, (16, 24), np.uint8)


@pytest.fixture
def image_file(tmp_path):
    cv2.imwrite(tmp_path / "image.png", PIXELS)
    return tmp_path / "image.png"


def normalize_reference(is_included):
    low, high = PIXELS[is_included].min(), PIXELS[is_included].max()
    return np.where(is_included, (PIXELS.astype(float) - low) / (high - low), 0)


def test_with_step_inserts_in_order_and_replaces_same_type():
    actual = Preprocessing().with_step(OccludeCenter()).with_step(SubsampleSlices(3))
    assert actual.with_masking(True).steps == (
        SelectChestSlices(),
        ApplyMask(),
        SubsampleSlices(3),
        OccludeCenter(),
        NormalizeIntensity(),
    )


def test_mask_step_normalizes_by_foreground_only(image_file, tmp_path):
    mask = np.zeros(PIXELS.shape, np.uint8)
    mask[4:7, 5:9] = 1
    cv2.imwrite(tmp_path / "mask.png", mask)
    scan = Scan(image_file, mask=tmp_path / "mask.png")
    [actual] = read_slices(scan, Preprocessing().with_masking(True)).images
    np.testing.assert_allclose(actual, normalize_reference(mask == 1), atol=1e-6)


def test_occlusion_step_keeps_outer_eighth(image_file):
    is_border = np.ones(PIXELS.shape, bool)
    is_border[2:14, 3:21] = False
    [actual] = read_slices(Scan(image_file), Preprocessing().with_step(OccludeCenter())).images
    np.testing.assert_allclose(actual, normalize_reference(is_border), atol=1e-6)


def test_subsampling_follows_mask_selection(tmp_path):
    masks = np.zeros((20, *PIXELS.shape), np.uint8)
    masks[5:16] = 1
    tifffile.imwrite(tmp_path / "volume.tif", np.stack([PIXELS] * 20))
    tifffile.imwrite(tmp_path / "mask.tif", masks)
    scan = Scan(tmp_path / "volume.tif", mask=tmp_path / "mask.tif")
    preprocessing = Preprocessing().with_step(SubsampleSlices(3)).with_masking(True)
    assert read_slices(scan, preprocessing).slice_indices.tolist() == [5, 10, 15]


def test_dropped_slices_are_never_decoded(image_file):
    decoded_indices = []

    def read_slice(index):
        decoded_indices.append(index)
        return PIXELS.astype(np.float32)

    slices = LazySlices(Scan(image_file), Stack(9, read_slice, "test"), np.arange(9), read_slice)
    for step in Preprocessing().with_step(SubsampleSlices(3)).with_step(OccludeCenter()).steps:
        slices = step.transform_slices(slices)
    assert decoded_indices == [0, 4, 8]
