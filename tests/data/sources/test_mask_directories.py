"""Masks in a directory beside ``images``."""

import numpy as np
import pytest
from scan_files import write_series

import covidjax
from covidjax.data.loading import load_inputs


def load_masks(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    rows = covidjax.load_dataset(directory).rows
    return dict(zip(rows["path"], rows.get("mask", [""] * len(rows)), strict=True))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a/images/1.png", "a/masks/1.png"),
        ("a/Images/1.2.jpg", "a/Lung Masks/1.2.PNG"),
        ("a/images/p/1.nii.gz", "a/masks/p/1_mask.nii"),
    ],
)
def test_mask_is_matched_by_name(tmp_path, image, mask):
    assert load_masks(tmp_path, [image, mask]) == {image: mask}


def test_infection_masks_are_not_lung_masks(tmp_path):
    masks = load_masks(tmp_path, ["a/images/1.png", "a/infection masks/1.png", "b/images/1.png"])
    assert set(masks.values()) == {""}


def test_incomplete_masks_apply_to_predictions_but_not_to_labeled_data(tmp_path, monkeypatch):
    masks = load_masks(tmp_path, ["a/images/1.png", "a/masks/1.png", "b/images/1.png"])
    assert set(masks.values()) == {""}
    assert "Only 1 of 2 scans" in covidjax.load_dataset(tmp_path).notes[0]
    monkeypatch.chdir(tmp_path / "a/images")
    scans = load_inputs(["1.png", tmp_path / "b/images/1.png"]).scans
    assert [scan.mask and scan.mask.resolve() for scan in scans] == [
        tmp_path / "a/masks/1.png",
        None,
    ]


def test_series_takes_the_mask_named_like_its_directory(tmp_path):
    write_series(tmp_path / "a/images/1.2", np.zeros((3, 8, 8)))
    masks = load_masks(tmp_path, ["a/masks/1.2.nii.gz", "a/masks/1.2/IM0.png"])
    assert masks == {"a/images/1.2": "a/masks/1.2.nii.gz"}
