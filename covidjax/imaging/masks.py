"""Reading of a mask file, and its alignment with a scan's pixels."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from covidjax.imaging.decoding import UnreadableImageError, open_stack, wrap_read_errors
from covidjax.imaging.geometry import LPS_TO_RAS, AxisTransform, Grid
from covidjax.imaging.readers.stack import DecodeError, Stack

# In a soft or lossy mask, values up to this fraction of the maximum are background.
SOFT_THRESHOLD = 0.1
MAX_SPARSE_LABELS = 6  # interpolating a binary mask gives more distinct values
MIN_OVERLAP = 0.8  # of the foreground with the scan, or of the scan with the mask's grid
MAX_OVERLAP_SAMPLES = 64  # along each axis
MAX_SLICE_TILT = 0.01  # in mask slices across a scan slice, for the two to count as parallel
ASPECT_RATIO_TOLERANCE = 0.02
SliceReader = Callable[[int], np.ndarray]


def open_foreground(
    mask_file: Path, stack: Stack, indices: np.ndarray
) -> tuple[np.ndarray, SliceReader]:
    """Return the ``indices`` of ``stack`` with a nonempty mask, and a reader of boolean masks.

    A mask without geometry keeps its resolution; ``resize_foreground`` fits it to the scan's.
    """
    try:
        with wrap_read_errors(mask_file):
            mask = open_stack((mask_file,), is_mask=True)
            foreground = _read_foreground(mask)
    except UnreadableImageError as error:
        raise DecodeError(f"its mask {mask_file.name} cannot be read: {error.reason}") from None
    if foreground.any():
        read_foreground = _align_foreground(foreground, mask, stack)
        indices = indices[[read_foreground(index).any() for index in indices]]
        if len(indices):
            return indices, read_foreground
    raise DecodeError(f"its mask {mask_file.name} is empty; correct it or remove the scan")


def check_aspect_ratio(foreground: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise unless ``foreground`` is a scaled copy of an image of ``shape``, up to rounding."""
    (height, width), (mask_height, mask_width) = shape, foreground.shape
    rounding = 1 / min(height, width, mask_height, mask_width)
    if abs(np.log(mask_height * width / (mask_width * height))) > ASPECT_RATIO_TOLERANCE + rounding:
        raise DecodeError(
            f"it has {height} × {width} pixels, but its mask has {mask_height} × {mask_width}, "
            "which could be cropped, padded or stretched; save the mask at the scan's size"
        )


