"""Synthetic scans and their manifest."""

import json

import numpy as np
import pytest

import covidjax
from covidjax.data.sources.phantoms import make_phantom


def test_seed_determines_phantom_pixels():
    def make_image(seed):
        return make_phantom(seed, patient=1, visit=0, is_diseased=True).image

    image = make_image(seed=0)
    np.testing.assert_array_equal(make_image(seed=0), image)
    assert np.abs(make_image(seed=1) - image).max() > 0.1


@pytest.mark.parametrize("modality", ["xray", "ct"])
@pytest.mark.parametrize("patient", range(6))
def test_lesion_annotations_contain_peak_difference(modality, patient):
    diseased = make_phantom(seed=0, patient=patient, visit=1, is_diseased=True, modality=modality)
    healthy = make_phantom(seed=0, patient=patient, visit=1, is_diseased=False, modality=modality)
    assert len(healthy.lesions) == 0
    difference = diseased.image - healthy.image
    peak_row, peak_column = np.unravel_index(difference.argmax(), difference.shape)
    assert difference.max() > 0.01
    assert any(
        np.hypot(row - peak_row, column - peak_column) < radius
        for row, column, radius in diseased.lesions
    )


def test_each_patient_has_multiple_scans(phantoms):
    dataset = covidjax.load_dataset(phantoms)
    assert np.bincount(dataset.groups).min() >= 2


def test_manifest_lists_lesions_exactly_for_covid_scans(phantoms):
    rows = covidjax.load_dataset(phantoms).rows
    has_lesions = rows["lesions"].map(json.loads).map(bool)
    assert has_lesions.equals(rows["label"] == "COVID")
