"""The prediction API, against ``Model.predict``."""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor

import cv2
import jax
import numpy as np
import pytest
from scan_files import write_dicom, write_nifti, write_series
from serving_helpers import (
    assert_matches_table,
    make_ct_volume,
    make_zip,
    open_client,
    post_files,
    predict_files,
    read_files,
)

import covidjax
from covidjax.serving import scorer


@pytest.fixture(scope="module")
def client(radiomics_model):
    with open_client(radiomics_model) as test_client:
        yield test_client


@pytest.fixture(scope="module")
def images(phantoms):
    return sorted(phantoms.parent.glob("*/*.png"))[::10]


def test_images_match_predict_in_upload_order(client, radiomics_model, images):
    predictions = predict_files(client, read_files(images[::-1]))
    assert [item["name"] for item in predictions] == [path.name for path in images[::-1]]
    assert_matches_table(predictions, radiomics_model.predict(images[::-1]))
    assert {item["prediction"] for item in predictions} == {"COVID", "normal"}
    assert client.get("/v1/cases").json()["cases"] == []


def test_volumes_match_predict_in_every_container(client, radiomics_model, tmp_path):
    volume = make_ct_volume()
    series = write_series(tmp_path / "series", volume)
    slices = read_files(sorted(series.iterdir()))
    nested_slices = read_files(sorted(series.iterdir()), tmp_path)
    expected_slices = radiomics_model.predict(series, per="slice")
    uploads = {
        "IM0": slices,
        "IM": [("IM", content) for _, content in slices],
        "series": nested_slices,
        "a.zip/series": [("a.zip", make_zip(nested_slices))],
        "b.nii.gz": read_files([write_nifti(tmp_path / "b.nii.gz", volume)]),
    }
    for name, files in uploads.items():
        [prediction] = predict_files(client, files)
        assert prediction["name"] == name
        assert_matches_table([prediction], radiomics_model.predict(series))
        assert [item["slice"] for item in prediction["slices"]] == list(expected_slices["slice"])
        scores = [item["probabilities"]["COVID"] for item in prediction["slices"]]
        np.testing.assert_allclose(scores, expected_slices["p_COVID"], atol=1e-3)


def test_damaged_files_get_the_errors_of_predict(client, radiomics_model, images, tmp_path):
    jpeg = cv2.imencode(".jpg", cv2.imread(images[0]))[1].tobytes()
    files = [
        ("truncated.png", images[0].read_bytes()[:200]),
        ("truncated.jpg", jpeg[:-300]),
        ("good.png", images[0].read_bytes()),
        ("empty.png", b""),
        ("blank.png", cv2.imencode(".png", np.zeros((64, 64), np.uint8))[1].tobytes()),
        ("text.dcm", b"not a scan"),
        ("text.nii.gz", b"not a scan"),
        ("letter.pdf", b"%PDF"),
        ("no-extension", images[1].read_bytes()),
    ]
    for name, content in files:
        (tmp_path / name).write_bytes(content)
    predictions = predict_files(client, files)
    assert_matches_table(predictions, radiomics_model.predict([tmp_path / n for n, _ in files]))
    assert [item["name"] for item in predictions if not item["error"]] == [
        "good.png",
        "no-extension",
    ]


def test_series_with_a_damaged_slice_has_no_prediction(client, tmp_path):
    *slices, (name, _) = read_files(sorted(write_series(tmp_path, make_ct_volume()).iterdir()))
    [prediction] = predict_files(client, [*slices, (name, b"")])
    assert "1 of 6 files of the series cannot be read" in prediction["error"]


def test_every_unused_upload_gets_an_error(client, images, tmp_path):
    pixels = cv2.imread(images[0], cv2.IMREAD_GRAYSCALE)
    frontal = write_dicom(tmp_path / "frontal.dcm", pixels)
    lateral = write_dicom(tmp_path / "lateral.dcm", pixels, ViewPosition="LL")
    others = [("broken.zip", b"PK"), ("notes.zip", make_zip([("a.txt", b"")])), ("d/a.doc", b"")]
    errors = {
        item["name"]: item["error"]
        for item in predict_files(client, [*read_files([frontal, lateral]), *others])
    }
    assert errors.pop("frontal.dcm") is None
    assert "lateral" in errors.pop("lateral.dcm")
    assert errors.pop("broken.zip").startswith("broken.zip is corrupt")
    assert errors == dict.fromkeys(["notes.zip", "d"], "it contains no chest scan")


def test_notes_list_only_files_without_a_prediction(client, images):
    content = images[0].read_bytes()
    for names in (["blob"], ["a.png", "a_mask.png", "blob"]):
        response = post_files(client, [(name, content) for name in names]).json()
        assert [item["name"] for item in response["predictions"] if item["prediction"]] == names
        assert response["notes"] == []
    response = post_files(client, [("d/a.png", content), ("d/b.doc", b""), ("blob", content)])
    assert response.json()["notes"] == ["Left out 1 file, as not a scan: d/b.doc."]


def test_archives_keep_their_uploaded_names(client, images):
    archive = make_zip([("d/胸部.png", images[0].read_bytes())])
    names = ["a.zip", "a.zip", "CT 12:30?.zip"]
    predictions = predict_files(client, [(name, archive) for name in names])
    assert [item["name"] for item in predictions] == [f"{name}/d/胸部.png" for name in names]


