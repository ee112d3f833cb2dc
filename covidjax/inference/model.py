"""The trained model and its predictions."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from covidjax.core.padding import map_rows
from covidjax.data.dataset import (
    Dataset,
    FeatureTable,
    ScanDataset,
    ValidatedDataset,
    ValidatedScans,
)
from covidjax.data.labels import find_class_index
from covidjax.data.loading import Inputs, load_inputs
from covidjax.data.sources.feature_columns.pyradiomics import ERROR_COLUMN
from covidjax.data.sources.feature_columns.selection import select_features
from covidjax.data.sources.in_memory import is_pixel_array
from covidjax.data.validation import ReadErrors, check_scans, validate_dataset
from covidjax.errors import InputError
from covidjax.features.extractor import Extractor
from covidjax.features.slice_features import SliceFeatures
from covidjax.heads import HEADS, HeadState
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.imaging.preprocessing_steps import NormalizeIntensity
from covidjax.inference.calibration import Calibration
from covidjax.inference.card import ModelCard
from covidjax.inference.forward import Networks, compute_probabilities, list_networks
from covidjax.inference.ood import OODDetector, is_out_of_distribution
from covidjax.inference.pooling import average_slices, pool_class_scores
from covidjax.inference.saliency import Heatmap, compute_baselines, compute_saliency
from covidjax.inference.serialization import decode_model, encode_model, open_model, write_model
from covidjax.inference.study_aggregation import aggregate_study_predictions
from covidjax.inference.thresholds import predict_classes
from covidjax.runtime import distributed

PREDICTION_UNITS = ("scan", "slice", "study")


class Scores(NamedTuple):
    """A model's outputs, for scans or for their slices.

    Attributes:
        rows: The dataset row of each output, shape (outputs,).
        probabilities: Shape (outputs, classes).
        is_unfamiliar: Shape (outputs,).
        slice_numbers: From 1, the slice, or a volume's most suspicious one; 0 for a pooled image.
    """

    rows: np.ndarray
    probabilities: np.ndarray
    is_unfamiliar: np.ndarray
    slice_numbers: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Preprocessing, a feature extractor and a calibrated head. For research, not for diagnosis.

    Attributes:
        card: The classes, settings, versions and data fingerprint; see ``docs/model-format.md``.
        preprocessing: The steps that were applied to the training scans, and are to new ones.
        extractor: The backbones; None for a model trained on a feature table.
        head_state: The head's fitted parameters.
        calibration: The map from the head's class scores to probabilities.
        ood_detector: The statistics of the training data that decide the ``unfamiliar`` flag.
        training_hashes: A 64-bit content hash of each training sample.
        saliency_baselines: What heat maps compare an image with, by backbone name.
        training_sketches: A near-duplicate descriptor of each training scan.
    """

    card: ModelCard
    preprocessing: Preprocessing
    extractor: Extractor | None
    head_state: HeadState
    calibration: Calibration
    ood_detector: OODDetector
    training_hashes: np.ndarray
    saliency_baselines: dict[str, np.ndarray] | None = None
    training_sketches: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"Model({self.card['method']!r}, classes={self.classes}, positive={self.positive!r})"

    @property
    def classes(self) -> list[str]:
        return self.card["classes"]

    @property
    def positive(self) -> str | None:
        return self.card["positive"]

    @property
    def forward(self) -> jax.tree_util.Partial:
        """The pure function from resized (batch, size, size) images to their probabilities.

        It is a pytree of the model's arrays, so pass it to ``jit`` as an argument. ``predict`` runs
        the same stages, with the feature cache between them.
        """
        extractor = self._get_extractor()
        return jax.tree_util.Partial(
            _bind_architecture(list_networks(extractor), self.card["head"]),
            extractor.region.segmenter_variables,
            [part.variables for part in extractor.parts],
            self.head_state,
            self.calibration,
        )

    def predict(self, inputs: Inputs, per: str = "scan") -> pd.DataFrame:
        """Classify scans, or the rows of a feature table.

        Args:
            inputs: Files, directories, manifests and arrays, or one feature table or matrix. A
                (slices, height, width) array is one volume; pass separate images as a list.
            per: What each row of the result describes: "scan", "slice" or "study".

        Returns:
            The columns ``path``, ``prediction``, ``p_CLASS`` for each class, ``threshold`` if the
            model has one, ``unfamiliar`` and ``error``; and if a scan is a volume, its
            ``suspicious_slice``. A scan that is unreadable, or has no lungs for a lung model, has
            only ``path`` and ``error``.
        """
        if per not in PREDICTION_UNITS:
            raise InputError(f"`per` must be one of {', '.join(PREDICTION_UNITS)}; got {per!r}.")
        if self.extractor is None and is_pixel_array(inputs):
            inputs = Dataset.from_arrays(np.atleast_2d(np.asarray(inputs)))
        data = self.attach_preprocessing(load_inputs(inputs, self.card["feature_names"] or ()))
        slices, errors = self.extract_slice_features(data)
        should_pool = per != "slice"
        table = self._tabulate_scores(self.score_slices(slices, should_pool), should_pool)
        if errors:
            unreadable = pd.DataFrame({"error": errors}, dtype=str)
            table = pd.concat([table, unreadable]).sort_index(kind="stable")
        table.insert(0, "path", data.rows["path"])
        table = (
            aggregate_study_predictions(table, data)
            if per == "study"
            else table.reset_index(drop=True)
        )
        return self._add_predicted_classes(table)

    def attach_preprocessing(self, data: Dataset) -> Dataset:
        """Return ``data`` with this model's preprocessing or feature columns. No pixel is read."""
        if isinstance(data, FeatureTable):
            return self._select_features(data)
        if self.extractor is None or not isinstance(data, ScanDataset):
            return data
        preprocessing = self.preprocessing
        requested = data.preprocessing.intensity
        if requested not in (NormalizeIntensity(), preprocessing.intensity):
            raise InputError(
                "A model uses the `window` and `pixel_range` that it was trained with, "
                f"{preprocessing.intensity.window} and {preprocessing.intensity.pixel_range}; got "
                f"{requested.window} and {requested.pixel_range}. Omit both options."
            )
        if preprocessing.is_masked:
            missing_count = (data.rows["mask"] == "").sum() if "mask" in data.rows else len(data)
            if missing_count:
                raise InputError(
                    "The model was trained on masked scans, but the mask is missing for "
                    f"{missing_count} of {len(data)} scans. List them in a manifest with a 'mask' "
                    "column."
                )
        data = dataclasses.replace(data, preprocessing=preprocessing)
        return data if self.extractor.region.is_lungs else data.drop_unused_masks()

    def extract_slice_features(self, data: Dataset) -> tuple[SliceFeatures, ReadErrors]:
        """Return the features of a result of ``attach_preprocessing``, and its read errors."""
        if isinstance(data, FeatureTable):
            reasons = enumerate(data.rows.get(ERROR_COLUMN, ()))
            errors = {row: reason for row, reason in reasons if reason}
            rows = np.delete(np.arange(len(data)), list(errors))
            slices = SliceFeatures.from_matrix(self._round_features(data).features[rows])
            return slices._replace(scan_indices=rows), errors
        assert isinstance(data, ScanDataset)
        extractor = self._get_extractor()
        validated, errors = check_scans(data)
        rows = np.delete(np.arange(len(data)), list(errors))
        slices, decode_errors = extractor.extract_readable_slices(validated.subset(rows))
        errors |= {rows[index]: reason for index, reason in decode_errors.items()}
        return slices._replace(scan_indices=rows[slices.scan_indices]), errors

    def score_slices(self, slices: SliceFeatures, should_pool: bool = True) -> Scores:
        """Score, pool and calibrate. The result has a row for each scan, or else for each slice."""
        rows = slices.scan_indices
        class_scores = np.empty((0, len(self.classes)))
        ood_fractions = np.empty((0, 1))
        if len(rows):
            score_features, state = HEADS[self.card["head"]].scores, self.device_head_state
            batch_size = 1 if len(rows) == 1 else None  # a single image is not padded
            class_scores = map_rows(score_features, state, slices.features, batch_size)
            is_ood = is_out_of_distribution(self.ood_detector, slices.features, slices.thumbnails)
            ood_fractions = is_ood[:, None].astype(float)
        if not should_pool:
            probabilities = self.calibration(class_scores)
            return Scores(rows, probabilities, ood_fractions[:, 0] > 0, slices.slice_indices + 1)
        pooled_scores = pool_class_scores(class_scores, rows, self.card["slice_pooling"])
        probabilities = self.calibration(pooled_scores)
        return Scores(
            np.unique(rows),
            probabilities,
            average_slices(ood_fractions, rows)[:, 0] >= 0.5,
            self._find_suspicious_slices(slices, class_scores, probabilities),
        )

    def predict_class_names(self, probabilities: np.ndarray) -> np.ndarray:
        """Apply the decision rule to each row of (rows, classes) ``probabilities``."""
        positive_index = find_class_index(self.classes, self.positive)
        class_indices = predict_classes(probabilities, positive_index, self.card["threshold"])
        return np.array(self.classes)[class_indices]

    @functools.cached_property
    def device_head_state(self) -> HeadState:
        return jax.device_put(self.head_state)

    def is_training_sample(self, data: ValidatedDataset) -> np.ndarray:
        """Return a mask of the samples that are in the training data or are duplicates of it."""
        if isinstance(data, FeatureTable):
            data = validate_dataset(self._round_features(data))
        is_identical = np.isin(get_short_hashes(data), self.training_hashes)
        if self.training_sketches is None or not isinstance(data, ValidatedScans):
            return is_identical
        from covidjax.data.duplicates import compute_sketches, match_sketches

        return is_identical | match_sketches(compute_sketches(data), self.training_sketches)

    def with_saliency_baselines(self, training_data: Dataset) -> "Model":
        """Return a copy that can draw heat maps. Cross-validation computes these only on demand."""
        if self.extractor is None or not isinstance(training_data, ScanDataset):
            return self
        baselines = compute_baselines(self.extractor, training_data)
        return dataclasses.replace(self, saliency_baselines=baselines)

    def heatmap(self, scan: Inputs, label: str | None = None) -> Heatmap:
        """Compute which regions of one scan raise the score of a class.

        Args:
            scan: One image or volume, as a path or an array. For a volume, the slice with the
                highest probability of the class is used.
            label: The class. The default is the predicted one.
        """
        if self.extractor is None or self.saliency_baselines is None:
            raise InputError(
                "The model was trained on a feature table, so it has no heat maps. "
                "Train a model on images."
            )
        data = self.attach_preprocessing(load_inputs(scan))
        if not isinstance(data, ScanDataset) or len(data) != 1:
            raise InputError(f"scan must be one image or volume, got {data.describe()}.")
        slices = self.extractor.region.read_slices(data.scans[0], data.preprocessing)
        label = label or self.predict(data)["prediction"][0]
        class_index = find_class_index(self.classes, label, "The class to explain")
        assert class_index is not None
        label = self.classes[class_index]
        index = self.predict(data, "slice")[f"p_{label}"].argmax() if len(slices) > 1 else 0
        region_slice = slices[index]
        heat, level_maps = compute_saliency(
            self.extractor,
            self.saliency_baselines,
            HEADS[self.card["head"]].scores,
            self.device_head_state,
            region_slice,
            class_index,
        )
        return Heatmap(
            region_slice.image, label, heat, level_maps, region_slice.make_full_size_mask()
        )

    def save(self, folder: str | Path) -> None:
        """Write the model atomically to a directory that is new, empty or an earlier model."""
        distributed.run_on_primary_host(lambda: write_model(folder, *encode_model(vars(self))))

    @property
    def _probability_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    def _get_extractor(self) -> Extractor:
        if self.extractor is None:
            raise InputError(
                "The model was trained on a feature table, so it cannot read images. "
                "Pass a feature table, or train a model on images."
            )
        return self.extractor

    def _round_features(self, table: FeatureTable) -> FeatureTable:
        return self._select_features(table).round_features(self.card.get("feature_offsets"))

    def _select_features(self, table: FeatureTable) -> FeatureTable:
        if self.extractor is not None:
            raise InputError(
                "The model was trained on images, so it cannot read a feature table. Pass scans."
            )
        names = self.card["feature_names"] or ()
        return select_features(table, names, len(self.ood_detector.center))

    def _find_suspicious_slices(
        self, slices: SliceFeatures, class_scores: np.ndarray, probabilities: np.ndarray
    ) -> np.ndarray:
        """Return the number of each volume's slice with the highest score, and 0 for an image.

        The score is that of the disease or, if none is known, of the scan's most probable class.
        """
        _, starts, scans = np.unique(slices.scan_indices, return_index=True, return_inverse=True)
        pooling = self.card["slice_pooling"]
        class_index = pooling["class_index"] if pooling else None
        if class_index is None and self.positive is not None:
            class_index = self.classes.index(self.positive)
        columns = probabilities.argmax(axis=1)[scans] if class_index is None else class_index
        order = np.lexsort((-class_scores[np.arange(len(scans)), columns], scans))
        is_volume = np.bincount(scans, slices.slice_indices) > 0
        return np.where(is_volume, slices.slice_indices[order[starts]] + 1, 0)

    def _tabulate_scores(self, scores: Scores, is_pooled: bool) -> pd.DataFrame:
        """Return ``predict``'s columns except the path and the class, by dataset row."""
        table = pd.DataFrame(scores.probabilities, scores.rows, self._probability_columns)
        table = table.assign(unfamiliar=pd.array(scores.is_unfamiliar, "boolean"), error="")
        slice_numbers = pd.arrays.IntegerArray(scores.slice_numbers, scores.slice_numbers == 0)
        if not is_pooled:
            table.insert(0, "slice", slice_numbers)
        elif scores.slice_numbers.any():
            table["suspicious_slice"] = slice_numbers
        return table

    def _add_predicted_classes(self, table: pd.DataFrame) -> pd.DataFrame:
        columns = self._probability_columns
        threshold = self.card["threshold"]
        predictions = pd.Series(self.predict_class_names(table[columns].to_numpy()))
        is_readable = table[columns[0]].notna()
        table.insert(list(table).index(columns[0]), "prediction", predictions.where(is_readable))
        if threshold is not None:
            table.insert(list(table).index("unfamiliar"), "threshold", threshold)
        return table


def load_model(folder: str | Path) -> Model:
    """Load a model from its directory. This needs no network access and executes no stored code."""
    with open_model(Path(folder).expanduser()) as (card, arrays):
        return Model(**decode_model(card, arrays))


def get_short_hashes(data: ValidatedDataset) -> np.ndarray:
    """Return the first 64 bits of each sample's content hash."""
    return np.array([int(text[:16], 16) for text in data.content_hashes], np.uint64)


@functools.cache  # so that jit sees one function for all models of an architecture
def _bind_architecture(networks: Networks, head_name: str) -> Callable[..., jax.Array]:
    return functools.partial(compute_probabilities, networks, HEADS[head_name].scores)
