"""The files of an evaluation's report, and the truth of its sentences for each design."""

import html
import io
import re

import numpy as np
import pandas as pd
import pytest
import rich
from report_fixtures import (
    POSITIVE_CLASS,
    UNSAFE_CLASSES,
    UNSAFE_MODEL_NAMES,
    evaluate_unsafe_models,
    make_feature_table,
)

import covidjax
from covidjax.report import descriptions, methods_section, plots
from covidjax.report.terminal_tables import format_evaluation_summary

EXTERNAL_SET = "=site $2$ {é}.csv"
PATIENT_IDS = np.arange(120) // 3


def read_page_text(directory):
    page = (directory / "report.html").read_text("utf-8")
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def render_terminal_text(evaluation):
    stream = io.StringIO()
    rich.console.Console(file=stream, width=500).print(
        format_evaluation_summary(evaluation.metrics)
    )
    return stream.getvalue()


@pytest.fixture(scope="module")
def unsafe_evaluation(tmp_path_factory):
    return evaluate_unsafe_models(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def report_directory(unsafe_evaluation, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    covidjax.write_report(unsafe_evaluation, directory)
    return directory


@pytest.fixture
def render_outputs(tmp_path, monkeypatch):
    """Return a function that gives the text of the page, methods.md and the terminal summary."""
    monkeypatch.setattr(plots, "write_figures", lambda *_: [])  # they take most of the time

    def render_evaluation(evaluation):
        covidjax.write_report(evaluation, tmp_path / "report")
        methods = (tmp_path / "report/methods.md").read_text("utf-8")
        return read_page_text(tmp_path / "report"), methods, render_terminal_text(evaluation)

    return render_evaluation


def test_each_set_has_predictions_and_figures(report_directory):
    prefix = "external-1-_site_2_é_csv-"
    assert len(pd.read_csv(report_directory / f"{prefix}predictions.csv")) == 2 * 120
    figure_names = {file.name for file in (report_directory / "figures").iterdir()}
    assert len(figure_names) == 2 * 5 * 2
    assert {"roc.pdf", f"{prefix}roc.pdf", f"{prefix}decision_curve.png"} <= figure_names
    assert not (report_directory / "folds.csv").exists()
    assert not (report_directory / "tables/repeats.csv").exists()


def test_metric_tables_match_the_predictions(report_directory, unsafe_evaluation):
    table = pd.read_csv(report_directory / "tables/metrics.csv")
    assert (table.dtypes[["value", "low", "high"]] == "float64").all()
    rows = table[table["metric"] == "accuracy"].set_index(["set", "method"])
    set_name = f"'{EXTERNAL_SET} (external)"  # the apostrophe disables the formula
    for name, predictions in unsafe_evaluation.external[EXTERNAL_SET].predictions.groupby("method"):
        expected = (predictions["label"] == predictions["prediction"]).mean()
        row = rows.loc[set_name, name]
        assert row["value"] == pytest.approx(expected)
        assert pd.isna(row["min_threshold"]) == predictions["threshold"].isna().all()
        cell = f"{100 * expected:.1f} ({100 * row['low']:.1f}–{100 * row['high']:.1f})"
        assert cell in (report_directory / "tables/metrics.md").read_text("utf-8")
        assert cell.replace("–", "--") in (report_directory / "tables/metrics.tex").read_text(
            "utf-8"
        )
        assert cell in read_page_text(report_directory)


def test_cohort_class_and_subgroup_tables_match_the_data(report_directory, unsafe_evaluation):
    cohort = pd.read_csv(report_directory / "tables/cohort.csv")
    own, external = (rows for _, rows in cohort.groupby("set", sort=False))
    assert list(own["count"]) == [120, 40, 42, 39, 39, 60, 60]
    assert list(external["count"]) == [120, 120, 42, 39, 39, 3]
    assert list(external["characteristic"][:2]) == ["Samples", "No patient id"]

    rows = unsafe_evaluation.predictions[:120]
    is_correct = rows["label"] == rows["prediction"]
    per_class = pd.read_csv(report_directory / "tables/per_class.csv").iloc[0]
    assert list(per_class[["class", "metric"]]) == [POSITIVE_CLASS, "sensitivity"]
    assert per_class["value"] == pytest.approx(is_correct[rows["label"] == POSITIVE_CLASS].mean())
    subgroups = pd.read_csv(report_directory / "tables/subgroups.csv")
    subgroup = subgroups[subgroups["subgroup"].str.startswith("[a]")].iloc[0]
    assert subgroup["value"] == pytest.approx(is_correct[:60].mean())


def test_differences_have_both_p_values_in_every_output(report_directory, unsafe_evaluation):
    expected = unsafe_evaluation.metrics["differences"][0]["balanced_accuracy"]
    table = pd.read_csv(report_directory / "tables/differences.csv")
    row = table[table["metric"] == "balanced_accuracy"].iloc[0]
    assert dict(row[list(expected)]) == pytest.approx(expected)
    pattern = rf"{expected['p_value']:.3f}\W+{expected['p_adjusted']:.3f}"
    assert re.search(pattern, read_page_text(report_directory))
    assert re.search(pattern, render_terminal_text(unsafe_evaluation))
    assert re.search(pattern, (report_directory / "tables/differences.tex").read_text("utf-8"))


def test_saved_models_are_never_described_as_trained_here(report_directory, unsafe_evaluation):
    page, terminal = read_page_text(report_directory), render_terminal_text(unsafe_evaluation)
    threshold = unsafe_evaluation.method_results[UNSAFE_MODEL_NAMES[0]].models[0].card["threshold"]
    for text in (page, terminal):
        assert "Test of 2 saved models" in text
        assert "Overview" in text
        assert f"sensitivity of 90 % on held-out training samples ({100 * threshold:.3g} %)" in text
        assert f"The decision rule of {UNSAFE_MODEL_NAMES[1]} was the most probable class." in text
        assert all(name in text for name in (*UNSAFE_CLASSES, EXTERNAL_SET))
        assert "cross-validation" not in text
    assert "trained earlier on 120 samples" in page
    assert "was trained on 120" not in page


def test_page_names_the_training_overlap(report_directory, unsafe_evaluation):
    paths = unsafe_evaluation.metrics["external"][EXTERNAL_SET]["training_overlap"]
    expected = f"3 samples of {EXTERNAL_SET} were left out for overlap with the training data."
    assert " ".join([expected, *paths]) in read_page_text(report_directory)


def test_sets_with_different_units_are_described_separately(report_directory):
    page = read_page_text(report_directory)
    assert "(saved model), the 95 % intervals cover the sampling of patients." in page
    assert "(external), the 95 % intervals cover the sampling of individual cases" in page


@pytest.mark.parametrize(
    ("columns", "options", "title", "expected", "unexpected"),
    [
        (
            {},
            {"folds": 3},
            "3-fold cross-validation",
            [
                "stratified 3-fold",
                "No patient was in both",
                "sampling of patients.",
                "`--external`",
            ],
            ["did not rule out", "external test", "seeds"],
        ),
        (
            {"patient": None},
            {},
            "5-fold cross-validation",
            ["may be on both sides", "individual cases", "by sample", "did not rule out"],
            ["sampling of patients", "by patient", "No patient was"],
        ),
        (
            {"patient": np.where(PATIENT_IDS < 4, "", PATIENT_IDS.astype(str))},
            {},
            "5-fold cross-validation",
            ["some samples had no id", "without a patient id as one", "by patient where known"],
            ["No patient was"],
        ),
        (
            {},
            {"split": "image"},
            "5-fold cross-validation",
            ["may be on both sides", "sampling of patients.", "did not rule out"],
            ["No patient was"],
        ),
        (
            {"split": np.repeat(["train", "test"], [90, 30])},
            {},
            "Test on the given split",
            ["training on 90 feature rows of 30 patients", "testing on 30 feature rows"],
            ["-fold", "pooled"],
        ),
        (
            {"source": np.repeat(["a", "b", "c", "d"], 30)},
            {"split": "source"},
            "Leave-one-source-out validation",
            ["each of its 4 sources", "separate institutions"],
            ["-fold"],
        ),
        (
            {"part": [f"part {index}" for index in PATIENT_IDS // 10]},
            {"fold_column": "part"},
            "4-fold cross-validation",
            ["the 4 given folds"],
            ["stratified 4-fold", "without a fold"],
        ),
        (
            {"part": [f"part {index}" if index else "" for index in PATIENT_IDS // 10]},
            {"fold_column": "part"},
            "3-fold cross-validation",
            ["(90 feature rows", "also included 30 more samples without a fold"],
            [],
        ),
    ],
    ids=["patient", "no_ids", "some_ids", "image", "given", "source", "fold_column", "blank_fold"],
)
def test_sentences_follow_the_design(render_outputs, columns, options, title, expected, unexpected):
    evaluation = covidjax.evaluate(make_feature_table(**columns), head="ridge", **options)
    page, methods, terminal = render_outputs(evaluation)
    assert f"covidjax {title}" in page
    assert terminal.startswith(title)
    text = page + methods + terminal
    assert [phrase for phrase in expected if phrase not in text] == []
    assert [phrase for phrase in unexpected if phrase in text] == []


def test_repeats_folds_and_external_sets_of_a_cross_validation(render_outputs, tmp_path):
    external = {"a b": make_feature_table(seed=1), "A?b": make_feature_table(seed=2)[:60]}
    evaluation = covidjax.evaluate(make_feature_table(), head="ridge", repeats=3, external=external)
    page, methods, terminal = render_outputs(evaluation)
    values = 100 * np.array(
        evaluation.metrics["methods"]["ridge"]["repeats"]["metrics"]["auc"]["values"]
    )
    for text in (page, terminal):
        assert "5-fold cross-validation and external test" in text
        assert f"{values.mean():.1f} ± {values.std(ddof=1):.1f}" in text
        assert "A?b (external)" in text
    assert "each method was trained on 120 samples (60 COVID, 60 normal)" in methods
    assert "repeated with 3 seeds" in methods
    assert "A robustness analysis" not in methods

    directory = tmp_path / "report"
    repeats = pd.read_csv(directory / "tables/repeats.csv").set_index("metric")
    assert list(100 * repeats.loc["auc", ["seed_0", "seed_1", "seed_2"]]) == pytest.approx(values)
    assert list(pd.read_csv(directory / "folds.csv")["fold"]) == list(
        evaluation.predictions["fold"]
    )
    assert len(pd.read_csv(directory / "external-2-A_b-predictions.csv")) == 60
    assert pd.read_csv(directory / "tables/cohort.csv")["set"].nunique() == 3


def test_methods_state_row_filters_and_label_maps():
    table = make_feature_table(("COVID-19", "normal", "other"), view=["PA", "AP", "L"] * 40)
    label_map = {"COVID*": "COVID", "other": None}
    data = covidjax.load_dataset(table, label_map=label_map, where={"view": ["PA", "AP"]})
    text = methods_section.build_methods_paragraphs(covidjax.evaluate(data, head="ridge"))[0]
    assert "only rows with view PA or AP were used" in text
    assert "COVID* to COVID; other to exclusion." in text


def test_saved_model_on_one_class_without_a_positive_class(tmp_path):
    table = make_feature_table(("a", "b"), seed=1)
    model = covidjax.train(make_feature_table(("a", "b")), head="ridge")
    evaluation = covidjax.evaluate(table[table["label"] == "a"], model=model)
    covidjax.write_report(evaluation, tmp_path)
    assert {file.stem for file in (tmp_path / "figures").iterdir()} == {"confusion"}
    page = read_page_text(tmp_path)
    assert "Test of a saved model" in page
    assert "The positive class" not in page
    assert "Sensitivity, a" in render_terminal_text(evaluation)


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ([None, None], "RULE"),
        ([0.9999], "RULE (99.99 %)"),
        ([0.00125], "RULE (0.125 %)"),
        ([0.4, 0.25, 0.3], "RULE (25–40 % over 3 folds)"),
        ([0.4, None, 0.4], "RULE (40 % in 2 of 3 folds)"),
    ],
)
def test_decision_rule_states_the_thresholds(thresholds, expected):
    method = {"decision_rule": "RULE", "thresholds": thresholds}
    actual = descriptions.describe_decision_rules([{"methods": {"a": method}}])
    assert actual == f"The decision rule of a was {expected}."


def test_decision_rule_of_the_external_test_is_stated_if_it_differs():
    unchanged = {"decision_rule": "RULE", "thresholds": [0.5]}
    test_sets = [
        {"methods": {"a": {"decision_rule": "RULE", "thresholds": thresholds}, "b": unchanged}}
        for thresholds in ([0.1, 0.3], [0.2])
    ]
    assert descriptions.describe_decision_rules(test_sets) == (
        "The decision rule of a and b was RULE (a: 10–30 % over 2 folds; b: 50 %). "
        "The decision rule of a in the external test was RULE (20 %)."
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "net features of the lungs. Its probabilities were calibrated"),
        ({"pretrained_weights": "hub"}, "(pretrained weights from hub, frozen)"),
        ({"pretrained_weights": "hub", "epochs": 3}, "hub, trained for at most 3 epochs)"),
        ({"backbones": {"net": {"image_size": 168}}}, "the lungs (input size 168)"),
        ({"region": "image"}, "of the whole image."),
        ({"region": "image", "preprocessing": {"masked": True}}, "the image inside its mask"),
        ({"features": None}, "to precomputed features."),
        ({"calibrated_on": 0}, "in 1 of 2 folds"),
        ({"search_grid": {"n_hidden": [5, 9]}}, "n_hidden chosen from [5, 9] by inner cross-"),
        (
            {"head_settings": {"n_hidden": 5, "penalty": 2}},
            "(n_hidden 5; penalty chosen in each fold)",
        ),
    ],
)
def test_method_description_follows_the_cards(changes, expected):
    card = {"features": "net", "region": "lungs", "preprocessing": None, "calibrated_on": 10}
    card |= {"backbones": {}, "head": "elm", "head_settings": {"n_hidden": 5, "penalty": 1}}
    assert expected in methods_section.describe_models([card | changes, card])


def test_uncalibrated_model_is_described_as_such():
    card = {"features": None, "calibrated_on": 0, "head": "ridge"}
    card["head_settings"] = {"kind": "ridge", "n_hidden": 1000}
    assert methods_section.describe_models([card]) == (
        "applied the classifier ridge (default settings) to precomputed features. "
        "Its probabilities were not calibrated."
    )


@pytest.mark.parametrize(
    ("pooling", "expected"), [(None, "by their mean."), ({"sharpness": 3}, "by the log-mean-exp")]
)
def test_methods_state_the_pooling_of_volumes(pooling, expected):
    evaluation = covidjax.evaluate(make_feature_table(), head="ridge", folds=2)
    assert "slices" not in methods_section.build_methods_paragraphs(evaluation)[1]
    result = evaluation.method_results["ridge"]
    result.table["suspicious_slice"] = 0  # as in the predictions for volumes
    for model in result.models:
        model.card["slice_pooling"] = pooling
    assert expected in methods_section.build_methods_paragraphs(evaluation)[1]
