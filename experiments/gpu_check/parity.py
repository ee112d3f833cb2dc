"""Parity checks of the plain implementation on the default device with the tuned one on the CPU."""

import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey
from sklearn.datasets import make_classification

import covidjax
from covidjax.backbones import BACKBONES
from covidjax.backbones.initialization import Variables, get_variable_shapes
from covidjax.features.network import extract_features
from covidjax.heads import HEADS, dense
from experiments.gpu_check.scheduler import NamedResult, Result

SEED_COUNT = 3
TRAIN_ROW_COUNT = 320
SMALL_IMAGE_SIZE = 70
# Rounding can flip a member's vote or its stopping round, so this bounds the mean error.
MAX_SCORE_ERROR = 5e-3
MAX_FEATURE_ERRORS = {"float32": 1e-3, "bfloat16": 0.1}  # relative to the features' norm
# The registered heads select their penalty in float64. ELM with these fixed penalties covers the
# float32 solver and its fallbacks.
FIXED_PENALTIES = {"elm-float32": 1.0, "elm-pseudoinverse": 0.0}


def run_checks(names: Sequence[str], is_small: bool) -> Iterator[NamedResult]:
    """Run each ``head/NAME`` and ``backbone/NAME`` in ``names``, even after one of them fails."""
    checks: dict[str, Callable[[str], Result]] = {
        "head": check_head,
        "backbone": partial(check_backbone, is_small=is_small),
    }
    for name in names:
        kind, _, registered_name = name.partition("/")
        try:
            yield name, checks[kind](registered_name)
        except Exception:
            yield name, {"error": traceback.format_exc()}


def check_head(name: str) -> Result:
    """Fit several seeds under ``vmap`` on grouped rows, and compare the test rows' class scores."""
    features, labels = make_classification(
        n_samples=400, n_features=24, n_informative=8, random_state=0
    )
    features = features.astype(np.float32)
    targets = np.eye(2, dtype=np.float32)[labels[:TRAIN_ROW_COUNT]]
    groups = np.arange(TRAIN_ROW_COUNT) // 2
    head = HEADS["elm" if name in FIXED_PENALTIES else name]
    if name in FIXED_PENALTIES:
        head = head._replace(config=dataclasses.replace(head.config, penalty=FIXED_PENALTIES[name]))

    def compute_test_scores(seed: jax.Array, features: jax.Array) -> jax.Array:
        key = jax.random.key(seed)
        train_features = features[:TRAIN_ROW_COUNT]
        if head.fit is None:
            state = dense.State(jax.random.normal(key, (features.shape[1], 2)), jnp.zeros(2))
        else:
            weights = jnp.ones(TRAIN_ROW_COUNT)
            state = head.fit(key, train_features, targets, weights, head.config, groups)
        return head.scores(state, features[TRAIN_ROW_COUNT:])

    compute_seed_scores = jax.vmap(compute_test_scores, in_axes=(0, None))
    seeds = np.arange(SEED_COUNT)
    actual = _run_implementation("plain", compute_seed_scores, seeds, features)
    expected = _run_implementation("cpu", compute_seed_scores, seeds, features)
    error = float(np.abs(actual - expected).mean())
    return {"passed": error < MAX_SCORE_ERROR, "mean_score_error": error}


def check_backbone(name: str, is_small: bool) -> Result:
    """Compare the features of random images, with random weights, in each supported dtype."""
    module = BACKBONES[name].module
    size = SMALL_IMAGE_SIZE if is_small else BACKBONES[name].image_size
    variables = draw_variables(get_variable_shapes(module, size))
    images = np.random.default_rng(0).random((2, size, size), np.float32)
    expected = _run_implementation("cpu", partial(extract_features, module), variables, images)
    variants = {"float32": module}
    if hasattr(module, "dtype"):
        variants["bfloat16"] = module.clone(dtype=jnp.bfloat16)
    errors = {}
    for dtype, variant in variants.items():
        actual = _run_implementation("plain", partial(extract_features, variant), variables, images)
        errors[dtype] = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    passed = all(error < MAX_FEATURE_ERRORS[dtype] for dtype, error in errors.items())
    return {"passed": passed, "relative_errors": errors}


def draw_variables(shapes: Variables) -> Variables:
    """Draw random variables that all affect the output, which initial zeros and ones do not."""
    rng = np.random.default_rng(0)

    def draw_leaf(path: tuple[DictKey, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        values = rng.random(leaf.shape, np.float32) - 0.5
        if path[-1].key == "kernel":
            fan_in = np.prod(leaf.shape[:-1])
            return values * float(np.sqrt(12 / fan_in))  # variance 1 / fan_in
        return values + 1 if path[-1].key in ("scale", "var") else values / 2

    return jax.tree.map_with_path(draw_leaf, shapes)


def _run_implementation(
    implementation: str, function: Callable[..., jax.Array], *arguments: chex.ArrayTree
) -> np.ndarray:
    """Call ``jit(function)``: on the CPU for "cpu", and on the default device for "plain"."""
    device = jax.local_devices(backend="cpu" if implementation == "cpu" else None)[0]
    with covidjax.use_implementation(implementation):
        return np.asarray(jax.jit(function)(*jax.device_put(arguments, device)), np.float32)
