"""Rendering of heat maps over their images."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset
from covidjax.inference.model import Model
from covidjax.report.formatting import sanitize_file_name
from covidjax.runtime.parallel import map_items_with_progress

MAX_SIZE = 1024  # pixels, of the longer side
MAX_OPACITY = 0.6
OUTLINE_COLOR = (230, 200, 0)  # cyan in BGR, which the color map does not contain


def render_overlay(
    image: np.ndarray,
    heat: np.ndarray,
    max_size: int = MAX_SIZE,
    lung_mask: np.ndarray | None = None,
) -> np.ndarray:
    """Color a grayscale image where ``heat`` is positive, and outline any boolean ``lung_mask``.

    Returns:
        A uint8 BGR image with the aspect ratio of ``image`` and no side longer than ``max_size``.
    """
    scale = min(max_size / max(image.shape), 1)
    size = [max(round(side * scale), 1) for side in image.shape[::-1]]
    gray = 255 * cv2.resize(image, size, interpolation=cv2.INTER_AREA)[..., None]
    heat = np.maximum(cv2.resize(heat.astype(np.float32), size, interpolation=cv2.INTER_CUBIC), 0)
    heat /= heat.max() or 1
    color = cv2.applyColorMap((100 + 155 * heat).astype(np.uint8), cv2.COLORMAP_INFERNO)
    opacity = MAX_OPACITY * heat[..., None]
    pixels = np.rint((1 - opacity) * gray + opacity * color).astype(np.uint8)
    if lung_mask is not None:
        mask = cv2.resize(lung_mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(pixels, contours, -1, OUTLINE_COLOR, 1 + max(size) // 600, cv2.LINE_AA)
    return pixels


def write_heatmaps(
    model: Model, data: Dataset, table: pd.DataFrame, directory: Path, label: str | None = None
) -> list[str]:
    """Write a PNG overlay for each readable scan, and one for each of MDA-BN's level maps.

    Args:
        model: The model that made the predictions.
        data: Its inputs.
        table: The result of ``model.predict(data)``.
        directory: An existing output directory.
        label: The class to explain; None for each scan's predicted class.

    Returns:
        The name of each scan's main file; "" for an unreadable scan.
    """

    def write_scan_heatmaps(row: int) -> str:
        if table["error"][row]:
            return ""
        heatmap = model.heatmap(data.subset(np.array([row])), label or table["prediction"][row])
        stem = f"{row + 1:04}-{sanitize_file_name(Path(table['path'][row]).stem)}"
        main_name = f"{stem}-{sanitize_file_name(heatmap.label)}.png"
        level_maps = {f"{stem}.{name}.png": heat for name, heat in heatmap.levels.items()}
        for name, heat in ({main_name: heatmap.heat} | level_maps).items():
            pixels = render_overlay(heatmap.image, heat, lung_mask=heatmap.lung_mask)
            _, content = cv2.imencode(".png", pixels)
            (directory / name).write_bytes(content.tobytes())
        return main_name

    return list(
        map_items_with_progress(
            write_scan_heatmaps, range(len(table)), "Drawing heat maps", data.has_volumes
        )
    )
