"""The foreground of a mask file, and its alignment with the scan."""

import cv2
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from pixel_files import (
    ITK_SUFFIXES,
    make_ct_volume,
    make_radiograph,
    write_analyze,
    write_volume,
)
from scan_files import apply_lung_window, write_dicom, write_series, write_slice

from covidjax import InputError, read_image
from covidjax.data.loading import load_inputs
from covidjax.imaging.decoding import open_stack
from covidjax.imaging.mask_writer import write_mask

VOLUME, LUNGS = make_ct_volume()
ORIGIN = np.array([-30, -40, 100])


def assert_foreground_equal(scan, mask, expected):
    np.testing.assert_array_equal(read_image(scan, mask=mask) > 0, expected)


@pytest.fixture(params=["nii.gz", "mhd", "series"])
def volume_file(request, tmp_path):
    if request.param != "series":
        return write_volume(tmp_path / f"scan.{request.param}", VOLUME, ORIGIN)
    for index, image in enumerate(VOLUME):  # stored prone
        position = ORIGIN + np.array([63, 63, -10 * index])
        write_slice(
            tmp_path / f"series/{index}",
            image[::-1, ::-1],
            ImagePositionPatient=position.tolist(),
            ImageOrientationPatient=[-1, 0, 0, 0, -1, 0],
            PixelSpacing=[1, 1],
        )
    return tmp_path / "series"


@pytest.fixture
def image_file(tmp_path):
    return write_slice(tmp_path / "scan.dcm", VOLUME[0])


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd"])
@pytest.mark.parametrize(
    ("voxels", "displacement", "steps"),
    [
        (LUNGS, (0, 0, 0), (1, 1, -10)),
        (LUNGS[:, 16:50, 8:56], (8, 16, 0), (1, 1, -10)),
        (LUNGS[::-1, :, ::-1], (63, 0, -70), (-1, 1, 10)),
        (np.roll(LUNGS, 5, axis=2), (-5, 0, 0), (1, 1, -10)),
        (LUNGS.repeat(3, 0).repeat(3, 2), (-1 / 3, 0, 10 / 3), (1 / 3, 1, -10 / 3)),
        (np.pad(LUNGS, [(20, 20), (0, 0), (0, 0)], "edge"), (0, 0, 200), (1, 1, -10)),
    ],
    ids=["equal", "cropped", "flipped", "shifted", "finer", "longer"],
)
def test_mask_is_aligned_by_position(volume_file, tmp_path, suffix, voxels, displacement, steps):
    mask = write_volume(tmp_path / f"mask.{suffix}", voxels, ORIGIN + displacement, steps)
    assert_foreground_equal(volume_file, mask, LUNGS)


def test_read_image_keeps_shape_and_values_inside_mask(volume_file, tmp_path):
    mask = write_volume(tmp_path / "mask.nii", LUNGS[2:5], ORIGIN - [0, 0, 20])
    expected = apply_lung_window(VOLUME) * LUNGS
    expected[:2] = expected[5:] = 0
    np.testing.assert_allclose(read_image(volume_file, mask=mask), expected, atol=1e-6)


@pytest.mark.parametrize("displacement", [(500, 0, 0), (0, 0, 40)])
def test_displaced_mask_is_rejected(volume_file, tmp_path, displacement):
    mask = write_volume(tmp_path / "mask.nii", LUNGS, ORIGIN + displacement)
    with pytest.raises(InputError, match="of its mask lies inside it"):
        read_image(volume_file, mask=mask)


def test_mask_without_origin_is_aligned_by_index(volume_file, tmp_path):
    assert_foreground_equal(volume_file, write_volume(tmp_path / "mask.nii", LUNGS), LUNGS)


@pytest.mark.parametrize("affine", [np.eye(4), None])
def test_mask_without_orientation_has_stored_order_of_scan(volume_file, tmp_path, affine):
    nibabel.Nifti1Image(np.uint8(LUNGS).T, affine).to_filename(tmp_path / "mask.nii")
    if volume_file.is_dir():
        with pytest.raises(InputError, match="its mask has no orientation"):
            read_image(volume_file, mask=tmp_path / "mask.nii")
    else:
        assert_foreground_equal(volume_file, tmp_path / "mask.nii", LUNGS)


def test_default_affine_of_finer_mask_is_not_a_position(tmp_path):
    scan = write_volume(tmp_path / "scan.nii", VOLUME, (100, 100, 20), steps=(4, 4, -10))
    voxels = np.uint8(LUNGS).repeat(2, 1).repeat(2, 2).T
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / "mask.nii")
    assert_foreground_equal(scan, tmp_path / "mask.nii", LUNGS)


def test_tilted_mask_is_resampled_across_slices(tmp_path):
    scan = write_volume(tmp_path / "scan.nii", VOLUME, ORIGIN)
    affine = nibabel.load(scan).affine
    affine[2, 1] = -10  # each row lies one slice further down
    affine[2, 3] += 640
    voxels = np.zeros((72, 64, 64), np.uint8)
    for row in range(64):
        voxels[64 - row : 72 - row, row] = LUNGS[:, row]
    nibabel.Nifti1Image(voxels.T, affine).to_filename(tmp_path / "mask.nii")
    assert_foreground_equal(scan, tmp_path / "mask.nii", LUNGS)


