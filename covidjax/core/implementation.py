"""Selection between the CPU-tuned ("cpu") and the portable ("plain") implementation."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import jax

from covidjax.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

IMPLEMENTATIONS = ("auto", "plain", "cpu")

# Its value is part of the key of JAX's tracing and compilation caches.
_implementation = jax.make_user_context(os.environ.get("COVIDJAX_IMPLEMENTATION") or "auto")


def get_implementation() -> str:
    """Return this thread's setting, which defaults to ``$COVIDJAX_IMPLEMENTATION``."""
    return _validate_name(_implementation.value, "COVIDJAX_IMPLEMENTATION")


def use_implementation(name: str) -> AbstractContextManager[None]:
    """Return a context in which networks and solvers use the named implementation.

    Args:
        name: With "auto", the platform that a function is lowered for decides. "plain" is what
            accelerators run: stock Flax layers and batched solvers. "cpu" is tuned for CPUs.
    """
    return _implementation(_validate_name(name, "implementation"))


def resolve_implementation(platform: str | None = None) -> str:
    """Return "cpu" or "plain" for ``platform``, which defaults to JAX's default backend."""
    name = get_implementation()
    if name != "auto":
        return name
    return "cpu" if (platform or jax.default_backend()) == "cpu" else "plain"


def bind_implementation(function: Callable[P, R], name: str) -> Callable[P, R]:
    """Wrap ``function`` to use the implementation ``name`` in any thread that calls it."""

    def call_bound_function(*args: P.args, **kwargs: P.kwargs) -> R:
        with use_implementation(name):
            return function(*args, **kwargs)

    return call_bound_function


def dispatch_by_platform(*arguments: object, cpu: Callable[..., R], plain: Callable[..., R]) -> R:
    """Call ``cpu`` or the equivalent ``plain``. "auto" traces both and lowers only one."""
    name = get_implementation()
    if name != "auto":
        function = cpu if name == "cpu" else plain
        return function(*arguments)
    # Fixing the setting in each branch keeps nested dispatches from doubling the trace again.
    return jax.lax.platform_dependent(
        *arguments, cpu=bind_implementation(cpu, "cpu"), default=bind_implementation(plain, "plain")
    )


def _validate_name(name: str, parameter_name: str) -> str:
    if name not in IMPLEMENTATIONS:
        choices = ", ".join(IMPLEMENTATIONS)
        raise InputError(f"{parameter_name} must be one of {choices}, got {name!r}.")
    return name
