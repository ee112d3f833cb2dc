"""Descriptions of a backbone and of its pretrained weights."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from covidjax.backbones.recipes import Recipe

Tensors = dict[str, np.ndarray]  # the contents of a weights file, by tensor name


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """The source of a backbone's pretrained weights, and their mapping to its Flax variables.

    Attributes:
        hub_name: The Hugging Face Hub repository, or None if the user must supply the file.
        revision: The commit of ``hub_name`` to download.
        identifying_pattern: A regex for a tensor name that only this architecture's files contain.
        renames: Regexes and their replacements, applied in order to the file's tensor names.
        adapt_tensors: ``adapt_tensors(backbone, tensors)`` post-processes the renamed tensors.
        unused_pattern: A regex for the tensors in the file that the network does not use.
        missing_pattern: A regex for the network's tensors that the file does not contain.
        settings_files: JSON files required in the same directory as user-supplied weights.
        configure_backbone: Takes the backbone and the parsed ``settings_files``, and applies them.
        recipe: The recipe for user-supplied weights, if it differs from the from-scratch recipe.
    """

    hub_name: str | None
    revision: str | None
    identifying_pattern: str
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    adapt_tensors: Callable[["Backbone", Tensors], Tensors] | None = None
    unused_pattern: str = ""
    missing_pattern: str = ""
    settings_files: tuple[str, ...] = ()
    configure_backbone: Callable[..., "Backbone"] | None = None
    recipe: Recipe | None = None

    def matches_tensors(self, tensor_names: Iterable[str]) -> bool:
        """Return whether a file that contains ``tensor_names`` belongs to this architecture."""
        return any(re.fullmatch(self.identifying_pattern, name) for name in tensor_names)


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A feature extraction network with its input, training and batching settings.

    Attributes:
        name: The key in ``BACKBONES``, which the ``features`` option selects.
        module: The Flax network.
        image_size: The height and width of the input, in pixels.
        recipe: The training settings, or None if there are no trainable parameters.
        pretrained: The pretrained weights, or None if training always starts from scratch.
        base: A subnetwork that is trained in a first phase, and frozen in the second.
        is_centered: Whether feature map positions align with the centers of their image cells,
            rather than with the corners.
        is_bicubic: Whether small images are upsampled bicubically, rather than bilinearly.
        cpu_batch_size: The number of images per inference call on a CPU.
        cpu_chunk_size: If set, a CPU batch runs in chunks of this many images, so that the
            feature maps stay in the CPU cache.
    """

    name: str
    module: nn.Module
    image_size: int
    recipe: Recipe | None = None
    pretrained: Pretrained | None = None
    base: "Backbone | None" = None
    is_centered: bool = False
    is_bicubic: bool = False
    cpu_batch_size: int = 8
    cpu_chunk_size: int | None = None

    @property
    def is_usable_frozen(self) -> bool:
        """Whether the backbone produces features without any training."""
        if self.recipe is None:
            return True
        return self.pretrained is not None and not self.pretrained.missing_pattern

    def with_shape(self, image_size: int, **settings: object) -> "Backbone":
        """Return a copy with ``image_size``, and with the module's fields set to ``settings``."""
        # Lists become tuples, because the module must be hashable.
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in settings.items()
        }
        return dataclasses.replace(self, module=self.module.clone(**fields), image_size=image_size)

    def with_epochs(self, epochs: int) -> "Backbone":
        """Return a copy that trains for at most ``epochs`` in each phase."""
        return dataclasses.replace(
            self,
            recipe=dataclasses.replace(self.recipe, epochs=epochs) if self.recipe else None,
            base=self.base.with_epochs(epochs) if self.base else None,
        )
