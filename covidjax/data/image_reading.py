"""The public ``read_image`` function."""

from pathlib import Path

import numpy as np

from covidjax.data.dataset import ScanDataset
from covidjax.data.display_paths import is_archive
from covidjax.data.loading import load_inputs
from covidjax.data.read_options import NumberPair, ReadOptions, parse_pixel_range, parse_window
from covidjax.data.sources.paths import to_path
from covidjax.data.sources.scan_index import get_skip_errors
from covidjax.errors import InputError
from covidjax.imaging.decoding import UnreadableImageError, wrap_read_errors
from covidjax.imaging.masks import open_foreground, resize_foreground
from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.preprocessing_steps import SubsampleSlices
from covidjax.imaging.scan import Scan, is_dicom


def read_image(
    path: str | Path,
    window: NumberPair | None = None,
    pixel_range: NumberPair | None = None,
    mask: str | Path | None = None,
) -> np.ndarray:
    """Read a file, or a directory with one DICOM series, as float32 in [0, 1] with bone bright.

    ``window`` and ``pixel_range`` are as in :func:`load_dataset`. With a ``mask`` file,
    the pixels outside it are zero; the shape and the other pixels are unchanged.

    Returns:
        Shape (height, width) or, for a volume, (slices, height, width) with every slice of the
        chest from head to feet.
    """
    options = ReadOptions(window=parse_window(window), pixel_range=parse_pixel_range(pixel_range))
    preprocessing = Preprocessing().with_step(options.intensity).drop_step(SubsampleSlices)
    scan = _find_single_scan(to_path(path))
    images, indices, stack = read_slices(scan, preprocessing)
    if mask is not None:
        mask_file = to_path(mask)
        with wrap_read_errors(scan.path):
            _, read_foreground = open_foreground(mask_file, stack, indices)
            for image, index in zip(images, indices, strict=True):
                image *= resize_foreground(read_foreground(index), image.shape)
    return images[0] if len(images) == 1 else np.stack(images)


def _find_single_scan(path: Path) -> Scan:
    with wrap_read_errors(path):  # a directory or a DICOM file may hold several volumes
        if not (path.is_dir() or is_archive(path) or is_dicom(path)):
            return Scan(path)
    data = load_inputs(path)
    if not isinstance(data, ScanDataset) or len(data) != 1:
        raise InputError(
            f"path must contain one image or volume, but {path} contains {data.describe()}. "
            "Pass one file or the directory of one series."
        )
    if (path.is_dir() or is_archive(path)) and (errors := get_skip_errors(data)):
        raise UnreadableImageError(path, errors[0])
    return data.scans[0]
