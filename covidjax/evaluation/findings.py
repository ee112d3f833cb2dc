"""The findings of an audit or an evaluation, as sentences for the report."""

from typing import Any

from covidjax.errors import format_list
from covidjax.inference.card import ModelCard

# A shortcut is reported if the lower bound of its balanced accuracy exceeds chance by this much.
MIN_MARGIN_OVER_CHANCE = 0.05
# Features are expected to exceed chance, so one is reported only from this balanced accuracy.
MIN_SINGLE_FEATURE_ACCURACY = 0.9
SHORTCUT_DESCRIPTIONS = {
    "file_facts": "the files' sizes and formats",
    "border": "the outer eighth of each image",
    "outside_lungs": "the image outside the lungs",
    "mask_shape": "the lung mask's shape",
    "source": "the column 'source'",
    "modality": "the column 'modality'",
}
SHORTCUT_ADVICE = "A method may be using that shortcut instead of the lungs."
SINGLE_FEATURE_ADVICE = "Remove it if it is an identifier, or was derived from the diagnosis."
# By the column in which duplicates of one sample disagree.
LEAKAGE_DESCRIPTIONS = {
    "label": "under different labels",
    "split": "in different splits",
    "patient": "under different patients",
}


def list_audit_findings(audit: dict[str, Any]) -> list[str]:
    """Return the findings in the results of an audit, the most serious first."""
    findings = [
        f"The class can be predicted from {_describe_shortcut(name, result)} alone: "
        f"{_format_accuracy_and_chance(result)}. "
        + (SINGLE_FEATURE_ADVICE if name == "single_feature" else SHORTCUT_ADVICE)
        for name, result in audit["shortcuts"].items()
        if _is_reported(name, result)
    ]
    ablations = audit.get("stress", {})
    occluded = ablations.get("without_centre")
    if occluded and _is_above_chance(occluded):
        findings.append(
            f"With the center of each image occluded, {occluded['method']} is still "
            f"{_format_accuracy_and_chance(occluded)}."
        )
    gap = ablations.get("gap")
    if gap and (gap["low"] or 0) > 0:
        findings.append(
            f"Splitting by image adds {100 * gap['value']:.1f} points to the accuracy of "
            f"{ablations['method']}, which suggests that it recognizes patients."
        )
    if patient_count := audit["patients_across_split"]:
        patients = "one patient" if patient_count == 1 else f"{patient_count} patients"
        findings.append(f"The data puts {patients} in more than one split.")
    if audit["duplicates"]:
        findings.append(_describe_duplicates(audit["duplicates"], audit["duplicates_across"]))
    return findings


def list_method_findings(
    name: str, metrics: dict[str, Any], shortcuts: dict[str, Any], card: ModelCard
) -> list[str]:
    """Report a method that does not exceed chance or a shortcut, or misses a class or its target.

    Args:
        name: The method's name.
        metrics: Its entry in ``metrics.json``.
        shortcuts: The audit's baselines on the same data.
        card: The card of one of its models.
    """
    findings = []
    baselines = {
        shortcut: result["balanced_accuracy"]["value"]
        for shortcut, result in shortcuts.items()
        if _is_reported(shortcut, result)
    }
    best_baseline = max(baselines, key=baselines.__getitem__, default=None)
    auc, balanced_accuracy = metrics["auc"], metrics["balanced_accuracy"]
    if auc["high"] is not None and auc["high"] < 0.5:
        findings.append(
            f"{name} is below chance, with an AUC of {_format_estimate(auc)}. It ranks the classes "
            "in reverse: check for swapped labels, or for a shortcut that is reversed here."
        )
    elif auc["low"] is not None and auc["low"] <= 0.5:
        findings.append(
            f"{name} is not distinguishable from chance: the interval of its AUC, "
            f"{_format_estimate(auc)}, includes 50 %."
        )
    elif best_baseline and (balanced_accuracy["low"] or 0) <= baselines[best_baseline]:
        is_worse = (balanced_accuracy["high"] or 1) < baselines[best_baseline]
        findings.append(
            f"{name} is {'less' if is_worse else 'not clearly more'} accurate than a model of "
            f"{_describe_shortcut(best_baseline, shortcuts[best_baseline])} alone: balanced "
            f"accuracy {_format_estimate(balanced_accuracy)} against "
            f"{100 * baselines[best_baseline]:.1f} %."
        )
    per_class = metrics["per_class"]
    if missed := [label for label in per_class if per_class[label]["sensitivity"]["value"] == 0]:
        findings.append(f"{name} classifies no sample of {format_list(missed)} correctly.")
    if card["sensitivity"] and card["positive"]:
        sensitivity = per_class[card["positive"]]["sensitivity"]
        if sensitivity["high"] is not None and sensitivity["high"] < card["sensitivity"]:
            findings.append(
                f"{name} is below the target sensitivity of {100 * card['sensitivity']:g} %, at "
                f"{_format_estimate(sensitivity)}."
            )
    return findings


