"""Selection of the data source in ``load_dataset``, and the types that it returns."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from dataset_files import MANIFEST_CSV, create_empty_files

import covidjax
from covidjax import load_dataset
from covidjax.data.validation import validate_dataset


def test_manifest_takes_precedence_over_class_directories(tmp_path):
    create_empty_files(tmp_path, "x/9.png")
    (tmp_path / "manifest.csv").write_text(MANIFEST_CSV, encoding="utf-8")
    assert load_dataset(tmp_path).files[0] == tmp_path / "a/1.png"


def test_base_dataset_is_rejected(image_model, phantoms):
    scans = load_dataset(phantoms)
    data = covidjax.Dataset(scans.rows, scans.root)
    for call in (load_dataset, image_model.predict, lambda d: image_model.predict([d])):
        with pytest.raises(covidjax.InputError, match="must be a ScanDataset or a FeatureTable"):
            call(data)


def test_edited_embed_table_is_hashed_by_its_new_features(write_table):
    table = load_dataset(write_table(copy_set=np.arange(120) // 2))
    edited = dataclasses.replace(table, features=table.features + 5)
    assert validate_dataset(edited).fingerprint != validate_dataset(table).fingerprint
    np.testing.assert_array_equal(validate_dataset(edited).groups, np.arange(120) // 6)


def test_subset_selects_rows_of_jax_features(write_table):
    table = load_dataset(write_table())
    actual = dataclasses.replace(table, features=jnp.asarray(table.features)).subset(np.arange(3))
    np.testing.assert_array_equal(actual.features, table.features[:3].astype(np.float32))
