"""Files in a directory tree that are not scans: segmentations, copies, viewers and outputs."""

import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from dataset_files import create_empty_files
from scan_files import CT_VOLUME, RADIOGRAPH, write_dicom, write_nifti

from covidjax import InputError, evaluate, load_dataset, write_phantoms, write_report
from covidjax.cli.commands import MASK_OUTPUT_KIND
from covidjax.cli.prediction_outputs import HEATMAP_OUTPUT_KIND
from covidjax.data.exports.directory_walk import list_directory
from covidjax.data.loading import load_inputs
from covidjax.data.sources.class_directories import index_class_directories
from covidjax.data.validation import check_scans
from covidjax.storage.atomic_write import write_directory_atomically

SPLIT_PATHS = [
    f"{split}/{label}/{index}.png"
    for split in ("train", "test")
    for label in ("NORMAL", "PNEUMONIA")
    for index in range(3)
]


def write_pngs(directory, paths, seed=0):
    rng = np.random.default_rng(seed)
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(directory / path, rng.integers(256, size=(8, 8), dtype=np.uint8))


def list_paths(directory):
    return [image.as_posix() for image in list_directory(directory).images]


@pytest.mark.parametrize(
    ("scan", "segmentation"),
    [
        ("volume-0_ct.nii.gz", "volume-0_seg.nii.gz"),
        ("volume-0.nii", "segmentation-0.nii"),
        ("imaging.nii.gz", "segmentation.nii.gz"),
        ("case1.nii", "case1_LungMask_reader2.nii.gz"),
        ("case1_ct.nii", "case1_lung.nii"),
        ("case1.nii", "case1_totalseg.nii"),
        ("scans/case1.nii", "other/unrelated_label.nii"),
        ("imagesTr/case1.nii", "labelsTr/case1.nii"),
        ("subset0/1.nii", "seg-lungs/1.nii"),
        ("ct/1.nii", "gt/1.nii"),
        ("ct.nii.gz", "segmentations/heart.nii.gz"),
    ],
)
def test_segmentation_is_not_a_case(tmp_path, scan, segmentation):
    write_nifti(tmp_path / scan, CT_VOLUME)
    write_nifti(tmp_path / segmentation, CT_VOLUME > -500)
    dataset = load_inputs(tmp_path)
    assert dataset.files == [tmp_path / scan]
    assert "segmentation" in dataset.notes[0]


def test_scans_with_names_like_segmentations_are_cases(tmp_path):
    volumes = ["case1.nii", "case1_lung.nii", "case2_label1.nii"]
    for name in volumes:
        write_nifti(tmp_path / name, CT_VOLUME)
    images = ["p1.png", "p10_label_covid.png", "p1_lung.png"]
    write_pngs(tmp_path, images)
    assert list_paths(tmp_path) == volumes + images


@pytest.mark.parametrize(
    "paths",
    [["1.png", "1_label_covid.png"], ["1_roi.png", "scan.png"], ["GT/1.png", "JS/1.png"]],
    ids=str,
)
def test_pixels_decide_for_name_that_only_resembles_a_segmentation(tmp_path, paths):
    write_pngs(tmp_path, paths)
    assert list_paths(tmp_path) == paths


def test_lossy_mask_with_ambiguous_name_is_not_a_case(tmp_path):
    write_pngs(tmp_path, ["1.png"])
    mask = cv2.circle(np.zeros((128, 128), np.uint8), (60, 60), 40, 255, -1, cv2.LINE_AA)
    cv2.imwrite(tmp_path / "1_mask_reader2.jpg", mask)
    assert list_paths(tmp_path) == ["1.png"]


def test_arrays_of_labels_and_features_are_not_cases(tmp_path):
    write_pngs(tmp_path, ["a/1.png", "b/2.png"])
    arrays = {"a/1": np.ones((1, 512)), "b/3": RADIOGRAPH, "features": np.full((20, 512), -0.5)}
    for name, array in (arrays | {"labels": np.array(["a", "b"], object)}).items():
        np.save(tmp_path / name, array)
    dataset = load_dataset(tmp_path)
    assert dataset.rows["path"].tolist() == ["a/1.png", "b/2.png", "b/3.npy"]
    assert dataset.notes == (
        "Left out 1 file, as an array in no class: features.npy.",
        "Left out 2 files, as not a scan: a/1.npy, labels.npy.",
    )


