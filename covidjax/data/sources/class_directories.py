"""Directory trees of images, whose layout gives the labels, splits and patients."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from covidjax.data.exports.directory_walk import list_directory
from covidjax.data.exports.exclusions import Exclusion, summarize_exclusions
from covidjax.data.labels import is_covid_name, normalize_class_name, parse_split
from covidjax.data.sources.manifest_validation import validate_manifest
from covidjax.errors import InputError, format_list
from covidjax.imaging.scan import ARRAY_SUFFIXES, has_suffix


def find_images(directory: Path) -> list[Path]:
    """Return the sorted relative paths of the scans' files below ``directory``."""
    return list_directory(directory).images


def index_class_directories(
    directory: Path, labelled: bool = True
) -> tuple[pd.DataFrame, list[str]]:
    """Index the layout ``CLASS/[PATIENT/]...``, with optional split levels.

    If ``labelled`` is false, any other layout is accepted too, and gives only a ``path`` column.

    Returns:
        A validated row per file, and the notes on what was left out or inferred.
    """
    images, exclusions = list_directory(directory)
    loose_files = [image for image in images if len(image.parts) == 1]
    has_only_loose_arrays = all(has_suffix(file, ARRAY_SUFFIXES) for file in loose_files)
    if labelled and has_only_loose_arrays and len(loose_files) < len(images):  # saved features
        exclusions += [Exclusion(file.name, "an array in no class") for file in loose_files]
        images = [image for image in images if len(image.parts) > 1]
    notes = summarize_exclusions(exclusions)
    rows = pd.DataFrame({"path": [image.as_posix() for image in images]})
    try:
        rows = validate_manifest(rows.join(_parse_layout(directory, images)), directory)
    except InputError:
        if labelled:
            raise
    if patients := sorted(set(rows.get("patient", ())) - {""}):
        notes.append(
            f"Subdirectories are treated as patients ({len(patients)}): {format_list(patients, 3)}."
        )
    return rows, notes


def _parse_layout(directory: Path, images: list[Path]) -> pd.DataFrame:
    """Return each image's ``label``, ``patient`` and, if there are split levels, ``split``."""
    rows = pd.DataFrame(index=range(len(images)))
    parents = [list(image.parts[:-1]) for image in images]
    splits = [next((name for name in names if parse_split(name)), None) for names in parents]
    if any(splits):
        if unsplit := [image for image, split in zip(images, splits, strict=True) if not split]:
            raise InputError(
                f"{directory} mixes split directories with images outside them: "
                f"{format_list(unsplit, 3)}. Put every image under train/, val/ or test/."
            )
        rows["split"] = splits
        parents = [[name for name in names if not parse_split(name)] for names in parents]
    if unlabeled := [image for image, names in zip(images, parents, strict=True) if not names]:
        raise InputError(
            f"In {directory}, these images are in no class directory: {format_list(unlabeled, 3)}. "
            "Put each in a directory named after its class, or list them in a manifest."
        )
    rows["label"] = [names[0].strip() for names in parents]
    rows["patient"] = _infer_patients(rows["label"], [tuple(names[1:]) for names in parents])
    labels = set(rows["label"])
    patients = sorted(set(rows["patient"]) - {""})
    if any(map(is_covid_name, patients)) and not any(map(is_covid_name, labels)):
        raise InputError(
            f"In {directory}, the classes seem to be {format_list(patients, 3)}, one level too "
            "deep. Pass the directory that contains them, or list the images in a manifest."
        )
    root_name = directory.resolve().name
    if any(
        names[0] == root_name and labels.intersection(names[1:2]) - {root_name} for names in parents
    ):
        raise InputError(
            f"{directory / root_name} seems to be a nested copy of {directory}, but some of its "
            "files differ. Pass the nested directory, or move it elsewhere."
        )
    return rows


def _infer_patients(labels: pd.Series, subdirectories: list[tuple[str, ...]]) -> pd.Series:
    """Return each image's first subdirectory that is not common to its whole class."""
    patients = pd.Series("", labels.index)
    for _, class_rows in labels.groupby(labels.map(normalize_class_name)):
        paths = [subdirectories[index] for index in class_rows.index]
        depth = len(os.path.commonprefix(paths))  # noqa: RUF071  # tuples compare by component
        names = [parts[depth] if len(parts) > depth else "" for parts in paths]
        patients[class_rows.index] = np.array(names)
    return patients
