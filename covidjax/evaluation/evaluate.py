"""The public ``evaluate`` function: cross-validation of methods, or a test of saved models."""

import dataclasses
import logging
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from covidjax.data.dataset import Dataset
from covidjax.data.labels import normalize_column_name
from covidjax.data.loading import DataSource
from covidjax.data.read_options import ReadOptions
from covidjax.errors import InputError
from covidjax.evaluation import findings, inputs, method_testing, validity_warnings
from covidjax.evaluation.audit import audit_dataset
from covidjax.evaluation.cross_validation import ProtocolResult
from covidjax.evaluation.model_testing import run_external_test, run_saved_model_test
from covidjax.evaluation.repeats import repeat_cross_validation
from covidjax.evaluation.result import Evaluation
from covidjax.evaluation.scoring import resolve_subgroup_columns, score_results
from covidjax.features.weight_assignment import Weights, format_weights
from covidjax.inference.methods import apply_head_options, resolve_method
from covidjax.inference.model import Model
from covidjax.inference.thresholds import describe_decision_rule
from covidjax.training.fit_options import FitOptions, check_classes, check_seed, resolve_fit_options
from covidjax.training.provenance import build_provenance

logger = logging.getLogger(__name__)

MAX_REPEATS = 1000
REPORTED_CARD_KEYS = (
    "region",
    "features",
    "head",
    "head_settings",
    "pretrained_weights",
    "weights_revisions",
    "epochs",
    "recipe",
    "calibrated_on",
)


def evaluate(
    data: DataSource,
    methods: str | Sequence[str] | None = None,
    *,
    model: inputs.ModelSources | None = None,
    external: inputs.DataSources = (),
    split: str | None = None,
    folds: int | None = None,
    fold_column: str | Path | None = None,
    repeats: int | None = None,
    features: str | None = None,
    head: str | None = None,
    head_options: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    weights: Weights = None,
    region: str | None = None,
    seed: int = 0,
    positive: str | None = None,
    sensitivity: float | None = None,
    by: str | Sequence[str] = (),
    read_options: ReadOptions = ReadOptions(),  # noqa: B008  # immutable
) -> Evaluation:
    """Train and test each method on the same folds, or test saved models; and audit the data.

    Parameters that are not listed here are as in :func:`covidjax.train`.

    Args:
        data: Class directories, a manifest, a feature table, a DataFrame, or a ``Dataset``.
        methods: The names of the methods to compare.
        model: A model or its directory, or a list or dictionary of them, to test on the data's
            test rows, or on all rows if it has none.
        external: Another set, or a list or dictionary of them. Each method is trained on ``data``
            and tested on all of their rows, except those that they share with it.
        split: "patient", "image", "given" or "source". The default is the data's own split if it
            has one, and otherwise folds by patient.
        folds: The number of folds, 5 by default. If set, the data's own split is ignored.
        fold_column: The column that gives each row's fold, or the path of a ``folds.csv``.
        repeats: The number of seeds, from ``seed`` on, to repeat the cross-validation with.
        by: Columns for subgroup results, in addition to ``source`` and ``modality``.
        read_options: The options of :func:`covidjax.load_dataset`, as the command line passes them.
    """
    check_seed(seed)
    _check_repeats(repeats)
    by = [by] if isinstance(by, str) else list(by)
    names = None
    if methods is not None:
        names = (methods,) if isinstance(methods, str) else tuple(dict.fromkeys(methods))
    if names == ():
        raise InputError(
            "`methods` is empty. Name at least one method, or omit it for the default."
        )
    arguments: dict[str, object] = {
        "method": names,
        "features": features,
        "head": head,
        "head_option": head_options or None,
        "epochs": epochs,
        "weights": format_weights(weights),
        "region": region,
        "folds": folds,
        "fold_column": fold_column and Path(fold_column),
        "repeats": repeats,
        "sensitivity": sensitivity,
    }
    models: Mapping[str, Model] = {}
    if model is not None:
        _check_no_training_arguments(arguments | {"split": None if split == "given" else split})
        models = inputs.load_models(model)
        sources = inputs.list_sources(model)
        file_names = ["MODEL" if isinstance(item, Model) else Path(item).name for item in sources]
        arguments["model"] = _qualify_file_names(file_names, models)
    external_sets: Mapping[str, Dataset]
    data, external_sets = inputs.load_evaluation_sets(
        data, external, read_options, models, fold_column
    )
    data = inputs.attach_subgroup_features(data, by)
    external_sets = {k: inputs.attach_subgroup_features(v, by) for k, v in external_sets.items()}
    subgroup_columns = _resolve_all_subgroup_columns([data, *external_sets.values()], by)
    logger.info("The data holds %s.", data.describe())
    file_names = [item.name for item in external_sets.values()]
    arguments["external"] = _qualify_file_names(file_names, external_sets)
    arguments |= {"split": split, "positive": positive, "by": by}

    training_data = None
    if models:
        first_model = next(iter(models.values()))
        positive = positive or first_model.positive
        options = resolve_fit_options(first_model.classes, positive, seed, None)
        protocol = run_saved_model_test(models, data, split)
        evaluation = _build_evaluation(protocol, options, subgroup_columns[0])
    else:
        resolved_methods = [
            resolve_method(data, name, features, head, epochs, weights, region)
            for name in names or (None,)
        ]
        resolved_methods = apply_head_options(resolved_methods, head_options)
        check_classes(data, np.ones(len(data), bool))
        options = resolve_fit_options(data.classes, positive, seed, sensitivity)
        plan = method_testing.resolve_fold_plan(data, split, folds, fold_column)
        plan.make_folds(data, seed)  # fails early, before any file is read
        data, external_sets = method_testing.validate_sets(resolved_methods, data, external_sets)
        protocol = method_testing.run_cross_validation(
            resolved_methods, data, plan, options, bool(external_sets)
        )
        evaluation = _build_evaluation(protocol, options, subgroup_columns[0])
        if repeats and repeats > 1:
            evaluation.metrics["design"]["repeat_count"] = int(repeats)
            for method in resolved_methods:
                evaluation.metrics["methods"][method.name]["repeats"] = repeat_cross_validation(
                    method, protocol, plan, options, repeats
                )
        if external_sets:
            training_data = method_testing.get_final_training_data(protocol)
            models = method_testing.fit_final_models(resolved_methods, protocol, options)

    for (name, item), columns in zip(external_sets.items(), subgroup_columns[1:], strict=True):
        test = run_external_test(models, name, item, training_data)
        evaluation.external[name] = _build_evaluation(test, options, columns)
    metrics = evaluation.metrics
    metrics["external"] = {name: item.metrics for name, item in evaluation.external.items()}
    metrics["findings"][:0] = findings.list_external_findings(
        metrics["methods"], metrics["external"]
    )
    # The command also has the filters that only an external set has the column for.
    all_options = data.read_options.with_overrides(ReadOptions(where=read_options.where))
    command_data = dataclasses.replace(protocol.data, read_options=all_options)
    metrics.update(build_provenance("evaluate", command_data, seed, arguments))
    return evaluation


