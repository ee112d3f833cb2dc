"""End-to-end tests of the command line. Each command runs in a subprocess."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import covidjax


def assert_single_error(result, expected_text):
    assert result.returncode == 1
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error: ") == 1
    assert expected_text in result.stderr


def test_help_does_not_import_jax_or_sklearn(run_module):
    result = run_module("covidjax", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"jax", "sklearn"}


def test_demo_writes_report_and_model_offline(run_module, tmp_path):
    output_directory = tmp_path / "demo"
    options = ["--out", output_directory, "--patients", 40, "--epochs", 1]
    result = run_module("covidjax", "demo", *options, HF_HUB_OFFLINE="1")
    assert "synthetic" in result.stdout
    assert "covidjax evaluate" in result.stderr
    *command, model_path, manifest_path = result.stdout.splitlines()[-1].split()
    assert command[-2:] == ["covidjax", "serve"]
    assert Path(model_path).is_dir()
    assert Path(manifest_path).is_file()
    metrics = json.loads((output_directory / "metrics.json").read_text())
    accuracy = metrics["methods"]["bddln"]["accuracy"]
    rows = pd.read_csv(output_directory / "predictions.csv")
    assert accuracy["value"] == pytest.approx((rows["label"] == rows["prediction"]).mean())
    assert accuracy["low"] <= accuracy["value"] <= accuracy["high"]
    assert "synthetic" in (output_directory / "report.html").read_text(encoding="utf-8")

    model_directory = output_directory / "model"
    inputs = [output_directory / "phantoms" / rows["path"][0], "missing.png"]
    output_file = tmp_path / "out.csv"
    result = run_module(
        "covidjax", "predict", model_directory, *inputs, "--out", output_file, check=False
    )
    assert_single_error(result, "1 of 2 inputs have no prediction")
    assert pd.read_csv(output_file)["p_COVID"][0] == pytest.approx(rows["p_COVID"][0])


def test_train_and_evaluate_accept_feature_table(run_module, write_table, tmp_path):
    table_path = write_table(split=np.repeat(["train", "test"], 60))
    model_directory = tmp_path / "model"
    result = run_module("covidjax", "train", table_path, "--head", "dln", "--out", model_directory)
    assert "The positive class is COVID." in result.stderr
    options = ["--model", model_directory, "--out", tmp_path / "report"]
    result = run_module("covidjax", "evaluate", table_path, *options)
    assert "Balanced accuracy" in result.stdout
    assert len(pd.read_csv(tmp_path / "report/predictions.csv")) == 60


def test_train_rejects_missing_data_directory(run_module, tmp_path):
    result = run_module(
        "covidjax", "train", tmp_path / "missing", "--out", tmp_path / "model", check=False
    )
    assert_single_error(result, "missing does not exist")
    assert not list(tmp_path.iterdir())


def test_train_lists_all_unreadable_images_before_training(run_module, phantoms, tmp_path):
    data_directory = shutil.copytree(phantoms.parent, tmp_path / "data")
    (data_directory / "normal/phantom0000-0.png").write_bytes(b"not an image")
    (data_directory / "COVID/phantom0001-1.png").unlink()
    options = ["--method", "bddln", "--out", tmp_path / "model"]
    result = run_module("covidjax", "train", data_directory, *options, check=False)
    assert_single_error(result, "phantom0000-0.png: not a PNG")
    assert "phantom0001-1.png: No such file" in result.stderr
    assert "Epoch" not in result.stderr


@pytest.mark.parametrize(
    ("command", "output_name"),
    [("train", ""), ("evaluate", ""), ("embed", "user.npz"), ("predict", "user.csv")],
)
def test_command_refuses_to_overwrite_user_files(
    run_module, phantoms, tmp_path, command, output_name
):
    # With an empty output_name, the output is the directory that contains the user's file.
    user_file = tmp_path / (output_name or "notes.txt")
    user_file.write_text("path,label\n")
    inputs = [phantoms, phantoms] if command == "predict" else [phantoms]
    result = run_module("covidjax", command, *inputs, "--out", tmp_path / output_name, check=False)
    assert_single_error(result, "Refusing to overwrite")
    assert list(tmp_path.iterdir()) == [user_file]
    assert user_file.read_text() == "path,label\n"


def test_offline_train_error_suggests_weights_option(run_module, phantoms, tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run_module(
        "covidjax", "train", phantoms, "--out", tmp_path / "model", check=False, **environment
    )
    assert_single_error(result, "--weights")
    assert "--method blcov, which needs none" in result.stderr


@pytest.mark.usefixtures("optimized_compilation")
def test_real_xray_model_is_accurate_and_predicts_offline(run_module, real_data_root, tmp_path):
    data_directory = real_data_root / "data/chestxray8"
    options = ["--method", "bddln", "--features", "resnet18", "--out", tmp_path / "report"]
    run_module("covidjax", "evaluate", data_directory, *options, XLA_FLAGS="")
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert metrics["protocol"] == "5 folds, by patient"
    assert metrics["methods"]["bddln"]["balanced_accuracy"]["value"] >= 0.76

    model = covidjax.train(data_directory, "bddln", features="resnet18")
    model.save(tmp_path / "model")
    inputs = real_data_root / "data/full-size"
    empty_caches = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "COVIDJAX_CACHE")}
    result = run_module(
        "covidjax", "predict", tmp_path / "model", inputs, HF_HUB_OFFLINE="1", **empty_caches
    )
    actual = pd.read_csv(io.StringIO(result.stdout))
    expected = model.predict(inputs)
    np.testing.assert_allclose(actual.filter(like="p_"), expected.filter(like="p_"), atol=1e-5)
    assert actual["prediction"].tolist() == expected["prediction"].tolist()
