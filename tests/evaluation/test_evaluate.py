"""Evaluation protocols, data leakage, calibration and subgroup metrics."""

import dataclasses

import chex
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covidjax
from covidjax.data.splits import make_folds, make_validation_mask
from covidjax.evaluation import cross_validation, validity_warnings
from covidjax.inference.methods import METHODS
from covidjax.training import fit_model

SPLIT_COLUMN = np.array(["train"] * 72 + ["val"] * 18 + ["test"] * 30)


def get_method_metrics(result):
    """Return the metrics of the only method in ``result``."""
    [metrics] = result.metrics["methods"].values()
    return metrics


@given(seed=st.integers(0, 999), patient_count=st.integers(15, 60))
def test_folds_partition_rows_without_splitting_patients(seed, patient_count):
    rng = np.random.default_rng(seed)
    patient_ids = np.concatenate([np.arange(patient_count), rng.integers(patient_count, size=100)])
    # Label noise gives some patients rows of both classes.
    labels = np.where(rng.random(len(patient_ids)) < 0.1, 0, patient_ids % 2)
    data = covidjax.Dataset(pd.DataFrame({"label": labels, "patient": patient_ids}).astype(str))
    test_masks = [fold.test for fold in make_folds(data, "patient", fold_count=5, seed=seed)]
    assert (np.sum(test_masks, axis=0) == 1).all()
    for holdout_mask in [*test_masks, make_validation_mask(data, seed)]:
        assert holdout_mask.any()
        assert not set(patient_ids[holdout_mask]) & set(patient_ids[~holdout_mask])


def test_image_split_leaks_and_patient_split_does_not(write_table):
    rng = np.random.default_rng(0)
    patient_features = rng.normal(size=(40, 20)).repeat(3, axis=0)
    noise = rng.normal(0, 0.01, patient_features.shape)
    table_path = write_table(features=patient_features + noise)
    image_result = covidjax.evaluate(table_path, split="image")
    patient_result = covidjax.evaluate(table_path, split=None)
    assert get_method_metrics(image_result)["accuracy"]["value"] > 0.85
    assert get_method_metrics(patient_result)["accuracy"]["value"] < 0.7
    assert patient_result.metrics["protocol"] == "5 folds, by patient"
    assert patient_result.metrics["warnings"] == [validity_warnings.NO_EXTERNAL_VALIDATION]
    assert "The split is by image" in image_result.metrics["warnings"][0]


def test_protocol_is_by_image_without_patient_ids(write_table):
    result = covidjax.evaluate(write_table(patient=None))
    assert result.metrics["protocol"] == "5 folds, by image"
    assert result.summary()["accuracy"].item() > 0.9
    assert result.predictions["path"].tolist() == [f"table.npz:{row}" for row in range(120)]


def test_evaluate_warns_about_missing_patient_ids(write_table):
    result = covidjax.evaluate(write_table(patient=np.where(np.arange(120) < 3, "a", "")))
    assert result.metrics["protocol"] == "5 folds, partly by image"
    assert "117 of 120 rows have no patient id" in result.metrics["warnings"][0]


def test_evaluate_warns_about_class_missing_from_test_set(write_table):
    result = covidjax.evaluate(write_table(split=np.repeat(["train", "test"], [117, 3])))
    assert "No tested sample is COVID" in result.metrics["warnings"][0]


def test_training_ignores_test_rows(write_table):
    table_path = write_table(split=SPLIT_COLUMN)
    expected = covidjax.train(table_path)
    arrays = dict(np.load(table_path))
    arrays["features"][90:] *= 100
    arrays["label"][90:] = "a third class"
    actual = covidjax.train(write_table(**arrays))
    assert actual.card == expected.card
    chex.assert_trees_all_equal(actual.head_state, expected.head_state)


def test_method_and_trained_model_use_same_predefined_split(write_table):
    table_path = write_table(split=SPLIT_COLUMN)
    method_result = covidjax.evaluate(table_path)
    model_result = covidjax.evaluate(table_path, model=covidjax.train(table_path))
    assert method_result.metrics["protocol"] == "given split, by patient"
    assert len(method_result.predictions) == 30
    pd.testing.assert_frame_equal(method_result.predictions, model_result.predictions)


