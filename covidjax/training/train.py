"""The public ``train`` function."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from covidjax.data.dataset import ValidatedDataset, ValidatedScans
from covidjax.data.duplicates import assign_duplicate_groups, compute_sketches
from covidjax.data.loading import DataSource, load_dataset
from covidjax.data.splits import get_given_fold
from covidjax.data.validation import validate_dataset
from covidjax.features.weight_assignment import Weights
from covidjax.inference.methods import apply_head_options, resolve_method
from covidjax.inference.model import Model
from covidjax.inference.thresholds import describe_decision_rule
from covidjax.training.fit_model import fit_model
from covidjax.training.fit_options import check_classes, check_seed, resolve_fit_options

logger = logging.getLogger(__name__)


def train(
    data: DataSource,
    method: str | None = None,
    *,
    features: str | None = None,
    head: str | None = None,
    head_options: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    weights: Weights = None,
    region: str | None = None,
    seed: int = 0,
    positive: str | None = None,
    sensitivity: float | None = None,
) -> Model:
    """Train a model.

    If the data has a split, its ``test`` rows are never read, and neither the backbone nor the
    head is fitted on its ``val`` rows. Those serve early stopping, model selection, calibration and
    the threshold.

    Args:
        data: Class directories, a manifest, a feature table, a DataFrame, or a ``Dataset``.
        method: A named method. The default is "fusion".
        features: A backbone to use instead of the method's, or several: "resnet18+radiomics".
        head: A head to use instead of the method's.
        head_options: Values for fields of the head's config, such as ``{"n_hidden": 200}``.
        epochs: The maximum number of epochs for the backbone. 0 keeps a pretrained one frozen.
        weights: Other pretrained weights, or a list of them: a hub name, a directory, a safetensors
            file, or AlexNet as ONNX. "NAME=PATH" or a mapping names the backbone that each is for.
        region: "lungs" or "image", instead of the method's. The default method reads the lungs,
            and the papers' methods read the whole image.
        seed: The seed of all random draws.
        positive: The positive class. The default is the one named like COVID, if any.
        sensitivity: If set, the decision threshold is chosen to reach this sensitivity on
            out-of-fold predictions.
    """
    check_seed(seed)
    data = load_dataset(data)
    resolved_method = resolve_method(data, method, features, head, epochs, weights, region)
    [resolved_method] = apply_head_options([resolved_method], head_options)
    data = data.subset(get_given_fold(data).train)
    check_classes(data, ~data.in_split("val"))
    options = resolve_fit_options(data.classes, positive, seed, sensitivity)
    data = validate_dataset(resolved_method.attach_preprocessing(data))
    data = assign_duplicate_groups(resolved_method.drop_lungless_scans(data))
    logger.info("Training on %s.", data.describe())
    validation_mask = data.in_split("val")
    if validation_mask.any():
        message = "Of these, the %d val rows are held out for model selection and calibration."
        logger.info(message, validation_mask.sum())
    check_classes(data, ~validation_mask)  # again, as unreadable scans may have been dropped
    model = fit_model(resolved_method, data, validation_mask, options)
    if (threshold := model.card["threshold"]) is not None:
        rule = describe_decision_rule([model.card])
        logger.info(
            "%s is predicted from a probability of %.3g: %s.", model.positive, threshold, rule
        )
    return add_training_sketches(model, data).with_saliency_baselines(data)


def add_training_sketches(model: Model, data: ValidatedDataset) -> Model:
    """Return a copy of ``model`` that recognizes near duplicates of its training scans."""
    if not isinstance(data, ValidatedScans):
        return model
    return dataclasses.replace(model, training_sketches=compute_sketches(data))
