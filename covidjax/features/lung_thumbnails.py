"""Thumbnails of each scan's lung mask, and of everything but its lungs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from covidjax.data.dataset import ValidatedScans
from covidjax.data.scan_cache import ScanResults, get_or_compute_values
from covidjax.data.validation import ReadErrors, hash_reader_code
from covidjax.features.regions import Region, RegionSlice
from covidjax.imaging.decoding import UnreadableImageError
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.imaging.preprocessing_steps import SubsampleSlices
from covidjax.imaging.resizing import resize_image
from covidjax.imaging.scan import Scan
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.storage.cache import hash_values
from covidjax.storage.source_hash import hash_source

THUMBNAIL_SIZE = 16
AUDIT_SLICE_COUNT = 9


class LungThumbnails(NamedTuple):
    """Uint8 arrays of shape (scans, size²), averaged over a volume's slices; zero after an error.

    Attributes:
        masks: The lung masks.
        backgrounds: The images, with the lungs set to black.
        errors: The scans that are unreadable or have no lungs.
    """

    masks: np.ndarray
    backgrounds: np.ndarray
    errors: ReadErrors


def read_lung_thumbnails(data: ValidatedScans) -> LungThumbnails:
    """Return the thumbnails, from the cache where possible. A scan's own mask is preferred."""
    region = Region.from_name("lungs")
    preprocessing = data.preprocessing.with_masking(False)

    def encode_scan(scan: Scan) -> bytes | str:
        try:
            return encode_thumbnails(region.read_slices(scan, preprocessing))
        except UnreadableImageError as error:
            return error.reason

    def encode_scans(scans: dict[str, Scan]) -> Iterator[ScanResults]:
        return map_items_with_progress(
            lambda key: {key: encode_scan(scans[key])}, list(scans), "Segmenting", data.has_volumes
        )

    values, errors = get_or_compute_values(get_cache_namespace(region), data, encode_scans)
    pixels = np.zeros((len(data), 2 * THUMBNAIL_SIZE**2), np.uint8)
    for row, content in values.items():
        pixels[row] = np.frombuffer(content, np.uint8)
    masks, backgrounds = np.hsplit(pixels, 2)
    return LungThumbnails(masks, backgrounds, errors)


def get_cache_namespace(region: Region) -> str:
    return hash_values(hash_reader_code(), region.fingerprint, hash_source(__name__))


def limit_slice_count(preprocessing: Preprocessing) -> Preprocessing:
    """Return the preprocessing of the audit, which segments only a few slices of a volume."""
    return preprocessing.with_masking(False).with_step(SubsampleSlices(AUDIT_SLICE_COUNT))


def encode_thumbnails(slices: list[RegionSlice]) -> bytes:
    thumbnails = np.mean([_make_thumbnails(region_slice) for region_slice in slices], axis=0)
    return np.rint(255 * thumbnails.clip(0, 1)).astype(np.uint8).tobytes()


def _make_thumbnails(region_slice: RegionSlice) -> list[np.ndarray]:
    assert region_slice.lung_mask is not None
    assert region_slice.working_image is not None
    arrays = region_slice.lung_mask, region_slice.working_image * (region_slice.lung_mask == 0)
    return [resize_image(array, THUMBNAIL_SIZE) for array in arrays]