def test_evaluate_flags_overlap_with_training_data(write_table):
    table_path = write_table()
    result = covidjax.evaluate(table_path, model=covidjax.train(table_path))
    assert result.metrics["findings"][0].startswith("120 of the 120")


def test_sensitivity_is_per_class_without_positive_class(write_table):
    table_path = write_table(classes=("benign", "malign"))
    metrics = get_method_metrics(covidjax.evaluate(table_path))
    assert "sensitivity" not in metrics
    assert list(metrics["per_class"]) == ["benign", "malign"]
    metrics = get_method_metrics(covidjax.evaluate(table_path, positive="Malign"))
    assert metrics["sensitivity"] == metrics["per_class"]["malign"]["sensitivity"]


def test_network_trains_only_on_fold_training_patients(phantoms, monkeypatch):
    train_patient_sets = []
    train_network = fit_model.train_network

    def record_training_patients(backbone, data, *args):
        train_patient_sets.append(set(data.rows["patient"]))
        return train_network(backbone, data, *args)

    monkeypatch.setattr(fit_model, "train_network", record_training_patients)
    result = covidjax.evaluate(
        phantoms, split="patient", folds=2, features="bddln-mini", epochs=1, region="image"
    )
    patient_ids = covidjax.load_dataset(phantoms).rows["patient"]
    test_patient_sets = [set(patient_ids[result.predictions["fold"] == fold]) for fold in (1, 2)]
    assert train_patient_sets == test_patient_sets[::-1]
    assert not test_patient_sets[0] & test_patient_sets[1]
    assert "synthetic" in result.metrics["warnings"][0]


