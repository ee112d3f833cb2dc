"""The scikit-learn adapter for heads: input validation, label encoding, weights and seeds."""

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from covidjax.core.inputs import (
    FEATURE_DTYPES,
    compute_column_offsets,
    convert_numpy_values,
    round_features,
    validate_weights,
)
from covidjax.core.padding import get_padded_length, map_rows, pad_rows
from covidjax.errors import InputError
from covidjax.heads import HEADS

if TYPE_CHECKING:
    import chex
    from _typeshed import DataclassInstance

Seed = int | np.random.RandomState | None
ClassWeight = dict[Hashable, float] | str | None
EstimatorT = TypeVar("EstimatorT")
ConfigT = TypeVar("ConfigT", bound="DataclassInstance")

MAX_PADDED_ROW_COUNT = 20_000  # above this, copying the rows costs more than recompiling


@dataclass_transform()
def declare_parameters(estimator_class: type[EstimatorT]) -> type[EstimatorT]:
    """Generate ``__init__`` from the annotated attributes, keeping scikit-learn's other methods."""
    return dataclasses.dataclass(repr=False, eq=False)(estimator_class)


def make_key(random_state: Seed) -> jax.Array:
    """Convert scikit-learn's ``random_state`` to a JAX PRNG key."""
    if isinstance(random_state, int | np.integer):
        seed = random_state
    else:
        seed = check_random_state(random_state).randint(2**31)
    return jax.random.key(np.uint32(seed))


def make_config(estimator: BaseEstimator, defaults: ConfigT, **overrides: object) -> ConfigT:
    """Return ``defaults`` with ``estimator``'s same-named parameters, then ``overrides``."""
    parameters = {name: value for name, value in vars(estimator).items() if name in vars(defaults)}
    settings = {
        name: convert_numpy_values(value) for name, value in (parameters | overrides).items()
    }
    return dataclasses.replace(defaults, **settings)


class TrainingRows(NamedTuple):
    """The arrays that a head's ``fit`` takes. Targets and weights are float32."""

    features: np.ndarray  # (rows, feature_count)
    targets: np.ndarray  # (rows, classes), one-hot
    weights: np.ndarray  # (rows,)


class HeadClassifier(ClassifierMixin, BaseEstimator):
    """Base class of the classifiers.

    A subclass sets ``_head_name`` to a key of ``HEADS``. Its parameters are that head's config
    fields and ``class_weight``.
    """

    _head_name: ClassVar[str]
    # As for a group splitter, metadata routing passes `groups` without a `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train the head and return ``self``.

        Args:
            X: Shape (rows, feature_count). Rounded to float32, after any large offset of a
                column is subtracted.
            y: Class labels, shape (rows,).
            sample_weight: Non-negative weights, shape (rows,), or one for all rows.
            groups: Patient ids, shape (rows,). Internal validation splits never divide a patient.
        """
        features, labels = self._validate_inputs(X, y, reset=True)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        rows = self._make_training_rows(features, class_indices, sample_weight)
        if np.count_nonzero(np.bincount(class_indices, rows.weights)) < 2:
            raise InputError("y must contain at least 2 classes of nonzero weight, got one class.")
        group_indices = None
        if groups is not None:
            check_consistent_length(labels, groups)
            group_indices = np.unique(column_or_1d(groups), return_inverse=True)[1].astype(np.int32)
        offsets = compute_column_offsets(features, rows.weights, self._make_config())
        rows = rows._replace(features=round_features(features, offsets))
        self.state_ = jax.tree.map(np.asarray, self._fit_state(rows, group_indices))
        self.offsets_ = offsets
        return self

    def _validate_inputs(
        self, X: ArrayLike, y: ArrayLike, reset: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        features, labels = validate_data(self, X, y, dtype=FEATURE_DTYPES, reset=reset)
        if labels.dtype.kind not in "biuU":
            check_classification_targets(labels)
        return features, labels

    def _make_training_rows(
        self, features: np.ndarray, class_indices: np.ndarray, sample_weight: ArrayLike | None
    ) -> TrainingRows:
        """One-hot encode ``class_indices`` and multiply ``sample_weight`` by the class weights."""
        row_count = len(class_indices)
        weights = validate_weights(sample_weight, row_count, "sample_weight")
        if self.class_weight is not None:
            products = (
                weights
                * compute_class_weight(
                    self.class_weight, classes=self.classes_, y=self.classes_[class_indices]
                )[class_indices]
            )
            weights = validate_weights(products, row_count, "sample_weight times class_weight")
        targets = np.eye(len(self.classes_), dtype=np.float32)[class_indices]
        return TrainingRows(features, targets, weights)

    def _make_config(self) -> Any:  # each head has a different Config class
        return make_config(self, HEADS[self._head_name].config)

    def _fit_state(self, rows: TrainingRows, groups: np.ndarray | None) -> "chex.ArrayTree":
        key = make_key(getattr(self, "random_state", 0))
        if len(rows.weights) < MAX_PADDED_ROW_COUNT:
            padded_length = get_padded_length(len(rows.weights), parts=32)
            rows, groups = pad_rows((rows, groups), padded_length)
        fit = HEADS[self._head_name].fit
        assert fit is not None
        return fit(key, *rows, self._make_config(), groups)

    def _get_solution(self) -> tuple[Any, np.ndarray]:
        """Return the head's state, and the offsets that are subtracted from its features."""
        return self.state_, self.offsets_

    @property
    def penalty_(self) -> float:
        """The readout's penalty, if the head has one."""
        state, _ = self._get_solution()
        return float(state.penalty)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return class scores of shape (rows, classes). They rank well but are not calibrated."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=FEATURE_DTYPES, reset=False)
        state, offsets = self._get_solution()
        head = HEADS[self._head_name]
        class_scores = map_rows(head.scores, state, round_features(features, offsets)).astype(float)
        return class_scores / class_scores.sum(axis=1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the label of the highest-scoring class for each row of ``X``."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]
