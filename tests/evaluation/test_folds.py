"""Folds that are written and read back, and repeated cross-validation."""

import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.storage.atomic_write import write_csv


@pytest.fixture
def table():
    labels = np.arange(120) // 2 % 2
    features = np.random.default_rng(0).normal(size=(120, 6)) + 0.6 * labels[:, None]
    return pd.DataFrame(features, columns=list("abcdef")).assign(
        label=np.array(["normal", "COVID"])[labels], patient=np.arange(120) // 2
    )


@pytest.mark.parametrize("has_split", [False, True])
def test_written_folds_reproduce_the_predictions(table, tmp_path, has_split):
    if has_split:
        table["split"] = np.repeat(["train", "val", "test"], [72, 16, 32])
    expected = covidjax.evaluate(table, head="ridge", folds=None if has_split else 11)
    write_csv(expected.folds[::-1], tmp_path / "folds.csv")
    from_file = covidjax.evaluate(table, head="ridge", fold_column=tmp_path / "folds.csv")
    pd.testing.assert_frame_equal(from_file.predictions, expected.predictions)
    merged = table.assign(Fold=expected.folds["fold"])
    from_column = covidjax.evaluate(merged, head="ridge", fold_column="fold")
    pd.testing.assert_frame_equal(from_column.predictions, expected.predictions)


def test_fold_column_is_not_a_feature(table):
    result = covidjax.evaluate(table.assign(g=table["patient"] % 3), head="ridge", fold_column="G")
    assert result.method_results["ridge"].models[0].card["feature_names"] == list("abcdef")
    assert result.predictions["fold"].tolist() == (table["patient"] % 3 + 1).tolist()
    assert result.metrics["protocol"] == "3 given folds, by patient"


def test_given_folds_do_not_train_on_duplicates_of_test_rows(table):
    table.loc[2, list("abcdef")] = table.loc[0, list("abcdef")]
    result = covidjax.evaluate(
        table.assign(fold=table["patient"] % 3), head="ridge", fold_column="fold"
    )
    assert [len(data) for data in result.method_results["ridge"].training_data] == [78, 78, 80]


@pytest.mark.parametrize(
    ("folds", "options", "message"),
    [
        (np.arange(120) % 3, {}, "60 patients in more than one fold"),
        (np.zeros(120, int), {}, "different values, got 1"),
        (np.arange(120) // 40, {"folds": 3}, "Omit `folds=3`"),
        (np.arange(120) // 2 % 2, {}, "no training rows of the class"),
        (np.arange(120) // 40, {"fold_column": "other"}, "no such column"),
        (np.arange(120) // 40, {"repeats": 0}, "`repeats` must be an integer from 1"),
    ],
)
def test_invalid_folds_are_rejected(table, folds, options, message):
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.evaluate(table.assign(fold=folds), **{"fold_column": "fold"} | options)


@pytest.mark.parametrize(("is_rare", "penalty"), [(False, 1.0), (True, None)])
def test_repeats_equal_separate_runs_with_their_seeds(table, is_rare, penalty):
    if is_rare:
        table.loc[30:, "label"] = "normal"
    options = {"head": "elm", "head_options": {"n_hidden": 20, "penalty": penalty}}
    summary = covidjax.evaluate(table, seed=4, repeats=np.int64(3), **options).summary().iloc[0]
    runs = pd.concat([covidjax.evaluate(table, seed=s, **options).summary() for s in (4, 5, 6)])
    for name in ("accuracy", "auc", "sensitivity", "brier"):
        assert summary[name] == runs[name].iloc[0]
        assert summary[f"{name}_low"] < summary[name] < summary[f"{name}_high"]
        assert summary[f"{name}_mean"] == pytest.approx(runs[name].mean(), abs=1e-4)
        assert summary[f"{name}_std"] == pytest.approx(runs[name].std(), abs=1e-4)
    assert summary["auc_std"] > 0


@pytest.mark.slow
@pytest.mark.usefixtures("small_radiomics")
def test_written_folds_are_a_manifest_of_the_scans(phantoms, tmp_path):
    options = {"features": "radiomics", "head": "ridge", "region": "image"}
    expected = covidjax.evaluate(phantoms, folds=2, seed=1, **options)
    covidjax.write_report(expected, tmp_path / "report")
    folds_file = tmp_path / "report" / "folds.csv"
    row = pd.read_csv(folds_file).iloc[0]
    assert (folds_file.parent / row["directory"] / row["path"]).is_file()
    actual = covidjax.evaluate(folds_file, fold_column="fold", seed=1, **options)
    pd.testing.assert_frame_equal(
        actual.predictions.drop(columns="path"), expected.predictions.drop(columns="path")
    )


def test_numeric_fold_column_keeps_its_digits_and_is_not_required_of_external_sets(table):
    data = table.assign(g=20200101 + table["patient"] % 3)
    other = table.assign(a=table["a"] + 1, b=table["b"] - 1)
    result = covidjax.evaluate(data, head="ridge", fold_column="g", external={"other": other})
    assert result.predictions["fold"].tolist() == (table["patient"] % 3 + 1).tolist()
    assert len(result.external["other"].predictions) == 120
