"""Cross-validation of methods on shared folds, and the models that external sets then test."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from covidjax.data.dataset import Dataset, FeatureTable, ScanDataset, ValidatedDataset
from covidjax.data.duplicates import assign_duplicate_groups
from covidjax.data.fold_column import make_column_folds, tabulate_folds
from covidjax.data.labels import check_known_labels
from covidjax.data.sources.feature_columns.selection import select_features
from covidjax.data.splits import DEFAULT_FOLD_COUNT, Fold, make_folds
from covidjax.data.validation import validate_dataset
from covidjax.errors import InputError
from covidjax.evaluation import validity_warnings
from covidjax.evaluation.cross_validation import ProtocolResult, cross_validate
from covidjax.evaluation.distribution_shift import list_shift_findings
from covidjax.inference.methods import Method
from covidjax.inference.model import Model
from covidjax.training.fit_model import fit_model
from covidjax.training.fit_options import FitOptions, check_classes
from covidjax.training.train import add_training_sketches

logger = logging.getLogger(__name__)


class FoldPlan(NamedTuple):
    """How to make folds. ``split`` and ``fold_count`` are as in ``make_folds``."""

    split: str
    fold_count: int = DEFAULT_FOLD_COUNT
    fold_column: str | None = None

    def select_fit_data(self, data: ValidatedDataset) -> ValidatedDataset:
        """Return ``data`` as the fits see it: inner splits keep the same unit whole as folds do."""
        return data.drop_patient_ids() if self.split == "image" else data

    def make_folds(self, data: Dataset, seed: int) -> list[Fold]:
        if self.fold_column:
            return make_column_folds(data.drop_patient_ids() if self.split == "image" else data)
        return make_folds(data, self.split, self.fold_count, seed)


def resolve_fold_plan(
    data: Dataset, split: str | None, fold_count: int | None, fold_column: str | Path | None
) -> FoldPlan:
    """Validate the options of :func:`covidjax.evaluate` that choose the folds."""
    if fold_column:
        if fold_count is not None or split not in (None, "patient", "image"):
            conflict = f"`split={split!r}`" if fold_count is None else f"`folds={fold_count}`"
            raise InputError(f"`fold_column` takes the folds from the data. Omit {conflict}.")
        return FoldPlan(split or "patient", fold_column=Path(fold_column).name)
    split = split or ("given" if data.in_split("test").any() and fold_count is None else "patient")
    if split in ("given", "source") and fold_count is not None:
        raise InputError(
            f"`split={split!r}` takes its folds from the data. Omit `folds={fold_count}`."
        )
    return FoldPlan(split, DEFAULT_FOLD_COUNT if fold_count is None else fold_count)


def validate_sets(
    methods: list[Method], data: Dataset, external_sets: Mapping[str, Dataset]
) -> tuple[ValidatedDataset, dict[str, ValidatedDataset]]:
    """Check every set before any file is read, and every file before any training."""
    for name, external in external_sets.items():
        _check_external_set(name, external, data)
    validated = _validate_for_methods(methods, data)
    validated_sets = {}
    for name, external in external_sets.items():
        if isinstance(external, ScanDataset) and isinstance(data, ScanDataset):
            preprocessing = external.preprocessing.with_step(data.preprocessing.intensity)
            external = dataclasses.replace(external, preprocessing=preprocessing)
        validated_sets[name] = _validate_for_methods(methods, external)
    return validated, validated_sets


def _validate_for_methods(methods: list[Method], data: Dataset) -> ValidatedDataset:
    """Validate ``data``, and keep the scans in which each lung method finds lungs."""
    if isinstance(data, ScanDataset) and not any(method.region.is_lungs for method in methods):
        data = data.drop_unused_masks()
    data = validate_dataset(data)
    for method in methods:
        data = method.drop_lungless_scans(data)
    return data


def _check_external_set(name: str, external: Dataset, data: Dataset) -> None:
    """Raise unless a model that is trained on ``data`` can be tested on ``external``."""
    if isinstance(external, FeatureTable) != isinstance(data, FeatureTable):
        raise InputError(
            f"`external`: {name} has {external.SAMPLE_NOUN}, but the training data has "
            f"{data.SAMPLE_NOUN}. Give sets of one kind."
        )
    try:
        check_known_labels(external.classes, data.classes, external.read_options.label_map)
        if isinstance(external, FeatureTable) and isinstance(data, FeatureTable):
            select_features(external, data.feature_names, data.features.shape[1])
    except InputError as error:
        raise InputError(f"In the external set {name}: {error}") from error


def run_cross_validation(
    methods: list[Method],
    data: ValidatedDataset,
    plan: FoldPlan,
    options: FitOptions,
    has_external_sets: bool,
) -> ProtocolResult:
    """Run all ``methods`` on the same folds."""
    data = assign_duplicate_groups(data)
    folds = plan.make_folds(data, options.seed)
    for fold in folds:
        check_classes(data, fold.train & ~fold.validation)
    # The intervals are by patient even if the folds are not.
    test_data = data.subset(np.any([fold.test for fold in folds], axis=0))
    results = {}
    for method in methods:
        result = cross_validate(method, plan.select_fit_data(data), folds, options)
        results[method.name] = dataclasses.replace(result, test_data=test_data)

    split_unit, warnings = validity_warnings.describe_split_unit(data, plan.split)
    scheme, description = "cross-validation", f"{len(folds)} folds"
    if plan.split == "source":
        scheme, description = (
            "leave-one-source-out",
            f"each of {len(folds)} sources left out in turn",
        )
        warnings.append(validity_warnings.describe_source_split(data))
    elif not has_external_sets:
        warnings.append(validity_warnings.NO_EXTERNAL_VALIDATION)
    if len(folds) == 1:
        scheme = description = "given split"
    elif plan.fold_column:
        description = f"{len(folds)} given folds"
    if plan.fold_column and (count := sum((~fold.train & ~fold.test).sum() for fold in folds)):
        warnings.append(
            f"In {count} cases, a row was not trained on, because a given fold tests a duplicate "
            "of it or of another row in its group."
        )
    # Random folds are drawn from one distribution.
    is_random = plan.split in ("patient", "image") and not plan.fold_column
    return ProtocolResult(
        results,
        data,
        f"{description}, {validity_warnings.SPLIT_DESCRIPTIONS[split_unit]}",
        {"scheme": scheme, "split_unit": split_unit, "fold_column": plan.fold_column},
        [] if is_random else list_shift_findings(results),
        warnings,
        folds=tabulate_folds(data, folds),
    )


def get_final_training_data(protocol: ProtocolResult) -> ValidatedDataset:
    """Return the rows that the models of ``fit_final_models`` are trained on."""
    assert protocol.folds is not None
    if protocol.design["scheme"] == "given split":
        return protocol.data.subset(protocol.folds["fold"].isna().to_numpy())
    return protocol.data


def fit_final_models(
    methods: list[Method], protocol: ProtocolResult, options: FitOptions
) -> Mapping[str, Model]:
    """Train each method on all of the data. With a given split, reuse the model that it tested."""
    models = {}
    for method in methods:
        result = protocol.method_results[method.name]
        model, data = result.models[0], result.training_data[0]
        if len(result.models) > 1:
            logger.info("Training %s on all of the data, for the external sets.", method.name)
            data = method.attach_preprocessing(protocol.data)
            model = fit_model(method, data, np.zeros(len(data), bool), options)
        models[method.name] = add_training_sketches(model, data).with_saliency_baselines(data)
    return models
