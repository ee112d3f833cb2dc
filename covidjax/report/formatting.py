"""Formatting of numbers, settings and names, shared by all outputs."""

import re
from collections.abc import Iterable

from covidjax.metrics.intervals import Estimate

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "npv": "NPV",
    "f1": "F1",
    "kappa": "Kappa",
    "auc": "AUC",
    "brier": "Brier score",
    "ece": "Calibration error",
}
TITLES = METRIC_TITLES | {
    "file_facts": "File metadata",
    "border": "Border",
    "outside_lungs": "Outside the lungs",
    "mask_shape": "Mask shape",
    "source": "Source",
    "modality": "Modality",
    "single_feature": "Best single feature",
}


def format_percentages(estimate: Estimate, is_signed: bool = False) -> tuple[str, str]:
    """Format a fraction and its confidence interval in percent.

    >>> format_percentages({"value": 0.9, "low": 0.8512, "high": 0.95})
    ('90.0', '(85.1–95.0)')
    """
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None:
        return "–", ""
    has_sign = is_signed or (low or 0) < 0

    def format_number(fraction: float) -> str:
        return format(100 * fraction, "+.1f" if has_sign else ".1f").replace("-", "−")

    if low is None or high is None:
        return format_number(value), ""
    separator = " to " if has_sign else "–"
    return format_number(value), f"({format_number(low)}{separator}{format_number(high)})"


def format_probability(probability: float) -> str:
    """Format a probability in percent, never as 0 or 100.

    >>> format_probability(0.5), format_probability(0.9999)
    ('50 %', 'over 99 %')
    """
    if 0.01 <= probability <= 0.99:
        return f"{100 * probability:.0f} %"
    return "over 99 %" if probability > 0.5 else "under 1 %"


def format_settings(settings: object) -> str:
    """Format nested dictionaries as one line, omitting values that are None."""
    if not isinstance(settings, dict):
        return str(settings)
    items = ((name, value) for name, value in settings.items() if value is not None)
    return ", ".join(f"{name} {format_settings(value)}" for name, value in items)


def format_p_value(p_value: float | None) -> str:
    """Format a p-value with three decimals.

    >>> [format_p_value(p_value) for p_value in (0.0312, 0.0009, None)]
    ['0.031', '<0.001', '–']
    """
    if p_value is None:
        return "–"
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_count(count: int, noun: str) -> str:
    """Format a count with a noun that has a regular plural.

    >>> format_count(1, "sample"), format_count(2, "sample")
    ('1 sample', '2 samples')
    """
    return f"{count} {noun}{'' if count == 1 else 's'}"


def join_words(words: Iterable[object]) -> str:
    """Join words as in a sentence.

    >>> join_words("a"), join_words("abc")
    ('a', 'a, b and c')
    """
    *leading, last = map(str, words)
    return f"{', '.join(leading)} and {last}" if leading else last


def sanitize_file_name(name: str) -> str:
    """Return at most 30 letters, digits, hyphens and underscores for a part of a file name."""
    return re.sub(r"[^\w-]+", "_", name)[:30]