def _check_repeats(repeats: int | None) -> None:
    if repeats is None or (isinstance(repeats, numbers.Integral) and 1 <= repeats <= MAX_REPEATS):
        return
    raise InputError(f"`repeats` must be an integer from 1 to {MAX_REPEATS}, got {repeats!r}.")


def _check_no_training_arguments(arguments: dict[str, object]) -> None:
    names = [name for name, value in arguments.items() if value is not None]
    if names:
        plural_names = {"method": "methods", "head_option": "head_options"}
        parameters = ", ".join(f"`{plural_names.get(name, name)}`" for name in names)
        raise InputError(f"`model` is tested without training or splitting. Omit {parameters}.")


def _qualify_file_names(file_names: list[str], report_names: Iterable[str]) -> list[str]:
    """Prefix a file name with its directory's name if the report needs that to distinguish it."""
    pairs = zip(file_names, report_names, strict=True)
    return [name if name.endswith(f"/{file_name}") else file_name for file_name, name in pairs]


def _resolve_all_subgroup_columns(datasets: list[Dataset], by: list[str]) -> list[list[str]]:
    """Return each set's subgroup columns. A column in ``by`` must be in at least one set."""
    available = [set(map(normalize_column_name, item.rows)) for item in datasets]
    unknown = [name for name in by if normalize_column_name(name) not in set.union(*available)]
    return [
        resolve_subgroup_columns(
            item, unknown + [name for name in by if normalize_column_name(name) in names]
        )
        for item, names in zip(datasets, available, strict=True)
    ]


def _build_evaluation(
    protocol: ProtocolResult, options: FitOptions, subgroup_columns: list[str]
) -> Evaluation:
    """Score the predictions of one set, and audit it."""
    results = protocol.method_results
    metrics = score_results(results, options.positive, subgroup_columns, options.seed)
    audit = audit_dataset(protocol.data, options.seed)
    method_findings = []
    for name, result in results.items():
        cards = [model.card for model in result.models]
        method = metrics["methods"][name]
        method["settings"] = {k: v for k, v in cards[0].items() if k in REPORTED_CARD_KEYS}
        method["decision_rule"] = describe_decision_rule(cards)
        if cards[0]["threshold"] is not None and cards[0]["positive"] != options.positive:
            method["decision_rule"] += f", with {cards[0]['positive']} as its positive class"
        method_findings += findings.list_method_findings(name, method, audit["shortcuts"], cards[0])
    first_result = next(iter(results.values()))
    classes = first_result.models[0].classes
    test_set_warnings = validity_warnings.list_test_set_warnings(first_result.test_data, classes)
    design = {"fold_count": len(first_result.models), "fold_column": None, "repeat_count": 1}
    design["kept_overlap_count"] = 0
    metrics |= {
        "protocol": protocol.description,
        "design": design | {"data_name": protocol.data.name} | protocol.design,
        "tested": first_result.test_data.describe(),
        "training_overlap": protocol.training_overlap,
        "classes": classes,
        "positive": options.positive,
        "findings": protocol.findings + method_findings + findings.list_audit_findings(audit),
        "warnings": test_set_warnings + protocol.warnings,
        "audit": audit,
    }
    return Evaluation(metrics, results, protocol.data, protocol.folds)
