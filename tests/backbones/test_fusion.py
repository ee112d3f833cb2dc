"""DINOv2, the kernel head, and concatenated features of several backbones."""

import itertools
import json

import cv2
import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import special
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer, scale
from weight_files import HEAD_COUNT, IMAGE_SIZE, MEAN, PATCH_SIZE, STD, WIDTH, write_dinov2

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.backbones.dinov2 import Dinov2, make_bicubic_matrix
from covidjax.features.pretrained import download_weights, load_weights
from covidjax.heads import kernel


def compute_reference_features(tensors, image):
    """Return the DINOv2 features of ``image``, computed in NumPy from PyTorch ``tensors``."""

    def apply_dense(inputs, name):
        weight = tensors[f"{name}.weight"].reshape(-1, inputs.shape[1])
        return inputs @ weight.T + tensors[f"{name}.bias"]

    def apply_layer_norm(inputs, name):
        return scale(inputs, axis=1) * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def apply_attention(inputs, layer):
        queries, keys, values = (
            np.hsplit(apply_dense(inputs, f"{layer}.attention.attention.{name}"), HEAD_COUNT)
            for name in ("query", "key", "value")
        )
        head_outputs = [
            special.softmax(query @ key.T / (WIDTH / HEAD_COUNT) ** 0.5, axis=1) @ value
            for query, key, value in zip(queries, keys, values, strict=True)
        ]
        return apply_dense(np.hstack(head_outputs), f"{layer}.attention.output.dense")

    def apply_mlp(inputs, layer):
        if f"{layer}.mlp.fc1.bias" in tensors:
            hidden = apply_dense(inputs, f"{layer}.mlp.fc1")
            return apply_dense(hidden * special.ndtr(hidden), f"{layer}.mlp.fc2")
        gate, hidden = np.hsplit(apply_dense(inputs, f"{layer}.mlp.weights_in"), 2)
        return apply_dense(gate * special.expit(gate) * hidden, f"{layer}.mlp.weights_out")

    rgb_image = (image - MEAN[:, None, None]) / STD[:, None, None]
    patches = [
        rgb_image[:, row : row + PATCH_SIZE, column : column + PATCH_SIZE].ravel()
        for row, column in itertools.product(range(0, IMAGE_SIZE, PATCH_SIZE), repeat=2)
    ]
    tokens = apply_dense(np.array(patches), "embeddings.patch_embeddings.projection")
    tokens = np.vstack([*tensors["embeddings.cls_token"], tokens])
    tokens = tokens + tensors["embeddings.position_embeddings"][0]
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        attention_output = apply_attention(apply_layer_norm(tokens, f"{layer}.norm1"), layer)
        tokens = tokens + tensors[f"{layer}.layer_scale1.lambda1"] * attention_output
        mlp_output = apply_mlp(apply_layer_norm(tokens, f"{layer}.norm2"), layer)
        tokens = tokens + tensors[f"{layer}.layer_scale2.lambda1"] * mlp_output
    tokens = apply_layer_norm(tokens, "layernorm")
    return np.concatenate([tokens[0], tokens[1:].mean(axis=0)])


@pytest.mark.parametrize("use_swiglu", [False, True])
def test_custom_dinov2_matches_numpy_reference(tmp_path, use_swiglu):
    weights_directory = tmp_path / "custom_weights"
    tensors = write_dinov2(weights_directory, use_swiglu)
    scan_directory = tmp_path / "scans"
    scan_directory.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    cv2.imwrite(scan_directory / "a.png", pixels)
    expected = compute_reference_features(tensors, covidjax.read_image(scan_directory / "a.png"))
    actual = covidjax.embed(scan_directory, "dinov2", weights=weights_directory).features[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_patch_selection_matches_masking_of_all_patches():
    rng = np.random.default_rng(0)
    module = Dinov2(width=12, depth=2, head_count=2, hidden_width=16, patch_size=2)
    images = rng.random((3, 8, 8), np.float32)
    masks = rng.random((3, 4, 4), np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), images)["params"]
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)
    thresholds = np.sort(masks.reshape(3, -1))[:, 3, None, None]  # the largest of four left out

    def extract_features(module, masks):
        return jax.jit(module.apply)({"params": params}, images, masks=masks)["features"]

    actual = extract_features(module.clone(patch_fraction=0.75), masks)
    expected = extract_features(module, np.maximum(masks - thresholds, 0))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert abs(actual - extract_features(module, masks)).max() > 1e-2


