"""Models of the lung region, from training to prediction. All images are synthetic."""

import dataclasses
import json

import cv2
import jax
import numpy as np
import pandas as pd
import pytest
from scan_files import write_nifti
from sklearn.datasets import load_sample_image
from sklearn.metrics import f1_score

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.data.loading import load_inputs
from covidjax.data.sources.phantoms import make_phantom
from covidjax.report.html import write_case_sheet
from covidjax.report.overlays import OUTLINE_COLOR, render_overlay
from covidjax.segmentation import segmenter

SIZE = 96
LESION_CENTER = (52, 24)  # (row, column), in the lung on the image's left
LESION_RADIUS = 9
OPTIONS = {"features": "radiomics", "head": "ridge"}


def draw_slice(patient, has_lesion=False):
    """Return a CT phantom and its lung mask. Any lesion is distinct enough for a small model."""
    image, _, mask = make_phantom(7, patient, 0, is_diseased=False, modality="ct", size=SIZE)
    distances = np.hypot(*(np.indices(image.shape).T - LESION_CENTER).T)
    lesion = has_lesion * mask * np.clip(LESION_RADIUS - distances, 0, 1)
    return np.clip(image + 0.4 * lesion, 0, 1), mask


def write_png(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, np.rint(255 * image).astype(np.uint8))
    return path


def write_scans(directory, patients, subdirectory=""):
    for patient in patients:
        label = ("normal", "COVID")[patient % 2]
        image, _ = draw_slice(patient, label == "COVID")
        write_png(directory / label / subdirectory / f"{patient}.png", image)
    return directory


@pytest.fixture(scope="module", autouse=True)
def _use_small_radiomics():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "radiomics", BACKBONES["radiomics"].with_shape(48))
        yield


@pytest.fixture(scope="module")
def lung_model(tmp_path_factory):
    return covidjax.train(write_scans(tmp_path_factory.mktemp("lungs"), range(40)), **OPTIONS)


def test_prediction_is_invariant_to_margins_and_markers(lung_model, tmp_path):
    image, _ = draw_slice(103, has_lesion=True)
    marked = image.copy()
    marked[2:8, 2:8] = 1
    variants = [
        image,
        marked,
        np.pad(image, 4, constant_values=1),
        np.pad(image, ((0, 0), (30, 9))),
    ]
    files = [write_png(tmp_path / f"{index}.png", item) for index, item in enumerate(variants)]
    table = lung_model.predict(files)
    assert set(table["prediction"]) == {"COVID"}
    assert np.ptp(table["p_COVID"]) < 0.1
    assert "suspicious_slice" not in table


def test_saved_model_has_format_2_and_stores_its_segmenter(lung_model, tmp_path, monkeypatch):
    lung_model.save(tmp_path / "model")
    card = json.loads((tmp_path / "model/card.json").read_text())
    assert (card["format_version"], card["region"]) == (2, "lungs")
    file = write_png(tmp_path / "a.png", draw_slice(102)[0])
    expected = lung_model.predict(file)
    monkeypatch.delattr(segmenter, "load_pretrained_variables")
    monkeypatch.setenv("COVIDJAX_CACHE", str(tmp_path / "cache"))
    pd.testing.assert_frame_equal(covidjax.load_model(tmp_path / "model").predict(file), expected)


@pytest.mark.slow
def test_forward_matches_predict_and_exports(lung_model, tmp_path):
    arrays = [draw_slice(101, has_lesion=True)[0], draw_slice(102)[0], np.zeros((9, 9))]
    files = [write_png(tmp_path / f"{index}.png", array) for index, array in enumerate(arrays)]
    images = lung_model.extractor.resize_images(map(covidjax.read_image, files))
    run_forward = jax.jit(lambda function, images: function(images))
    expected = lung_model.predict(files).filter(like="p_")
    assert expected.isna().all(axis=1).tolist() == [False, False, True]
    np.testing.assert_allclose(run_forward(lung_model.forward, images), expected, atol=0.02)
    exported = jax.export.export(run_forward, platforms=["cuda"])(lung_model.forward, images)
    assert exported.out_avals[0].shape == expected.shape


def test_prediction_without_lungs_is_an_error(lung_model, tmp_path):
    write_png(tmp_path / "blank.png", np.zeros((50, 50)))
    write_png(tmp_path / "photo.png", load_sample_image("china.jpg") / 255)
    table = lung_model.predict(tmp_path)
    assert table["error"].tolist() == ["no lungs were found"] * 2
    assert table[["prediction", "p_COVID"]].isna().all(axis=None)


def test_training_lists_scans_without_lungs(tmp_path):
    write_scans(tmp_path, range(8))
    write_png(tmp_path / "COVID/blank.png", np.zeros((50, 50)))
    message = r"(?s)1 of 9 .*blank.png: no lungs were found.*skip_unreadable.*`region='image'`"
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.train(tmp_path, **OPTIONS)
    model = covidjax.train(covidjax.load_dataset(tmp_path, skip_unreadable=True), **OPTIONS)
    assert model.card["data"]["samples"] == {"COVID": 4, "normal": 4}