def test_archive_in_directory_or_manifest_is_reported_with_remedy(tmp_path):
    write_pngs(tmp_path, ["a/1.png"])
    shutil.make_archive(tmp_path / "b", "zip", tmp_path / "a")
    assert "unpack it" in load_inputs(tmp_path).notes[0]
    _, errors = check_scans(load_inputs(pd.DataFrame({"path": [str(tmp_path / "b.zip")]})))
    assert "zip archive; unpack it" in errors[0]


def test_data_file_of_a_header_is_neither_dicom_nor_reported(tmp_path):
    write_nifti(tmp_path / "a.nii", CT_VOLUME)  # stands for a header in any volume format
    (tmp_path / "a.raw").write_bytes(np.int16([2, 0] * 100).tobytes())  # starts like DICOM
    listing = list_directory(tmp_path)
    assert ([image.name for image in listing.images], listing.exclusions) == (["a.nii"], [])


@pytest.mark.parametrize("nested_name", ["chest_xray", "archive"])
def test_nested_copy_is_not_a_class(tmp_path, nested_name):
    root = tmp_path / "chest_xray"
    write_pngs(root, SPLIT_PATHS)
    write_pngs(root / nested_name, SPLIT_PATHS)
    dataset = load_dataset(root)
    assert sorted(dataset.rows["path"]) == sorted(SPLIT_PATHS)
    assert dataset.notes[0].startswith("Left out 12 files, as a nested copy")


def test_nested_directory_with_different_files_is_an_error(tmp_path):
    write_pngs(tmp_path / "data", SPLIT_PATHS)
    write_pngs(tmp_path / "data/data", SPLIT_PATHS, seed=1)
    with pytest.raises(InputError, match="nested copy"):
        load_dataset(tmp_path / "data")


def test_equal_names_with_different_content_are_not_copies(tmp_path):
    write_pngs(tmp_path, paths := ["a/1.png", "a/a/1.png", "a/p/1.png"])
    assert list_paths(tmp_path) == paths


def test_unlabeled_directory_needs_no_class_layout(tmp_path):
    create_empty_files(tmp_path, "1.png", "a/2.png")
    rows, _ = index_class_directories(tmp_path, labelled=False)
    assert rows.to_dict("list") == {"path": ["1.png", "a/2.png"]}


def test_viewer_files_of_patient_cd_are_not_cases(tmp_path):
    disc = tmp_path / "a/disc"
    write_dicom(disc / "DICOM/IM1", RADIOGRAPH)
    create_empty_files(disc, "DICOMDIR", "logo.bmp", "IHE_PDI/IM1.jpg", "bin/skin/icon.png")
    create_empty_files(tmp_path, "a/tool/run.exe", "a/tool/splash.png", "a/reviewer/1.png")
    assert list_paths(tmp_path) == ["a/disc/DICOM/IM1", "a/reviewer/1.png"]
    assert len(load_dataset(disc, labelled=False)) == 1

    shutil.rmtree(disc)  # without DICOM files, a program is no viewer
    assert list_paths(tmp_path) == ["a/reviewer/1.png", "a/tool/splash.png"]


@pytest.mark.parametrize("kind", [HEATMAP_OUTPUT_KIND, MASK_OUTPUT_KIND, "demo"])
def test_output_directories_are_not_cases_but_phantoms_are(tmp_path, kind):
    phantom_count = len(load_dataset(write_phantoms(tmp_path / "phantoms", 2, size=16)))
    with write_directory_atomically(tmp_path / "out", kind) as staging_directory:
        write_pngs(staging_directory, ["0001-a.png", "0002-b.png"])
    dataset = load_inputs(tmp_path)
    assert len(dataset) == phantom_count
    assert dataset.notes[0].startswith("Left out 2 files, as an output of covidjax")


def test_report_inside_class_directories_is_not_a_class(tmp_path, write_table):
    write_pngs(tmp_path / "scans", ["COVID/1.png", "normal/1.png"])
    write_report(evaluate(write_table(), head="ridge", folds=2), tmp_path / "scans/report")
    assert list((tmp_path / "scans/report").rglob("*.png"))
    assert load_dataset(tmp_path / "scans").classes == ["COVID", "normal"]
