"""Volumes with an affine, reoriented to the same axes as an axial DICOM series."""

import numpy as np
from nibabel import orientations

from covidjax.imaging.geometry import AxisTransform, Grid, VolumeLayout
from covidjax.imaging.readers.stack import DecodeError, Stack, check_finite, check_size

# Slice indices increase inferiorly, row indices posteriorly, column indices to the patient's left.
TARGET_ORIENTATION = orientations.axcodes2ornt("IPL")
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
# A declared unit that puts a volume's longest side outside this range is a wrong default.
PLAUSIBLE_EXTENT_MM = (2, 5000)


def make_layout(shape: tuple[int, ...], affine: np.ndarray, spatial_unit: str) -> VolumeLayout:
    """Return the layout that a header describes, or raise if it is invalid or over a limit."""
    if any(size > 1 for size in shape[3:]):
        raise DecodeError(
            f"it has multiple volumes or color channels (shape {shape}); save one grayscale volume "
            "per file"
        )
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise DecodeError("its affine is singular or not finite; export it with a valid geometry")
    sizes = (*shape, 1, 1)[:3]
    # Row i holds the output axis of input axis i, and -1 if that axis is flipped.
    output_axes, directions = orientations.ornt_transform(
        orientations.io_orientation(affine), TARGET_ORIENTATION
    ).T
    # A 2-D image may lie in any plane: its singleton axis becomes the slice axis.
    axes = np.argsort(np.where(np.equal(sizes, 1), -1, output_axes))
    flipped_axes = np.flatnonzero(directions[axes] < 0)
    slice_count, height, width = (sizes[axis] for axis in axes)
    check_size(height * width, slice_count)
    transform = AxisTransform(tuple(axes.tolist()), tuple(flipped_axes.tolist()))
    return VolumeLayout(shape, affine, spatial_unit, transform)


def make_stack(
    voxels: np.ndarray,
    layout: VolumeLayout,
    format_name: str,
    has_position: bool = True,
    rescale: tuple[float, float] = (1.0, 0.0),
) -> Stack:
    """Return the stack of a volume.

    Args:
        voxels: The stored values, in the file's axis order.
        layout: The result of ``make_layout``.
        format_name: The file format.
        has_position: Whether the file states the affine, rather than only the voxel size.
        rescale: The slope and intercept to apply to the stored values.
    """
    sizes = (*layout.shape, 1, 1)[:3]
    slices = layout.transform.apply_to(check_finite(voxels).reshape(sizes))
    affine = layout.affine[:3] * _get_mm_per_unit(layout)
    displacement, steps = layout.transform.map_steps(affine[:, :3].T, sizes)
    origins = affine[:, 3] + displacement + np.outer(np.arange(len(slices)), steps[0])
    slice_spacing_mm = float(np.linalg.norm(steps[0]))
    slope, intercept = rescale
    return Stack(
        slice_count=len(slices),
        read_slice=lambda index: slices[index].astype(np.float32) * slope + intercept,
        format_name=f"{format_name} {voxels.dtype}",
        get_z_position=lambda index: index * slice_spacing_mm,
        read_grid=lambda: Grid.from_steps(origins, steps, slices.shape) if has_position else None,
        layout=layout,
    )


def _get_mm_per_unit(layout: VolumeLayout) -> float:
    factor = MM_PER_UNIT.get(layout.spatial_unit, 1.0)
    extents = np.linalg.norm(layout.affine[:3, :3], axis=0) * (*layout.shape, 1, 1)[:3]
    min_mm, max_mm = PLAUSIBLE_EXTENT_MM
    return factor if min_mm <= factor * extents.max() <= max_mm else 1.0
