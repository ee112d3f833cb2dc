"""External test sets, several saved models, and samples that are shared with the training data."""

import cv2
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import covidjax
from covidjax.data.read_options import ReadOptions
from covidjax.evaluation import cross_validation, validity_warnings
from covidjax.report.methods_section import build_methods_paragraphs
from covidjax.report.tables import build_metrics_table


def make_table(seed, row_count=120, shift=1.0, classes=("normal", "COVID")):
    """Return a feature table with two rows per patient."""
    labels = np.arange(row_count) // 2 % 2
    features = np.random.default_rng(seed).normal(size=(row_count, 6)) + shift * labels[:, None]
    return pd.DataFrame(features, columns=list("abcdef")).assign(
        label=np.array(classes)[labels], patient=[f"s{seed}-{i // 2}" for i in range(row_count)]
    )


def get_report_text(evaluation):
    return " ".join(evaluation.metrics["findings"] + evaluation.metrics["warnings"])


def test_external_predictions_are_those_of_a_model_trained_on_all_data():
    data, other = make_table(0), make_table(1)
    result = covidjax.evaluate(data, head="ridge", external={"other": other[other.columns[::-1]]})
    expected = covidjax.train(data, head="ridge").predict(other)["p_COVID"]
    np.testing.assert_allclose(result.external["other"].predictions["p_COVID"], expected, atol=1e-6)
    auc = result.metrics["external"]["other"]["methods"]["ridge"]["auc"]["value"]
    assert auc == pytest.approx(roc_auc_score(other["label"] == "COVID", expected))
    assert result.metrics["design"]["scheme"] == "cross-validation"
    assert validity_warnings.NO_EXTERNAL_VALIDATION not in result.metrics["warnings"]
    assert "not checked" not in get_report_text(result.external["other"])
    assert "other: Evaluation (external test)" in repr(result)


def test_shared_rows_and_their_patients_are_named_and_left_out():
    data, other = make_table(0), make_table(1)
    other.loc[[0, 1, 4], list("abcdef")] = data.loc[[0, 1, 4], list("abcdef")]
    [result] = covidjax.evaluate(data, head="ridge", external=other).external.values()
    paths = covidjax.load_dataset(other).rows["path"]
    assert result.metrics["training_overlap"] == list(paths[[0, 1, 4, 5]])
    assert list(result.predictions["path"]) == list(paths.drop([0, 1, 4, 5]))
    assert "3 of the 120 samples" in result.metrics["findings"][0]
    assert "left out, with 1 more of the same patients" in result.metrics["findings"][0]


@pytest.mark.usefixtures("small_radiomics")
def test_reencoded_training_images_are_left_out(tmp_path):
    manifest = covidjax.write_phantoms(tmp_path / "a", patients=20, size=128)
    rows = pd.read_csv(manifest).drop(columns=["split", "mask"], errors="ignore")
    is_training_row = rows["patient"].isin(rows["patient"].unique()[:14])
    rows[is_training_row].to_csv(tmp_path / "a" / "train.csv", index=False)
    image = cv2.imread(str(tmp_path / "a" / rows["path"][0]))
    cv2.imwrite(str(tmp_path / "a" / "copy.jpg"), cv2.resize(image, (160, 160)))
    other = pd.concat([rows[~is_training_row], rows[:1].assign(path="copy.jpg", patient="new")])
    other.to_csv(tmp_path / "a" / "other.csv", index=False)
    result = covidjax.evaluate(
        tmp_path / "a" / "train.csv",
        external=tmp_path / "a" / "other.csv",
        features="radiomics",
        head="ridge",
        region="image",
        folds=2,
    ).external["other.csv"]
    assert result.metrics["training_overlap"] == ["copy.jpg"]
    assert len(result.predictions) == (~is_training_row).sum()


def test_reordered_training_rows_are_recognized_and_kept_if_nothing_else_remains():
    data = make_table(0)
    result = covidjax.evaluate(data[data.columns[::-1]], model=covidjax.train(data, head="ridge"))
    assert result.metrics["findings"][0].startswith("120 of the 120")
    assert "describe the training data" in result.metrics["findings"][0]
    assert result.metrics["training_overlap"] == []
    for text in (build_methods_paragraphs(result)[0], build_metrics_table([result.metrics]).note):
        assert "120 of the tested samples matched the training data" in text
    assert "--" not in get_report_text(result)  # advises no option that the run cannot take


def test_rows_that_are_equal_by_chance_are_kept():
    data, other = make_table(0), make_table(1)
    for table in (data, other):
        table[list("abcdef")] = table[list("abcdef")].gt(0).astype(int)
    result = covidjax.evaluate(other, model=covidjax.train(data, head="ridge"))
    assert len(result.predictions) == 120
    assert "equal by chance" in result.metrics["findings"][0]


def test_reused_patient_ids_and_missing_ids_are_reported():
    data = make_table(0)
    external = {
        "reused": make_table(1).assign(patient=data["patient"]),
        "unknown": make_table(2).drop(columns="patient"),
    }
    results = covidjax.evaluate(data, head="ridge", external=external).external
    assert "also has 60 of these patient ids" in get_report_text(results["reused"])
    assert "were not checked to be new" in get_report_text(results["unknown"])


