"""The viewer's API: the worklist, labels, the CSV file, pixels and layers."""

import io
import logging
import shutil
import threading

import cv2
import numpy as np
import pandas as pd
import pytest
from scan_files import write_series
from serving_helpers import (
    make_ct_volume,
    make_zip,
    open_client,
    post_files,
    read_files,
    wait_for_scores,
)

import covidjax
from covidjax.data.read_options import ReadOptions
from covidjax.serving import scorer
from covidjax.serving.cases import index_inputs


@pytest.fixture
def client(radiomics_model):
    with open_client(radiomics_model) as test_client:
        yield test_client


@pytest.fixture
def scans(phantoms, tmp_path):
    """A directory with two images in each of two class directories."""
    for source, name in (("COVID", "covid"), ("normal", "Normal")):
        (tmp_path / "scans" / name).mkdir(parents=True)
        for file in sorted((phantoms.parent / source).iterdir())[:8:4]:
            shutil.copy(file, tmp_path / "scans" / name)
    return tmp_path / "scans"


def list_labels(model, *paths, **options):
    return [case.label for case in index_inputs(model, paths, ReadOptions(**options))]


def read_pixels(client, path):
    response = client.get(f"{path}/pixels")
    width, slope, intercept = (
        float(response.headers[f"X-{n}"]) for n in ("Width", "Slope", "Intercept")
    )
    return slope * np.frombuffer(response.content, "<u2").reshape(-1, int(width)) + intercept


def test_labels_come_from_directories_archives_and_manifests(radiomics_model, scans):
    model = radiomics_model
    files = sorted(scans.glob("*/*"))
    expected = ["normal", "normal", "COVID", "COVID"]
    archive = scans.with_suffix(".zip")
    archive.write_bytes(make_zip(read_files(files, scans)))
    for paths in ([scans], [archive], files, [scans / "Normal", scans / "covid"]):
        assert list_labels(model, *paths) == expected

    assert list_labels(model, scans / "covid") == [None] * 2
    assert list_labels(model, scans, label_map={"cov*": "COVID", "*": "normal"}) == expected
    assert list_labels(model, scans, label_map={"Normal": ""}) == ["COVID"] * 2

    (scans / "Normal").rename(scans / "patient-1")
    (scans / "covid").rename(scans / "patient-2")
    assert list_labels(model, scans) == [None] * 4
    sheet = pd.DataFrame({"path": sorted(scans.glob("*/*")), "label": ["1", "1", "0", "flu"]})
    sheet.to_csv(scans / "labels.csv", index=False)
    labels = list_labels(model, scans / "labels.csv", label_map={"1": "covid", "0": "normal"})
    assert labels == ["COVID", "COVID", "normal", "flu"]
    sheet.assign(label=["COVID", "", "", "normal"]).to_csv(scans / "labels.csv", index=False)
    assert list_labels(model, scans / "labels.csv") == ["COVID", None, None, "normal"]


def test_other_class_names_get_a_suggested_label_map(radiomics_model, scans, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("covidjax"), "propagate", True)
    (scans / "covid").rename(scans / "Covid-19")
    (scans / "Normal").rename(scans / "No_findings")
    assert list_labels(radiomics_model, scans) == ["Covid-19"] * 2 + ["No_findings"] * 2
    label_map = {"No_findings": "normal", "Covid-19": "COVID"}
    assert f"label_map={label_map}" in caplog.text
    caplog.clear()
    labels = list_labels(radiomics_model, scans, label_map=label_map)
    assert labels == ["COVID"] * 2 + ["normal"] * 2
    assert not caplog.text


