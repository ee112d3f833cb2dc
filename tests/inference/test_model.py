"""Prediction, feature caching, embedding, and saving and loading of trained models."""

import json
import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covidjax
from covidjax.data.dataset import ScanDataset
from covidjax.features import extractor
from covidjax.inference.pooling import extract_pooled_features
from covidjax.storage import cache, checkpoints


@pytest.fixture
def image_files(phantoms):
    return covidjax.load_dataset(phantoms).files[:6]


def test_saved_model_round_trips_without_private_data(image_model, phantoms, tmp_path):
    image_model.save(tmp_path / "model")
    loaded_model = covidjax.load_model(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded_model.predict(phantoms), image_model.predict(phantoms))
    content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"phantom" not in content
    assert str(tmp_path).encode() not in content


def test_predict_reports_read_errors_per_input(image_model, image_files, tmp_path):
    valid_file = image_files[0]
    missing_file = tmp_path / "missing.png"
    truncated_file = tmp_path / "truncated.png"
    truncated_file.write_bytes(valid_file.read_bytes()[:200])
    table = image_model.predict([valid_file, truncated_file, missing_file, valid_file])
    assert list(table) == ["path", "prediction", "p_COVID", "p_normal", "unfamiliar", "error"]
    assert table["prediction"].notna().tolist() == [True, False, False, True]
    assert (table["error"] != "").tolist() == [False, True, True, False]

    (tmp_path / "empty").mkdir()
    errors = image_model.predict([valid_file, tmp_path / "empty"])["error"]
    assert errors.tolist() == ["", "the directory contains no scans"]
    assert image_model.predict(missing_file)["error"].item() == "No such file or directory"


def test_predict_flags_noise_as_out_of_distribution(image_model, image_files, tmp_path):
    noise = np.random.default_rng(0).random((96, 96)) > 0.9
    Image.fromarray(noise).save(tmp_path / "noise.png")
    predictions = image_model.predict([image_files[0], tmp_path / "noise.png"])
    assert predictions["unfamiliar"].tolist() == [False, True]


def test_feature_cache_is_keyed_by_content_and_weights(
    image_model, image_files, tmp_path, empty_cache, monkeypatch
):
    read_calls = []
    read_slices = extractor.read_slices

    def record_read(*args):
        read_calls.append(args)
        return read_slices(*args)

    monkeypatch.setattr(extractor, "read_slices", record_read)
    expected = image_model.predict(image_files)["p_COVID"]
    copied_file = shutil.copy(image_files[0], tmp_path / "copy.png")
    assert image_model.predict([copied_file, image_files[2]])["p_COVID"][0] == expected[0]
    shutil.copy(image_files[1], copied_file)
    assert image_model.predict([copied_file, image_files[2]])["p_COVID"][0] == expected[1]
    assert len(read_calls) == 6

    scaled_variables = jax.tree.map(lambda array: 1.01 * array, image_model.extractor.variables)
    extract_pooled_features(
        extractor.Extractor(image_model.extractor.backbone, scaled_variables),
        ScanDataset(pd.DataFrame({"path": image_files})),
    )
    assert len(read_calls) == 12


def test_single_image_matches_batch_without_affecting_it(image_model, image_files, empty_cache):
    single_probability = image_model.predict(image_files[0])["p_COVID"][0]
    batch_predictions = image_model.predict(image_files)
    cache.clear_cache()
    uncached_predictions = image_model.predict(image_files)
    pd.testing.assert_frame_equal(batch_predictions, uncached_predictions, check_exact=True)
    assert single_probability == pytest.approx(batch_predictions["p_COVID"][0], abs=1e-4)


def test_warm_predict_skips_tracing_and_training_imports(
    image_model, image_files, tmp_path, run_module
):
    image_model.save(tmp_path / "model")
    command = ["covidjax", "predict", tmp_path / "model"]
    environment = {
        "COVIDJAX_CACHE": str(tmp_path / "cache"),
        "JAX_LOG_COMPILES": "1",
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    cold_log = run_module(*command, image_files[0], **environment).stderr
    warm_log = run_module(*command, image_files[1], **environment).stderr
    assert "extract_sharded_features" in cold_log
    assert "extract_sharded_features" not in warm_log
    imported_modules = set(re.findall(r"\| +(\w+)$", warm_log, re.MULTILINE))
    assert "jax" in imported_modules
    assert not imported_modules & {"chex", "matplotlib", "optax", "sklearn"}


def test_checkpoint_round_trips_all_leaf_types(tmp_path):
    expected = {
        "a": {"b.c": np.eye(2, dtype="f4"), "0": {}},
        "flag": np.array(True),
        "missing": None,
        "hashes": np.array([2**63], np.uint64),
    }
    checkpoints.save_arrays(tmp_path / "é #1", expected)
    actual = checkpoints.load_arrays(tmp_path / "é #1")
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), actual, expected)


def test_embed_output_round_trips_and_is_overwrite_protected(image_model, phantoms, tmp_path):
    output_file = tmp_path / "table.npz"
    for _ in range(2):  # the second call replaces the first call's output
        expected = covidjax.embed(phantoms, model=image_model, out=output_file)
    actual = covidjax.load_dataset(output_file)
    columns = ["path", "label", "patient", "split"]
    assert actual.rows[columns].to_dict() == expected.rows[columns].to_dict()
    np.testing.assert_array_equal(actual.features, expected.features)
    assert "used to train the extractor" in repr(covidjax.evaluate(actual, folds=2))

    with output_file.open("ab") as stream:
        stream.write(b"an edit")
    with pytest.raises(covidjax.InputError, match="Refusing to overwrite"):
        covidjax.embed(phantoms, model=image_model, out=output_file)


def test_embed_rejects_untrained_backbone(phantoms):
    with pytest.raises(covidjax.InputError, match="must be trained first"):
        covidjax.embed(phantoms, "bddln")


def test_predict_matches_feature_columns_by_name(write_table, tmp_path):
    arrays = np.load(write_table())
    table = pd.DataFrame(arrays["features"], columns=list("abcdef")).assign(label=arrays["label"])
    table.to_csv(tmp_path / "original.csv", index=False)
    table[list("fedcba")].to_csv(tmp_path / "reversed.csv", index=False)
    table.drop(columns="a").to_csv(tmp_path / "incomplete.csv", index=False)

    model = covidjax.train(tmp_path / "original.csv")
    actual = model.predict(tmp_path / "reversed.csv")["p_COVID"]
    expected = model.predict(tmp_path / "original.csv")["p_COVID"]
    assert actual.equals(expected)
    with pytest.raises(covidjax.InputError, match="lacks the model's features a"):
        model.predict(tmp_path / "incomplete.csv")


def test_load_model_rejects_corrupt_data_and_newer_format(image_model, tmp_path):
    directory = tmp_path / "model"
    image_model.save(directory)
    data_file = max(directory.glob("checkpoint/**/d/*"), key=lambda file: file.stat().st_size)
    (directory / ".covidjax.json").unlink()  # `cp model/* destination/` omits the hidden manifest

    content = bytearray(data_file.read_bytes())
    content[len(content) // 2] ^= 1
    data_file.write_bytes(content)
    with pytest.raises(covidjax.InputError, match="is damaged"):
        covidjax.load_model(directory)

    data_file.unlink()
    with pytest.raises(covidjax.InputError, match="is damaged"):
        covidjax.load_model(directory)

    (directory / "card.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(covidjax.InputError, match="newer format 99"):
        covidjax.load_model(directory)
