"""Synthetic chest X-rays and CT slices, with ground-glass lesions at known locations.

They exercise the software and mean nothing clinically. A patient keeps one anatomy and one set of
lesions, while pose, exposure and noise change between images, so a split by image leaks as it
does on real data. Some lesions are faint, and patients of both classes may have a dense nodule.
"""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from covidjax.errors import InputError, get_registry_entry
from covidjax.storage.atomic_write import write_csv, write_directory_atomically

SPLIT_CYCLE = ["train"] * 3 + ["test"] + ["train"] * 3 + ["test", "val", "train"]


class Phantom(NamedTuple):
    """An image in [0, 1], each lesion's (row, column, radius) in pixels, and a boolean mask."""

    image: np.ndarray
    lesions: np.ndarray
    lung_mask: np.ndarray


def _draw_ellipse(x: np.ndarray, y: np.ndarray, *shape: float, edge: float = 0.05) -> np.ndarray:
    """Return 1 inside and 0 outside the (center x, center y, radius x, radius y) shape."""
    center_x, center_y, radius_x, radius_y = map(float, shape)  # np.float64 would widen the result
    distance = np.sqrt(((x - center_x) / radius_x) ** 2 + ((y - center_y) / radius_y) ** 2)
    return (1 + np.tanh((1 - distance) / edge)) / 2


def _draw_texture(
    x: np.ndarray, y: np.ndarray, rng: np.random.Generator, grid_size: int
) -> np.ndarray:
    """Return smooth noise that moves with the body."""
    grid = rng.standard_normal((grid_size, grid_size), np.float32)
    columns, rows = ((axis + 1) * grid_size / 2 for axis in (x, y))
    return cv2.remap(grid, columns, rows, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def _draw_xray(
    x: np.ndarray, y: np.ndarray, anatomy_rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    width, length, heart, ribs = anatomy_rng.uniform(0.9, 1.1, 4).tolist()
    lungs = _draw_ellipse(abs(x), y, 0.4, 0.02, 0.31 * width, 0.68 * length, edge=0.08)
    lungs *= 1 - _draw_ellipse(x, y, 0.1, 0.33, 0.3 * heart, 0.3, edge=0.15)
    lungs *= 1 - _draw_ellipse(abs(x), y, 0.38, 0.92, 0.45, 0.36, edge=0.1)
    body = _draw_ellipse(x, y, 0, 0.35, 0.92, 1.35)
    bones = 0.07 * abs(np.cos(13 * ribs * (y - 0.45 * x**2))) ** 6
    bones *= _draw_ellipse(x, y, 0, 0, 0.8, 0.85)
    spine = 0.2 * np.exp(-((x / 0.09) ** 2))
    vessels = abs(_draw_texture(x, y, anatomy_rng, 40)) * 0.1 * np.exp(-((x / 0.5) ** 2))
    return body * (0.62 + bones + spine) + lungs * (vessels - 0.42), lungs


def _draw_ct(
    x: np.ndarray, y: np.ndarray, anatomy_rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    width, length, heart = anatomy_rng.uniform(0.9, 1.1, 3).tolist()
    lungs = _draw_ellipse(abs(x), y, 0.4, 0.02, 0.33 * width, 0.52 * length, edge=0.03)
    lungs *= 1 - _draw_ellipse(x, y, 0.08, -0.2, 0.28 * heart, 0.27, edge=0.04)
    body = _draw_ellipse(x, y, 0, 0, 0.94, 0.76, edge=0.02)
    spine = 0.25 * _draw_ellipse(x, y, 0, 0.42, 0.1, 0.11)
    vessels = 0.35 * np.maximum(_draw_texture(x, y, anatomy_rng, 60) - 1.1, 0)
    return body * (0.72 + spine) + lungs * (vessels - 0.6), lungs


ANATOMY_RENDERERS = {"xray": _draw_xray, "ct": _draw_ct}


def make_phantom(
    seed: int, patient: int, visit: int, is_diseased: bool, modality: str = "xray", size: int = 128
) -> Phantom:
    """Draw one image of one patient, deterministically.

    Args:
        seed: The seed of the whole dataset.
        patient: The patient's index, which decides anatomy and lesions.
        visit: The image's index, which decides pose, exposure and noise.
        is_diseased: Whether to add lesions.
        modality: "xray" or "ct".
        size: The height and width, in pixels.
    """
    draw_anatomy = get_registry_entry(ANATOMY_RENDERERS, modality, "modality")
    anatomy_rng = np.random.default_rng([seed, patient])
    scan_rng = np.random.default_rng([seed, patient, visit + 1])
    angle = scan_rng.normal(0, 0.04)
    zoom = scan_rng.uniform(0.95, 1.1)
    shift = scan_rng.normal(0, 0.03, 2)
    pose = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, size)] * 2), axis=-1)
    x, y = np.moveaxis(grid @ pose.T + shift, -1, 0).astype(np.float32, order="C")
    image, lungs = draw_anatomy(x, y, anatomy_rng)

    def sample_location() -> np.ndarray:  # peripheral, as in COVID-19
        side = anatomy_rng.choice([-1, 1])
        return np.array([side * anatomy_rng.uniform(0.44, 0.58), anatomy_rng.uniform(-0.25, 0.28)])

    if anatomy_rng.random() < 0.4:
        image += 0.25 * lungs * _draw_ellipse(x, y, *sample_location(), 0.04, 0.04, edge=0.2)
    mottle = 1 + 0.25 * _draw_texture(x, y, anatomy_rng, 30)
    severity = anatomy_rng.uniform(0.02, 0.2)
    lesions = []
    for _ in range(anatomy_rng.integers(1, 4) if is_diseased else 0):
        center = sample_location()
        radius = anatomy_rng.uniform(0.1, 0.18)
        image += severity * lungs * mottle * _draw_ellipse(x, y, *center, radius, radius, edge=0.4)
        column, row = (np.linalg.solve(pose, center - shift) + 1) * (size - 1) / 2
        lesions.append((row, column, radius / zoom * (size - 1) / 2))
    exposed_image = np.clip(image, 0, 1) ** scan_rng.uniform(0.8, 1.25)
    noisy_image = exposed_image + scan_rng.normal(0, scan_rng.uniform(0.005, 0.025), image.shape)
    return Phantom(
        np.clip(noisy_image, 0, 1).astype(np.float32), np.reshape(lesions, (-1, 3)), lungs > 0.5
    )


