"""Assignment of user-supplied weights files to backbones."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from covidjax.backbones import BACKBONES, Backbone
from covidjax.errors import InputError, format_list
from covidjax.features.pretrained import WeightsFile, find_weights, is_hub_name


class WeightsOption(NamedTuple):
    """A hub name or a path, and the backbone's name if the user gave ``NAME=PATH``."""

    source: str | Path
    backbone_name: str | None = None

    def __str__(self) -> str:
        """Return the option for a report, which names no local directory."""
        source = self.source.name if isinstance(self.source, Path) else self.source
        return f"{self.backbone_name}={source}" if self.backbone_name else source


Weights = str | Path | Sequence[str | Path] | Mapping[str, str | Path] | None


def parse_weights(weights: Weights) -> list[WeightsOption]:
    """Parse one or several of ``SOURCE`` and ``NAME=SOURCE``, or a mapping of names to sources."""

    def make_option(source: str | Path, name: str | None = None) -> WeightsOption:
        return WeightsOption(Path(source).as_posix() if is_hub_name(source) else Path(source), name)

    if isinstance(weights, Mapping):
        return [make_option(source, name) for name, source in weights.items()]
    options = []
    for text in [weights] if isinstance(weights, str | Path) else weights or ():
        named = re.fullmatch(r"([\w-]+)=(.+)", str(text))
        is_named = named and not Path(text).exists()  # a file name may contain "=" too
        options.append(make_option(named[2], named[1]) if named and is_named else make_option(text))
    return options


def format_weights(weights: Weights) -> list[str] | None:
    """Return the values of ``weights`` for a report's command line, or None if there are none."""
    return [str(option) for option in parse_weights(weights)] or None


def assign_weights(
    backbones: Sequence[Backbone], options: Sequence[WeightsOption]
) -> dict[str, WeightsFile]:
    """Return the file of each backbone that has one. Named options override unnamed ones."""
    named: dict[str, WeightsFile] = {}
    unnamed: dict[str, WeightsFile] = {}
    for option in options:
        if option.backbone_name is None:
            file = find_weights(option.source)
            assigned, matches = unnamed, _match_backbones_by_tensors(backbones, file)
        else:
            assigned, matches = named, _match_backbones_by_name(backbones, option.backbone_name)
            file = find_weights(option.source)
        for name in matches:
            if name in assigned:
                raise InputError(
                    f"`weights` has two sources for {name}; the second is {option.source}. "
                    "Give each as NAME=PATH, with one source for each backbone."
                )
            assigned[name] = file
    return unnamed | named


def _match_backbones_by_name(backbones: Sequence[Backbone], name: str) -> list[str]:
    """A registered name also stands for variants of its network, such as resnet18-texture."""
    names = [backbone.name for backbone in backbones]
    if name in names:
        return [name]
    module_type = type(BACKBONES[name].module) if name in BACKBONES else None
    if variants := [b.name for b in backbones if type(b.module) is module_type]:
        return variants
    raise InputError(
        f"`weights` names the backbone {name!r}, but `features` has {format_list(names)}. "
        "Use one of those names."
    )


def _match_backbones_by_tensors(backbones: Sequence[Backbone], file: WeightsFile) -> list[str]:
    names = [backbone.name for backbone in backbones]
    if len(names) == 1:
        return names  # a mismatch then gets the conversion's more detailed error
    tensor_names = file.list_tensor_names()
    pretrained = {b.name: b.pretrained for b in backbones if b.pretrained}
    if matches := [name for name, p in pretrained.items() if p.matches_tensors(tensor_names)]:
        return matches
    raise InputError(
        f"The weights {file.hub_name or file.path} are for none of {format_list(names)}. "
        "Remove them from `weights`, or add their backbone to `features`."
    )
