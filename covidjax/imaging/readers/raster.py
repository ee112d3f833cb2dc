"""PNG, JPEG, TIFF, BMP and WebP files. The format is detected from the content, not the name."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from covidjax.imaging.readers import tiff
from covidjax.imaging.readers.stack import (
    CORRUPT_IMAGE_REASON,
    MAX_PIXELS,
    DecodeError,
    Stack,
    check_size,
)

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_stack(path: Path, is_mask: bool = False) -> Stack:
    """Open an image or a TIFF's pages, converting color to luma and applying any rotation."""
    with path.open("rb") as file:
        is_tiff = file.read(4) in TIFF_SIGNATURES
    if is_tiff:
        return tiff.open_stack(path, is_mask)
    with _open_header(path) as image:
        # Luma would round a dark label color to zero.
        keeps_color = is_mask and image.format in ("PNG", "BMP")
        return Stack(1, lambda _: _decode_image(path, keeps_color), f"{image.format} {image.mode}")


def verify_file_without_decoding(path: Path) -> bool:
    """Verify a PNG or JPEG file without fully decoding it. Return False for other formats."""
    try:
        with _open_header(path, ("PNG", "JPEG")) as image:
            if image.format == "PNG":
                image.verify()
            else:
                image.draft("L", (1, 1))
                image.load()
    except DecodeError:
        return False
    return True


def _open_header(
    path: Path, formats: tuple[str, ...] = ("PNG", "JPEG", "BMP", "WEBP")
) -> Image.Image:
    try:
        image = Image.open(path, formats=formats)
    except UnidentifiedImageError:
        raise DecodeError(
            "not a PNG, JPEG, TIFF, BMP, WebP, DICOM, NIfTI, Analyze, NRRD, MetaImage or .npy image"
        ) from None
    except Image.DecompressionBombError:
        raise DecodeError(f"it has too many pixels; the limit is {MAX_PIXELS:,}") from None
    try:
        check_size(image.width * image.height)
    except DecodeError:
        image.close()
        raise
    return image


def _decode_image(path: Path, keeps_color: bool) -> np.ndarray:
    """Return the luma or, if ``keeps_color``, the maximum of the color channels."""
    # Pillow would truncate 16-bit color to 8 bits, and is slower.
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_ANYCOLOR if keeps_color else 0)
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise DecodeError(CORRUPT_IMAGE_REASON)
    return pixels.max(axis=2) if pixels.ndim == 3 else pixels
