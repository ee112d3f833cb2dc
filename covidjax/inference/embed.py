"""Conversion of scans to a feature table."""

import dataclasses
from pathlib import Path

import numpy as np

from covidjax.backbones import BACKBONES
from covidjax.data.dataset import FeatureTable, ScanDataset
from covidjax.data.duplicates import assign_duplicate_groups
from covidjax.data.loading import Inputs, load_dataset
from covidjax.data.sources.feature_table import DUPLICATE_GROUP_COLUMN, LEARNED_FROM_COLUMN
from covidjax.data.sources.manifest import COLUMN_NAMES
from covidjax.data.validation import validate_dataset
from covidjax.errors import InputError
from covidjax.features.lung_validation import drop_lungless_scans
from covidjax.features.weight_assignment import Weights
from covidjax.inference.methods import Method, resolve_method
from covidjax.inference.model import Model, get_short_hashes, load_model
from covidjax.inference.pooling import extract_pooled_features
from covidjax.runtime import distributed
from covidjax.storage.atomic_write import check_output_file, write_file_atomically, write_npz

DEFAULT_FEATURES = "resnet18"


def embed(
    data: Inputs,
    features: str | None = None,
    *,
    weights: Weights = None,
    region: str | None = None,
    model: Model | str | Path | None = None,
    out: str | Path | None = None,
) -> FeatureTable:
    """Return the features of scans as a table, which ``train`` and ``evaluate`` accept as data.

    Args:
        data: Class directories, a manifest, a flat directory of images, a loaded ``Dataset``,
            or paths and arrays as in :meth:`covidjax.Model.predict`.
        features: Backbones that need no training, joined by "+". The default is ResNet-18.
        weights: Other pretrained weights, as in :func:`covidjax.train`.
        region: "image", the default, or "lungs".
        model: A model, or its directory, whose extractor to use instead of ``features``.
        out: An ``.npz`` file to write the table to.
    """
    output_file = None if out is None else check_output_file(out, ".npz")
    scans = load_dataset(data, labelled=False)
    if not isinstance(scans, ScanDataset):
        raise InputError(f"The data must be scans, but {scans.name} is a feature table already.")
    if model is None:
        method = _resolve_frozen_method(scans, features or DEFAULT_FEATURES, weights, region)
        assert method.frozen_extractor is not None
        extractor = method.frozen_extractor
        scans = method.attach_preprocessing(scans)
    elif features or weights or region:
        raise InputError("`model` has its own extractor. Omit `features`, `weights` and `region`.")
    else:
        model = model if isinstance(model, Model) else load_model(model)
        if model.extractor is None:
            raise InputError(
                "`model` was trained on a feature table, so it has no extractor. Use `features`."
            )
        extractor = model.extractor
        scans = model.attach_preprocessing(scans)
        assert isinstance(scans, ScanDataset)
    validated = drop_lungless_scans(validate_dataset(scans), extractor)
    if "label" in validated.rows:
        validated = assign_duplicate_groups(validated)
    table = validated.convert_type(
        FeatureTable, features=extract_pooled_features(extractor, validated)
    )
    if isinstance(model, Model) and model.card["epochs"]:
        is_training_scan = np.isin(get_short_hashes(validated), model.training_hashes)
        rows = table.rows.assign(**{LEARNED_FROM_COLUMN: is_training_scan.astype(str)})
        table = dataclasses.replace(table, rows=rows)
    if output_file:
        distributed.run_on_primary_host(lambda: _write_table(table, output_file))
    return table


def _resolve_frozen_method(
    scans: ScanDataset, features: str, weights: Weights, region: str | None
) -> Method:
    epochs = 0 if features in BACKBONES and BACKBONES[features].is_usable_frozen else None
    method = resolve_method(scans, None, features, None, epochs, weights, region or "image")
    if method.epochs:
        raise InputError(
            f"`features={features!r}` must be trained first. Train a model and pass it as `model`."
        )
    return method


def _write_table(table: FeatureTable, output_file: Path) -> None:
    rows = table.rows
    if table.duplicate_group_ids is not None:
        rows = rows.assign(**{DUPLICATE_GROUP_COLUMN: table.duplicate_group_ids})
    columns = [name for name in COLUMN_NAMES if name != "mask"]
    columns += [LEARNED_FROM_COLUMN, DUPLICATE_GROUP_COLUMN]
    with write_file_atomically(output_file) as staging_path:
        write_npz(table.features, rows.filter(columns), staging_path)
