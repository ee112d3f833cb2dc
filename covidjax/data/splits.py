"""Training, validation and test splits. They keep patients whole, unless made by image."""

import threading
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset
from covidjax.errors import InputError, format_list

SPLITS = ("patient", "image", "given", "source")
DEFAULT_FOLD_COUNT = 5
VALIDATION_FOLD_COUNT = 8  # one of this many folds is the validation split
MAX_GROUPS_PER_CLASS = 1000  # scikit-learn assigns groups to folds in a slow Python loop

_warnings_lock = threading.Lock()


class Fold(NamedTuple):
    """Boolean row masks. ``validation`` is the part of ``train`` that the data marks as val."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def find_patients_in_multiple_splits(data: Dataset) -> list[str]:
    """Return the ids of the patients whom the given split leaks between its parts."""
    if not (data.has_patients and "split" in data.rows):
        return []
    split_counts = data.rows["split"].groupby(data.patient_indices).transform("nunique")
    return list(data.rows["patient"][split_counts > 1].unique())


def get_given_fold(data: Dataset) -> Fold:
    """Return the data's own split. If it has none, every row is a training row."""
    if patients := find_patients_in_multiple_splits(data):
        examples = (
            f"{name} ({data.describe_rows((data.rows['patient'] == name).to_numpy())})"
            for name in patients[:10]
        )
        raise InputError(
            f"The data puts {len(patients)} patients in more than one split: "
            f"{'; '.join(examples)}. Keep each patient in one split, or remove the split."
        )
    return Fold(~data.in_split("test"), data.in_split("val"), data.in_split("test"))


def make_folds(data: Dataset, split: str, fold_count: int, seed: int) -> list[Fold]:
    """Return the folds of an evaluation.

    Args:
        data: Labeled samples.
        split: "patient" or "image" for stratified folds, "given" for the data's own split, or
            "source" for leave-one-source-out.
        fold_count: The number of stratified folds.
        seed: The seed of their shuffling.
    """
    if split not in SPLITS:
        raise InputError(f"Unknown `split` {split!r}. Choose from: {', '.join(SPLITS)}.")
    if split == "given":
        if not data.in_split("test").any():
            raise InputError(
                "`split='given'` needs a test/ directory or rows whose split is 'test', but the "
                "data has no test rows. Use `split='patient'`."
            )
        return [get_given_fold(data)]
    if split == "source":
        return _make_source_folds(data)
    if fold_count < 2:
        raise InputError(f"`folds` must be at least 2, got {fold_count}.")
    is_by_patient = split == "patient" and data.has_patients
    groups = (data if is_by_patient else data.drop_patient_ids()).groups
    group_counts = _count_groups_per_class(data, groups)
    if group_counts.min() < fold_count:
        unit = "patients" if is_by_patient else "different images"
        small_classes = group_counts[group_counts < fold_count]
        details = format_list(f"{name} has {count}" for name, count in small_classes.items())
        raise InputError(
            f"{fold_count} folds need at least {fold_count} {unit} in each class, but {details}. "
            "Add data or lower `folds`."
        )
    fold_ids = _assign_folds(data.label_indices(data.classes), groups, fold_count, seed)
    no_rows = np.zeros(len(data), bool)
    return [Fold(fold_ids != fold, no_rows, fold_ids == fold) for fold in range(fold_count)]


def make_inner_folds(
    data: Dataset, validation_mask: np.ndarray, max_fold_count: int, seed: int
) -> list[np.ndarray]:
    """Return test masks for cross-validation inside the training data.

    Args:
        data: The training samples.
        validation_mask: Rows that belong to no fold, shape (rows,).
        max_fold_count: A class with fewer groups gives fewer folds; one with a single group, none.
        seed: The seed of the shuffling.
    """
    rows = np.flatnonzero(~validation_mask)
    data = data.subset(rows)
    labels = data.label_indices(data.classes)
    groups = data.groups
    fold_count = min(max_fold_count, _count_groups_per_class(data, groups).min())
    if fold_count < 2:
        return []
    fold_ids = _assign_folds(labels, groups, fold_count, seed)
    all_rows = np.arange(len(validation_mask))
    return [np.isin(all_rows, rows[mask]) for mask in _list_usable_masks(fold_ids, labels)]


