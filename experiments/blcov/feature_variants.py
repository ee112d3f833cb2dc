"""Variants of the radiomics features, as the paper states neither its bin width nor its wavelet."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from covidjax.backbones.radiomics import scale_images_to_gray_levels
from covidjax.data.dataset import FeatureTable, ScanDataset
from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.resizing import resize_image
from covidjax.imaging.scan import Scan
from covidjax.radiomics import compute_region_features, wavelet
from covidjax.runtime.parallel import map_items_with_progress
from experiments.blcov.protocol import ClassifierResult, Task, evaluate_classifier
from experiments.presentation import track_steps

IMAGE_SIZE = 512
MAX_INTENSITY_RANGE = 800  # of an image or sub-band; it sets the size of the texture matrices


class FeatureVariant(NamedTuple):
    """A wavelet transform from an image to its sub-bands, and the width of one gray level."""

    transform: Callable[[Array], list[Array]]
    bin_width: float


FEATURE_VARIANTS = {
    "bins of 5": FeatureVariant(wavelet.compute_sub_bands, 5.0),
    "decimated coif1": FeatureVariant(wavelet.compute_decimated_bands, 25.0),
    "decimated Haar": FeatureVariant(wavelet.compute_haar_bands, 25.0),
}
HEAD_VARIANTS = {"standardised, linear": "ccbls-paper", "ranks, tanh": "ccbls-ranks"}


def compare_variants(data: ScanDataset, task: Task[FeatureTable]) -> pd.DataFrame:
    """Return the accuracy of each pair of feature variant and head on the folds of ``task``.

    ``task.data`` holds the default features of the scans in ``data``.
    """
    tables = {"bins of 25, undecimated coif1": task.data}
    for name, variant in FEATURE_VARIANTS.items():
        extract_features = partial(_extract_scan_features, variant, data.preprocessing)
        features = np.array(list(map_items_with_progress(extract_features, data.scans, name)))
        tables[name] = task.data.convert_type(FeatureTable, features=features)
    results = {
        (feature_name, head_name): evaluate_classifier(
            task._replace(data=tables[feature_name]), head
        )
        for feature_name in track_steps(tables, "Feature variants")
        for head_name, head in HEAD_VARIANTS.items()
    }
    return _build_variant_table(results)


def _build_variant_table(results: dict[tuple[str, str], ClassifierResult]) -> pd.DataFrame:
    """Return a row per variant, and a last row for nested cross-validation.

    In the last row, each fold uses the variant with the best search score on its training rows.
    """
    is_correct = np.array(  # (variants, rows)
        [result.class_scores.argmax(axis=1) == result.labels for result in results.values()]
    )
    search_scores = np.array([result.search_scores for result in results.values()], float)
    best_variants = search_scores.argmax(axis=0)  # (folds,)
    fold_indices = next(iter(results.values())).fold_indices
    rows = [
        (*names, 100 * is_correct[index].mean(), (best_variants == index).sum())
        for index, names in enumerate(results)
    ]
    is_best_correct = is_correct[best_variants[fold_indices], np.arange(len(fold_indices))]
    rows.append(("chosen inside each fold", "", 100 * is_best_correct.mean(), len(best_variants)))
    columns = ["features", "scaling and nodes", "accuracy", "folds preferring it"]
    return pd.DataFrame(rows, columns=columns)


def _extract_scan_features(
    variant: FeatureVariant, preprocessing: Preprocessing, scan: Scan
) -> np.ndarray:
    """Return the radiomics features of the first slice of ``scan``."""
    image = resize_image(read_slices(scan, preprocessing).images[0], IMAGE_SIZE)
    return np.asarray(_compute_image_features(variant, image))


@partial(jax.jit, static_argnums=0)
def _compute_image_features(variant: FeatureVariant, image: Array) -> Array:
    """Return the features of a (height, width) ``image`` and of its sub-bands, as one vector."""
    image = scale_images_to_gray_levels(image, steps=1)
    gray_level_count = int(MAX_INTENSITY_RANGE / variant.bin_width)
    compute_features = partial(
        compute_region_features, bin_width=variant.bin_width, levels=gray_level_count
    )
    image_features = compute_features(image)
    sub_band_features = jax.lax.map(compute_features, jnp.stack(variant.transform(image)))
    return jnp.append(image_features, sub_band_features)
