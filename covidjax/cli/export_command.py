"""The ``export`` subcommand."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import covidjax

logger = logging.getLogger(__name__)


def run_export_command(
    model_directory: Annotated[Path, Argument(metavar="MODEL", help="A saved model.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The ONNX file to write.")],
) -> None:
    """Write a model as one ONNX file, from an image of any size to its probabilities."""
    difference = covidjax.export_onnx(model_directory, out)
    message = "Wrote %s. On synthetic scans, its probabilities are within %.1g of the model's."
    logger.info(message, out, difference)
