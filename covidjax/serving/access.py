"""Who may use the server: checks of Host, Origin and the token, and the security headers."""

import dataclasses
import ipaddress
import re
import secrets
from typing import Self

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covidjax.errors import InputError
from covidjax.serving.limits import RequestError, report_internal_error

TOKEN_PATTERN = re.compile(r"[\w.~+/=-]{16,}", re.ASCII)
HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:]+)\]|([\w.-]+))(?::\d+)?")
# The viewer's own files and the health check contain no data.
PUBLIC_PATH_PATTERN = re.compile(r"/|/health|/static/[\w.-]+")
RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # keeps scans out of the browser's disk cache
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def is_loopback(host: str) -> bool:
    """Return whether ``host`` names this machine, whatever a DNS server says.

    >>> [is_loopback(host) for host in ("localhost", "::1", "0.0.0.0", "127.0.0.1.example.org")]
    [True, True, False, False]
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclasses.dataclass(frozen=True)
class AccessPolicy:
    """With a ``token``, every request for data must have it. Without, Host must be a loopback."""

    token: str | None = None

    @classmethod
    def from_host(cls, host: str, token: str | None) -> Self:
        """Return the policy for listening on ``host``, with a random token if it needs one."""
        if token is None:
            return cls(None if is_loopback(host) else secrets.token_urlsafe(24))
        if not TOKEN_PATTERN.fullmatch(token):
            raise InputError(
                "The token must have at least 16 characters, all ASCII letters, digits or one of "
                f"._~+/=-; got {len(token)} characters. Omit it to get a random token."
            )
        return cls(token)

    def check_request(self, path: str, headers: Headers) -> None:
        """Raise ``RequestError`` unless the request may be answered."""
        host = headers.get("host", "").lower()
        match = HOST_PATTERN.fullmatch(host)
        # Another site can resolve its own name to 127.0.0.1 (DNS rebinding), but has no token.
        if not match or not (self.token or is_loopback(match[1] or match[2])):
            raise RequestError(403, f"The Host header must be localhost or 127.0.0.1, got {host}.")
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            raise RequestError(403, "The Origin header must be this server.")
        if PUBLIC_PATH_PATTERN.fullmatch(path):
            return
        # A browser sends no Origin for an image or a link.
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise RequestError(403, "Requests from the pages of other sites are refused.")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if self.token and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(token.encode(), self.token.encode())
        ):
            raise RequestError(
                401,
                "This server needs its token. Add #token=TOKEN to the page's address, or send the "
                "header 'Authorization: Bearer TOKEN'.",
            )


@dataclasses.dataclass
class AccessMiddleware:
    """Applies a policy before any body is read, and converts all errors to JSON responses."""

    app: ASGIApp
    policy: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self.policy.check_request(scope["path"], Headers(scope=scope))
            return await self.app(scope, receive, send_with_headers)
        except RequestError as error:
            status_code, message = error.status_code, str(error)
        except Exception as error:  # uvicorn would log its message
            status_code, message = 500, report_internal_error(error)
        response = JSONResponse({"detail": message}, status_code, ERROR_HEADERS.get(status_code))
        return await response(scope, receive, send_with_headers)
