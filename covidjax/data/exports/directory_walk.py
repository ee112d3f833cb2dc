"""The walk of a directory tree, which separates the scans' files from all others."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from covidjax.data.exports import redundant_files, segmentations
from covidjax.data.exports.exclusions import Exclusion, summarize_exclusions
from covidjax.data.exports.segmentations import is_volume_name, strip_extension
from covidjax.data.labels import normalize_text
from covidjax.errors import InputError
from covidjax.imaging.readers.array import is_non_image_array
from covidjax.imaging.scan import ARRAY_SUFFIXES, IMAGE_SUFFIXES, NON_DICOM_SUFFIXES, is_dicom
from covidjax.storage.atomic_write import OUTPUT_MANIFEST

IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "dicomdir"}
# The voxels of a format that keeps its header in another file.
DATA_FILE_SUFFIXES = (".raw", ".raw.gz", ".zraw", ".img", ".img.gz")


class Listing(NamedTuple):
    """The sorted files of scans, and what was left out. Paths are relative to the directory."""

    images: list[Path]
    exclusions: list[Exclusion]


def may_be_dicom(name: str) -> bool:
    """Return False for a name with the extension of another supported format."""
    return not name.lower().endswith(NON_DICOM_SUFFIXES)


def list_directory(directory: Path) -> Listing:
    """List the scans' files below ``directory``. Hidden files are ignored without a record.

    Raises:
        InputError: If there are none.
    """
    images: list[Path] = []
    exclusions: list[Exclusion] = []
    outputs: set[Path] = set()
    viewer_directories = set()
    for parent, subdirectories, files in _walk_once(directory, exclusions):
        if OUTPUT_MANIFEST in files:
            outputs.update(
                parent / name for name in redundant_files.list_derived_outputs(directory / parent)
            )
        if redundant_files.has_viewer(parent, files):
            viewer_directories.add(parent)
        names, other_names = _partition_files(directory / parent, list(filter(_is_visible, files)))
        masks = segmentations.find_segmentations(directory / parent, names)
        images += [parent / name for name in names if name not in masks]
        exclusions += [Exclusion((parent / name).as_posix(), "a segmentation") for name in masks]
        exclusions += [
            Exclusion((parent / name).as_posix(), _describe_other_file(name))
            for name in other_names
        ]

        has_images_directory = "images" in map(normalize_text, subdirectories)
        for name in segmentations.find_mask_directories(
            directory / parent, subdirectories, bool(names)
        ):
            subdirectories.remove(name)
            if not (has_images_directory and segmentations.is_lung_mask_directory(name)):  # used
                exclusions.append(
                    Exclusion((parent / name).as_posix(), "segmentations", "directory")
                )

    def exclude_images(excluded: set[Path], reason: str) -> None:
        exclusions.extend(
            Exclusion(image.as_posix(), reason) for image in images if image in excluded
        )
        images[:] = [image for image in images if image not in excluded]

    exclude_images(outputs, "an output of covidjax")
    dicom_files = [image for image in images if may_be_dicom(image.name)]
    viewer_images = redundant_files.find_viewer_images(images, dicom_files, viewer_directories)
    exclude_images(viewer_images, "part of a DICOM viewer")
    exclude_images(redundant_files.find_nested_copies(directory, images), "a nested copy")
    if not images:
        problem = f"{directory} contains no PNG, JPEG, TIFF, DICOM, NIfTI or other scans."
        remedy = "Check the path, and unpack any archives."
        raise InputError(" ".join([problem, *summarize_exclusions(exclusions), remedy]))
    images.sort(key=lambda image: image.parts)  # on Windows, paths compare without case
    return Listing(images, exclusions)


def _walk_once(
    directory: Path, exclusions: list[Exclusion]
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like ``os.walk``, with relative parents. Links within the tree go to ``exclusions``."""
    visited = set()
    for parent, subdirectories, files in os.walk(directory, followlinks=True, onerror=_raise_error):
        relative_parent = Path(parent).relative_to(directory)
        real_parent = Path(parent).resolve()
        if real_parent in visited or _is_internal_link(real_parent, relative_parent, directory):
            reason = "a link to another part of the tree"
            exclusions.append(Exclusion(relative_parent.as_posix(), reason, "directory"))
            subdirectories.clear()
            continue
        visited.add(real_parent)
        subdirectories[:] = sorted(filter(_is_visible, subdirectories))
        yield relative_parent, subdirectories, files


def _partition_files(directory: Path, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the names of image files, and of others. Data files of a header are in neither."""
    volume_stems = {strip_extension(name) for name in names if is_volume_name(name)}
    images: list[str] = []
    others: list[str] = []
    for name in names:
        if name.lower().endswith(ARRAY_SUFFIXES) and is_non_image_array(directory / name):
            others.append(name)
        elif name.lower().endswith(IMAGE_SUFFIXES):
            images.append(name)
        elif not (
            name.lower().endswith(DATA_FILE_SUFFIXES) and strip_extension(name) in volume_stems
        ):
            (images if _has_dicom_prefix(directory / name) else others).append(name)
    # A corrupt file without an extension is recognized by being numbered like its DICOM siblings.
    patterns = {_get_name_pattern(name) for name in images if may_be_dicom(name)}
    corrupt = {name for name in others if _get_name_pattern(name) in patterns}
    return [*images, *corrupt], [name for name in others if name not in corrupt]


def _describe_other_file(name: str) -> str:
    is_archive = name.lower().endswith(".zip")
    return (
        "an archive in a directory (unpack it, or pass it itself)" if is_archive else "not a scan"
    )


def _has_dicom_prefix(file: Path) -> bool:
    return file.is_file() and os.access(file, os.R_OK) and is_dicom(file)


def _get_name_pattern(name: str) -> str:
    """Replace each decimal or hexadecimal number by ``#``."""
    return re.sub(r"(?i)[0-9a-f]*\d[0-9a-f]*", "#", name)


def _is_internal_link(real_path: Path, relative_path: Path, directory: Path) -> bool:
    """Return True for a link to an ancestor, or to a part of the tree that is walked anyway."""
    root = directory.resolve()
    if not real_path.is_relative_to(root):
        return root.is_relative_to(real_path)
    target = real_path.relative_to(root)
    return target != relative_path and all(map(_is_visible, target.parts))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.casefold() not in IGNORED_NAMES


def _raise_error(error: OSError) -> None:
    raise error
