"""What happens to uploaded files: limits, names, privacy and references to other files."""

import asyncio
import logging
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scan_files import write_series
from serving_helpers import (
    make_ct_volume,
    make_zip,
    open_client,
    post_files,
    predict_files,
    read_files,
    wait_for_scores,
)
from starlette.requests import Request

from covidjax.serving import scorer
from covidjax.serving.limits import Limits, RequestError
from covidjax.serving.multipart import receive_files
from covidjax.serving.uploads import Upload, UploadStore
from covidjax.storage import cache

MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'


@pytest.fixture
def image(phantoms):
    return min(phantoms.parent.glob("*/*.png"))


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """The process's directory for temporary files."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def list_stored_files(directory):
    return [path for path in directory.glob("*/content/**/*") if path.is_file()]


def read_cache_content():
    """Return the cache's file names, and the keys and values in its database."""
    directory = cache.get_cache_directory()
    connection = sqlite3.connect(directory / cache.DATABASE_FILE)
    entries = set(connection.execute("SELECT * FROM entries"))
    connection.close()
    return set(directory.rglob("*")), entries


def test_uploads_reach_neither_cache_nor_log_and_are_deleted(
    radiomics_model, temporary_directory, tmp_path, caplog, monkeypatch
):
    def upload_patient(client, patient):
        series = write_series(tmp_path / str(patient) / "Jane-Doe", make_ct_volume(patient=patient))
        files = [*read_files(series.iterdir(), series.parent), ("Jane-Doe/a.doc", b"")]
        files = [("Jane-Doe.zip", make_zip(files)), ("Jane-Doe.png", b"damaged")]
        assert predict_files(client, files)[0]["prediction"]
        assert not list_stored_files(temporary_directory)
        case_id, _ = post_files(client, files, "/v1/cases").json()["ids"]
        wait_for_scores(client)
        for layer in ("pixels", "outlines", "heatmaps/0"):
            client.get(f"/v1/cases/{case_id}/slices/1/{layer}").raise_for_status()

    monkeypatch.setattr(logging.getLogger("covidjax"), "propagate", True)
    caplog.set_level(logging.INFO)
    with open_client(radiomics_model) as client:
        upload_patient(client, 1)  # caches the programs, and the key for pseudonyms
        client.delete("/v1/uploads")
        expected_content = read_cache_content()
        upload_patient(client, 2)
        assert read_cache_content() == expected_content
        assert len(list_stored_files(temporary_directory)) == 8
        [directory] = temporary_directory.iterdir()
        assert directory.stat().st_mode & 0o077 == 0
    assert not list(temporary_directory.iterdir())
    assert "Jane-Doe" not in caplog.text


def test_uploads_cannot_refer_to_other_files(radiomics_model, image, tmp_path):
    volume = make_ct_volume().astype("<i2")
    volume.tofile(tmp_path / "outside.raw")
    manifest = f"path,label\n{image},COVID\n".encode()

    def make_headers(data_file):
        metaimage = "NDims = 3\nDimSize = 64 64 6\nElementType = MET_SHORT\nElementDataFile = {}\n"
        nrrd = (
            "NRRD0004\ntype: short\ndimension: 3\nsizes: 64 64 6\nendian: little\nencoding: raw\n"
            "data file: {}\n"
        )
        return [
            (name, text.format(data_file).encode())
            for name, text in [("a.mhd", metaimage), ("b.nhdr", nrrd)]
        ]

    with open_client(radiomics_model) as client:
        predictions = predict_files(
            client, [*make_headers("data.raw"), ("data.raw", volume.tobytes())]
        )
        assert [item["error"] for item in predictions] == [None, None]
        for data_file in (tmp_path / "outside.raw", f"../../../../..{tmp_path}/outside.raw"):
            for item in predict_files(client, make_headers(data_file)):
                assert "outside its directory" in item["error"]
        uploads = {
            "manifest.csv": (manifest, "tables are not read"),
            "a.zip": (make_zip([("manifest.csv", manifest)]), "no chest scan"),
            "b.zip": (make_zip([("../a.png", image.read_bytes())]), "outside the archive's"),
        }
        for name, (content, expected_error) in uploads.items():
            [prediction] = predict_files(client, [(name, content)])
            assert expected_error in prediction["error"]
            assert ".covidjax-staging" not in prediction["error"]


