"""Strict conversion of PyTorch's tensors to a backbone's Flax variables."""

import re

import numpy as np
from flax import traverse_util

from covidjax.backbones.backbone import Backbone, Tensors
from covidjax.backbones.initialization import Variables, get_variable_shapes
from covidjax.errors import InputError, format_list

TORCH_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# By kernel rank, the transposition from PyTorch's layout (OI, OIHW) to Flax's (IO, HWIO).
TORCH_TO_FLAX_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def get_torch_name(path: tuple[str, ...]) -> str:
    """Return the PyTorch tensor name of the Flax variable at ``path``.

    >>> get_torch_name(("params", "layer1_0", "bn1", "scale"))
    'layer1.0.bn1.weight'
    """
    _, *module_names, leaf_name = path
    module_names = [re.sub(r"_(?=\d)", ".", name) for name in module_names]
    return ".".join([*module_names, TORCH_LEAF_NAMES.get(leaf_name, leaf_name)])


def convert_weights(backbone: Backbone, tensors: Tensors) -> Variables:
    """Convert PyTorch ``tensors`` to the float32 Flax variables of ``backbone``.

    Raises:
        InputError: If a tensor is missing, is unexpected or has the wrong shape.
    """
    pretrained = backbone.pretrained
    assert pretrained is not None
    for pattern, replacement in pretrained.renames.items():
        tensors = {re.sub(pattern, replacement, name): array for name, array in tensors.items()}
    if pretrained.adapt_tensors:
        tensors = pretrained.adapt_tensors(backbone, tensors)

    shapes = get_variable_shapes(backbone.module, backbone.image_size)
    unused_pattern = re.compile(rf"{pretrained.unused_pattern}|.*\.num_batches_tracked")
    unexpected_names = {name for name in tensors if not unused_pattern.fullmatch(name)}
    flat_variables = {}
    errors = []
    for path, expected in traverse_util.flatten_dict(shapes).items():
        name = get_torch_name(path)
        if name not in tensors:
            if not re.fullmatch(pretrained.missing_pattern, name):
                errors.append(f"{name} is missing")
            continue
        unexpected_names.discard(name)
        tensor = tensors[name]
        if path[-1] == "kernel":
            tensor = tensor.transpose(TORCH_TO_FLAX_AXES.get(tensor.ndim))
        if tensor.shape != expected.shape:
            errors.append(
                f"{name} has the wrong shape "
                f"(in Flax layout: expected {expected.shape}, got {tensor.shape})"
            )
        flat_variables[path] = np.ascontiguousarray(tensor, np.float32)
    errors += [f"{name} is not expected" for name in sorted(unexpected_names)]
    if errors:
        raise InputError(
            f"The weights do not match the {backbone.name} architecture: "
            f"{format_list(errors, 5, '; ')}. Pass `weights` for this architecture."
        )
    return traverse_util.unflatten_dict(flat_variables)
