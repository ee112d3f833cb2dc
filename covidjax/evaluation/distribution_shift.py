"""Detection of distribution shift between a whole test set and the training set."""

import numpy as np

from covidjax.evaluation.cross_validation import CrossValidationResult
from covidjax.inference.model import Model
from covidjax.inference.pooling import average_slices

# In standard deviations of the training data, as a root mean square over the features. It is
# about 0.1 between folds of one X-ray source, and 0.3 to 0.5 between sources.
MAX_MEAN_SHIFT = 0.25
MIN_PATIENT_COUNT = 10  # with fewer, the test set's mean is too uncertain
SAMPLING_ERROR_FACTOR = 2


def list_shift_findings(results: dict[str, CrossValidationResult]) -> list[str]:
    """Return a finding for each method and fold whose mean test features are shifted."""
    findings = []
    for name, result in results.items():
        for number, model in enumerate(result.models, start=1):
            is_in_fold = (result.table["fold"] == number).to_numpy()
            data = model.attach_preprocessing(result.test_data.subset(is_in_fold))
            slices, _ = model.extract_slice_features(data)
            features = average_slices(slices.features, slices.scan_indices)
            shift = estimate_mean_shift(model, features, data.groups)
            if shift > MAX_MEAN_SHIFT:
                fold = f" of fold {number}" if len(result.models) > 1 else ""
                findings.append(
                    f"For {name}, the test set{fold} lies apart from the training set: its mean "
                    f"features differ by {shift:.2f} standard deviations, and "
                    f"{100 * result.table['unfamiliar'][is_in_fold].mean():.0f} % of its samples "
                    "are unfamiliar. Its source or its class prevalence differs, so the "
                    "calibration and the threshold may not hold there."
                )
    return findings


def estimate_mean_shift(model: Model, features: np.ndarray, groups: np.ndarray) -> float:
    """Return the root mean square z-score of the mean of ``features``, less its sampling error.

    Args:
        model: The model, which has the statistics of its training data.
        features: Shape (scans, feature_count).
        groups: Each scan's patient, shape (scans,). Patients are the independent samples.
    """
    detector = model.ood_detector
    order = np.argsort(groups, kind="stable")
    z_scores = (average_slices(features[order], groups[order]) - detector.center) * detector.scale
    if len(z_scores) < MIN_PATIENT_COUNT:
        return 0.0
    training_count = sum(model.card["data"]["samples"].values())
    sampling_variance = z_scores.var(axis=0, ddof=1).mean() / len(z_scores) + 1 / training_count
    excess = np.mean(z_scores.mean(axis=0) ** 2) - SAMPLING_ERROR_FACTOR * sampling_variance
    return float(np.sqrt(max(excess, 0)))
