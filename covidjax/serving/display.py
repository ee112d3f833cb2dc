"""What the viewer draws of a scan: pixel values, lung outlines and heat maps."""

import functools
import threading
from typing import NamedTuple

import cv2
import numpy as np

from covidjax.features.regions import Region, RegionSlice
from covidjax.heads import HEADS
from covidjax.imaging.decoding import open_scan, wrap_read_errors
from covidjax.imaging.preprocessing import Preprocessing, preprocess_stack
from covidjax.imaging.preprocessing_steps import get_window_range, rescale_intensity
from covidjax.imaging.scan import Scan
from covidjax.inference.model import Model
from covidjax.inference.saliency import compute_saliency
from covidjax.segmentation import segmenter

MAX_DISPLAY_SIZE = 3072  # pixels, of the longer side
HOUNSFIELD_OFFSET = 32768  # added to make the values unsigned
PADDING_HU = -3024  # black in every window, as it is for the model
OUTLINE_TOLERANCE = 0.8  # in pixels of the segmenter's working size


class Pixels(NamedTuple):
    """Little-endian uint16 ``values``. A pixel's displayed value is slope · value + intercept."""

    values: np.ndarray
    slope: float
    intercept: float


class OpenScan:
    """Any slice of one scan, also those that the model skips. It is thread-safe.

    A CT scan is displayed in Hounsfield units, and any other scan in percent of the model's range.
    """

    def __init__(self, model: Model, scan: Scan) -> None:
        assert model.extractor is not None
        self._model = model
        self._region = model.extractor.region
        self._scan = scan
        self._lock = threading.Lock()  # a stack keeps state between reads
        intensity = model.preprocessing.intensity
        with wrap_read_errors(scan.path):
            stack = open_scan(scan)
            self.slice_count = stack.slice_count
            self.is_hounsfield = stack.units == "hounsfield" and not intensity.pixel_range
            self.window = intensity.window if self.is_hounsfield else (50.0, 100.0)
            self._read_slice = stack.read_slice
            if not self.is_hounsfield:
                images = preprocess_stack(scan, stack, Preprocessing((intensity,))).images
                self._read_slice = lambda index: 100 * images[index]

    def encode_pixels(self, index: int) -> Pixels:
        values = self._read_values(index)
        if (scale := MAX_DISPLAY_SIZE / max(values.shape)) < 1:
            size = [max(round(side * scale), 1) for side in values.shape[::-1]]
            values = cv2.resize(values, size, interpolation=cv2.INTER_AREA)
        slope, intercept = (1.0, -HOUNSFIELD_OFFSET) if self.is_hounsfield else (100 / 65535, 0)
        encoded = np.rint((values - intercept) / slope).clip(0, 65535).astype("<u2")
        return Pixels(encoded, slope, intercept)

    def trace_lung_outlines(self, index: int) -> list[list[list[float]]]:
        """Return polygons of (x, y) points, as fractions of the image's width and height."""
        region = self._region if self._region.is_lungs else Region.from_name("lungs")
        region_slice = self._read_region_slice(region, index)
        if region_slice is None or region_slice.lung_mask is None:
            return []
        mask = (region_slice.lung_mask > 0.5).astype(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        polygons = (cv2.approxPolyDP(contour, OUTLINE_TOLERANCE, True) for contour in contours)
        return [((points[:, 0] + 0.5) / len(mask)).round(4).tolist() for points in polygons]

    def compute_heatmap(self, index: int, class_index: int) -> list[list[float]]:
        """Return ``Heatmap.heat`` of a slice; an empty list if a lung model finds no lungs."""
        region_slice = self._read_region_slice(self._region, index)
        if region_slice is None:
            return []
        return compute_slice_heatmap(self._model, region_slice, class_index).tolist()

    def _read_values(self, index: int) -> np.ndarray:
        """Return a new float32 array of displayed values."""
        with self._lock, wrap_read_errors(self._scan.path):
            values = np.array(self._read_slice(index), np.float32, order="C")
        return np.nan_to_num(values, copy=False, nan=PADDING_HU)

    @functools.cached_property
    def _masked_slices(self) -> dict[int, RegionSlice]:
        slices = self._region.read_slices(self._scan, self._model.preprocessing)
        return {item.slice_index: item for item in slices}

    def _read_region_slice(self, region: Region, index: int) -> RegionSlice | None:
        if self._scan.mask and region is self._region:
            return self._masked_slices.get(index)
        image = rescale_intensity(self._read_values(index), *get_window_range(self.window))
        if region.segmenter_variables is None:
            return RegionSlice(index, image)
        working_image = segmenter.resize_to_working_size(image)
        mask = segmenter.segment_working_image(region.segmenter_variables, working_image)
        return RegionSlice(index, image, working_image, mask) if mask.any() else None


def compute_slice_heatmap(model: Model, region_slice: RegionSlice, class_index: int) -> np.ndarray:
    assert model.extractor is not None
    assert model.saliency_baselines is not None
    score_features = HEADS[model.card["head"]].scores
    arguments = model.saliency_baselines, score_features, model.device_head_state
    return compute_saliency(model.extractor, *arguments, region_slice, class_index)[0]
