"""Resampling of images of any shape under ONNX Runtime, against OpenCV."""

import jax
import numpy as np
import onnxruntime
import pytest

from covidjax.imaging.resizing import resize_image
from covidjax.inference.resampling import resample_image, resample_mask
from covidjax.segmentation.segmenter import resize_mask

SIZE = 24
MASK = np.random.default_rng(0).random((SIZE, SIZE), np.float32)
LENGTHS = [1, 2, 7, 23, 24, 25, 47, 48, 49, 95, 1001]


@pytest.fixture(scope="module")
def session():
    from covidjax.export.conversion import convert_function

    def resample_all(image):
        return {
            "bicubic": resample_image(image, SIZE, is_bicubic=True),
            "bilinear": resample_image(image, SIZE),
            "mask": resample_mask(jax.numpy.asarray(MASK), image.shape),
        }

    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height, width"), np.float32)
    graph = convert_function(resample_all, {"image": image})
    return onnxruntime.InferenceSession(graph.SerializeToString())


@pytest.mark.parametrize("height", LENGTHS)
def test_resampling_matches_opencv(session, height):
    for width in LENGTHS:
        image = np.random.default_rng(width).random((height, width), np.float32)
        bicubic, bilinear, mask = session.run(None, {"image": image})
        np.testing.assert_allclose(bicubic, resize_image(image, SIZE, is_bicubic=True), atol=1e-4)
        np.testing.assert_allclose(bilinear, resize_image(image, SIZE), atol=1e-4)
        assert np.mean(mask != resize_mask(MASK, image.shape)) < 1e-4
