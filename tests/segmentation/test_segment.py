"""The shipped lung segmenter. The phantoms have a seed that it was not trained on."""

from importlib import resources

import cv2
import jax
import nibabel
import numpy as np
import pandas as pd
import pytest
from scan_files import write_dicom, write_nifti, write_series
from sklearn.datasets import load_sample_image
from sklearn.metrics import f1_score

import covidjax
from covidjax.data.sources.phantoms import make_phantom
from covidjax.segmentation import segmenter


def make_test_phantom(modality="xray", patient=0, size=128):
    return make_phantom(99, patient, 0, is_diseased=True, modality=modality, size=size)


def compute_dice(actual, expected):
    return f1_score(expected.ravel(), actual.ravel())


def to_hounsfield(image):
    return 1500 * image - 1350


@pytest.mark.parametrize("modality", ["xray", "ct"])
@pytest.mark.parametrize("size", [64, 300])
def test_phantom_mask_matches_ground_truth(modality, size):
    for patient in range(4):
        phantom = make_test_phantom(modality, patient, size)
        mask = covidjax.segment_lungs(phantom.image)
        assert (mask.dtype, mask.shape) == (bool, phantom.image.shape)
        assert compute_dice(mask, phantom.lung_mask) > 0.95


def test_mask_includes_most_of_pleural_consolidation():
    phantom = make_test_phantom("ct")
    rows, columns = np.indices(phantom.image.shape)
    pleura_column = np.flatnonzero(phantom.lung_mask[76])[0]
    is_lesion = phantom.lung_mask & (np.hypot(rows - 76, columns - pleura_column) < 12)
    mask = covidjax.segment_lungs(np.where(is_lesion, 0.68, phantom.image))
    assert mask[is_lesion].mean() > 0.8


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: np.rint(255 * image).astype(np.uint8),
        lambda image: (4095 * image).astype(np.uint16).tolist(),
        lambda image: 2048 * image - 1024,
        lambda image: np.dstack([image] * 3),
        lambda image: image[..., None],
        lambda image: np.where(image > 0.02, to_hounsfield(image), -3024),
    ],
    ids=["uint8", "list", "signed", "rgb", "one channel", "hounsfield"],
)
def test_array_encodings_give_same_mask(convert):
    image = make_test_phantom("ct").image
    actual = covidjax.segment_lungs(convert(image))
    assert compute_dice(actual, covidjax.segment_lungs(image)) > 0.99


def test_volume_mask_matches_masks_of_its_slices():
    volume = np.array([make_test_phantom("ct", patient).image[8:] for patient in range(9)])
    original = volume.copy()
    actual = covidjax.segment_lungs(volume)
    assert compute_dice(actual, np.array([covidjax.segment_lungs(s) for s in volume])) > 0.999
    np.testing.assert_array_equal(volume, original)


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg", "blank"])
def test_image_without_lungs_gives_empty_mask(name):
    image = np.zeros((50, 70)) if name == "blank" else load_sample_image(name)
    assert not covidjax.segment_lungs(image).any()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros(5), r"got float64 of shape \(5,\)"),
        (np.zeros((0, 5)), r"shape \(0, 5\)"),
        (np.zeros((32, 32, 9)), "slices last"),
        ([np.zeros((9, 9)), np.zeros((8, 9))], "slices of one size"),
        (["a.png"], "must be a path, or a nonempty numeric array"),
        (np.full((9, 9), np.nan), "must be finite"),
        ("missing.png", "missing.png"),
    ],
)
def test_invalid_image_is_rejected(image, message):
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.segment_lungs(image)


def test_weights_file_is_under_three_megabytes():
    file = resources.files("covidjax.segmentation") / segmenter.WEIGHTS_FILE
    assert len(file.read_bytes()) < 3e6


def test_plain_implementation_matches_cpu_implementation():
    arguments = segmenter.load_pretrained_variables(), make_test_phantom().image[None]
    expected = segmenter.compute_lung_logits(*arguments)
    with covidjax.use_implementation("plain"):
        np.testing.assert_allclose(segmenter.compute_lung_logits(*arguments), expected, atol=1e-3)
    exported = jax.export.export(segmenter.compute_lung_logits, platforms=["cuda", "tpu"])
    assert exported(*arguments).out_avals[0].shape == expected.shape


def test_command_writes_masks_and_reports_errors(run_module, tmp_path):
    inputs = tmp_path / "in"
    slices = [make_test_phantom("ct", patient) for patient in range(3)]
    volume = to_hounsfield(np.array([phantom.image for phantom in slices]))
    write_series(inputs / "a", volume)
    write_nifti(inputs / "b.nii.gz", volume, axis_order=(2, 1, 0))
    radiograph = make_test_phantom()
    write_dicom(inputs / "c.dcm", np.uint16(4000 * (1 - radiograph.image)), "MONOCHROME1")
    cv2.imwrite(inputs / "d.png", np.zeros((40, 40), np.uint8))
    (inputs / "e.png").write_bytes(b"not an image")

    result = run_module("covidjax", "segment", inputs, "--out", tmp_path / "out", check=False)
    assert result.returncode == 1
    assert "2 of 5 inputs have no mask" in result.stderr
    table = pd.read_csv(tmp_path / "out/masks.csv", keep_default_na=False)
    assert list(table["mask"]) == ["0001-a.nii.gz", "0002-b.nii.gz", "0003-c.png", "", ""]
    assert table["error"][3] == "no lungs were found"
    assert table["error"][4].startswith("not a PNG")
    expected = np.array([phantom.lung_mask for phantom in slices]).T
    for name in table["mask"][:2]:
        assert compute_dice(nibabel.load(tmp_path / "out" / name).get_fdata() > 0, expected) > 0.95
    mask = cv2.imread(tmp_path / "out/0003-c.png", cv2.IMREAD_GRAYSCALE)
    assert compute_dice(mask > 0, radiograph.lung_mask) > 0.95


@pytest.mark.parametrize(("source", "min_dice"), [("cohen", 0.94), ("medseg", 0.94)])
def test_real_test_rows_match_reference_masks(real_data_root, source, min_dice):
    root = real_data_root / "data/lung-masks"
    rows = pd.read_csv(root / "manifest.csv").query("split == 'test' and source == @source")[:40]
    scores = [
        compute_dice(covidjax.segment_lungs(root / path), covidjax.read_image(root / mask) > 0.5)
        for path, mask in zip(rows["path"], rows["mask"], strict=True)
    ]
    assert np.mean(scores) > min_dice
