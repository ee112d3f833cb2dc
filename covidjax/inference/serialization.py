"""The saved model format: a card in JSON and a checkpoint of arrays (docs/model-format.md).

Each table maps a field of a Python class to its stored key. A field may be renamed; a key may not.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covidjax.backbones import BACKBONES, Backbone, recipes
from covidjax.backbones.recipes import Recipe
from covidjax.errors import InputError, get_registry_entry
from covidjax.features.extractor import Extractor
from covidjax.features.regions import Region
from covidjax.heads import HEADS, broad, dense, dln, kernel, representation, single_layer
from covidjax.imaging import preprocessing_steps as steps
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.inference.calibration import Calibration
from covidjax.inference.ood import OODDetector
from covidjax.storage.atomic_write import hash_directory, write_directory_atomically
from covidjax.storage.cache import hash_file
from covidjax.storage.checkpoints import load_arrays, save_arrays

FORMAT_VERSION = 2
CARD_FILE = "card.json"
CHECKPOINT_DIRECTORY = "checkpoint"

Tree = dict[str, Any]

# The card's keys that predicting and evaluating read. The others only describe the training.
REQUIRED_CARD_KEYS = (
    "method",
    "backbones",
    "head",
    "classes",
    "positive",
    "threshold",
    "sensitivity",
    "feature_names",
    "preprocessing",
    "data",
    "region",
    "slice_pooling",
)
SEGMENTER_KEY = "segmenter"  # the variables of a lung model's own segmenter
# Besides these, each backbone's Flax variables are stored under its registered name.
MODEL_KEYS = {
    "head_state": "head",
    "calibration": "calibration",
    "ood_detector": "familiarity",
    "training_hashes": "seen",
    "saliency_baselines": "typical",
    "training_sketches": "sketches",
}
_SCALING_KEYS = {"center": "centre", "scale": "scale"}
_READOUT_KEYS = {"coefficients": "coefficients", "penalty": "penalty"}
STATE_KEYS: dict[type, dict[str, str]] = {
    Calibration: {"slope": "slope", "offsets": "offsets"},
    OODDetector: {
        **_SCALING_KEYS,
        "max_distance": "limit",
        "mean_thumbnail": "shading",
        "min_similarity": "least_likeness",
        "components": "components",
        "max_residual": "max_residual",
    },
    broad.State: {
        **_SCALING_KEYS,
        **_READOUT_KEYS,
        "mapping_weights": "mapping",
        "activation": "activation",
        "rank_quantiles": "knots",
        "enhancement_weights": "enhancement",
    },
    dense.State: {"kernel": "kernel", "bias": "bias"},
    dln.State: {
        **_SCALING_KEYS,
        "input_weights": "input_weights",
        "biases": "biases",
        "output_weights": "output_weights",
        "is_power_activation": "power",
        "positive_index": "positive",
    },
    kernel.State: {
        **_SCALING_KEYS,
        **_READOUT_KEYS,
        "landmarks": "landmarks",
        "whitening": "whitening",
    },
    representation.State: {
        **_SCALING_KEYS,
        "basis": "basis",
        "reconstruction_matrices": "rebuilders",
        "atoms": "atoms",
        "class_masks": "members",
        "shifted_gram_inverse": "inverse",
        "lambda1": "lambda1",
    },
    single_layer.State: {
        **_SCALING_KEYS,
        **_READOUT_KEYS,
        "constant": "constant",
        "direct_link_weight": "link",
        "input_weights": "input_weights",
        "biases": "biases",
    },
}
# A broad head's "activation" is stored as an index into this tuple.
STORED_ACTIVATIONS = ("linear", "tanh", "sigmoid")
# The settings of a Flax module that may differ from the registered backbone's.
BACKBONE_KEYS = {
    "width": "width",
    "depth": "depth",
    "head_count": "heads",
    "hidden_width": "hidden",
    "use_swiglu": "gated",
    "qkv_bias": "biased",
    "epsilon": "epsilon",
    "patch_size": "patch",
    "mean": "mean",
    "std": "deviation",
    "depths": "depths",
    "levels": "levels",
    "use_global_pooling": "pooled",
    "freeze_batch_stats": "frozen",
}
RECIPE_KEYS = {
    "optimizer": "optimizer",
    "learning_rate": "rate",
    "schedule": "schedule",
    "epochs": "epochs",
    "batch_size": "batch_size",
    "patience": "patience",
    "augment": "augment",
    "hidden_width": "hidden",
    "monitor": "watch",
}
RECIPE_FUNCTION_NAMES: dict[object, str] = {
    recipes.make_adamw: "adamw",
    recipes.make_keras_nesterov: "keras_nesterov",
    recipes.make_matlab_sgdm: "matlab_sgdm",
    recipes.get_constant_multiplier: "constant",
    recipes.compute_inverse_time_decay: "inverse_time",
    recipes.compute_step_decay: "tenth_every_ten_epochs",
    recipes.compute_warmup_cosine_decay: "warm_cosine",
}
# Each preprocessing step's stored name, and the keys of its fields.
STEP_KEYS: dict[type[steps.Step], tuple[str, dict[str, str]]] = {
    steps.SelectChestSlices: ("select_chest_slices", {}),
    steps.ApplyMask: ("apply_mask", {}),
    steps.SubsampleSlices: (
        "subsample_slices",
        {"max_count": "max_count", "spacing_mm": "spacing_mm"},
    ),
    steps.OccludeCenter: ("occlude_center", {}),
    steps.NormalizeIntensity: (
        "normalize_intensity",
        {"window": "window", "pixel_range": "pixel_range"},
    ),
}
STEPS_CARD_KEY = "preprocessing_steps"


def encode_recipe(recipe: Recipe) -> Tree:
    """Return a recipe as JSON values. A user's own optimizer or schedule is given by its name."""
    encoded = {RECIPE_KEYS[field]: value for field, value in vars(recipe).items()}
    for key, value in encoded.items():
        if callable(value):
            encoded[key] = RECIPE_FUNCTION_NAMES.get(value) or getattr(value, "__name__", value)
    return encoded


