"""Datasets with one subdirectory per class."""

import pytest
from dataset_files import create_empty_files

from covidjax import InputError, load_dataset


def test_index_skips_non_scan_files_and_symlink_cycles(tmp_path):
    ignored_paths = [
        "a/._1.png",
        ".hidden/1.png",
        "__MACOSX/a/1.png",
        "a/notes.txt",
        "b/masks/2.png",
    ]
    create_empty_files(tmp_path, "a/1.PNG", "b/images/2.png", *ignored_paths)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    rows = load_dataset(tmp_path).rows
    assert rows.to_dict("list") == {"path": ["a/1.PNG", "b/images/2.png"], "label": ["a", "b"]}


def test_index_skips_masks_and_cross_class_symlinks(tmp_path):
    create_empty_files(
        tmp_path, "a/1.png", "a/1_mask.png", "a/lung_masks/1.png", "b/p/face_mask.png"
    )
    (tmp_path / "a/p").symlink_to(tmp_path / "b/p")
    dataset = load_dataset(tmp_path)
    assert dataset.rows["path"].tolist() == ["a/1.png", "b/p/face_mask.png"]
    assert dataset.notes == (
        "Left out 1 directory, as a link to another part of the tree: a/p.",
        "Left out 1 file, as a segmentation: a/1_mask.png.",
        "Left out 1 directory, as segmentations: a/lung_masks.",
    )


def test_directory_names_define_splits_and_patients(tmp_path):
    paths = ["Train/a/p1/1.png", "Train/a/p1/day2/2.png", "test/A/p2/3.png", "valid/a/p3/4.png"]
    create_empty_files(tmp_path, *paths)
    rows = load_dataset(tmp_path).rows
    assert rows["split"].tolist() == ["train", "train", "test", "val"]
    assert rows["patient"].tolist() == ["p1", "p1", "p2", "p3"]
    assert set(rows["label"]) == {"a"}
    assert load_dataset(tmp_path).notes == (
        "Subdirectories are treated as patients (3): p1, p2, p3.",
    )


@pytest.mark.parametrize("template", ["{split}_set/{label}/1.png", "{label}/{split}/1.png"])
def test_split_and_class_directories_nest_in_either_order(tmp_path, template):
    train_path = template.format(split="train", label="a")
    test_path = template.format(split="test", label="b")
    create_empty_files(tmp_path, train_path, test_path)
    rows = load_dataset(tmp_path).rows.sort_values("label")
    expected = {"split": ["train", "test"], "label": ["a", "b"]}
    assert rows.drop(columns="path").to_dict("list") == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["notes.txt"], "no PNG"),
        (["a/1.png", "2.png"], "no class directory: 2.png"),
        (["xray/COVID/1.png", "xray/normal/2.png"], "one level too deep"),
        (["train/a/1.png", "b/2.png"], "mixes split directories"),
    ],
)
def test_invalid_layout_error_reports_cause(tmp_path, paths, message):
    create_empty_files(tmp_path, *paths)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)
