from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import covidjax
from covidjax.backbones import BACKBONES, recipes
from covidjax.features.pretrained import load_weights
from covidjax.inference.methods import resolve_method

# The onnx package includes the ONNX Model Zoo's AlexNet graph, with constants as weights.
ZOO_GRAPH_PATH = Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx"


def write_random_alexnet(path):
    """Write the Model Zoo graph to ``path``, with random weights and fc7 as its output."""
    rng = np.random.default_rng(0)
    model = onnx.load(ZOO_GRAPH_PATH)
    graph = model.graph
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tensors.pop(node.input[0])
        scale = np.float32(np.sqrt(24 / np.prod(shape[1:])))
        tensors[node.output[0]] = (rng.random(shape, "f4") - 0.5) * scale
        graph.node.remove(node)
    output_name = [node for node in graph.node if node.op_type == "Relu"][-1].output[0]
    graph = helper.make_graph(
        graph.node,
        "alexnet",
        [helper.make_tensor_value_info("data_0", onnx.TensorProto.FLOAT, (1, 3, 227, 227))],
        [helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, (1, 4096))],
        [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=7), path)


def test_converted_alexnet_matches_onnx_runtime(tmp_path):
    onnx_path = tmp_path / "alexnet.onnx"
    write_random_alexnet(onnx_path)
    image = np.random.default_rng(1).random((1, 227, 227), "f4")
    bgr_image = 255 * image[:, None] - np.float32([103.939, 116.779, 123.68])[:, None, None]
    [expected] = onnxruntime.InferenceSession(onnx_path).run(None, {"data_0": bgr_image})

    net0 = BACKBONES["dcnet-net0"]
    variables = load_weights(net0, onnx_path)
    embedding_kernel = np.random.default_rng(2).standard_normal((4096, 512), "f4") / 64
    variables["params"]["embedding"] = {"kernel": embedding_kernel, "bias": np.zeros(512, "f4")}
    with jax.default_matmul_precision("highest"):
        features = jax.jit(net0.module.apply)(variables, image)["features"]
    assert expected.std() > 1
    np.testing.assert_allclose(features, expected @ embedding_kernel, atol=1e-3 * expected.std())
    with pytest.raises(covidjax.InputError, match="do not match the resnet18 architecture"):
        load_weights(BACKBONES["resnet18"], onnx_path)


def test_load_weights_rejects_invalid_onnx_files(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>a download page</html>")
    with pytest.raises(covidjax.InputError, match=r"Cannot read .*page\.onnx"):
        load_weights(BACKBONES["dcnet"], tmp_path / "page.onnx")
    with pytest.raises(covidjax.InputError, match="does not store float weights"):
        load_weights(BACKBONES["dcnet"], ZOO_GRAPH_PATH)


def test_dcnet_recipe_depends_on_pretrained_weights(phantoms, caplog):
    dataset = covidjax.load_dataset(phantoms)
    method = resolve_method(dataset, "dcnet-r", weights="a.onnx")
    assert method.backbone.recipe == recipes.DCNET_PAPER
    assert not caplog.text
    assert resolve_method(dataset, "dcnet-r").backbone.recipe == recipes.DCNET_FROM_SCRATCH
    assert "from scratch" in caplog.text
