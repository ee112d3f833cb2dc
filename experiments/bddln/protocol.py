"""B-DDLN's data split, seed sweeps, hyperparameter search and baselines.

Test rows are only scored: they affect neither training nor model selection. A "case" is one of the
paper's two configurations, the keys of ``dln.PAPER_CONFIGS``.
"""

import dataclasses
import itertools
import warnings
from typing import NamedTuple

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import BaggingClassifier, HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from covidjax.data.dataset import Dataset, FeatureTable, ScanDataset, ValidatedTable
from covidjax.data.duplicates import assign_duplicate_groups
from covidjax.data.splits import make_folds
from covidjax.data.validation import validate_dataset
from covidjax.heads import dense, dln, ndla
from covidjax.inference.methods import resolve_method
from covidjax.inference.pooling import extract_pooled_features
from covidjax.runtime.progress import track_progress
from covidjax.training.fit_model import fit_extractor
from covidjax.training.fit_options import check_classes
from experiments.scoring import require_positive_class

SEARCH_HIDDEN_NODE_COUNTS = (40, 50, 60)
SEARCH_ALPHAS = (0.01, 0.02, 0.04)
SEARCH_ROUND_COUNT = 400
SEARCH_FOLD_COUNT = 10


class Problem(NamedTuple):
    """One training and test split as feature tables.

    Attributes:
        train: The training rows.
        test: The test rows.
        positive_index: The index of the positive class.
        dense_predictions: If the extractor was trained, the class indices that its dense layer
            predicts for the test rows.
    """

    train: FeatureTable
    test: FeatureTable
    positive_index: int
    dense_predictions: np.ndarray | None

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    @property
    def train_labels(self) -> np.ndarray:
        return self.train.label_indices(self.classes)

    @property
    def test_labels(self) -> np.ndarray:
        return self.test.label_indices(self.classes)


class SeedSweep(NamedTuple):
    """One ensemble config's results on the test rows, with seeds on the first axis."""

    config: dln.Config
    class_scores: np.ndarray  # (seeds, rows, classes)
    member_outputs: np.ndarray  # (seeds, members, rows, classes)
    history: ndla.History

    @property
    def predictions(self) -> np.ndarray:
        """The predicted class indices, shape (seeds, rows)."""
        return self.class_scores.argmax(axis=-1)


class Selection(NamedTuple):
    """The result of the hyperparameter search."""

    config: dln.Config
    validation_accuracies: np.ndarray  # (members,), as fractions


def prepare_problem(
    data: Dataset, features: str | None, epochs: int | None, positive: str | None
) -> Problem:
    """Split ``data``. For scans, also train the extractor and extract their features.

    Args:
        data: Scans or a feature table. Without a given split, a fifth of the patients are tested.
        features: The name of the backbone, or None for the paper's.
        epochs: The backbone's number of training epochs, or None for its default.
        positive: The name of the positive class, or None for the COVID class.
    """
    split = "given" if data.in_split("test").any() else "patient"
    fold = make_folds(data, split, fold_count=5, seed=0)[0]
    check_classes(data, fold.train & ~fold.validation)
    # Raises before the extractor is trained if there are too few patients for the search.
    make_folds(data.subset(fold.train), "patient", SEARCH_FOLD_COUNT, seed=0)
    positive_class = require_positive_class(data, positive)
    method = resolve_method(data, "bddln", features, epochs=epochs)
    data = validate_dataset(data)
    train_mask = fold.train
    if isinstance(data, ScanDataset) and not data.in_split("test").any():
        # Duplicates of test scans would leak into training.
        group_ids = np.asarray(assign_duplicate_groups(data).duplicate_group_ids)
        train_mask = ~np.isin(group_ids, group_ids[fold.test])
    extractor, dense_state, _ = fit_extractor(
        method, data.subset(train_mask), fold.validation[train_mask], seed=0
    )
    if isinstance(data, ScanDataset):
        assert extractor is not None
        matrix = extract_pooled_features(extractor, data)
        data = data.convert_type(ValidatedTable, features=matrix)
    test = data.subset(fold.test)
    dense_predictions = None
    if dense_state:
        dense_predictions = np.asarray(dense.scores(dense_state, test.features)).argmax(axis=1)
    return Problem(
        data.subset(train_mask), test, data.classes.index(positive_class), dense_predictions
    )


def _fit_ensemble(
    keys: jax.Array, problem: Problem, config: dln.Config, validation_mask: np.ndarray | None = None
) -> tuple[dln.State, ndla.History]:
    """Train one ensemble per key on the training rows.

    Args:
        keys: One PRNG key, or an array of shape (seeds,).
        problem: The data.
        config: The ensemble's config. Its positive class is replaced by the problem's.
        validation_mask: The training rows to hold out, shape (rows,).
    """
    labels = problem.train_labels
    targets = np.eye(len(problem.classes))[labels]
    weights = np.ones(len(labels))
    config = dataclasses.replace(config, positive=problem.positive_index)
    groups = problem.train.groups if problem.train.has_patients else None
    return dln.fit_with_history(
        keys, problem.train.features, targets, weights, config, groups, validation_mask
    )


