"""A backbone as a scikit-learn transformer, which puts scans into a ``Pipeline``."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from covidjax.errors import InputError


class ImageFeatureExtractor(TransformerMixin, BaseEstimator):
    """Transforms scans into the features that :func:`covidjax.embed` gives. It learns nothing.

    Features are cached, so each scan is processed once across the folds of a cross-validation.

    Args:
        features: Backbones that need no training, joined by "+". The default is ResNet-18.
        region: "image", the default, or "lungs".
        weights: Other pretrained weights, as in :func:`covidjax.train`.
        model: A model, or its directory, whose extractor to use instead of ``features``.
        window: As in :func:`covidjax.load_dataset`.
        pixel_range: As in :func:`covidjax.load_dataset`.
    """

    def __init__(
        self,
        features: str | None = None,
        *,
        region: str | None = None,
        weights: Any = None,
        model: Any = None,
        window: str | tuple[float, float] | None = None,
        pixel_range: tuple[float, float] | None = None,
    ) -> None:
        self.features = features
        self.region = region
        self.weights = weights
        self.model = model
        self.window = window
        self.pixel_range = pixel_range

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return (scans, feature_count) features.

        Args:
            X: One path or array per scan: a sequence, a one-column table, or an array whose first
                axis is the scans.
        """
        from covidjax.data.loading import load_dataset, load_inputs
        from covidjax.inference.embed import embed

        if isinstance(X, pd.DataFrame | np.ndarray) and X.ndim == 2 and X.shape[1] == 1:
            X = np.asarray(X)[:, 0]
        if isinstance(X, str | Path) or getattr(X, "ndim", 1) == 2:
            raise InputError(
                f"X must have one path or image per scan, got a {type(X).__name__} of shape "
                f"{np.shape(X)}. Pass a list, or select the column of paths."
            )
        scans = load_inputs(list(X))
        if len(scans) != len(X):
            raise InputError(
                f"Each entry of X must be one scan, but its {len(X)} entries hold {len(scans)}. "
                "List the files, or the directories of single series."
            )
        data = load_dataset(scans, window=self.window, pixel_range=self.pixel_range, labelled=False)
        options = {"region": self.region, "weights": self.weights, "model": self.model}
        return embed(data, self.features, **options).features

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
