"""Progress bars, on standard error."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True)


def track_progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield ``items``, showing a transient progress bar if standard error is a terminal."""
    if not console.is_terminal or total < 2:
        yield from items
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        yield from progress.track(items, total, description=description)
