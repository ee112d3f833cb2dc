"""The region of a scan that a model sees: the whole image, or the lungs."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from covidjax.backbones import Backbone
from covidjax.backbones.initialization import Variables
from covidjax.core.threads import map_items_in_threads
from covidjax.errors import InputError
from covidjax.imaging.decoding import UnreadableImageError, wrap_read_errors
from covidjax.imaging.masks import check_aspect_ratio, open_foreground
from covidjax.imaging.preprocessing import Preprocessing, Slices, read_slices
from covidjax.imaging.readers.stack import DecodeError
from covidjax.imaging.resizing import resize_image
from covidjax.imaging.scan import Scan
from covidjax.segmentation import segmenter
from covidjax.segmentation.lung_crop import crop_to_lungs
from covidjax.storage.cache import hash_values
from covidjax.storage.export_cache import call_cached_export
from covidjax.storage.source_hash import hash_source

# A slice with less lung, relative to its volume's largest, is skipped: it may be bowel gas.
MIN_RELATIVE_LUNG_AREA = 0.05
# Lungs in a smaller fraction of a volume's slices are false detections.
MIN_LUNG_SLICE_FRACTION = 0.06


class RegionSlice(NamedTuple):
    """One slice of a scan.

    Attributes:
        slice_index: Its index in the scan's file.
        image: Shape (height, width), in [0, 1].
        working_image: For the lung region, the image at the segmenter's working size.
        lung_mask: For the lung region, a soft mask with the shape of ``working_image``.
    """

    slice_index: int
    image: np.ndarray
    working_image: np.ndarray | None = None
    lung_mask: np.ndarray | None = None

    def make_full_size_mask(self) -> np.ndarray | None:
        """Return the lung mask, if there is one, as booleans with the shape of ``image``."""
        if self.lung_mask is None:
            return None
        return segmenter.resize_mask(self.lung_mask, self.image.shape)

    def make_input(self, backbone: Backbone) -> np.ndarray:
        """Return the resized (size, size) image, or the (2, size, size) lung crop and its mask."""
        if self.lung_mask is None:
            return resize_image(self.image, backbone.image_size, backbone.is_bicubic)
        arrays = self.working_image, self.lung_mask
        size = (backbone.image_size,)
        return np.asarray(
            call_cached_export(crop_to_lungs, size, segmenter.PROGRAM_MODULES, *arrays)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The lungs, or the whole image if there are no ``segmenter_variables``."""

    segmenter_variables: Variables | None = None

    @classmethod
    def from_name(cls, name: str) -> "Region":
        if name not in ("lungs", "image"):
            raise InputError(f"`region` must be lungs or image, got {name!r}.")
        return cls(segmenter.load_pretrained_variables() if name == "lungs" else None)

    @property
    def is_lungs(self) -> bool:
        return self.segmenter_variables is not None

    @property
    def name(self) -> str:
        return "lungs" if self.is_lungs else "image"

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the code and weights that ``read_slices`` and ``make_input`` depend on."""
        modules = segmenter.PROGRAM_MODULES if self.is_lungs else ()
        weights = map(np.asarray, jax.tree.leaves(self.segmenter_variables))
        return hash_values(hash_source(__name__, *modules), *weights)

    def read_slices(self, scan: Scan, preprocessing: Preprocessing) -> list[RegionSlice]:
        """Return the scan's slices; for the lung region, only those that contain lung.

        Raises:
            UnreadableImageError: If the scan cannot be read, or no slice is left.
        """
        return self.select_slices(scan, read_slices(scan, preprocessing))

    def select_slices(self, scan: Scan, decoded: Slices) -> list[RegionSlice]:
        """Return ``read_slices`` for a scan that is ``decoded`` already."""
        images, indices, stack = decoded
        slices = dict(zip(indices.tolist(), images, strict=True))
        if not self.is_lungs:
            return [RegionSlice(*item) for item in slices.items()]
        if scan.mask is None:
            return self._segment_slices(scan, slices)
        with wrap_read_errors(scan.path):
            indices, read_foreground = open_foreground(scan.mask, stack, indices)
            masks = [read_foreground(index).astype(np.float32) for index in indices]
            check_aspect_ratio(masks[0], images[0].shape)
            if max(mask.mean() for mask in masks) < segmenter.MIN_LUNG_FRACTION:
                raise DecodeError(
                    f"its mask {scan.mask.name} covers under {segmenter.MIN_LUNG_FRACTION:.1%} of "
                    "the image; pass a mask of the lungs"
                )
        return [
            RegionSlice(
                index,
                slices[index],
                segmenter.resize_to_working_size(slices[index]),
                resize_image(mask, segmenter.WORKING_SIZE),
            )
            for index, mask in zip(indices.tolist(), masks, strict=True)
        ]

    @functools.cached_property
    def _device_variables(self) -> Variables:
        return jax.device_put(self.segmenter_variables)

    def _segment_slices(self, scan: Scan, images: dict[int, np.ndarray]) -> list[RegionSlice]:
        variables = self._device_variables

        def segment_slice(index: int) -> tuple[RegionSlice, float]:
            working_image = segmenter.resize_to_working_size(images[index])
            mask = segmenter.segment_working_image(variables, working_image)
            return RegionSlice(index, images[index], working_image, mask), float(mask.sum())

        slices, areas = zip(*map_items_in_threads(segment_slice, images), strict=True)
        if np.count_nonzero(areas) < MIN_LUNG_SLICE_FRACTION * len(areas):
            raise UnreadableImageError(scan.path, segmenter.NO_LUNGS)
        min_area = MIN_RELATIVE_LUNG_AREA * max(areas)
        return [item for item, area in zip(slices, areas, strict=True) if area >= min_area]


WHOLE_IMAGE = Region()
