import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import covidjax
from covidjax.backbones import BACKBONES, Backbone
from covidjax.backbones.initialization import (
    get_variable_shapes,
    initialize_variables,
    merge_variables,
)
from covidjax.data.splits import make_validation_mask
from covidjax.features.extractor import Extractor
from covidjax.features.pretrained import download_weights, load_weights
from covidjax.inference.thresholds import predict_classes
from covidjax.training.backbone_trainer import train_network
from covidjax.training.train_step import Network
from experiments.gpu_check.parity import draw_variables

MDABN = BACKBONES["mdabn"]


def load_pretrained_variables(backbone):
    """Return the pretrained weights, with random values for the variables that they lack."""
    weights = load_weights(backbone, download_weights(backbone.pretrained.hub_name).path)
    return merge_variables(draw_variables(get_variable_shapes(backbone.module, 224)), weights)


@pytest.mark.parametrize("name", ["mobilenetv2", "mdabn"])
def test_cpu_kernel_features_match_plain_implementation(real_data_root, name):
    backbone = BACKBONES[name]
    image = (
        np.asarray(Image.open(real_data_root / "reference/backbones/input.png"), np.float32) / 255
    )
    images = np.stack([1 - image, image])
    variables = load_pretrained_variables(backbone)
    actual = Extractor(backbone, variables).extract_batch_features(images)
    with covidjax.use_implementation("plain"):
        expected = Extractor(backbone, variables).extract_batch_features(images)
    assert abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_chunked_extraction_matches_full_batch():
    backbone = dataclasses.replace(BACKBONES["bddln-mini"].with_shape(32), cpu_chunk_size=2)
    variables = draw_variables(get_variable_shapes(backbone.module, 32))
    images = np.random.default_rng(0).random((backbone.cpu_batch_size + 3, 32, 32), "f4")
    expected = jax.jit(backbone.module.apply)(variables, images)["features"]
    actual = Extractor(backbone, variables).extract_batch_features(images)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.std(axis=0).max())


def test_mdabn_parameter_count_matches_paper():
    network = Network(MDABN.module, 2, MDABN.recipe.hidden_width)
    variables = get_variable_shapes(network, 224)
    assert 1.75e6 <= sum(shape.size for shape in jax.tree.leaves(variables["params"])) <= 1.76e6
    activations = jax.eval_shape(network.apply, variables, np.zeros((1, 224, 224), "f4"))
    assert activations["features"].shape == (1, 1310)
    level_shapes = [activations[f"level{level}"].shape[1:] for level in range(1, 6)]
    assert level_shapes == [(size, size, 1) for size in (112, 56, 28, 14, 7)]


@pytest.mark.parametrize(("name", "shared_layer_count"), [("mobilenetv2", 18), ("mdabn", 5)])
def test_mobilenet_blocks_match_timm(real_data_root, name, shared_layer_count):
    backbone = BACKBONES[name]
    image = (
        np.asarray(Image.open(real_data_root / "reference/backbones/input.png"), np.float32) / 255
    )
    images = np.stack([1 - image, image])
    with jax.default_matmul_precision("highest"):
        activations = jax.jit(backbone.module.apply)(load_pretrained_variables(backbone), images)
    expected = np.load(real_data_root / "reference/backbones/expected.npz")
    keys = [key for key in expected if key.startswith("mobilenetv2/")][:shared_layer_count]
    assert len(keys) == shared_layer_count
    for key in keys:
        feature_maps = activations[key.split("/")[1].replace(".", "_")]
        np.testing.assert_allclose(feature_maps[1].mean((0, 1)), expected[key], atol=1e-3)


@pytest.mark.slow
def test_mdabn_training_freezes_base_and_saves_threshold(phantoms, monkeypatch, tmp_path):
    template = MDABN.with_epochs(1)
    module = template.module.clone(depths=(1,) * 7)
    base = Backbone("base", template.base.module.clone(depths=(1,) * 7), 64, template.base.recipe)
    backbone = Backbone("mdabn", module, 64, template.recipe, base=base)
    monkeypatch.setitem(BACKBONES, "mdabn", backbone)
    dataset = covidjax.load_dataset(phantoms)
    dataset = dataset.subset(dataset.in_split("train"))
    model = covidjax.train(dataset, "mdabn")

    validation_mask = make_validation_mask(dataset, 0)
    base_variables = train_network(base, dataset, validation_mask, 0, {}).extractor.variables
    initial = flatten_dict(initialize_variables(module, 64, 0, base_variables))
    final = flatten_dict(model.extractor.variables)
    for path, array in flatten_dict(base_variables).items():
        assert final.pop(path).tobytes() == array.tobytes()
    assert {path[1][:6] for path in final} == {f"level{level}" for level in range(1, 6)}
    assert all((final[path] != initial[path]).any() for path in final if "bn" in path[1])

    model.save(tmp_path / "model")
    predictions = covidjax.load_model(tmp_path / "model").predict(phantoms)
    reaches_threshold = predictions["p_COVID"] >= predictions["threshold"]
    assert (reaches_threshold == (predictions["prediction"] == "COVID")).all()
    heatmap = model.heatmap(dataset.files[0])
    assert [level.shape[0] for level in heatmap.levels.values()] == [32, 16, 8, 4, 2]


def test_prediction_below_threshold_is_argmax_of_other_classes():
    probabilities = np.array([[0.5, 0.2, 0.3], [0.7, 0.2, 0.1], [0.3, 0.6, 0.1]])
    assert predict_classes(probabilities, 0, 0.6).tolist() == [2, 0, 1]
    assert predict_classes(probabilities, 0, 0.3).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mdabn", "epochs": 0}, "at least 1"),
        ({"method": "mdabn", "features": "resnet18"}, "trained with its network"),
    ],
)
def test_mdabn_rejects_zero_epochs_and_other_backbones(phantoms, options, message):
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.train(phantoms, **options)
