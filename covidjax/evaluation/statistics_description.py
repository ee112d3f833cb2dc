"""The names of the statistical methods, and their description for a paper."""

from typing import Any

from covidjax.data.dataset import Dataset

PROPORTIONS = ("accuracy", "sensitivity", "specificity", "precision", "npv")
EFFECTIVE_SIZE = "Jeffreys interval on Korn and Graubard's effective sample size"


def describe_statistics(data: Dataset, method_count: int) -> dict[str, Any]:
    """Return the key ``statistics`` of ``metrics.json``, for the tested rows ``data``."""
    cluster_count = data.groups.max() + 1
    is_clustered = cluster_count < len(data)
    proportion_method = EFFECTIVE_SIZE if is_clustered else "Jeffreys interval"
    auc_variance = "DeLong's variance" + (" in Obuchowski's clustered form" if is_clustered else "")
    intervals = dict.fromkeys(PROPORTIONS, proportion_method) | {
        "f1": f"{proportion_method}, transformed from the Jaccard index",
        **dict.fromkeys(("balanced_accuracy", "kappa", "brier"), EFFECTIVE_SIZE),
        "auc": f"logit interval with {auc_variance}",
        "ece": "inverted Monte Carlo test",
    }
    test = (
        f"two-sided paired t-test on the {'cluster-robust ' * int(is_clustered)}linearized "
        "variance (DeLong's for the AUC), or a Monte Carlo test for the calibration error"
    )
    correction = "Holm's method, over all pairs of methods, separately for each metric"
    effective_size_scope = "" if is_clustered else " for balanced accuracy, kappa and Brier score"
    summary = (
        f"{_describe_clusters(data, cluster_count)} The 95 % confidence intervals are logit "
        f"intervals with {auc_variance} for the AUC, inverted Monte Carlo tests for the "
        "calibration error, and Jeffreys intervals for the other metrics (on Korn and Graubard's "
        f"effective sample size{effective_size_scope})."
    )
    if method_count > 1:
        summary += f" Methods were compared with a {test}; "
        if method_count > 2:
            summary += f"p-values were adjusted by {correction}."
        else:
            summary += "p-values were not adjusted for the number of metrics."
    return {
        "unit": _get_unit(data),
        "intervals": intervals,
        "test": test,
        "correction": correction,
        "summary": summary,
    }


def _get_unit(data: Dataset) -> str:
    if data.missing_patient_id_count == len(data):
        return "image"
    return "patient where known" if data.missing_patient_id_count else "patient"


def _describe_clusters(data: Dataset, cluster_count: int) -> str:
    """Return a sentence that says which rows were treated as independent."""
    noun = data.SAMPLE_NOUN
    missing_count = data.missing_patient_id_count
    text = {
        "patient": f"The {noun} were clustered by patient",
        "patient where known": f"The {noun} were clustered by patient, and those without an id "
        f"({missing_count} of {len(data)}) were treated as independent",
        "image": f"The {noun} were treated as independent",
    }[_get_unit(data)]
    if cluster_count <= data.patient_indices.max():
        text += ", except that duplicates were assigned to the same cluster"
    return f"{text} ({cluster_count} independent {'unit' if cluster_count == 1 else 'units'})."