def test_uploaded_masks_are_used_as_by_predict(client, radiomics_model, images, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    (tmp_path / "images/a.png").write_bytes(images[0].read_bytes())
    cv2.imwrite(
        tmp_path / "masks/a.png", np.pad(np.full((30, 20), 255, np.uint8), [(17, 17), (8, 36)])
    )
    files = read_files(tmp_path.glob("*/a.png"), tmp_path)
    predictions = predict_files(client, files)
    assert_matches_table(predictions, radiomics_model.predict(tmp_path))
    assert (
        predictions[0]["probabilities"]
        != predict_files(client, read_files(images[:1]))[0]["probabilities"]
    )

    preprocessing = radiomics_model.preprocessing.with_masking(True)
    masked_model = dataclasses.replace(radiomics_model, preprocessing=preprocessing)
    with open_client(masked_model) as masked_client:
        masked, unmasked = predict_files(masked_client, [*files, *read_files(images[:1])])
    assert_matches_table([masked], masked_model.predict(tmp_path))
    assert "needs a mask" in unmasked["error"]


def test_concurrent_requests_get_their_own_results(client, radiomics_model, images):
    uploads = [read_files([path]) for path in images] + [[("bad.png", b"x")]] * 3
    with ThreadPoolExecutor(8) as pool:
        results = [item for [item] in pool.map(lambda files: predict_files(client, files), uploads)]
    assert_matches_table(results[:-3], radiomics_model.predict(images))
    assert all(item["error"] for item in results[-3:])


def test_internal_error_spares_other_cases_and_logs_no_name(client, images, monkeypatch, caplog):
    def verify_scan(scan):
        if "secret" in scan.path.name:
            raise KeyError(scan.path.name)

    monkeypatch.setattr(scorer, "verify_scan", verify_scan)
    monkeypatch.setattr(logging.getLogger("covidjax"), "propagate", True)
    content = images[0].read_bytes()
    failed, scored = predict_files(client, [("secret-name.png", content), ("b.png", content)])
    assert "KeyError" in failed["error"]
    assert scored["prediction"]
    assert "KeyError" in caplog.text
    assert "secret-name" not in caplog.text


def test_model_and_openapi_descriptions(client, radiomics_model):
    description = client.get("/v1/model").json()
    assert description["classes"] == ["COVID", "normal"]
    assert description["threshold"] == radiomics_model.card["threshold"]
    assert description["training_samples"] == radiomics_model.card["data"]["samples"]
    assert description["limits"]["request_files"] == 20_000
    assert client.get("/health").json() == {"status": "ok"}
    openapi = client.get("/openapi.json")
    content = openapi.json()["paths"]["/v1/predict"]["post"]["requestBody"]["content"]
    assert content["multipart/form-data"]["schema"]["required"] == ["files"]
    assert "://" not in openapi.text
    assert client.get("/docs").status_code == 404


def test_feature_table_model_is_refused(write_table):
    model = covidjax.train(write_table(), head="ridge")
    with pytest.raises(covidjax.InputError, match="feature table"), open_client(model):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["radiomics_model", "image_model"])
def test_no_request_compiles_after_start_up(request, model_name, images, tmp_path, caplog):
    model = request.getfixturevalue(model_name)
    volume = read_files([write_nifti(tmp_path / "a.nii", make_ct_volume(9, 80))])
    jax.clear_caches()
    jax.config.update("jax_log_compiles", True)  # the context manager applies to one thread
    try:
        with open_client(model) as client:
            client.service.compile_programs()
            assert "Compiling" in caplog.text
            caplog.clear()
            predictions = predict_files(client, read_files(images[:1]))
            predictions += predict_files(client, read_files(images[1:]))
            predict_files(client, volume)
            [case_id] = post_files(client, volume, "/v1/cases").json()["ids"]
            for layer in ("outlines", "heatmaps/1"):
                assert client.get(f"/v1/cases/{case_id}/slices/2/{layer}").json()
            assert "Compiling" not in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)
    assert_matches_table(predictions, model.predict(images))


@pytest.mark.usefixtures("optimized_compilation")
def test_default_method_matches_predict_on_real_scans(real_data_root, tmp_path):
    data = real_data_root / "data"
    training_data = covidjax.load_dataset(data / "covid-ct")
    model = covidjax.train(training_data.subset(np.arange(0, len(training_data), 24)))
    files = [
        *sorted(data.glob("full-size/*/*"))[::6],
        *sorted(data.glob("covid-ct/CT_*/*"))[1::250],
        *sorted(data.glob("dicom/chest-*.dcm")),
        *(data / "dicom" / name for name in ("CT1_J2KR", "ct-plain.dcm", "ct-volume.nii.gz")),
    ]
    series_files = read_files(sorted(data.glob("dicom/series/*")))
    archive = tmp_path / "scans.zip"
    archive.write_bytes(make_zip(read_files(files[:4])))
    with open_client(model) as client:
        for file in [*files, archive]:
            assert_matches_table(predict_files(client, read_files([file])), model.predict(file))
        expected = model.predict(data / "dicom/series")
        assert_matches_table(predict_files(client, series_files), expected)
