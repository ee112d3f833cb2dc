"""Joint augmentation of an image and its lung mask, in OpenCV on the host.

The training sets are small, and mostly show children's X-rays and aerated lungs. The augmentation
supplies what they lack: consolidation, other fields of view and windows, frames and annotations.
"""

import cv2
import numpy as np
from numpy.random import Generator

from covidjax.segmentation.unet import IMAGE_SIZE

ImageAndMask = tuple[np.ndarray, np.ndarray]  # both float32 in [0, 1], of equal shape
CHARACTERS = list("ABCDELPR abcdefghimnorst 0123456789")


def augment_sample(
    rng: Generator, image: np.ndarray, mask: np.ndarray, is_ct: bool, may_crop: bool = True
) -> ImageAndMask:
    """Return a random variant of an image and its soft mask, of size ``IMAGE_SIZE``.

    Args:
        rng: The source of all random draws.
        image: Float32 in [0, 1], shape (height, width).
        mask: Float32 in [0, 1], of the same shape.
        is_ct: Whether to simulate opacities and windows as in CT, rather than as in an X-ray.
        may_crop: Whether the view may be cropped to the lungs.
    """
    image, mask = _resample_view(rng, image, mask, may_crop)
    if mask.any() and rng.random() < (0.5 if is_ct else 0.35):
        image = _add_opacities(rng, image, mask, is_ct)
    image = _perturb_intensity(rng, image, is_ct)
    if rng.random() < 0.35:
        image = draw_annotations(rng, image, int(rng.integers(1, 5)))
    if rng.random() < 0.25:
        image, mask = _add_frame(rng, image, mask)
    return image, mask


def draw_smooth_noise(rng: Generator, grid_size: int, size: int = IMAGE_SIZE) -> np.ndarray:
    """Return (size, size) noise of about unit variance, interpolated from a coarse grid."""
    grid = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)


def draw_annotations(rng: Generator, image: np.ndarray, count: int) -> np.ndarray:
    """Draw ``count`` captions, arrows, tubes or marker boxes over ``image``."""
    pixels = np.rint(255 * image).astype(np.uint8)
    for kind in rng.choice(["text", "arrow", "tube", "box"], count):
        start = rng.integers(0, IMAGE_SIZE, 2)
        end = start + rng.integers(-14, 15, 2)
        color = int(rng.choice([0, 255, int(rng.integers(256))]))
        if kind == "text":
            text = "".join(rng.choice(CHARACTERS, rng.integers(1, 10)))
            font_scale = rng.uniform(0.15, 0.5)
            cv2.putText(pixels, text, start.tolist(), 0, font_scale, color, 1, cv2.LINE_AA)
        elif kind == "arrow":
            cv2.arrowedLine(pixels, start.tolist(), end.tolist(), color, 1, cv2.LINE_AA, 0, 0.4)
        elif kind == "box":
            cv2.rectangle(pixels, start.tolist(), end.tolist(), color, cv2.FILLED)
        else:
            points = start + rng.normal(0, 3, (12, 2)).cumsum(axis=0).cumsum(axis=0)
            tube = cv2.polylines(pixels.copy(), [points.astype(np.int32)], False, 255, 1, 16)
            pixels = cv2.addWeighted(pixels, 0.5, tube, 0.5, 0)
    return pixels.astype(np.float32) / 255


def _resample_view(
    rng: Generator, image: np.ndarray, mask: np.ndarray, may_crop: bool = True
) -> ImageAndMask:
    """Crop or pad, rotate, mirror and elastically deform."""
    height, width = image.shape
    start, extent = np.zeros(2), np.array([width, height], float)
    margins = rng.uniform(-0.08, 0.1, (2, 2))
    if may_crop and mask.any() and rng.random() < 0.55:  # around the lungs, tight or wide
        left, top, box_width, box_height = cv2.boundingRect((mask > 0.5).astype(np.uint8))
        start, extent = np.array([left, top]), np.maximum([box_width, box_height], width / 3)
        margins = rng.uniform(-0.04, rng.uniform(0.05, 0.55), (2, 2))
    center = start + extent * (1 + margins[1] - margins[0]) / 2
    extent = extent * (1 + margins.sum(axis=0))

    size = 3 * IMAGE_SIZE // 2  # larger than the result, against aliasing
    coordinates = np.linspace(-0.5, 0.5, size, dtype=np.float32)
    x, y = np.meshgrid(coordinates * (-1 if rng.random() < 0.25 else 1), coordinates)
    deformation = rng.uniform(0, 0.025)
    x += deformation * draw_smooth_noise(rng, 4, size)
    y += deformation * draw_smooth_noise(rng, 4, size)
    angle = rng.normal(0, 0.2 if rng.random() < 0.15 else 0.06)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    columns = float(center[0]) + float(extent[0]) * (cos * x - sin * y)
    rows = float(center[1]) + float(extent[1]) * (sin * x + cos * y)

    border = cv2.BORDER_REPLICATE if rng.random() < 0.4 else cv2.BORDER_CONSTANT
    image = cv2.remap(image, columns, rows, cv2.INTER_LINEAR, None, border, _draw_fill_value(rng))
    mask = cv2.remap(mask, columns, rows, cv2.INTER_LINEAR)
    shape = (IMAGE_SIZE, IMAGE_SIZE)
    return (
        cv2.resize(image, shape, interpolation=cv2.INTER_AREA),
        cv2.resize(mask, shape, interpolation=cv2.INTER_AREA),
    )


