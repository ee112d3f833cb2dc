"""The return type of all readers, and the size limits that they enforce."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from covidjax.imaging.geometry import AxisTransform, Grid, VolumeLayout

MAX_PIXELS = 80_000_000  # five times a 4k × 4k radiograph
MAX_SLICES = 10_000
MAX_VOXELS = 1_500_000_000  # over five times 1,000 slices of 512 × 512
AIR_THRESHOLD_HU = -500  # Hounsfield units
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
MAX_SAMPLE_SIDE = 128
CORRUPT_IMAGE_REASON = "the image is corrupt or truncated"
Units = Literal["hounsfield", "stored", "display", "windowed"]


class DecodeError(Exception):
    """A file cannot be decoded.

    The message is a sentence fragment, shown after the file's path and in the ``error`` column. It
    must not quote the file's content.
    """


class Stack(NamedTuple):
    """An image, or a volume's slices from head to feet, decoded lazily.

    Attributes:
        slice_count: The number of slices.
        read_slice: Returns the (height, width) slice at an index, as a new array or a view. Bone
            is bright and padding is NaN.
        format_name: The file format and pixel type.
        units: "hounsfield", "display" after the file's window has been applied, "windowed" if that
            window also fixes black and white at 0 and 1, or "stored" if the file has no units.
        get_z_position: Returns the z position in mm of the slice at an index. It is None if the
            file has no positions.
        read_stored_slice: If the reader inferred an offset or a CT image's window, returns a slice
            without it, for ``pixel_range``.
        is_negated: Whether the stored values were negated, because zero is white.
        read_grid: Returns the voxels' positions in the patient, or None if the file has none.
        layout: For a volume format, how the file stores its voxels.
        display_transform: For a DICOM image with PatientOrientation, the transform that was
            applied to each stored slice.
        inferences: What the reader corrected or assumed, as phrases that follow "3 scans".
    """

    slice_count: int
    read_slice: Callable[[int], np.ndarray]
    format_name: str
    units: Units = "stored"
    get_z_position: Callable[[int], float] | None = None
    read_stored_slice: Callable[[int], np.ndarray] | None = None
    is_negated: bool = False
    read_grid: Callable[[], Grid | None] = lambda: None
    layout: VolumeLayout | None = None
    display_transform: AxisTransform | None = None
    inferences: tuple[str, ...] = ()


def sample_pixels(image: np.ndarray) -> np.ndarray:
    """Return a regular sample of an image's pixels other than NaN, as flat float64."""
    row_stride, column_stride = (-(-side // MAX_SAMPLE_SIDE) for side in image.shape)
    sample = image[::row_stride, ::column_stride].astype(np.float64)
    return sample[~np.isnan(sample)]


def check_size(pixel_count: int, slice_count: int = 1) -> None:
    """Raise ``DecodeError`` if the size in a header is zero or over a limit, before decoding."""
    voxel_count = pixel_count * slice_count
    for count, limit, unit in (
        (pixel_count, MAX_PIXELS, "pixels in an image"),
        (slice_count, MAX_SLICES, "slices"),
        (voxel_count, MAX_VOXELS, "voxels"),
    ):
        if count > limit:
            raise DecodeError(
                f"it has {count:,} {unit}; the limit is {limit:,}, so crop or downsample it"
            )
    if voxel_count == 0:
        raise DecodeError(
            f"it has no pixels: {slice_count} slices of {pixel_count}; export it again"
        )


def check_equal_shapes(slices: Iterable[np.ndarray]) -> None:
    """Raise ``DecodeError`` unless all ``slices`` of a volume have the same shape."""
    shapes = {image.shape for image in slices}
    if len(shapes) > 1:
        raise DecodeError(
            f"its slices differ in size, {sorted(shapes)}; export each size separately"
        )


def check_finite(pixels: np.ndarray) -> np.ndarray:
    """Return ``pixels``, or raise ``DecodeError`` if any of them is NaN or infinite."""
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise DecodeError("its pixels must be finite, but some are NaN or infinite")
    return pixels
