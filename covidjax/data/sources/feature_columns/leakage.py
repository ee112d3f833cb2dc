"""Detection of identifiers and copies of the label. No test depends on the order of the rows."""

import re

import numpy as np
import pandas as pd

from covidjax.data.sources.feature_columns.pyradiomics import is_feature_name
from covidjax.data.sources.manifest import COLUMN_NAMES, normalize_column_name

IDENTIFIER = "identifiers"
LABEL_COPY = "copies of the label"

# This pattern is searched in a name's lowercase words, and applies whatever the values are.
ID_WORD_PATTERN = re.compile(r"\b(u?u?ids?|guid|unnamed|accession)\b")
# These patterns match a normalized name, and apply to integer columns only.
_ENTITY = "case|scan|sample|record|row|serial|exam|study|series|image|img|file|instance|entry|obs"
_CONTEXT = (
    "patient|pat|pt|subject|u?subj|participant|visit|encounter|admission|hospital|chart|slice|order"
)
_ID_SUFFIX = "u?id|no|nr|num|number|nummer|index|idx|code|key"
ID_NAME_PATTERN = re.compile(
    rf"(({_ENTITY}|{_CONTEXT})?({_ID_SUFFIX})|{_ENTITY}|(k|cv)?fold({_ID_SUFFIX})?|level0)\d*"
)
LABEL_NAME_PATTERN = re.compile(
    r"(true|gt|binary|encoded)?((label|class|target|diagnosis|outcome)\d*|y|groundtruth)"
    rf"(s|true|enc|encoded|int|bin|binary|numeric|{_ID_SUFFIX})?"
)
MIN_ROW_COUNT = 8  # in fewer rows, a measurement often passes these tests by chance
PRESCREEN_ROW_COUNT = 100
MAX_LABEL_CODE_COUNT = 20
# Of two independent measurements that differ by at most 1, about a third are equal. So this many
# consecutive pairs without any tie have a probability below 0.001.
MIN_CONSECUTIVE_PAIR_COUNT = 20
MIN_SEPARATED_ID_COUNT = 10  # outside the largest class; fewer are often separated by chance
MIN_REPEATED_ID_COUNT = 30  # more than the levels of a clinical score
MIN_SERIAL_NUMBER = 100_000
MAX_SERIAL_RELATIVE_RANGE = 0.05


class LeakageDetector:
    """Tests the numeric columns of one table against its labels and patients."""

    def __init__(self, rows: pd.DataFrame) -> None:
        """``rows`` is a result of ``validate_manifest``, so each class has one spelling."""
        blank = pd.Series("", rows.index)
        self._labels, classes = pd.factorize(rows.get("label", blank))
        self._class_count = len(classes)
        patients = rows.get("patient", blank)
        self._patients = np.where(
            patients == "", -1 - np.arange(len(rows)), patients.factorize()[0]
        )

    def classify_column(self, name: str, values: np.ndarray) -> str | None:
        """Return ``IDENTIFIER``, ``LABEL_COPY``, or None for a feature. NaN is ignored."""
        # In any spelling, the GLCM feature "ID" is the inverse difference.
        is_measurement = is_feature_name(name) or "glcm" in name.lower()
        if not is_measurement and (reason := _classify_name(name)):
            return reason
        sample = values[:PRESCREEN_ROW_COUNT]
        sample = sample[np.isfinite(sample)]
        if not _has_only_integers(sample) and len(np.unique(sample)) > self._class_count:
            return None
        is_finite = np.isfinite(values)
        values, labels = values[is_finite], self._labels[is_finite]
        if _is_constant_within_classes(values, labels):
            return LABEL_COPY
        if is_measurement or not _has_only_integers(values):
            return None
        normalized_name = normalize_column_name(name)
        is_label_name = LABEL_NAME_PATTERN.fullmatch(normalized_name)
        if is_label_name and len(np.unique(values)) <= max(MAX_LABEL_CODE_COUNT, self._class_count):
            return LABEL_COPY
        if ID_NAME_PATTERN.fullmatch(normalized_name):
            return IDENTIFIER
        has_id_values = _has_id_values(values.astype(np.int64), labels, self._patients[is_finite])
        return IDENTIFIER if has_id_values else None


def _classify_name(name: str) -> str | None:
    """Recognize a second spelling of a standard column, and names such as ``ScanID``."""
    name = name.removesuffix(" (unused)")  # `columns` replaced this standard column
    normalized_name = normalize_column_name(name)
    if normalized_name in COLUMN_NAMES["label"]:
        return LABEL_COPY
    words = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    is_standard = any(normalized_name in spellings for spellings in COLUMN_NAMES.values())
    return IDENTIFIER if is_standard or name == "#" or ID_WORD_PATTERN.search(words) else None


def _has_only_integers(values: np.ndarray) -> bool:
    """Return False also for floats so large that they cannot have a fraction."""
    if values.dtype.kind != "f":
        return True
    return bool(((values == values.round()) & (np.spacing(np.abs(values)) < 1)).all())


def _is_constant_within_classes(values: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether ``values`` vary, but only between classes: a code or a one-hot column."""
    _, first_rows, class_indices = np.unique(labels, return_index=True, return_inverse=True)
    if len(values) < max(MIN_ROW_COUNT, 2 * len(first_rows)):
        return False
    return bool((values == values[first_rows][class_indices]).all() and (values != values[0]).any())


def _has_id_values(values: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> bool:
    """Return whether the integer ``values`` were assigned to rows or patients, not measured."""
    unique_values, first_rows, value_indices, counts = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True
    )
    if len(unique_values) < MIN_ROW_COUNT:
        return False
    lowest, highest = unique_values[[0, -1]]
    if lowest >= MIN_SERIAL_NUMBER and highest - lowest < MAX_SERIAL_RELATIVE_RANGE * lowest:
        return True  # numbers with a common prefix, dates and timestamps
    gaps = np.diff(unique_values)
    consecutive_count = (gaps == np.gcd.reduce(gaps)).sum()
    is_label_determined = (labels == labels[first_rows][value_indices]).all()
    if (patients != patients[first_rows][value_indices]).any():  # some values are tied
        is_counter = len(counts) >= MIN_REPEATED_ID_COUNT or (counts == counts[0]).all()
        is_gapless = consecutive_count == len(gaps)
        return bool(is_counter and is_gapless and is_label_determined and labels.any())
    if consecutive_count >= min(MIN_CONSECUTIVE_PAIR_COUNT, len(gaps)):
        return True
    return bool(is_label_determined) and _is_numbered_by_class(gaps, labels[first_rows])


def _is_numbered_by_class(gaps: np.ndarray, sorted_labels: np.ndarray) -> bool:
    """Return whether each class's values continue where those of the previous class end."""
    is_boundary = np.diff(sorted_labels) != 0
    class_sizes = np.unique(sorted_labels, return_counts=True)[1]
    is_separated = is_boundary.sum() == len(class_sizes) - 1
    if not is_separated or len(sorted_labels) - class_sizes.max() < MIN_SEPARATED_ID_COUNT:
        return False
    return bool(gaps[is_boundary].max() <= gaps[~is_boundary].max(initial=0))
