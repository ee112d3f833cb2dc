"""Detection of shortcuts, duplicates and data leakage."""

import shutil
import warnings

import cv2
import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.data import duplicates
from covidjax.data.duplicates import assign_duplicate_groups, find_duplicate_groups
from covidjax.data.splits import make_folds
from covidjax.data.validation import validate_dataset
from covidjax.evaluation import shortcuts


@pytest.fixture(scope="module")
def clean_manifest(tmp_path_factory):
    return covidjax.write_phantoms(tmp_path_factory.mktemp("clean"), patients=60, size=96)


def copy_with_transform(manifest_path, output_directory, transform):
    """Copy a dataset, applying ``transform(row, pixels) -> (path, pixels)`` to each scan."""
    shutil.copytree(manifest_path.parent, output_directory)
    rows = pd.read_csv(manifest_path)
    for row in rows.itertuples():
        pixels = cv2.imread(output_directory / row.path, cv2.IMREAD_GRAYSCALE)
        path, pixels = transform(row, pixels)
        cv2.imwrite(output_directory / path, pixels)
        rows.loc[row.Index, "path"] = path
    rows.to_csv(output_directory / "manifest.csv", index=False)
    return output_directory


def test_clean_audit_has_no_findings_and_claims_no_pass(clean_manifest):
    audit = covidjax.audit(clean_manifest)
    assert audit.results["findings"] == audit.results["duplicates"] == []
    assert "no external validation" in repr(audit)
    assert "passed" not in repr(audit).lower()


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_compilation")
def test_audit_detects_corner_marker_shortcut(clean_manifest, tmp_path):
    def add_corner_marker(row, pixels):
        pixels[2:8, 2:8] = 255 if row.label == "COVID" else 0
        return row.path, pixels

    directory = copy_with_transform(clean_manifest, tmp_path / "data", add_corner_marker)
    results = covidjax.audit(directory, features="radiomics", head="ridge").results
    assert results["shortcuts"]["border"]["accuracy"]["value"] > 0.95
    assert any("outer eighth" in finding for finding in results["findings"])
    assert any("center of each image occluded" in finding for finding in results["findings"])
    ablations = results["stress"]
    image_split_accuracy = ablations["by_image"]["accuracy"]["value"]
    patient_split_accuracy = ablations["by_patient"]["accuracy"]["value"]
    assert ablations["gap"]["value"] == pytest.approx(image_split_accuracy - patient_split_accuracy)


def test_audit_detects_file_format_shortcut(clean_manifest, tmp_path):
    def convert_positives_to_jpeg(row, pixels):
        path = row.path.replace(".png", ".jpg") if row.label == "COVID" else row.path
        return path, pixels

    directory = copy_with_transform(clean_manifest, tmp_path / "data", convert_positives_to_jpeg)
    [finding] = covidjax.audit(directory).results["findings"]
    assert "sizes and formats alone: at 100.0 % accuracy" in finding


def test_resized_duplicate_is_detected_and_grouped_in_folds(clean_manifest, tmp_path):
    original_path = "normal/phantom0000-0.png"
    replaced_path = "COVID/phantom0007-0.png"
    duplicate_path = replaced_path + ".jpg"

    def insert_duplicate(row, pixels):
        if row.path != replaced_path:
            return row.path, pixels
        original = cv2.imread(clean_manifest.parent / original_path)
        return duplicate_path, cv2.resize(original, (150, 140))

    directory = copy_with_transform(clean_manifest, tmp_path / "data", insert_duplicate)
    results = covidjax.audit(directory).results
    assert results["duplicates"] == [[original_path, duplicate_path]]
    assert results["duplicates_across"] == {"label": [0], "patient": [0], "split": [0]}
    assert any("in different splits" in finding for finding in results["findings"])

    data = assign_duplicate_groups(validate_dataset(covidjax.load_dataset(directory)))
    duplicate_mask = data.rows["path"].isin(results["duplicates"][0])
    for split, seed in [("image", 0), ("image", 1), ("patient", 0), ("patient", 1)]:
        folds = make_folds(data, split, fold_count=5, seed=seed)
        assert {fold.test[duplicate_mask].sum() for fold in folds} == {0, 2}


@pytest.mark.slow
def test_feature_table_preserves_duplicate_groups(image_model, phantoms, tmp_path):
    data = covidjax.load_dataset(phantoms)
    duplicate_file = tmp_path / "copy.jpg"
    cv2.imwrite(str(duplicate_file), cv2.imread(str(data.files[0])))
    files = [*data.files, duplicate_file]
    labels = [*data.rows["label"], "COVID"]
    pd.DataFrame({"path": files, "label": labels}).to_csv(tmp_path / "list.csv", index=False)
    covidjax.embed(tmp_path / "list.csv", model=image_model, out=tmp_path / "table.npz")
    groups = covidjax.load_dataset(tmp_path / "table.npz").groups
    assert groups.tolist() == [*range(len(data)), 0]


