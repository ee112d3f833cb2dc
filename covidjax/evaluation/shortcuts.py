"""Shortcut baselines: how well the class can be predicted without the tissue of the lungs."""

import dataclasses
import warnings
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from covidjax.core.threads import count_cores
from covidjax.data.dataset import ORIGIN_COLUMNS, FeatureTable, ValidatedDataset, ValidatedScans
from covidjax.data.splits import DEFAULT_FOLD_COUNT, make_inner_folds
from covidjax.data.thumbnails import THUMBNAIL_SIZE, read_thumbnails
from covidjax.evaluation.single_feature import cross_validate_best_feature
from covidjax.features.lung_thumbnails import limit_slice_count, read_lung_thumbnails
from covidjax.features.lung_validation import MAX_LUNGLESS_FRACTION
from covidjax.metrics.classification import Outcomes
from covidjax.metrics.intervals import compute_statistics, estimate_metrics
from covidjax.storage.cache import CacheStore, hash_values
from covidjax.storage.source_hash import hash_source

TREE_COUNT = 40
MAX_SAMPLES_PER_TREE = 5000
BORDER_IMAGE_SIZE = 16  # the border is the outer eighth of an image of this size


def find_shortcuts(data: ValidatedDataset, seed: int) -> dict[str, Any]:
    """Cross-validate a classifier on each shortcut. With too few patients, return nothing."""
    test_masks = make_inner_folds(data, np.zeros(len(data), bool), DEFAULT_FOLD_COUNT, seed)
    if not test_masks or len(data.classes) < 2:
        return {}
    labels = data.label_indices(data.classes)

    def score_probabilities(probabilities: np.ndarray) -> dict[str, Any]:
        outcomes = Outcomes(labels, probabilities.argmax(axis=1), probabilities, data.groups)
        return compute_accuracy_and_chance(outcomes.select_rows(np.any(test_masks, axis=0)))

    results = {}
    for name, features in _extract_shortcut_features(data).items():
        probabilities = _get_forest_probabilities(features, labels, np.array(test_masks), seed)
        results[name] = score_probabilities(probabilities)
    if isinstance(data, FeatureTable):
        probabilities, column_names = cross_validate_best_feature(data, test_masks, seed)
        results["single_feature"] = score_probabilities(probabilities) | {"columns": column_names}
    return results


def _get_forest_probabilities(
    features: np.ndarray, labels: np.ndarray, test_masks: np.ndarray, seed: int
) -> np.ndarray:
    """Return ``_cross_validate_forest``, from the cache if the same data was audited before."""
    key = hash_values(features, labels, test_masks, seed)
    with CacheStore(hash_values(hash_source(__name__), version("scikit-learn"))) as store:
        values = store.get_values([key])
        if not values:
            values[key] = _cross_validate_forest(features, labels, test_masks, seed).tobytes()
            store.put_values(values)
    return np.frombuffer(values[key]).reshape(len(labels), -1)


def _cross_validate_forest(
    features: np.ndarray, labels: np.ndarray, test_masks: np.ndarray, seed: int
) -> np.ndarray:
    """Return (rows, classes) out-of-fold probabilities, given (folds, rows) ``test_masks``."""
    from sklearn.ensemble import RandomForestClassifier

    probabilities = np.zeros((len(labels), labels.max() + 1))
    for test_mask in test_masks:
        sample_count = min(MAX_SAMPLES_PER_TREE, int((~test_mask).sum()))
        forest = RandomForestClassifier(
            TREE_COUNT, min_samples_leaf=2, max_samples=sample_count, random_state=seed
        )
        # scikit-learn's threads reset the warning filters, and may restore each other's.
        with warnings.catch_warnings():
            forest.set_params(n_jobs=count_cores()).fit(features[~test_mask], labels[~test_mask])
        # One thread sums the trees in a fixed order.
        probabilities[test_mask] = forest.set_params(n_jobs=1).predict_proba(features[test_mask])
    return probabilities


def compute_accuracy_and_chance(outcomes: Outcomes) -> dict[str, Any]:
    """Return accuracy and balanced accuracy, and those of a majority-class baseline."""
    estimates = estimate_metrics(compute_statistics(outcomes).summary)
    _, counts = np.unique(outcomes.labels, return_counts=True)
    chance = {"accuracy": counts.max() / counts.sum(), "balanced_accuracy": 1 / len(counts)}
    return {name: estimates[name] for name in chance} | {"chance": chance}


def _extract_shortcut_features(data: ValidatedDataset) -> dict[str, np.ndarray]:
    """Return a (rows, feature_count) matrix for each shortcut that the data allows."""
    features = {}
    if isinstance(data, ValidatedScans):
        thumbnails, metadata = read_thumbnails(data)
        metadata = metadata.assign(
            format=pd.factorize(metadata["format"])[0],
            aspect=metadata["width"] / metadata["height"],
        )
        features["file_facts"] = metadata.to_numpy(np.float32)
        features["border"] = _extract_border_pixels(thumbnails)
        features |= _extract_lung_shortcuts(data)
    for name in ORIGIN_COLUMNS:
        if name in data.rows and data.rows[name].nunique() > 1:
            features[name] = pd.factorize(data.rows[name])[0][:, None]
    return features


def _extract_lung_shortcuts(data: ValidatedScans) -> dict[str, np.ndarray]:
    """Return the pixels outside the lungs and the masks, unless most scans have no lungs."""
    preprocessing = limit_slice_count(data.preprocessing)
    lungs = read_lung_thumbnails(dataclasses.replace(data, preprocessing=preprocessing))
    if len(lungs.errors) > MAX_LUNGLESS_FRACTION * len(data):
        return {}
    return {"outside_lungs": lungs.backgrounds, "mask_shape": lungs.masks}


def _extract_border_pixels(thumbnails: np.ndarray) -> np.ndarray:
    size = BORDER_IMAGE_SIZE
    factor = THUMBNAIL_SIZE // size
    images = thumbnails.reshape(-1, size, factor, size, factor).mean(axis=(2, 4), dtype=np.float32)
    margin = size // 8
    is_border = np.ones((size, size), bool)
    is_border[margin:-margin, margin:-margin] = False
    return images[:, is_border]
