"""The features of a dataset's slices, and their binary encoding in the cache."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

OOD_THUMBNAIL_SIZE = 8


class SliceFeatures(NamedTuple):
    """One row per slice, ordered by scan. An X-ray or a row of a feature table is one slice.

    Attributes:
        features: Shape (slices, feature_count).
        thumbnails: Flattened thumbnails for out-of-distribution detection, shape (slices, pixels).
        scan_indices: The dataset row that each slice belongs to, shape (slices,).
        slice_indices: Each slice's index in its volume, shape (slices,).
    """

    features: np.ndarray
    thumbnails: np.ndarray
    scan_indices: np.ndarray
    slice_indices: np.ndarray

    @classmethod
    def from_matrix(cls, features: np.ndarray) -> "SliceFeatures":
        """Wrap the (rows, feature_count) matrix of a feature table. Its thumbnails are zero."""
        zeros = np.zeros(len(features), int)
        return cls(features, zeros[:, None], np.arange(len(features)), zeros)


def encode_scan(slice_indices: np.ndarray, thumbnails: np.ndarray, features: np.ndarray) -> bytes:
    """Encode one scan's slices as float32: their count, then one row per slice."""
    table = np.column_stack([slice_indices, thumbnails, features])
    return np.insert(table.ravel(), 0, len(table)).astype(np.float32).tobytes()


def decode_scans(encoded_scans: Mapping[int, bytes]) -> SliceFeatures:
    """Decode and concatenate results of ``encode_scan``, given by dataset row."""
    arrays = (np.frombuffer(content, np.float32) for content in encoded_scans.values())
    tables = [values[1:].reshape(int(values[0]), -1) for values in arrays]
    table = np.concatenate(tables) if tables else np.empty((0, 1), np.float32)
    scan_indices = np.repeat(list(encoded_scans), list(map(len, tables))).astype(int)
    slice_indices, thumbnails, features = np.hsplit(table, [1, 1 + OOD_THUMBNAIL_SIZE**2])
    return SliceFeatures(features, thumbnails, scan_indices, slice_indices[:, 0].astype(int))