def test_mask_follows_unevenly_spaced_slices(tmp_path):
    indices = [0, 1, 2, 3, 4, 6, 7]
    for index in indices:
        write_slice(tmp_path / f"series/{index}", VOLUME[index], -5 * index)
    voxels = LUNGS.copy()
    voxels[5:7, 35:] = False
    mask = write_volume(tmp_path / "mask.nii", voxels, steps=(1, 1, -5))
    assert_foreground_equal(tmp_path / "series", mask, voxels[indices])


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (LUNGS[:5], "8 slices, but its mask has 5"),
        (LUNGS[:, 10:50], "64 × 64 pixels, but its mask has 40 × 64"),
        (0 * LUNGS, "is empty"),
    ],
)
def test_mask_without_position_needs_shape_of_scan(volume_file, tmp_path, voxels, message):
    np.save(tmp_path / "mask.npy", voxels)
    with pytest.raises(InputError, match=message):
        read_image(volume_file, mask=tmp_path / "mask.npy")


@pytest.mark.parametrize(
    "name", ["gray.png", "color.png", "palette.png", "a.tif", "bool.tif", "a.dcm", "many.npy"]
)
def test_every_nonzero_label_is_foreground(image_file, tmp_path, name):
    labels = LUNGS[0] * np.where(np.arange(64) < 32, 1, 2).astype(np.uint8)
    labels[32:35, 18:21] = 255
    file = tmp_path / name
    if name == "gray.png":
        cv2.imwrite(file, labels.repeat(2, 0).repeat(2, 1))
    elif name == "color.png":
        cv2.imwrite(file, np.dstack([labels, 0 * labels, 0 * labels]))
    elif name == "palette.png":
        image = Image.fromarray(labels)
        image.putpalette([channel for index in range(256) for channel in (0, 0, index)])
        image.save(file)
    elif name == "a.dcm":
        write_dicom(file, labels, WindowCenter=128, WindowWidth=256)
    elif name == "many.npy":
        np.save(file, labels * (1 + np.arange(64)[:, None] // 4))
    else:
        tifffile.imwrite(file, LUNGS[0] if name == "bool.tif" else labels)
    assert_foreground_equal(image_file, file, LUNGS[0])


@pytest.mark.parametrize("name", ["a.jpg", "recompressed.png", "probabilities.tif"])
def test_artifacts_and_low_probabilities_are_background(image_file, tmp_path, name):
    _, content = cv2.imencode(".jpg", 255 * np.uint8(LUNGS[0]))
    (tmp_path / "a.jpg").write_bytes(content.tobytes())
    cv2.imwrite(tmp_path / "recompressed.png", cv2.imdecode(content, cv2.IMREAD_GRAYSCALE))
    probabilities = np.where(LUNGS[0], 0.98, 0.02)
    probabilities[0] = 0
    tifffile.imwrite(tmp_path / "probabilities.tif", probabilities)
    assert_foreground_equal(image_file, tmp_path / name, LUNGS[0])


def write_scan_mask(path, mask, directory):
    [scan] = load_inputs(path).scans
    return directory / write_mask(mask, scan, open_stack(scan.files), directory, "mask")


@pytest.mark.parametrize("kind", [*ITK_SUFFIXES, "hdr", "analyze", "meter", "npy", "tif", "series"])
def test_written_volume_mask_aligns_when_read(tmp_path, kind):
    path = tmp_path / f"scan.{kind}"
    if kind == "analyze":
        path = write_analyze(tmp_path / "scan.hdr", VOLUME)
    elif kind == "meter":
        path = write_volume(tmp_path / "scan.nii", VOLUME, steps=(1e-3, 1e-3, -0.01), unit=kind)
    elif kind == "npy":
        np.save(path, VOLUME)
    elif kind == "tif":
        tifffile.imwrite(path, VOLUME)
    elif kind == "series":
        path = write_series(tmp_path / "series", VOLUME, PixelSpacing=[0.7, 0.8])
    else:
        write_volume(path, VOLUME[::-1, ::-1], ORIGIN, steps=(0.7, -0.7, 2))
    assert_foreground_equal(path, write_scan_mask(path, LUNGS, tmp_path), LUNGS)


def test_mask_of_reoriented_radiograph_is_on_stored_pixels(tmp_path):
    upright = make_radiograph()[:, :100]
    path = write_dicom(tmp_path / "a.dcm", np.rot90(upright), PatientOrientation=["F", "R"])
    file = write_scan_mask(path, (upright == 2800)[None], tmp_path)
    np.testing.assert_array_equal(np.asarray(Image.open(file)) > 0, np.rot90(upright) == 2800)
    assert_foreground_equal(path, file, upright == 2800)
