"""Arrays and DataFrames give the same results as the equivalent files."""

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scan_files import write_nifti
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.data.loading import load_inputs
from covidjax.estimators import ImageFeatureExtractor


@pytest.fixture(scope="module")
def scans(phantoms):
    return covidjax.load_dataset(phantoms).subset(np.arange(24))


@pytest.fixture(scope="module")
def images(scans):
    return np.array([cv2.imread(file, cv2.IMREAD_GRAYSCALE) for file in scans.files])


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image,
        lambda image: image / 255,
        lambda image: image.astype(np.uint16) * 257,
        lambda image: np.dstack([image] * 3),
        lambda image: Image.fromarray(image).convert("P"),
    ],
    ids=["uint8", "float", "uint16", "rgb", "palette"],
)
def test_array_predictions_match_those_of_files(image_model, scans, images, convert):
    expected = image_model.predict(scans.files[:3])["p_COVID"]
    actual = image_model.predict([convert(images[0]), scans.files[1], convert(images[2])])
    np.testing.assert_allclose(actual["p_COVID"], expected, atol=1e-4)
    assert actual["path"][[0, 2]].tolist() == ["arrays:0", "arrays:2"]
    assert image_model.predict(convert(images[0]))["p_COVID"].item() == pytest.approx(
        expected[0], abs=1e-4
    )


def test_three_dimensional_array_is_one_volume(image_model, images, tmp_path):
    volume = images[:6].astype(np.int16)
    expected = image_model.predict(write_nifti(tmp_path / "a.nii", volume))
    columns = ["p_COVID", "suspicious_slice"]
    pd.testing.assert_frame_equal(image_model.predict(volume)[columns], expected[columns])
    assert len(image_model.predict(volume[..., None])) == 6
    assert "one volume of 6 slices" in load_inputs(volume).notes[0]
    assert not load_inputs(np.dstack(images[:3])).notes


def test_invalid_array_gets_a_per_row_error(image_model, images):
    table = image_model.predict([np.full((9, 9), np.nan), images[0], np.zeros(5)])
    assert [error[:16] for error in table["error"]] == ["its pixels must ", "", "it needs numbers"]


def test_heat_map_of_an_array_matches_that_of_its_file(image_model, scans, images):
    actual, expected = image_model.heatmap(images[0]), image_model.heatmap(scans.files[0])
    np.testing.assert_allclose(actual.heat, expected.heat, atol=1e-6)


@pytest.mark.slow
def test_evaluation_of_arrays_and_dataframes_matches_that_of_files(
    scans, images, tmp_path, monkeypatch
):
    monkeypatch.setitem(BACKBONES, "radiomics", BACKBONES["radiomics"].with_shape(48))

    def evaluate_source(source):
        return covidjax.evaluate(source, "blcov", head="ridge", folds=2)

    rows = scans.rows[["label", "patient"]]
    expected = evaluate_source(scans).predictions["p_COVID"]
    for source in (
        rows.assign(path=scans.files).set_index("patient"),
        rows.assign(image=list(images)).set_axis(range(100, 124)),
        covidjax.Dataset.from_arrays(images, rows["label"], rows["patient"]),
    ):
        evaluation = evaluate_source(source)
        np.testing.assert_allclose(evaluation.predictions["p_COVID"], expected, atol=1e-6)
    covidjax.write_report(evaluation, tmp_path / "report")
    assert "arrays:" in (tmp_path / "report/report.html").read_text("utf-8")


def test_feature_dataframe_matches_its_csv_file(tmp_path):
    features = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    labels = np.where(features[:, 0] + features[:, 1] > 0, "COVID", "normal")
    table = pd.DataFrame(features, columns=list("abc")).assign(label=labels, case=range(60))
    table.to_csv(tmp_path / "a.csv", index=False)
    np.testing.assert_array_equal(covidjax.load_dataset(table).features.astype("f4"), features)
    expected = covidjax.train(tmp_path / "a.csv", head="ridge").predict(tmp_path / "a.csv")
    for training_data, inputs in [
        (table, table[list("cab")]),
        (covidjax.Dataset.from_arrays(features, labels), features),
    ]:
        actual = covidjax.train(training_data, head="ridge").predict(inputs)
        np.testing.assert_allclose(actual["p_COVID"], expected["p_COVID"], atol=1e-6)


