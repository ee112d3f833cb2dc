"""TIFF files. OpenCV and Pillow both misread deep ones that are planar or white-is-zero."""

import functools
import math
from pathlib import Path

import numpy as np
import tifffile

from covidjax.imaging.geometry import AxisTransform
from covidjax.imaging.readers.hounsfield import infer_units
from covidjax.imaging.readers.stack import (
    CORRUPT_IMAGE_REASON,
    LUMA_WEIGHTS,
    DecodeError,
    Stack,
    check_finite,
    check_size,
)


def open_stack(path: Path, is_mask: bool = False) -> Stack:
    """Open all full-size pages as slices. A mask's white-is-zero pages are not inverted."""
    with tifffile.TiffFile(path) as tiff:
        if not len(tiff.pages):
            raise DecodeError(CORRUPT_IMAGE_REASON)
        check_size(1, len(tiff.pages))
        first_page = tiff.series[0].keyframe
        series_length = math.prod(tiff.series[0].shape) // math.prod(first_page.shape)
        # ImageJ may describe many slices in one page, and appended pages each form a series.
        is_one_series = series_length >= len(tiff.pages)
        pages = [first_page] if is_one_series else _select_pages(tiff)
        slice_count = series_length if is_one_series else len(pages)
        page = pages[0]
        check_size(math.prod(page.shape) // page.samplesperpixel, slice_count)
        transforms = [_get_axis_transform(item) for item in pages]
        palettes = [item.colormap for item in pages]

    @functools.cache
    def read_pages() -> np.ndarray | list[np.ndarray]:
        with tifffile.TiffFile(path) as tiff:
            if is_one_series:
                return tiff.asarray(series=0).reshape(slice_count, *page.shape)
            return [tiff.pages[item.index].asarray() for item in pages]

    def read_slice(index: int) -> np.ndarray:
        page_index = 0 if is_one_series else index
        pixels = check_finite(read_pages()[index])
        gray = _convert_to_grayscale(pixels, pages[page_index], palettes[page_index], is_mask)
        return transforms[page_index].apply_to(gray)

    stack = Stack(
        slice_count,
        read_slice,
        f"TIFF {page.dtype} × {page.samplesperpixel}",
        is_negated=_is_white_zero(page),
    )
    if is_mask or stack.is_negated or page.bitspersample <= 8:
        return stack
    return infer_units(stack, is_likely_ct=slice_count > 1)


def _select_pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """Return the pages other than previews and transparency masks, if they form one volume."""
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    largest = max(pages, key=lambda page: page.imagelength * page.imagewidth)

    def is_preview(page: tifffile.TiffPage) -> bool:
        scale = page.imagewidth / largest.imagewidth
        return scale <= 0.5 and abs(page.imagelength - scale * largest.imagelength) <= 1

    pages = [page for page in pages if not is_preview(page)]
    formats = {
        f"{page.imagelength} × {page.imagewidth} {page.dtype}"
        + (" white-is-zero" if _is_white_zero(page) else "")
        for page in pages
    }
    if len(formats) > 1:
        raise DecodeError(
            f"its pages differ in size or pixel type, {sorted(formats)}; save them separately"
        )
    return pages


def _is_white_zero(page: tifffile.TiffPage) -> bool:
    return page.photometric == tifffile.PHOTOMETRIC.MINISWHITE


def _get_axis_transform(page: tifffile.TiffPage) -> AxisTransform:
    """Return the transposition and flips of the Orientation tag, which is from 1 to 8."""
    orientation = page.tags.valueof("Orientation", 1)
    flipped_axes = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    return AxisTransform((1, 0) if orientation > 4 else (0, 1), flipped_axes)


def _convert_to_grayscale(
    pixels: np.ndarray, page: tifffile.TiffPage, palette: np.ndarray | None, is_mask: bool
) -> np.ndarray:
    """Convert a page's array to (height, width) luma."""
    # "S" is tifffile's code for the channel axis.
    channels = np.moveaxis(pixels, page.axes.index("S"), 0) if "S" in page.axes else pixels[None]
    match tifffile.PHOTOMETRIC(page.photometric).name:
        case "YCBCR" if page.compression in (6, 7):  # JPEG, whose decoder returns RGB
            return np.tensordot(LUMA_WEIGHTS, channels[:3], 1)
        case "MINISBLACK" | "YCBCR":
            return channels[0]
        case "MINISWHITE":
            return channels[0] if is_mask else -channels[0].astype(np.float64)
        case "RGB":
            return np.tensordot(LUMA_WEIGHTS, channels[:3], 1)
        case "PALETTE" if palette is not None:
            return (LUMA_WEIGHTS @ palette)[channels[0].astype(np.intp)]
        case "SEPARATED":  # CMYK
            inverted = 1 - channels / (2**page.bitspersample - 1)
            return np.tensordot(LUMA_WEIGHTS, inverted[:3], 1) * inverted[3]
        case color_space:
            raise DecodeError(
                f"its color space {color_space} is not supported; save it as grayscale or RGB"
            )
