"""The paths that outputs show: archive members, names that are not UTF-8, and relative paths."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import covidjax
from covidjax.cli.commands import run_predict_command, run_segment_command

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format-1"
MODEL_DIRECTORY = FORMAT_1_DIRECTORY / "dinov2-dense"
IMAGES = [FORMAT_1_DIRECTORY / f"phantom{index}.png" for index in range(3)]
requires_byte_names = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's names")


@pytest.fixture(autouse=True)
def _enter_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_scans(*paths):
    for path, image in zip(map(Path, paths), IMAGES, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, path)


def run_predict(*inputs):
    outputs = {"out": Path("p.csv"), "report": Path("cases.html"), "heatmaps": Path("maps")}
    run_predict_command(MODEL_DIRECTORY, list(map(Path, inputs)), **outputs)
    return pd.read_csv("p.csv")


def assert_predictions_match_images(table, indices):
    expected = covidjax.load_model(MODEL_DIRECTORY).predict([IMAGES[i] for i in indices])
    assert table["p_COVID"].tolist() == pytest.approx(expected["p_COVID"].tolist(), abs=1e-6)


def test_predictions_name_archive_members():
    write_scans("scans/a.png", "scans/b/c.png")
    shutil.copy(shutil.make_archive("a", "zip", ".", "scans"), "copy.zip")
    table = run_predict("a.zip", "copy.zip")
    assert table["path"].tolist() == [
        f"{archive}/scans/{name}"
        for archive in ("a.zip", "copy.zip")
        for name in ("a.png", "b/c.png")
    ]
    assert_predictions_match_images(table, [0, 1, 0, 1])


def test_archive_dataset_never_shows_cache_path(empty_cache):
    write_scans("scans/COVID/a.png", "scans/normal/b.png")
    Path("scans/normal/c.nii").write_text("not a volume")
    data = covidjax.load_dataset(Path(shutil.make_archive("a", "zip", "scans")).name)
    assert data.rows["label"].tolist() == ["COVID", "normal", "normal"]
    assert data.files[1].read_bytes() == IMAGES[1].read_bytes()
    with pytest.raises(covidjax.InputError, match=r"\n  a\.zip/normal/c\.nii: ") as error:
        covidjax.embed(data, "radiomics")
    assert str(empty_cache) not in str(error.value)
    shutil.make_archive("flat", "zip", "scans/COVID")
    with pytest.raises(covidjax.InputError, match=r"flat\.zip"):
        covidjax.load_dataset("flat.zip")


@requires_byte_names
def test_predict_escapes_names_that_are_not_utf8():
    paths = [
        os.fsdecode(name) for name in (b"scans/caf\xe8.png", b"scans/caf\xe9.png", b"\xff.png")
    ]
    write_scans(*paths)
    table = run_predict("scans", paths[2])
    assert table["path"].tolist() == [r"scans/caf\xe8.png", r"scans/caf\xe9.png", r"\xff.png"]
    assert_predictions_match_images(table, [0, 1, 2])


@requires_byte_names
def test_class_and_patient_directories_need_not_be_utf8():
    names = (b"s/C\xe9/M\xfcller/a.png", b"s/C\xe9/M\xf6ller/a.png", b"s/C\xe8/b.png")
    write_scans(*map(os.fsdecode, names))
    data = covidjax.load_dataset("s")
    assert data.rows["label"].tolist() == [r"C\xe8", r"C\xe9", r"C\xe9"]
    assert data.rows["patient"].tolist() == ["", r"M\xf6ller", r"M\xfcller"]
    assert [file.read_bytes() for file in data.files] == [i.read_bytes() for i in IMAGES[::-1]]


def test_relative_inputs_give_relative_paths(phantoms):
    write_scans("scans/a.png")
    Path("scans/list.csv").write_text("path\na.png\n")
    assert run_predict("scans/list.csv")["path"].tolist() == ["scans/a.png"]
    shutil.copy(covidjax.load_dataset(phantoms).files[0], "scans/a.png")
    run_segment_command([Path("scans/list.csv")], Path("masks"))
    assert pd.read_csv("masks/masks.csv")["path"].tolist() == ["../scans/a.png"]
