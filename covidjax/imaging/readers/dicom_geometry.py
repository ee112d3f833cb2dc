"""The orientation of a DICOM image, and the position of a volume's voxels in the patient."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from covidjax.imaging.geometry import LPS_TO_RAS, AxisTransform, Grid
from covidjax.imaging.readers import dicom_header
from covidjax.imaging.readers.dicom_header import get_frame_attribute, pydicom

# Each PatientOrientation letter as a displayed (rightward, downward) direction. The patient's left
# is on the right; the feet, or in an axial slice the back, are at the bottom.
DISPLAY_DIRECTIONS = {
    "L": (1, 0),
    "R": (-1, 0),
    "F": (0, 1),
    "H": (0, -1),
    "P": (0, 1),
    "A": (0, -1),
}


def get_slice_transform(dicom: pydicom.Dataset, frame_index: int) -> AxisTransform | None:
    """Return the transform of a CT slice to the view from the feet, if it has direction cosines."""
    if dicom_header.get_modality(dicom) != "ct":
        return None
    cosines = dicom_header.get_orientation(dicom, frame_index)
    return None if cosines is None else _make_transform(cosines)


def get_patient_orientation_transform(dicom: pydicom.Dataset) -> AxisTransform | None:
    """Return the transform that PatientOrientation implies; None if it is missing or lateral."""
    # In a value of several letters, the first is the principal direction.
    letters = [str(value).strip().upper()[:1] for value in dicom.get("PatientOrientation") or ()]
    directions = np.array([DISPLAY_DIRECTIONS.get(letter, (0, 0)) for letter in letters])
    if directions.shape != (2, 2) or not np.linalg.det(directions):
        return None
    return _make_transform(directions)


def read_grid(paths: Sequence[Path], frame_indices: Sequence[int]) -> Grid | None:
    """Return the grid of the reoriented CT slices, or None if the headers lack a valid geometry."""
    header, frame_index = dicom_header.read_header(paths[0]), frame_indices[0]
    positions = [
        get_frame_attribute(item, index, "ImagePositionPatient")
        for item in map(dicom_header.read_header, paths)
        for index in frame_indices
    ]
    transform = get_slice_transform(header, frame_index)
    cosines = dicom_header.get_orientation(header, frame_index)
    spacing = np.array(get_frame_attribute(header, frame_index, "PixelSpacing") or (1, 1), float)
    if transform is None or cosines is None or None in positions or spacing.shape != (2,):
        return None
    shape = (header.Rows, header.Columns)
    displacement, pixel_steps = transform.map_steps(spacing[:, None] * cosines[::-1], shape)
    origins = np.array(positions, float) + displacement
    gap_count = len(origins) - 1
    slice_step = (origins[-1] - origins[0]) / gap_count if gap_count else np.cross(*cosines)
    steps = np.array([slice_step, *pixel_steps])
    if not abs(np.linalg.det(steps)) > 0:
        return None
    to_ras = LPS_TO_RAS[:3, :3]
    grid_shape = (len(origins), *(shape[axis] for axis in transform.axes))
    return Grid.from_steps(origins @ to_ras, steps @ to_ras, grid_shape)


def _make_transform(directions: np.ndarray) -> AxisTransform:
    """``directions`` has the (rightward, downward) components of a column step and a row step."""
    is_transposed = abs(directions[0, 1]) > abs(directions[0, 0])
    column_step, row_step = directions[::-1] if is_transposed else directions
    flipped_axes = np.flatnonzero([row_step[1] < 0, column_step[0] < 0])
    return AxisTransform((1, 0) if is_transposed else (0, 1), tuple(flipped_axes.tolist()))