def run_seed_sweep(problem: Problem, config: dln.Config, seed_count: int) -> SeedSweep:
    """Train and test an ensemble for each seed in ``range(seed_count)``, in one batched call."""
    keys = jax.vmap(jax.random.key)(np.arange(seed_count))
    states, history = _fit_ensemble(keys, problem, config)
    preactivations = jax.vmap(dln.compute_member_preactivations, (0, None))(
        states, problem.test.features
    )
    class_scores = jax.vmap(dln.compute_vote_scores)(preactivations, states.positive_index)
    return SeedSweep(
        config, np.asarray(class_scores), np.asarray(jax.nn.soft_sign(preactivations)), history
    )


def record_loss_history(problem: Problem, config: dln.Config) -> ndla.History:
    """Retrain seed 0 with the test rows as validation rows, to record their loss.

    The training-loss thresholds in ``config`` stop training, so the test rows do not affect it.
    """
    features = np.concatenate([problem.train.features, problem.test.features])
    labels = np.concatenate([problem.train_labels, problem.test_labels])
    is_test = np.arange(len(labels)) >= len(problem.train)
    targets = np.eye(len(problem.classes))[labels]
    weights = np.ones(len(labels))
    key = jax.random.key(0)
    _, history = dln.fit_with_history(key, features, targets, weights, config, validation=is_test)
    return history


def select_config(problem: Problem, case: int) -> Selection:
    """Choose each member's hidden node count, α and threshold by ten-fold cross-validation.

    Only the training rows are used. As in the authors' procedure, the threshold is the training
    loss at the round of best validation accuracy.
    """
    grid = list(itertools.product(ndla.MAPPINGS, SEARCH_HIDDEN_NODE_COUNTS, SEARCH_ALPHAS))
    mappings, node_counts, alphas = zip(*grid, strict=True)
    # Each grid point is one member of a single ensemble, so that all train in parallel.
    grid_config = dataclasses.replace(
        dln.PAPER_CONFIGS[case],
        n_members=len(grid),
        n_hidden=node_counts,
        alpha=alphas,
        mapping=mappings,
        threshold=None,
        max_rounds=SEARCH_ROUND_COUNT,
        patience=SEARCH_ROUND_COUNT,
    )
    folds = make_folds(problem.train, "patient", SEARCH_FOLD_COUNT, seed=0)
    histories = []
    for index, fold in enumerate(track_progress(folds, f"Selecting for case {case}", len(folds))):
        _, history = _fit_ensemble(jax.random.key(index), problem, grid_config, fold.test)
        histories.append(history)
    mean_history = ndla.History(*(np.mean(field, axis=0) for field in zip(*histories, strict=True)))
    best_rounds = mean_history.validation_accuracy.argmax(axis=1)
    best_accuracies = mean_history.validation_accuracy.max(axis=1)
    best_indices = [
        np.where(np.array(mappings) == mapping, best_accuracies, -1).argmax()
        for mapping in ndla.MAPPINGS
    ]
    thresholds = (float(mean_history.loss[index, best_rounds[index]]) for index in best_indices)
    config = dataclasses.replace(
        dln.PAPER_CONFIGS[case],
        n_hidden=tuple(node_counts[index] for index in best_indices),
        alpha=tuple(alphas[index] for index in best_indices),
        threshold=tuple(thresholds),
    )
    return Selection(config, np.asarray(best_accuracies)[best_indices])


def compute_baseline_predictions(problem: Problem) -> dict[str, np.ndarray]:
    """Fit Table 5's classifiers on standardized features, and return their test predictions.

    The paper does not state their hyperparameters.
    """
    classifiers: dict[str, BaseEstimator] = {
        "BPNN": MLPClassifier(random_state=0),
        "Naive Bayes": GaussianNB(),
        "LDA": LinearDiscriminantAnalysis(),
        # Without shrinkage, a class of fewer rows than features has no inverse covariance.
        "QDA": GridSearchCV(
            QuadraticDiscriminantAnalysis(solver="eigen"), {"shrinkage": [0.01, 0.1, 0.9]}, cv=3
        ),
        "Linear SVM": SVC(kernel="linear"),
        "Gaussian SVM": SVC(),
        "k-NN": KNeighborsClassifier(),
        "Logistic regression": LogisticRegression(max_iter=1000),
        "Decision tree": DecisionTreeClassifier(random_state=0),
        "Bagging tree": BaggingClassifier(random_state=0),
        "Boosting tree": HistGradientBoostingClassifier(random_state=0),
    }
    predictions = {}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for name in track_progress(classifiers, "Baselines", len(classifiers)):
            pipeline = make_pipeline(StandardScaler(), classifiers[name])
            pipeline.fit(problem.train.features, problem.train_labels)
            predictions[name] = pipeline.predict(problem.test.features)
    return predictions
