"""Radiomics features against pyradiomics and NumPy, and their input validation."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import covidjax
from covidjax.radiomics import FEATURE_NAMES, radiomics_features, texture, wavelet
from covidjax.radiomics.quantiles import compute_percentiles

# Two odd-sized phantoms, the second with a mask, and their pyradiomics 3.0.1 features.
# experiments/benchmark/pyradiomics_baseline.py computes the values from the arrays in this archive.
REFERENCE = np.load(Path(__file__).with_name("radiomics_reference.npz"))
IMAGE_SHAPE = REFERENCE["images"].shape[1:]


def assert_features_close(actual, expected):
    expected = pd.Series(expected)[list(FEATURE_NAMES)]
    actual = pd.Series(np.asarray(actual, float), FEATURE_NAMES)
    pd.testing.assert_series_equal(
        actual, expected, rtol=1e-3, atol=1e-5, check_names=False, check_index=False
    )


def test_phantom_features_match_pyradiomics():
    actual = radiomics_features(REFERENCE["images"], REFERENCE["masks"])
    for features, values in zip(actual, REFERENCE["values"], strict=True):
        assert_features_close(features, dict(zip(REFERENCE["names"], values, strict=True)))
    np.testing.assert_allclose(
        radiomics_features(REFERENCE["images"][0]), actual[0], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("name", ["xray", "ct", "noise"])
def test_real_image_features_match_pyradiomics(real_data_root, name):
    directory = real_data_root / "reference/radiomics"
    expected = pd.read_csv(directory / "expected.csv", index_col=0)
    assert tuple(expected.index) == FEATURE_NAMES
    assert_features_close(radiomics_features(np.load(directory / f"{name}.npy")), expected[name])


@given(
    values=arrays(
        np.float32, (7, 9), elements=st.floats(-1024, 1024, width=32, allow_subnormal=False)
    ),
    mask=arrays(bool, (7, 9)).filter(np.any),
)
def test_percentiles_match_numpy(values, mask):
    actual = jax.jit(compute_percentiles, static_argnums=2)(values, mask, (0, 10, 50, 75, 100))
    np.testing.assert_allclose(actual, np.percentile(values[mask], [0, 10, 50, 75, 100]), atol=2e-4)


def test_wavelet_details_are_zero_for_constants_and_ramps():
    constant = np.full((20, 20), 100.3, np.float32)
    ramp = np.add.outer(np.arange(20.0), 3 * np.arange(20.0))
    for image in constant, ramp:
        assert not np.array(jax.jit(wavelet.compute_sub_bands)(image))[:3, 4:-4, 4:-4].any()
    np.testing.assert_array_equal(jax.jit(wavelet.compute_sub_bands)(constant)[3], 2 * constant)


def test_quantization_assigns_edge_values_to_upper_bin():
    values = np.arange(1000.0)[None]
    gray_levels, _ = jax.jit(texture.quantize_image, static_argnums=2)(values, values >= 0, 25.0)
    np.testing.assert_array_equal(gray_levels[1, 1:-1], np.arange(1000) // 25)


def test_features_are_finite_for_degenerate_images():
    checkerboard = 255.0 * (np.indices(IMAGE_SHAPE).sum(axis=0) % 2)
    images = np.array([np.zeros(IMAGE_SHAPE), np.full(IMAGE_SHAPE, 255.0), checkerboard])
    assert np.isfinite(radiomics_features(images)).all()
    assert np.isfinite(radiomics_features([[7.0]])).all()


def test_gray_level_overflow_gives_nan_or_raises():
    image = 16 * REFERENCE["images"][0, :24, :24]
    traced_features = jax.jit(radiomics_features)(np.array([image, image / 16]))
    assert np.isnan(traced_features[0]).any()
    assert np.isfinite(traced_features[1]).all()
    entropy = radiomics_features(image)[FEATURE_NAMES.index("original_firstorder_Entropy")]
    probabilities = np.unique(image // 25, return_counts=True)[1] / image.size
    assert entropy == pytest.approx(-(probabilities * np.log2(probabilities)).sum(), rel=1e-5)
    with pytest.raises(covidjax.InputError, match="increase bin_width"):
        radiomics_features(100 * image)


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (np.ones(5), None, "shape"),
        ([[np.nan]], None, "NaN"),
        ([[1]], [[0]], "empty"),
        ([[1]], [1, 1], "mask has shape"),
    ],
)
def test_radiomics_features_rejects_invalid_input(image, mask, message):
    with pytest.raises(covidjax.InputError, match=message):
        radiomics_features(image, mask)


@pytest.mark.slow
def test_blcov_tuned_model_round_trips_through_save(phantoms, tmp_path):
    model = covidjax.train(phantoms, "blcov")
    assert 0 < model.card["search_score"] <= 1
    assert len(model.head_state.enhancement_weights) == model.card["head_settings"]["n_enhancement"]
    model.save(tmp_path / "model")
    assert covidjax.load_model(tmp_path / "model").predict(phantoms).equals(model.predict(phantoms))
