"""The training options that apply to every method, and checks of the training data."""

import logging
from typing import NamedTuple

import numpy as np

from covidjax.data.dataset import Dataset
from covidjax.data.labels import find_class_index
from covidjax.errors import InputError, format_list

logger = logging.getLogger(__name__)


class FitOptions(NamedTuple):
    """Options for fitting a model.

    Attributes:
        positive: The name of the positive class.
        seed: The seed of all random draws.
        sensitivity: The target sensitivity for the decision threshold.
        calibrated: If false, the head's class scores are used as they are, as in the papers.
    """

    positive: str | None = None
    seed: int = 0
    sensitivity: float | None = None
    calibrated: bool = True


def resolve_fit_options(
    classes: list[str], positive: str | None, seed: int, sensitivity: float | None
) -> FitOptions:
    """Validate the options of :func:`covidjax.train`, and find ``positive`` among ``classes``."""
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise InputError(
            f"`sensitivity` must be a fraction in (0, 1], such as 0.95; got {sensitivity:g}."
        )
    positive_index = find_class_index(classes, positive)
    if positive_index is not None:
        logger.info("The positive class is %s.", classes[positive_index])
        return FitOptions(classes[positive_index], seed, sensitivity)
    if sensitivity is not None:
        raise InputError(
            "`sensitivity` needs a positive class. "
            f"Set `positive` to one of {format_list(classes)}."
        )
    logger.info("No single class is named like COVID, so none is positive. See `positive`.")
    return FitOptions(None, seed)


def check_seed(seed: int) -> None:
    """Raise if NumPy or JAX would reject ``seed``."""
    if not 0 <= seed < 2**32:
        raise InputError(f"`seed` must be between 0 and {2**32 - 1}, got {seed}.")


def check_classes(data: Dataset, training_mask: np.ndarray) -> None:
    """Raise unless the data has at least two classes, each with a row in ``training_mask``."""
    if len(data.classes) < 2:
        content = f"only the class {data.classes[0]!r}" if data.classes else "no training rows"
        raise InputError(
            f"At least two classes are needed, but the data has {content}. "
            "Check the labels and the split."
        )
    if missing := sorted(set(data.classes) - set(data.rows["label"][training_mask])):
        raise InputError(
            f"The split leaves no training rows of the class {format_list(missing)}. "
            "Move some of its patients to the training split."
        )
