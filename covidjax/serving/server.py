"""The server's process: its socket, start-up and shutdown."""

import contextlib
import gc
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from covidjax.data.read_options import ReadOptions
from covidjax.errors import InputError
from covidjax.inference.model import Model
from covidjax.serving.access import AccessPolicy, is_loopback
from covidjax.serving.app import create_app
from covidjax.serving.cases import index_inputs
from covidjax.serving.limits import Limits
from covidjax.serving.service import open_service

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 3
GC_THRESHOLD = 2000  # allocations; Python's default


def run_server(
    model: Model,
    inputs: Sequence[Path],
    read_options: ReadOptions,
    host: str,
    port: int,
    token: str | None,
) -> None:
    """Serve ``model``, with ``inputs`` on the worklist, until SIGINT or SIGTERM."""
    policy = AccessPolicy.from_host(host, token)
    with (
        contextlib.suppress(KeyboardInterrupt),
        open_service(model, Limits()) as service,
        open_socket(host, port) as listener,
    ):
        cases = index_inputs(model, inputs, read_options)
        logger.info("Compiling the model.")
        service.compile_programs()
        app = create_app(service, policy)
        _configure_process()
        service.worklist.add_cases(cases)
        if not is_loopback(host):
            logger.warning("The connection is not encrypted. Use it only on a trusted network.")
        # A browser does not send the fragment, so the token stays out of proxies' logs.
        fragment = f"#token={policy.token}" if policy.token and token is None else ""
        url = format_url(host, listener.getsockname()[1])
        print(f"Ready at {url}{fragment} (press Ctrl+C to stop)", flush=True)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        uvicorn.Server(config).run([listener])


def open_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. Clients that connect early wait until the server is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on host {host}, port {port}: {error.strerror}. Choose another "
            "host or port; port 0 selects any free one."
        ) from None
    # Connections inherit this. Otherwise, a response's body waits for its headers' acknowledgment.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(host: str, port: int) -> str:
    """Return the viewer's URL. An address that means all interfaces becomes this machine's name.

    >>> format_url("127.0.0.1", 8000), format_url("::1", 80)
    ('http://127.0.0.1:8000/', 'http://[::1]:80/')
    """
    if host in ("", "0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def _configure_process() -> None:
    """Replace the settings that suit a short command."""
    os.environ["TTY_COMPATIBLE"] = "0"  # tells rich to draw no progress bars for requests
    # Its messages quote the bytes of a malformed request.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # Reference cycles hold decoded scans. Freezing keeps the collections short.
    gc.collect()
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
