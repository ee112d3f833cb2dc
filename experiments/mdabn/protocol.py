"""MDA-BN's compared networks and ablations, and their tables.

Early stopping and the decision threshold use each fold's validation rows.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import pandas as pd

from covidjax.backbones import BACKBONES, Backbone, recipes
from covidjax.backbones.initialization import get_variable_shapes
from covidjax.data.dataset import ValidatedDataset
from covidjax.data.splits import Fold
from covidjax.evaluation.cross_validation import cross_validate
from covidjax.inference.methods import Method
from covidjax.training.fit_options import FitOptions
from covidjax.training.train_step import Network
from experiments.scoring import compute_percent_metrics

# Accuracy and AUC on 12,910 images: Tables III and IV, and the gains stated for Figure 6.
PUBLISHED_METRICS = {
    "MDA-BN": (95.38, 98.55),
    "Boosted network": (94.92, 97.87),
    "MobileNetV2": (93.07, 97.43),
    "End to end": (94.15, 97.74),
    "The paper's optimiser": (95.38, 98.55),
    "Level 1": (63.92, 65.2),
    "Levels 1–2": (83.41, 90.55),
    "Levels 1–3": (87.55, 93.14),
    "Levels 1–4": (88.51, 94.4),
    "Levels 1–5": (93.12, 97.36),
}
MDABN = BACKBONES["mdabn"]


def _make_variant(**module_fields: Any) -> Backbone:
    """Return MDA-BN with the given fields of its Flax module replaced."""
    return dataclasses.replace(MDABN, module=MDABN.module.clone(**module_fields))


def _make_level_ablations() -> dict[str, Backbone]:
    """Return the variants that aggregate only the first one to five levels."""
    backbones = {}
    for level_count in range(1, 6):
        name = f"Levels 1–{level_count}" if level_count > 1 else "Level 1"
        levels = tuple(range(1, level_count + 1))
        backbones[name] = _make_variant(levels=levels, use_global_pooling=False)
    return backbones


COMPARED_BACKBONES = {
    "MDA-BN": MDABN,
    "Boosted network": BACKBONES["mdabn-boosted"],
    "MobileNetV2": BACKBONES["mobilenetv2"],
}
ABLATED_BACKBONES = _make_level_ablations() | {
    "End to end": dataclasses.replace(_make_variant(freeze_batch_stats=False), base=None),
    "The paper's optimiser": dataclasses.replace(
        MDABN,
        recipe=dataclasses.replace(
            recipes.MDABN_PAPER, hidden_width=recipes.MDABN_AGGREGATION.hidden_width
        ),
        base=dataclasses.replace(BACKBONES["mdabn-boosted"], recipe=recipes.MDABN_PAPER),
    ),
}


class NetworkResult(NamedTuple):
    """A network's size and its out-of-fold predictions.

    Attributes:
        parameter_count: The number of parameters, including those of the dense layers.
        predictions: The output of ``Model.predict``, plus ``label``, ``modality`` and ``fold``.
    """

    parameter_count: int
    predictions: pd.DataFrame


def evaluate_network(
    backbone: Backbone,
    method: Method,
    data: ValidatedDataset,
    folds: list[Fold],
    positive_class: str,
) -> NetworkResult:
    """Train and test ``backbone`` on each fold.

    Args:
        backbone: The network, which replaces that of ``method``.
        method: Supplies the head and the pretrained weights.
        data: All samples.
        folds: Masks over ``data``.
        positive_class: The name of the positive class.
    """
    result = cross_validate(method.with_backbone(backbone), data, folds, FitOptions(positive_class))
    test_rows = result.test_data.rows
    assert backbone.recipe is not None
    network = Network(backbone.module, len(data.classes), backbone.recipe.hidden_width)
    shapes = jax.tree.leaves(get_variable_shapes(network, backbone.image_size)["params"])
    predictions = result.table.assign(
        label=test_rows["label"], modality=test_rows.get("modality", "all")
    )
    return NetworkResult(sum(shape.size for shape in shapes), predictions)


def build_network_table(
    results: dict[str, NetworkResult], classes: list[str], positive_class: str, fold_count: int
) -> pd.DataFrame:
    """Return each network's metrics, pooled and per modality, as pooled ones are optimistic.

    Args:
        results: The results, keyed by the names in ``PUBLISHED_METRICS``.
        classes: The names of all classes.
        positive_class: The name of the positive class.
        fold_count: Only the predictions of the first ``fold_count`` folds are scored.
    """
    rows = []
    for name, (parameter_count, predictions) in results.items():
        predictions = predictions[predictions["fold"] <= fold_count]
        subsets = {"all": predictions} | dict(list(predictions.groupby("modality")))
        for modality, subset in subsets.items():
            accuracy, auc = PUBLISHED_METRICS[name] if modality == "all" else (None, None)
            rows.append(
                {"network": name, "millions": parameter_count / 1e6, "modality": modality}
                | _compute_metrics(subset, classes, positive_class)
                | {"published accuracy": accuracy, "published auc": auc}
            )
    return pd.DataFrame(rows)


def build_fold_table(
    result: NetworkResult, classes: list[str], positive_class: str
) -> pd.DataFrame:
    """Return each fold's decision threshold and metrics."""
    return pd.DataFrame(
        {"fold": fold, "threshold": predictions["threshold"].iloc[0]}
        | _compute_metrics(predictions, classes, positive_class)
        for fold, predictions in result.predictions.groupby("fold")
    )


def _compute_metrics(
    predictions: pd.DataFrame, classes: list[str], positive_class: str
) -> dict[str, float]:
    """Return metrics in percent, including the false positive rate at 100 % sensitivity."""
    labels = predictions["label"].map(classes.index).to_numpy()
    predicted = predictions["prediction"].map(classes.index).to_numpy()
    probabilities = predictions[[f"p_{name}" for name in classes]].to_numpy()
    positive_scores = predictions[f"p_{positive_class}"]
    is_positive = predictions["label"] == positive_class
    # Each fold has its own network, and therefore its own threshold for 100 % sensitivity.
    thresholds = positive_scores.where(is_positive).groupby(predictions["fold"]).transform("min")
    false_positive_percent = 100 * (positive_scores >= thresholds)[~is_positive].mean()
    positive_index = classes.index(positive_class)
    metrics = compute_percent_metrics(labels, probabilities, positive_index, predicted)
    return metrics | {"false positives at full sensitivity": false_positive_percent}
