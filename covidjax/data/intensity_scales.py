"""Checks that a set's scans share an intensity scale, and counts of what the readers inferred."""

from collections import defaultdict

from covidjax.data.dataset import ScanDataset
from covidjax.errors import InputError, format_list
from covidjax.imaging.verification import ScanSummary

MAX_EXAMPLES = 3
SCALE_DESCRIPTIONS = {
    "window": "by the CT window",
    "file_window": "by the window in their header",
    "pixel_range": "by `pixel_range`",
    "min_max": "by their own minimum and maximum",
}


def check_volume_scales(data: ScanDataset, summaries: dict[int, ScanSummary]) -> None:
    """Raise if volumes without units would be scaled differently from scans in Hounsfield units.

    Args:
        data: The scans.
        summaries: The summary of each readable scan, by row index.
    """
    if data.preprocessing.intensity.pixel_range:
        return
    hounsfield_count = sum(summary.units == "hounsfield" for summary in summaries.values())
    unitless_rows = [
        row
        for row, summary in summaries.items()
        if summary.units == "stored" and summary.slice_count > 1
    ]
    if hounsfield_count and unitless_rows:
        raise InputError(
            f"{hounsfield_count} scans are in Hounsfield units, but {len(unitless_rows)} volumes "
            f"are not ({_format_examples(data, unitless_rows)}), so their scales would differ. "
            "Export those in Hounsfield units, or give their stored values of black and white "
            "with `pixel_range`."
        )


def list_reading_notes(data: ScanDataset, summaries: dict[int, ScanSummary]) -> list[str]:
    """Return one sentence for each kind of inference, and one for each modality with two scales."""
    intensity = data.preprocessing.intensity
    modalities = list(data.rows.get("modality", [""] * len(data)))
    rows_by_inference = defaultdict(list)
    # Radiographs have no units, so they are compared only with each other.
    rows_by_scale: dict[bool, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, summary in summaries.items():
        is_overridden = intensity.pixel_range and summary.has_stored_values
        scale = intensity.select_scale("stored" if is_overridden else summary.units)
        is_xray = modalities[row].lower().replace("-", "") in ("xray", "cxr")
        rows_by_scale[is_xray][scale].append(row)
        for inference in () if is_overridden else summary.inferences:
            rows_by_inference[inference].append(row)
    notes = [
        f"{len(rows)} of {len(data)} scans {inference}: {_format_examples(data, rows)}."
        for inference, rows in rows_by_inference.items()
    ]
    for groups in rows_by_scale.values():
        if len(groups) > 1:
            counts = "; ".join(
                f"{len(rows)} {SCALE_DESCRIPTIONS[scale]} ({_format_examples(data, rows)})"
                for scale, rows in groups.items()
            )
            advice = "" if intensity.pixel_range else " `pixel_range` sets a fixed scale."
            notes.append(f"The scans' intensities are scaled differently: {counts}.{advice}")
    return notes


def _format_examples(data: ScanDataset, rows: list[int]) -> str:
    return format_list(data.rows["path"].iloc[rows], MAX_EXAMPLES)
