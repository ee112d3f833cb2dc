"""Validation and pytree registration for the heads' configs."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, TypeVar

import jax

from covidjax.errors import InputError
from covidjax.heads.interface import HostOrDeviceArray

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
DataclassT = TypeVar("DataclassT", bound="DataclassInstance")

MAX_NODE_COUNT = 200_000  # the design matrix of 10,000 rows then takes 16 GB


def check_setting(name: str, value: object, *, is_valid: bool, expected: str) -> None:
    """Raise ``InputError`` unless ``is_valid``.

    Args:
        name: The setting's name.
        value: The value received, which the message shows.
        is_valid: The result of the check.
        expected: The valid values, as the end of the sentence "<name> must be ...".
    """
    if not is_valid:
        raise InputError(f"{name} must be {expected}, got {value}.")


def check_minimum(name: str, value: float, minimum: float) -> None:
    """Raise ``InputError`` unless the static setting ``value`` is at least ``minimum``."""
    check_setting(name, value, is_valid=value >= minimum, expected=f">= {minimum}")


def check_node_count(name: str, value: int, minimum: int) -> None:
    """Raise ``InputError`` unless ``value`` is from ``minimum`` to ``MAX_NODE_COUNT``."""
    check_minimum(name, value, minimum)
    check_setting(name, value, is_valid=value <= MAX_NODE_COUNT, expected=f"<= {MAX_NODE_COUNT}")


def check_finite_minimum(name: str, value: float, minimum: float) -> None:
    """Raise ``InputError`` unless ``value`` is finite and at least ``minimum``.

    A tracer has no concrete value to check, so it passes.
    """
    if not isinstance(value, jax.core.Tracer):
        is_valid = minimum <= value < math.inf
        check_setting(name, value, is_valid=is_valid, expected=f"finite and >= {minimum}")


def check_row_shapes(
    features: HostOrDeviceArray, targets: HostOrDeviceArray, weights: HostOrDeviceArray
) -> None:
    """Assert the shapes (rows, feature_count), (rows, classes) and (rows,), in this order."""
    import chex  # Imported lazily, because prediction does not need it.

    chex.assert_rank([features, targets, weights], [2, 2, 1])
    chex.assert_equal_shape_prefix([features, targets, weights], 1)


def make_traced_field(default: T) -> T:
    """Return a numeric dataclass field that can change, or be batched, without recompilation."""
    return dataclasses.field(default=default, metadata={"traced": True})


def list_traced_fields(config: "DataclassInstance | type[DataclassInstance]") -> list[str]:
    """Return the names of the fields of ``config`` that ``make_traced_field`` declared."""
    return [field.name for field in dataclasses.fields(config) if field.metadata.get("traced")]


def register_config(config_type: type[DataclassT]) -> type[DataclassT]:
    """Register a frozen dataclass as a pytree. Traced fields are leaves, and the rest is static.

    Unflattening bypasses ``__post_init__``, because JAX may pass placeholder objects as leaves.
    """
    traced_names = list_traced_fields(config_type)
    static_names = [
        field.name for field in dataclasses.fields(config_type) if field.name not in traced_names
    ]

    def flatten_config(config: DataclassT) -> tuple[list[object], tuple[Hashable, ...]]:
        values = vars(config)
        return [values[name] for name in traced_names], tuple(values[name] for name in static_names)

    def unflatten_config(
        static_values: tuple[Hashable, ...], leaves: Iterable[object]
    ) -> DataclassT:
        config = object.__new__(config_type)
        vars(config).update(
            zip(static_names + traced_names, (*static_values, *leaves), strict=True)
        )
        return config

    jax.tree_util.register_pytree_node(config_type, flatten_config, unflatten_config)
    return config_type
