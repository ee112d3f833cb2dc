"""DC-Net's 70 / 30 split by patient, classifier comparison and timing.

Test rows are only scored: they affect neither training nor model selection.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from covidjax.data.dataset import ScanDataset
from covidjax.data.splits import make_folds, make_validation_mask
from covidjax.features.extractor import Extractor
from covidjax.features.network import get_inference_batch_size
from covidjax.heads import HEADS, single_layer
from covidjax.imaging.preprocessing import read_slices
from covidjax.imaging.resizing import resize_image
from covidjax.inference.methods import METHODS
from covidjax.inference.pooling import extract_pooled_features
from covidjax.runtime.progress import track_progress
from experiments.presentation import track_steps
from experiments.scoring import (
    compute_percent_metrics,
    convert_margins_to_scores,
    measure_median_ms,
)

# In percent, on the authors' private dataset.
PUBLISHED_ACCURACY = {"DC-Net-S": 90.23, "DC-Net-E": 90.34, "DC-Net-R": 90.91}


class Split(NamedTuple):
    """The training and test scans, and the index of the positive class."""

    train: ScanDataset
    validation_mask: np.ndarray  # over the rows of ``train``
    test: ScanDataset
    positive_index: int

    def compute_test_metrics(self, class_scores: np.ndarray) -> dict[str, float]:
        """Return the metrics in percent for ``class_scores`` of shape (test_rows, classes)."""
        labels = self.test.label_indices(self.train.classes)
        return compute_percent_metrics(labels, class_scores, self.positive_index)


def make_split(data: ScanDataset, positive_class: str) -> Split:
    """Split ``data`` 70 / 30 by patient: three of ten stratified folds are the test rows."""
    folds = make_folds(data, "patient", fold_count=10, seed=0)
    test_mask = np.any([fold.test for fold in folds[:3]], axis=0)
    train = data.subset(~test_mask)
    validation_mask = make_validation_mask(train, seed=0)
    return Split(train, validation_mask, data.subset(test_mask), data.classes.index(positive_class))


def compare_classifiers(split: Split, extractor: Extractor, seed_count: int) -> pd.DataFrame:
    """Return each head's and baseline's mean metrics over seeds, on the same features."""
    rows = []
    for name, seed_scores in _compute_classifier_scores(split, extractor, seed_count):
        metrics = pd.DataFrame(map(split.compute_test_metrics, seed_scores))
        leading_columns = {
            "classifier": name,
            "accuracy": None,  # fixes the column's position; the mean replaces it
            "deviation": metrics["accuracy"].std(ddof=0),
            "published": PUBLISHED_ACCURACY.get(name),
        }
        rows.append(leading_columns | metrics.mean().to_dict())
    return pd.DataFrame(rows)


def _compute_classifier_scores(
    split: Split, extractor: Extractor, seed_count: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each classifier's name and class scores, shape (seeds, test_rows, classes).

    The SVM is deterministic, so it is fitted once.
    """
    train_features = extract_pooled_features(extractor, split.train)
    test_features = extract_pooled_features(extractor, split.test)
    labels = split.train.label_indices(split.train.classes)
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    weights = np.ones(len(labels), np.float32)

    def compute_head_scores(config: single_layer.Config) -> np.ndarray:
        def compute_seed_scores(seed: jax.Array) -> jax.Array:
            key = jax.random.key(seed)
            groups = split.train.groups
            state = single_layer.fit(
                key, train_features, targets, weights, config, groups, split.validation_mask
            )
            return single_layer.scores(state, test_features)

        return np.asarray(jax.vmap(compute_seed_scores)(jax.numpy.arange(seed_count)))

    for name in track_steps(PUBLISHED_ACCURACY, "Heads"):
        head = METHODS[f"dcnet-{name[-1].lower()}"].head
        config = HEADS[head].config
        yield name, compute_head_scores(config)
        unregularized_config = dataclasses.replace(config, penalty=0.0)
        yield f"{name}, pseudoinverse", compute_head_scores(unregularized_config)
    forest_scores = []
    for seed in track_progress(range(seed_count), "Random forests", seed_count):
        forest = RandomForestClassifier(n_estimators=5, random_state=seed)
        forest_scores.append(forest.fit(train_features, labels).predict_proba(test_features))
    yield "Random forest", np.array(forest_scores)
    svm = make_pipeline(StandardScaler(), SVC()).fit(train_features, labels)
    yield "SVM", convert_margins_to_scores(svm.decision_function(test_features))[None]


def measure_time_per_image(split: Split, extractor: Extractor) -> pd.DataFrame:
    """Return the milliseconds per image of decoding and of the compiled network, on one batch."""
    backbone = extractor.backbone
    batch_indices = np.arange(get_inference_batch_size(backbone)) % len(split.test)
    scans = split.test.subset(batch_indices).scans

    def decode_batch() -> np.ndarray:
        images = (read_slices(scan, split.test.preprocessing).images[0] for scan in scans)
        return np.array([resize_image(image, backbone.image_size) for image in images])

    steps: dict[str, Callable[[], object]] = {
        "decoding": decode_batch,
        "network": partial(extractor.extract_batch_features, decode_batch()),
    }
    times_ms = [measure_median_ms(step) / len(scans) for step in steps.values()]
    return pd.DataFrame({"step": list(steps), "ms": times_ms})
