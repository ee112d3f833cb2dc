"""The preprocessing pipeline, which training and prediction share."""

import dataclasses
from typing import NamedTuple

import numpy as np

from covidjax.imaging.decoding import open_scan, wrap_read_errors
from covidjax.imaging.preprocessing_steps import (
    STEP_TYPES,
    ApplyMask,
    LazySlices,
    NormalizeIntensity,
    SelectChestSlices,
    Step,
    SubsampleSlices,
)
from covidjax.imaging.readers.stack import Stack
from covidjax.imaging.scan import Scan


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """An ordered list of steps. A model stores the one that it was trained with.

    Its ``repr`` includes every setting, and is part of the key of cached features.
    """

    steps: tuple[Step, ...] = (
        SelectChestSlices(),
        SubsampleSlices(64, spacing_mm=5.0),  # half the diameter of the smallest lesion to find
        NormalizeIntensity(),
    )

    @property
    def intensity(self) -> NormalizeIntensity:
        return next(step for step in self.steps if isinstance(step, NormalizeIntensity))

    @property
    def is_masked(self) -> bool:
        return ApplyMask() in self.steps

    def with_step(self, step: Step) -> "Preprocessing":
        """Return a copy with ``step`` inserted in order, replacing any step of its type."""
        steps = [*self.drop_step(type(step)).steps, step]
        return Preprocessing(tuple(sorted(steps, key=lambda item: STEP_TYPES.index(type(item)))))

    def drop_step(self, step_type: type[Step]) -> "Preprocessing":
        return Preprocessing(tuple(step for step in self.steps if not isinstance(step, step_type)))

    def with_masking(self, is_masked: bool) -> "Preprocessing":
        return self.with_step(ApplyMask()) if is_masked else self.drop_step(ApplyMask)


class Slices(NamedTuple):
    """A preprocessed scan.

    Attributes:
        images: A float32 (height, width) image in [0, 1] for each slice, with bone bright.
        slice_indices: Each image's index in ``stack``.
        stack: The opened scan.
    """

    images: list[np.ndarray]
    slice_indices: np.ndarray
    stack: Stack


def read_slices(scan: Scan, preprocessing: Preprocessing) -> Slices:
    """Decode a scan and apply the steps in order. Raises ``UnreadableImageError`` on failure."""
    with wrap_read_errors(scan.path):
        return preprocess_stack(scan, open_scan(scan), preprocessing)


def preprocess_stack(scan: Scan, stack: Stack, preprocessing: Preprocessing) -> Slices:
    """Apply the steps in order to the opened ``scan``. Raises ``DecodeError`` on failure."""
    if preprocessing.intensity.pixel_range and stack.read_stored_slice:
        stack = stack._replace(read_slice=stack.read_stored_slice, units="stored")

    def read_float_slice(index: int) -> np.ndarray:
        # Steps work in place, so this copies unless the reader has returned a new array.
        pixels = stack.read_slice(index)
        dtype = np.result_type(pixels.dtype, np.float32)
        return np.require(pixels, dtype, ["C", "OWNDATA", "W"])

    slices = LazySlices(scan, stack, np.arange(stack.slice_count), read_float_slice)
    for step in preprocessing.steps:
        slices = step.transform_slices(slices)
    return Slices([slices.read_slice(index) for index in slices.indices], slices.indices, stack)


def read_middle_slice(scan: Scan, preprocessing: Preprocessing) -> tuple[np.ndarray, Stack]:
    """Return a preview image and the opened scan.

    A volume's intensity range is estimated from its first, middle and last selected slices.
    """
    images, _, stack = read_slices(scan, preprocessing.with_step(SubsampleSlices(3)))
    return images[len(images) // 2], stack
