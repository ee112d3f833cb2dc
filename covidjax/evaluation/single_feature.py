"""How well the best single column of a feature table predicts the class."""

import collections
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from covidjax.data.dataset import FeatureTable
from covidjax.data.sources.feature_columns.selection import make_positional_names

if TYPE_CHECKING:
    from sklearn.tree import DecisionTreeClassifier

MAX_SCREENING_ROWS_PER_CLASS = 500
CANDIDATE_COUNT = 5
MIN_IMPURITY_DECREASE = 0.02  # a tree that fits noise would understate the column
MAX_ACCURACY_DEFICIT = 0.02  # a column this close to the best is named too


def cross_validate_best_feature(
    table: FeatureTable, test_masks: list[np.ndarray], seed: int
) -> tuple[np.ndarray, list[str]]:
    """Return (rows, classes) out-of-fold probabilities, and the best columns' names.

    Each fold chooses its column on its training rows, because among thousands of columns one fits
    all rows by chance.
    """
    from sklearn.metrics import balanced_accuracy_score

    labels = table.label_indices(table.classes)
    samples = pd.DataFrame({"label": labels, "group": table.groups})
    probabilities = np.zeros((len(table), len(table.classes)))
    fold_counts: collections.Counter[int] = collections.Counter()
    for test_mask in test_masks:
        # One row per patient, or a column that is constant within patients would seem predictive.
        shuffled = samples[~test_mask].sample(frac=1, random_state=seed).drop_duplicates()
        rows = shuffled.groupby("label").head(MAX_SCREENING_ROWS_PER_CLASS).index.to_numpy()
        trees = {}
        accuracies = pd.Series(dtype=float)
        for column in _rank_columns(table.features[rows], labels[rows])[:CANDIDATE_COUNT].tolist():
            values = table.features[~test_mask, column, None]
            trees[column] = _fit_tree(values, labels[~test_mask], seed)
            predictions = trees[column].predict(values)
            accuracies[column] = balanced_accuracy_score(labels[~test_mask], predictions)
        best_column = int(accuracies.idxmax())
        test_values = table.features[test_mask, best_column, None]
        probabilities[test_mask] = trees[best_column].predict_proba(test_values)
        fold_counts.update(accuracies.index[accuracies >= accuracies.max() - MAX_ACCURACY_DEFICIT])
    names = table.feature_names or make_positional_names(table.features.shape[1])
    min_count = min(max(fold_counts.values()), len(test_masks) / 2)
    return probabilities, [names[c] for c, count in fold_counts.most_common() if count >= min_count]


def _rank_columns(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Order the columns by how often neighboring values have the same label, best first.

    This takes one sort per column, and also finds codes that are not monotonic in the label.
    """
    sorted_labels = labels[np.argsort(features, axis=0, kind="stable")]
    weights = 1 / np.bincount(labels)[sorted_labels[1:]]
    scores = (weights * (sorted_labels[1:] == sorted_labels[:-1])).sum(axis=0)
    return np.argsort(-scores, kind="stable")


def _fit_tree(values: np.ndarray, labels: np.ndarray, seed: int) -> "DecisionTreeClassifier":
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(
        class_weight="balanced",
        min_samples_leaf=2,
        min_impurity_decrease=MIN_IMPURITY_DECREASE,
        random_state=seed,
    )
    return tree.fit(values, labels)
