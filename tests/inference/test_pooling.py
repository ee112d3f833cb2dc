"""Pooling of a volume's slices: focal disease decides, and the slice count does not."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from covidjax.inference.pooling import pool_class_scores
from covidjax.training.fit_pooling import DEFAULT_SHARPNESS, fit_pooling

DEFAULT_POOLING = {"class_index": 0, "sharpness": DEFAULT_SHARPNESS}


def make_slice_scores(probabilities):
    """Return class scores and scan indices for (volumes, slices) probabilities of class 0."""
    probabilities = np.atleast_2d(probabilities)
    scan_indices = np.arange(len(probabilities)).repeat(probabilities.shape[1])
    return np.column_stack([probabilities.ravel(), 1 - probabilities.ravel()]), scan_indices


def pool_volumes(probabilities, pooling=DEFAULT_POOLING):
    return pool_class_scores(*make_slice_scores(probabilities), pooling)[:, 0]


def test_pooling_matches_its_equation_for_three_classes():
    scores = np.random.default_rng(0).dirichlet(np.ones(3), 6)
    actual = pool_class_scores(
        scores, np.array([2, 2, 2, 2, 2, 7]), {"class_index": 1, "sharpness": 2}
    )
    disease = expit(np.log(np.mean(np.exp(2 * logit(scores[:5, 1])))) / 2)
    others = scores[:5, [0, 2]].mean(axis=0)
    np.testing.assert_allclose(
        actual[0], np.insert((1 - disease) * others / others.sum(), 1, disease)
    )
    np.testing.assert_array_equal(actual[1], scores[5])


@pytest.mark.parametrize(
    ("lesion_scores", "slice_count"),
    [(np.linspace(0.96, 0.99, 6), 24), ([0.96] * 6, 64), ([0.98] * 3, 64), ([0.99] * 2, 64)],
)
def test_few_high_scoring_slices_give_a_positive_volume(lesion_scores, slice_count):
    volume = np.pad(lesion_scores, (0, slice_count - len(lesion_scores)), constant_values=0.01)
    assert pool_volumes(volume, None) < 0.3
    assert pool_volumes(volume) > 0.5
    assert pool_volumes(volume.repeat(10)) == pytest.approx(pool_volumes(volume))


@pytest.mark.parametrize("separation", [2, 3, 4])
def test_false_alarms_do_not_grow_with_slice_count(separation):
    """Healthy slices' calibrated log-odds have a mean of minus half their variance."""
    rng = np.random.default_rng(0)
    alarm_rates = [
        np.mean(pool_volumes(expit(rng.normal(-(separation**2) / 2, separation, shape))) > 0.5)
        for shape in [(4000, 12), (4000, 48), (4000, 400)]
    ]
    assert max(alarm_rates[1:]) <= alarm_rates[0] + 0.015  # the sampling error is 0.007


def test_unanimous_votes_stay_finite():
    assert pool_volumes([[0.0, 0.0], [1.0, 1.0]]) == pytest.approx([0, 1], abs=1e-6)


@pytest.mark.parametrize("positive_index", [0, None])
def test_fitted_pooling_finds_focal_disease_that_the_mean_hides(positive_index):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    log_odds = rng.normal(0, 0.3, (200, 1)) + rng.normal(0, 0.2, (200, 40))
    log_odds[labels == 0, :2] += 2
    pooling = fit_pooling(*make_slice_scores(expit(log_odds[:100])), labels[:100], positive_index)
    assert pooling["class_index"] == 0
    test_volumes, is_diseased = expit(log_odds[100:]), labels[100:] == 0
    assert roc_auc_score(is_diseased, pool_volumes(test_volumes, None)) < 0.75
    assert roc_auc_score(is_diseased, pool_volumes(test_volumes, pooling)) > 0.97
