"""BLCov's 270 radiomics features, with the same values and names as in pyradiomics.

They are 18 first-order, 22 co-occurrence (GLCM) and 14 dependence (GLDM) features, of the image
and of the four sub-bands of a single-level undecimated coif1 wavelet transform. The definitions
are those of van Griethuysen et al. (2017), at pyradiomics' default settings.

>>> image = np.random.default_rng(0).uniform(0, 255, (32, 32))
>>> features = dict(zip(FEATURE_NAMES, radiomics_features(image).tolist()))
>>> len(features), round(features["original_firstorder_Mean"] - float(image.mean()))
(270, 0)
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from covidjax.core.batching import is_traced, map_items
from covidjax.errors import InputError
from covidjax.radiomics import first_order, texture, wavelet

DEFAULT_BIN_WIDTH = 25.0
DEFAULT_GRAY_LEVEL_COUNT = 32  # enough for every sub-band of an image in [0, 255]
MAX_GRAY_LEVEL_COUNT = 1024

_NAMES_BY_FEATURE_CLASS = {
    "firstorder": first_order.FIRST_ORDER_NAMES,
    "glcm": texture.GLCM_NAMES,
    "gldm": texture.GLDM_NAMES,
}
_IMAGE_TYPES = ("original", *(f"wavelet-{band}" for band in wavelet.BAND_NAMES))
FEATURE_NAMES = tuple(
    f"{image_type}_{feature_class}_{name}"
    for image_type in _IMAGE_TYPES
    for feature_class, names in _NAMES_BY_FEATURE_CLASS.items()
    for name in names
)


def radiomics_features(
    image: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bin_width: float = DEFAULT_BIN_WIDTH,
    levels: int | None = None,
) -> Array:
    """Return the radiomics features of an image or a batch of images.

    Args:
        image: Shape (..., height, width). It is not rescaled: scale it to about 0–255, or the
            default ``bin_width`` may give a single gray level.
        mask: Shape (height, width), or that of ``image``. Nonzero in the region of interest. The
            wavelet transform still uses the whole image.
        bin_width: The intensity range of one gray level.
        levels: The number of gray levels in the texture matrices. By default it is derived from
            the image's range; under ``jit`` or ``vmap``, where that is unknown, it covers 0–255.

    Returns:
        Float32 features of shape (..., 270), in the order of ``FEATURE_NAMES``. Under ``jit`` or
        ``vmap``, an empty mask or a sub-band that exceeds ``levels`` gives NaN instead of an error.
    """
    to_array = jnp.asarray if is_traced(image, mask) else np.asarray
    images = to_array(image, np.float32)
    if images.ndim < 2 or not images.size:
        raise InputError(
            f"image must be nonempty with shape (..., height, width), got shape {images.shape}."
        )
    if not bin_width > 0:
        raise InputError(f"bin_width must be > 0, got {bin_width}.")
    image_shape = images.shape[-2:]
    masks = None
    if mask is not None:
        masks = to_array(mask)
        if masks.shape not in (images.shape, image_shape):
            raise InputError(
                f"mask has shape {masks.shape}; it must match the shape of image, {images.shape}, "
                "or its last two axes."
            )
        masks = (masks != 0) | np.zeros(images.shape, bool)  # broadcasts, also under a trace
    if not is_traced(images, masks):
        levels = _resolve_gray_level_count(images, masks, bin_width, levels)
    elif levels is None:
        scaled_count = int(DEFAULT_GRAY_LEVEL_COUNT * DEFAULT_BIN_WIDTH / bin_width)
        levels = max(scaled_count, DEFAULT_GRAY_LEVEL_COUNT)
    batch = jax.tree.map(lambda array: array.reshape(-1, *image_shape), (images, masks))
    features = map_items(_compute_image_features, batch, bin_width=bin_width, levels=levels)
    return features.reshape(*images.shape[:-2], len(FEATURE_NAMES))


def _resolve_gray_level_count(
    images: Array | np.ndarray,
    masks: Array | np.ndarray | None,
    bin_width: float,
    requested_count: int | None,
) -> int:
    """Validate concrete inputs, and return a gray-level count that covers every sub-band.

    Args:
        images: Shape (..., height, width).
        masks: Boolean, with the shape of ``images``.
        bin_width: The intensity range of one gray level.
        requested_count: The count to validate and return, or None to choose a power of two.
    """
    intensity_range = float(np.ptp(images, axis=(-2, -1)).max())
    if not np.isfinite(intensity_range):
        raise InputError("image must be finite, but contains NaN or infinite values.")
    if masks is not None and not masks.any(axis=(-2, -1)).all():
        raise InputError("mask is empty; it must have a nonzero pixel for each image.")
    required_count = int(wavelet.MAX_RANGE_GAIN * intensity_range / bin_width) + 2
    max_count = requested_count or MAX_GRAY_LEVEL_COUNT
    if required_count > max_count:
        raise InputError(
            f"image has an intensity range of {intensity_range:g}, which may need {required_count} "
            f"gray levels at bin_width={bin_width}; the limit is {max_count}. Scale the image to "
            "0–255, or increase bin_width."
        )
    next_power_of_two = 1 << (required_count - 1).bit_length()
    return requested_count or max(next_power_of_two, DEFAULT_GRAY_LEVEL_COUNT)


def compute_region_features(
    image: Array, mask: Array | None = None, *, bin_width: float, levels: int
) -> Array:
    """Return the first-order, GLCM and GLDM features of one image or sub-band.

    Args:
        image: Shape (height, width).
        mask: The region of interest, with the shape of ``image``; by default all pixels.
        bin_width: The intensity range of one gray level.
        levels: The number of gray levels in the texture matrices.

    Returns:
        Shape (54,). All NaN if the region is empty or spans more than ``levels`` gray levels.
    """
    mask = jnp.ones(image.shape, bool) if mask is None else mask
    gray_levels, gray_level_span = texture.quantize_image(image, mask, bin_width)
    dependence_matrix = texture.compute_dependence_matrix(gray_levels, levels)
    histogram = dependence_matrix.sum(axis=1)
    features = first_order.compute_first_order_features(image, mask, histogram)
    cooccurrence_matrices = texture.compute_cooccurrence_matrices(gray_levels, levels)
    features += texture.compute_glcm_features(cooccurrence_matrices, gray_level_span)
    features += texture.compute_gldm_features(dependence_matrix)
    is_valid = (gray_level_span > 0) & (gray_level_span <= levels)
    return jnp.where(is_valid, jnp.stack(features), jnp.nan)


def _compute_image_features(
    image_and_mask: tuple[Array, Array | None], *, bin_width: float, levels: int
) -> Array:
    """Return the (5, 54) features of one image and of its four wavelet sub-bands."""
    image, mask = image_and_mask
    bands = jnp.stack([image, *wavelet.compute_sub_bands(image)])
    return jax.lax.map(
        lambda band: compute_region_features(band, mask, bin_width=bin_width, levels=levels), bands
    )
