"""Feature tables in CSV, .mat and .npz files."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
from dataset_files import load_csv_text

import covidjax
from covidjax import InputError, load_dataset


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ","}])
def test_features_exclude_id_and_text_columns(tmp_path, csv_options):
    columns = {
        "Label": [0, 1],
        "scan_id": [5, 6],
        "a": [0.5, -1.25],
        "site": ["x", "y"],
        "b": [3, 4],
    }
    dataset = load_csv_text(tmp_path, pd.DataFrame(columns).to_csv(**csv_options))
    assert dataset.feature_names == ("a", "b")
    assert dataset.classes == ["0", "1"]
    assert dataset.features.tolist() == [[0.5, 3], [-1.25, 4]]


def test_features_exclude_row_numbers_class_codes_and_dates(tmp_path):
    columns = {
        "label": ["a"] * 10 + ["b"] * 10,
        "X": range(20),
        "y": np.arange(20) // 10,
        "day": "2020-03-01",
        "Shape index": np.arange(20) % 7,
        "ScanID": np.arange(20) % 3,
    }
    dataset = load_csv_text(tmp_path, pd.DataFrame(columns).to_csv(index=False))
    assert dataset.feature_names == ("Shape index",)


def test_features_exclude_case_number_column(tmp_path):
    lines = "".join(f"{row // 2},{row // 8},{row % 5}.5\n" for row in range(16))
    assert load_csv_text(tmp_path, "case,label,f\n" + lines).feature_names == ("f",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label;a\nx;1,234\ny;2,345\n", [1.234, 2.345]),
        ("label;a\nx;1,234\ny;2\n", [1.234, 2]),
        ("label\ta\nx\t1,234\ny\t-2,345\n", [1.234, -2.345]),
        ("label;a\nx;1,5E-03\ny;-0,25\n", [0.0015, -0.25]),
        ("label;a\nx;1.234,5\ny;2.000\n", [1234.5, 2000]),
        ("label;a\nx;1\xa0234,5\ny;7\n", [1234.5, 7]),
        ("label;a\nx;1.234\ny;2.345\n", [1.234, 2.345]),
        ('label,a\nx,"0,5"\ny,"1,234"\n', [0.5, 1.234]),
        ('label,a,b\nx,"1,234",0.5\ny,987,1\n', [1234, 987]),
        ('label,a\nx,"1,234.5"\ny,"2,000"\n', [1234.5, 2000]),
        ("label,a\nx,True\ny,False\n", [1, 0]),
        ("label;a;b\nx;FALSCH;0,5\ny;WAHR;1\n", [0, 1]),
        ("label,a\nx,no\ny,Yes\n", [0, 1]),
        ("label,sex,a\nx,F,T\ny,F,F\n", [1, 0]),
        ("label,sex,a\nx,F,TRUE\ny,M,0\n", [1, 0]),
    ],
)
def test_numbers_and_booleans_are_parsed(tmp_path, text, expected):
    np.testing.assert_allclose(load_csv_text(tmp_path, text).features[:, 0], expected, 1e-6)


def test_decimal_commas_with_three_decimals_are_parsed(tmp_path):
    expected = (np.abs(np.random.default_rng(0).normal(size=(120, 5))) + 1).round(3)
    table = pd.DataFrame(expected).add_prefix("f").assign(label=["COVID", "normal"] * 60)
    text = table.to_csv(index=False, sep=";", decimal=",", float_format="%.3f")
    np.testing.assert_allclose(load_csv_text(tmp_path, text).features, expected, 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,a\nx,1\ny,\n", "NaN.* row 3, column a"),
        ("label;a;b\nx;1.234;0,5\ny;987;2\n", "not plain numbers.* column a"),
        ('label,a\nx,"1,234"\ny,987\n', "not plain numbers.* column a"),
        ('label,a\nx,"1,234"\ny,"2,345"\n', "not plain numbers.* column a"),
        ("label;a;b\nx;1,234;0.5\ny;2,345;2\n", "not plain numbers.* column a"),
        ("label;a\nx;0,5\ny;0.5\n", "not plain numbers.* column a"),
        ("label,a\nx,TRUE\ny,\n", "NaN.* row 3, column a"),
    ],
)
def test_invalid_feature_value_error_reports_column(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_csv_text(tmp_path, text)


def test_mat_pair_loads_labels_and_splits(tmp_path):
    scipy.io.savemat(tmp_path / "training_set.mat", {"training_set": [[1, 0.5, 2], [0, 3, 4]]})
    scipy.io.savemat(tmp_path / "testing_set.mat", {"testing_set": [[0, 5, 6]]})
    dataset = load_dataset(tmp_path)
    assert dataset.rows["label"].tolist() == ["COVID", "normal", "normal"]
    assert dataset.subset(dataset.in_split("test")).features.tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": np.full((120, 2), np.nan)}, "240 feature values that are NaN"),
        ({"features": np.zeros(120)}, "needs an array 'features'"),
        ({"label": np.zeros(3)}, "one value for each of 120 rows"),
        ({"label": np.array(["a"] * 120, object)}, "plain arrays"),
    ],
)
def test_invalid_npz_error_reports_cause(write_table, arrays, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_table(**arrays))


def test_column_with_a_large_offset_keeps_its_signal(write_table, tmp_path):
    signal = np.random.default_rng(0).normal(size=120)
    features, labels = 1.6e9 + 20 * signal[:, None], np.where(signal > 0, "COVID", "normal")
    table = write_table(features=features, label=labels, patient=None)
    assert covidjax.evaluate(table, head="ridge").summary()["accuracy"].item() > 0.9
    covidjax.train(table, head="ridge").save(tmp_path / "model")
    model = covidjax.load_model(tmp_path / "model")
    assert [model.predict(np.array([[1.6e9 + shift]]))["prediction"][0] for shift in (-20, 20)] == [
        "normal",
        "COVID",
    ]
    features[10:] += 0.001
    result = covidjax.evaluate(
        write_table(features=features, label=labels, patient=None), model=model
    )
    assert len(result.metrics["training_overlap"]) == 10
