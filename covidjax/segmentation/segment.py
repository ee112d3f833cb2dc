"""The public ``segment_lungs`` function, and segmentation of the scans of a dataset."""

import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from covidjax.backbones.initialization import Variables
from covidjax.data.dataset import ScanDataset
from covidjax.data.image_reading import read_image
from covidjax.data.sources.file_names import sanitize_stem
from covidjax.data.sources.scan_index import get_skip_errors
from covidjax.errors import InputError
from covidjax.imaging.decoding import UnreadableImageError, wrap_read_errors
from covidjax.imaging.mask_writer import write_mask
from covidjax.imaging.preprocessing import Preprocessing, preprocess_stack, read_slices
from covidjax.imaging.preprocessing_steps import NormalizeIntensity, SubsampleSlices
from covidjax.imaging.readers.array import open_array
from covidjax.imaging.readers.stack import DecodeError, Stack, check_equal_shapes
from covidjax.imaging.scan import Scan, has_channel_axis
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.segmentation.segmenter import (
    NO_LUNGS,
    load_pretrained_variables,
    segment_images,
)
from covidjax.storage.path_text import escape_surrogates


def segment_lungs(image: ArrayLike | str | Path) -> np.ndarray:
    """Segment the lungs in a frontal chest X-ray, an axial CT slice or a CT volume.

    Args:
        image: A path, or an array with bone bright: (height, width), (slices, height, width), or
            (height, width, 3 or 4) in RGB order. Any intensity range is accepted. An array in
            Hounsfield units is detected, and gets the lung window.

    Returns:
        A boolean mask with the shape of the array, without any color axis. For a path, it has the
        shape of :func:`covidjax.read_image`'s result, which trims a volume to the chest.
    """
    pixels = read_image(image) if isinstance(image, str | os.PathLike) else _normalize_array(image)
    slices = pixels.reshape(-1, *pixels.shape[-2:])
    masks = segment_images(list(slices), load_pretrained_variables())
    return np.array(masks).reshape(pixels.shape)


def write_lung_masks(data: ScanDataset, directory: Path, output_directory: Path) -> pd.DataFrame:
    """Write a mask for each scan into ``directory``, which will become ``output_directory``.

    Returns:
        One row per scan: its ``path``, the ``mask`` file's name, ``lung_fraction``, the
        largest part of any slice that is lung, and ``error``. A scan with an error has no mask.
        As in a manifest, a relative path starts from ``output_directory``.
    """
    variables = jax.device_put(load_pretrained_variables())
    preprocessing = data.preprocessing.with_masking(False).drop_step(SubsampleSlices)
    scans = data.scans
    paths = [data.root / path for path in data.rows["path"]]
    skip_errors = get_skip_errors(data)

    def write_scan_mask(row: int) -> tuple[str, float, str]:
        if row in skip_errors:
            return "", np.nan, skip_errors[row]
        scan = scans[row]
        stem = f"{row + 1:04}-{sanitize_stem(paths[row].name.removesuffix('.gz'))}"
        try:
            mask, stack = _segment_scan(scan, preprocessing, variables)
            lung_fraction = float(max(map(np.count_nonzero, mask)) / mask[0].size)
            if not lung_fraction:
                return "", lung_fraction, NO_LUNGS
            return write_mask(mask, scan, stack, directory, stem), lung_fraction, ""
        except UnreadableImageError as error:
            return "", np.nan, error.reason

    records = map_items_with_progress(
        write_scan_mask, range(len(scans)), "Segmenting", data.has_volumes
    )
    table = pd.DataFrame(records, columns=["mask", "lung_fraction", "error"])
    start = output_directory.expanduser().resolve()
    paths = [path if path.is_absolute() else Path(os.path.relpath(path, start)) for path in paths]
    table.insert(0, "path", [escape_surrogates(path.as_posix()) for path in paths])
    return table


def _segment_scan(
    scan: Scan, preprocessing: Preprocessing, variables: Variables
) -> tuple[np.ndarray, Stack]:
    """Return a mask for all slices, which is empty outside the chest, and the opened scan."""
    images, slice_indices, stack = read_slices(scan, preprocessing)
    with wrap_read_errors(scan.path):
        check_equal_shapes(images)
    mask = np.zeros((stack.slice_count, *images[0].shape), bool)
    mask[slice_indices] = segment_images(images, variables)
    return mask, stack


def _normalize_array(image: ArrayLike) -> np.ndarray:
    """Return a float32 grayscale image or volume in [0, 1]."""
    try:
        pixels = np.asarray(image)
    except ValueError as error:
        raise InputError(
            f"image must have slices of one size; segment each separately. {error}"
        ) from None
    try:
        preprocessing = Preprocessing((NormalizeIntensity(),))
        images = preprocess_stack(Scan(Path()), open_array(pixels), preprocessing).images
    except DecodeError as error:
        raise InputError(f"image must be a path, or a nonempty numeric array: {error}.") from None
    return np.reshape(images, pixels.shape[:-1] if has_channel_axis(pixels) else pixels.shape)
