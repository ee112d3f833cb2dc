"""Exported models under ONNX Runtime. Images are synthetic, except in the test of real scans."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.backbones.initialization import get_variable_shapes
from covidjax.cli import commands, runner
from covidjax.data.sources.phantoms import make_phantom
from covidjax.export import onnx_file
from covidjax.features.extractor import Extractor
from covidjax.features.network import extract_features
from covidjax.features.regions import Region
from covidjax.heads import HEADS, dense
from covidjax.inference.ood import fit_ood_detector

REPOSITORY_ROOT = Path(__file__).parents[2]
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/format-1"


def load_format_1_model(name="model"):
    return covidjax.load_model(FORMAT_1_DIRECTORY / name)


def make_random_model(backbones, region):
    """Return a model whose backbones and dense head have random weights."""
    rng = np.random.default_rng(0)

    def draw_variable(path, spec):
        if path[-1].key in ("scale", "var"):
            return rng.uniform(0.8, 1.2, spec.shape).astype(np.float32)
        std = np.prod(spec.shape[:-1]) ** -0.5 if path[-1].key == "kernel" else 0.1
        return np.float32(std) * rng.standard_normal(spec.shape, np.float32)

    parts = []
    feature_count = 0
    for backbone in backbones:
        shapes = get_variable_shapes(backbone.module, backbone.image_size)
        parts.append(Extractor(backbone, jax.tree.map_with_path(draw_variable, shapes)))
        images = np.zeros((1, backbone.image_size, backbone.image_size), np.float32)
        trace = jax.jit(extract_features, static_argnums=0).eval_shape
        feature_count += trace(backbone.module, shapes, images).shape[1]
    kernel = rng.normal(0, feature_count**-0.5, (feature_count, 2)).astype(np.float32)
    return dataclasses.replace(
        load_format_1_model("dinov2-dense"),
        extractor=Extractor.from_parts(parts, Region.from_name(region)),
        head_state=dense.State(kernel, np.zeros(2, np.float32)),
        ood_detector=fit_ood_detector(rng.normal(size=(50, feature_count)), rng.random((50, 64))),
    )


def assert_file_matches_model(path, model, files):
    """Compare the outputs for ``files``, and return the model's predictions."""
    session = onnxruntime.InferenceSession(path)
    outputs = [session.run(None, {"image": covidjax.read_image(file)}) for file in files]
    expected = model.predict(files)
    probabilities = expected.filter(like="p_")
    np.testing.assert_allclose([row[0] for row in outputs], probabilities, atol=1e-3)
    assert [row[1].item() for row in outputs] == expected["unfamiliar"].fillna(True).tolist()
    return expected


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    """Phantoms of several shapes, one that is inverted, and a blank image."""
    directory = tmp_path_factory.mktemp("images")
    image = make_phantom(3, 0, 0, is_diseased=True).image
    images = [cv2.resize(image, size) for size in [(64, 64), (90, 700), (1300, 1111)]]
    images += [np.pad(image, ((0, 0), (40, 9))), 1 - image, np.zeros((20, 30))]
    for index, pixels in enumerate(images):
        cv2.imwrite(directory / f"{index}.png", np.rint(255 * pixels).astype(np.uint8))
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def exported_file(tmp_path_factory):
    """The format-1 model of a small network and a kernel head, as the command exports it."""
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "configure_compilation_cache", lambda: None)
        arguments = ["export", str(FORMAT_1_DIRECTORY / "model"), "--out", str(path)]
        assert not commands.app(arguments, standalone_mode=False)
    return path


def test_file_matches_predict(exported_file, image_files):
    expected = assert_file_matches_model(exported_file, load_format_1_model(), image_files)
    assert np.ptp(expected["p_COVID"]) > 0.01


