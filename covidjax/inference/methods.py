"""The named methods, each a region, backbones and a head, and their resolution from options."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from covidjax.backbones import BACKBONES, Backbone
from covidjax.backbones.initialization import Variables
from covidjax.data.dataset import (
    Dataset,
    DatasetT,
    FeatureTable,
    ScanDataset,
    ValidatedScans,
    ValidatedT,
)
from covidjax.errors import InputError, get_registry_entry
from covidjax.features.extractor import Extractor
from covidjax.features.lung_validation import drop_lungless_scans
from covidjax.features.pretrained import (
    WeightsFile,
    configure_backbone,
    download_weights,
    load_weights,
)
from covidjax.features.regions import WHOLE_IMAGE, Region
from covidjax.features.weight_assignment import Weights, assign_weights, parse_weights
from covidjax.heads import HEADS, HeadConfig
from covidjax.heads.options import list_option_names, parse_head_options
from covidjax.inference.card import MethodSettings
from covidjax.inference.serialization import encode_backbone, encode_recipe

logger = logging.getLogger(__name__)


class Preset(NamedTuple):
    """The options that a method's name stands for. ``head_options`` are for its own features."""

    features: str
    head: str
    region: str = "image"
    head_options: Mapping[str, Any] = {}


METHODS = {
    # Within one source, holdout error prefers smaller penalties, which overfit that source.
    "fusion": Preset(
        "dinov2-compact", "kernel", "lungs", {"gamma": 0.5, "penalty": (1, 3, 10, 30, 100)}
    ),
    "bddln": Preset("bddln", "bagged-dln"),
    "blcov": Preset("radiomics", "ccbls-paper"),
    "dcnet-s": Preset("dcnet", "snn"),
    "dcnet-e": Preset("dcnet", "elm"),
    "dcnet-r": Preset("dcnet", "rvfl"),
    "mdabn": Preset("mdabn", "dense"),
}
DEFAULT_METHOD = "fusion"
# The backbone that is trained if only ``epochs`` is set, as that of the default stays frozen.
DEFAULT_FINE_TUNED_BACKBONE = "resnet18"


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """A backbone, and the weights file that the user supplied for it, if any."""

    backbone: Backbone
    file: WeightsFile | None = None

    @property
    def weights_source(self) -> str | None:
        """The name of the pretrained weights in a model card, if there are any."""
        if self.file:
            return self.file.hub_name or "a local file"
        return self.backbone.pretrained.hub_name if self.backbone.pretrained else None

    @property
    def revision(self) -> str | None:
        """The hub commit of the pretrained weights."""
        weights = self.file or self.backbone.pretrained
        return weights.revision if weights else None

    def load_variables(self) -> Variables:
        """Return the pretrained variables, which are empty if there are no pretrained weights."""
        if not self.weights_source:
            return {}
        file = self.file or download_weights(self.weights_source, self.revision)
        return load_weights(self.backbone, file.path)


@dataclasses.dataclass(frozen=True)
class Method:
    """A resolved method.

    Attributes:
        name: Its name in reports.
        parts: The backbones; empty for a feature table. Only a single backbone can be trained.
        head: A key of ``HEADS``.
        region: What the backbones see of a scan.
        head_options: Fields of the head's config that differ from the registered ones.
    """

    name: str
    parts: tuple[BackboneSpec, ...]
    head: str
    region: Region = WHOLE_IMAGE
    head_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def backbone(self) -> Backbone | None:
        """The first backbone."""
        return self.parts[0].backbone if self.parts else None

    @property
    def head_config(self) -> HeadConfig:
        """The head's settings, before any grid search."""
        return dataclasses.replace(HEADS[self.head].config, **self.head_options)

    @property
    def epochs(self) -> int:
        """The maximum number of epochs that the backbone is trained for."""
        return self.backbone.recipe.epochs if self.backbone and self.backbone.recipe else 0

    @functools.cached_property
    def initial_variables(self) -> Variables:
        """The first backbone's pretrained variables."""
        return self.parts[0].load_variables()

    @functools.cached_property
    def frozen_extractor(self) -> Extractor | None:
        """The extractor, if the method has backbones and does not train them."""
        if self.epochs or not self.parts:
            return None
        extractors = [Extractor(part.backbone, part.load_variables()) for part in self.parts]
        return Extractor.from_parts(extractors, self.region)

    def attach_preprocessing(self, data: DatasetT) -> DatasetT:
        """Return ``data`` with this method's steps. The lung region applies masks itself."""
        if not isinstance(data, ScanDataset):
            return data
        if not self.region.is_lungs:
            return cast(DatasetT, data.drop_unused_masks())
        return data.convert_type(type(data), preprocessing=data.preprocessing.with_masking(False))

    def drop_lungless_scans(self, data: ValidatedT) -> ValidatedT:
        """For the lung region, treat the scans of ``data`` that have no lungs as unreadable."""
        if not (self.region.is_lungs and isinstance(data, ValidatedScans)):
            return data
        return cast(ValidatedT, drop_lungless_scans(data, self.frozen_extractor))

    def with_backbone(self, backbone: Backbone) -> "Method":
        """Return a copy with a variant of the backbone that takes the same weights."""
        part = dataclasses.replace(self.parts[0], backbone=backbone)
        return dataclasses.replace(self, parts=(part,))

    def describe_settings(self) -> MethodSettings:
        """Return the method's keys of a model card. They contain no local path."""
        backbones = {part.backbone.name: encode_backbone(part.backbone) for part in self.parts}
        settings: MethodSettings = {
            "features": "+".join(backbones) or None,
            "backbones": backbones,
            "head": self.head,
            "region": self.region.name if self.parts else None,
        }
        if self.backbone is None:
            return settings
        recipe = self.backbone.recipe
        sources = [part.weights_source for part in self.parts if part.weights_source]
        return {
            **settings,
            "pretrained_weights": ", ".join(sources) or None,
            "weights_revisions": {p.backbone.name: p.revision for p in self.parts if p.revision},
            "epochs": self.epochs,
            "recipe": encode_recipe(recipe) if recipe and self.epochs else None,
        }