def test_rows_appear_before_their_scores(client, scans, monkeypatch):
    may_score = threading.Event()
    monkeypatch.setattr(scorer, "verify_scan", lambda _: may_score.wait(60))
    client.service.worklist.add_cases(index_inputs(client.service.model, [scans], ReadOptions()))
    first = client.get("/v1/cases").json()
    pending_csv = client.get("/v1/predictions.csv").text
    may_score.set()
    assert [row["prediction"] for row in first["cases"]] == [None] * 4
    assert pending_csv.count("it has not been scored yet") == 4

    rows = wait_for_scores(client)
    assert [row["mistake"] for row in rows] == [row["label"] != row["prediction"] for row in rows]
    second = client.get("/v1/cases", params={"since": first["revision"]}).json()
    assert (second["cases"], second["is_complete"]) == (rows, False)
    assert client.get("/v1/cases", params={"since": second["revision"]}).json()["cases"] == []

    [upload_id] = post_files(client, [("a.png", b"")], "/v1/cases").json()["ids"]
    client.delete("/v1/uploads")
    third = client.get("/v1/cases", params={"since": second["revision"]}).json()
    assert (third["cases"], third["is_complete"]) == (rows, True)
    assert client.get(f"/v1/cases/{upload_id}").status_code == 404


def test_csv_has_the_table_of_predict_and_escapes_formulas(client, radiomics_model, scans):
    write_series(scans / "covid/series", make_ct_volume())
    (scans / "covid/damaged.png").write_bytes(b"")
    client.service.worklist.add_cases(index_inputs(radiomics_model, [scans], ReadOptions()))
    post_files(client, [("=1+1.png", b"")], "/v1/cases")
    wait_for_scores(client)
    actual = pd.read_csv(io.StringIO(client.get("/v1/predictions.csv").text))
    assert actual["path"].iloc[-1] == "'=1+1.png"
    expected = pd.read_csv(io.StringIO(radiomics_model.predict(scans).to_csv(index=False)))
    pd.testing.assert_frame_equal(
        actual.drop(columns=["label", "mistake"])[:-1], expected, atol=1e-3
    )


def test_ct_pixels_are_hounsfield_units(client, tmp_path):
    volume = make_ct_volume()[:, 4:]
    files = read_files(write_series(tmp_path, volume).iterdir())
    [case_id] = post_files(client, files, "/v1/cases").json()["ids"]
    path = f"/v1/cases/{case_id}"
    details = client.get(path).json()
    assert (details["slice_count"], details["is_hounsfield"]) == (6, True)
    assert details["window"] == [-600, 1500]
    np.testing.assert_array_equal(read_pixels(client, f"{path}/slices/5"), volume[4])
    for suffix in ("0/pixels", "7/pixels", "1/heatmaps/2"):
        assert client.get(f"{path}/slices/{suffix}").status_code == 404


def test_layers_match_the_model(client, radiomics_model, scans):
    file = min(scans.glob("covid/*"))
    pixels = cv2.resize(cv2.imread(file, cv2.IMREAD_GRAYSCALE), (300, 200))
    cv2.imwrite(file, pixels)
    [case_id] = post_files(client, read_files([file]), "/v1/cases").json()["ids"]
    path = f"/v1/cases/{case_id}/slices/1"
    np.testing.assert_allclose(
        read_pixels(client, path), 100 * covidjax.read_image(file), atol=0.01
    )

    expected = radiomics_model.heatmap(file, "normal")
    heat = client.get(f"{path}/heatmaps/1").json()
    np.testing.assert_allclose(heat, expected.heat, atol=0.02 * abs(expected.heat).max())
    polygons = [np.int32(np.multiply(p, (300, 200))) for p in client.get(f"{path}/outlines").json()]
    mask = cv2.fillPoly(np.zeros_like(pixels), polygons, 1) > 0
    assert (mask & expected.lung_mask).sum() > 0.9 * (mask | expected.lung_mask).sum()


def test_unreadable_case_gives_its_reason(client):
    [case_id] = post_files(client, [("a.png", b"")], "/v1/cases").json()["ids"]
    assert client.get(f"/v1/cases/{case_id}").json() == {"detail": "the file is empty"}
    response = client.get(f"/v1/cases/{case_id}/slices/1/pixels")
    assert (response.status_code, response.json()) == (422, {"detail": "the file is empty"})
