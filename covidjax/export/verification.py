"""Comparison of an exported model, under ONNX Runtime, with the model itself.

A model holds no training scans, so the whole file is checked on phantoms. Those are far from the
training data, where a head may give the same probabilities for any features. The features are
therefore compared too, and the classifier is checked on rows near the training distribution.
"""

import dataclasses

import numpy as np
import onnx
import onnxruntime

from covidjax.data.loading import load_inputs
from covidjax.data.sources.phantoms import make_phantom
from covidjax.errors import InputError
from covidjax.export.graphs import Graphs
from covidjax.features.slice_features import SliceFeatures
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.imaging.resizing import resize_image
from covidjax.inference.model import Model
from covidjax.segmentation.segmenter import segment_images

PROBABILITY_TOLERANCE = 0.01
FEATURE_TOLERANCE = 1e-3  # relative to the largest magnitude
MASK_TOLERANCE = 1e-3  # the fraction of pixels
ROW_COUNT = 32
# The rows' spread rises to this multiple of the detector's threshold, so that some are unfamiliar.
MAX_RELATIVE_SPREAD = 2


def verify_graphs(model: Model, graphs: Graphs, merged: onnx.ModelProto) -> float:
    """Return the largest difference in a probability. Raises ``InputError`` if a check fails."""
    assert model.extractor is not None
    # The images are in [0, 1] already, to which a stored pixel range does not apply.
    model = dataclasses.replace(model, preprocessing=Preprocessing())
    images = make_test_images()
    feeds = [{"image": image} for image in images]
    slices, _ = model.extract_slice_features(model.attach_preprocessing(load_inputs(images)))
    outputs = _run_graph(graphs.extractor, [feeds[index] for index in slices.scan_indices])
    for name, expected in ("features", slices.features), ("thumbnails", slices.thumbnails):
        tolerance = FEATURE_TOLERANCE * abs(expected).max()
        _check_difference(name, abs(np.vstack(outputs[name]) - expected).max(), tolerance)

    outputs = _run_graph(merged, feeds)
    assert model.extractor is not None
    if (variables := model.extractor.region.segmenter_variables) is not None:
        mask_pairs = zip(outputs["lung_mask"], segment_images(images, variables), strict=True)
        differences = [np.mean(actual != expected) for actual, expected in mask_pairs]
        _check_difference("lung_mask", max(differences), MASK_TOLERANCE)
    table = model.predict(images)
    is_unfamiliar = table["unfamiliar"].fillna(True).to_numpy(bool)
    difference = _compare_predictions(outputs, table.filter(regex="^p_").to_numpy(), is_unfamiliar)
    return max(difference, verify_classifier(model, graphs.classifier))


def verify_classifier(model: Model, classifier: onnx.ModelProto) -> float:
    """Check ``Graphs.classifier`` on random rows, and return as ``verify_graphs`` does."""
    rng = np.random.default_rng(0)
    detector = model.ood_detector
    stds = 1 / np.where(detector.scale > 0, detector.scale, np.inf)
    max_spread = MAX_RELATIVE_SPREAD * detector.max_distance
    spreads = max_spread * np.linspace(0, 1, ROW_COUNT)[:, None] ** 2
    features = detector.center + spreads * stds * rng.normal(size=(ROW_COUNT, len(stds)))
    signs = np.resize([1, 1, 1, -1], (ROW_COUNT, 1))  # an inverted image is unfamiliar
    rows = SliceFeatures.from_matrix(features.astype(np.float32))._replace(
        thumbnails=(signs * detector.mean_thumbnail).astype(np.float32)
    )
    feeds = [
        {"features": row[None], "thumbnails": thumbnail[None], "is_valid": np.array([True])}
        for row, thumbnail in zip(rows.features, rows.thumbnails, strict=True)
    ]
    _, probabilities, is_unfamiliar, _ = model.score_slices(rows)
    return _compare_predictions(_run_graph(classifier, feeds), probabilities, is_unfamiliar)


def make_test_images() -> list[np.ndarray]:
    """Return phantoms that take each branch of the resizing, and an image without lungs."""
    xray = make_phantom(0, 0, 0, is_diseased=True, modality="xray", size=600).image
    ct_slice = make_phantom(0, 1, 0, is_diseased=False, modality="ct", size=160).image
    images = [
        np.pad(resize_image(xray, 1100), ((0, 0), (150, 31))),
        xray[::4],
        ct_slice[5:],
        np.pad(ct_slice, 40, constant_values=1),
        np.tile(np.linspace(0, 1, 64, dtype=np.float32), (48, 1)),
    ]
    return [(image - image.min()) / np.ptp(image) for image in images]


def _run_graph(
    graph: onnx.ModelProto, feeds: list[dict[str, np.ndarray]]
) -> dict[str, list[np.ndarray]]:
    """Return each output's values, one for each of ``feeds``."""
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    results = [session.run(None, feed) for feed in feeds]
    return {
        output.name: [result[index] for result in results]
        for index, output in enumerate(session.get_outputs())
    }


def _compare_predictions(
    outputs: dict[str, list[np.ndarray]], probabilities: np.ndarray, is_unfamiliar: np.ndarray
) -> float:
    """Check ``outputs`` against the model's, whose probabilities are NaN without a prediction."""
    # NaN must be matched by NaN, so it becomes a value that is far from any probability.
    actual, expected = np.nan_to_num([outputs["probabilities"], probabilities], nan=-1)
    difference = float(abs(actual - expected).max())
    _check_difference("probabilities", difference, PROBABILITY_TOLERANCE)
    _check_difference("unfamiliar", (is_unfamiliar != outputs["unfamiliar"]).max(), 0)
    return difference


def _check_difference(name: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise InputError(
            f"The ONNX file was not written: under ONNX Runtime {onnxruntime.__version__}, its "
            f"{name!r} differs from the model's by {difference:.2g}, and the tolerance is "
            f"{tolerance:.2g}. Share the model's directory instead, and report this as a bug."
        )
