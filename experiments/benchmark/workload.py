"""The input data of the benchmark jobs: synthetic images, saved models and feature tables."""

import functools
import importlib.util
import logging
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

import covidjax
from covidjax.data.dataset import FeatureTable
from covidjax.data.loading import load_dataset
from covidjax.data.sources.phantoms import make_phantom
from covidjax.errors import InputError
from covidjax.runtime.parallel import map_items_with_progress

logger = logging.getLogger(__name__)

MAX_RENDER_SIZE = 256  # rendering is slow, so larger phantoms are upscaled from this size


class Inputs(NamedTuple):
    """A directory for generated files, and the paths of any real features and images."""

    scratch_directory: Path
    features_path: Path | None = None
    images_path: Path | None = None

    def prepare_phantoms(self, image_count: int, size: int = 512) -> Path:
        """Return the manifest of ``image_count`` PNGs, two per patient, written on first use."""
        manifest = self.scratch_directory / f"{image_count}-of-{size}" / "manifest.csv"

        def write_phantom(index: int) -> tuple[str, str, int]:
            patient, visit = divmod(index, 2)
            is_diseased = patient % 2 == 1
            phantom = make_phantom(0, patient, visit, is_diseased, size=min(size, MAX_RENDER_SIZE))
            pixels = cv2.resize((255 * phantom.image).astype(np.uint8), (size, size))
            # A zlib level typical of real files; OpenCV's default is faster to decode.
            _, encoded = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 3])
            file_name = f"{index}.png"
            manifest.with_name(file_name).write_bytes(encoded.tobytes())
            return file_name, "COVID" if is_diseased else "normal", patient

        if not manifest.exists():
            manifest.parent.mkdir()
            rows = list(
                map_items_with_progress(write_phantom, range(image_count), "Drawing phantoms")
            )
            pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(manifest, index=False)
        return manifest

    def prepare_model(self, features: str | None = None) -> Path:
        """Return the directory of a model trained on first use. None means the default features."""
        model_directory = self.scratch_directory / f"model-{features}"
        if not model_directory.exists():
            region = "image" if features else None  # as in the peers' scripts
            model = covidjax.train(self.prepare_phantoms(60), features=features, region=region)
            model.save(model_directory)
        return model_directory

    def prepare_onnx_file(self) -> Path:
        """Return the default model's ONNX file, exported on first use."""
        onnx_file = self.scratch_directory / "model.onnx"
        if not onnx_file.exists():
            covidjax.export_onnx(self.prepare_model(), onnx_file)
        return onnx_file


@functools.cache
def has_torch_baselines() -> bool:
    """Return whether PyTorch, ONNX and ONNX Runtime are installed, and warn once if not."""
    is_installed = all(map(importlib.util.find_spec, ("torch", "onnx", "onnxruntime")))
    if not is_installed:
        logger.warning(
            "Skipping the baselines that need torch, onnx and onnxruntime. "
            "Install them with: pip install -e '.[bench]'"
        )
    return is_installed


class TrainingData(NamedTuple):
    features: np.ndarray  # (rows, feature_count)
    labels: np.ndarray  # class indices, (rows,)
    source_name: str


def load_training_data(inputs: Inputs) -> TrainingData:
    """Return the training rows of ``inputs.features_path``, or synthetic rows if it is None."""
    if inputs.features_path is None:
        return _make_synthetic_data()
    table = load_dataset(inputs.features_path)
    table = table.subset(~table.in_split("test"))
    if not isinstance(table, FeatureTable):
        raise InputError(f"--data must be a feature table, but {inputs.features_path} has scans.")
    labels = table.label_indices(table.classes)
    return TrainingData(table.features, labels, inputs.features_path.name)


def _make_synthetic_data() -> TrainingData:
    """Draw noisy low-rank features with the shape and class counts of the B-DDLN authors'."""
    row_count, positive_count, feature_count, rank = 2104, 736, 512, 12
    rng = np.random.default_rng(0)
    labels = (np.arange(row_count) < positive_count).astype(int)
    factors = rng.normal(size=(row_count, rank)) + np.outer(labels - 0.5, np.ones(rank))
    loadings = rng.normal(size=(rank, feature_count))
    features = factors @ loadings + rng.normal(size=(row_count, feature_count))
    return TrainingData(0.05 * features.astype(np.float32), labels, "synthetic features")