def _add_opacities(rng: Generator, image: np.ndarray, mask: np.ndarray, is_ct: bool) -> np.ndarray:
    """Blend patches of lung toward soft tissue, from ground glass to full consolidation."""
    is_chest_wall = (cv2.dilate(mask, np.ones((7, 7), np.uint8)) > 0.5) & (mask < 0.1)
    if not is_chest_wall.any():
        return image
    tissue_level = float(np.median(image[is_chest_wall])) * rng.uniform(0.92, 1.08)
    field = draw_smooth_noise(rng, int(rng.integers(3, 9))) + 0.3 * draw_smooth_noise(rng, 24)
    # COVID-19 opacities lie mostly at the pleura, and toward the back or the lung bases.
    field += rng.uniform(0, 2.5) * (0.75 - cv2.blur(mask, (21, 21)))
    field += rng.uniform(0, 1.5) * np.linspace(-1, 1, IMAGE_SIZE, dtype=np.float32)[:, None]
    sharpness = rng.uniform(1, 6) if is_ct else rng.uniform(0.5, 2)
    opacity = np.clip(sharpness * (field - rng.uniform(-0.4, 1)), 0, 1)
    opacity *= min(rng.uniform(0.3, 1.3), 1) if is_ct else rng.uniform(0.3, 0.95)
    if is_ct:
        opacity *= 1 - rng.random() * np.clip(draw_smooth_noise(rng, 64) - 1.3, 0, 1)  # bronchi
        return image + opacity * mask * np.maximum(tissue_level - image, 0)
    # A radiograph is a projection, so the ribs stay visible through an opacity.
    deficit = np.maximum(tissue_level - cv2.blur(image, (5, 5)), 0)
    return image + opacity * cv2.blur(mask, (3, 3)) * deficit


def _perturb_intensity(rng: Generator, image: np.ndarray, is_ct: bool) -> np.ndarray:
    """Change the window, gamma, local contrast, resolution and noise."""
    if rng.random() < 0.5:
        # A high lower bound turns the lungs of a CT slice black, like a mediastinal window.
        low = rng.uniform(-0.1, 0.55 if is_ct and rng.random() < 0.3 else 0.2)
        image = (image - low) / (rng.uniform(0.8, 1.15) - low)
    image = np.clip(image, 0, 1) ** float(np.exp(rng.normal(0, 0.3)))
    if not is_ct and rng.random() < 0.4:
        image += rng.uniform(0, 0.08) * draw_smooth_noise(rng, 3)
    if rng.random() < 0.3:
        window = int(rng.choice([3, 9, 31]))
        image += rng.uniform(-0.5, 1.2) * (image - cv2.blur(image, (window, window)))
    if rng.random() < 0.12:
        size = int(rng.integers(40, 110))
        small = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
        image = cv2.resize(small, image.shape)
    if rng.random() < 0.25:
        image += rng.uniform(0, 0.03) * rng.standard_normal(image.shape, np.float32)
    return np.clip(image, 0, 1)


def _add_frame(rng: Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Paint a border, side bars or a footer. Lung under the paint leaves the mask."""
    widths = rng.integers(1, 13) * (rng.random(4) < 0.7)
    top, bottom, left, right = widths
    is_frame = np.ones(image.shape, bool)
    is_frame[top : IMAGE_SIZE - bottom, left : IMAGE_SIZE - right] = False
    return np.where(is_frame, _draw_fill_value(rng), image), np.where(is_frame, 0, mask)


def _draw_fill_value(rng: Generator) -> float:
    return float(rng.choice([0, 1, rng.random()], p=[0.55, 0.25, 0.2]))
