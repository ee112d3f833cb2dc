"""A saved model keeps its preprocessing steps."""

import dataclasses
import json

import numpy as np
import pytest

import covidjax
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.imaging.preprocessing_steps import NormalizeIntensity, OccludeCenter, SubsampleSlices

CUSTOM_INTENSITY = NormalizeIntensity(window=(40.0, 400.0), pixel_range=(0.0, 200.0))


def edit_card(directory, edit):
    card = json.loads((directory / "card.json").read_text("utf-8"))
    edit(card)
    (directory / "card.json").write_text(json.dumps(card), "utf-8")


def test_loaded_model_applies_its_stored_steps(image_model, phantoms, tmp_path):
    preprocessing = Preprocessing().with_step(CUSTOM_INTENSITY).with_step(OccludeCenter())
    model = dataclasses.replace(
        image_model, preprocessing=preprocessing.with_step(SubsampleSlices(5))
    )
    model.save(tmp_path / "model")
    loaded = covidjax.load_model(tmp_path / "model")
    assert loaded.preprocessing == model.preprocessing
    files = covidjax.load_dataset(phantoms).files[:4]
    actual = loaded.predict(files)["p_COVID"]
    np.testing.assert_array_equal(actual, model.predict(files)["p_COVID"])
    assert (actual != image_model.predict(files)["p_COVID"]).all()


@pytest.mark.parametrize("is_masked", [False, True])
def test_format_1_card_derives_its_steps_from_the_summary(image_model, tmp_path, is_masked):
    def remove_steps(card):
        del card["preprocessing_steps"], card["region"], card["slice_pooling"]
        card["format_version"] = 1
        card["preprocessing"] = {"window": [40, 400], "pixel_range": [0, 200], "masked": is_masked}

    image_model.save(tmp_path / "model")
    edit_card(tmp_path / "model", remove_steps)
    expected = Preprocessing().with_step(CUSTOM_INTENSITY).with_masking(is_masked)
    expected = expected.with_step(SubsampleSlices(48))
    assert covidjax.load_model(tmp_path / "model").preprocessing == expected


def test_load_rejects_unknown_step(image_model, tmp_path):
    image_model.save(tmp_path / "model")
    edit_card(tmp_path / "model", lambda card: card["preprocessing_steps"].append({"name": "blur"}))
    with pytest.raises(covidjax.InputError, match="unknown preprocessing step 'blur'"):
        covidjax.load_model(tmp_path / "model")
