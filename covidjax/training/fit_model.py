"""Fitting of one model on one training set: extractor, head, pooling, calibration and threshold."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from covidjax.core.padding import get_padded_length, map_rows, pad_rows
from covidjax.data.dataset import FeatureTable, ScanDataset, ValidatedDataset
from covidjax.data.splits import can_hold_out_groups, make_inner_folds, make_validation_mask
from covidjax.data.validation import validate_dataset
from covidjax.errors import InputError
from covidjax.features.extractor import Extractor
from covidjax.features.slice_features import SliceFeatures
from covidjax.heads import HEADS, HeadConfig, HeadState, dense
from covidjax.heads.folds import fit_folds
from covidjax.heads.interface import Rows
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.inference.methods import Method
from covidjax.inference.model import Model, get_short_hashes
from covidjax.inference.ood import add_subspace_check, fit_ood_detector
from covidjax.inference.pooling import compute_slice_weights
from covidjax.training.backbone_trainer import train_network
from covidjax.training.fit_decision import fit_decision
from covidjax.training.fit_options import FitOptions
from covidjax.training.grid_search import search_grid
from covidjax.training.model_card import build_card

CALIBRATION_FOLD_COUNT = 3


class FittedExtractor(NamedTuple):
    """The result of ``fit_extractor``.

    Attributes:
        extractor: None for a feature table.
        dense_state: The dense layer that the backbone was trained under; None if it is frozen.
        validation_mask: The rows that the backbone was not trained on, shape (rows,).
    """

    extractor: Extractor | None
    dense_state: dense.State | None
    validation_mask: np.ndarray


def fit_extractor(
    method: Method, data: ValidatedDataset, validation_mask: np.ndarray, seed: int
) -> FittedExtractor:
    """Train the method's backbone unless it is frozen. The parameters are as in ``fit_model``."""
    if not (method.backbone and method.epochs and isinstance(data, ScanDataset)):
        return FittedExtractor(method.frozen_extractor, None, validation_mask)
    # The head uses these validation rows too, because the backbone overfits its training rows.
    if not validation_mask.any():
        validation_mask = make_validation_mask(data, seed)
    network = train_network(
        method.backbone, data, validation_mask, seed, method.initial_variables, method.region
    )
    return FittedExtractor(network.extractor, network.dense, validation_mask)


def fit_model(
    method: Method, data: ValidatedDataset, validation_mask: np.ndarray, options: FitOptions
) -> Model:
    """Fit a model. Every parameter, setting and threshold is learned from ``data`` alone.

    Args:
        method: The backbones and the head.
        data: The training samples.
        validation_mask: Rows that are held out for early stopping, model selection, calibration
            and the threshold, shape (rows,). It may select no row.
        options: The positive class, the seed and the target sensitivity.
    """
    offsets = None
    if isinstance(data, FeatureTable) and data.features.dtype != np.float32:
        offsets = data.compute_offsets(method.head_config)
        data = validate_dataset(data.round_features(offsets))
    extractor, dense_state, validation_mask = fit_extractor(
        method, data, validation_mask, options.seed
    )
    slices, padded_features = _upload_features(_extract_slice_features(extractor, data))
    rows, config, search_score = _build_head_rows_and_config(
        method, data, slices, padded_features, validation_mask, options
    )
    head = HEADS[method.head]

    holdout_scores = np.full((len(slices.features), len(data.classes)), np.nan)

    def score_holdout_slices(state: HeadState, scan_mask: np.ndarray) -> None:
        is_held_out = scan_mask[slices.scan_indices]
        holdout_scores[is_held_out] = map_rows(head.scores, state, slices.features[is_held_out])

    # Calibration needs class scores from a head that was not fitted on the scored rows.
    needs_holdout = options.calibrated and not method.epochs
    key = jax.random.key(options.seed)
    head_state: HeadState
    if head.fit is None:
        assert dense_state is not None
        head_state = dense_state
    elif head.family and head.has_holdout_scores(config):
        head_state, scores = head.family.fit_rows(key, rows, config)
        if needs_holdout and can_hold_out_groups(data.subset(~validation_mask)):
            holdout_scores[:] = np.asarray(scores)[: len(holdout_scores)]
    else:
        test_masks = []
        if needs_holdout:
            test_masks = make_inner_folds(
                data, validation_mask, CALIBRATION_FOLD_COUNT, options.seed
            )
        # The first fit, which holds nothing out, is the model's own head.
        train_masks = ~np.array([np.zeros(len(data), bool), *test_masks])
        slice_masks = pad_rows(train_masks.T[slices.scan_indices], len(padded_features)).T
        states = fit_folds(method.head, key, rows, config, slice_masks)
        head_state = next(states)
        for test_mask, fold_state in zip(test_masks, states, strict=True):
            score_holdout_slices(fold_state, test_mask)
    if validation_mask.any():
        score_holdout_slices(head_state, validation_mask)

    decision = fit_decision(method, data, holdout_scores, slices.scan_indices, options)
    card = build_card(method, data, options, decision, config, search_score)
    if offsets:
        card["feature_offsets"] = offsets
    ood_detector = fit_ood_detector(slices.features, slices.thumbnails)
    if extractor:
        groups = data.groups[slices.scan_indices]
        ood_detector = add_subspace_check(ood_detector, slices.features, groups)
    return Model(
        card,
        data.preprocessing if isinstance(data, ScanDataset) else Preprocessing(),
        extractor,
        jax.device_get(head_state),
        decision.calibration,
        ood_detector,
        np.unique(get_short_hashes(data)),
    )


