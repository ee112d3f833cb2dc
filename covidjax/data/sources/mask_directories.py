"""Lung masks that lie in a directory ``masks`` beside a directory ``images``."""

import dataclasses
import functools
import os
import re
from pathlib import Path

from covidjax.data.dataset import ScanDataset
from covidjax.data.exports.segmentations import is_lung_mask_directory, strip_extension
from covidjax.data.labels import normalize_text
from covidjax.imaging.scan import IMAGE_SUFFIXES, has_suffix


def add_sibling_masks(data: ScanDataset, labelled: bool) -> ScanDataset:
    """Add a ``mask`` column of the masks that are named like the scans, in any file format.

    A DICOM series takes the mask that is named like its directory. Labeled data gets masks only if
    every scan has one, because the origin of a mask could otherwise reveal the class.
    """
    if "mask" in data.rows:
        return data

    @functools.cache
    def index_masks(directory: str) -> dict[str, Path]:
        """Return, by stem, the masks for the scans that are directly in ``directory``."""
        path = Path(os.path.abspath(data.root / directory))  # noqa: PTH100  # keeps links
        images = next(
            (p for p in (path, *path.parents) if normalize_text(p.name) == "images"), None
        )
        if images is None or not images.is_dir():
            return {}
        return {
            _get_stem(file.name): file
            for sibling in sorted(images.parent.iterdir())
            if is_lung_mask_directory(sibling.name)
            for file in sorted((sibling / path.relative_to(images)).glob("*"))
            if has_suffix(file, IMAGE_SUFFIXES)
        }

    def find_mask(path: str, series_files: tuple[str, ...] | None) -> str:
        directory, name = os.path.split(path)
        mask = index_masks(directory).get(name if series_files else _get_stem(name))
        if mask is None:
            return ""
        return (
            mask if Path(path).is_absolute() else Path(os.path.relpath(mask, data.root))
        ).as_posix()

    series_files = [None] * len(data) if data.series_files is None else data.series_files
    masks = list(map(find_mask, data.rows["path"], series_files))
    mask_count = sum(map(bool, masks))
    if not mask_count:
        return data
    if labelled and mask_count < len(data):
        note = f"Only {mask_count} of {len(data)} scans have a file in masks/, so none is used."
        return dataclasses.replace(data, notes=(*data.notes, note))
    note = f"Found lung masks in masks/ for {mask_count} of {len(data)} scans."
    return dataclasses.replace(data, rows=data.rows.assign(mask=masks), notes=(*data.notes, note))


def _get_stem(name: str) -> str:
    """Return a file's name without its extension and any suffix ``_mask``."""
    return re.sub(r"(?i)[ _-]mask$", "", strip_extension(name))
