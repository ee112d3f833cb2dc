"""Broad learning systems. :class:`covidjax.heads.broad.Config` documents the parameters.

After fitting, a classifier's ``penalty_`` is the readout penalty that was used.
"""

from dataclasses import KW_ONLY
from typing import Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from covidjax.core.inputs import FEATURE_DTYPES, compute_column_offsets, round_features
from covidjax.core.padding import map_rows
from covidjax.estimators.base import (
    ClassWeight,
    HeadClassifier,
    Seed,
    declare_parameters,
    make_config,
    make_key,
)
from covidjax.heads import HEADS, broad
from covidjax.heads.readout import Penalty

DEFAULT_CONFIG = broad.Config()
CCRAE_CONFIG = HEADS["ccrae"].config


@declare_parameters
class _BroadClassifier(HeadClassifier):
    n_windows: int = DEFAULT_CONFIG.n_windows
    window_size: int = DEFAULT_CONFIG.window_size
    n_enhancement: int = DEFAULT_CONFIG.n_enhancement
    _: KW_ONLY
    group_size: int = DEFAULT_CONFIG.group_size
    lambda1: float = DEFAULT_CONFIG.lambda1
    activation: str = DEFAULT_CONFIG.activation
    penalty: Penalty = DEFAULT_CONFIG.penalty
    standardize: bool = DEFAULT_CONFIG.standardize
    ranks: bool = DEFAULT_CONFIG.ranks
    class_weight: ClassWeight = None
    random_state: Seed = None


class BLSClassifier(_BroadClassifier):
    """The broad learning system, with its L1 autoencoder."""

    _head_name = "bls"


class ELMAEBLSClassifier(_BroadClassifier):
    """The broad learning system with the ELM autoencoder."""

    _head_name = "elmae-bls"


@declare_parameters
class CCBLSClassifier(_BroadClassifier):
    """BLCov's collaborative–competitive broad learning system."""

    _head_name = "ccbls"

    _: KW_ONLY
    lambda2: float = DEFAULT_CONFIG.lambda2


@declare_parameters
class CCRAE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The collaborative–competitive autoencoder. With ``lambda2=0`` it is the ELM autoencoder.

    Its ``n_components`` features span [0, 1] on the training rows.
    """

    n_components: int = CCRAE_CONFIG.window_size
    _: KW_ONLY
    lambda1: float = CCRAE_CONFIG.lambda1
    lambda2: float = CCRAE_CONFIG.lambda2
    standardize: bool = CCRAE_CONFIG.standardize
    random_state: Seed = None

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Draw random features of ``X`` and refine them with the autoencoder. ``y`` is ignored."""
        features = validate_data(self, X, dtype=FEATURE_DTYPES)
        config = make_config(self, CCRAE_CONFIG, window_size=self.n_components)
        weights = np.ones(len(features), np.float32)
        self.offsets_ = compute_column_offsets(features, weights, config)
        features = round_features(features, self.offsets_)
        self.state_ = jax.device_get(
            broad.fit_nodes(make_key(self.random_state), features, weights, config)
        )
        self._n_features_out = config.window_size
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the encoded features of ``X``, of shape (rows, n_components), in float32."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=FEATURE_DTYPES, reset=False)
        return map_rows(broad.transform, self.state_, round_features(features, self.offsets_))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