def list_external_findings(
    methods: dict[str, Any], external: dict[str, dict[str, Any]]
) -> list[str]:
    """Report each method whose AUC on an external set has an interval wholly below its own."""
    findings = []
    for set_name, metrics in external.items():
        for name, method in methods.items():
            auc, external_auc = method["auc"], metrics["methods"][name]["auc"]
            if None not in (auc["low"], external_auc["high"]) and external_auc["high"] < auc["low"]:
                findings.append(
                    f"The AUC of {name} falls from {_format_estimate(auc)} to "
                    f"{_format_estimate(external_auc)} on {set_name}."
                )
    return findings


def _format_estimate(estimate: dict[str, Any]) -> str:
    """Return the percentage, with its interval if it has one."""
    text = f"{100 * estimate['value']:.1f} %"
    if estimate["low"] is None:
        return text
    return f"{text} ({100 * estimate['low']:.1f}–{100 * estimate['high']:.1f})"


def _describe_shortcut(name: str, result: dict[str, Any]) -> str:
    if name == "single_feature":
        return "the feature " + format_list(map(repr, result["columns"]), 5, " or ")
    return SHORTCUT_DESCRIPTIONS[name]


def _is_reported(name: str, result: dict[str, Any]) -> bool:
    min_accuracy = MIN_SINGLE_FEATURE_ACCURACY if name == "single_feature" else 0
    return _is_above_chance(result) and result["balanced_accuracy"]["value"] >= min_accuracy


def _is_above_chance(result: dict[str, Any]) -> bool:
    threshold = result["chance"]["balanced_accuracy"] + MIN_MARGIN_OVER_CHANCE
    return (result["balanced_accuracy"]["low"] or 0) > threshold


def _format_accuracy_and_chance(result: dict[str, Any]) -> str:
    metric = "accuracy"
    if result[metric]["low"] <= result["chance"][metric]:  # the classes are very imbalanced
        metric = "balanced_accuracy"
    value = 100 * result[metric]["value"]
    chance = 100 * result["chance"][metric]
    return f"at {value:.1f} % {metric.replace('_', ' ')}, where chance is {chance:.1f} %"


def _describe_duplicates(groups: list[list[str]], conflicts: dict[str, list[int]]) -> str:
    """Summarize duplicate ``groups``. ``conflicts`` lists, by column, the groups that disagree."""
    columns = [column for column in LEAKAGE_DESCRIPTIONS if conflicts.get(column)]
    text = "One sample appears" if len(groups) == 1 else f"{len(groups)} samples appear"
    text += " more than once"
    if columns:
        counts = (f"{len(conflicts[column])} {LEAKAGE_DESCRIPTIONS[column]}" for column in columns)
        text += ": " + ", ".join(counts)
    example = groups[conflicts[columns[0]][0] if columns else 0]
    return f"{text}. See {example[0]} and {example[1]}."