def test_dataframe_takes_the_sheet_options(scans):
    table = pd.DataFrame({"file": scans.files[:4], "pcr": [1, 0, None, 1], "site": list("aaab")})
    options = {"columns": {"label": "pcr"}, "label_map": {1: "COVID", 0: "normal"}}
    data = covidjax.load_dataset(table, where={"site": ["a"]}, **options)
    assert data.rows["label"].tolist() == ["COVID", "normal"]
    assert data.files == scans.files[:2]


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: covidjax.train(np.zeros((4, 8, 8))), "Dataset.from_arrays"),
        (lambda: covidjax.Dataset.from_arrays(np.zeros((4, 8, 8)), [0, 1]), "each of 4 images"),
        (lambda: covidjax.Dataset.from_arrays(np.zeros((2, 8, 8)), [0, None]), "no label in row 1"),
        (lambda: covidjax.Dataset.from_arrays([], []), "at least one image"),
        (lambda: covidjax.load_dataset(pd.DataFrame()), "a row per sample"),
        (lambda: ImageFeatureExtractor().transform(np.zeros((8, 8))), "one path or image per scan"),
    ],
)
def test_invalid_data_in_memory_is_rejected(load, message):
    with pytest.raises(covidjax.InputError, match=message):
        load()


def test_transformer_matches_embed_and_runs_in_a_pipeline(image_model, scans, images):
    expected = covidjax.embed(scans, model=image_model).features
    transformer = ImageFeatureExtractor(model=image_model)
    for inputs in (scans.files, pd.DataFrame({"path": scans.files}), images):
        np.testing.assert_allclose(transformer.transform(inputs), expected, atol=1e-5)
    np.testing.assert_allclose(
        covidjax.embed(list(images), model=image_model).features, expected, atol=1e-5
    )
    labels = scans.rows["label"]
    pipeline = clone(make_pipeline(transformer, RidgeClassifier())).fit(scans.files, labels)
    classifier = RidgeClassifier().fit(expected, labels)
    np.testing.assert_array_equal(pipeline.predict(images), classifier.predict(expected))


@pytest.mark.parametrize(
    "label_columns",
    [
        {"finding": ["COVID", None, "COVID", "normal", "COVID"]},
        {"COVID": [1, 0, 1, 0, 1], "normal": [0, 0, 0, 1, 0]},
        {"labels": [["edema", "COVID"], None, ["COVID"], ["normal"], ["COVID"]]},
    ],
)
def test_rows_of_arrays_are_selected_like_rows_of_paths(scans, images, label_columns):
    table = pd.DataFrame(label_columns).assign(view=["PA", "PA", "L", "AP", "PA"])
    table = table.assign(MRN=list("abcde"), box=list(np.ones((5, 4))))
    options = {"where": {"MRN": list("abcd")}, "label_map": {"COVID": "COVID", "normal": "normal"}}
    files = covidjax.load_dataset(table.assign(path=scans.files[:5]), **options)
    arrays = covidjax.load_dataset(table.assign(image=list(images[:5])), **options)
    assert files.files == [scans.files[0], scans.files[3]]
    np.testing.assert_array_equal(np.stack(arrays.arrays), images[[0, 3]])
    assert arrays.rows["label"].tolist() == files.rows["label"].tolist() == ["COVID", "normal"]
    assert arrays.notes == files.notes


def test_dataframe_of_only_arrays_is_a_prediction_input(images):
    data = load_inputs(pd.DataFrame({"image": list(images[:2])}))
    assert data.rows["path"].tolist() == ["arrays:0", "arrays:1"]


def test_from_arrays_takes_paths_and_dataframes(scans):
    assert covidjax.Dataset.from_arrays(scans.files[:2], ["a", "b"]).files == scans.files[:2]
    columns = pd.MultiIndex.from_product([["crp"], ["min", "max"]])
    features = pd.DataFrame([[0.5, 1.5], [2.5, 3.5]], [7, 3], columns)
    data = covidjax.Dataset.from_arrays(features, pd.Series(["a", "b"]))
    np.testing.assert_array_equal(data.features, features)
    assert data.feature_names == ("crp min", "crp max")
    assert data.rows["label"].tolist() == ["a", "b"]


def test_relative_paths_of_a_dataframe_stay_relative(scans, monkeypatch):
    monkeypatch.chdir(scans.root)
    paths = scans.rows[["path"]]
    assert load_inputs(paths).rows["path"].tolist() == paths["path"].tolist()