def can_hold_out_groups(data: Dataset) -> bool:
    """Whether every class keeps a training row when any one group is held out."""
    return bool(_count_groups_per_class(data, data.groups).min() >= 2)


def make_validation_mask(data: Dataset, seed: int) -> np.ndarray:
    """Hold out about an eighth of the patients for early stopping."""
    labels = data.label_indices(data.classes)
    groups = data.groups
    fold_count = min(VALIDATION_FOLD_COUNT, groups.max() + 1, np.bincount(labels).max())
    if fold_count > 1:
        masks = _list_usable_masks(_assign_folds(labels, groups, fold_count, seed), labels)
        if masks:
            return masks[0]
    raise InputError(
        f"Cannot create a validation split for early stopping: got {groups.max() + 1} patients, "
        "and every class must keep one for training. Add patients."
    )


def _list_usable_masks(fold_ids: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return the mask of each fold whose removal leaves every class a training row."""
    masks = (fold_ids == fold for fold in np.unique(fold_ids))
    return [mask for mask in masks if set(labels[~mask]) == set(labels)]


def _count_groups_per_class(data: Dataset, groups: np.ndarray) -> pd.Series:
    return pd.Series(groups).groupby(data.rows["label"]).nunique()


def _make_source_folds(data: Dataset) -> list[Fold]:
    """Return a fold per source, whose training rows exclude all patients of that source."""
    sources = data.rows.get("source", pd.Series([], dtype=str))
    if sources.nunique() < 2 or (sources == "").any():
        names = format_list(map(repr, sorted(sources.unique()))) or "no such column"
        raise InputError(
            "`split='source'` trains on all sources but one and tests on that, so each row needs a "
            f"'source', and there must be two or more; got {names}."
        )
    sources_by_class = sources.groupby(data.rows["label"]).unique()
    confounded = [
        f"all {label} is from {names[0]}"
        for label, names in sources_by_class.items()
        if len(names) == 1
    ]
    if confounded:
        raise InputError(
            f"No source can be left out, as {format_list(confounded)}: a model trained without it "
            "would never see that class. Class and source are confounded; add another source."
        )
    groups = data.groups
    no_rows = np.zeros(len(data), bool)
    test_masks = ((sources == name).to_numpy() for name in sorted(sources.unique()))
    return [Fold(~np.isin(groups, groups[mask]), no_rows, mask) for mask in test_masks]


def _assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold, stratified by ``labels`` and keeping ``groups`` whole."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    has_singleton_groups = groups.max() + 1 == len(groups)
    splitter_type = StratifiedKFold if has_singleton_groups else StratifiedGroupKFold
    if not has_singleton_groups:
        groups = _merge_excess_groups(labels, groups, max(MAX_GROUPS_PER_CLASS, fold_count), seed)
    splitter = splitter_type(fold_count, shuffle=True, random_state=seed)
    fold_ids = np.zeros(len(labels), int)
    # Callers check the classes' sizes. The lock keeps threads from restoring each other's filters.
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=UserWarning):
        for fold, (_, test_rows) in enumerate(splitter.split(labels, labels, groups)):
            fold_ids[test_rows] = fold
    return fold_ids


def _merge_excess_groups(
    labels: np.ndarray, groups: np.ndarray, max_count: int, seed: int
) -> np.ndarray:
    """Merge groups of the same class at random, until no class has more than ``max_count``."""
    group_labels = pd.Series(labels).groupby(groups).first().sample(frac=1, random_state=seed)
    buckets = group_labels.groupby(group_labels).cumcount() % max_count
    merged_ids = group_labels.index.to_series().groupby([group_labels, buckets]).transform("min")
    return merged_ids[groups].to_numpy()
