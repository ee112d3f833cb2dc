from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import covidjax
from covidjax.backbones import BACKBONES, layers
from covidjax.backbones.cpu_kernels import direct
from covidjax.backbones.cpu_kernels.convolution import MIN_WINOGRAD_CHANNELS
from covidjax.backbones.initialization import get_variable_shapes, initialize_variables
from covidjax.features.extractor import Extractor
from covidjax.features.pretrained import download_weights, load_weights
from covidjax.training.augmentation import augment_image

RESNET = BACKBONES["resnet18"]


def assert_values_and_gradients_close(actual_function, expected_function, *arguments):
    def compute_value_and_gradients(function):
        with jax.default_matmul_precision("highest"):
            value, compute_vjp = jax.vjp(function, *arguments)
            return value, *compute_vjp(jnp.cos(value))

    actual_arrays = jax.jit(lambda: compute_value_and_gradients(actual_function))()
    expected_arrays = jax.jit(lambda: compute_value_and_gradients(expected_function))()
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "group_count", "input_shape"),
    [
        (3, 1, 1, 2, (8, 13, 10, 4)),
        (3, 1, 1, 1, (2, 13, 7, MIN_WINOGRAD_CHANNELS)),
        (3, 1, 1, 2, (2, 5, 7, 2 * MIN_WINOGRAD_CHANNELS)),
        (3, 2, 1, 1, (3, 4, 5, 12)),
        (7, 2, 3, 1, (2, 13, 10, 1)),
        (11, 4, 0, 1, (2, 23, 20, 3)),
        (1, 2, 0, 1, (4, 13, 10, 3)),
        (3, 1, 1, 6, (2, 7, 10, 6)),
        (3, 2, 1, 6, (3, 9, 8, 6)),
        (7, 1, 3, 6, (2, 9, 5, 6)),
        (3, (1, 2), "SAME", 1, (2, 9, 8, 3)),
    ],
)
@pytest.mark.parametrize("max_small_count", [0, direct.MAX_SMALL_PRODUCT_COUNT])
def test_convolution_matches_flax(
    monkeypatch, max_small_count, kernel_size, stride, padding, group_count, input_shape
):
    monkeypatch.setattr(direct, "MAX_SMALL_PRODUCT_COUNT", max_small_count)
    rng = np.random.default_rng(0)
    options = {"strides": stride, "padding": padding, "feature_group_count": group_count}
    kernel_shape = (kernel_size, kernel_size, input_shape[3] // group_count, 6)

    def apply_layer(layer_class, feature_maps, kernel):
        layer = layer_class(6, (kernel_size, kernel_size), use_bias=False, **options)
        # Mutable batch_stats indicate training, where wide 3 × 3 layers use Winograd convolution.
        outputs, _ = layer.apply(
            {"params": {"kernel": kernel}}, feature_maps, mutable="batch_stats"
        )
        return outputs

    assert_values_and_gradients_close(
        partial(apply_layer, layers.Conv),
        partial(apply_layer, nn.Conv),
        rng.random(input_shape, "f4"),
        rng.random(kernel_shape, "f4") / kernel_size**2,
    )


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("use_running_average", [False, True])
def test_batch_norm_matches_flax(use_running_average):
    rng = np.random.default_rng(0)
    batch_stats = {"mean": np.ones(4, "f4"), "var": np.full(4, 2, "f4")}

    def apply_layer(layer, feature_maps, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": batch_stats}
        outputs, updated_variables = layer.apply(variables, feature_maps, mutable="batch_stats")
        updated_stats = updated_variables["batch_stats"]
        return nn.relu6(outputs) + updated_stats["mean"] + 3 * updated_stats["var"]

    assert_values_and_gradients_close(
        partial(apply_layer, layers.BatchNorm(use_running_average)),
        partial(apply_layer, nn.BatchNorm(use_running_average, momentum=0.9)),
        rng.standard_normal((3, 5, 6, 4), "f4"),
        *rng.uniform(1, 4, (2, 4)).astype("f4"),
    )


class Stem(nn.Module):
    kernel_size: int
    options: dict

    @nn.compact
    def __call__(self, images):
        kernel_size = (self.kernel_size, self.kernel_size)
        return layers.apply_rgb_stem(images, 5, kernel_size, name="stem", **self.options)


@pytest.mark.parametrize(("kernel_size", "stride", "padding"), [(3, 2, 1), (7, 2, 3), (11, 4, 0)])
def test_stem_matches_flax_rgb_convolution(kernel_size, stride, padding):
    rng = np.random.default_rng(0)
    options = {"strides": stride, "padding": padding, "use_bias": True}
    mean = np.float32([0.485, 0.456, 0.406])
    std = np.float32([0.229, 0.224, 0.225])

    def apply_stem(images, kernel, bias):
        variables = {"params": {"stem": {"kernel": kernel, "bias": bias}}}
        return Stem(kernel_size, options).apply(variables, images)

    def apply_flax_conv(images, kernel, bias):
        variables = {"params": {"kernel": kernel, "bias": bias}}
        rgb_images = (images[..., None] - mean) / std
        return nn.Conv(5, (kernel_size, kernel_size), **options).apply(variables, rgb_images)

    assert_values_and_gradients_close(
        apply_stem,
        apply_flax_conv,
        rng.random((2, 23, 20), "f4"),
        rng.random((kernel_size, kernel_size, 3, 5), "f4") / kernel_size**2,
        rng.random(5, "f4"),
    )


@pytest.mark.parametrize("padding", [0, 1])
def test_max_pool_matches_flax(padding):
    assert_values_and_gradients_close(
        lambda inputs: layers.max_pool(inputs, padding),
        lambda inputs: nn.max_pool(inputs, (3, 3), (2, 2), [(padding, padding)] * 2),
        np.random.default_rng(0).standard_normal((2, 9, 12, 3), "f4"),
    )


def test_bddln_activation_shapes_match_paper():
    images = np.zeros((1, 224, 224), np.float32)
    module = BACKBONES["bddln"].module
    activations, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), images)
    del activations[layers.SALIENCY_LAYER]
    assert {name: activation.shape[1:] for name, activation in activations.items()} == {
        "stem": (112, 112, 64),
        "layer1": (28, 28, 64),
        "layer2": (14, 14, 128),
        "layer3": (7, 7, 256),
        "layer4": (4, 4, 512),
        "features": (512,),
    }


