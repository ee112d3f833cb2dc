"""A thumbnail and the file metadata of each scan, for duplicate and shortcut detection."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from covidjax.data.dataset import ValidatedScans
from covidjax.data.scan_cache import ScanResults, get_or_compute_values
from covidjax.data.validation import hash_reader_code, raise_on_read_errors
from covidjax.imaging.data_files import list_content_files
from covidjax.imaging.decoding import UnreadableImageError
from covidjax.imaging.preprocessing import Preprocessing, read_middle_slice
from covidjax.imaging.readers.stack import Stack
from covidjax.imaging.resizing import resize_image
from covidjax.imaging.scan import Scan
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.storage.cache import hash_values
from covidjax.storage.source_hash import hash_source

THUMBNAIL_SIZE = 32
METADATA_COLUMNS = ["format", "height", "width", "bytes per pixel"]


class Thumbnails(NamedTuple):
    """Uint8 ``pixels`` of shape (scans, size, size), and a table of ``METADATA_COLUMNS``."""

    pixels: np.ndarray
    file_metadata: pd.DataFrame


def read_thumbnails(data: ValidatedScans) -> Thumbnails:
    """Return the thumbnails, from the cache where possible. A volume gives its middle slice."""

    def encode_thumbnails(scans: dict[str, Scan]) -> Iterator[ScanResults]:
        return map_items_with_progress(
            lambda key: {key: _read_thumbnail(scans[key], data.preprocessing)},
            list(scans),
            "Comparing images",
            data.has_volumes,
        )

    values, errors = get_or_compute_values(get_cache_namespace(), data, encode_thumbnails)
    raise_on_read_errors(data, errors)
    pixel_count = THUMBNAIL_SIZE**2
    pixels = np.frombuffer(b"".join(value[:pixel_count] for value in values.values()), np.uint8)
    metadata = [json.loads(value[pixel_count:]) for value in values.values()]
    return Thumbnails(
        pixels.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE),
        pd.DataFrame(metadata, columns=METADATA_COLUMNS),
    )


def get_cache_namespace() -> str:
    return hash_values(hash_reader_code(), hash_source(__name__))


def _read_thumbnail(scan: Scan, preprocessing: Preprocessing) -> bytes | str:
    try:
        return encode_thumbnail(scan, *read_middle_slice(scan, preprocessing))
    except UnreadableImageError as error:
        return error.reason


def encode_thumbnail(scan: Scan, image: np.ndarray, stack: Stack) -> bytes:
    """Return the cached value: the pixels, followed by the metadata as JSON."""
    byte_count = sum(file.stat().st_size for file in list_content_files(scan.files))
    metadata = [stack.format_name, *image.shape, byte_count / (image.size * stack.slice_count)]
    pixels = np.rint(255 * resize_image(image, THUMBNAIL_SIZE)).astype(np.uint8)
    return pixels.tobytes() + json.dumps(metadata).encode()
