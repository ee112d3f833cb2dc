"""A saved model takes the columns that it was trained on."""

import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.data.validation import validate_dataset


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {
        "a": rng.normal(size=120).round(4),
        "age": np.concatenate([np.arange(30, 60), rng.integers(20, 90, 90)]),
        "fever": np.concatenate([np.arange(30) % 2 == 0, rng.random(90) < 0.5]),
    }
    return pd.DataFrame(columns).assign(label=["COVID", "normal"] * 60)


@pytest.fixture(scope="module")
def model(table, tmp_path_factory):
    file = tmp_path_factory.mktemp("selection") / "train.csv"
    table.to_csv(file, index=False)
    return covidjax.train(file, head="ridge")


def test_training_rows_are_recognized_after_reordering_columns(table, model, tmp_path):
    reordered = table[table.columns[::-1]].sort_values("age").assign(extra=0.5)
    reordered.to_csv(tmp_path / "a.csv", index=False)
    data = validate_dataset(covidjax.load_dataset(tmp_path / "a.csv"))
    assert model.is_training_sample(data).all()
    assert covidjax.evaluate(data, model=model).metrics["findings"][0].startswith("120 of the 120")


def test_model_restores_columns_that_loading_excludes(table, model, tmp_path):
    table.to_csv(tmp_path / "all.csv", index=False)
    table[:30].to_csv(tmp_path / "first.csv", index=False, sep=";", decimal=",")
    expected = model.predict(tmp_path / "all.csv")["p_COVID"][:30]
    data = covidjax.load_dataset(tmp_path / "first.csv")
    assert data.feature_names == ("a",)
    for source in (data, tmp_path / "first.csv"):
        np.testing.assert_allclose(model.predict(source)["p_COVID"], expected, 1e-5)
    assert model.is_training_sample(validate_dataset(data)).all()


def test_model_selects_matrix_columns_by_position(table, tmp_path):
    def write_matrix(name, features):
        np.savez(tmp_path / name, X=features, y=np.array(table["label"], str)[: len(features)])
        return tmp_path / name

    features = table.drop(columns="label").to_numpy(float)
    numbered = np.column_stack([np.arange(120), features])
    for matrix in (features, numbered):
        model = covidjax.train(write_matrix("train.npz", matrix), head="ridge")
        assert len(model.ood_detector.center) == 3
        expected = model.predict(write_matrix("clean.npz", features))["p_COVID"]
        for row_count in (1, 30, 120):  # the exclusions differ between these
            actual = model.predict(write_matrix("new.npz", matrix[:row_count]))["p_COVID"]
            np.testing.assert_allclose(actual, expected[:row_count], 1e-5)
        with pytest.raises(covidjax.InputError, match="takes 3 features, got 6"):
            model.predict(write_matrix("wide.npz", np.tile(features, 2)))


def test_evaluation_ignores_blanks_in_columns_that_the_model_does_not_use(table, model, tmp_path):
    expected = covidjax.evaluate(table, model=model).predictions["p_COVID"]
    one_hot = pd.get_dummies(table, prefix="", prefix_sep="").assign(crp=[np.nan, 1.5, 2.5] * 40)
    one_hot.to_csv(tmp_path / "a.csv", index=False)
    model.save(tmp_path / "model")
    evaluation = covidjax.evaluate(tmp_path / "a.csv", model=tmp_path / "model")
    np.testing.assert_allclose(evaluation.predictions["p_COVID"], expected, 1e-5)
    assert "Not among the model's features: 1 column (crp)." in evaluation.data.notes


def test_blank_dataframe_row_does_not_shift_predictions(table, model):
    features = table[["a", "age", "fever"]][:3].reindex([0, -1, 1, 2])
    with pytest.raises(covidjax.InputError, match="row 1, column a"):
        model.predict(features)
