"""The settings files of a DINOv2 model in the ``transformers`` format."""

import math
from typing import Any

import numpy as np

from covidjax.backbones.backbone import Backbone
from covidjax.errors import InputError

BASE_IMAGE_SIZE = 224  # of the registered backbone "dinov2"


def configure_backbone(
    backbone: Backbone, model_config: dict[str, Any], preprocessor_config: dict[str, Any]
) -> Backbone:
    """Return ``backbone`` with a ``transformers`` model's architecture and preprocessing.

    Args:
        backbone: A DINOv2 backbone.
        model_config: The parsed config.json.
        preprocessor_config: The parsed preprocessor_config.json.
    """
    model_type = model_config.get("model_type")
    if model_type != "dinov2":
        raise InputError(
            f"model_type in config.json must be 'dinov2', got {model_type!r}. "
            "Pass a DINOv2 model without registers as `weights`."
        )
    activation = model_config.get("hidden_act", "gelu")
    if activation != "gelu":
        raise InputError(
            f"hidden_act in config.json must be 'gelu', got {activation!r}. "
            "Pass a model with GELU activations as `weights`."
        )

    width = model_config["hidden_size"]
    patch_size = model_config["patch_size"]
    hidden_width = int(width * model_config.get("mlp_ratio", 4))
    use_swiglu = model_config.get("use_swiglu_ffn", False)
    if use_swiglu:
        # SwiGLU uses two thirds of the width, rounded up to a multiple of 8.
        hidden_width = 8 * math.ceil(int(hidden_width * 2 / 3) / 8)
    size_key = "crop_size" if preprocessor_config.get("do_center_crop", True) else "size"
    size = preprocessor_config[size_key]
    image_size = size if isinstance(size, int) else max(filter(None, size.values()))

    # A variant with a reduced input size keeps its ratio to the model's own size.
    grid_size = max(image_size * backbone.image_size // BASE_IMAGE_SIZE // patch_size, 1)
    mean, std = _read_normalization(preprocessor_config, model_config.get("num_channels", 3))
    return backbone.with_shape(
        grid_size * patch_size,
        width=width,
        depth=model_config["num_hidden_layers"],
        head_count=model_config["num_attention_heads"],
        hidden_width=hidden_width,
        use_swiglu=use_swiglu,
        qkv_bias=model_config.get("qkv_bias", True),
        epsilon=model_config.get("layer_norm_eps", 1e-6),
        patch_size=patch_size,
        mean=mean,
        std=std,
    )


def _read_normalization(
    config: dict[str, Any], channel_count: int
) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation, for images in [0, 1].

    The preprocessor takes 8-bit images, multiplies them by ``rescale_factor``, and normalizes them.
    """
    should_rescale = config.get("do_rescale", True)
    factor = config.get("rescale_factor", 1 / 255) if should_rescale else 1
    # A factor below 1 / 255 maps images with more bits to [0, 1].
    white_value = max(round(255 * factor, 6), 1)
    mean, std = np.zeros(channel_count), np.ones(channel_count)
    if config.get("do_normalize", True):
        mean, std = mean + config["image_mean"], std * config["image_std"]
        if not should_rescale and mean.max() <= 1 and std.max() < 1:
            raise InputError(
                "preprocessor_config.json of `weights` is ambiguous: do_rescale is false, which "
                f"leaves pixels in 0–255, but image_std {config['image_std']} suits pixels in 0–1. "
                "Set do_rescale to true, with rescale_factor 0.00392156863 if the model was "
                "trained on 0–1, or 1 if on 0–255."
            )
    return (mean / white_value).tolist(), (std / white_value).tolist()
