"""An experiment's progress, tables and figures, on the terminal and in its output directory."""

import contextlib
import json
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import pandas as pd
from matplotlib.figure import Figure

from covidjax.runtime.progress import track_progress
from covidjax.storage.atomic_write import write_csv, write_directory_atomically

logger = logging.getLogger(__name__)

T = TypeVar("T")


def track_steps(
    steps: Collection[T], description: str, format_step: Callable[[T], str] = str
) -> Iterator[T]:
    """Yield ``steps`` under a progress bar, and log each, so that a log file shows progress too.

    Write tables outside the loop: a progress bar redirects standard output to standard error.
    """
    for number, step in enumerate(track_progress(steps, description, len(steps)), 1):
        logger.info("%s, %d of %d: %s", description, number, len(steps), format_step(step))
        yield step


class ResultWriter:
    """Writes tables and figures to ``directory``, with ``dataset_name`` in each title."""

    def __init__(self, directory: Path, dataset_name: str) -> None:
        self.directory = directory
        self._dataset_name = dataset_name
        self._tables: dict[str, object] = {}

    def write_table(self, name: str, title: str, table: pd.DataFrame) -> None:
        """Print ``table``, save it as ``<name>.csv`` and add it to ``results.json``."""
        text = table.map(_format_cell).to_string(index=False)
        print(f"\n{title} [{self._dataset_name}]\n{text}")
        write_csv(table, self.directory / f"{name}.csv")
        self._tables[name] = json.loads(table.to_json(orient="records", double_precision=15))
        results = json.dumps({"data": self._dataset_name, "tables": self._tables}, indent=1)
        (self.directory / "results.json").write_text(results + "\n", encoding="utf-8")

    def write_figure(self, name: str, title: str, figure: Figure) -> None:
        """Save ``figure`` as ``<name>.png``."""
        figure.suptitle(f"{title} [{self._dataset_name}]", parse_math=False)
        figure.savefig(self.directory / f"{name}.png", dpi=130)


@contextlib.contextmanager
def open_result_writer(
    output_directory: Path, experiment_name: str, *dataset_paths: Path | None
) -> Iterator[ResultWriter]:
    """Yield a writer whose files replace ``output_directory`` atomically if the block succeeds.

    A None among ``dataset_paths`` stands for synthetic phantoms.
    """
    names = (path.resolve().name if path else "synthetic phantoms" for path in dataset_paths)
    kind = f"{experiment_name} experiment"
    with write_directory_atomically(output_directory, kind) as staging_directory:
        yield ResultWriter(staging_directory, ", ".join(dict.fromkeys(names)))


def _format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    if pd.isna(cell):
        return "–"
    return f"{cell:.2f}" if abs(cell) >= 1 else f"{cell:.4g}"
