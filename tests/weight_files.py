"""Random weights with the tensor names and shapes of PyTorch models."""

import json

import numpy as np
import safetensors.numpy

# The configuration of the DINOv2 model that write_dinov2 writes.
WIDTH = 16
HEAD_COUNT = 2
BLOCK_COUNT = 2
PATCH_SIZE = 8
IMAGE_SIZE = 32
MEAN = np.array([0.5, 0.4, 0.3])
STD = np.array([0.2, 0.3, 0.4])


def write_dinov2(directory, use_swiglu=False, **config_overrides):
    """Write a small random DINOv2 model in the ``transformers`` format, and return its tensors."""
    rng = np.random.default_rng(0)
    shapes = _make_dinov2_shapes(use_swiglu)
    tensors = {name: 0.4 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    config = {
        "model_type": "dinov2",
        "hidden_size": WIDTH,
        "patch_size": PATCH_SIZE,
        "num_hidden_layers": BLOCK_COUNT,
        "num_attention_heads": HEAD_COUNT,
        "use_swiglu_ffn": use_swiglu,
    }
    preprocessor_config = {
        "image_mean": MEAN.tolist(),
        "image_std": STD.tolist(),
        "crop_size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
    }
    directory.mkdir()
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config | config_overrides))
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return tensors


def _make_dinov2_shapes(use_swiglu):
    """Return tensor name -> shape. The order of the keys determines the random draws."""
    block_weight_shapes = {
        "attention.attention.query": (WIDTH, WIDTH),
        "attention.attention.key": (WIDTH, WIDTH),
        "attention.attention.value": (WIDTH, WIDTH),
        "attention.output.dense": (WIDTH, WIDTH),
        "norm1": (WIDTH,),
        "norm2": (WIDTH,),
    }
    if use_swiglu:
        block_weight_shapes |= {"mlp.weights_in": (96, WIDTH), "mlp.weights_out": (WIDTH, 48)}
    else:
        block_weight_shapes |= {"mlp.fc1": (64, WIDTH), "mlp.fc2": (WIDTH, 64)}
    block_names = [f"encoder.layer.{index}" for index in range(BLOCK_COUNT)]

    weight_shapes = {}
    for block_name in block_names:
        for layer_name, shape in block_weight_shapes.items():
            weight_shapes[f"{block_name}.{layer_name}"] = shape
    weight_shapes["embeddings.patch_embeddings.projection"] = (WIDTH, 3, PATCH_SIZE, PATCH_SIZE)
    weight_shapes["layernorm"] = (WIDTH,)

    shapes = {f"{name}.weight": shape for name, shape in weight_shapes.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in weight_shapes.items()}
    for block_name in block_names:
        shapes[f"{block_name}.layer_scale1.lambda1"] = (WIDTH,)
        shapes[f"{block_name}.layer_scale2.lambda1"] = (WIDTH,)
    patch_count = (IMAGE_SIZE // PATCH_SIZE) ** 2
    shapes["embeddings.cls_token"] = (1, 1, WIDTH)
    shapes["embeddings.mask_token"] = (1, WIDTH)
    shapes["embeddings.position_embeddings"] = (1, 1 + patch_count, WIDTH)
    return shapes


def make_resnet_tensors():
    """Return random tensors with the names and shapes of PyTorch's ResNet-18."""
    shapes = {"fc.weight": (1000, 512), "bn1.num_batches_tracked": (1,)}

    def add_conv_and_norm(conv_name, norm_name, kernel_shape):
        shapes[f"{conv_name}.weight"] = kernel_shape
        for name in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm_name}.{name}"] = kernel_shape[:1]

    add_conv_and_norm("conv1", "bn1", (64, 3, 7, 7))
    input_width = 64
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add_conv_and_norm(f"{block}.conv1", f"{block}.bn1", (width, input_width, 3, 3))
            add_conv_and_norm(f"{block}.conv2", f"{block}.bn2", (width, width, 3, 3))
            if input_width != width:
                kernel_shape = (width, input_width, 1, 1)
                add_conv_and_norm(f"{block}.downsample.0", f"{block}.downsample.1", kernel_shape)
            input_width = width
    return {
        name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()
    }