class ScaledDense(nn.Module):
    @nn.compact
    def __call__(self, images):
        gamma = self.param("gamma", nn.initializers.constant(3), (2,))
        return gamma * nn.Dense(2, kernel_init=nn.initializers.orthogonal(), name="dense")(images)


def test_declared_initializers_apply_unless_variable_is_preset():
    params = initialize_variables(ScaledDense(), image_size=4, seed=0)["params"]
    reseeded_params = initialize_variables(ScaledDense(), image_size=4, seed=1)["params"]
    assert params["gamma"].tolist() == [3, 3]
    kernel = params["dense"]["kernel"]
    np.testing.assert_allclose(kernel.T @ kernel, np.eye(2), atol=1e-5)
    assert not np.allclose(kernel, reseeded_params["dense"]["kernel"])

    preset = {"params": {"gamma": np.zeros(2, "f4")}}
    merged = initialize_variables(ScaledDense(), image_size=4, seed=0, preset_variables=preset)
    assert merged["params"]["gamma"].tolist() == [0, 0]
    np.testing.assert_array_equal(merged["params"]["dense"]["kernel"], kernel)


@pytest.mark.parametrize("name", [name for name in BACKBONES if BACKBONES[name].recipe])
def test_backbone_computes_in_bfloat16_with_float32_variables(name):
    module = BACKBONES[name].module
    image_size = BACKBONES[name].image_size
    variables = get_variable_shapes(module, image_size)
    images = np.zeros((1, image_size, image_size), "f4")
    with covidjax.use_implementation("plain"):
        activations = jax.eval_shape(module.clone(dtype=jnp.bfloat16).apply, variables, images)
    assert {activation.dtype for activation in activations.values()} == {np.dtype(jnp.bfloat16)}
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("f4")}


def test_augmentation_shifts_centroid_within_bounds():
    image = np.zeros((64, 64), np.float32)
    image[15:19, 42:46] = 1
    keys = jax.random.split(jax.random.key(0), 20)
    augmented = jax.vmap(augment_image, (0, None))(keys, image)
    first_moments = np.einsum("nij,aij->na", augmented, np.indices((64, 64)))
    centroids = first_moments / augmented.sum((1, 2))[:, None]
    assert np.abs(centroids - np.array([16.5, 43.5])).max() < 8
    assert centroids.std(axis=0).min() > 1


def test_resnet18_matches_timm(real_data_root):
    image = (
        np.asarray(Image.open(real_data_root / "reference/backbones/input.png"), np.float32) / 255
    )
    variables = load_weights(RESNET, download_weights(RESNET.pretrained.hub_name).path)
    with jax.default_matmul_precision("highest"):
        activations = jax.jit(RESNET.module.apply)(variables, image[None])
    reference = np.load(real_data_root / "reference/backbones/expected.npz")
    stem_means = activations["stem"].mean((0, 1, 2))
    np.testing.assert_allclose(stem_means, reference["resnet18/stem"], atol=1e-4)
    expected = np.concatenate([reference[f"resnet18/layer{number}"] for number in (1, 2, 3, 4)])
    extractor = Extractor(RESNET, variables)
    for extract_features in (
        extractor.extract_single_image_features,
        extractor.extract_batch_features,
    ):
        np.testing.assert_allclose(extract_features(image[None])[0], expected, atol=1e-4)


@pytest.mark.usefixtures("real_data_root", "implementation")
def test_convnext_matches_timm():
    """The reference holds timm's mean activations for this image, normalized as for ImageNet."""
    rows, columns = np.indices((224, 224), np.float32)
    image = (1 + np.sin(rows / 9 + columns**2 / 900) * np.cos(columns / 31)) / 2
    backbone = BACKBONES["convnext-tiny"]
    variables = load_weights(backbone, download_weights(backbone.pretrained.hub_name).path)
    with jax.default_matmul_precision("highest"):
        activations = jax.jit(backbone.module.apply)(variables, image[None])
    reference = np.load(Path(__file__).with_name("convnext_reference.npz"))
    assert len(reference) == 6
    for name, expected in reference.items():
        actual = activations[name].reshape(-1, len(expected)).mean(axis=0)
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max(), err_msg=name)