def test_options_apply_to_the_sets_that_have_their_columns(tmp_path):
    make_table(0).rename(columns={"label": "result"}).to_csv(tmp_path / "a.csv", index=False)
    other = make_table(1, classes=("healthy", "covid")).assign(ward=["x", "y", "z"] * 40)
    other.to_csv(tmp_path / "b.csv", index=False)
    options = ReadOptions({"label": "result"}, {"healthy": "normal"}, {"ward": ("x", "y")})
    result = covidjax.evaluate(
        tmp_path / "a.csv",
        head="ridge",
        external=tmp_path / "b.csv",
        by="ward",
        read_options=options,
    )
    assert len(result.predictions) == 120
    assert result.metrics["methods"]["ridge"]["subgroups"] == {}
    subgroups = result.metrics["external"]["b.csv"]["methods"]["ridge"]["subgroups"]
    assert {name: s["count"] for name, s in subgroups["ward"].items()} == {"x": 40, "y": 40}
    for flag in ("--external=b.csv", "--where=ward=x,y", "--label-map=healthy=normal"):
        assert flag in result.metrics["command"]
    assert "In b.csv, only rows with ward x or y" in build_methods_paragraphs(result)[0]


@pytest.mark.parametrize(
    ("external", "options", "message"),
    [
        (make_table(1, classes=("healthy", "COVID")), {}, "external set .*'healthy': 'normal'"),
        (make_table(1).drop(columns="a"), {}, "lacks the model's features a"),
        (make_table(1), {"by": "ward"}, "no such column"),
    ],
)
def test_invalid_external_set_is_rejected_before_training(monkeypatch, external, options, message):
    monkeypatch.setattr(cross_validation, "fit_model", None)
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.evaluate(make_table(0), external=external, **options)


def test_saved_models_are_compared_on_rows_that_neither_was_trained_on(tmp_path):
    first, second = make_table(0), make_table(1, shift=-1, classes=("normal", "Covid"))
    covidjax.train(first, head="ridge").save(tmp_path / "north" / "model")
    covidjax.train(second.drop(columns="f"), head="ridge").save(tmp_path / "south" / "model")
    data = pd.concat([first[:4], second[:6], make_table(2)], ignore_index=True)
    result = covidjax.evaluate(data, model=[tmp_path / n / "model" for n in ("north", "south")])
    assert list(result.summary().index) == ["north/model", "south/model"]
    assert len(result.metrics["training_overlap"]) == 10
    assert result.predictions["method"].value_counts().tolist() == [120, 120]
    assert result.metrics["differences"][0]["auc"]["low"] > 0.5
    assert "south/model is below chance" in get_report_text(result)
    assert result.metrics["protocol"].startswith("2 saved models, tested on all rows except")
    assert result.folds is None


def test_saved_models_with_different_classes_are_rejected():
    tables = make_table(0), make_table(1, classes=("other", "COVID"))
    with pytest.raises(covidjax.InputError, match="must have the same classes"):
        covidjax.evaluate(tables[0], model=[covidjax.train(t, head="ridge") for t in tables])


def test_external_set_is_not_named_like_the_data(tmp_path):
    files = [tmp_path / name / "table.csv" for name in "ab"]
    for seed, file in enumerate(files):
        file.parent.mkdir()
        make_table(seed).to_csv(file, index=False)
    result = covidjax.evaluate(files[0], head="ridge", external=files[1])
    assert (
        "of table.csv and applied unchanged to b/table.csv" in build_methods_paragraphs(result)[0]
    )


def test_feature_can_define_subgroups():
    data, other = (make_table(seed).assign(f=[0, 1, 1] * 40) for seed in (0, 1))
    result = covidjax.evaluate(data, head="ridge", by="F", external={"other": other})
    assert result.method_results["ridge"].models[0].card["feature_names"] == list("abcdef")
    for metrics in (result.metrics, result.metrics["external"]["other"]):
        subgroups = metrics["methods"]["ridge"]["subgroups"]["f"]
        assert {name: group["count"] for name, group in subgroups.items()} == {"0": 40, "1": 80}


@pytest.mark.parametrize("positive", [None, "covid"])
def test_decision_rule_names_its_class_if_another_is_reported_as_positive(positive):
    model = covidjax.train(make_table(0), head="ridge", positive="normal", sensitivity=0.9)
    metrics = covidjax.evaluate(make_table(1), model=model, positive=positive).metrics
    rule = metrics["methods"]["ridge"]["decision_rule"]
    assert rule.endswith("with normal as its positive class") == (positive is not None)


def test_models_with_equal_directory_names_are_distinguished(tmp_path):
    directories = [tmp_path / name / "model" for name in "ab"]
    for seed, directory in enumerate(directories):
        covidjax.train(make_table(seed), head="ridge").save(directory)
    metrics = covidjax.evaluate(make_table(0), model=directories).metrics
    assert "--model=a/model --model=b/model" in metrics["command"]
    assert metrics["findings"][0].endswith("is not with the training data of b/model.")


def test_patients_of_the_given_test_rows_are_not_reported_as_training_patients():
    data = make_table(0).assign(split=np.repeat(["train", "test"], [80, 40]))
    other = make_table(1)[76:].assign(patient=data["patient"])
    result = covidjax.evaluate(data, head="ridge", external={"other": other}).external["other"]
    assert "also has 2 of these patient ids (s0-38, s0-39)" in get_report_text(result)
