"""The CSV output of pyradiomics' batch command."""

import numpy as np
import pandas as pd
import pytest

import covidjax

LABELS = ["COVID", "normal"] * 12
FEATURE_NAMES = (
    "original_shape_VoxelVolume",
    "original_firstorder_10Percentile",
    "original_glcm_Id",
    "wavelet-LLH_glcm_Id",
    "log-sigma-3-0-mm-3D_ngtdm_Contrast",
)


def make_output(**input_columns):
    rng = np.random.default_rng(0)
    columns = {
        "ID": [f"lung{index}" for index in range(24)],
        "Image": [f"/data/lung{index}_image.nii.gz" for index in range(24)],
        "Mask": [f"/data/lung{index}_label.nii.gz" for index in range(24)],
        **input_columns,
        "diagnostics_Versions_PyRadiomics": "v3.0.1",
        "diagnostics_Configuration_Settings": "{'minimumROIDimensions': 2, 'label': 1}",
        "diagnostics_Image-original_Hash": [rng.bytes(20).hex() for _ in range(24)],
        "diagnostics_Image-original_Spacing": "(0.703125, 0.703125, 2.5)",
        "diagnostics_Image-original_Mean": rng.normal(-800, 50, 24),
        "diagnostics_Mask-original_VoxelNum": rng.integers(1000, 9000, 24),
    }
    table = pd.DataFrame(columns | dict(zip(FEATURE_NAMES, rng.random((5, 24)), strict=True)))
    return table.assign(original_shape_VoxelVolume=1000.0 + np.arange(24))


@pytest.mark.parametrize(
    "input_columns",
    [{"label": LABELS}, {"Label": 1, "Diagnosis": LABELS}, {"Label": 255, "class": LABELS}],
)
def test_output_loads_as_feature_table_without_diagnostics(tmp_path, input_columns):
    table = make_output(**input_columns)
    table.to_csv(tmp_path / "a.csv", index=False)
    dataset = covidjax.load_dataset(tmp_path / "a.csv")
    assert dataset.feature_names == FEATURE_NAMES
    np.testing.assert_allclose(dataset.features, table[list(FEATURE_NAMES)], 1e-6)
    assert dataset.rows["label"].tolist() == LABELS
    assert dataset.rows["path"].tolist() == table["Image"].tolist()
    assert any("diagnostics: 6 columns" in note for note in dataset.notes)


def test_mask_value_without_class_column_names_the_option(tmp_path):
    make_output(Label=1, Group=LABELS).to_csv(tmp_path / "a.csv", index=False)
    assert "`columns={'label': NAME}`" in covidjax.load_dataset(tmp_path / "a.csv").notes[0]
    dataset = covidjax.load_dataset(tmp_path / "a.csv", columns={"label": "Group"})
    assert dataset.feature_names == FEATURE_NAMES
    assert dataset.rows["label"].tolist() == LABELS


def test_failed_case_is_counted_in_training_and_has_error_in_prediction(tmp_path):
    table = make_output(label=LABELS).astype(object)
    table.iloc[3, 4:] = ""
    table.to_csv(tmp_path / "a.csv", index=False)
    dataset = covidjax.load_dataset(tmp_path / "a.csv")
    assert "1 of 24 rows (row 5)" in dataset.notes[0]

    model = covidjax.train(dataset, head="ridge")
    predictions = model.predict(tmp_path / "a.csv")
    assert predictions["error"][3] == "pyradiomics extracted no features"
    assert pd.isna(predictions["prediction"][3])
    np.testing.assert_array_equal(predictions["p_COVID"].drop(3), model.predict(dataset)["p_COVID"])
