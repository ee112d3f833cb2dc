"""Synthetic images without lungs, from which the segmenter learns to return an empty mask."""

import cv2
import numpy as np
from numpy.random import Generator

from covidjax.segmentation.unet import IMAGE_SIZE
from experiments.segmentation.augmentation import CHARACTERS, draw_smooth_noise

SIZE = 2 * IMAGE_SIZE


def draw_negative(rng: Generator, radiograph: np.ndarray, lung_mask: np.ndarray) -> np.ndarray:
    """Return a float32 image in [0, 1] of a random kind. One kind is a crop of ``radiograph``."""
    kinds = ["shapes", "document", "limb", "abdomen", "crop", "noise"]
    match rng.choice(kinds, p=[0.22, 0.13, 0.2, 0.25, 0.13, 0.07]):
        case "shapes":
            image = _draw_shapes(rng)
        case "document":
            image = _draw_document(rng)
        case "limb":
            image = _draw_limb(rng)
        case "abdomen":
            image = _draw_abdominal_slice(rng)
        case "crop":
            image = _crop_outside_lungs(rng, radiograph, lung_mask)
        case _:
            amplitude = float(rng.choice([0, 0.05, 0.3]))
            image = rng.random() + amplitude * draw_smooth_noise(
                rng, 2 ** int(rng.integers(1, 9)), SIZE
            )
    return np.clip(image, 0, 1).astype(np.float32)


def _fill_ellipse(
    image: np.ndarray, center: np.ndarray, radii: np.ndarray, value: float, angle: float = 0
) -> None:
    """Paint an ellipse whose ``center`` and ``radii`` are (x, y) fractions of the image size."""
    cv2.ellipse(image, ((SIZE * center).tolist(), (2 * SIZE * radii).tolist(), angle), value, -1)


def _draw_shapes(rng: Generator) -> np.ndarray:
    """Overlapping shapes of all sizes: the dead leaves model of natural images."""
    image = np.full((SIZE, SIZE), rng.random(), np.float32)
    for radius in np.geomspace(0.5, 0.02, rng.integers(2, 60)):
        center, radii = rng.random(2), radius * rng.uniform(0.3, 1, 2)
        if rng.random() < 0.7:
            _fill_ellipse(image, center, radii, rng.random(), rng.uniform(0, 180))
        else:
            corners = (SIZE * np.array([center - radii, center + radii])).astype(int).tolist()
            cv2.rectangle(image, corners[0], corners[1], rng.random(), cv2.FILLED)
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 4))
    return blurred + rng.uniform(0, 0.12) * draw_smooth_noise(rng, int(rng.integers(4, 80)), SIZE)


def _draw_document(rng: Generator) -> np.ndarray:
    """Lines of text over panels, like a screenshot or a scanner's dose report."""
    background = int(rng.choice([0, 40, 230, 255]))
    pixels = np.full((SIZE, SIZE), background, np.uint8)
    for start, end in rng.integers(0, SIZE, (rng.integers(0, 5), 2, 2)).tolist():
        cv2.rectangle(pixels, start, end, int(rng.integers(256)), cv2.FILLED)
    line_height = int(rng.integers(8, 30))
    for row in range(line_height, SIZE, line_height):
        text = "".join(rng.choice(CHARACTERS, rng.integers(0, 50)))
        cv2.putText(pixels, text, (8, row), 0, line_height / 40, 255 - background, 1, cv2.LINE_AA)
    return pixels / 255


def _draw_limb(rng: Generator) -> np.ndarray:
    """Jointed bones inside soft tissue on a dark background, like a hand or knee radiograph."""
    tissue, bone = np.zeros((2, SIZE, SIZE), np.float32)
    digit_count = rng.choice([1, 2, 5])
    thickness = int(rng.uniform(30, 60) / digit_count)
    origin = SIZE * np.array([rng.uniform(0.35, 0.65), 1])
    for angle in rng.normal(0, 0.15) + 0.25 * (np.arange(digit_count) - (digit_count - 1) / 2):
        distances = SIZE * np.sort(np.append(rng.uniform(0.2, 1, 3), 0))
        joints = (origin + np.outer(distances, [np.sin(angle), -np.cos(angle)])).astype(int)
        cv2.line(tissue, joints[0].tolist(), joints[-1].tolist(), 1, int(2.5 * thickness))
        for start, end in zip(joints.tolist(), joints[1:].tolist(), strict=False):
            cv2.line(bone, start, end, rng.uniform(0.6, 1), thickness)
            cv2.circle(bone, end, thickness // 2 + 2, 1.1, cv2.FILLED)
    texture = 1 + 0.15 * draw_smooth_noise(rng, 40, SIZE)
    image = 0.35 * cv2.GaussianBlur(tissue, (0, 0), 4) + 0.45 * cv2.blur(bone, (3, 3)) * texture
    return np.rot90(image + rng.uniform(0, 0.25), int(rng.integers(4)))


def _draw_abdominal_slice(rng: Generator) -> np.ndarray:
    """An axial slice in a lung window: fat, organs, a vertebra and pockets of bowel gas."""
    air = rng.uniform(0, 0.25)
    image = np.full((SIZE, SIZE), air, np.float32)
    center = rng.normal(0.5, 0.02, 2)
    radii = rng.uniform(0.65, 1.1) * np.array([rng.uniform(0.38, 0.48), rng.uniform(0.28, 0.4)])
    _fill_ellipse(image, center, radii, 0.83)
    _fill_ellipse(image, center, 0.88 * radii, 0.93)
    _fill_ellipse(image, center, 0.8 * radii, 0.84)
    for _ in range(rng.integers(3, 12)):
        organ_center = center + radii * rng.uniform(-0.45, 0.45, 2)
        _fill_ellipse(image, organ_center, radii * rng.uniform(0.08, 0.4, 2), rng.uniform(0.9, 1))
    _fill_ellipse(image, center + radii * [0, 0.45], np.full(2, 0.05), 1)
    for _ in range(rng.integers(0, 7)):
        gas_center = center + radii * rng.uniform([-0.55, -0.6], [0.55, 0.1])
        gas_radii = radii * rng.uniform(0.02, 0.2, 2)
        _fill_ellipse(image, gas_center, gas_radii, air, rng.uniform(0, 180))
    return cv2.blur(image, (3, 3)) + 0.015 * draw_smooth_noise(rng, 100, SIZE)


def _crop_outside_lungs(rng: Generator, image: np.ndarray, lung_mask: np.ndarray) -> np.ndarray:
    """Return the upper abdomen below the lungs, or random shapes if too little of it is visible."""
    abdomen = image[np.flatnonzero(lung_mask.any(axis=1))[-1] :]
    if len(abdomen) < len(image) / 8:
        return _draw_shapes(rng)
    width = min(2 * len(abdomen), image.shape[1])
    left = rng.integers(image.shape[1] - width + 1)
    return cv2.resize(abdomen[:, left : left + width], (SIZE, SIZE))
