"""The dataset audit: duplicates, data leakage and shortcuts. A clean audit proves nothing."""

import dataclasses
import logging
from typing import Any

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset, ScanDataset, ValidatedDataset
from covidjax.data.duplicates import assign_duplicate_groups
from covidjax.data.loading import DataSource, load_dataset
from covidjax.data.splits import DEFAULT_FOLD_COUNT, find_patients_in_multiple_splits, make_folds
from covidjax.data.validation import validate_dataset
from covidjax.evaluation import findings, validity_warnings
from covidjax.evaluation.cross_validation import cross_validate
from covidjax.evaluation.shortcuts import compute_accuracy_and_chance, find_shortcuts
from covidjax.features.regions import WHOLE_IMAGE
from covidjax.features.weight_assignment import Weights, format_weights
from covidjax.imaging.preprocessing_steps import OccludeCenter
from covidjax.inference.methods import Method, resolve_method
from covidjax.metrics.intervals import compute_statistics, estimate_differences
from covidjax.training.fit_options import FitOptions, check_classes, check_seed
from covidjax.training.provenance import build_provenance

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The content of ``audit.json`` as ``results``, and the audited ``data``."""

    results: dict[str, Any]
    data: Dataset

    def __repr__(self) -> str:
        title = f"Audit of {self.results['data']}"
        return "\n".join([title, *self.results["findings"], *self.results["warnings"]])


def audit(
    data: DataSource,
    method: str | None = None,
    *,
    features: str | None = None,
    head: str | None = None,
    epochs: int | None = None,
    weights: Weights = None,
    region: str | None = None,
    seed: int = 0,
) -> Audit:
    """Check a dataset for duplicates, data leakage and shortcuts.

    The parameters are those of :func:`covidjax.train`. If any of ``method``, ``features``,
    ``head``, ``epochs``, ``weights`` and ``region`` is set, that method is also cross-validated by
    patient, by image, and on whole images with their center occluded.
    """
    check_seed(seed)
    data = load_dataset(data)
    method_options = {
        "method": method,
        "features": features,
        "head": head,
        "epochs": epochs,
        "weights": format_weights(weights),
        "region": region,
    }
    resolved_method = None
    if any(option is not None for option in method_options.values()):
        resolved_method = resolve_method(data, method, features, head, epochs, weights, region)
    check_classes(data, np.ones(len(data), bool))
    data = validate_dataset(data)
    if resolved_method:
        data = resolved_method.drop_lungless_scans(data)
    data = assign_duplicate_groups(data)
    results = audit_dataset(data, seed)
    if resolved_method:
        results["stress"] = _run_ablations(resolved_method, data, seed)
    _, warnings = validity_warnings.describe_split_unit(data, "patient")
    warnings += validity_warnings.list_test_set_warnings(data, data.classes)
    warnings.append(validity_warnings.NO_EXTERNAL_VALIDATION)
    summary = {
        "data": data.describe(),
        "findings": findings.list_audit_findings(results),
        "warnings": warnings,
    }
    return Audit(results | summary | build_provenance("audit", data, seed, method_options), data)


def audit_dataset(data: ValidatedDataset, seed: int) -> dict[str, Any]:
    """Run the checks that need no method, on data whose duplicate groups are assigned."""
    group_ids = pd.Series(data.duplicate_group_ids)
    is_duplicate = group_ids.duplicated(keep=False)
    duplicates = data.rows[is_duplicate].groupby(group_ids[is_duplicate], sort=False)
    class_counts_by_source = {}
    if "source" in data.rows:
        class_counts = pd.crosstab(data.rows["source"], data.rows["label"])
        class_counts_by_source = class_counts.to_dict("index")
    return {
        "duplicates": [list(paths) for _, paths in duplicates["path"]],
        "duplicates_across": {
            column: np.flatnonzero(duplicates[column].nunique() > 1).tolist()
            for column in findings.LEAKAGE_DESCRIPTIONS
            if column in data.rows
        },
        "patients_across_split": len(find_patients_in_multiple_splits(data)),
        "shortcuts": find_shortcuts(data, seed),
        "sources": class_counts_by_source,
    }


def _run_ablations(method: Method, data: ValidatedDataset, seed: int) -> dict[str, Any]:
    """Cross-validate ``method`` by patient, by image, and with the image center occluded."""
    variants = {"by_image": data}
    if data.has_patients:
        variants = {"by_patient": data, "by_image": data.drop_patient_ids()}
    if isinstance(data, ScanDataset):
        preprocessing = data.preprocessing.with_step(OccludeCenter())
        variants["without_centre"] = dataclasses.replace(data, preprocessing=preprocessing)
    results: dict[str, Any] = {"method": method.name}
    statistics = {}
    for name, variant in variants.items():
        title = "with the center occluded" if name == "without_centre" else name.replace("_", " ")
        logger.info("Running %s %s.", method.name, title)
        folds = make_folds(variant, "patient", DEFAULT_FOLD_COUNT, seed)
        variant_method = method
        if name == "without_centre" and method.region.is_lungs:  # it would find no lungs
            variant_method = dataclasses.replace(
                method, name=f"{method.name} on the whole image", region=WHOLE_IMAGE
            )
        outcomes = cross_validate(variant_method, variant, folds, FitOptions(seed=seed)).outcomes
        outcomes = outcomes._replace(groups=data.groups)  # intervals are by patient in any case
        results[name] = compute_accuracy_and_chance(outcomes) | {"method": variant_method.name}
        statistics[name] = compute_statistics(outcomes)
    if data.has_patients:
        differences = estimate_differences(statistics["by_image"], statistics["by_patient"], seed)
        results["gap"] = differences["accuracy"]
    return results
