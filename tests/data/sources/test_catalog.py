"""Public datasets: download, preparation from a directory, and the TFDS store."""

import hashlib
import http.server
import io
import shutil
import threading
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds

from covidjax import InputError, load_dataset, read_image
from covidjax.data.sources.catalog import CATALOG
from covidjax.data.sources.public_datasets import prepare_public_dataset

LEGACY_TFDS_DIRECTORY = Path(__file__).parents[2] / "format-1" / "tfds"
PIXELS_16_BIT = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000
NORMALIZED_PIXELS = PIXELS_16_BIT / 63000
PNG_BYTES = cv2.imencode(".png", PIXELS_16_BIT)[1].tobytes()


@pytest.fixture(autouse=True)
def mock_responses(tmp_path, monkeypatch, empty_cache):
    """Mock GitHub with a loopback server, and yield its dict of URL path -> response body."""
    responses = {}

    class MockGitHubHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            url_path = self.path[1:]
            self.send_response(200 if url_path in responses else 404)
            self.end_headers()
            self.wfile.write(responses.get(url_path, b""))

    with http.server.HTTPServer(("127.0.0.1", 0), MockGitHubHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setenv("COVIDJAX_GITHUB", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "store"))
        yield responses
        server.shutdown()


def test_chestxray8_downloads_once_with_patient_ids(mock_responses, monkeypatch):
    paths = (
        "Covid-19/a.jpeg",
        "Covid-19/b.png",
        "No_findings/00000007_001.png",
        "Pneumonia/00000007_002.png",
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in paths:
            archive.writestr(f"COVID-19-ee3e/X-Ray Image DataSet/{path}", path)
    metadata_csv = b'patientid,finding,filename,\n46,"x, y",a.jpeg,\n'
    url_paths = CATALOG["chestxray8"].downloads.values()
    mock_responses.update(zip(url_paths, [buffer.getvalue(), metadata_csv], strict=True))
    with pytest.raises(InputError, match=r"content of images\.zip does not match the checksum"):
        load_dataset("chestxray8")

    entry = CATALOG["chestxray8"]
    checksums = entry.checksums | {
        "images.zip": "9da68b9afa9df1396ce51249d0a88085f018ae68"
    }  # from `git write-tree`
    monkeypatch.setitem(CATALOG, "chestxray8", entry._replace(checksums=checksums))
    with pytest.raises(InputError, match=r"SHA256 hash .*metadata\.csv.* does not match"):
        load_dataset("chestxray8")

    checksums["metadata.csv"] = hashlib.sha256(metadata_csv).hexdigest()
    dataset = load_dataset("chestxray8")
    assert dataset.rows["patient"].tolist() == ["cohen-46", "", "nih-00000007", "nih-00000007"]
    assert dataset.rows["label"].tolist() == [path.split("/")[0] for path in paths]
    assert dataset.files[2].read_text() == paths[2]

    mock_responses.clear()  # a second download would fail
    assert load_dataset("chestxray8").rows.equals(dataset.rows)


def test_bddln_download_checks_hashes_and_keeps_splits(mock_responses, monkeypatch):
    entry = CATALOG["bddln-features"]
    matrices = np.random.default_rng(0).random((2, 20, 4), np.float32)
    matrices[..., 0] = np.arange(20) % 2  # column 0 is the label
    checksums = {}
    for (file_name, url_path), matrix in zip(entry.downloads.items(), matrices, strict=True):
        buffer = io.BytesIO()
        scipy.io.savemat(buffer, {file_name.removesuffix(".mat"): matrix})
        mock_responses[url_path] = buffer.getvalue()
        checksums[file_name] = hashlib.sha256(buffer.getvalue()).hexdigest()
    with pytest.raises(InputError, match=r"SHA256 hash .* does not match"):
        load_dataset("bddln-features")

    monkeypatch.setitem(CATALOG, "bddln-features", entry._replace(checksums=checksums))
    dataset = load_dataset("bddln-features")
    test_features = dataset.subset(dataset.in_split("test")).features
    np.testing.assert_array_equal(test_features, matrices[1, :, 1:])
    assert dataset.rows["label"].tolist() == ["normal", "COVID"] * 20


def test_every_download_has_a_checksum():
    assert all(entry.checksums.keys() == entry.downloads.keys() for entry in CATALOG.values())


@pytest.mark.parametrize("name", ["chestxray8", "covid-ct"])
def test_download_error_suggests_datasets_command(name):
    with pytest.raises(InputError, match=f"covidjax datasets {name} --from DIR"):
        load_dataset(name)


def test_datasets_command_builds_from_local_directory(tmp_path, run_module):
    source_directory = tmp_path / "kaggle"
    for path in ("COVID/Covid (1).png", "non-COVID/Non-Covid (1).png"):
        (source_directory / path).parent.mkdir(parents=True)
        (source_directory / path).write_bytes(PNG_BYTES)
    run_module("covidjax", "datasets", "sars-cov-2-ct", "--from", source_directory)
    dataset = load_dataset("sars-cov-2-ct")
    assert dataset.classes == ["COVID", "non-COVID"]
    assert not dataset.has_patients


def test_datasets_command_lists_citations_and_terms(run_module):
    listing = run_module("covidjax", "datasets").stdout
    for entry in CATALOG.values():
        assert entry.citation in listing
        assert entry.terms in listing


def test_covid_ct_has_official_splits_and_patients(real_data_root):
    source_directory = real_data_root / "data/covid-ct"
    prepare_public_dataset("covid-ct", source_directory)
    actual = load_dataset("covid-ct")
    reference = load_dataset(source_directory)
    # Preparation renames the files, so the rows are aligned by file content.
    index_by_content = {file.read_bytes(): index for index, file in enumerate(reference.files)}
    indices = np.array([index_by_content[file.read_bytes()] for file in actual.files])
    expected = reference.subset(indices)
    assert len(actual) == 746
    assert actual.rows[["label", "split"]].equals(expected.rows[["label", "split"]])
    np.testing.assert_array_equal(actual.groups, expected.groups)


def test_public_dataset_loads_from_legacy_tfds_store(tmp_path):
    shutil.copytree(LEGACY_TFDS_DIRECTORY, tmp_path / "store")
    dataset = load_dataset("sars-cov-2-ct")
    assert dataset.rows["label"].tolist() == ["COVID", "non-COVID"]
    np.testing.assert_allclose(read_image(dataset.files[1]), NORMALIZED_PIXELS, atol=1e-6)


def test_tfds_dataset_keeps_standard_splits_and_bit_depth(tmp_path):
    class CustomScans(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "scan": tfds.features.Image(shape=(None, None, 1)),
                "kind": tfds.features.ClassLabel(names=["a", "b"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(["a", "b"]),
                "validation": self._generate_examples(["b"]),
                "holdout2": self._generate_examples(["a"]),  # must not become training data
            }

        def _generate_examples(self, labels):
            return ((label, {"scan": io.BytesIO(PNG_BYTES), "kind": label}) for label in labels)

    CustomScans(data_dir=tmp_path / "store", file_format="parquet").download_and_prepare()
    dataset = load_dataset("tfds:custom_scans")
    split_label_pairs = sorted(zip(dataset.rows["split"], dataset.rows["label"], strict=True))
    assert split_label_pairs == [("train", "a"), ("train", "b"), ("val", "b")]
    np.testing.assert_allclose(read_image(dataset.files[0]), NORMALIZED_PIXELS, atol=1e-6)
    with pytest.raises(InputError, match="tfds:other is not prepared"):
        load_dataset("tfds:other")