def resize_foreground(foreground: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    check_aspect_ratio(foreground, shape)
    pixels = foreground.astype(np.uint8)
    return cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def _read_foreground(mask: Stack) -> np.ndarray:
    """Return a boolean volume of the nonzero labels, or of a soft mask's high values."""
    # An image is decoded once. A volume's slices are converted twice, to save memory.
    first_slice = mask.read_slice(0)

    def read_slice(index: int) -> np.ndarray:
        values = mask.read_slice(index) if index else first_slice
        return np.nan_to_num(values) if mask.units == "display" else values  # DICOM padding is NaN

    indices = range(mask.slice_count)
    statistics = [(values.max(), not values.all()) for values in map(read_slice, indices)]
    max_value, has_zero = np.max(np.array(statistics, float), axis=0)
    is_lossy = mask.format_name.startswith(("JPEG", "MPO"))
    foreground = np.empty((mask.slice_count, *first_slice.shape), bool)
    for index, values in enumerate(map(read_slice, indices)):
        foreground[index] = values > max(SOFT_THRESHOLD * max_value, 0)
        if has_zero and not is_lossy:
            is_low = (values != 0) & ~foreground[index]
            if is_low.any() and _are_labels(values, is_low):
                foreground[index] |= is_low
    return foreground


def _are_labels(values: np.ndarray, is_low: np.ndarray) -> bool:
    """Distinguish low labels from probabilities, antialiased edges and compression artifacts."""
    if abs(values[is_low]).max() < SOFT_THRESHOLD:
        return False
    if len(np.unique(values[values != 0])) <= MAX_SPARSE_LABELS:
        return True
    corner = values[:-1, :-1]
    is_flat = (corner == values[1:, :-1]) & (corner == values[:-1, 1:])
    return bool(2 * np.count_nonzero(is_flat & is_low[:-1, :-1]) > np.count_nonzero(is_low))


def _align_foreground(foreground: np.ndarray, mask: Stack, stack: Stack) -> SliceReader:
    """Align by position if both files state one, and else by voxel index."""
    mask_grid = mask.read_grid()
    scan_grid = stack.read_grid() if mask_grid or mask.layout else None
    if mask.layout and _has_default_affine(mask, stack):
        if stack.layout:  # the mask was saved from an array in the scan's stored order
            foreground = stack.layout.transform.apply_to(mask.layout.transform.undo_on(foreground))
        elif scan_grid and not (mask_grid and np.array_equal(mask.layout.affine, LPS_TO_RAS)):
            raise DecodeError(
                "its mask has no orientation, so the order of its slices, rows and columns is "
                "unknown; save it with the scan's geometry"
            )
    elif scan_grid and mask_grid:
        read_foreground = _align_by_position(foreground, mask, mask_grid, scan_grid)
        if read_foreground:
            return read_foreground
    if len(foreground) != stack.slice_count:
        raise DecodeError(
            f"it has {stack.slice_count} slices, but its mask has {len(foreground)}; save the mask "
            "with the scan's shape"
        )
    # Annotation tools ignore PatientOrientation, so a mask is drawn on the stored pixels.
    is_stored_order = mask.display_transform is None
    transform = (is_stored_order and stack.display_transform) or AxisTransform()
    return lambda index: transform.apply_to(foreground[index])


def _has_default_affine(mask: Stack, stack: Stack) -> bool:
    """Return whether the mask has no affine, or the one that nibabel or ITK gives a bare array."""
    if mask.layout is None or mask.read_grid() is None:
        return True
    if not any(np.array_equal(mask.layout.affine, affine) for affine in (np.eye(4), LPS_TO_RAS)):
        return False
    if stack.layout is None:
        return True
    # If the scan starts at the origin too, a mask of another shape is a crop or a resampled copy.
    has_scan_shape = (*stack.layout.shape, 1)[:3] == (*mask.layout.shape, 1)[:3]
    return has_scan_shape or bool(stack.layout.affine[:3, 3].any())


def _align_by_position(
    foreground: np.ndarray, mask: Stack, mask_grid: Grid, scan_grid: Grid
) -> SliceReader | None:
    """Return a reader of the mask on the scan's grid, or None if their voxel indices correspond."""
    has_scan_shape = scan_grid.shape == foreground.shape
    affine = mask.layout.affine if mask.layout else mask_grid.affine
    may_lack_origin = has_scan_shape and not affine[:3, 3].any()
    if may_lack_origin and np.isin(affine, (-1, 0, 1)).all():  # it lacks the spacing too
        return None
    if has_scan_shape and _are_grids_equal(mask_grid, scan_grid):
        return None
    overlap = _compute_overlap(foreground, mask_grid, scan_grid)
    if overlap >= MIN_OVERLAP:
        return lambda index: _resample_slice(foreground, mask_grid, scan_grid, index)
    if may_lack_origin:
        return None
    raise DecodeError(
        f"only {overlap:.0%} of its mask lies inside it, by their headers' positions; check that "
        "the mask is this scan's, and save it with the scan's geometry"
    )


def _are_grids_equal(mask_grid: Grid, scan_grid: Grid) -> bool:
    """Return whether the corners of each slice fall on the same voxel in both grids."""
    slice_count, height, width = scan_grid.shape
    corners = np.array(np.meshgrid(range(slice_count), [0, height - 1], [0, width - 1]))
    indices = corners.reshape(3, -1).T
    expected, actual = (
        mask_grid.compute_indices(grid.compute_positions(indices))
        for grid in (scan_grid, mask_grid)
    )
    return bool(abs(actual - expected).max() < 0.5)


def _compute_overlap(foreground: np.ndarray, mask_grid: Grid, scan_grid: Grid) -> float:
    """Return the part of the foreground inside the scan or, if larger, of the scan in the mask."""

    def sample_positions(voxels: np.ndarray, grid: Grid) -> np.ndarray:
        strides = np.array(voxels.shape) // MAX_OVERLAP_SAMPLES + 1
        indices = np.argwhere(voxels[:: strides[0], :: strides[1], :: strides[2]]) * strides
        return grid.compute_positions(indices if len(indices) else np.argwhere(voxels))

    scan_positions = sample_positions(np.broadcast_to(True, scan_grid.shape), scan_grid)
    return max(
        scan_grid.contains_positions(sample_positions(foreground, mask_grid)).mean(),
        mask_grid.contains_positions(scan_positions).mean(),
    )


def _resample_slice(
    foreground: np.ndarray, mask_grid: Grid, scan_grid: Grid, index: int
) -> np.ndarray:
    """Return the nearest mask voxel for each pixel of the scan's slice ``index``."""
    pixels = np.array([[index, 0, 0], [index, 1, 0], [index, 0, 1]])
    origin, *neighbors = mask_grid.compute_indices(scan_grid.compute_positions(pixels))
    steps = neighbors - origin
    shape = scan_grid.shape[1:]
    if abs(steps[:, 0]) @ shape > MAX_SLICE_TILT:
        from scipy import ndimage

        matrix = np.column_stack([np.zeros(3), *steps])
        return ndimage.affine_transform(
            foreground, matrix, origin, (1, *shape), order=0, mode="grid-constant"
        )[0]
    # The slices are parallel, and OpenCV's 2-D transform is much faster.
    mask_index = int(np.floor(origin[0] + 0.5))
    if not 0 <= mask_index < len(foreground):
        return np.zeros(shape, bool)
    matrix = np.column_stack([steps[1], steps[0], origin])[[2, 1]]  # in (x, y) order
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    source = foreground[mask_index].view(np.uint8)
    return cv2.warpAffine(source, matrix, shape[::-1], flags=flags).view(bool)
