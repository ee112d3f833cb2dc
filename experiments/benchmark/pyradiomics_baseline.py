"""Compute and time features with pyradiomics. It runs in a separate environment without covidjax.

    python pyradiomics_baseline.py IMAGES.npz OUT.npz

The input holds ``images`` and ``masks``; the output ``names``, ``values`` and ``seconds``.
"""

import logging
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import SimpleITK
from radiomics import firstorder, glcm, gldm, imageoperations

EXTRACTOR_TYPES = {
    "firstorder": firstorder.RadiomicsFirstOrder,
    "glcm": glcm.RadiomicsGLCM,
    "gldm": gldm.RadiomicsGLDM,
}
EXCLUDED_FEATURES = ("MCC", "SumAverage")  # BLCov does not use them


def compute_features(pixels: np.ndarray, mask_pixels: np.ndarray) -> dict[str, float]:
    """Return the features of one (height, width) image and its wavelet bands, by name."""
    logging.getLogger("radiomics").setLevel(logging.ERROR)
    image = SimpleITK.GetImageFromArray(pixels.astype(np.float64))
    mask = SimpleITK.GetImageFromArray(mask_pixels.astype(np.uint8))
    bands = [(image, "original", None), *imageoperations.getWaveletImage(image, mask)]
    features: dict[str, float] = {}
    for band, band_name, _ in bands:
        for family, extractor_type in EXTRACTOR_TYPES.items():
            extractor = extractor_type(band, mask)
            for feature_name, is_deprecated in extractor.getFeatureNames().items():
                if not is_deprecated and feature_name not in EXCLUDED_FEATURES:
                    extractor.enableFeatureByName(feature_name)
            for feature_name, value in extractor.execute().items():
                features[f"{band_name}_{family}_{feature_name}"] = float(value)
    return features


if __name__ == "__main__":
    with np.load(sys.argv[1]) as archive:
        images, masks = archive["images"], archive["masks"]
    with ProcessPoolExecutor() as pool:
        # A warm-up on small crops starts one process per core before timing begins.
        list(pool.map(compute_features, images[:, :16, :16], np.ones_like(masks[:, :16, :16])))
        start_time = time.perf_counter()
        rows = list(pool.map(compute_features, images, masks))
        seconds = time.perf_counter() - start_time
    values = [list(row.values()) for row in rows]
    np.savez(sys.argv[2], names=list(rows[0]), values=values, seconds=seconds)
