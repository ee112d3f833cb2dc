"""Selection of the slices of a CT volume that can contain lung."""

import cv2
import numpy as np
from scipy import ndimage

from covidjax.imaging.readers.stack import Stack

TISSUE_THRESHOLD_HU = -400
MAX_LUNG_HEIGHT_MM = 300  # from apex to base
MARGIN_MM = 20
MIN_AIR_FRACTION = 0.02  # of a slice's area
MAX_SAMPLED_SLICES = 64
SAMPLED_SLICE_SIZE = 96


def find_chest_slices(stack: Stack) -> np.ndarray:
    """Return the indices of all slices that lungs of maximum height could reach.

    Consolidated lung contains no air, so aerated slices only anchor the range: it extends one lung
    height down from the highest aerated slice and one lung height up from the lowest. If no slice
    contains air, all are returned.
    """
    indices = np.arange(stack.slice_count)
    if stack.units != "hounsfield" or stack.get_z_position is None or stack.slice_count == 1:
        return indices
    sampled = subsample_indices(indices, MAX_SAMPLED_SLICES)
    air_fractions, sampled_z = np.transpose(
        [(_compute_air_fraction(stack.read_slice(i)), stack.get_z_position(i)) for i in sampled]
    )
    if air_fractions.max() < MIN_AIR_FRACTION:
        return indices
    aerated_z = sampled_z[air_fractions >= air_fractions.max() / 5]
    min_z = min(aerated_z.max() - MAX_LUNG_HEIGHT_MM, aerated_z.min() - MARGIN_MM)
    max_z = max(aerated_z.min() + MAX_LUNG_HEIGHT_MM, aerated_z.max() + MARGIN_MM)
    z_positions = np.interp(indices, sampled, sampled_z)
    return indices[(min_z <= z_positions) & (z_positions <= max_z)]


def subsample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most ``max_count`` evenly spaced entries, from the first to the last."""
    count = min(max_count, len(indices))
    return indices[np.linspace(0, len(indices) - 1, count).round().astype(int)]


def _compute_air_fraction(hounsfield: np.ndarray) -> float:
    """Return the fraction of a slice that is air inside the body, the largest tissue component."""
    size = (SAMPLED_SLICE_SIZE, SAMPLED_SLICE_SIZE)
    downsampled = cv2.resize(np.fmax(hounsfield, -1000), size, interpolation=cv2.INTER_AREA)
    components, component_count = ndimage.label(downsampled > TISSUE_THRESHOLD_HU)
    if not component_count:
        return 0.0
    body = components == 1 + np.bincount(components.ravel())[1:].argmax()
    return float((ndimage.binary_fill_holes(body) & ~body).mean())
