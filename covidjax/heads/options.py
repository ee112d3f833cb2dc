"""Validation of the settings that a user gives for a head, as values or as text."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from covidjax.core.inputs import convert_numpy_values
from covidjax.errors import InputError, format_list
from covidjax.heads import HEADS


def list_option_names(head_name: str) -> list[str]:
    return [field.name for field in dataclasses.fields(HEADS[head_name].config)]


def parse_head_options(head_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each value to the type of its field in the head's config, and validate it.

    >>> parse_head_options("elm", {"n_hidden": "200", "penalty": "1,10", "standardize": "False"})
    {'n_hidden': 200, 'penalty': (1.0, 10.0), 'standardize': False}
    """
    if not options:
        return {}
    import pydantic

    config, names = HEADS[head_name].config, list_option_names(head_name)
    field_types = typing.get_type_hints(type(config))
    parsed = {}
    for name, value in options.items():
        if name not in names:
            raise InputError(
                f"`head_options`: the head {head_name} has no setting {name!r}. "
                + (f"Choose from: {format_list(names, 20)}." if names else "It has no settings.")
            )
        try:
            parsed[name] = pydantic.TypeAdapter(field_types[name]).validate_python(
                _convert_sequence(value)
            )
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Input ")
            raise InputError(f"`head_options`: {name} {reason}; got {value!r}.") from error
    dataclasses.replace(config, **parsed)  # the config checks the ranges
    return parsed


def _convert_sequence(value: Any) -> Any:
    """Turn "none" into None, and comma-separated text or a NumPy array into a list."""
    if not isinstance(value, str):
        return convert_numpy_values(value)
    items = [item.strip() for item in value.strip().strip("()[]").split(",")]
    if len(items) > 1:
        return list(filter(None, items))
    return None if items[0].casefold() == "none" else items[0]
