"""Resolution of names and ids to files, and selection of a directory's sheet."""

import os
import random
from pathlib import Path

import pandas as pd
import pytest
from dataset_files import create_empty_files, load_csv_text

from covidjax import InputError, load_dataset
from covidjax.data.dataset import FeatureTable

DIRECTORY_NAMES = ["images", "batch 1", "é", "v1.0", "x"]


def list_files(data):
    return [Path(os.path.normpath(file)) for file in data.files]


@pytest.mark.parametrize("seed", range(40))
def test_any_spelling_of_a_path_resolves_to_its_file(tmp_path, seed):
    rng = random.Random(seed)
    root = tmp_path / "download"
    is_sheet_elsewhere = rng.random() < 0.3
    files, names = [], []
    for index in range(20):
        directories = rng.choices(DIRECTORY_NAMES, k=rng.randrange(4))
        stem = rng.choice(["{}", "1.2.840.{}", "Scan ({})", "né_{}"]).format(index)
        name = stem + rng.choice([".png", ".JPG", ".nii.gz"])
        files.append(root.joinpath(*directories, name))
        decoys = [f"masks/{name}", f".cache/{name}", f"{stem}.json", f"a{name}"]
        create_empty_files(root, files[-1], *decoys)
        prefix = rng.choice(
            [
                directories,
                directories[rng.randrange(4) :],
                ["download", *directories],
                ["C:", "old", *directories],
                [str(root), *directories],
            ]
        )
        spelling = rng.choice([name, stem, name.upper()])
        names.append(rng.choice("/\\").join([*prefix, spelling]))
    sheet_path = (tmp_path if is_sheet_elsewhere else root) / "labels.csv"
    pd.DataFrame({"path": names, "label": "a"}).to_csv(sheet_path, index=False)
    data = load_dataset(sheet_path, image_directory=root if is_sheet_elsewhere else None)
    assert list_files(data) == files


def test_ids_name_files_in_subdirectories(tmp_path):
    files = ["images_0/s0.png", "images_1/s1/s1.png"]
    create_empty_files(tmp_path, *files, "images_0/50.png")
    data = load_csv_text(tmp_path, "patientId,x,age,Target\ns0,,50,a\ns1,,60,b\n")
    assert data.rows["path"].tolist() == files
    assert data.rows["patient"].tolist() == ["s0", "s1"]


def test_feature_table_beside_its_images_stays_a_feature_table(tmp_path):
    create_empty_files(tmp_path, "images/s0.png", "images/s1.png")
    data = load_csv_text(tmp_path, "id,label,f,g\ns0,a,0.5,1.5\ns1,b,0.25,2.5\n")
    assert isinstance(data, FeatureTable)


def test_path_is_relative_to_a_parent(tmp_path):
    create_empty_files(tmp_path, "images/a.png", "sheets/v1/b.png")
    data = load_csv_text(tmp_path / "sheets/v1", "path,label\nimages/a,x\nsheets/v1/b.png,y\n")
    assert data.rows["path"].tolist() == ["../../images/a.png", "b.png"]


@pytest.mark.parametrize("column", ["folder", "label", "patient", "split"])
def test_cells_select_among_files_with_one_name(tmp_path, column):
    files = ["data/test/1.png", "data/train/1.png"]
    create_empty_files(tmp_path, *files)
    table = pd.DataFrame({"file": "1.png", "label": "a"} | {column: ["test", "train"]})
    assert load_csv_text(tmp_path, table.to_csv(index=False)).rows["path"].tolist() == files


def test_ambiguous_name_needs_image_directory(tmp_path):
    create_empty_files(tmp_path, "full/a.png", "small/a.png")
    with pytest.raises(InputError, match=r"full/a.png, small/a.png.*`image_directory`"):
        load_csv_text(tmp_path, "path,label\na.png,x\n")
    data = load_dataset(tmp_path / "sheet.csv", image_directory=tmp_path / "small")
    assert data.files == [tmp_path / "small/a.png"]


