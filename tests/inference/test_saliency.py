"""Saliency maps: lesion localization, head gradients and output files."""

import dataclasses
from functools import partial

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.data.loading import load_inputs
from covidjax.data.sources.phantoms import make_phantom
from covidjax.heads import HEADS
from covidjax.report.overlays import render_overlay, write_heatmaps

HEIGHT = 96
WIDTH = 160
LESION_RADIUS = 14
ROW_INDICES, COLUMN_INDICES = np.indices((HEIGHT, WIDTH))


def compute_distance_map(row, column):
    """Return each pixel's distance from (``row``, ``column``), shape (HEIGHT, WIDTH)."""
    return np.hypot(ROW_INDICES - row, COLUMN_INDICES - column)


@pytest.fixture(scope="module")
def lesion_dataset(tmp_path_factory):
    """Non-square phantoms, half of them with one high-contrast lesion that any method can learn."""
    directory = tmp_path_factory.mktemp("lesions")
    rng = np.random.default_rng(0)
    records = []
    for patient in range(200):
        phantom = make_phantom(seed=0, patient=patient, visit=0, is_diseased=False)
        image = cv2.resize(phantom.image, (WIDTH, HEIGHT))
        row = rng.integers(30, 62)
        column = rng.choice([42, 118]) + rng.integers(-6, 7)
        has_lesion = patient % 2 == 1
        if has_lesion:
            envelope = np.exp(-((compute_distance_map(row, column) / LESION_RADIUS) ** 4))
            noise = rng.uniform(0.1, 0.6, (HEIGHT // 3, WIDTH // 3))
            texture = cv2.resize(noise, (WIDTH, HEIGHT))
            image = np.clip(image + envelope * texture, 0, 1)
        cv2.imwrite(directory / f"{patient}.png", np.uint8(255 * image))
        label = "COVID" if has_lesion else "normal"
        split = "test" if patient >= 176 else "train"
        records.append((f"{patient}.png", label, split, row, column))
    manifest = pd.DataFrame(records, columns=["path", "label", "split", "row", "column"])
    manifest.to_csv(directory / "manifest.csv", index=False)
    return covidjax.load_dataset(directory)


def compute_hit_rate(model, data):
    """Return the fraction of positive test scans whose saliency peak is inside the lesion."""
    positives = data.subset(data.in_split("test") & (data.rows["label"] == "COVID").to_numpy())
    rows = positives.rows
    hits = []
    for file, row, column in zip(positives.files, rows["row"], rows["column"], strict=True):
        heatmap = model.heatmap(file, "COVID")
        intensity = render_overlay(np.zeros_like(heatmap.image), heatmap.heat).sum(axis=2)
        assert intensity.shape == (HEIGHT, WIDTH)
        peak_distance = compute_distance_map(int(row), int(column)).flat[intensity.argmax()]
        hits.append(peak_distance < LESION_RADIUS)
    return np.mean(hits)


def assert_saliency_depends_on_head_and_class(model, data, head):
    field = "output_weights" if head == "dln" else "coefficients"
    readout = getattr(model.head_state, field)
    shuffled_readout = np.random.default_rng(0).permutation(readout, axis=-1)
    shuffled_state = model.head_state._replace(**{field: shuffled_readout})
    shuffled_model = dataclasses.replace(model, head_state=shuffled_state)

    file = data.files[-1]
    saliency = model.heatmap(file, "COVID").heat
    shuffled_saliency = shuffled_model.heatmap(file, "COVID").heat
    assert abs(np.corrcoef(saliency.ravel(), shuffled_saliency.ravel())[0, 1]) < 0.99
    other_class_saliency = model.heatmap(file, "normal").heat
    np.testing.assert_allclose(other_class_saliency, -saliency, atol=1e-3 * abs(saliency).max())


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_compilation")
@pytest.mark.parametrize(
    ("features", "heads", "seed_count"),
    [("bddln-mini", ["rvfl", "dln"], 4), ("radiomics", ["ridge"], 1)],
)
def test_saliency_localizes_lesion_and_depends_on_head(lesion_dataset, features, heads, seed_count):
    chance_hit_rate = np.pi * LESION_RADIUS**2 / (HEIGHT * WIDTH)
    for head in heads:
        # A single network's hit rate ranges from 0.2 to 0.8, depending on the seed and on rounding.
        train_model = partial(covidjax.train, lesion_dataset, features=features, head=head)
        models = [train_model(seed=seed) for seed in range(seed_count)]
        hit_rates = [compute_hit_rate(model, lesion_dataset) for model in models]
        assert np.mean(hit_rates) > 6 * chance_hit_rate
        assert_saliency_depends_on_head_and_class(models[0], lesion_dataset, head)


@pytest.mark.parametrize("head", ["elm", "ccbls", "ccrc", "src"])
def test_head_gradient_matches_finite_difference(write_table, head):
    table = covidjax.load_dataset(write_table())
    state = covidjax.train(table, head=head).head_state
    sample = table.features[:2].mean(0)[None]

    def compute_log_odds(features):
        return jnp.diff(jnp.log(HEADS[head].scores(state, features)))[0, 0]

    step = 0.01 * np.eye(6, dtype="f4")[0]
    expected = (compute_log_odds(sample + step) - compute_log_odds(sample - step)) / 0.02
    actual = jax.jit(jax.grad(compute_log_odds))(sample)[0, 0]
    assert float(actual) == pytest.approx(float(expected), rel=0.05)


def test_heatmap_file_names_are_unique(image_model, phantoms, tmp_path):
    file = covidjax.load_dataset(phantoms).files[0]
    data = load_inputs([file, tmp_path / "missing.png", file])
    file_names = write_heatmaps(image_model, data, image_model.predict(data), tmp_path, "covid")
    assert file_names == ["0001-phantom0000-0-COVID.png", "", "0003-phantom0000-0-COVID.png"]
    assert cv2.imread(tmp_path / file_names[0]).shape == (64, 64, 3)