def encode_backbone(backbone: Backbone) -> Tree:
    """Return the input size, and the settings that differ from the registered backbone's."""
    module, registered = backbone.module, BACKBONES[backbone.name].module
    fields = [field.name for field in dataclasses.fields(module) if field.name != "parent"]
    changed = [field for field in fields if getattr(module, field) != getattr(registered, field)]
    settings = {BACKBONE_KEYS[field]: getattr(module, field) for field in changed}
    return {"image_size": backbone.image_size, **settings}


def encode_model(fields: Mapping[str, Any]) -> tuple[Tree, Tree]:
    """Return the card and the checkpoint tree for the fields of a ``Model``."""
    card = dict(fields["card"])
    arrays = {}
    for field, key in MODEL_KEYS.items():
        if (value := fields[field]) is not None:
            arrays[key] = _encode_state(value) if isinstance(value, tuple) else value
    if extractor := fields["extractor"]:
        card[STEPS_CARD_KEY] = [_encode_step(step) for step in fields["preprocessing"].steps]
        arrays |= {part.backbone.name: part.variables for part in extractor.parts if part.variables}
        if extractor.region.is_lungs:
            arrays[SEGMENTER_KEY] = extractor.region.segmenter_variables
    return card, arrays


def decode_model(card: Tree, arrays: Tree) -> dict[str, Any]:
    """Return the fields of a ``Model``. This is the inverse of ``encode_model``."""
    fields = {field: arrays.get(key) for field, key in MODEL_KEYS.items()}
    state_types = {
        "head_state": get_registry_entry(HEADS, card["head"], "head").state,
        "calibration": Calibration,
        "ood_detector": OODDetector,
    }
    for field, state_type in state_types.items():
        fields[field] = _decode_state(state_type, arrays[MODEL_KEYS[field]])
    parts = [
        Extractor(_decode_backbone(name, settings), arrays.get(name, {}))
        for name, settings in card["backbones"].items()
    ]
    preprocessing = Preprocessing()
    if parts:
        preprocessing = Preprocessing(tuple(map(_decode_step, card[STEPS_CARD_KEY])))
    region = Region(arrays[SEGMENTER_KEY] if card["region"] == "lungs" else None)
    return fields | {
        "card": {key: value for key, value in card.items() if key != STEPS_CARD_KEY},
        "preprocessing": preprocessing,
        "extractor": Extractor.from_parts(parts, region) if parts else None,
    }


def _encode_step(step: steps.Step) -> Tree:
    name, keys = STEP_KEYS[type(step)]
    return {"name": name} | {keys[field]: value for field, value in vars(step).items()}


