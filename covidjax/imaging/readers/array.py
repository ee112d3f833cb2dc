"""NumPy arrays, in memory or in a ``.npy`` file."""

from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from covidjax.imaging.readers.hounsfield import infer_units
from covidjax.imaging.readers.stack import (
    LUMA_WEIGHTS,
    DecodeError,
    Stack,
    check_finite,
    check_size,
)
from covidjax.imaging.scan import has_channel_axis

PNG_LUMA_WEIGHTS = np.array([9797, 19234, 3737])  # LUMA_WEIGHTS in libpng's 15-bit fixed point
MIN_IMAGE_SIDE = 8


def is_non_image_array(path: Path) -> bool:
    """Return whether a ``.npy`` file holds something else, such as labels or a feature vector."""
    try:
        with path.open("rb") as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
    except (OSError, ValueError):
        return False  # validation reports it
    return dtype.kind not in "biuf" or sum(size >= MIN_IMAGE_SIDE for size in shape) < 2


def open_stack(path: Path, is_mask: bool = False) -> Stack:
    """Open a ``.npy`` file. It is memory-mapped, which never unpickles."""
    try:
        array = npy.open_memmap(path, mode="r")
    except ValueError:
        raise DecodeError(
            "it is truncated, or is not a numeric array; write it with numpy.save"
        ) from None
    return open_array(np.asarray(array), is_mask)


def open_array(array: np.ndarray, is_mask: bool = False) -> Stack:
    """Return a stack with the pixels of the equivalent PNG or TIFF file.

    Args:
        array: Booleans, integers or floats in any range, with bone bright. The shape is (height,
            width) or (slices, height, width), optionally with a last axis of up to four channels:
            gray or RGB, and alpha. It is never modified.
        is_mask: Whether the values are labels, which have no units.
    """
    has_channels = has_channel_axis(array)
    if array.dtype.kind not in "biuf" or array.ndim - has_channels not in (2, 3) or not array.size:
        raise DecodeError(
            "it needs numbers of shape (height, width), (height, width, channels) or (slices, "
            f"height, width), got {array.dtype} of shape {array.shape}"
        )
    volume = array if has_channels else array[..., None]
    volume = volume if volume.ndim == 4 else volume[None]
    slice_count, height, width, channel_count = volume.shape
    if slice_count == height != width:
        raise DecodeError(
            f"its shape {array.shape} seems to have the slices last; move that axis to the front"
        )
    check_size(height * width, slice_count)

    def read_slice(index: int) -> np.ndarray:
        pixels = check_finite(volume[index])
        if channel_count < 3:
            return pixels[..., 0]
        return pixels[..., :3].max(axis=-1) if is_mask else _compute_luma(pixels[..., :3])

    stack = Stack(slice_count, read_slice, f"NumPy {array.dtype} × {channel_count}")
    return stack if is_mask else infer_units(stack, is_likely_ct=slice_count > 1)


def _compute_luma(rgb: np.ndarray) -> np.ndarray:
    """Convert to grayscale. Integers are rounded as by the PNG decoder, which truncates 8 bits."""
    if rgb.dtype.kind in "bf":
        return rgb @ LUMA_WEIGHTS
    rounding = 2**14 if rgb.max() > 255 else 0
    return ((rgb.astype(np.int64) @ PNG_LUMA_WEIGHTS + rounding) >> 15).astype(rgb.dtype)
