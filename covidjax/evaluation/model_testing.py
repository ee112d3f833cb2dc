"""The test of trained models on a set, without the samples that they were trained on."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np

from covidjax.data.dataset import Dataset, FeatureTable, ValidatedDataset, ValidatedScans
from covidjax.data.duplicates import assign_duplicate_groups, has_equal_rows_by_chance
from covidjax.data.labels import check_known_labels
from covidjax.data.splits import get_given_fold
from covidjax.data.validation import validate_dataset
from covidjax.errors import InputError, format_list
from covidjax.evaluation import validity_warnings
from covidjax.evaluation.cross_validation import ProtocolResult, evaluate_saved_model
from covidjax.evaluation.distribution_shift import list_shift_findings
from covidjax.features.lung_validation import drop_lungless_scans
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.inference.model import Model

logger = logging.getLogger(__name__)


def run_saved_model_test(
    models: Mapping[str, Model], data: Dataset, split: str | None
) -> ProtocolResult:
    """Test ``models`` on the test rows of ``data``, or on all rows if it has none."""
    split_unit, warnings = validity_warnings.describe_split_unit(data, "given")
    subject = "saved model" if len(models) == 1 else f"{len(models)} saved models"
    is_training_split = False
    rows = "all rows"
    if data.in_split("test").any():
        listing = data.subset(~data.in_split("test")).listing_hash
        is_training_split = all(m.card["data"].get("listing") == listing for m in models.values())
        data = data.subset(get_given_fold(data).test)
        rows = "the test rows"
    elif split == "given":
        raise InputError("`split='given'` needs test rows, but the data has none. Omit `split`.")
    result = _run_model_test(models, data)
    description = f"{subject}, tested on {rows}"
    if result.training_overlap:
        description += " except those shared with training"
    if is_training_split:
        description += f", {validity_warnings.SPLIT_DESCRIPTIONS[split_unit]}"
        warnings.append(validity_warnings.SAME_SOURCE_AS_TRAINING)
    else:
        warnings = [validity_warnings.UNKNOWN_PATIENTS, *result.warnings]
    design = result.design | {"scheme": "saved model"}
    design["split_unit"] = split_unit if is_training_split else None
    return dataclasses.replace(result, description=description, design=design, warnings=warnings)


def run_external_test(
    models: Mapping[str, Model], name: str, data: Dataset, training_data: Dataset | None
) -> ProtocolResult:
    """Test ``models`` on all rows of a set. ``training_data`` is None for saved models."""
    logger.info("Testing on %s, which holds %s.", name, data.describe())
    result = _run_model_test(models, data)
    warnings = [validity_warnings.UNKNOWN_PATIENTS]
    if training_data is not None:
        warnings = validity_warnings.list_shared_patient_warnings(result.data, training_data)
    design = result.design | {"data_name": name}
    return dataclasses.replace(result, design=design, warnings=warnings + result.warnings)


def _run_model_test(models: Mapping[str, Model], data: Dataset) -> ProtocolResult:
    """Test all ``models`` on the same rows of ``data``: those that none of them was trained on."""
    check_known_labels(
        data.classes, next(iter(models.values())).classes, data.read_options.label_map
    )
    validated = assign_duplicate_groups(_validate_for_models(list(models.values()), data))
    masks = {name: model.is_training_sample(validated) for name, model in models.items()}
    is_shared = np.any(list(masks.values()), axis=0)
    is_excluded, findings = _select_excluded_rows(validated, is_shared)
    if findings and (other_names := [name for name, mask in masks.items() if not mask.any()]):
        findings[0] += f" The overlap is not with the training data of {format_list(other_names)}."
    test_data = validated.subset(~is_excluded)
    model_input = _detach_preprocessing(test_data)
    results = {name: evaluate_saved_model(model, model_input) for name, model in models.items()}
    kept_count = int((is_shared & ~is_excluded).sum())
    return ProtocolResult(
        results,
        test_data,
        "external test",
        {"scheme": "external", "split_unit": None, "kept_overlap_count": kept_count},
        findings + list_shift_findings(results),
        [validity_warnings.describe_independence(kept_count > 0, bool(is_excluded.any()))],
        validated.rows["path"][is_excluded].tolist(),
    )


def _validate_for_models(models: list[Model], data: Dataset) -> ValidatedDataset:
    """Validate ``data``, and keep the scans in which each lung model finds lungs."""
    prepared = [model.attach_preprocessing(data) for model in models]
    if isinstance(data, FeatureTable):
        return validate_dataset(prepared[0] if len(models) == 1 else data)
    if any(model.extractor is None for model in models):
        raise InputError("A `model` that was trained on a feature table cannot be tested on scans.")
    # Masks are validated if any model uses them.
    scans = validate_dataset(max(prepared, key=lambda item: "mask" in item.rows))
    for model in models:
        attached = model.attach_preprocessing(_detach_preprocessing(scans))
        assert isinstance(attached, ValidatedScans)
        scans = drop_lungless_scans(attached, model.extractor)
    return scans


def _detach_preprocessing(data: ValidatedDataset) -> ValidatedDataset:
    """Return ``data`` in a state to which any model can attach its own preprocessing."""
    if isinstance(data, ValidatedScans):
        return dataclasses.replace(data, preprocessing=Preprocessing())
    return data


def _select_excluded_rows(
    data: ValidatedDataset, is_shared: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return the rows to leave out, given those in the training data, and a finding on them."""
    no_rows = np.zeros(len(data), bool)
    if not is_shared.any():
        return no_rows, []
    examples = format_list(data.rows["path"][is_shared], 3)
    finding = f"{is_shared.sum()} of the {len(data)} samples "
    if has_equal_rows_by_chance(data):
        return no_rows, [
            f"{finding}equal a training row ({examples}). Rows of so few integer features can be "
            "equal by chance, so they were kept. If they are the same cases, these metrics are "
            "too high."
        ]
    finding += f"are in the training data, or are duplicates of it ({examples})"
    groups = data.groups
    is_excluded = np.isin(groups, groups[is_shared])
    if is_excluded.all():
        return no_rows, [
            f"{finding}. No new patient would remain, so they were kept: the metrics of a model "
            "that was trained on them describe the training data, and are too high."
        ]
    finding += ", and were left out"
    if related_count := (is_excluded & ~is_shared).sum():
        relation = "patients" if data.has_patients else "duplicate groups"
        finding += f", with {related_count} more of the same {relation}"
    return is_excluded, [f"{finding}."]