def test_missing_file_is_not_replaced_by_one_with_the_same_name(tmp_path):
    create_empty_files(tmp_path, "a/2.png", "b/1.png", "1.png", "masks/3.png")
    data = load_csv_text(tmp_path, "path,label\na/1.png,x\na/2.png,x\n3.png,x\n")
    assert data.rows["path"].tolist() == ["a/1.png", "a/2.png", "3.png"]


def test_different_paths_never_resolve_to_one_file(tmp_path):
    create_empty_files(tmp_path, "1.png")
    with pytest.raises(InputError, match="would both be"):
        load_csv_text(tmp_path, "path,label\na/1.png,x\nb/1.png,x\n")


def test_masks_resolve_to_mask_directories(tmp_path):
    create_empty_files(tmp_path, "images/a.png", "masks/a.png")
    rows = load_csv_text(tmp_path, "path,mask,label\na,a,x\n").rows
    assert rows[["path", "mask"]].to_numpy().tolist() == [["images/a.png", "masks/a.png"]]
    with pytest.raises(InputError, match="the mask is the scan itself"):
        load_dataset(tmp_path / "sheet.csv", image_directory=tmp_path / "images")


def test_search_terminates_with_cyclic_links(tmp_path):
    create_empty_files(tmp_path, "data/images/a.png")
    (tmp_path / "data/images/loop").symlink_to(tmp_path)
    assert load_csv_text(tmp_path / "data", "id,label\na,x\n").rows["path"][0] == "images/a.png"


def test_ids_without_files_error_names_image_directory(tmp_path):
    with pytest.raises(InputError, match=r"id \('s0'\).*`image_directory`"):
        load_csv_text(tmp_path, "id,COVID,normal\ns0,1,0\ns1,0,1\n")


def test_directory_with_images_uses_its_only_label_sheet(tmp_path):
    files = ["images/a.png", "volumes/b.png"]
    create_empty_files(tmp_path, *files)
    (tmp_path / "README.txt").write_text("Each image has a label, and a file.\nSee the paper.\n")
    text = "finding,folder,filename\nx,images,a.png\ny,volumes,b.png\n"
    (tmp_path / "study.csv").write_text(text)
    assert load_dataset(tmp_path).classes == ["x", "y"]
    (tmp_path / "other.csv").write_text(text)
    with pytest.raises(InputError, match=r"other.csv, study.csv could each"):
        load_dataset(tmp_path)
    (tmp_path / "metadata.csv").write_text(text)
    assert load_dataset(tmp_path).rows["path"].tolist() == files


def test_class_directories_ignore_a_metadata_sheet(tmp_path):
    create_empty_files(tmp_path, "COVID/a.png", "normal/b.png")
    (tmp_path / "metadata.csv").write_text("file,label\na.png,x\n")
    assert load_dataset(tmp_path).classes == ["COVID", "normal"]


def test_zipped_sheet_lists_the_files_beside_it(tmp_path):
    create_empty_files(tmp_path, "train/a.png")
    pd.DataFrame({"path": ["a.png"], "label": "x"}).to_csv(tmp_path / "train.csv.zip", index=False)
    assert load_dataset(tmp_path / "train.csv.zip").files == [tmp_path / "train/a.png"]


def test_missing_file_is_not_replaced_by_its_namesake_in_another_class(tmp_path):
    create_empty_files(tmp_path, "COVID/1.png", "normal/1.png", "normal/2.png", "normal/3.png")
    data = load_csv_text(tmp_path, "path,label\n1.png,COVID\n2.png,COVID\n3.png,normal\n")
    assert data.rows["path"].tolist() == ["COVID/1.png", "2.png", "normal/3.png"]
    relabeled = load_csv_text(tmp_path, "path,label\n2.png,COVID\n3.png,normal\n")
    assert relabeled.rows["path"].tolist() == ["normal/2.png", "normal/3.png"]


def test_directory_with_images_is_scans_despite_clinical_measurements(tmp_path):
    create_empty_files(tmp_path, "images/s0.png", "images/s1.png")
    (tmp_path / "metadata.csv").write_text("id,label,temp,wbc\ns0,a,37.5,6.1\ns1,b,38.2,9.4\n")
    assert load_dataset(tmp_path).rows["path"].tolist() == ["images/s0.png", "images/s1.png"]
