"""Resizing of images to a backbone's square input."""

import cv2
import numpy as np


def resize_image(image: np.ndarray, size: int, is_bicubic: bool = False) -> np.ndarray:
    """Resize a (height, width) image to (size, size), without preserving its aspect ratio.

    Downsampling averages over areas. Upsampling is bilinear, or bicubic if ``is_bicubic``.
    """
    if min(image.shape) >= size:
        return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
    if is_bicubic:
        downsampled_size = [min(side, size) for side in image.shape[::-1]]
        image = cv2.resize(image, downsampled_size, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_CUBIC if is_bicubic else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=interpolation)
