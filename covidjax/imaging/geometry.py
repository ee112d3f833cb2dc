"""The axis order of a file's voxels, and their position in the patient."""

from typing import NamedTuple

import numpy as np

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


class AxisTransform(NamedTuple):
    """A transposition of an array's leading axes, followed by flips.

    Attributes:
        axes: For each output axis, the input axis.
        flipped_axes: The output axes that are reversed.
    """

    axes: tuple[int, ...] = (0, 1)
    flipped_axes: tuple[int, ...] = ()

    def apply_to(self, array: np.ndarray) -> np.ndarray:
        return np.flip(np.moveaxis(array, self.axes, range(len(self.axes))), self.flipped_axes)

    def undo_on(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.flip(array, self.flipped_axes), range(len(self.axes)), self.axes)

    def map_steps(self, steps: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the displacement of the output's first voxel, and the steps along its axes.

        Args:
            steps: Shape (axes, 3), the displacement per index along each input axis.
            shape: The input's shape.
        """
        steps = steps[list(self.axes)]
        is_flipped = np.isin(range(len(self.axes)), self.flipped_axes)
        first_index = is_flipped * (np.take(shape, self.axes) - 1)
        return first_index @ steps, np.where(is_flipped[:, None], -steps, steps)


class Grid(NamedTuple):
    """The positions of a stack's voxels, in RAS (right, anterior, superior) coordinates in mm.

    Attributes:
        origins: Shape (slices, 3), the first pixel of each slice. Their spacing may be uneven.
        affine: The (4, 4) map from (slice, row, column), exact for the first and last slice.
        shape: The numbers of slices, rows and columns.
    """

    origins: np.ndarray
    affine: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def from_steps(cls, origins: np.ndarray, steps: np.ndarray, shape: tuple[int, ...]) -> "Grid":
        """Build a grid from the (3, 3) displacements per slice, row and column."""
        return cls(origins, np.vstack([np.column_stack([*steps, origins[0]]), [0, 0, 0, 1]]), shape)

    @property
    def is_evenly_spaced(self) -> bool:
        """Whether every slice lies within half a step of the position that ``affine`` gives."""
        slice_indices = self.compute_indices(self.origins)[:, 0]
        return bool(abs(slice_indices - np.arange(len(self.origins))).max() < 0.5)

    def compute_positions(self, indices: np.ndarray) -> np.ndarray:
        """Map integer (count, 3) voxel indices to positions."""
        return self.origins[indices[:, 0]] + indices[:, 1:] @ self.affine[:3, 1:3].T

    def compute_indices(self, positions: np.ndarray) -> np.ndarray:
        """Map (count, 3) positions to fractional voxel indices."""
        return (positions - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def contains_positions(self, positions: np.ndarray) -> np.ndarray:
        indices = self.compute_indices(positions) + 0.5
        return ((indices >= 0) & (indices <= self.shape)).all(axis=1)


class VolumeLayout(NamedTuple):
    """How a NIfTI, Analyze, NRRD or MetaImage file stores its voxels.

    Attributes:
        shape: The shape in the file's axis order.
        affine: The (4, 4) map from the file's indices to RAS coordinates.
        spatial_unit: The unit of those coordinates, by its NIfTI name.
        transform: From the file's first three axes to (slice, row, column).
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    spatial_unit: str
    transform: AxisTransform
