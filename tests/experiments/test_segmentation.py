"""The lung segmenter's training data, loss and command."""

import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from covidjax.segmentation.unet import IMAGE_SIZE
from experiments.segmentation import protocol, training
from experiments.segmentation.augmentation import _resample_view
from experiments.segmentation.training import Sample, SegmentationTask


def test_loss_matches_numpy_reference():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((2, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    masks = np.array([rng.random(logits.shape[1:]) < 0.3, np.zeros(logits.shape[1:])], float)
    smoothing = 0.01 * IMAGE_SIZE**2
    dice = [
        (2 * np.sum(p * mask) + smoothing) / (p.sum() + mask.sum() + smoothing)
        for p, mask in zip(expit(logits), masks, strict=True)
    ]
    expected = log_loss(masks.ravel(), expit(logits).ravel()) + 1 - np.mean(dice)
    assert training.compute_segmentation_loss(logits, masks) == pytest.approx(expected, rel=1e-4)


def test_geometric_augmentation_moves_image_and_mask_together():
    mask = np.zeros((200, 160), np.float32)
    mask[60:150, 40:90] = 1
    for seed in range(20):
        image, actual = _resample_view(np.random.default_rng(seed), 0.4 + 0.1 * mask, mask)
        assert actual.max() == pytest.approx(1)
        np.testing.assert_allclose(image[actual > 0.3], 0.4 + 0.1 * actual[actual > 0.3], atol=1e-3)


def test_batches_are_reproducible_and_include_negatives():
    samples = training.make_phantom_samples(2, seed=0)
    task = SegmentationTask(samples, samples, sample_count=160, seed=0)
    images, masks = task.make_batch_loader(0, 10, 16)(np.arange(10))
    assert images.shape == masks.shape == (10, 16, IMAGE_SIZE, IMAGE_SIZE)
    assert 0 <= images.min() <= images.max() <= 1
    assert 0.02 < (masks.max(axis=(2, 3)) == 0).mean() < 0.2
    np.testing.assert_array_equal(task.make_batch_loader(0, 10, 16)(np.arange(10))[0], images)
    assert not np.array_equal(task.make_batch_loader(1, 10, 16)(np.arange(10))[0], images)


def test_validation_split_takes_last_rows_of_each_source():
    samples = [Sample(index, None, "ab"[index >= 50], False) for index in range(60)]
    actual_training, validation = protocol.split_off_validation(samples)
    assert [sample.image for sample in validation] == [44, 45, 46, 47, 48, 49, 59]
    assert [sample.image for sample in actual_training] == [*range(44), *range(50, 59)]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_compilation")
def test_command_trains_on_phantoms_and_writes_weights(run_module, tmp_path):
    run_module("experiments.segmentation", "--out", tmp_path / "out")
    results = json.loads((tmp_path / "out/results.json").read_text("utf-8"))
    first_epoch, last_epoch = results["tables"]["phase1"]
    assert results["data"] == "synthetic phantoms"
    assert last_epoch["loss"] < 0.9 * first_epoch["loss"]
    assert 1e6 < (tmp_path / "out/weights.safetensors").stat().st_size < 3e6