def test_audit_detects_source_column_shortcut(write_table):
    results = covidjax.audit(write_table(source=np.arange(120) // 3 % 2)).results
    assert results["sources"] == {"0": {"COVID": 60, "normal": 0}, "1": {"COVID": 0, "normal": 60}}
    assert "the column 'source' alone" in results["findings"][0]


def test_evaluate_detects_reencoded_training_images(image_model, phantoms, tmp_path):
    data = covidjax.load_dataset(phantoms)
    train_indices = np.flatnonzero(data.in_split("train"))[:3]
    test_indices = np.flatnonzero(data.in_split("test"))[:9]
    data = data.subset(np.concatenate([train_indices, test_indices]))
    for file, label in zip(data.files, data.rows["label"], strict=True):
        (tmp_path / label).mkdir(exist_ok=True)
        cv2.imwrite(tmp_path / label / f"{file.stem}.jpg", cv2.resize(cv2.imread(file), (99, 99)))
    result = covidjax.evaluate(tmp_path, model=image_model)
    assert result.metrics["findings"][0].startswith("3 of the 12 samples are in the training data")


@pytest.mark.slow
def test_duplicate_search_scales_to_100000_images():
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(20, 230, (100_000, 32, 32), np.uint8)
    thumbnails[-50:] = thumbnails[:50] + rng.integers(0, 3, (50, 32, 32), np.uint8)
    group_ids = find_duplicate_groups(thumbnails)
    np.testing.assert_array_equal(group_ids[-50:], group_ids[:50])
    assert len(np.unique(group_ids)) == 100_000 - 50


def test_audit_detects_shortcuts_in_covid_ct(real_data_root):
    shortcuts = covidjax.audit(real_data_root / "data/covid-ct").results["shortcuts"]
    assert shortcuts["file_facts"]["accuracy"]["value"] >= 0.85
    assert shortcuts["border"]["accuracy"]["value"] == pytest.approx(0.73, abs=0.04)


def test_audit_detects_duplicates_in_chestxray8(real_data_root):
    duplicates = covidjax.audit(real_data_root / "data/chestxray8").results["duplicates"]
    file_name_groups = [{path.rpartition("/")[2] for path in paths} for paths in duplicates]
    assert {"00002658_001.png", "00002658_002.png"} in file_name_groups


def test_audit_counts_patients_in_multiple_splits(write_table):
    audit = covidjax.audit(write_table(split=np.resize(["train", "test"], 120)))
    assert "puts 40 patients in more than one split" in repr(audit)


def test_audit_detects_masks_that_reveal_the_class(clean_manifest, tmp_path):
    rows = pd.read_csv(clean_manifest)
    for label, margin in (("COVID", 20), ("normal", 24)):
        mask = np.pad(np.ones((96 - 2 * margin,) * 2, np.uint8), margin)
        cv2.imwrite(tmp_path / f"{label}.png", mask)
    paths = [clean_manifest.parent / path for path in rows["path"]]
    rows.assign(path=paths, mask=rows["label"] + ".png").to_csv(tmp_path / "a.csv", index=False)
    results = covidjax.audit(tmp_path / "a.csv").results
    assert any("mask's shape alone: at 100.0 %" in finding for finding in results["findings"])


def test_audit_detects_shortcut_below_the_lungs(clean_manifest, tmp_path):
    def add_device(row, pixels):
        if row.label == "COVID":  # a brighter device would change the scaling of the whole image
            pixels[66:84, 39:57] = pixels.max()
        return row.path, pixels

    directory = copy_with_transform(clean_manifest, tmp_path / "data", add_device)
    shortcuts = covidjax.audit(directory).results["shortcuts"]
    assert shortcuts["outside_lungs"]["accuracy"]["value"] > 0.8
    assert shortcuts["border"]["accuracy"]["value"] < 0.65


@pytest.mark.parametrize(("offset", "finding_count"), [(0, 0), (1, 1)])
def test_evaluate_reports_a_test_set_that_lies_apart(write_table, offset, finding_count):
    is_test = np.arange(120) >= 72
    features = np.random.default_rng(0).normal(size=(120, 30)) + offset * is_test[:, None]
    table = write_table(features=features, split=np.where(is_test, "test", "train"))
    findings = covidjax.evaluate(table, head="ridge").metrics["findings"]
    assert sum("lies apart from the training set" in text for text in findings) == finding_count


def test_duplicate_search_matches_comparison_of_all_pairs():
    rng = np.random.default_rng(0)
    originals = rng.normal(128, 30, (duplicates.CHUNK_SIZE, 16, 16))
    noise = rng.normal(size=originals.shape) * rng.uniform(0, 15, (len(originals), 1, 1))
    thumbnails = np.concatenate([originals, originals + noise]).clip(0, 255).astype(np.uint8)
    descriptors = duplicates.compute_dct_descriptors(thumbnails)
    is_match = descriptors @ descriptors.T >= 1 - duplicates.GAP_RANGE[1]
    group_ids = find_duplicate_groups(thumbnails)
    assert 0.2 < np.diagonal(is_match, len(originals)).mean() < 0.8
    np.testing.assert_array_equal(group_ids[:, None] == group_ids, is_match)


def test_threaded_forests_keep_warning_filters(phantoms, monkeypatch):
    monkeypatch.setattr(shortcuts, "count_cores", lambda: 8)
    data = covidjax.load_dataset(phantoms)
    covidjax.audit(data)  # imports add filters
    expected = list(warnings.filters)
    covidjax.audit(data, seed=7)
    assert warnings.filters == expected
