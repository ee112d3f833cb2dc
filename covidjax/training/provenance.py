"""The information needed to reproduce a run. It contains no local directory names."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from covidjax.data.dataset import ValidatedDataset
from covidjax.version import __version__


def get_library_versions() -> dict[str, str]:
    """Return the versions of the libraries that a result depends on."""
    return {"covidjax": __version__} | {name: version(name) for name in ("jax", "flax", "numpy")}


def build_provenance(
    command: str, data: ValidatedDataset, seed: int, options: Mapping[str, object]
) -> dict[str, Any]:
    """Return the provenance keys of ``metrics.json`` or ``audit.json``.

    Args:
        command: The subcommand that reproduces the run.
        data: The data, with the options that it was read with.
        seed: The run's seed.
        options: The other options by name. A list repeats its flag; None and False omit it.
    """
    read_options = dict(vars(data.read_options))
    read_options["where"] = {name: _join_values(v) for name, v in read_options["where"].items()}
    read_options = {"column": read_options.pop("columns"), **read_options}
    arguments = ["covidjax", command, data.name]
    for name, value in {**read_options, **options, "seed": seed}.items():
        if isinstance(value, Mapping):
            value = [f"{key}={_format_value(item)}" for key, item in value.items()]
        values = value if isinstance(value, list) else [value]
        arguments += [_format_flag(name, v) for v in values if v is not None and v is not False]
    return {
        "command": shlex.join([*arguments, "--out=DIR"]),
        "seed": seed,
        "fingerprint": data.fingerprint,
        "versions": get_library_versions(),
        "device": jax.devices()[0].device_kind,
    }


def _join_values(values: Sequence[str]) -> str:
    """Join with commas, and quote the values that contain one."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="").writerow(values)
    return stream.getvalue()


def _format_flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"{flag}={_format_value(value)}"


def _format_value(value: object) -> str:
    if isinstance(value, Path):
        return value.name
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)
