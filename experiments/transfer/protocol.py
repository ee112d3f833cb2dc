"""Training on each source and testing on every source."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covidjax.data.dataset import ValidatedScans
from covidjax.data.duplicates import compute_sketches, match_sketches
from covidjax.data.splits import DEFAULT_FOLD_COUNT, make_folds
from covidjax.errors import InputError
from covidjax.evaluation.cross_validation import cross_validate, evaluate_saved_model
from covidjax.inference.methods import resolve_method
from covidjax.training.fit_model import fit_model
from covidjax.training.fit_options import FitOptions
from experiments.presentation import track_steps
from experiments.scoring import compute_percent_metrics
from experiments.transfer.sources import POSITIVE_CLASS

Variants = Mapping[str, Mapping[str, Any]]  # title -> the options of ``covidjax.train``

VARIANTS: Variants = {
    "fusion": {},
    "fusion, whole image": {"region": "image"},
    "BLCov": {"method": "blcov"},
}
DESIGN_VARIANTS: Variants = {
    "fusion": {},
    "linear head": {"head": "ridge"},
    "dinov2-texture": {"features": "dinov2-texture"},
    "resnet18-texture": {"features": "resnet18-texture"},
    "both networks": {"features": "resnet18-texture+dinov2-texture"},
}


def evaluate_transfer(
    variants: Variants, sources: Mapping[str, ValidatedScans], seed: int
) -> Iterator[dict[str, object]]:
    """Yield the metrics of each method for each ordered pair of ``sources``.

    A source is tested against itself in five folds by patient. Between sources, the test images
    that are also in the training source are left out. All methods get the same scans.
    """
    any_source = next(iter(sources.values()))
    methods = {title: resolve_method(any_source, **options) for title, options in variants.items()}
    options = FitOptions(POSITIVE_CLASS, seed)
    datasets = {}
    for name in track_steps(sources, "Preparing sources"):
        data = sources[name]
        for method in methods.values():
            data = method.drop_lungless_scans(data)
        datasets[name] = data
    sketches = {name: compute_sketches(data) for name, data in datasets.items()}

    for title in track_steps(methods, "Methods"):
        method = methods[title]
        for training_name in track_steps(datasets, "Training sources"):
            training_data = datasets[training_name]
            no_rows = np.zeros(len(training_data), bool)
            model = fit_model(method, method.attach_preprocessing(training_data), no_rows, options)
            for test_name, test_data in datasets.items():
                if test_name == training_name:
                    folds = make_folds(test_data, "patient", DEFAULT_FOLD_COUNT, seed)
                    result = cross_validate(method, test_data, folds, options)
                else:
                    is_shared = match_sketches(sketches[test_name], sketches[training_name])
                    test_data = test_data.subset(~is_shared)
                    if len(test_data.classes) < 2:
                        raise InputError(
                            f"{test_name} lacks a class without the images that are also in "
                            f"{training_name}. Pass independent datasets."
                        )
                    result = evaluate_saved_model(model, test_data)
                labels, predicted, probabilities, _ = result.outcomes
                positive_index = model.classes.index(POSITIVE_CLASS)
                metrics = compute_percent_metrics(labels, probabilities, positive_index, predicted)
                yield {
                    "method": title,
                    "trained on": training_name,
                    "tested on": test_name,
                    "tested": len(labels),
                    "AUC": metrics["auc"] / 100,
                    **{key: metrics[key] for key in ("accuracy", "sensitivity", "specificity")},
                    "unfamiliar": 100 * result.table["unfamiliar"].mean(),
                }
