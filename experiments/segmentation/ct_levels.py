"""Simulation of CT slices at the lung apex and base, which the training data lacks."""

import cv2
import numpy as np
from numpy.random import Generator

from experiments.segmentation.augmentation import ImageAndMask, draw_smooth_noise


def simulate_level(rng: Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Turn a square mid-chest slice and its ``mask`` into one near either end of the lungs."""
    simulate = _simulate_apex if rng.random() < 0.45 else _simulate_base
    return simulate(rng, image, mask)


def shrink_lungs(image: np.ndarray, mask: np.ndarray, scale: float) -> ImageAndMask:
    """Scale the rib cage by ``scale``, inside a body of constant size."""
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    center_x, center_y = left + width / 2, top + height / 2
    y, x = np.indices(image.shape, np.float32)
    radius = np.hypot((x - center_x) / (width / 2), (y - center_y) / (height / 2)) + 1e-6
    # The lungs lie within a source radius of about 1.1, and the chest wall is stretched over it.
    source_radius = np.interp(radius, [0, 1.1 * scale, 1.4, 9], [0, 1.1, 1.4, 9])
    ratio = (source_radius / radius).astype(np.float32)
    columns, rows = center_x + (x - center_x) * ratio, center_y + (y - center_y) * ratio
    image, mask = (cv2.remap(array, columns, rows, cv2.INTER_LINEAR) for array in (image, mask))
    return image, mask


def _simulate_apex(rng: Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Shrink the lungs, and add the trachea."""
    size = len(image)
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    center_x, center_y = left + width / 2, top + height / 2
    scale = rng.uniform(0.35, 0.7)
    air_level = float(np.quantile(image[mask > 0], 0.1))
    image, mask = shrink_lungs(image, mask, scale)
    trachea = (int(center_x), int(center_y - scale * height * rng.uniform(0.1, 0.4)))
    trachea_radius = int(size * rng.uniform(0.012, 0.025))
    cv2.circle(image, trachea, trachea_radius, air_level, cv2.FILLED)
    cv2.circle(mask, trachea, trachea_radius, 0, cv2.FILLED)
    return image, mask


def _simulate_base(rng: Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Cover the lungs from the front with the diaphragm's domes, leaving at most a crescent."""
    size = len(image)
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    y, x = np.indices(image.shape, np.float32)
    depth = rng.uniform(0.4, 1.3)
    domes = np.zeros(image.shape, np.float32)
    for side in (0.3, 0.7):
        extent = depth * rng.uniform(0.8, 1.15)
        offset_x = (x - left - side * width) / (0.3 * width * extent)
        offset_y = (y - top - 0.36 * height) / (0.52 * height * extent)
        distance = np.hypot(offset_x, offset_y) + 0.04 * draw_smooth_noise(rng, 5, size)
        domes = np.maximum(domes, np.clip(0.5 + 20 * (1 - distance), 0, 1))
    rib_cage = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((size // 5, size // 5), np.uint8))
    domes *= cv2.blur(cv2.dilate(rib_cage, np.ones((7, 7), np.uint8)), (3, 3))

    is_mediastinum = (rib_cage > 0) & (mask == 0)
    tissue_level = float(np.median(image[is_mediastinum])) if is_mediastinum.any() else 0.9
    fat = np.clip(3 * draw_smooth_noise(rng, int(rng.integers(6, 24)), size) - 1.5, 0, 1)
    organs = tissue_level * (1 - rng.uniform(0, 0.12) * fat).astype(np.float32)
    air_level = float(np.quantile(image[mask > 0], 0.05))
    for _ in range(rng.integers(0, 4)):  # gas in the stomach and the colon
        center = left + width * rng.uniform(0.25, 0.85), top + height * rng.uniform(0.1, 0.45)
        axes = width * rng.uniform(0.03, 0.22), height * rng.uniform(0.03, 0.16)
        cv2.ellipse(organs, (center, axes, rng.normal(0, 20)), air_level, cv2.FILLED)
    return image + domes * (organs - image), mask * (1 - domes)