def test_dinov2_rejects_unsupported_model_type(phantoms, tmp_path):
    weights_directory = tmp_path / "custom_weights"
    write_dinov2(weights_directory, model_type="dinov2_with_registers")
    with pytest.raises(covidjax.InputError, match="must be 'dinov2', got 'dinov2_with_registers'"):
        covidjax.embed(phantoms, "dinov2", weights=weights_directory)


def test_dinov2_matches_transformers(real_data_root):
    image = (
        np.asarray(Image.open(real_data_root / "reference/backbones/input.png"), np.float32) / 255
    )
    backbone = BACKBONES["dinov2"]
    reference = np.load(real_data_root / "reference/backbones/expected.npz")
    variables = load_weights(backbone, download_weights(backbone.pretrained.hub_name).path)
    with jax.default_matmul_precision("highest"):
        features = jax.jit(backbone.module.apply)(variables, image[None])["features"][0]
    expected = np.concatenate([reference[f"dinov2-small/{name}"] for name in ("cls", "patch_mean")])
    np.testing.assert_allclose(features, expected, atol=1e-3)


@pytest.mark.parametrize("output_size", [3, 16, 37, 50])
def test_bicubic_matrix_matches_opencv(output_size):
    """OpenCV uses the same cubic kernel as PyTorch."""
    image = np.random.default_rng(0).random((37, 37))
    matrix = make_bicubic_matrix(37, output_size)
    expected = cv2.resize(image, (output_size, output_size), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(matrix @ image @ matrix.T, expected, atol=1e-4)


def test_concatenated_features_round_trip_without_weights_file(phantoms, tmp_path):
    weights_directory = tmp_path / "custom_weights"
    write_dinov2(weights_directory)
    dataset = covidjax.load_dataset(phantoms).subset(np.arange(18))
    dinov2_features = covidjax.embed(dataset, "dinov2", weights=weights_directory).features
    radiomics_features = covidjax.embed(dataset, "radiomics").features
    model = covidjax.train(
        dataset, features="dinov2+radiomics", weights=weights_directory, region="image"
    )
    model.save(tmp_path / "model")
    weights_directory.rename(tmp_path / "moved")
    loaded_model = covidjax.load_model(tmp_path / "model")
    actual = covidjax.embed(dataset, model=loaded_model).features
    np.testing.assert_allclose(actual, np.hstack([dinov2_features, radiomics_features]), rtol=1e-5)
    pd.testing.assert_frame_equal(loaded_model.predict(dataset), model.predict(dataset))
    assert weights_directory.name not in json.dumps(loaded_model.card)
    with pytest.raises(covidjax.InputError, match="Only frozen features combine"):
        covidjax.train(dataset, features="resnet18+dcnet")


def test_jitted_forward_matches_predict_and_exports(phantoms, tmp_path):
    write_dinov2(tmp_path / "weights")
    dataset = covidjax.load_dataset(phantoms).subset(np.arange(18))
    model = covidjax.train(
        dataset, features="dinov2-texture+dinov2", weights=tmp_path / "weights", region="image"
    )
    images = model.extractor.resize_images(map(covidjax.read_image, dataset.files))
    run_forward = jax.jit(lambda function, images: function(images))
    expected = model.predict(dataset).filter(like="p_")
    np.testing.assert_allclose(run_forward(model.forward, images), expected, atol=1e-4)
    exported = jax.export.export(run_forward, platforms=["cuda"])(model.forward, (images, images))
    assert exported.out_avals[0].shape == expected.shape


def test_kernel_head_matches_sklearn_kernel_ridge():
    features = np.random.default_rng(0).normal(3, 5, (90, 7)).astype("f4")
    targets = np.eye(2, dtype="f4")[(features[:, 0] * features[:, 1] > 0).astype(int)]
    config = kernel.Config(gamma=2.0, penalty=0.3)
    weights = (np.arange(90) < 70).astype("f4")
    state = kernel.fit(jax.random.key(0), features, targets, weights, config)

    standardized = (features - features[:70].mean(axis=0)) / features[:70].std(axis=0)
    kernel_matrix = rbf_kernel(standardized, standardized[:70], gamma=2.0 / (2 * 7))
    centered_matrix = KernelCenterer().fit(kernel_matrix[:70]).transform(kernel_matrix)
    signed_targets = 2 * targets[:70] - 1
    target_means = signed_targets.mean(axis=0)
    reference = KernelRidge(0.3, kernel="precomputed")
    reference.fit(centered_matrix[:70], signed_targets - target_means)
    expected = reference.predict(centered_matrix) + target_means
    np.testing.assert_allclose(kernel.outputs(state, features), expected, atol=2e-3)


def test_kernel_head_scores_single_row_as_in_batch():
    features = np.random.default_rng(0).standard_normal((40, 5), np.float32)
    targets = np.eye(2, dtype=np.float32)[(features[:, 0] > 0).astype(int)]
    state = kernel.fit(jax.random.key(0), features, targets, np.ones(40, "f4"), kernel.Config())
    expected = kernel.outputs(state, features)[:1]
    np.testing.assert_allclose(kernel.outputs(state, features[:1]), expected, atol=1e-6)


def test_kernel_head_is_accurate_with_more_rows_than_landmarks():
    features = np.random.default_rng(0).standard_normal((100_000, 2), "f4")
    labels = (features.prod(axis=1) > 0).astype(int)
    targets = np.eye(2, dtype="f4")[labels]
    weights = np.ones(len(labels), "f4")
    state = kernel.fit(jax.random.key(0), features, targets, weights, kernel.Config(n_landmarks=32))
    assert state.landmarks.shape == (32, 2)
    assert (kernel.scores(state, features).argmax(axis=1) == labels).mean() > 0.96


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("optimized_compilation")
def test_default_method_classifies_xrays_and_flags_ood_inputs(real_data_root, tmp_path):
    dataset = covidjax.load_dataset(real_data_root / "data/chestxray8")
    test_mask = dataset.patient_indices % 5 == 0
    test_dataset = dataset.subset(test_mask)
    model = covidjax.train(dataset.subset(~test_mask))
    assert model.card["method"] == "fusion"
    predictions = model.predict(test_dataset)
    assert (predictions["prediction"] == test_dataset.rows["label"]).mean() > 0.7
    assert predictions["unfamiliar"].mean() <= 0.05
    ct_files = covidjax.load_dataset(real_data_root / "data/covid-ct").files[::12]
    assert model.predict(ct_files)["unfamiliar"].mean() >= 0.95

    xray = cv2.imread(test_dataset.files[-1])
    screenshot = np.full((300, 400), 255, np.uint8)
    for row in range(30, 300, 25):
        cv2.putText(screenshot, "Patient list, page 1", (10, row), cv2.FONT_HERSHEY_PLAIN, 1.5, 0)
    ood_images = {"inverted": 255 - xray, "blank": np.zeros_like(xray), "text": screenshot}
    for name, pixels in ood_images.items():
        cv2.imwrite(tmp_path / f"{name}.png", pixels)
    assert model.predict(tmp_path)["error"].tolist() == ["no lungs were found"] * 3
