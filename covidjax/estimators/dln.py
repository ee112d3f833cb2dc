"""Dynamic learning networks as scikit-learn classifiers."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import numpy as np

from covidjax.data.labels import find_class_index
from covidjax.errors import InputError
from covidjax.estimators.base import (
    ClassWeight,
    HeadClassifier,
    Seed,
    TrainingRows,
    declare_parameters,
    make_config,
    make_key,
)
from covidjax.heads import dln

BAGGED_CONFIG = dln.Config()
SINGLE_CONFIG = dln.SINGLE_NETWORK_CONFIG


def _get_paper_config(case: int) -> dln.Config:
    if case not in dln.PAPER_CONFIGS:
        raise InputError(f"case must be 1 or 2, got {case!r}.")
    return dln.PAPER_CONFIGS[case]


def _trim_curves(curves: jax.Array, last_rounds: jax.Array) -> list[np.ndarray]:
    """Truncate each member's row of (members, max_rounds + 1) ``curves`` after its last round."""
    return [
        np.asarray(curve[: last_round + 1])
        for curve, last_round in zip(curves, last_rounds, strict=True)
    ]


@declare_parameters
class DLNClassifier(HeadClassifier):
    """One dynamic learning network. :class:`covidjax.heads.dln.Config` documents the parameters.

    Attributes:
        n_iter_: The training round whose weights were selected.
        loss_curve_: The training loss from round 0 to the last.
        validation_scores_: The validation accuracy per round; zeros without a validation split.
    """

    _head_name = "dln"

    n_hidden: int | None = None
    _: KW_ONLY
    alpha: float | Sequence[float] = SINGLE_CONFIG.alpha
    mapping: str | Sequence[str] = SINGLE_CONFIG.mapping
    threshold: float | None = None
    activation: str = SINGLE_CONFIG.activation
    max_rounds: int = SINGLE_CONFIG.max_rounds
    validation_fraction: float = SINGLE_CONFIG.validation_fraction
    patience: int = SINGLE_CONFIG.patience
    standardize: bool = SINGLE_CONFIG.standardize
    class_weight: ClassWeight = None
    random_state: Seed = None

    @classmethod
    def from_paper(cls, case: int = 1, mapping: str = "linear", **overrides: Any) -> Self:
        """Return the network of the paper's Table 3 for ``case`` and ``mapping``.

        It trains on all rows, without a validation split.
        """
        config = _get_paper_config(case)
        dataclasses.replace(SINGLE_CONFIG, mapping=mapping)  # raises on an unknown mapping
        member_index = config.get_member_values("mapping").index(mapping)
        names = vars(config).keys() & vars(cls())
        parameters = {name: config.get_member_values(name)[member_index] for name in names}
        return cls(**parameters | overrides)

    def _fit_state(self, rows: TrainingRows, groups: np.ndarray | None) -> dln.State:
        key = make_key(self.random_state)
        state, history = dln.fit_with_history(key, *rows, self._make_config(), groups)
        self.n_iter_ = int(history.best_round[0])
        [self.loss_curve_] = _trim_curves(history.loss, history.last_round)
        [self.validation_scores_] = _trim_curves(history.validation_accuracy, history.last_round)
        return state


@declare_parameters
class BaggedDLNClassifier(HeadClassifier):
    """B-DDLN's classifier. :class:`covidjax.heads.dln.Config` documents the parameters.

    ``positive`` is the label that wins a tied vote. The default is the class with a COVID-like
    name, or 1 if the labels are 0 and 1.

    Attributes:
        n_iter_: For each member, the training round whose weights were selected.
        loss_curves_: For each member, the training loss from round 0 to its last.

    >>> from sklearn.datasets import load_wine
    >>> features, labels = load_wine(return_X_y=True)
    >>> classifier = BaggedDLNClassifier(random_state=0).fit(features[::2], labels[::2])
    >>> classifier.score(features[1::2], labels[1::2]) > 0.9
    True
    """

    _head_name = "bagged-dln"

    n_members: int = BAGGED_CONFIG.n_members
    _: KW_ONLY
    n_hidden: int | Sequence[int] | None = None
    alpha: float | Sequence[float] = BAGGED_CONFIG.alpha
    mapping: str | Sequence[str] = BAGGED_CONFIG.mapping
    threshold: float | Sequence[float] | None = None
    activation: str = BAGGED_CONFIG.activation
    max_rounds: int = BAGGED_CONFIG.max_rounds
    validation_fraction: float = BAGGED_CONFIG.validation_fraction
    patience: int = BAGGED_CONFIG.patience
    max_class_ratio: float | None = BAGGED_CONFIG.max_class_ratio
    standardize: bool = BAGGED_CONFIG.standardize
    positive: object = None
    class_weight: ClassWeight = None
    random_state: Seed = None

    @classmethod
    def from_paper(cls, case: int = 1, **overrides: Any) -> Self:
        """Return the paper's three members, with Table 3's parameters for ``case`` 1 or 2."""
        return cls(**vars(_get_paper_config(case)) | overrides)

    def _fit_state(self, rows: TrainingRows, groups: np.ndarray | None) -> dln.State:
        classes = self.classes_.tolist()
        if self.positive is None and classes in ([0, 1], [-1, 1]):
            positive_index: int | None = 1
        else:
            positive_index = find_class_index(classes, self.positive)
        config = make_config(self, BAGGED_CONFIG, positive=positive_index)
        state, history = dln.fit_with_history(make_key(self.random_state), *rows, config, groups)
        self.n_iter_ = np.asarray(history.best_round)
        self.loss_curves_ = _trim_curves(history.loss, history.last_round)
        return state
