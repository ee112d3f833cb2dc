"""Identifiers and copies of the label are excluded from the features, and measurements are not."""

import numpy as np
import pandas as pd
import pytest

from covidjax import load_dataset

ROWS = np.arange(120)
CLASS_INDICES = ROWS // 40
LABELS = np.array(["COVID", "normal", "viral"])[CLASS_INDICES]


def make_leaking_columns(rng):
    return {
        "counter": ROWS,
        "counter with step": 1000 + 7 * ROWS,
        "filtered counter": np.sort(rng.choice(200, 120, replace=False)),
        "counter per class": 10_000 * CLASS_INDICES + ROWS % 40,
        "sparse counter": np.cumsum(np.where(ROWS % 40, rng.integers(1, 90, 120), 9)),
        "repeated counter": ROWS // 4,
        "irregular counter": np.unique(ROWS * 10 // 25, return_inverse=True)[1],
        "prefixed number": 20_200_000 + rng.integers(0, 9999, 120),
        "recoded": np.array([7, -1, 3])[CLASS_INDICES],
        "recoded as floats": np.array([0.1, 0.9, 0.5])[CLASS_INDICES],
        "one hot": (CLASS_INDICES == 1) * 1,
    }


def make_measurements(rng):
    return {
        "noise": rng.normal(size=120),
        "age": rng.integers(20, 90, 120),
        "smoker": rng.integers(0, 2, 120),
        "voxels": rng.choice(500_000, 120, replace=False) + 100_000,
        "lesion count": 5 * CLASS_INDICES + rng.integers(0, 5, 120),
        "constant": np.ones(120),
    }


def make_table(seed, columns):
    """Return a shuffled table in which one label has another spelling."""
    table = pd.DataFrame(columns).assign(label=["covid", *LABELS[1:]])
    return table.sample(frac=1, random_state=seed)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("order", ["label", "noise", "age", "voxels"])
def test_exclusion_is_independent_of_row_order(tmp_path, seed, order):
    rng = np.random.default_rng(seed)
    measurements = make_measurements(rng)
    table = make_table(seed, make_leaking_columns(rng) | measurements).sort_values(order)
    table.to_csv(tmp_path / "a.csv", index=False)
    dataset = load_dataset(tmp_path / "a.csv")
    assert dataset.feature_names == tuple(measurements)
    assert "as identifiers: 8 columns" in dataset.notes[0]
    assert "as copies of the label: 3 columns" in dataset.notes[1]


@pytest.mark.parametrize("suffix", [".xlsx", ".npz"])
def test_exclusion_applies_to_workbooks_and_matrices(tmp_path, suffix):
    rng = np.random.default_rng(0)
    measurements = make_measurements(rng) | {"flag": rng.random(120) < 0.5}
    table = make_table(0, make_leaking_columns(rng) | {"ill": CLASS_INDICES != 1} | measurements)
    file = tmp_path / f"a{suffix}"
    if suffix == ".xlsx":
        table.to_excel(file, index=False)
    else:
        np.savez(file, X=table.drop(columns="label").to_numpy(float), y=np.array(table.label, str))
    expected = table[list(measurements)].to_numpy(np.float32)
    np.testing.assert_array_equal(load_dataset(file).features.astype(np.float32), expected)


def test_embed_tables_keep_every_column(write_table):
    file = write_table(features=np.column_stack([ROWS, ROWS // 3 % 2]), copy_set=ROWS)
    assert load_dataset(file).features.shape == (120, 2)


def test_exclusion_by_name_keeps_similar_measurement_names(tmp_path):
    excluded = ["ID", "scan-id", "SCANID", "id_2", "SeriesUID", "Case No.", "case", "Accession"]
    excluded += ["record_number", "Unnamed: 0", "#", "kfold", "y", "label_encoded", "Target"]
    expected = ["lipid", "COVID contacts", "Shape index", "Number of lesions", "fold_change"]
    expected += ["original_glcm_Id", "target_volume", "NYHA class", "hospital days"]
    values = np.random.default_rng(0).integers(0, 5, (120, len(excluded + expected)))
    table = pd.DataFrame(values, columns=excluded + expected).assign(label=LABELS)
    table.to_csv(tmp_path / "a.csv", index=False)
    assert load_dataset(tmp_path / "a.csv").feature_names == tuple(expected)


def test_patient_numbers_padded_numbers_and_replaced_labels_are_excluded(tmp_path):
    rng = np.random.default_rng(0)
    patients = np.sort(rng.integers(0, 28, 120))
    columns = {
        "patient": [f"p{number}" for number in patients],
        "registry": 500 + patients,
        "padded": [f"{number:05}" for number in rng.integers(0, 90_000, 120)],
        "label": rng.integers(0, 2, 120),
        "PCR": LABELS,
        "platelets": rng.choice(300_000, 28)[patients],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    dataset = load_dataset(tmp_path / "a.csv", columns={"label": "PCR"})
    assert dataset.feature_names == ("platelets",)


@pytest.mark.parametrize("row_count", [20, 120, 2000])
def test_random_integer_measurements_are_kept(tmp_path, row_count):
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % 2
    scales = np.geomspace(2, 1e5, 300)
    features = ((rng.normal(size=(row_count, 300)) + labels[:, None]) * scales).round()
    np.savez(tmp_path / "a.npz", features=features, label=labels)
    assert load_dataset(tmp_path / "a.npz").features.shape == features.shape


def test_inverse_difference_is_a_feature_and_a_subject_id_is_not():
    rng = np.random.default_rng(0)
    columns = {"glcm_id": rng.random(120), "SUBJID": rng.integers(0, 9999, 120)}
    assert load_dataset(make_table(0, columns)).feature_names == ("glcm_id",)
