"""The steps that turn a decoded scan into images in [0, 1].

A step is a frozen dataclass whose fields are its settings. It selects slices or transforms their
pixels. Pixels are decoded lazily, so a slice that a later step drops is never decoded.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from covidjax.imaging.intensity_range import compute_intensity_range
from covidjax.imaging.masks import open_foreground, resize_foreground
from covidjax.imaging.readers.stack import Stack, Units
from covidjax.imaging.scan import Scan

# The (center, width) of each named CT window, in Hounsfield units.
WINDOWS = {"lung": (-600.0, 1500.0), "mediastinum": (40.0, 400.0), "bone": (400.0, 1800.0)}
Scale = Literal["window", "file_window", "pixel_range", "min_max"]


def get_window_range(window: tuple[float, float]) -> tuple[float, float]:
    """Return the Hounsfield units of black and white for a (center, width) window."""
    center, width = window
    return center - width / 2, center + width / 2


def rescale_intensity(image: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map [low, high] to float32 in [0, 1], with clipping. The float ``image`` is overwritten."""
    image -= low
    image /= (high - low) or 1
    np.fmin(np.fmax(image, 0, out=image), 1, out=image)  # fmax also maps NaN to 0
    return image.astype(np.float32, copy=False)


class LazySlices(NamedTuple):
    """The input and output of a step.

    Attributes:
        scan: The scan's files.
        stack: The opened scan.
        indices: The selected slices, as ascending indices into ``stack``.
        read_slice: Returns a writable (height, width) float image for one of ``indices``. NaN
            marks pixels that are excluded from normalization and become black.
    """

    scan: Scan
    stack: Stack
    indices: np.ndarray
    read_slice: Callable[[int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class SelectChestSlices:
    """Drop the slices of a CT volume that lie too far from aerated lung to contain any lung."""

    def transform_slices(self, slices: LazySlices) -> LazySlices:
        if slices.stack.slice_count == 1:
            return slices
        from covidjax.imaging.slice_selection import find_chest_slices  # imports SciPy, slowly

        indices = np.intersect1d(slices.indices, find_chest_slices(slices.stack))
        return slices._replace(indices=indices)


@dataclasses.dataclass(frozen=True)
class ApplyMask:
    """Exclude the pixels outside the scan's mask, if it has one, and drop slices with none left."""

    def transform_slices(self, slices: LazySlices) -> LazySlices:
        if not slices.scan.mask:
            return slices
        indices, read_foreground = open_foreground(slices.scan.mask, slices.stack, slices.indices)

        def read_masked_slice(index: int) -> np.ndarray:
            image = slices.read_slice(index)
            image[~resize_foreground(read_foreground(index), image.shape)] = np.nan
            return image

        return slices._replace(indices=indices, read_slice=read_masked_slice)


@dataclasses.dataclass(frozen=True)
class SubsampleSlices:
    """Keep evenly spaced slices.

    Attributes:
        max_count: The number to keep, unless ``spacing_mm`` requires more.
        spacing_mm: If set, their largest mean distance, in a volume with known slice positions.
    """

    max_count: int
    spacing_mm: float | None = None

    def transform_slices(self, slices: LazySlices) -> LazySlices:
        indices, get_z_position = slices.indices, slices.stack.get_z_position
        count = self.max_count
        if self.spacing_mm and get_z_position and len(indices) > count:
            length_mm = abs(get_z_position(indices[-1]) - get_z_position(indices[0]))
            count = max(math.ceil(length_mm / self.spacing_mm) + 1, count)
        if len(indices) <= count:
            return slices
        from covidjax.imaging.slice_selection import subsample_indices

        return slices._replace(indices=subsample_indices(indices, count))


@dataclasses.dataclass(frozen=True)
class OccludeCenter:
    """Exclude everything but a border of one eighth of each side. The audit uses this ablation."""

    def transform_slices(self, slices: LazySlices) -> LazySlices:
        def read_occluded_slice(index: int) -> np.ndarray:
            image = slices.read_slice(index)
            row_margin, column_margin = (side // 8 for side in image.shape)
            image[row_margin:-row_margin, column_margin:-column_margin] = np.nan
            return image

        return slices._replace(read_slice=read_occluded_slice)


@dataclasses.dataclass(frozen=True)
class NormalizeIntensity:
    """Decode the selected slices, and map their values linearly to float32 in [0, 1].

    Attributes:
        window: The (center, width) for a scan in Hounsfield units.
        pixel_range: The stored values of black and white, which override inferred units. If neither
            setting applies, the range is the minimum and maximum of the selected slices.
    """

    window: tuple[float, float] = WINDOWS["lung"]
    pixel_range: tuple[float, float] | None = None

    def transform_slices(self, slices: LazySlices) -> LazySlices:
        images = {index: slices.read_slice(index) for index in slices.indices}
        low, high = self._get_range(slices.stack, list(images.values()))
        for index, image in images.items():
            images[index] = rescale_intensity(image, low, high)
        return slices._replace(read_slice=images.__getitem__)

    def select_scale(self, units: Units) -> Scale:
        """Return which setting gives black and white for a scan in ``units``."""
        if units == "hounsfield":
            # Air is negative, so a range from 0 or above is meant for the set's other files.
            return "pixel_range" if self.pixel_range and self.pixel_range[0] < 0 else "window"
        if units == "windowed":
            return "file_window"
        return "pixel_range" if self.pixel_range and units == "stored" else "min_max"

    def _get_range(self, stack: Stack, images: list[np.ndarray]) -> tuple[float, float]:
        scale = self.select_scale(stack.units)
        if scale == "window":
            return get_window_range(self.window)
        if scale == "file_window":
            return 0.0, 1.0
        if scale == "pixel_range" and self.pixel_range:
            low, high = self.pixel_range
            return (-high, -low) if stack.is_negated else (low, high)
        return compute_intensity_range(images)


Step = SelectChestSlices | ApplyMask | SubsampleSlices | OccludeCenter | NormalizeIntensity
# The order in which the steps run.
STEP_TYPES: tuple[type[Step], ...] = (
    SelectChestSlices,
    ApplyMask,
    SubsampleSlices,
    OccludeCenter,
    NormalizeIntensity,
)
