"""The outputs of ``covidjax predict``: the table, the case sheet and the heat maps."""

import sys
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from covidjax.data.dataset import Dataset
from covidjax.errors import InputError
from covidjax.inference.model import Model
from covidjax.report.overlays import write_heatmaps
from covidjax.runtime import distributed
from covidjax.storage.atomic_write import (
    check_output_directory,
    check_output_file,
    write_csv,
    write_directory_atomically,
    write_file_atomically,
)

HEATMAP_OUTPUT_KIND = "set of heat maps"  # stored in the output manifest


class PredictionOutputs(NamedTuple):
    """The requested output paths. Without ``table_file``, the table goes to standard output."""

    table_file: Path | None
    report_file: Path | None
    heatmap_directory: Path | None

    @classmethod
    def from_options(
        cls, out: Path | None, report: Path | None, heatmaps: Path | None, per: str
    ) -> Self:
        """Check that the command's outputs can be written, before any prediction is computed."""
        if (heatmaps or report) and per != "scan":
            raise InputError(
                f"--heatmaps and --report show each scan, got --per {per}. Omit --per."
            )
        outputs = cls(
            check_output_file(out, ".csv") if out else None,
            check_output_file(report, ".html") if report else None,
            check_output_directory(heatmaps, HEATMAP_OUTPUT_KIND, keep_files=True)
            if heatmaps
            else None,
        )
        directory = outputs.heatmap_directory
        for flag, file in (("--out", outputs.table_file), ("--report", outputs.report_file)):
            if directory and file and directory.is_relative_to(file):
                raise InputError(
                    f"--heatmaps {heatmaps} needs a directory where {flag} writes a file. "
                    "Specify different paths."
                )
        return outputs

    def write_predictions(
        self, model: Model, data: Dataset, table: pd.DataFrame, label: str | None
    ) -> None:
        """Write every output, on the primary host.

        Args:
            model: The model that made the predictions.
            data: Its inputs.
            table: The result of ``model.predict(data)``.
            label: The class that heat maps explain; None for each scan's predicted class.
        """
        distributed.run_on_primary_host(lambda: self._write_files(model, data, table, label))

    def _write_files(
        self, model: Model, data: Dataset, table: pd.DataFrame, label: str | None
    ) -> None:
        if directory := self.heatmap_directory:
            with write_directory_atomically(
                directory, HEATMAP_OUTPUT_KIND, keep_files=True
            ) as staging:
                table = table.assign(heatmap=write_heatmaps(model, data, table, staging, label))
        if self.table_file:
            with write_file_atomically(self.table_file) as staging:
                write_csv(table, staging)
        else:
            write_csv(table, sys.stdout)
        if self.report_file:
            from covidjax.report.html import write_case_sheet

            with write_file_atomically(self.report_file) as staging:
                write_case_sheet(model, data, table, staging)
