"""Warnings about the validity of an evaluation's results, as sentences for the report."""

from covidjax.data.dataset import Dataset
from covidjax.data.sources.feature_table import LEARNED_FROM_COLUMN
from covidjax.errors import format_list

LEAKAGE_RISK = "a patient in both training and test data would make these metrics too high."
UNKNOWN_PATIENTS = (
    f"A model keeps no patient ids, so these were not checked to be new: {LEAKAGE_RISK}"
)
NO_EXTERNAL_VALIDATION = (
    "There is no external validation: nothing here shows how a model does on scans from another "
    "hospital. Test on such scans with evaluate --external."
)
SAME_SOURCE_AS_TRAINING = (
    "These are the test rows of the set that was trained on, so they do not show how a model does "
    "on scans from another hospital."
)
SPLIT_DESCRIPTIONS = {
    "patient": "by patient",
    "image": "by image",
    "patient where known": "partly by image",
}


def describe_split_unit(data: Dataset, split: str) -> tuple[str, list[str]]:
    """Return the unit that ``split`` keeps whole, and a warning unless that is every patient."""
    if not data.has_patients:
        return "image", [f"The data has no patient ids: {LEAKAGE_RISK}"]
    if split == "image":
        return "image", [f"The split is by image: {LEAKAGE_RISK}"]
    if missing_count := data.missing_patient_id_count:
        warning = f"{missing_count} of {len(data)} rows have no patient id: {LEAKAGE_RISK}"
        return "patient where known", [warning]
    return "patient", []


def describe_source_split(data: Dataset) -> str:
    patients = "" if data.missing_patient_id_count else ", and on none of its patients"
    return (
        f"Each source was tested by a model trained on the others{patients}. The results by "
        "source show what a new hospital might see."
    )


def describe_independence(is_leaked: bool, has_excluded_rows: bool) -> str:
    """Say whether a test set can be external, given what it shares with the training data."""
    if is_leaked:
        return "Some tested samples match the training data, so this may not be a test on new data."
    if has_excluded_rows:
        return (
            "This set shares samples with the training data, so part of it has the same source. "
            "It is external validation only as far as the rest comes from another hospital."
        )
    return (
        "No tested sample was recognized as a training sample. This is external validation only "
        "if they come from another hospital."
    )


def list_shared_patient_warnings(test_data: Dataset, training_data: Dataset) -> list[str]:
    """Warn if the patients of an external set are not known to differ from those trained on."""
    if test_data.has_patients and training_data.has_patients:
        shared_ids = (set(test_data.rows["patient"]) & set(training_data.rows["patient"])) - {""}
        if shared_ids:
            return [
                f"The training data also has {len(shared_ids)} of these patient ids "
                f"({format_list(sorted(shared_ids), 3)}). Sites often reuse ids, so the rows were "
                f"kept; {LEAKAGE_RISK}"
            ]
    if test_data.missing_patient_id_count or training_data.missing_patient_id_count:
        return [
            f"Without patient ids in both sets, these were not checked to be new: {LEAKAGE_RISK}"
        ]
    return []


def list_test_set_warnings(test_data: Dataset, classes: list[str]) -> list[str]:
    """Warn of dropped scans, synthetic data, leakage through the extractor and absent classes."""
    rows = test_data.rows
    warnings = list(test_data.notes)
    if "source" in rows and rows["source"].eq("synthetic").any():
        warnings.append("These results are on synthetic phantoms, and do not apply to real scans.")
    leaked_count = rows[LEARNED_FROM_COLUMN].eq("True").sum() if LEARNED_FROM_COLUMN in rows else 0
    if leaked_count:
        warnings.append(
            f"{leaked_count} of the {len(test_data)} tested samples were used to train the "
            "extractor, "
            "so scores are too high."
        )
    present = set(test_data.label_indices(classes))
    if absent := [name for index, name in enumerate(classes) if index not in present]:
        warnings.append(
            f"No tested sample is {format_list(absent)}; macro averages include only the "
            "other classes."
        )
    return warnings
