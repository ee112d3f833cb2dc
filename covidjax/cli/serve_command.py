"""``covidjax serve``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import covidjax
from covidjax.cli import options


def run_serve_command(
    model_directory: Annotated[Path, Argument(metavar="MODEL", help="A saved model.")],
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT", help="Scans, directories or manifests for the worklist."),
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. Any but a loopback address needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 for any free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(envvar="COVIDJAX_TOKEN", help="The clients' token. Default: random, if needed."),
    ] = None,
    columns: options.Columns = None,
    label_map: options.LabelMap = None,
    where: options.Where = None,
    image_directory: options.ImageDirectory = None,
) -> None:
    """Review cases in a browser, and classify uploads through an HTTP API."""
    from covidjax.serving.server import run_server

    paths = [path.expanduser() for path in inputs or ()]
    if missing_path := next((path for path in paths if not path.exists()), None):
        raise covidjax.InputError(f"The INPUT {missing_path} does not exist. Check the path.")
    read_options = options.parse_read_options(columns, label_map, where, image_directory)
    run_server(covidjax.load_model(model_directory), paths, read_options, host, port, token)