@pytest.mark.parametrize(
    ("table_overrides", "options", "message"),
    [
        ({"classes": ("COVID",)}, {}, "only the class 'COVID'"),
        ({"label": np.arange(120) < 9}, {}, "at least 5 patients in each class, but True has 3"),
        ({"split": np.roll(SPLIT_COLUMN, 1)}, {}, "patients in more than one split"),
        (
            {"split": SPLIT_COLUMN, "label": SPLIT_COLUMN},
            {},
            "no training rows of the class test, val",
        ),
        ({}, {"split": "given"}, "no test rows"),
        ({}, {"methods": ["bdln"]}, "Unknown method 'bdln'. Choose from: fusion"),
        ({}, {"features": "resnet18"}, "feature table"),
        ({}, {"by": "age"}, "no such column"),
        ({}, {"sensitivity": 95}, "must be a fraction"),
        ({}, {"split": "source"}, "each row needs a 'source'"),
        ({"source": np.arange(120) // 3 % 2}, {"split": "source"}, "all COVID is from 0"),
        ({}, {"seed": -1}, "`seed` must be"),
    ],
)
def test_evaluate_rejects_invalid_input_before_training(
    write_table, monkeypatch, table_overrides, options, message
):
    monkeypatch.setattr(cross_validation, "fit_model", None)  # training would raise TypeError
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.evaluate(write_table(**table_overrides), **options)


def test_source_split_holds_out_and_reports_each_source(write_table):
    sources = np.array(["north", "south", "west"])[np.arange(120) // 3 % 3]
    result = covidjax.evaluate(write_table(source=sources), split="source")
    [method_result] = result.method_results.values()
    held_out_sources = [
        set(sources) - set(data.rows["source"]) for data in method_result.training_data
    ]
    assert held_out_sources == [{"north"}, {"south"}, {"west"}]
    is_correct = result.predictions["label"] == result.predictions["prediction"]
    for source, metrics in get_method_metrics(result)["subgroups"]["source"].items():
        assert metrics["accuracy"]["value"] == pytest.approx(is_correct[sources == source].mean())


@pytest.fixture
def nonseparable_table(write_table):
    """The path of a table with overlapping classes: 500 training rows and 1,000 test rows."""
    labels = np.arange(1500) % 2
    features = np.random.default_rng(0).normal(size=(1500, 6)) + 0.6 * labels[:, None]
    return write_table(
        features=features,
        label=np.array(["normal", "COVID"])[labels],
        patient=None,
        split=np.repeat(["train", "test"], [500, 1000]),
    )


def test_threshold_achieves_target_sensitivity_on_test_set(nonseparable_table, tmp_path):
    covidjax.train(nonseparable_table, sensitivity=0.95).save(tmp_path / "model")
    result = covidjax.evaluate(nonseparable_table, model=tmp_path / "model")
    assert get_method_metrics(result)["sensitivity"]["value"] == pytest.approx(0.95, abs=0.03)
    predictions = result.predictions
    assert predictions["threshold"].max() < 0.5
    is_above_threshold = predictions["p_COVID"] >= predictions["threshold"]
    assert is_above_threshold.equals(predictions["prediction"] == "COVID")


@pytest.mark.parametrize("head", ["kernel", "bagged-dln"])
def test_probabilities_are_calibrated_and_match_predictions(nonseparable_table, head):
    result = covidjax.evaluate(nonseparable_table, head=head)
    assert get_method_metrics(result)["ece"]["value"] < 0.06
    predictions = result.predictions
    assert (predictions["p_COVID"] > 0.5).equals(predictions["prediction"] == "COVID")


def test_methods_score_at_chance_on_random_features(write_table):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40, 6)).repeat(3, axis=0) + rng.normal(0, 0.1, (120, 6))
    # MDA-BN's head is part of its network, so it cannot be fitted to a feature table.
    methods = [name for name in METHODS if name != "mdabn"]
    result = covidjax.evaluate(write_table(features=features), methods, folds=2)
    standard_error = 0.5 / 40**0.5  # of chance accuracy on 40 patients
    assert result.summary()["accuracy"].max() < 0.5 + 2.5 * standard_error
    assert len(result.metrics["differences"]) == 15
    findings = result.metrics["findings"]
    assert sum("not distinguishable from chance" in finding for finding in findings) >= 5


def test_network_head_and_calibration_ignore_test_labels(phantoms, image_model, empty_cache):
    data = covidjax.load_dataset(phantoms)
    flipped_labels = data.rows["label"].map({"COVID": "normal", "normal": "COVID"})
    rows = data.rows.assign(label=flipped_labels.where(data.in_split("test"), data.rows["label"]))
    flipped_data = dataclasses.replace(data, rows=rows)
    result = covidjax.evaluate(flipped_data, features="bddln-mini", epochs=1, region="image")
    [method_result] = result.method_results.values()
    [model] = method_result.models
    chex.assert_trees_all_equal(model.extractor.variables, image_model.extractor.variables)
    chex.assert_trees_all_equal(model.head_state, image_model.head_state)
    chex.assert_trees_all_equal(model.calibration, image_model.calibration)


def test_duplicate_table_rows_are_assigned_to_same_fold(write_table):
    features = np.random.default_rng(0).normal(size=(40, 20)).repeat(3, axis=0)
    result = covidjax.evaluate(write_table(features=features, patient=np.arange(120)))
    duplicate_group_ids = np.arange(120) // 3
    assert (result.predictions["fold"].groupby(duplicate_group_ids).nunique() == 1).all()


def test_protocol_is_not_by_patient_on_different_dataset(write_table):
    training_table = write_table(split=SPLIT_COLUMN)
    model = covidjax.train(training_table)
    assert covidjax.evaluate(training_table, model=model).metrics["protocol"].endswith("by patient")

    # Only the patient ids differ; the row and patient counts are equal.
    other_table = write_table(split=SPLIT_COLUMN, patient=100 + np.arange(120) // 3)
    metrics = covidjax.evaluate(other_table, model=model).metrics
    assert metrics["protocol"] == "saved model, tested on the test rows"
    assert validity_warnings.UNKNOWN_PATIENTS in metrics["warnings"]


@pytest.mark.parametrize(
    ("column_values", "expected_names"),
    [
        ([*range(1, 118), ">89", "inf", ""], ["1 to 30", "31 to 59", "60 to 88", "89 to 117"]),
        ([0] * 110 + list(range(1, 11)), ["0 to 0", "1 to 10"]),
        (["M", "M", "m", "F"] * 30, ["F", "M"]),
    ],
)
def test_subgroups_are_quartiles_or_categories(write_table, column_values, expected_names):
    data = covidjax.load_dataset(write_table())
    data = dataclasses.replace(data, rows=data.rows.assign(age=list(map(str, column_values))))
    subgroups = get_method_metrics(covidjax.evaluate(data, by="Age"))["subgroups"]["age"]
    assert list(subgroups)[:4] == expected_names
    assert sum(subgroup["count"] for subgroup in subgroups.values()) == 120
