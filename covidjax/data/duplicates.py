"""Near-duplicate detection, which finds the same image after re-encoding or resizing."""

import dataclasses

import numpy as np
import pandas as pd
from scipy.fft import dct

from covidjax.core.threads import limit_blas_threads, map_items_in_threads
from covidjax.data.dataset import (
    ValidatedDataset,
    ValidatedScans,
    ValidatedT,
    label_connected_components,
)
from covidjax.data.thumbnails import read_thumbnails

FREQUENCY_COUNT = 16  # DCT coefficients along each axis
# Duplicates have a correlation of at least 1 − gap. The gap is this fraction of the median gap
# between distinct images, clipped to GAP_RANGE.
GAP_FRACTION = 0.12
GAP_RANGE = (0.002, 0.03)
DISTINCT_NEIGHBOR_RANK = 5  # nearer neighbors may be duplicates
REFERENCES_PER_RANK = 50
PRINCIPAL_COMPONENT_COUNT = 63
ROUNDING_MARGIN = 1e-5
SKETCH_WIDTH = 64  # a quarter of a descriptor, so no image can be reconstructed from it
CHUNK_SIZE = 1024
MAX_SIMILARITY_MATRIX_SIZE = 2**24
MAX_DISCRETE_FEATURE_COUNT = 20  # rows of so few integer features are often equal by chance


def assign_duplicate_groups(data: ValidatedT) -> ValidatedT:
    """Search for duplicates, unless they are known, so that folds keep them together."""
    if data.duplicate_group_ids is not None:
        return data
    return dataclasses.replace(data, duplicate_group_ids=_find_group_ids(data))


def _find_group_ids(data: ValidatedDataset) -> np.ndarray:
    if isinstance(data, ValidatedScans):
        return find_duplicate_groups(read_thumbnails(data).pixels)
    if has_equal_rows_by_chance(data):
        return np.arange(len(data))
    return pd.factorize(pd.Series(data.content_hashes))[0]


def has_equal_rows_by_chance(data: ValidatedDataset) -> bool:
    """Whether ``data`` is a table in which equal rows need not be the same sample."""
    if isinstance(data, ValidatedScans) or data.features.shape[1] > MAX_DISCRETE_FEATURE_COUNT:
        return False
    return bool((data.features == data.features.round()).all())


def find_duplicate_groups(thumbnails: np.ndarray) -> np.ndarray:
    """Return a group id for each of the (images, size, size) thumbnails.

    Images whose descriptors are highly correlated share a group.
    """
    unique_ids = pd.factorize(pd.Series([thumbnail.tobytes() for thumbnail in thumbnails]))[0]
    descriptors = compute_dct_descriptors(thumbnails[np.unique(unique_ids, return_index=True)[1]])
    pairs = _find_correlated_pairs(descriptors, _compute_min_correlation(descriptors))
    return label_connected_components(pairs, len(descriptors))[unique_ids]


def _find_correlated_pairs(vectors: np.ndarray, min_correlation: float) -> np.ndarray:
    """Return the (2, pairs) indices of all rows whose inner product is at least this large."""
    # By Cauchy-Schwarz, the norms of the trailing principal components bound their inner product.
    axes = np.linalg.eigh(vectors.T @ vectors)[1]
    trailing, leading = np.hsplit(vectors @ axes, [-PRINCIPAL_COMPONENT_COUNT])
    summaries = np.column_stack([leading, np.linalg.norm(trailing, axis=1)])

    def search_chunk(start: int) -> np.ndarray:
        pairs = []
        for other_start in range(start, len(vectors), CHUNK_SIZE):
            bounds = summaries[start:][:CHUNK_SIZE] @ summaries[other_start:][:CHUNK_SIZE].T
            rows = start + np.flatnonzero(bounds.max(axis=1) >= min_correlation - ROUNDING_MARGIN)
            products = vectors[rows] @ vectors[other_start:][:CHUNK_SIZE].T
            row_offsets, other_offsets = np.nonzero(products >= min_correlation)
            pairs.append([rows[row_offsets], other_start + other_offsets])
        return np.hstack(pairs)

    with limit_blas_threads():
        return np.hstack([*map_items_in_threads(search_chunk, range(0, len(vectors), CHUNK_SIZE))])


def compute_dct_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return (images, FREQUENCY_COUNT²) unit vectors of low-frequency DCT coefficients.

    Each coefficient is weighted by its frequency, because all chests share the lowest ones.
    """
    identity = np.eye(thumbnails.shape[1], dtype=np.float32)
    basis = dct(identity, axis=0, norm="ortho")[:FREQUENCY_COUNT]
    chunks = np.array_split(thumbnails, len(thumbnails) // CHUNK_SIZE + 1)
    spectra = np.concatenate([basis @ chunk @ basis.T for chunk in chunks])
    spectra *= np.hypot(*np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT), np.float32))
    return _normalize_rows(spectra.reshape(len(spectra), -1))


def compute_sketches(data: ValidatedScans) -> np.ndarray:
    """Return (scans, SKETCH_WIDTH) unit vectors: random projections of the DCT descriptors."""
    # Saved models contain sketches, and only NumPy's legacy generator guarantees stable draws.
    projection = np.random.RandomState(0).standard_normal((FREQUENCY_COUNT**2, SKETCH_WIDTH))
    descriptors = compute_dct_descriptors(read_thumbnails(data).pixels)
    return _normalize_rows(descriptors @ projection).astype(np.float32)


def match_sketches(sketches: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of the ``sketches`` that are duplicates of any of the ``references``."""
    chunk_count = len(sketches) * len(references) // MAX_SIMILARITY_MATRIX_SIZE + 1
    chunks = np.array_split(sketches, chunk_count)
    max_correlations = np.concatenate([(chunk @ references.T).max(axis=1) for chunk in chunks])
    # A match excludes a sample. Among few references, a farther neighbor would be too lenient.
    rank = min(len(references) // REFERENCES_PER_RANK + 1, DISTINCT_NEIGHBOR_RANK)
    return max_correlations >= _compute_min_correlation(references, rank)


def _compute_min_correlation(
    vectors: np.ndarray, neighbor_rank: int = DISTINCT_NEIGHBOR_RANK
) -> float:
    """Return the duplicate threshold, which is stricter where distinct images are similar."""
    sample = vectors[:: len(vectors) // CHUNK_SIZE + 1]
    rank = min(neighbor_rank + 1, len(sample))
    neighbor_correlations = np.sort(sample @ sample.T)[:, -rank]
    return 1 - float(np.clip(GAP_FRACTION * (1 - np.median(neighbor_correlations)), *GAP_RANGE))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)
