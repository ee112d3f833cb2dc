"""The softmax layer that was trained together with a backbone. This head has no ``fit``."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from covidjax.core.linalg import matmul


@dataclasses.dataclass(frozen=True)
class Config:
    """An empty config: the backbone's training recipe holds this head's settings."""


class State(NamedTuple):
    """The parameters of one dense layer."""

    kernel: Array  # (feature_count, classes)
    bias: Array  # (classes,)


def merge_layers(layers: Sequence[Mapping[str, Array]]) -> State:
    """Compose Flax dense ``layers`` that have no activation function between them into one."""
    state = State(**layers[0])
    for layer in layers[1:]:
        state = State(state.kernel @ layer["kernel"], state.bias @ layer["kernel"] + layer["bias"])
    return state


@jax.jit
def scores(state: State, features: Array) -> Array:
    """Return the softmax class scores of ``features``, shape (rows, classes)."""
    return jax.nn.softmax(matmul(features, state.kernel) + state.bias)
