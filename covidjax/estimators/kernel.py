"""Kernel ridge. :class:`covidjax.heads.kernel.Config` documents the parameters."""

from dataclasses import KW_ONLY

from covidjax.estimators.base import ClassWeight, HeadClassifier, Seed, declare_parameters
from covidjax.heads import kernel
from covidjax.heads.readout import Penalty

DEFAULT_CONFIG = kernel.Config()


@declare_parameters
class KernelRidgeClassifier(HeadClassifier):
    """Kernel ridge, the head of the ``fusion`` method. ``penalty_`` is the fitted penalty."""

    _head_name = "kernel"

    gamma: float = DEFAULT_CONFIG.gamma
    _: KW_ONLY
    penalty: Penalty = DEFAULT_CONFIG.penalty
    n_landmarks: int = DEFAULT_CONFIG.n_landmarks
    class_weight: ClassWeight = None
    random_state: Seed = None
