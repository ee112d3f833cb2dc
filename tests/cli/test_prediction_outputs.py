"""The outputs of ``predict`` when one lies inside another."""

from pathlib import Path

import pandas as pd
import pytest

import covidjax
from covidjax.cli.prediction_outputs import PredictionOutputs
from covidjax.data.loading import load_inputs
from covidjax.storage.staging import STAGING_PREFIX

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format-1"


def test_rerun_accepts_table_and_report_inside_heatmap_directory(tmp_path):
    model = covidjax.load_model(FORMAT_1_DIRECTORY / "dinov2-dense")
    directory = tmp_path / "maps"

    def write_outputs(image_name, table_name):
        report_file = directory / "pages/cases.html"
        outputs = PredictionOutputs.from_options(
            directory / table_name, report_file, directory, "scan"
        )
        data = load_inputs(FORMAT_1_DIRECTORY / image_name)
        outputs.write_predictions(model, data, model.predict(data), None)

    write_outputs("phantom0.png", "a.csv")
    stale_directory = directory / f"{STAGING_PREFIX}killed"
    stale_directory.mkdir()
    (stale_directory / "a.csv").write_text("path,predi")
    write_outputs("phantom1.png", "a.csv")
    write_outputs("phantom2.png", "b.csv")
    assert "phantom1" in pd.read_csv(directory / "a.csv")["path"][0]
    heatmap_names = [file.name for file in directory.glob("*.png")]
    assert heatmap_names == pd.read_csv(directory / "b.csv")["heatmap"].tolist()
    assert "phantom2" in (directory / "pages/cases.html").read_text(encoding="utf-8")
    assert not stale_directory.exists()

    (directory / "a.csv").write_text("edited")
    with pytest.raises(covidjax.InputError, match=r"Refusing to overwrite .* a\.csv"):
        write_outputs("phantom2.png", "b.csv")


def test_heatmap_directory_must_not_be_inside_output_file(tmp_path):
    with pytest.raises(covidjax.InputError, match="where --out writes a file"):
        PredictionOutputs.from_options(tmp_path / "a.csv", None, tmp_path / "a.csv/maps", "scan")
