"""The paper's tasks and classifiers. Hyperparameters are selected on training rows only."""

import dataclasses
from collections.abc import Collection
from typing import Generic, NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import covidjax
from covidjax.core.padding import map_rows
from covidjax.data.dataset import Dataset, DatasetT, FeatureTable
from covidjax.data.splits import Fold, make_folds
from covidjax.data.validation import validate_dataset
from covidjax.heads import HEADS, broad
from covidjax.inference.methods import resolve_method
from covidjax.training.fit_model import fit_model
from covidjax.training.fit_options import FitOptions
from experiments.presentation import track_steps
from experiments.scoring import convert_margins_to_scores, measure_median_ms

FOLD_COUNT = 5
TIMED_NODE_COUNTS = (100, 500, 1000, 1500, 2000)  # of enhancement nodes
CLASSIFIER_HEADS = {
    "SRC": "src",
    "CRC": "crc",
    "CCRC": "ccrc",
    "SVM": None,  # scikit-learn's, not a registered head
    "BLS": "bls-paper",
    "CCBLS": "ccbls-paper",
    "CCBLS on ranks": "ccbls-ranks",
}


class Task(NamedTuple, Generic[DatasetT]):
    """A dataset and its folds.

    Attributes:
        name: The paper's protocol, such as "2 classes, folds".
        split: The unit that the folds keep whole: "image" or "patient".
        data: The samples.
        folds: Masks over ``data``.
    """

    name: str
    split: str
    data: DatasetT
    folds: list[Fold]


class ClassifierResult(NamedTuple):
    """One classifier's predictions for the test rows of all folds, concatenated in fold order.

    Attributes:
        labels: True class indices, shape (rows,).
        class_scores: Shape (rows, classes).
        fold_indices: The fold in which each row was tested, shape (rows,).
        search_scores: The score of each fold's hyperparameter search; empty for the SVM.
    """

    labels: np.ndarray
    class_scores: np.ndarray
    fold_indices: np.ndarray
    search_scores: list[float | None]


def make_feature_table(data: Dataset) -> FeatureTable:
    """Return ``data`` if it is a feature table, or else the radiomics features of its scans.

    The result has no duplicate groups, because the paper's folds may separate duplicates.
    """
    table = data if isinstance(data, FeatureTable) else covidjax.embed(data, "radiomics")
    return table.convert_type(FeatureTable, duplicate_group_ids=None)


def list_tasks(data: DatasetT) -> list[Task[DatasetT]]:
    """List the protocols that ``data`` allows, each by image as in the paper and by patient."""
    is_pneumonia = data.rows["label"].str.contains("pneumonia", case=False).to_numpy(bool)
    datasets = [data]
    if len(data.classes) == 3:
        without_pneumonia = data.subset(~is_pneumonia)
        if len(without_pneumonia.classes) == 2:
            datasets.append(without_pneumonia)
    tasks = []
    for dataset in datasets:
        prefix = f"{len(dataset.classes)} classes"
        folds = make_folds(dataset, "image", FOLD_COUNT, seed=0)
        tasks.append(Task(f"{prefix}, folds", "image", dataset.drop_patient_ids(), folds))
        if dataset.has_patients:
            folds = make_folds(dataset, "patient", FOLD_COUNT, seed=0)
            tasks.append(Task(f"{prefix}, folds", "patient", dataset, folds))
        if dataset.in_split("test").any():
            split = "patient" if dataset.has_patients else "image"
            folds = make_folds(dataset, "given", fold_count=1, seed=0)
            tasks.append(Task(f"{prefix}, given split", split, dataset, folds))
    return tasks


def evaluate_classifier(task: Task[FeatureTable], head: str | None) -> ClassifierResult:
    """Train and test the registered ``head`` on each fold, or an SVM if ``head`` is None."""
    data = validate_dataset(task.data)
    labels = data.label_indices(data.classes)
    class_scores = []
    search_scores = []
    for fold in task.folds:
        train = data.subset(fold.train)
        test = data.subset(fold.test)
        if head is None:
            class_scores.append(_compute_svm_scores(train, test))
            continue
        method = resolve_method(data, head=head)
        model = fit_model(method, train, fold.validation[fold.train], FitOptions(calibrated=False))
        class_scores.append(model.predict(test).filter(regex="^p_").to_numpy())
        search_scores.append(model.card["search_score"])
    test_labels = [labels[fold.test] for fold in task.folds]
    fold_indices = np.repeat(range(len(test_labels)), list(map(len, test_labels)))
    return ClassifierResult(
        np.concatenate(test_labels), np.concatenate(class_scores), fold_indices, search_scores
    )


def _compute_svm_scores(train: FeatureTable, test: FeatureTable) -> np.ndarray:
    """Return an SVM's class scores for ``test``, with C selected by three folds of ``train``."""
    folds = [
        (np.flatnonzero(fold.train), np.flatnonzero(fold.test))
        for fold in make_folds(train, "patient", fold_count=3, seed=0)
    ]
    svm = GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [1, 10, 100]}, cv=folds)
    svm.fit(train.features, train.label_indices(train.classes))
    return convert_margins_to_scores(svm.decision_function(test.features))


def measure_fit_times(
    data: FeatureTable, node_counts: Collection[int] = TIMED_NODE_COUNTS
) -> pd.DataFrame:
    """Return Figure 8's data: the median times of the compiled BLS and CCBLS fits on all rows.

    Both have the same mapped features, and each of ``node_counts`` enhancement nodes.
    """
    labels = data.label_indices(data.classes)
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    weights = np.ones(len(labels), np.float32)

    def measure_fit_ms(head: str, node_count: int) -> float:
        config = dataclasses.replace(HEADS[head].config, n_enhancement=node_count)
        key = jax.random.key(0)
        return measure_median_ms(
            lambda: jax.block_until_ready(broad.fit(key, data.features, targets, weights, config))
        )

    rows = [
        {
            "enhancement nodes": node_count,
            "BLS, ms": measure_fit_ms("bls-paper", node_count),
            "CCBLS, ms": measure_fit_ms("ccbls-paper", node_count),
        }
        for node_count in track_steps(node_counts, "Timing", "{} enhancement nodes".format)
    ]
    return pd.DataFrame(rows)


def compute_representations(data: FeatureTable) -> dict[str, np.ndarray]:
    """Return the standardized features and each broad learning system's node outputs.

    No label is used.
    """
    representations = {"Features": StandardScaler().fit_transform(data.features)}
    for head in ("bls", "elmae-bls", "ccbls"):
        weights = np.ones(len(data), np.float32)
        state = broad.fit_nodes(jax.random.key(0), data.features, weights, HEADS[head].config)
        representations[head.upper()] = map_rows(broad.transform, state, data.features)
    return representations
