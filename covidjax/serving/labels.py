"""The labels of cases, from manifests and from the names of directories."""

import collections
import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from covidjax.data.dataset import ScanDataset
from covidjax.data.labels import (
    LabelMap,
    check_known_labels,
    is_covid_name,
    map_label,
    normalize_class_name,
)
from covidjax.data.loading import load_sheet_labels
from covidjax.data.read_options import ReadOptions
from covidjax.errors import InputError

logger = logging.getLogger(__name__)


def read_sheet_labels(paths: Sequence[Path], options: ReadOptions) -> dict[Path, str]:
    """Return the labels in the manifests of ``paths``, by each scan's resolved first file."""
    labels: dict[Path, str] = {}
    for path in paths:
        try:
            data = load_sheet_labels(path, options)
        except InputError as error:  # the scans can be reviewed without labels
            logger.warning("The labels in %s are not used. %s", path, error)
            continue
        if isinstance(data, ScanDataset) and "label" in data.rows:
            files = (scan.files[0].resolve() for scan in data.scans)
            labels |= zip(files, data.rows["label"], strict=True)
    return labels


def infer_directory_labels(
    classes: Sequence[str], paths: Sequence[str], label_map: LabelMap
) -> list[str | None]:
    """Return the label of each path's innermost class directory, if it has one.

    Sibling directories are class directories if their labels differ, and one is among ``classes``
    or exactly one is named like COVID. A single directory with such a name may be the project's.

    >>> paths = ["covid/Normal/patient-1/a.png", "covid/flu/b.png", "covid/c.png"]
    >>> infer_directory_labels(["COVID", "normal"], paths, {})
    ['normal', 'flu', None]
    """

    @functools.cache
    def get_label(directory_name: str) -> str:
        return spell_as_class(classes, map_label(directory_name, label_map))

    ancestors = [PurePosixPath(path).parents[:-1] for path in paths]
    child_labels = collections.defaultdict(set)
    for directory in set(itertools.chain.from_iterable(ancestors)):
        child_labels[directory.parent].add(get_label(directory.name))
    class_parents = {
        parent
        for parent, labels in child_labels.items()
        if len(labels) > 1 and (labels & set(classes) or sum(map(is_covid_name, labels)) == 1)
    }
    return [
        next((get_label(item.name) for item in directories if item.parent in class_parents), None)
        for directories in ancestors
    ]


def warn_unknown_labels(classes: Sequence[str], labels: Sequence[str], label_map: LabelMap) -> None:
    """Log a suggested label map if some ``labels`` are not among ``classes``."""
    try:
        check_known_labels(list(dict.fromkeys(labels)), classes, label_map)
    except InputError as error:
        logger.warning("Some cases cannot be checked for mistakes. %s", error)


def spell_as_class(classes: Sequence[str], label: str) -> str:
    """Return the class that ``label`` spells, or else ``label``."""
    key = normalize_class_name(label)
    return next((name for name in classes if normalize_class_name(name) == key), label)
