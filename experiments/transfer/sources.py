"""The sources of the transfer experiment, each reduced to the same two classes."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

import covidjax
from covidjax.data.dataset import ValidatedScans
from covidjax.data.duplicates import assign_duplicate_groups
from covidjax.data.validation import validate_dataset
from experiments.fusion.protocol import assign_holdout_split
from experiments.scoring import require_positive_class

POSITIVE_CLASS = "COVID"
NEGATIVE_CLASS = "non-COVID"
NORMAL_PATTERN = re.compile(r"normal|healthy|no.?finding", re.IGNORECASE)
PHANTOM_PATIENT_COUNT = 60


def load_sources(paths: Sequence[Path], is_design: bool) -> dict[str, ValidatedScans]:
    """Return each dataset by name. With ``is_design``, its held-out rows are dropped."""
    sources: dict[str, ValidatedScans] = {}
    for path in paths:
        data = validate_dataset(covidjax.load_dataset(path, skip_unreadable=True))
        if not isinstance(data, ValidatedScans):
            raise covidjax.InputError(f"DATA must be scans, got the feature table {path}.")
        if is_design:
            data = data.subset(~assign_holdout_split(data).in_split("test"))
        name = data.name if data.name not in sources else f"{data.name} ({len(sources) + 1})"
        sources[name] = assign_duplicate_groups(_select_two_classes(data))
    return sources


def _select_two_classes(data: ValidatedScans) -> ValidatedScans:
    """Keep the COVID rows and the others; of more than two classes, only the normal ones."""
    labels = data.rows["label"]
    is_positive = labels == require_positive_class(data, None)
    is_negative = labels.str.contains(NORMAL_PATTERN) if len(data.classes) > 2 else ~is_positive
    if not is_negative.any():
        raise covidjax.InputError(
            f"{data.name} needs two classes, or one named like 'normal'; got {data.classes}."
        )
    rows = data.rows.assign(label=np.where(is_positive, POSITIVE_CLASS, NEGATIVE_CLASS))
    data = dataclasses.replace(data, rows=rows.drop(columns="split", errors="ignore"))
    return data.subset((is_positive | is_negative).to_numpy())


def write_marked_phantoms(
    directory: Path, seed: int, patient_count: int = PHANTOM_PATIENT_COUNT
) -> list[Path]:
    """Write two sources. A corner marker is on one's COVID images, and the other's normal ones."""
    directories = []
    for index, label in enumerate(("COVID", "normal")):
        source = directory / f"marked-{label}"
        covidjax.write_phantoms(source, patient_count, seed=seed + index)
        for file in (source / label).iterdir():
            pixels = np.rint(255 * covidjax.read_image(file)).astype(np.uint8)
            pixels[2:12, 2:12] = 255
            file.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
        directories.append(source)
    return directories
