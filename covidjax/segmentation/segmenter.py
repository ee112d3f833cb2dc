"""The pretrained lung segmenter, as functions of images in memory."""

import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import cv2
import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.typing import ArrayLike

from covidjax.backbones.initialization import Variables
from covidjax.core.threads import map_items_in_threads
from covidjax.imaging.resizing import resize_image
from covidjax.segmentation.boxes import crop_box, find_content_box, paste_box
from covidjax.segmentation.unet import IMAGE_SIZE, LungUNet
from covidjax.storage.export_cache import call_cached_export

WEIGHTS_FILE = "weights.safetensors"
# Every image is resized to this size first, so that all later shapes are static.
WORKING_SIZE = 512
# A soft mask rises linearly from 0 to 1 between these log-odds of lung, negative and positive.
EDGE_LOGIT = 2.0
# A mask is treated as noise if it covers less of the image, or if less of it is certain. The latter
# is above 0.5 in real chests, and below 0.2 in most false detections.
MIN_LUNG_FRACTION = 0.005
MIN_CERTAIN_FRACTION = 0.3
NO_LUNGS = "no lungs were found"
# A change to the code of these modules invalidates the exported programs.
PROGRAM_MODULES = ("covidjax.segmentation", "covidjax.backbones", "covidjax.core.implementation")


def encode_weights(variables: Variables) -> bytes:
    """Return the content of a weights file. Float16 halves its size."""
    tensors = flatten_dict(variables, sep="/")
    return safetensors.numpy.save({name: np.array(t, np.float16) for name, t in tensors.items()})


def decode_weights(content: bytes) -> Variables:
    tensors = safetensors.numpy.load(content)
    return unflatten_dict({name: t.astype(np.float32) for name, t in tensors.items()}, sep="/")


@functools.cache
def load_pretrained_variables() -> Variables:
    """Return the variables that ship in this package. ``MODEL_CARD.md`` describes them."""
    return decode_weights(resources.files(__package__).joinpath(WEIGHTS_FILE).read_bytes())


@jax.jit
def compute_lung_logits(variables: Variables, images: ArrayLike) -> Array:
    """Return the log-odds of lung for (batch, IMAGE_SIZE, IMAGE_SIZE) images. This is pure."""
    # At an accelerator's default precision, masks would differ from those on a CPU.
    with jax.default_matmul_precision("highest"):
        activations: Any = LungUNet().apply(variables, images)
    return activations["logits"]


@jax.jit
def compute_lung_mask(variables: Variables, image: Array) -> Array:
    """Return the soft lung mask, in [0, 1], of an image at the working size. This is pure.

    The mask is all zero if no lungs are found.
    """
    # The network does not see uniform margins, so adding one leaves the mask as it is.
    box = find_content_box(image)
    logits = compute_lung_logits(variables, crop_box(image, box, IMAGE_SIZE)[None])[0]
    is_large = (logits > 0).mean() >= MIN_LUNG_FRACTION
    is_certain = (logits > EDGE_LOGIT).sum() >= MIN_CERTAIN_FRACTION * (logits > -EDGE_LOGIT).sum()
    values = (is_large & is_certain) * (0.5 + logits / (2 * EDGE_LOGIT))
    return paste_box(values, box, len(image)).clip(0, 1)


def resize_to_working_size(image: np.ndarray) -> np.ndarray:
    return resize_image(image, WORKING_SIZE, is_bicubic=True)


def segment_working_image(variables: Variables, image: np.ndarray) -> np.ndarray:
    """Return ``compute_lung_mask(variables, image)``, through the cache of exported programs."""
    return np.asarray(call_cached_export(compute_lung_mask, (), PROGRAM_MODULES, variables, image))


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a soft mask as a boolean one of a (height, width) ``shape``."""
    # Interpolating before the threshold gives smooth contours at any size.
    return cv2.resize(mask, shape[::-1], interpolation=cv2.INTER_LINEAR) > 0.5


def segment_images(images: Sequence[np.ndarray], variables: Variables) -> list[np.ndarray]:
    """Return a boolean lung mask for each float32 (height, width) image, at its own size."""
    variables = jax.device_put(variables)

    def segment_image(image: np.ndarray) -> np.ndarray:
        mask = segment_working_image(variables, resize_to_working_size(image))
        return resize_mask(mask, image.shape)

    return list(map_items_in_threads(segment_image, images))
