"""Ridge, SNN, ELM and RVFL.

:class:`covidjax.heads.single_layer.Config` documents the parameters. After fitting, ``penalty_`` is
the penalty that was used.
"""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from covidjax.errors import InputError, format_list
from covidjax.estimators.base import (
    ClassWeight,
    HeadClassifier,
    Seed,
    TrainingRows,
    declare_parameters,
    make_key,
)
from covidjax.heads import single_layer
from covidjax.heads.incremental import IncrementalFit
from covidjax.heads.readout import Penalty

DEFAULT_CONFIG = single_layer.Config()


class _IncrementalClassifier(HeadClassifier):
    """Adds ``partial_fit``. ``memory_`` summarizes the batches seen so far."""

    def _fit_state(self, rows: TrainingRows, groups: np.ndarray | None) -> Any:
        self.__dict__.pop("memory_", None)
        return super()._fit_state(rows, groups)

    def _get_solution(self) -> tuple[Any, np.ndarray]:
        return self.memory_.solution if hasattr(self, "memory_") else super()._get_solution()

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add a batch of any size, and return ``self``.

        The next prediction solves the readout for all batches so far.
        :mod:`covidjax.heads.incremental` describes how close that is to ``fit``.

        Args:
            X: Shape (rows, feature_count).
            y: Class labels, shape (rows,).
            classes: All labels that can occur. Required in the first call, and fixed by it.
            sample_weight: Non-negative weights, shape (rows,), or one for all rows.
        """
        is_first_batch = not hasattr(self, "memory_")
        is_fitted = hasattr(self, "state_") or not is_first_batch
        features, labels = self._validate_inputs(X, y, reset=not is_fitted)
        if self.class_weight == "balanced":
            raise InputError(
                "partial_fit does not support class_weight='balanced', which needs the class "
                "counts of all batches. Pass class_weight as a dict."
            )
        if classes is not None:
            classes = np.unique(np.asarray(classes))
            if is_fitted and not np.array_equal(classes, self.classes_):
                raise InputError(
                    f"classes must stay ({format_list(self.classes_)}) once the estimator is "
                    f"fitted, got ({format_list(classes)}). Use a new estimator for other classes."
                )
            if not is_fitted:
                self.classes_ = classes
        if not hasattr(self, "classes_"):
            raise InputError("classes must be passed in the first call to partial_fit.")
        unknown_labels = np.setdiff1d(labels, self.classes_)
        if len(unknown_labels):
            raise InputError(
                f"y contains labels ({format_list(unknown_labels)}) that are not in classes "
                f"({format_list(self.classes_)})."
            )
        class_indices = np.searchsorted(self.classes_, labels)
        rows = self._make_training_rows(features, class_indices, sample_weight)
        if is_first_batch:
            memory = IncrementalFit(make_key(getattr(self, "random_state", 0)), self._make_config())
        else:
            memory = self.memory_
        memory.add_batch(*rows)
        self.memory_: IncrementalFit = memory
        if hasattr(self, "state_"):
            del self.state_, self.offsets_
            warnings.warn(
                "partial_fit cannot continue from fit, so the fitted state is discarded.",
                stacklevel=2,
            )
        return self


@declare_parameters
class RidgeHeadClassifier(_IncrementalClassifier):
    """Ridge regression on the input features, with an unpenalized intercept."""

    _head_name = "ridge"

    penalty: Penalty = DEFAULT_CONFIG.penalty
    _: KW_ONLY
    standardize: bool = DEFAULT_CONFIG.standardize
    class_weight: ClassWeight = None


@declare_parameters
class _RandomizedClassifier(_IncrementalClassifier):
    n_hidden: int = DEFAULT_CONFIG.n_hidden
    _: KW_ONLY
    penalty: Penalty = DEFAULT_CONFIG.penalty
    weight_scale: float | None = DEFAULT_CONFIG.weight_scale
    standardize: bool = DEFAULT_CONFIG.standardize
    class_weight: ClassWeight = None
    random_state: Seed = None


class SNNClassifier(_RandomizedClassifier):
    """The Schmidt neural network: a readout of random hidden nodes, with an intercept."""

    _head_name = "snn"


class ELMClassifier(_RandomizedClassifier):
    """The extreme learning machine: a readout of random hidden nodes."""

    _head_name = "elm"


class RVFLClassifier(_RandomizedClassifier):
    """The random vector functional link network: a readout of the features and random nodes.

    >>> from sklearn.datasets import load_wine
    >>> features, labels = load_wine(return_X_y=True)
    >>> network = RVFLClassifier(random_state=0).fit(features[::2], labels[::2])
    >>> network.score(features[1::2], labels[1::2]) > 0.9
    True
    """

    _head_name = "rvfl"
