"""Lowering for CUDA and TPU: factorizations are batched, and no CPU kernels are used."""

import dataclasses
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.backbones.initialization import get_variable_shapes
from covidjax.core import devices
from covidjax.core.batching import map_items
from covidjax.features.network import extract_sharded_features
from covidjax.heads import HEADS, dense, folds, single_layer
from covidjax.heads.interface import Rows
from covidjax.inference import saliency
from covidjax.training import sweep, train_step

BATCH_SIZE = 7  # no other dimension has this size
FEATURES = ShapeDtypeStruct((64, 5), "f4")
TARGETS = ShapeDtypeStruct((64, 2), "f4")
WEIGHTS = ShapeDtypeStruct((64,), "f4")
FIT_INPUTS = (FEATURES, TARGETS, WEIGHTS)
BATCHED_WEIGHTS = ShapeDtypeStruct((BATCH_SIZE, 64), "f4")
SEEDS = np.arange(BATCH_SIZE, dtype=np.uint32)
FITTED_HEAD_NAMES = [name for name, head in HEADS.items() if head.fit]
# The other heads differ from these only in their config or depth.
DISTINCT_HEAD_NAMES = [
    "bagged-dln",
    "bagged-dln-case2",
    "rvfl",
    "kernel",
    "bls",
    "ccbls-ranks",
    "src",
    "ccrc",
]
NETWORK_NAMES = [
    "bddln-mini",
    "convnext-tiny",
    "dcnet",
    "dinov2-texture",
    "mdabn",
    "resnet18-texture",
]
FACTORIZATION_PATTERN = re.compile(
    r"stablehlo\.(cholesky|triangular_solve)|@(cusolver_|Eigh|Qr|Cholesky)"
)


def lower_for_accelerators(function, *arguments):
    """Return the CUDA and TPU MLIR texts of ``function``, and assert that neither uses LAPACK."""

    def export_mlir(platform):
        return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()

    texts = [export_mlir("cuda")]
    # TPU factorizations are traced during lowering, after covidjax's float64 context has exited.
    with jax.enable_x64("xf64>" in texts[0]):
        texts.append(export_mlir("tpu"))
    assert not any("lapack" in text for text in texts)
    return texts


def list_factorized_shapes(text):
    """Return the shape of the first operand of each factorization in the MLIR ``text``."""
    shapes = []
    for line in filter(FACTORIZATION_PATTERN.search, text.splitlines()):
        signature = line.rpartition(" : ")[2]
        dimensions = re.match(r"\(?tensor<([\dx]+)x", signature)[1]
        shapes.append(tuple(map(int, dimensions.split("x"))))
    return shapes


def assert_factorizations_batched(texts):
    for text in texts:
        shapes = list_factorized_shapes(text)
        assert shapes
        # The fallback for failed items flattens nested batch axes, so some shapes lack BATCH_SIZE.
        assert all(len(shape) > 2 for shape in shapes), shapes
        assert any(BATCH_SIZE in shape[:-2] for shape in shapes), shapes


def assert_highest_matmul_precision(texts):
    matmuls = [line for line in "".join(texts).splitlines() if "stablehlo.dot_general" in line]
    assert matmuls
    assert not [line for line in matmuls if "HIGHEST" not in line and "xf32>" in line]


@pytest.mark.parametrize("name", FITTED_HEAD_NAMES)
def test_vmap_over_seeds_batches_factorizations(name):
    head = HEADS[name]

    def fit_head(seed, features, targets, weights):
        return head.fit(jax.random.key(seed), features, targets, weights, head.config)

    # Representation heads are deterministic, so the weights must vary along the batch axis too.
    fit_batch = jax.vmap(fit_head, (0, None, None, 0))
    texts = lower_for_accelerators(fit_batch, SEEDS, FEATURES, TARGETS, BATCHED_WEIGHTS)
    assert_factorizations_batched(texts)
    assert_highest_matmul_precision(texts)


def test_vmap_on_cpu_lowers_to_unbatched_lapack_calls():
    def fit_head(seed, *inputs):
        return single_layer.fit(
            jax.random.key(seed), *inputs, single_layer.Config("elm", n_hidden=9)
        )

    for implementation in ("auto", "plain"):
        with covidjax.use_implementation(implementation):
            traced = jax.jit(jax.vmap(fit_head, (0, None, None, None))).trace(SEEDS, *FIT_INPUTS)
            text = traced.lower(lowering_platforms=("cpu",)).as_text()
        calls = [line for line in text.splitlines() if "@lapack" in line]
        assert calls
        assert not any(f"tensor<{BATCH_SIZE}x" in call for call in calls)