def resolve_method(
    data: Dataset,
    method: str | None = None,
    features: str | None = None,
    head: str | None = None,
    epochs: int | None = None,
    weights: Weights = None,
    region: str | None = None,
) -> Method:
    """Return the named or default method, with the other options overriding its parts.

    The parameters are those of :func:`covidjax.train`. Of ``data``, only the type is used.
    """
    preset = get_registry_entry(METHODS, DEFAULT_METHOD if method is None else method, "method")
    head = head or preset.head
    if isinstance(data, FeatureTable):
        options = {
            "features": features or None,
            "epochs": epochs,
            "weights": weights or None,
            "region": region,
        }
        for option, value in options.items():
            if value is not None:
                raise InputError(
                    f"The data is a feature table, so `{option}={value!r}` does not apply. Omit it."
                )
        if method:
            logger.info("The data is a feature table, so %s runs only its head, %s.", method, head)
        resolved = Method(method or head, (), head)
    else:
        if not features:
            features = DEFAULT_FINE_TUNED_BACKBONE if epochs and not method else preset.features
        is_preset = (features, head) == (preset.features, preset.head)
        resolved = Method(
            method or (DEFAULT_METHOD if is_preset else f"{features}/{head}"),
            _resolve_parts(features, epochs, weights),
            head,
            Region.from_name(region or preset.region),
            preset.head_options if is_preset else {},
        )
    if get_registry_entry(HEADS, head, "head").fit is None and not resolved.epochs:
        raise InputError(
            f"The head {head} is trained with its network. Pass images and `epochs`, "
            "or choose another `head`."
        )
    return resolved


def apply_head_options(methods: list[Method], options: Mapping[str, Any] | None) -> list[Method]:
    """Give each setting to the methods whose head has it. A setting that none has is an error."""
    if not isinstance(options, Mapping | None):
        raise InputError(f"`head_options` must be a dictionary, got {options!r}.")
    known_names = {name for method in methods for name in list_option_names(method.head)}
    updated_methods = []
    for method in methods:
        other_names = known_names - set(list_option_names(method.head))
        selected = {name: v for name, v in (options or {}).items() if name not in other_names}
        head_options = {**method.head_options, **parse_head_options(method.head, selected)}
        updated_methods.append(dataclasses.replace(method, head_options=head_options))
    return updated_methods


def _resolve_parts(features: str, epochs: int | None, weights: Weights) -> tuple[BackboneSpec, ...]:
    names = dict.fromkeys(name.strip() for name in features.split("+"))
    backbones = [get_registry_entry(BACKBONES, name, "features") for name in names]
    if len(backbones) > 1:
        untrained = [backbone.name for backbone in backbones if not backbone.is_usable_frozen]
        if epochs or untrained:
            cause = f"got `epochs={epochs}`" if epochs else f"{untrained[0]} must be trained"
            raise InputError(
                f"Only frozen features combine: `features={features!r}` needs `epochs=0` and "
                f"backbones such as resnet18, dinov2 and radiomics, but {cause}."
            )
        epochs = 0
    files = assign_weights(backbones, parse_weights(weights))
    parts = []
    for backbone in backbones:
        file = files.get(backbone.name)
        backbone = _set_training_recipe(backbone, epochs, has_weights=file is not None)
        parts.append(BackboneSpec(configure_backbone(backbone, file) if file else backbone, file))
    return tuple(parts)


def _set_training_recipe(backbone: Backbone, epochs: int | None, has_weights: bool) -> Backbone:
    """Return ``backbone`` with the recipe for these options. ``has_weights``: the user gave any."""
    name = backbone.name
    if backbone.recipe is None:
        if has_weights or epochs:
            raise InputError(
                f"The backbone {name} has no trainable parameters. Omit `epochs` and `weights`."
            )
        return backbone
    if has_weights and backbone.pretrained is None:
        raise InputError(f"The backbone {name} is always trained from scratch. Omit `weights`.")
    if backbone.pretrained and backbone.pretrained.recipe:
        if has_weights:
            backbone = dataclasses.replace(backbone, recipe=backbone.pretrained.recipe)
        else:
            logger.warning(
                "Without `weights`, %s is trained from scratch, with settings for that. "
                "The paper starts from ImageNet weights.",
                name,
            )
    if epochs is None:
        return backbone
    min_epochs = 0 if backbone.is_usable_frozen else 1
    if epochs < min_epochs:
        raise InputError(f"`epochs` must be at least {min_epochs} for {name}, got {epochs}.")
    return backbone.with_epochs(epochs)
