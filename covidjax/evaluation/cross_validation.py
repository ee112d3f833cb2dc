"""Out-of-fold predictions of a method, and test predictions of a saved model."""

import contextlib
import dataclasses
import logging
from typing import Any

import numpy as np
import pandas as pd

from covidjax.core.streaming import ROW_CHUNK_SIZE
from covidjax.core.threads import limit_blas_threads, map_items_in_threads
from covidjax.data.dataset import Dataset, ScanDataset, ValidatedDataset
from covidjax.data.splits import Fold
from covidjax.data.validation import raise_on_read_errors
from covidjax.inference.methods import Method
from covidjax.inference.model import Model
from covidjax.metrics.classification import Outcomes
from covidjax.runtime import distributed
from covidjax.training.fit_model import fit_model
from covidjax.training.fit_options import FitOptions

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class CrossValidationResult:
    """The predictions of one method. The test of a saved model counts as a single fold.

    Attributes:
        test_data: The rows that were tested, in the order of the data.
        table: Their predictions, with a column ``fold`` that counts from 1.
        models: Each fold's model.
        training_data: Each fold's training data; empty for a saved model.
    """

    test_data: Dataset
    table: pd.DataFrame
    models: list[Model]
    training_data: list[ValidatedDataset]

    @property
    def outcomes(self) -> Outcomes:
        classes = self.models[0].classes
        return Outcomes(
            self.test_data.label_indices(classes),
            self.table["prediction"].map(classes.index).to_numpy(int),
            self.table[[f"p_{name}" for name in classes]].to_numpy(),
            self.test_data.groups,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ProtocolResult:
    """The predictions on one set, and what a report must say of how they were made.

    Attributes:
        method_results: Each method's predictions, on the same rows.
        data: The samples to audit.
        description: The protocol, as a phrase.
        design: The protocol, as keys of ``design`` in ``metrics.json``.
        findings: Sentences on leakage and distribution shift.
        warnings: Sentences on what the protocol cannot show.
        training_overlap: The paths that were left out because of the training data.
        folds: The result of ``tabulate_folds``, if the data was split.
    """

    method_results: dict[str, CrossValidationResult]
    data: ValidatedDataset
    description: str
    design: dict[str, Any]
    findings: list[str]
    warnings: list[str]
    training_overlap: list[str] = dataclasses.field(default_factory=list)
    folds: pd.DataFrame | None = None


def cross_validate(
    method: Method, data: ValidatedDataset, folds: list[Fold], options: FitOptions
) -> CrossValidationResult:
    """Predict each fold's test rows with a model fitted on its training rows.

    Args:
        method: The backbones and the head.
        data: All samples.
        folds: Masks over ``data``.
        options: The options for fitting each model.
    """
    data = method.attach_preprocessing(data)
    slice_count = len(data)
    if method.frozen_extractor and isinstance(data, ScanDataset):
        # This fills the cache for all folds.
        slice_count = len(method.frozen_extractor.extract_slice_features(data).features)
    training_data = [data.subset(fold.train) for fold in folds]

    def run_fold(index: int) -> tuple[Model, pd.DataFrame]:
        if method.epochs:
            message = "Training the network of %s, fold %d of %d."
            logger.info(message, method.name, index + 1, len(folds))
        train_mask, validation_mask, test_mask = folds[index]
        model = fit_model(method, training_data[index], validation_mask[train_mask], options)
        table = _predict_all_rows(model, data.subset(test_mask))
        return model, table.assign(fold=index + 1).set_axis(np.flatnonzero(test_mask))

    # Other hosts, a network or a large fit leave no core idle.
    is_parallel = (
        distributed.get_process_count() == 1 and not method.epochs and slice_count <= ROW_CHUNK_SIZE
    )
    with limit_blas_threads() if is_parallel else contextlib.nullcontext():
        results = list((map_items_in_threads if is_parallel else map)(run_fold, range(len(folds))))
    models = [model for model, _ in results]
    table = pd.concat([table for _, table in results]).sort_index()
    test_data = data.subset(table.index.to_numpy())
    return CrossValidationResult(test_data, table.reset_index(drop=True), models, training_data)


def evaluate_saved_model(model: Model, data: Dataset) -> CrossValidationResult:
    return CrossValidationResult(data, _predict_all_rows(model, data).assign(fold=1), [model], [])


def _predict_all_rows(model: Model, data: Dataset) -> pd.DataFrame:
    table = model.predict(data)
    errors = table.pop("error")
    raise_on_read_errors(data, {row: error for row, error in enumerate(errors) if error})
    return table
