"""Servers, uploads and synthetic volumes for the tests of ``covidjax.serving``."""

import contextlib
import io
import time
import zipfile

import numpy as np
from fastapi.testclient import TestClient

from covidjax.data.sources.phantoms import make_phantom
from covidjax.serving.access import AccessPolicy
from covidjax.serving.app import create_app
from covidjax.serving.limits import Limits
from covidjax.serving.service import open_service


@contextlib.contextmanager
def open_client(model, token=None, **limits):
    """Yield an in-process client, with its server's state as ``service``."""
    with open_service(model, Limits(**limits)) as service:
        app = create_app(service, AccessPolicy(token))
        with TestClient(app, "http://127.0.0.1:8000") as client:
            client.service = service
            yield client


def post_files(client, files, path="/v1/predict", **options):
    """Upload (name, content) pairs."""
    return client.post(path, files=[("files", file) for file in files], **options)


def predict_files(client, files):
    return post_files(client, files).raise_for_status().json()["predictions"]


def read_files(paths, root=None):
    """Return (name, content) pairs. The names are base names, or paths relative to ``root``."""
    return [(p.relative_to(root or p.parent).as_posix(), p.read_bytes()) for p in paths]


def make_zip(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return stream.getvalue()


def make_ct_volume(slice_count=6, size=64, patient=0):
    """Return CT phantoms in whole Hounsfield units."""
    phantoms = (make_phantom(0, patient, i, i % 2 == 1, "ct", size) for i in range(slice_count))
    return np.array([np.round(1400 * phantom.image - 1000) for phantom in phantoms])


def wait_until(condition, timeout=60):
    """Return the first true result of ``condition``."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was false for {timeout} seconds."
        time.sleep(0.05)
    return result


def wait_for_scores(client):
    """Return the worklist's rows, once all are scored."""

    def list_scored_rows():
        rows = client.get("/v1/cases").json()["cases"]
        return all(row["prediction"] or row["error"] for row in rows) and rows

    return wait_until(list_scored_rows)


def assert_matches_table(predictions, table):
    """Compare the API's ``predictions`` with the result of ``Model.predict``."""
    assert len(predictions) == len(table)
    for actual, expected in zip(predictions, table.to_dict("records"), strict=True):
        assert (actual["error"] or "") == expected["error"]
        if not expected["error"]:
            assert actual["prediction"] == expected["prediction"]
            assert actual["unfamiliar"] == expected["unfamiliar"]
            assert actual["suspicious_slice"] == expected.get("suspicious_slice")
            for name, probability in actual["probabilities"].items():
                assert abs(probability - expected[f"p_{name}"]) < 1e-3
