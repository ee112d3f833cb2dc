"""The thumbnails that feature extraction leaves in the cache for the audit."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.data import thumbnails
from covidjax.data.validation import validate_dataset
from covidjax.features import lung_thumbnails, regions
from covidjax.inference.methods import resolve_method
from covidjax.storage.cache import clear_cache


@pytest.mark.slow
@pytest.mark.usefixtures("small_radiomics")
def test_extraction_caches_the_thumbnails_that_a_separate_pass_gives(
    phantoms, empty_cache, monkeypatch
):
    data = validate_dataset(covidjax.load_dataset(phantoms).subset(np.arange(4)))
    preprocessing = lung_thumbnails.limit_slice_count(data.preprocessing)
    audit_data = dataclasses.replace(data, preprocessing=preprocessing)
    expected = thumbnails.read_thumbnails(data)
    expected_lungs = lung_thumbnails.read_lung_thumbnails(audit_data)
    clear_cache()

    resolve_method(data, features="radiomics").drop_lungless_scans(data)
    monkeypatch.setattr(thumbnails, "read_middle_slice", None)  # decoding would raise TypeError
    monkeypatch.setattr(regions, "read_slices", None)
    actual = thumbnails.read_thumbnails(data)
    np.testing.assert_array_equal(actual.pixels, expected.pixels)
    pd.testing.assert_frame_equal(actual.file_metadata, expected.file_metadata)
    np.testing.assert_array_equal(
        lung_thumbnails.read_lung_thumbnails(audit_data)[:2], expected_lungs[:2]
    )
