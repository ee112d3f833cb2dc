"""Detection of images that only repeat or accompany scans: copies, viewer files, our outputs."""

import collections
import contextlib
import filecmp
import json
import re
from pathlib import Path

from covidjax.data.labels import parse_split
from covidjax.imaging.scan import RASTER_SUFFIXES, has_suffix
from covidjax.storage.atomic_write import OUTPUT_MANIFEST

# The kinds of output directory whose images are not scans, as their manifests name them.
DERIVED_OUTPUT_KINDS = ("set of heat maps", "set of lung masks", "report", "demo")
VIEWER_FILE = re.compile(r"(?i)dicomdir|autorun\.inf|.*\.(exe|dll|jar)")
VIEWER_DIRECTORY = re.compile(r"(?i)ihe_pdi|.*(?<!re)viewer.*|.*\.app")


def list_derived_outputs(directory: Path) -> list[str]:
    """Return the relative paths of the heat maps, masks or report in an output ``directory``."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        manifest = json.loads((directory / OUTPUT_MANIFEST).read_text(encoding="utf-8"))
        return [name for kind in DERIVED_OUTPUT_KINDS for name in manifest.get(kind, ())]
    return []


def has_viewer(directory: Path, file_names: list[str]) -> bool:
    """Return whether ``directory`` may be the root of a patient CD, or the viewer on one."""
    return any(map(VIEWER_FILE.fullmatch, file_names)) or bool(
        VIEWER_DIRECTORY.fullmatch(directory.name)
    )


def find_viewer_images(
    images: list[Path], dicom_files: list[Path], viewer_directories: set[Path]
) -> set[Path]:
    """Return the icons and previews: raster images below a viewer directory near DICOM files."""
    if not viewer_directories:
        return set()
    parents = {file.parent for file in dicom_files}
    ancestors = parents.union(*(parent.parents for parent in parents))
    directories = {path for path in viewer_directories if path.parent in ancestors}
    return {
        image
        for image in images
        if has_suffix(image, RASTER_SUFFIXES) and directories.intersection(image.parents)
    }


def find_nested_copies(root: Path, images: list[Path]) -> set[Path]:
    """Return the images ``A/B/PATH`` that equal ``A/PATH``, as if an archive was unpacked twice.

    Unless ``B`` is named like ``A``, every image below it must be such a copy.
    """
    paths = {image.parts for image in images}
    image_counts: collections.Counter[tuple[str, ...]] = collections.Counter()
    candidates = collections.defaultdict(list)  # the parts of A/B -> pairs (A/B/PATH, A/PATH)
    for parts in paths:
        for depth in range(1, len(parts)):
            image_counts[parts[:depth]] += 1
            if (original := parts[: depth - 1] + parts[depth:]) in paths:
                candidates[parts[:depth]].append((Path(*parts), Path(*original)))

    def is_copy(pair: tuple[Path, Path]) -> bool:
        copy, original = (root / path for path in pair)
        with contextlib.suppress(OSError):  # validation reports it
            return copy.stat().st_size > 0 and filecmp.cmp(copy, original, shallow=False)
        return False

    copies: set[Path] = set()
    for directory, pairs in candidates.items():
        *_, parent_name, name = (root.resolve().name, *directory)
        if name == parent_name:
            copies.update(copy for copy, _ in filter(is_copy, pairs))
        elif (
            not parse_split(name)
            and len(pairs) == image_counts[directory]
            and all(map(is_copy, pairs))
        ):
            copies.update(copy for copy, _ in pairs)
    return copies
