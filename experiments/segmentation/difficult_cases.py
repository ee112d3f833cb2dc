"""Simulation of views and disease that hospitals' data has, and the training data lacks."""

import cv2
import numpy as np
from numpy.random import Generator

from experiments.segmentation.augmentation import ImageAndMask, draw_smooth_noise
from experiments.segmentation.ct_levels import shrink_lungs


def simulate_difficult_case(
    rng: Generator, image: np.ndarray, mask: np.ndarray, is_ct: bool
) -> ImageAndMask:
    """Return an image and its ``mask`` with dense consolidation, an unusual view, or both."""
    if mask.sum() < 0.005 * mask.size:
        return image, mask
    if is_ct or rng.random() < 0.4:
        image = _consolidate_one_side(rng, image, mask, is_ct)
    if rng.random() < 0.5:  # a bright exposure or window, which saturates the soft tissue
        image = np.clip(image * rng.uniform(1, 1.3), 0, 1) ** float(rng.uniform(0.4, 1))
    if not is_ct and rng.random() < 0.5:  # a large patient, or an expiratory view
        image, mask = _pad_view(image, mask, rng.uniform(0.05, 0.3, 4), cv2.BORDER_REPLICATE)
        image, mask = shrink_lungs(image, mask, rng.uniform(0.6, 0.95))
    if rng.random() < 0.4:  # collimation, or an off-center image on a larger canvas
        margins = rng.uniform(0, 0.6, 4) * (rng.random(4) < 0.6)
        image, mask = _pad_view(image, mask, margins, cv2.BORDER_CONSTANT)
    elif not is_ct and rng.random() < 0.3:  # one lung partly outside the field of view
        cut = int(image.shape[1] * rng.uniform(0.15, 0.35))
        columns = slice(cut, None) if rng.random() < 0.5 else slice(-cut)
        image, mask = image[:, columns].copy(), mask[:, columns].copy()
    return image, mask


def _consolidate_one_side(
    rng: Generator, image: np.ndarray, mask: np.ndarray, is_ct: bool
) -> np.ndarray:
    """Fill most of one lung with soft tissue, in which some air remains."""
    is_chest_wall = (cv2.dilate(mask, np.ones((13, 13), np.uint8)) > 0.5) & (mask < 0.1)
    if not is_chest_wall.any():
        return image

    def draw_noise(grid_size: int) -> np.ndarray:
        return cv2.resize(draw_smooth_noise(rng, grid_size), image.shape[::-1])

    left, _, width, _ = cv2.boundingRect(mask.astype(np.uint8))
    offsets = (np.arange(image.shape[1]) - left) / width - 0.5
    side = np.clip(rng.choice([-30, 30]) * offsets, 0, 1).astype(np.float32)
    opacity = side * np.clip(draw_noise(5) + rng.uniform(0.5, 2), 0, 1) * rng.uniform(0.7, 1)
    tissue_level = float(np.quantile(image[is_chest_wall], 0.6))
    if is_ct:
        opacity *= 1 - rng.uniform(0.2, 0.8) * np.clip(draw_noise(90) - rng.uniform(0, 1), 0, 1)
    deficit = np.maximum(tissue_level - (image if is_ct else cv2.blur(image, (9, 9))), 0)
    return image + opacity * cv2.blur(mask, (3, 3) if is_ct else (7, 7)) * deficit


def _pad_view(
    image: np.ndarray, mask: np.ndarray, margins: np.ndarray, border: int
) -> ImageAndMask:
    """Add the top, bottom, left and right ``margins``, which are fractions of the height."""
    top, bottom, left, right = (margins * len(image)).astype(int).tolist()
    return (
        cv2.copyMakeBorder(image, top, bottom, left, right, border),
        cv2.copyMakeBorder(mask, top, bottom, left, right, cv2.BORDER_CONSTANT),
    )
