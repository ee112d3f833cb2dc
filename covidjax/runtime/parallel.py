"""Threaded file processing with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from covidjax.core.threads import map_items_in_threads
from covidjax.runtime.progress import track_progress

T = TypeVar("T")
R = TypeVar("R")

MAX_VOLUME_THREADS = 8  # each holds a decoded volume; its slices use the other cores


def map_items_with_progress(
    function: Callable[[T], R], items: Sequence[T], description: str, has_volumes: bool = False
) -> Iterator[R]:
    """Yield ``function(item)`` in order, with fewer items at a time if it ``has_volumes``."""
    results = map_items_in_threads(function, items, MAX_VOLUME_THREADS if has_volumes else None)
    return track_progress(results, description, len(items))