def test_data_that_is_not_of_chests_needs_the_whole_image(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        write_png(tmp_path / "ab"[index % 2] / f"{index}.png", rng.random((40, 40)))
    data = covidjax.load_dataset(tmp_path, skip_unreadable=True)
    with pytest.raises(covidjax.InputError, match=r"8 of 8 scans.*`region='image'`"):
        covidjax.train(data, **OPTIONS)
    assert covidjax.train(data, region="image", **OPTIONS).card["region"] == "image"
    assert "mask_shape" not in covidjax.audit(data).results["shortcuts"]
    with pytest.raises(covidjax.InputError, match="must be lungs or image, got 'lung'"):
        covidjax.train(data, region="lung", **OPTIONS)


def test_user_masks_replace_the_segmenters_and_are_optional_later(tmp_path):
    directory = write_scans(tmp_path / "data", range(12), "images")
    one_lung = draw_slice(0)[1] * (np.arange(SIZE) < SIZE // 2)
    for file in directory.glob("*/images/*.png"):
        write_png(file.parents[1] / "masks" / file.name, one_lung)
    model = covidjax.train(directory, **OPTIONS)
    file = directory / "normal/images/0.png"
    assert f1_score(one_lung.ravel(), model.heatmap(file).lung_mask.ravel()) > 0.99
    copy = write_png(tmp_path / "copy.png", draw_slice(0)[0])
    assert model.predict(copy)["error"].tolist() == [""]
    assert model.heatmap(copy).lung_mask.sum() > 1.5 * one_lung.sum()
    write_png(directory / "normal/masks/0.png", np.pad(np.ones((1, 1)), 40))
    assert "covers under 0.5%" in model.predict(file)["error"][0]
    write_png(directory / "normal/masks/0.png", np.zeros((9, 9)))  # which whole images never read
    assert not covidjax.train(directory, region="image", **OPTIONS).preprocessing.is_masked


def test_focal_lesion_gives_a_positive_volume_and_its_slice_number(lung_model, tmp_path):
    def write_volume(name, lesion_slices):
        volume = np.array(
            [draw_slice(200 + index, index in lesion_slices)[0] for index in range(24)]
        )
        volume[:2] = 0.72  # soft tissue above the lungs
        return write_nifti(tmp_path / name, 1500 * volume - 1350)

    files = [write_volume("focal.nii", range(9, 14)), write_volume("healthy.nii", ())]
    files += [write_png(tmp_path / "a.png", draw_slice(0)[0]), tmp_path / "missing.png"]
    table = lung_model.predict(files)
    assert table["prediction"][:2].tolist() == ["COVID", "normal"]
    assert 10 <= table["suspicious_slice"][0] <= 14
    assert table["suspicious_slice"][2:].isna().all()
    assert lung_model.predict(files[0], "slice")["slice"].tolist() == list(range(3, 25))
    averaging = dataclasses.replace(lung_model, card=lung_model.card | {"slice_pooling": None})
    assert averaging.predict(files[0])["prediction"][0] == "normal"

    data = load_inputs(files)
    write_case_sheet(lung_model, data, table, tmp_path / "cases.html")
    page = (tmp_path / "cases.html").read_text("utf-8")
    assert page.count("most suspicious slice is") == 2
    assert f"number {table['suspicious_slice'][0]}." in page


def test_heat_map_and_outline_are_in_the_images_frame(lung_model, tmp_path):
    padding = ((0, 40), (70, 0))
    image, mask = (np.pad(array, padding) for array in draw_slice(101, has_lesion=True))
    heatmap = lung_model.heatmap(write_png(tmp_path / "a.png", image), "COVID")
    assert f1_score(mask.ravel(), heatmap.lung_mask.ravel()) > 0.93
    heat = cv2.resize(heatmap.heat, image.shape[::-1])
    peak = np.unravel_index(heat.argmax(), heat.shape)
    assert np.hypot(*np.subtract(peak, LESION_CENTER) - (0, 70)) < LESION_RADIUS
    overlay = render_overlay(image, heat, lung_mask=heatmap.lung_mask)
    is_outline = abs(overlay - np.array(OUTLINE_COLOR)).sum(axis=2) < 120
    assert is_outline.sum() > 100
    assert cv2.dilate(mask.astype(np.uint8), np.ones((7, 7)))[is_outline].all()


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_compilation")
def test_network_trains_on_the_lung_region(tmp_path):
    model = covidjax.train(write_scans(tmp_path / "a", range(80)), features="bddln-mini")
    assert model.card["region"] == "lungs"
    evaluation = covidjax.evaluate(write_scans(tmp_path / "b", range(100, 120)), model=model)
    assert evaluation.summary()["accuracy"].item() >= 0.9
    heatmap = model.heatmap(tmp_path / "b/COVID/101.png")
    heat = abs(cv2.resize(heatmap.heat, (SIZE, SIZE)))
    assert heat[heatmap.lung_mask].sum() > 0.9 * heat.sum()
