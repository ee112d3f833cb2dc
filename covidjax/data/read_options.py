"""The options that control how a dataset is read."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from covidjax.data.labels import LabelMap, compose_label_maps
from covidjax.errors import InputError
from covidjax.imaging.preprocessing_steps import WINDOWS, NormalizeIntensity

NumberPair = str | Sequence[float]


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The validated options of :func:`covidjax.load_dataset`. A false value means "not set"."""

    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    label_map: LabelMap = dataclasses.field(default_factory=dict)
    where: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    image_directory: Path | None = None
    patient_from: str | None = None
    window: tuple[float, float] | None = None
    pixel_range: tuple[float, float] | None = None
    skip_unreadable: bool = False

    @property
    def intensity(self) -> NormalizeIntensity:
        """The preprocessing step for ``window`` and ``pixel_range``."""
        return NormalizeIntensity(self.window or WINDOWS["lung"], self.pixel_range)

    def with_overrides(self, overrides: "ReadOptions") -> "ReadOptions":
        """Return a copy with the options that are set in ``overrides`` replaced.

        Label maps and row filters accumulate, because the data has been through both.
        """
        changes = {name: value for name, value in vars(overrides).items() if value}
        changes["label_map"] = compose_label_maps(self.label_map, overrides.label_map)
        changes["where"] = {**self.where, **overrides.where}
        return dataclasses.replace(self, **changes)


def parse_columns(columns: Mapping[str, str | int] | None) -> dict[str, str]:
    """Return the name or number of each column as text."""
    return {column: str(name) for column, name in _list_items(columns, "`columns`")}


def parse_label_map(label_map: Mapping[Any, Any] | None) -> dict[str, str]:
    """Return the patterns and classes as text, with "" for the rows to drop.

    >>> parse_label_map({1: "COVID", "*": None})
    {'1': 'COVID', '*': ''}
    """
    items = _list_items(label_map, "`label_map`")
    return {pattern: _convert_to_text(name) for pattern, name in items}


def parse_where(where: Mapping[str, Any] | None) -> dict[str, tuple[str, ...]]:
    """Return the accepted values of each column as text.

    >>> parse_where({"view": "PA", "fold": [1, 2]})
    {'view': ('PA',), 'fold': ('1', '2')}
    """
    filters = {}
    for column, values in _list_items(where, "`where`"):
        is_collection = isinstance(values, Iterable) and not isinstance(values, str)
        filters[column] = tuple(map(_convert_to_text, values if is_collection else [values]))
    return filters


def parse_image_directory(image_directory: str | Path | None) -> Path | None:
    """Return the absolute path of an existing directory."""
    if image_directory is None:
        return None
    if not isinstance(image_directory, str | os.PathLike):
        raise InputError(f"`image_directory` must be a path, got {image_directory!r}.")
    directory = Path(image_directory).expanduser().absolute()
    if not directory.is_dir():
        raise InputError(f"`image_directory` must be an existing directory, got {directory}.")
    return directory


def _convert_to_text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _list_items(mapping: Mapping[Any, Any] | None, parameter: str) -> list[tuple[str, Any]]:
    if not isinstance(mapping, Mapping | None):
        raise InputError(f"{parameter} must be a dictionary, got {mapping!r}.")
    return [(_convert_to_text(key), value) for key, value in (mapping or {}).items()]


def parse_window(window: NumberPair | None) -> tuple[float, float] | None:
    """Return the (center, width) of a CT window, given by name or as two numbers.

    >>> parse_window("Bone"), parse_window("-500, 1400")
    ((400.0, 1800.0), (-500.0, 1400.0))
    """
    if window is None:
        return None
    numbers = WINDOWS.get(str(window).strip().lower()) or _parse_number_pair(window)
    if not numbers or numbers[1] <= 0:
        raise InputError(
            f"`window` must be {', '.join(WINDOWS)}, or CENTER,WIDTH with a positive width; "
            f"got {window!r}."
        )
    return numbers


def parse_pixel_range(pixel_range: NumberPair | None) -> tuple[float, float] | None:
    """Return the stored values of black and white, given as text or as two numbers."""
    if pixel_range is None:
        return None
    numbers = _parse_number_pair(pixel_range)
    if not numbers or numbers[0] >= numbers[1]:
        raise InputError(f"`pixel_range` must be LOW,HIGH with LOW < HIGH, got {pixel_range!r}.")
    return numbers


def _parse_number_pair(pair: NumberPair) -> tuple[float, float] | None:
    values = re.split(r"[,;/\s]+", pair.strip()) if isinstance(pair, str) else pair
    try:
        first, second = map(float, values)
    except (TypeError, ValueError):
        return None
    return (first, second) if math.isfinite(first + second) else None
