"""The server's limits, and the exception that refuses a request."""

import dataclasses
import logging
import traceback

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Above these, a request is refused.

    Attributes:
        request_bytes: The size of one request's body, and of the content of its zip archives.
        request_files: The number of files in one request, including the members of archives.
        concurrent_requests: The number of uploads that are being received, queued or scored.
        stored_bytes: The size of all uploads on disk, including those on the worklist.
        uploaded_cases: The number of uploaded cases on the worklist.
        idle_seconds: The timeout between two parts of a request's body.
    """

    request_bytes: int = 4_000_000_000
    request_files: int = 20_000
    concurrent_requests: int = 32
    stored_bytes: int = 20_000_000_000
    uploaded_cases: int = 50_000
    idle_seconds: float = 60


class RequestError(Exception):
    """Refuses one request with an HTTP status code and a message for the client."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


def report_internal_error(error: Exception) -> str:
    """Log a bug, and return a message for the client. The error's text may name an upload."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return f"the server failed with {type(error).__name__}; see its log"
