"""A written mask marks the same places in the patient as the pixels that it was made from."""

import itertools

import cv2
import nibabel
import numpy as np
import pytest
import tifffile
from scan_files import write_nifti, write_series, write_slice

from covidjax.data.loading import load_inputs
from covidjax.imaging.decoding import open_stack
from covidjax.imaging.mask_writer import write_mask

VOLUME = np.random.default_rng(0).choice([-900, 40], (4, 6, 8))


def write_air_mask(path, directory, threshold=-500):
    """Write the mask of the scan's dark voxels, and check that it reads back in the same order."""
    [scan] = load_inputs(path).scans
    stack = open_stack(scan.files)
    mask = np.array([stack.read_slice(index) < threshold for index in range(stack.slice_count)])
    file = directory / write_mask(mask, scan, stack, directory, "mask")
    stored = open_stack((file,))
    actual = [stored.read_slice(index) > 0 for index in range(stored.slice_count)]
    np.testing.assert_array_equal(actual, mask)
    return file


@pytest.mark.parametrize("axis_order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flip_mask", [(False, False, False), (True, False, False), (0, 1, 1)])
def test_nifti_mask_has_source_grid(tmp_path, axis_order, flip_mask):
    path = write_nifti(tmp_path / "a.nii", VOLUME, axis_order=axis_order, flip_mask=flip_mask)
    source, mask = nibabel.load(path), nibabel.load(write_air_mask(path, tmp_path))
    np.testing.assert_array_equal(mask.get_fdata(), source.get_fdata() < -500)
    np.testing.assert_array_equal(mask.affine, source.affine)


@pytest.mark.parametrize(
    "cosines", [[1, 0, 0, 0, 1, 0], [-1, 0, 0, 0, -1, 0], [0, 1, 0, -1, 0, 0], [0, -1, 0, 1, 0, 0]]
)
def test_series_mask_follows_dicom_position_equation(tmp_path, cosines):
    row_spacing, column_spacing = 0.5, 2.0
    tags = {"ImageOrientationPatient": cosines, "PixelSpacing": [row_spacing, column_spacing]}
    path = write_series(tmp_path / "series", VOLUME, spacing_mm=5.0, **tags)
    mask = nibabel.load(write_air_mask(path, tmp_path))
    actual = nibabel.affines.apply_affine(mask.affine, np.argwhere(mask.get_fdata())) * [-1, -1, 1]
    # Part 3, equation C.7.6.2.1-1 of the DICOM standard.
    expected = [
        np.array([0, 0, -5.0 * index])
        + np.array(cosines[:3]) * column_spacing * column
        + np.array(cosines[3:]) * row_spacing * row
        for index, row, column in np.argwhere(VOLUME < -500)
    ]
    assert sorted(map(tuple, actual)) == sorted(map(tuple, expected))


@pytest.mark.parametrize(
    ("z_positions", "spacing"),
    [([0, 5, 10, 60], [1, 1]), ([0, 5, 10, 15], [0, 0]), ([0, 5, 10, 15], 2)],
)
def test_invalid_series_geometry_gives_index_aligned_mask(tmp_path, caplog, z_positions, spacing):
    for index, z_position in enumerate(z_positions):
        write_slice(tmp_path / f"series/{index}", VOLUME[index], z_position, PixelSpacing=spacing)
    mask = nibabel.load(write_air_mask(tmp_path / "series", tmp_path))
    assert mask.header.get_zooms() == (1, 1, 1)
    assert "aligns only by voxel index" in caplog.text


def test_volume_without_geometry_gets_nifti_mask(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.int16(VOLUME), photometric="minisblack")
    assert write_air_mask(tmp_path / "a.tif", tmp_path).name == "mask.nii.gz"


def test_image_gets_png_mask(tmp_path):
    pixels = np.uint8(VOLUME[0] > 0) * 200
    cv2.imwrite(tmp_path / "a.png", pixels)
    file = write_air_mask(tmp_path / "a.png", tmp_path, threshold=100)
    np.testing.assert_array_equal(cv2.imread(file, cv2.IMREAD_UNCHANGED), 255 * (pixels == 0))
