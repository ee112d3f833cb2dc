"""The public ``export_onnx`` function: which models it accepts, and the file's metadata."""

import importlib.util
import json
from pathlib import Path

import jax

from covidjax.backbones.radiomics import Radiomics
from covidjax.errors import InputError
from covidjax.features.extractor import Extractor
from covidjax.inference.model import Model, load_model
from covidjax.runtime import distributed
from covidjax.storage.atomic_write import check_output_file, write_file_atomically
from covidjax.version import __version__

REQUIRED_PACKAGES = ("jax2onnx", "onnx", "onnxruntime")
# A protocol buffer holds at most 2 GiB, some of which the graph's nodes need.
MAX_WEIGHT_BYTES = 2_000_000_000
INPUT_DESCRIPTION = (
    "One grayscale X-ray or CT slice: float32 of shape (height, width), in [0, 1], with bone "
    "bright. Clip Hounsfield units to ct_window, a (center, width), and map that range to [0, 1]. "
    "For other images, map pixel_range to [0, 1] or, if it is null, their minimum and maximum."
)
NO_PREDICTION_RULE = (
    "If the probabilities are NaN, there is no prediction: the image is not in [0, 1], or the "
    "model needs lungs and found none."
)


def export_onnx(model: Model | str | Path, path: str | Path) -> float:
    """Write a model as one ONNX file, after checking it against the model under ONNX Runtime.

    ``docs/onnx.md`` describes the file. The converter patches JAX while it runs, so no other thread
    may use JAX during this call.

    Args:
        model: A model of images, or its directory.
        path: The ``.onnx`` file to write. Only an earlier, unmodified output is overwritten.

    Returns:
        The largest difference from the model's probabilities that the check found.
    """
    output_file = check_output_file(path, ".onnx")
    model = model if isinstance(model, Model) else load_model(model)
    extractor = _get_exportable_extractor(model)
    if missing := [name for name in REQUIRED_PACKAGES if not importlib.util.find_spec(name)]:
        raise InputError(
            f"Exporting needs {', '.join(missing)}, from the onnx extra. Install covidjax "
            "again with it; in a clone: pip install '.[onnx]'"
        )
    import onnx

    from covidjax.export import graphs, verification

    stages = graphs.Graphs(graphs.convert_extractor(extractor), graphs.convert_classifier(model))
    merged = stages.merge_stages()
    merged.producer_name, merged.producer_version = "covidjax", __version__
    merged.doc_string = model.card["notice"]
    onnx.helper.set_model_props(merged, make_metadata(model))
    difference = verification.verify_graphs(model, stages, merged)

    def write_file() -> None:
        with write_file_atomically(output_file) as staging_path:
            staging_path.write_bytes(merged.SerializeToString())

    distributed.run_on_primary_host(write_file)
    return difference


def make_metadata(model: Model) -> dict[str, str]:
    """Return what a consumer needs to prepare an image and to interpret the outputs."""
    threshold = model.card["threshold"]
    intensity = model.preprocessing.intensity
    decision_rule = (
        "Predict the most probable class."
        if threshold is None
        else "Predict the positive class if its probability is at least the threshold, and "
        "otherwise the most probable other class."
    )
    return {
        "notice": model.card["notice"],
        "method": model.card["method"],
        "classes": json.dumps(model.classes, ensure_ascii=False),
        "positive": model.positive or "",
        "threshold": json.dumps(threshold),
        "decision_rule": f"{decision_rule} {NO_PREDICTION_RULE}",
        "input": INPUT_DESCRIPTION,
        "ct_window": json.dumps(intensity.window),
        "pixel_range": json.dumps(intensity.pixel_range),
    }


def _get_exportable_extractor(model: Model) -> Extractor:
    """Return the model's extractor. Raises ``InputError`` if the model cannot be exported."""
    if model.extractor is None:
        raise InputError(
            "Cannot export a model that was trained on a feature table: the ONNX file takes an "
            "image. Train a model on images."
        )
    parts = model.extractor.parts
    if any(isinstance(part.backbone.module, Radiomics) for part in parts):
        raise InputError(
            f"Cannot export a model with `features={model.card['features']!r}`: radiomics features "
            "have no ONNX form. Train with networks only, as the default method does."
        )
    if model.preprocessing.is_masked:
        raise InputError(
            "Cannot export a model that needs a mask file for each scan: the ONNX file takes only "
            "an image. Train with `region='lungs'`, which segments the lungs itself."
        )
    arrays = jax.tree.leaves([model.head_state, [part.variables for part in parts]])
    if (byte_count := sum(array.nbytes for array in arrays)) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"Cannot export a model with {byte_count / 1e9:.1f} GB of weights: one ONNX file holds "
            f"at most {MAX_WEIGHT_BYTES / 1e9:g} GB. Train with a smaller backbone."
        )
    return model.extractor
