"""The card of a newly trained model. ``docs/model-format.md`` describes its keys."""

import dataclasses

import numpy as np

from covidjax.data.dataset import FeatureTable, ScanDataset, ValidatedDataset
from covidjax.heads import HeadConfig
from covidjax.inference.card import ModelCard, PreprocessingSummary
from covidjax.inference.methods import Method
from covidjax.training.fit_decision import Decision
from covidjax.training.fit_options import FitOptions
from covidjax.training.grid_search import get_search_grid
from covidjax.training.provenance import get_library_versions


def build_card(
    method: Method,
    data: ValidatedDataset,
    options: FitOptions,
    decision: Decision,
    head_config: HeadConfig,
    search_score: float | None,
) -> ModelCard:
    """Describe a fit.

    Args:
        method: The backbones and the head.
        data: The training samples.
        options: The options of the fit.
        decision: What was fitted on held-out predictions.
        head_config: The head's settings, after any grid search.
        search_score: The best score of that search.
    """
    class_counts = np.bincount(data.label_indices(data.classes)).tolist()
    feature_names = list(data.feature_names) if isinstance(data, FeatureTable) else []
    preprocessing: PreprocessingSummary | None = None
    if isinstance(data, ScanDataset):
        preprocessing = {
            "window": data.preprocessing.intensity.window,
            "pixel_range": data.preprocessing.intensity.pixel_range,
            "masked": data.preprocessing.is_masked,
        }
    return {
        "notice": "For research only; not for diagnosis.",
        "method": method.name,
        **method.describe_settings(),
        "classes": data.classes,
        "positive": options.positive,
        "sensitivity": options.sensitivity,
        "feature_names": feature_names or None,
        "preprocessing": preprocessing,
        "seed": options.seed,
        "data": {
            "samples": dict(zip(data.classes, class_counts, strict=True)),
            "fingerprint": data.fingerprint,
            "listing": data.listing_hash,
        },
        "versions": get_library_versions(),
        "slice_pooling": decision.pooling,
        "threshold": decision.threshold,
        "is_threshold_balanced": decision.is_threshold_balanced,
        "calibrated_on": decision.holdout_count if options.calibrated else 0,
        "head_settings": dataclasses.asdict(head_config),
        "search_score": search_score,
        "search_grid": {}
        if search_score is None
        else get_search_grid(method.head, method.head_options),
    }
