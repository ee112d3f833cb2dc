"""The exception for invalid input, and helpers for its messages."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Invalid data or an invalid option. The command line prints the message without a traceback.

    A message names the parameter, the value received and the remedy. It writes an option of the
    public functions in backticks, as in Python, and the command line prints that as its flag.
    """


def format_list(items: Iterable[object], max_items: int = 10, separator: str = ", ") -> str:
    """Join the first ``max_items`` items for a message, and count the remainder.

    >>> format_list(range(5), max_items=3)
    '0, 1, 2, and 2 more'
    """
    texts = [str(item) for item in items]
    remainder = [f"and {len(texts) - max_items} more"] if len(texts) > max_items else []
    return separator.join(texts[:max_items] + remainder)


def get_registry_entry(registry: Mapping[str, T], name: str, kind: str) -> T:
    """Return ``registry[name]``, or raise an error that lists the valid names of this ``kind``."""
    if name not in registry:
        raise InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(registry)}.")
    return registry[name]
