"""Writing of a mask so that it aligns with its scan, in viewers and as a manifest's ``mask``."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from covidjax.imaging.decoding import wrap_read_errors
from covidjax.imaging.geometry import VolumeLayout
from covidjax.imaging.readers.stack import Stack
from covidjax.imaging.scan import Scan

if TYPE_CHECKING:
    from nibabel import Nifti1Image  # slow to import, and not needed for X-rays

logger = logging.getLogger(__name__)

# Slices run to the feet, rows to the back and columns to the patient's left, in RAS coordinates.
DEFAULT_AFFINE = np.array([[0, 0, -1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]], float)


def write_mask(mask: np.ndarray, scan: Scan, stack: Stack, directory: Path, stem: str) -> str:
    """Write an image's mask as a PNG of 0 and 255, and a volume's as NIfTI of 0 and 1.

    Args:
        mask: Boolean, shape (stack.slice_count, height, width).
        scan: The scan's files.
        stack: The opened scan.
        directory: An existing output directory.
        stem: The file name without a suffix.

    Returns:
        The file's name.
    """
    if stack.display_transform:  # viewers show the stored pixels
        mask = np.array([stack.display_transform.undo_on(image) for image in mask])
    if stack.slice_count == 1 and not stack.layout:
        _, content = cv2.imencode(".png", 255 * mask[0].view(np.uint8))
        (directory / f"{stem}.png").write_bytes(content.tobytes())
        return f"{stem}.png"
    voxels = mask.view(np.uint8)
    if stack.layout:
        image = _build_source_grid_image(voxels, stack.layout)
    else:
        image = _build_stack_image(voxels, scan, stack)
    image.to_filename(directory / f"{stem}.nii.gz")
    return f"{stem}.nii.gz"


def _build_source_grid_image(voxels: np.ndarray, layout: VolumeLayout) -> "Nifti1Image":
    """Undo the reader's reorientation, so that the mask has the scan's shape and affine."""
    import nibabel

    stored_voxels = layout.transform.undo_on(voxels).reshape(layout.shape)
    image = nibabel.Nifti1Image(stored_voxels, layout.affine)
    image.header.set_xyzt_units(layout.spatial_unit)
    return image


def _build_stack_image(voxels: np.ndarray, scan: Scan, stack: Stack) -> "Nifti1Image":
    """Store the slice axis last, as viewers expect, in patient coordinates if there are any."""
    import nibabel

    with wrap_read_errors(scan.path):
        grid = stack.read_grid()
    affine = DEFAULT_AFFINE
    if grid and grid.is_evenly_spaced:
        affine = grid.affine
    elif stack.get_z_position:
        message = "%s has uneven or invalid spacing, so its mask aligns only by voxel index."
        logger.warning(message, scan.path)
    return nibabel.Nifti1Image(voxels.T, affine[:, [2, 1, 0, 3]])
