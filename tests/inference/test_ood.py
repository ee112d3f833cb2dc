"""The principal-subspace check of the out-of-distribution detector."""

import numpy as np

from covidjax.inference.ood import add_subspace_check, fit_ood_detector, is_out_of_distribution


def test_subspace_flags_a_shift_that_training_outliers_hide():
    rng = np.random.default_rng(0)
    axes = rng.normal(size=(5, 100))

    def draw_rows(count):
        scales = np.where(np.arange(count) % 30, 1, 5)[:, None]  # 3 % are outliers
        return scales * rng.normal(size=(count, 5)) @ axes + 0.5 * rng.normal(size=(count, 100))

    def compute_flagged_fraction(detector, rows):
        return is_out_of_distribution(detector, rows, np.zeros((len(rows), 1))).mean()

    training = draw_rows(600)
    detector = fit_ood_detector(training, np.zeros((600, 1)))
    shifted = draw_rows(300) + 2 * rng.normal(size=100)
    assert compute_flagged_fraction(detector, shifted) < 0.1
    detector = add_subspace_check(detector, training, np.arange(600))
    assert compute_flagged_fraction(detector, shifted) == 1
    assert compute_flagged_fraction(detector, draw_rows(600)) < 0.04