def test_file_is_standard_onnx_and_loads_without_warnings(exported_file, capfd):
    onnx.checker.check_model(exported_file, full_check=True)
    assert [opset.domain for opset in onnx.load(exported_file).opset_import] == [""]
    session = onnxruntime.InferenceSession(exported_file)
    assert not capfd.readouterr().err
    assert [(v.name, v.shape) for v in session.get_inputs()] == [("image", ["height", "width"])]
    outputs = [(value.name, value.shape) for value in session.get_outputs()]
    assert outputs == [("probabilities", [2]), ("unfamiliar", [])]
    assert list(exported_file.parent.iterdir()) == [exported_file]


def test_metadata_describes_the_model_and_has_no_path(exported_file):
    metadata = onnxruntime.InferenceSession(exported_file).get_modelmeta().custom_metadata_map
    model = load_format_1_model()
    assert json.loads(metadata["classes"]) == model.classes
    assert json.loads(metadata["threshold"]) == model.card["threshold"]
    assert json.loads(metadata["ct_window"]) == list(model.preprocessing.intensity.window)
    assert (metadata["positive"], metadata["notice"]) == ("COVID", model.card["notice"])
    content = exported_file.read_bytes()
    for directory in REPOSITORY_ROOT, exported_file.parent, Path(jax.__file__).parent:
        assert bytes(directory) not in content


@pytest.mark.parametrize("scale", [255, -1000, np.nan])
def test_unscaled_image_has_no_prediction(exported_file, image_files, scale):
    image = np.float32(scale) * covidjax.read_image(image_files[0])
    session = onnxruntime.InferenceSession(exported_file)
    probabilities, is_unfamiliar = session.run(None, {"image": image})
    assert np.isnan(probabilities).all()
    assert is_unfamiliar


def test_manual_consumer_runs_without_jax(exported_file, image_files, tmp_path):
    page = (REPOSITORY_ROOT / "docs/onnx.md").read_text("utf-8")
    code = re.search(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) <= 10
    (tmp_path / "model.onnx").symlink_to(exported_file)
    (tmp_path / "a.png").symlink_to(image_files[2])
    program = f"import sys; sys.modules['jax'] = sys.modules['covidjax'] = None\n{code}"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    actual = json.loads(output)
    expected = load_format_1_model().predict(image_files[2]).iloc[0]
    assert actual["COVID"] == pytest.approx(expected["p_COVID"], abs=1e-3)
    assert actual["unfamiliar"] == expected["unfamiliar"]


@pytest.mark.slow
def test_export_leaves_jax_usable(image_files, tmp_path):
    model = load_format_1_model()
    expected = model.predict(image_files)
    settings = dict(jax.config.values)
    jax.clear_caches()  # so that the export is the first to trace each function
    covidjax.export_onnx(model, tmp_path / "model.onnx")
    assert jax.config.values == settings
    images = model.extractor.resize_images([covidjax.read_image(image_files[0])])
    with covidjax.use_implementation("plain"):  # with the shapes that the export traced
        probabilities = jax.jit(lambda forward: forward(images))(model.forward)
    np.testing.assert_allclose(probabilities, expected.filter(like="p_")[:1], atol=1e-4)


@pytest.mark.parametrize("name", [name for name, head in HEADS.items() if head.fit])
@pytest.mark.slow
def test_every_head_converts(name):
    from covidjax.export.graphs import convert_classifier
    from covidjax.export.verification import verify_classifier

    model = load_format_1_model(f"heads/{name}")
    assert verify_classifier(model, convert_classifier(model)) < 1e-4


@pytest.mark.slow
def test_check_of_a_voting_head_detects_swapped_classes():
    from covidjax.export.graphs import convert_classifier
    from covidjax.export.verification import verify_classifier

    model = load_format_1_model("heads/bagged-dln")
    state = model.head_state._replace(output_weights=model.head_state.output_weights[:, ::-1])
    classifier = convert_classifier(dataclasses.replace(model, head_state=state))
    with pytest.raises(covidjax.InputError, match="its 'probabilities' differs"):
        verify_classifier(model, classifier)


