"""The grouping of CT slices into volumes, from their ``dicom_metadata.Record`` rows."""

from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

# Slices of one volume agree in these columns. The caller adds the first two, and ``directory``.
SOURCE_COLUMNS = ["line_number", "label_group", "patient_id", "issuer", "geometry"]
POSITION_TOLERANCE_MM = 0.05
# A repeated pass over at least this part of a series is a volume. A shorter one is an overlap.
MIN_PASS_FRACTION = 0.8
# A gap is large if it can hide a lesion and is more than one missing slice, or exceeds MAX_STEP_MM.
MAX_GAP_MM = 10
MAX_GAP_RATIO = 2.5
MAX_STEP_MM = 50


class Volume(NamedTuple):
    """The row indices of a volume's slices from head to feet, and why it is unusable, or ""."""

    indices: pd.Index
    error: str


class Grouping(NamedTuple):
    """Volumes, and why slices were left out, by row index. Any other slice is a single image."""

    volumes: list[Volume]
    skip_reasons: pd.Series


def group_volumes(slices: pd.DataFrame) -> Grouping:
    """Group CT slices into volumes.

    A series that covers its range twice, such as before and after contrast, gives two volumes.
    """
    slices = slices.assign(directory=_merge_sibling_directories(slices))
    keys = [*SOURCE_COLUMNS, "directory", "study", "series"]
    is_copy = slices.duplicated([*keys, "instance", "depth", "instance_number"])
    slices["is_copy"] = is_copy & (slices["instance"] != "")
    skip_reasons: dict[int, str] = {}
    volumes = []
    for series in _list_series(slices, keys):
        series = series.assign(position=_number_positions(series["depth"]))
        position_count = series["position"].nunique()
        repeat_count = series.groupby("position")["instance_number"].nunique().median()
        if repeat_count > max(2, position_count):  # a time series
            skip_reasons |= dict.fromkeys(series.index, "bolus tracking")
        elif position_count > 1:
            passes = _split_passes(series[~series["is_copy"]])
            volumes += [Volume(volume.index, _check_spacing(volume)) for volume in passes]
            repeated = series.index.difference(pd.concat(passes).index)
            skip_reasons |= dict.fromkeys(repeated, "a repeated slice")
    return Grouping(volumes, pd.Series(skip_reasons, dtype=str))


def _merge_sibling_directories(slices: pd.DataFrame) -> pd.Series:
    """Return each slice's directory, or its parent if a series is spread over siblings."""
    parents = slices["directory"].map(lambda path: f"{PurePosixPath(path).parent}/*")
    keys = [*SOURCE_COLUMNS, "study", "series", "parent"]
    table = slices.assign(parent=parents)
    is_shared = table.groupby([*keys, "depth"])["directory"].transform("nunique") > 1
    is_ambiguous = (
        is_shared | ~table["has_position"] | (table[["study", "series"]] == "").any(axis=1)
    )
    is_separate = is_ambiguous.groupby([table[key] for key in keys]).transform("any")
    is_spread = table.groupby(keys)["directory"].transform("nunique") > 1
    return parents.where(is_spread & ~is_separate, slices["directory"])


def _list_series(slices: pd.DataFrame, keys: list[str]) -> list[pd.DataFrame]:
    """Return the series that have several slices.

    Some anonymizers give each slice its own series UID, and even its own study UID. Such slices are
    one series if they are evenly spaced, which unrelated slices are not.
    """
    slice_counts = (~slices["is_copy"]).groupby([slices[key] for key in keys]).transform("sum")
    is_grouped = (slices["series"] != "") & (slice_counts > 1)
    all_series = [series for _, series in slices[is_grouped].groupby(keys, sort=False)]
    singles = slices[~is_grouped & (slices["frame_index"] < 0)]
    is_study_shared = singles.groupby(["directory", "study"])["series"].transform("nunique") > 1
    is_study_shared |= singles["series"] == ""
    singles = singles.assign(study=singles["study"].where(is_study_shared, ""))
    singles = singles[singles["has_position"] | (singles["study"] != "")]
    pool_keys = [*SOURCE_COLUMNS, "directory", "study", "reconstruction"]
    for _, pool in singles[singles.duplicated(pool_keys, keep=False)].groupby(
        pool_keys, sort=False
    ):
        steps = _compute_steps(pool["depth"])
        regular_count = np.isclose(steps, _get_typical_step(steps), rtol=0.02).sum()
        if regular_count >= max(2, len(steps) / 2):
            all_series.append(pool)
    return all_series


def _number_positions(depths: pd.Series) -> pd.Series:
    """Number the distinct positions from head to feet."""
    return (depths.sort_values().diff() > POSITION_TOLERANCE_MM).cumsum()


def _compute_steps(depths: pd.Series) -> np.ndarray:
    """Return the distances between consecutive distinct positions."""
    steps = np.diff(np.sort(depths))
    return steps[steps > POSITION_TOLERANCE_MM]


def _get_typical_step(steps: np.ndarray) -> float:
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else 0.0


def _split_passes(series: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the passes that cover most of ``series``, each with one slice per position."""
    series = series.sort_values(["position", "acquisition", "instance_number"])
    acquisition_ids = series.groupby(["acquisition", "reconstruction"]).ngroup()
    statistics = series["depth"].groupby(acquisition_ids).agg(["min", "max", "nunique"])
    min_extent = MIN_PASS_FRACTION * np.ptp(series["depth"].to_numpy())
    is_complete = (statistics["max"] - statistics["min"] >= min_extent) & (
        statistics["nunique"] > 2
    )
    parts = [series[acquisition_ids == index] for index in statistics.index[is_complete]]
    passes = []
    for part in parts if len(parts) > 1 else [series]:
        min_slice_count = MIN_PASS_FRACTION * part["position"].nunique()
        repeats = part.groupby(part.groupby("position").cumcount())
        passes += [repeat for _, repeat in repeats if len(repeat) >= min_slice_count]
    return passes


def _check_spacing(volume: pd.DataFrame) -> str:
    """Return an error message if slices are missing from ``volume``, or else ""."""
    if volume["has_position"].nunique() > 1:
        return "only some slices of the series have an ImagePositionPatient; export it again"
    steps = _compute_steps(volume["depth"])
    typical_step = _get_typical_step(steps)
    max_step = min(max(MAX_GAP_MM, MAX_GAP_RATIO * typical_step), MAX_STEP_MM)
    if steps.max() <= max_step + POSITION_TOLERANCE_MM:
        return ""
    unit = "mm" if volume["has_position"].all() else "instance numbers"
    return (
        f"the series has a gap of {steps.max():.4g} {unit} among its {len(volume)} slices; export "
        "it again, or list its files in a manifest to use them as separate images"
    )
