"""Synthetic test sets from populations whose metrics are known.

A patient has one class. Each image gives each method a score for each class::

    score = separation · (1 for the true class, else 0) + noise,    noise ~ N(0, 1)

The noise is correlated between a patient's images, and between methods. With a sharpness of 1,
``softmax(sharpness · (separation · score + log prevalence))`` is the true posterior probability.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from covidjax.metrics.classification import Outcomes

METHOD_CORRELATION = 0.5
SIZE_DISPERSION = 0.8  # the standard deviation of the logarithm of unequal image counts


class SyntheticMethod(NamedTuple):
    separation: float
    sharpness: float


# The first two are equally good, so the null hypothesis holds for their difference.
METHODS = {
    "calibrated": SyntheticMethod(1.0, 1.0),
    "equivalent": SyntheticMethod(1.0, 1.0),
    "overconfident": SyntheticMethod(0.8, 2.0),
}


class Setting(NamedTuple):
    """The design of a test set.

    Attributes:
        prevalences: Each class's probability. The last class is the positive one.
        patient_count: The number of patients.
        image_count: The number of images per patient, or its median if ``is_unequal``.
        correlation: The correlation of the noise between two images of a patient.
        is_unequal: Whether the image counts are log-normal.
        separation: A factor on each method's separation. At 1, accuracies are 66 to 80 %.
    """

    prevalences: tuple[float, ...]
    patient_count: int
    image_count: int = 1
    correlation: float = 0.5
    is_unequal: bool = False
    separation: float = 1.0


def draw_outcomes(setting: Setting, rng: np.random.Generator) -> dict[str, Outcomes]:
    """Draw a test set in which each class has two patients or more, and each method's outcomes."""
    class_count = len(setting.prevalences)
    patient_labels = np.zeros(0, int)
    while np.bincount(patient_labels, minlength=class_count).min() < 2:
        patient_labels = rng.choice(class_count, setting.patient_count, p=setting.prevalences)
    factors = rng.lognormal(0, SIZE_DISPERSION * setting.is_unequal, setting.patient_count)
    image_counts = np.ceil(setting.image_count * factors).astype(int)
    patients = np.arange(setting.patient_count).repeat(image_counts)
    labels = patient_labels[patients]

    def draw_noise() -> np.ndarray:
        patient_noise = rng.standard_normal((setting.patient_count, class_count))[patients]
        image_noise = rng.standard_normal(patient_noise.shape)
        return _mix_noise(patient_noise, image_noise, setting.correlation)

    shared_noise = draw_noise()
    outcomes = {}
    for name, (separation, sharpness) in METHODS.items():
        separation *= setting.separation * (1.2 if class_count == 2 else 1.9)
        noise = _mix_noise(shared_noise, draw_noise(), METHOD_CORRELATION)
        scores = separation * np.eye(class_count)[labels] + noise
        logits = sharpness * (separation * scores + np.log(setting.prevalences))
        # The decision ignores the prevalence, so that no sensitivity is near 0 or 100 %.
        outcomes[name] = Outcomes(labels, scores.argmax(axis=1), softmax(logits, axis=1), patients)
    return outcomes


def _mix_noise(shared: np.ndarray, individual: np.ndarray, correlation: float) -> np.ndarray:
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * individual