@pytest.mark.slow
def test_lung_model_gives_masks_and_no_prediction_without_lungs(image_files, tmp_path):
    model = make_random_model([load_format_1_model("dinov2-dense").extractor.backbone], "lungs")
    covidjax.export_onnx(model, tmp_path / "model.onnx")
    expected = assert_file_matches_model(tmp_path / "model.onnx", model, image_files)
    assert expected["error"].iloc[[0, -1]].tolist() == ["", "no lungs were found"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for file in image_files:
        _, _, mask = session.run(None, {"image": covidjax.read_image(file)})
        assert np.mean(mask != covidjax.segment_lungs(file)) < 1e-4


@pytest.mark.slow
def test_combined_networks_of_different_sizes_export(tmp_path):
    backbones = [
        BACKBONES["mdabn"].with_shape(32, depths=(1,) * 7),
        BACKBONES["dcnet"].with_shape(67),
        BACKBONES["convnext-tiny"].with_shape(32, depths=(1,) * 4, width=8),
    ]
    model = make_random_model(backbones, "image")
    with covidjax.use_implementation("plain"):  # compiles faster
        assert covidjax.export_onnx(model, tmp_path / "model.onnx") < 1e-3


@pytest.mark.usefixtures("optimized_compilation")
def test_default_model_matches_on_real_scans(real_data_root, tmp_path):
    data_root = real_data_root / "data"
    directories = {"COVID": "covid-ct/CT_COVID", "normal": "covid-ct/CT_NonCOVID"}
    files = {label: sorted((data_root / name).iterdir()) for label, name in directories.items()}
    training_files = files["COVID"][:200:10] + files["normal"][:200:10]
    dataset = covidjax.Dataset.from_arrays(training_files, ["COVID"] * 20 + ["normal"] * 20)
    model = covidjax.train(covidjax.load_dataset(dataset, skip_unreadable=True))
    covidjax.export_onnx(model, tmp_path / "model.onnx")
    test_files = files["COVID"][205::40] + files["normal"][205::40]
    test_files += [data_root / "dicom/ct-plain.dcm", *sorted(data_root.glob("full-size/*/*"))[::5]]
    expected = assert_file_matches_model(tmp_path / "model.onnx", model, test_files)
    assert set(expected["unfamiliar"].dropna()) == {True, False}


def make_masked_model():
    model = load_format_1_model()
    return dataclasses.replace(model, preprocessing=model.preprocessing.with_masking(True))


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: FORMAT_1_DIRECTORY / "heads/ridge", "trained on a feature table"),
        (lambda: FORMAT_1_DIRECTORY / "dinov2-radiomics", "radiomics features have no ONNX form"),
        (make_masked_model, "needs a mask file"),
    ],
)
def test_unsupported_model_is_refused(make_model, message, tmp_path):
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.export_onnx(make_model(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("MAX_WEIGHT_BYTES", 1000, "GB of weights"), ("REQUIRED_PACKAGES", ["absent"], "onnx extra")],
)
def test_unmet_requirement_is_reported(name, value, message, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, name, value)
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.export_onnx(FORMAT_1_DIRECTORY / "model", tmp_path / "model.onnx")


def test_foreign_file_is_not_overwritten(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("another program's model")
    with pytest.raises(covidjax.InputError, match="Refusing to overwrite"):
        covidjax.export_onnx(FORMAT_1_DIRECTORY / "model", path)
    assert path.read_text() == "another program's model"


@pytest.mark.parametrize(
    ("function_name", "fault", "output_name"),
    [
        ("resample_image", lambda image: image[:, ::-1], "features"),
        ("classify_features", lambda probabilities: probabilities[:, ::-1], "probabilities"),
        ("is_out_of_distribution", lambda flags: flags | True, "unfamiliar"),
    ],
)
@pytest.mark.slow
def test_faulty_graph_is_not_written(function_name, fault, output_name, tmp_path, monkeypatch):
    from covidjax.export import graphs

    function = getattr(graphs, function_name)
    monkeypatch.setattr(graphs, function_name, lambda *arguments: fault(function(*arguments)))
    with pytest.raises(covidjax.InputError, match=f"its '{output_name}' differs"):
        covidjax.export_onnx(FORMAT_1_DIRECTORY / "model", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
