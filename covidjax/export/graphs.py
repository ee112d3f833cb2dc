"""The two stages of ``inference/forward.py`` as ONNX graphs, and their composition."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import onnx
from jax import Array

from covidjax.export.conversion import convert_function
from covidjax.features.extractor import Extractor
from covidjax.features.slice_features import OOD_THUMBNAIL_SIZE
from covidjax.heads import HEADS
from covidjax.inference.forward import classify_features, compute_image_features, list_networks
from covidjax.inference.model import Model
from covidjax.inference.ood import is_out_of_distribution
from covidjax.inference.resampling import resample_image, resample_mask
from covidjax.segmentation.segmenter import WORKING_SIZE

# Interpolation overshoots [0, 1] slightly. An image beyond this range was not scaled to it at all.
VALID_PIXEL_RANGE = (-1.0, 2.0)


class Graphs(NamedTuple):
    """An exported model in two parts, which can be verified separately.

    Attributes:
        extractor: From ``image`` to the classifier's inputs and, for a lung model, ``lung_mask``.
        classifier: From ``features``, ``thumbnails`` and ``is_valid``, which have one row each, to
            ``probabilities`` and ``unfamiliar``.
    """

    extractor: onnx.ModelProto
    classifier: onnx.ModelProto

    def merge_stages(self) -> onnx.ModelProto:
        """Return one graph, from ``image`` to the outputs that are not intermediate."""
        links = [value.name for value in self.classifier.graph.input]
        classifier = onnx.compose.add_prefix(
            self.classifier, "classifier/", rename_inputs=False, rename_outputs=False
        )
        merged = onnx.compose.merge_models(
            self.extractor, classifier, [(name, name) for name in links], name="covidjax"
        )
        merged.graph.output.sort(key=lambda value: value.name == "lung_mask")
        return merged


def convert_extractor(extractor: Extractor) -> onnx.ModelProto:
    """Return ``Graphs.extractor``."""

    def extract_image_features(image: Array) -> dict[str, Array]:
        if extractor.region.is_lungs:
            resized = [resample_image(image, WORKING_SIZE, is_bicubic=True)[None]]
        else:
            backbones = [part.backbone for part in extractor.parts]
            resized = [resample_image(image, b.image_size, b.is_bicubic)[None] for b in backbones]
        features, is_valid, first_inputs, lung_masks = compute_image_features(
            list_networks(extractor),
            extractor.region.segmenter_variables,
            [part.variables for part in extractor.parts],
            resized[0] if extractor.region.is_lungs else tuple(resized),
        )
        low, high = VALID_PIXEL_RANGE
        outputs = {
            "features": features,
            "thumbnails": resample_image(first_inputs[0], OOD_THUMBNAIL_SIZE).reshape(1, -1),
            "is_valid": is_valid & ((resized[0] >= low) & (resized[0] <= high)).all(),
        }
        if lung_masks is not None:
            outputs["lung_mask"] = resample_mask(lung_masks[0], image.shape)
        return outputs

    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height, width"), jnp.float32)
    with jax.enable_x64(False):
        return convert_function(extract_image_features, {"image": image})


def convert_classifier(model: Model) -> onnx.ModelProto:
    """Return ``Graphs.classifier``. It uses float64 wherever ``Model.predict`` does."""
    score_features = HEADS[model.card["head"]].scores
    detector = model.ood_detector

    def classify_image(features: Array, thumbnails: Array, is_valid: Array) -> dict[str, Array]:
        probabilities = classify_features(
            score_features, model.head_state, model.calibration, features, is_valid
        )
        is_unfamiliar = is_out_of_distribution(detector, features, thumbnails) | ~is_valid
        return {
            "probabilities": probabilities[0].astype(jnp.float32),
            "unfamiliar": is_unfamiliar[0],
        }

    inputs = {
        "features": jax.ShapeDtypeStruct((1, len(detector.center)), jnp.float32),
        "thumbnails": jax.ShapeDtypeStruct((1, len(detector.mean_thumbnail)), jnp.float32),
        "is_valid": jax.ShapeDtypeStruct((1,), bool),
    }
    with jax.enable_x64(True):
        return convert_function(classify_image, inputs)
