"""Backward compatibility with files written by commit ca237ea. Never regenerate ``format-1``."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax.traverse_util import flatten_dict

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.backbones.initialization import get_variable_shapes
from covidjax.heads import HEADS, broad
from covidjax.inference import serialization
from covidjax.storage.checkpoints import load_arrays

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "format-1"
STORED_PREDICTIONS = dict(list(pd.read_csv(FIXTURE_DIRECTORY / "predictions.csv").groupby("model")))
STORED_VARIABLE_SHAPES = json.loads((FIXTURE_DIRECTORY / "variables.json").read_text())


def read_card(directory):
    return json.loads((directory / "card.json").read_text())


def assert_predictions_match_stored(model_name):
    if model_name.startswith("heads/"):
        inputs = FIXTURE_DIRECTORY / "table.csv"
    else:
        inputs = sorted(FIXTURE_DIRECTORY.glob("*.png"))
    actual = covidjax.load_model(FIXTURE_DIRECTORY / model_name).predict(inputs)
    expected = STORED_PREDICTIONS[model_name]
    if "radiomics" in model_name:  # the features' rounding depends on the XLA version and the CPU
        np.testing.assert_allclose(actual["p_COVID"], expected["p_COVID"], atol=0.05)
        return
    np.testing.assert_allclose(actual["p_COVID"], expected["p_COVID"], atol=1e-4)
    for column in ("prediction", "unfamiliar"):
        assert actual[column].tolist() == expected[column].tolist()


@pytest.mark.parametrize("model_name", STORED_PREDICTIONS)
def test_stored_model_reproduces_predictions_and_checkpoint(model_name, tmp_path):
    assert_predictions_match_stored(model_name)
    covidjax.load_model(FIXTURE_DIRECTORY / model_name).save(tmp_path / "copy")
    actual = load_arrays(tmp_path / "copy/checkpoint")
    expected = load_arrays(FIXTURE_DIRECTORY / model_name / "checkpoint")
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), actual, expected)


def test_stored_convolutional_model_reproduces_predictions():
    expected = pd.read_csv(FIXTURE_DIRECTORY / "expected.csv")
    model = covidjax.load_model(FIXTURE_DIRECTORY / "model")
    actual = model.predict(FIXTURE_DIRECTORY / path for path in expected["path"])
    columns = expected.columns.drop(["path", "error"])
    pd.testing.assert_frame_equal(actual[columns], expected[columns], check_dtype=False, atol=1e-4)


def test_stored_activation_is_independent_of_registry_order(monkeypatch):
    monkeypatch.setattr(broad, "ACTIVATIONS", dict(reversed(broad.ACTIVATIONS.items())))
    state = covidjax.load_model(FIXTURE_DIRECTORY / "heads/elmae-bls").head_state
    assert list(broad.ACTIVATIONS)[state.activation] == "sigmoid"


@pytest.mark.parametrize("head_name", HEADS)
def test_head_has_fixture_state_keys_and_stored_settings(head_name):
    head = HEADS[head_name]
    model_name = f"heads/{head_name}" if head.fit else "dinov2-dense"
    card = read_card(FIXTURE_DIRECTORY / model_name)
    assert card["head"] == head_name
    assert set(serialization.STATE_KEYS[head.state]) == set(head.state._fields)
    assert set(card["head_settings"]) <= set(vars(head.config))


@pytest.mark.parametrize("backbone_name", STORED_VARIABLE_SHAPES)
def test_backbone_variables_match_stored_names_and_shapes(backbone_name):
    backbone = BACKBONES[backbone_name]
    variables = flatten_dict(get_variable_shapes(backbone.module, backbone.image_size))
    actual = set()
    for (collection, *module_names, variable_name), variable in variables.items():
        shape = "x".join(map(str, variable.shape))
        actual.add(("/".join(module_names), f"{collection}/{variable_name}:{shape}"))
    expected = set()
    for module_path, entries in STORED_VARIABLE_SHAPES[backbone_name].items():
        expected.update((module_path, entry) for entry in entries.split())
    assert actual == expected


def test_dinov2_settings_and_recipe_encode_to_stored_keys():
    card = read_card(FIXTURE_DIRECTORY / "dinov2-dense")
    backbone = covidjax.load_model(FIXTURE_DIRECTORY / "dinov2-dense").extractor.backbone
    assert backbone.module.head_count == 2
    assert backbone.module.std == (0.2, 0.3, 0.4)
    encoded = json.loads(json.dumps(serialization.encode_backbone(backbone)))
    assert encoded == card["backbones"]["dinov2"]
    assert serialization.encode_recipe(backbone.with_epochs(1).recipe) == card["recipe"]

    encoded = serialization.encode_backbone(backbone.with_shape(32, qkv_bias=False, epsilon=0.1))
    assert encoded.items() >= {"biased": False, "epsilon": 0.1}.items()


def test_new_card_contains_all_stored_keys(image_model, tmp_path):
    image_model.save(tmp_path / "model")
    actual = read_card(tmp_path / "model")
    expected = read_card(FIXTURE_DIRECTORY / "dinov2-dense")
    assert set(actual) == {
        *expected,
        "weights_revisions",
        "preprocessing_steps",
        "region",
        "slice_pooling",
        "is_threshold_balanced",
        "search_grid",
    }
    for key in ("data", "preprocessing", "recipe", "versions"):
        assert set(actual[key]) == set(expected[key])


def test_stored_feature_table_loads_all_columns():
    actual = covidjax.load_dataset(FIXTURE_DIRECTORY / "embedded.npz")
    expected = np.load(FIXTURE_DIRECTORY / "embedded.npz")
    np.testing.assert_array_equal(actual.features, expected["features"])
    for column in ("path", "label", "patient", "split"):
        assert actual.rows[column].tolist() == expected[column].tolist()
