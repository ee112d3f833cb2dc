"""The types of a model card. ``docs/model-format.md`` describes each key."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class MethodSettings(TypedDict):
    """The keys that describe the method. A model of a feature table lacks the optional ones."""

    features: str | None
    backbones: dict[str, dict[str, Any]]
    head: str
    region: str | None
    pretrained_weights: NotRequired[str | None]
    weights_revisions: NotRequired[dict[str, str]]
    epochs: NotRequired[int]
    recipe: NotRequired[dict[str, Any] | None]


class PreprocessingSummary(TypedDict):
    window: Sequence[float]
    pixel_range: Sequence[float] | None
    masked: bool


class SlicePooling(TypedDict):
    """The disease's class, and the sharpness r with which its log-odds are pooled over slices."""

    class_index: int
    sharpness: float


class DataSummary(TypedDict):
    samples: dict[str, int]
    fingerprint: str
    listing: NotRequired[str]


class ModelCard(MethodSettings):
    notice: str
    method: str
    classes: list[str]
    positive: str | None
    sensitivity: float | None
    feature_names: list[str] | None
    feature_offsets: NotRequired[list[float]]
    preprocessing: PreprocessingSummary | None
    seed: int
    data: DataSummary
    versions: dict[str, str]
    slice_pooling: SlicePooling | None
    threshold: float | None
    is_threshold_balanced: NotRequired[bool]
    calibrated_on: int
    head_settings: dict[str, Any]
    search_score: float | None
    search_grid: NotRequired[dict[str, list[float]]]