def _extract_slice_features(extractor: Extractor | None, data: ValidatedDataset) -> SliceFeatures:
    if isinstance(data, FeatureTable):
        return SliceFeatures.from_matrix(data.features)
    assert extractor is not None
    return extractor.extract_slice_features(data)


def _upload_features(slices: SliceFeatures) -> tuple[SliceFeatures, jax.Array]:
    """Pad the features and put them on the device. On a CPU, the returned slices are a view."""
    row_count = len(slices.features)
    padded = jax.device_put(pad_rows(slices.features, get_padded_length(row_count)))
    thumbnails = slices.thumbnails.copy()  # releases the array that both are views of
    return slices._replace(features=np.asarray(padded)[:row_count], thumbnails=thumbnails), padded


def _build_head_rows_and_config(
    method: Method,
    data: ValidatedDataset,
    slices: SliceFeatures,
    padded_features: jax.Array,
    validation_mask: np.ndarray,
    options: FitOptions,
) -> tuple[Rows, HeadConfig, float | None]:
    """Return the head's padded training rows, one per slice, its config and its search score."""
    # The groups act as patients, so the slices of a volume are never divided between folds.
    metadata = data.rows[["label"]]
    if data.is_grouped or len(slices.scan_indices) > len(data):
        metadata = metadata.assign(patient=data.groups.astype(str))
    metadata = metadata.iloc[slices.scan_indices].reset_index(drop=True)
    table = FeatureTable(metadata, features=slices.features)
    weights = compute_slice_weights(slices.scan_indices)
    is_validation = validation_mask[slices.scan_indices]

    config, search_score = search_grid(
        method.head, method.head_options, table, weights, is_validation, options.seed
    )
    config = set_positive_class(config, data.classes, options)
    labels = data.label_indices(data.classes)[slices.scan_indices]
    arrays = (
        np.eye(len(data.classes), dtype=np.float32)[labels],
        weights,
        table.groups if table.is_grouped else None,
        is_validation if is_validation.any() else None,
    )
    return Rows(padded_features, *pad_rows(arrays, len(padded_features))), config, search_score


def set_positive_class(config: HeadConfig, classes: list[str], options: FitOptions) -> HeadConfig:
    """Return ``config`` with the positive class's index, if it has that field and it is not set."""
    index = getattr(config, "positive", 0)
    if index is not None and index >= len(classes):
        raise InputError(f"`head_options`: positive must be below {len(classes)}, got {index}.")
    if options.positive is None or index is not None:
        return config
    settings: dict[str, Any] = {"positive": classes.index(options.positive)}
    return dataclasses.replace(config, **settings)