def _decode_step(stored: Tree) -> steps.Step:
    step_types = {name: step_type for step_type, (name, _) in STEP_KEYS.items()}
    if stored["name"] not in step_types:
        raise InputError(
            f"The model has the unknown preprocessing step {stored['name']!r}. Upgrade covidjax."
        )
    step_type = step_types[stored["name"]]
    values = {field: stored[key] for field, key in STEP_KEYS[step_type][1].items()}
    # JSON has no tuples, and steps are compared and hashed by value.
    values |= {field: tuple(value) for field, value in values.items() if isinstance(value, list)}
    return step_type(**values)


def _migrate_format_1(card: Tree) -> Tree:
    """Add the keys of format 2, with the values that were fixed in format 1."""
    card = card | {"region": None, "slice_pooling": None}
    if settings := card["preprocessing"]:
        card["region"] = "image"
        card[STEPS_CARD_KEY] = [
            {"name": "select_chest_slices"},
            *([{"name": "apply_mask"}] if settings["masked"] else []),
            {"name": "subsample_slices", "max_count": 48, "spacing_mm": None},
            {"name": "normalize_intensity", **settings},
        ]
    return card


def _decode_backbone(name: str, stored: Tree) -> Backbone:
    fields = {key: field for field, key in BACKBONE_KEYS.items()} | {"image_size": "image_size"}
    settings = {fields[key]: value for key, value in stored.items()}
    return get_registry_entry(BACKBONES, name, "features").with_shape(**settings)


def _encode_state(state: Any) -> Tree:
    if isinstance(state, broad.State):
        name = list(broad.ACTIVATIONS)[state.activation]
        state = state._replace(activation=np.array(STORED_ACTIVATIONS.index(name), np.int32))
    keys = STATE_KEYS[type(state)]
    return {keys[field]: value for field, value in state._asdict().items() if value is not None}


def _decode_state(state_type: type, stored: Tree) -> Any:
    fields = {key: field for field, key in STATE_KEYS[state_type].items()}
    state = state_type(**{fields[key]: value for key, value in stored.items()})
    if isinstance(state, broad.State):
        name = STORED_ACTIVATIONS[state.activation]
        return state._replace(activation=np.array(list(broad.ACTIVATIONS).index(name), np.int32))
    return state


def write_model(directory: str | Path, card: Tree, arrays: Tree) -> None:
    """Write the checkpoint, then the card with the hash of each checkpoint file, atomically."""
    with write_directory_atomically(directory, "model") as staging:
        save_arrays(staging / CHECKPOINT_DIRECTORY, arrays)
        card = {"format_version": FORMAT_VERSION, **card, "files": hash_directory(staging)}
        (staging / CARD_FILE).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def open_model(directory: Path) -> Iterator[tuple[Tree, Tree]]:
    """Yield the verified card and arrays. An error in decoding them is reported as damage."""
    if not (directory / CARD_FILE).is_file():
        reason = f"it has no {CARD_FILE}" if directory.exists() else "it does not exist"
        raise InputError(
            f"{directory} is not a covidjax model: {reason}. "
            "Pass the directory that the model was saved to."
        )

    def make_damage_error(cause: str) -> InputError:
        return InputError(f"The model {directory} is damaged: {cause}. Copy or train it again.")

    try:
        card = json.loads((directory / CARD_FILE).read_text(encoding="utf-8"))
        if (version := card.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"{directory} has the newer format {version}. Upgrade covidjax.")
        if version == 1:
            card = _migrate_format_1(card)
        if missing := [key for key in REQUIRED_CARD_KEYS if key not in card]:
            raise make_damage_error(f"{CARD_FILE} lacks {missing}")
        for name, file_hash in card.pop("files", {}).items():  # Orbax misses a flipped bit
            if hash_file(directory / name) != file_hash:
                raise make_damage_error(f"{name} has changed")
        yield card, load_arrays(directory / CHECKPOINT_DIRECTORY)
    except InputError:
        raise
    except KeyError as error:
        raise make_damage_error(
            f"{CARD_FILE} or the checkpoint has an invalid key, {error}"
        ) from error
    except Exception as error:  # the storage layer raises many types
        raise make_damage_error(f"{type(error).__name__}: {error}") from error
