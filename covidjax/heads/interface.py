"""The signatures and argument types that all heads share."""

from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from jax import Array

HostOrDeviceArray: TypeAlias = np.ndarray | Array

ArrayT_co = TypeVar("ArrayT_co", covariant=True)
ConfigT_contra = TypeVar("ConfigT_contra", contravariant=True)
StateT_co = TypeVar("StateT_co", covariant=True)
StateT_contra = TypeVar("StateT_contra", contravariant=True)


class FitFn(Protocol[StateT_co, ConfigT_contra]):
    """A head's ``fit`` function."""

    def __call__(
        self,
        key: Array,
        features: HostOrDeviceArray,
        targets: HostOrDeviceArray,
        weights: HostOrDeviceArray,
        config: ConfigT_contra,
        groups: HostOrDeviceArray | None = None,
        validation: HostOrDeviceArray | None = None,
    ) -> StateT_co:
        """Return the fitted state.

        Args:
            key: The PRNG key of all random draws.
            features: Shape (rows, feature_count).
            targets: One-hot labels, shape (rows, classes).
            weights: Row weights, shape (rows,). A row of weight 0 has no effect, so all folds can
                have the same shape.
            config: The head's settings.
            groups: Each row's patient index from 0, shape (rows,). Any holdout split inside the
                head keeps a patient's rows on one side.
            validation: A mask of shape (rows,). The masked rows are used only for early stopping
                or to select hyperparameters.
        """


class ScoreFn(Protocol[StateT_contra]):
    """A head's ``scores`` function. Saliency maps differentiate it with respect to ``features``."""

    def __call__(self, state: StateT_contra, features: HostOrDeviceArray) -> Array:
        """Return uncalibrated class scores, whose argmax is the prediction.

        Args:
            state: The result of the head's ``fit``.
            features: Shape (rows, feature_count).

        Returns:
            Shape (rows, classes). Each row sums to 1.
        """

    def __hash__(self) -> int:
        """Return a hash. Compiled functions are cached by the score function that they call."""


class Rows(NamedTuple, Generic[ArrayT_co]):
    """The array arguments of :class:`FitFn`. In traced code they are all JAX arrays."""

    features: ArrayT_co
    targets: ArrayT_co
    weights: ArrayT_co
    groups: Any = None  # group indices, or ``readout.PackedGroups`` for a closed-form head
    validation: ArrayT_co | None = None


class FitResult(NamedTuple, Generic[StateT_co]):
    """A fitted state, and what its fit gives for calibration at no further cost.

    Attributes:
        state: The fitted state.
        holdout_scores: For a closed-form head that selects its penalty, each row's class scores
            under a readout that is fitted without its group; NaN for a row that is not trained on.
    """

    state: StateT_co
    holdout_scores: Array | None = None