@pytest.mark.parametrize("name", DISTINCT_HEAD_NAMES)
def test_head_scores_and_gradients_use_highest_precision(name):
    head = HEADS[name]

    def compute_scores_and_gradients(state, features):
        return head.scores(state, features), saliency._compute_feature_gradients(
            head.scores, state, [features[:1]], 0
        )

    state = jax.eval_shape(
        lambda *inputs: head.fit(jax.random.key(0), *inputs, head.config), *FIT_INPUTS
    )
    assert_highest_matmul_precision(
        lower_for_accelerators(compute_scores_and_gradients, state, FEATURES)
    )


def test_dense_head_uses_highest_matmul_precision():
    state = dense.State(np.ones((5, 2), "f4"), np.ones(2, "f4"))
    assert_highest_matmul_precision(lower_for_accelerators(dense.scores, state, FEATURES))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_sweep_batches_factorizations_in_requested_dtype(dtype):
    config = single_layer.Config("elm", n_hidden=9, penalty=1.0)
    indices = np.arange(32)[None]
    axes = (("n_hidden", (5, 9)),)
    score_tasks = partial(map_items, sweep._score_task, head_name="elm", axes=axes, dtype=dtype)
    tasks = np.column_stack([SEEDS, np.zeros_like(SEEDS)])
    texts = lower_for_accelerators(
        score_tasks, tasks, (indices, indices, None), Rows(*FIT_INPUTS), config
    )
    assert_factorizations_batched(texts)
    assert_highest_matmul_precision(texts)
    assert all(("f64>" in text) == (dtype == jnp.float64) for text in texts)


def test_calibration_folds_batch_factorizations():
    fit_folds = partial(map_items, folds._fit_fold, head_name="kernel", dtype=jnp.float64)
    config = HEADS["kernel"].config
    texts = lower_for_accelerators(
        fit_folds, BATCHED_WEIGHTS, jax.random.key(0), Rows(*FIT_INPUTS), config
    )
    assert_factorizations_batched(texts)


@pytest.mark.parametrize("name", [*NETWORK_NAMES, "radiomics"])
def test_feature_extraction_lowers_without_cpu_kernels(name):
    module = BACKBONES[name].module
    image_size = BACKBONES[name].image_size
    extract_features = partial(extract_sharded_features, module, devices.get_local_mesh(), 1)
    variables = get_variable_shapes(module, image_size)
    for shape in [(2, image_size, image_size), (2, 2, image_size, image_size)]:  # with lung masks
        images = ShapeDtypeStruct(shape, "f4")
        for text in lower_for_accelerators(extract_features, variables, images):
            assert "xf64>" not in text
            assert "optimization_barrier" not in text or name == "radiomics"


def test_depthwise_kernel_follows_platform_unless_overridden():
    module = BACKBONES["mobilenetv2"].module.clone(depths=(1,) * 7)
    variables = get_variable_shapes(module, 32)
    images = ShapeDtypeStruct((1, 32, 32), "f4")
    apply_module = jax.jit(module.apply)

    def has_grouped_convolution(platform):
        traced = apply_module.trace(variables, images)
        return "feature_group_count = 32" in traced.lower(lowering_platforms=(platform,)).as_text()

    assert not has_grouped_convolution("cpu")
    assert has_grouped_convolution("cuda")
    with covidjax.use_implementation("plain"):
        assert has_grouped_convolution("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "channel_shape"), [*((name, ()) for name in NETWORK_NAMES), ("dinov2-compact", (2,))]
)
def test_training_and_saliency_lower_in_bfloat16(name, channel_shape):
    backbone = BACKBONES[name]
    image_size = backbone.image_size
    network = train_step.Network(backbone.module.clone(dtype=jnp.bfloat16), 2)
    recipe = dataclasses.replace(backbone.recipe, augment=True)
    trainer = train_step.Trainer(network, recipe, devices.get_local_mesh(), {}, 0, 1, 1)

    def train_and_compute_saliency(variables, images):
        state = train_step.create_train_state(trainer, variables)
        batches = train_step.Batches(images, jnp.zeros((1, 2), int), 1)
        state, _ = train_step.run_train_steps(trainer, state, batches)
        assert {leaf.dtype for leaf in jax.tree.leaves(state.variables)} == {np.dtype("f4")}
        backbone_variables = {
            collection: tree["backbone"] for collection, tree in state.variables.items()
        }
        baseline = saliency._get_saliency_layer(backbone.module, backbone_variables, images[0, 0])
        return saliency._compute_gradient_saliency(
            backbone.module, backbone.is_centered, backbone_variables, baseline, images[0, 1], 1.0
        )

    images = ShapeDtypeStruct((1, 2, *channel_shape, image_size, image_size), "f4")
    with covidjax.use_implementation("plain"):
        texts = lower_for_accelerators(
            train_and_compute_saliency, get_variable_shapes(network, image_size), images
        )
    assert all("xbf16>" in text and "xf64>" not in text for text in texts)