def test_names_are_returned_as_text(radiomics_model, image, tmp_path):
    names = [
        "<img src=x onerror=alert(1)>.png",
        "../../up.png",
        str(tmp_path / "absolute.png"),
        "胸部 é.png",
        "n" * 400 + ".png",
        ".hidden.png",
        "same.png",
        "same.png",
    ]
    with open_client(radiomics_model) as client:
        predictions = predict_files(client, [(name, image.read_bytes()) for name in names])
    assert [(item["name"], item["error"]) for item in predictions] == [(n, None) for n in names]
    assert not list(tmp_path.iterdir())


NAME_PARTS = strategies.sampled_from(
    ["/", "\\", "..", ".", " ", "a", "A", "a (2)", "C:", "\0", "é"]
)


@hypothesis.given(strategies.lists(strategies.lists(NAME_PARTS).map("".join), max_size=8))
def test_every_name_gets_its_own_file_in_the_upload_directory(names):
    with tempfile.TemporaryDirectory() as directory:
        upload = Upload(UploadStore(Path(directory), Limits()))
        for name in names:
            if stream := upload.create_file(name):
                stream.close()
        files = {path for path in Path(directory).rglob("*") if path.is_file()}
        assert all(path.is_relative_to(upload.directory) for path in files)
        assert len(files) == sum(not file.error for file in upload.files)
        assert [file.name for file in upload.files] == names


def test_limits_refuse_requests_and_leave_no_files(radiomics_model, temporary_directory):
    limits = {"request_bytes": 5000, "request_files": 3, "stored_bytes": 9000, "uploaded_cases": 4}
    with open_client(radiomics_model, **limits) as client:
        for files, message in [
            ([("a.png", bytes(5001))], "5,000 bytes"),
            ([("a.zip", make_zip([("a.png", bytes(5001))]))], "5,000 bytes"),
            ([("a.png", b"")] * 4, "3 files"),
            ([("a.zip", make_zip((f"{n}.png", b"") for n in range(4)))], "3 files"),
        ]:
            response = post_files(client, files)
            assert response.status_code == 413
            assert message in response.json()["detail"]
        chunks = iter([PART_HEADER, bytes(5001)])  # sent without Content-Length
        assert (
            client.post("/v1/predict", content=chunks, headers=MULTIPART_HEADERS).status_code == 413
        )
        assert not list_stored_files(temporary_directory)

        for files in ([("a.png", bytes(4000))], [("a.png", b"")] * 2):
            statuses = [post_files(client, files, "/v1/cases").status_code for _ in range(3)]
            assert statuses == [202, 202, 507]
            client.delete("/v1/uploads")
            assert not list_stored_files(temporary_directory)


def test_malformed_requests_are_refused(radiomics_model):
    with open_client(radiomics_model) as client:
        assert client.post("/v1/predict", json={"files": ["a.png"]}).status_code == 415
        assert client.post("/v1/predict", files={"file": ("a.png", b"")}).status_code == 422
        for content in (b"", b"no boundary", PART_HEADER + b"truncated"):
            response = client.post("/v1/predict", content=content, headers=MULTIPART_HEADERS)
            assert response.status_code == 400


def test_full_queue_refuses_without_waiting(radiomics_model, image, monkeypatch):
    is_started, may_finish = threading.Event(), threading.Event()

    def block_scan(_):
        is_started.set()
        may_finish.wait(60)

    monkeypatch.setattr(scorer, "verify_scan", block_scan)
    files = read_files([image])
    with (
        open_client(radiomics_model, concurrent_requests=1) as client,
        ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(predict_files, client, files)
        assert is_started.wait(60)
        response = post_files(client, files)
        health = client.get("/health")
        may_finish.set()
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert health.status_code == 200
        assert first.result() == predict_files(client, files)


def test_stalled_upload_times_out(tmp_path):
    headers = [(b"content-type", MULTIPART_HEADERS["Content-Type"].encode())]
    request = Request({"type": "http", "headers": headers}, lambda: asyncio.sleep(np.inf))
    upload = Upload(UploadStore(tmp_path, Limits()))
    with pytest.raises(RequestError, match="No data arrived"):
        asyncio.run(receive_files(request, upload, idle_seconds=0.01))