def write_phantoms(
    folder: str | Path, patients: int = 300, modality: str = "xray", size: int = 128, seed: int = 0
) -> Path:
    """Write two to four PNGs per patient, half of the patients diseased.

    Args:
        folder: The output directory.
        patients: The number of patients.
        modality: "xray" or "ct".
        size: The height and width of each image, in pixels.
        seed: The seed of all random draws.

    Returns:
        The path of the manifest. It has a 70 / 10 / 20 split by patient, and lists each image's
        ``lesions`` as [row, column, radius].
    """
    if patients < 1:
        raise InputError(f"patients must be at least 1, got {patients}.")
    if size < 16:
        raise InputError(f"size must be at least 16 pixels, got {size}.")
    rows = []
    visit_counts = np.random.default_rng(seed).integers(2, 5, patients)
    with write_directory_atomically(folder, "set of phantoms") as staging:
        for patient, visit_count in enumerate(visit_counts):
            label = ("normal", "COVID")[patient % 2]
            (staging / label).mkdir(exist_ok=True)
            for visit in range(visit_count):
                phantom = make_phantom(seed, patient, visit, label == "COVID", modality, size)
                path = f"{label}/phantom{patient:04}-{visit}.png"
                pixels = np.round(255 * phantom.image).astype(np.uint8)
                (staging / path).write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
                split = SPLIT_CYCLE[patient // 2 % len(SPLIT_CYCLE)]
                lesions = json.dumps(phantom.lesions.round(1).tolist())
                rows.append((path, label, f"phantom{patient:04}", split, lesions))
        table = pd.DataFrame(rows, columns=["path", "label", "patient", "split", "lesions"])
        write_csv(table.assign(source="synthetic", modality=modality), staging / "manifest.csv")
    return Path(folder) / "manifest.csv"
