"""Streaming of a multipart request's files to disk.

Starlette's form parser would keep every small file in memory, and a descriptor for every large one.
"""

import asyncio
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from covidjax.serving.limits import RequestError
from covidjax.serving.uploads import Upload

FIELD_NAME = "files"
USAGE = f"Send multipart/form-data with one or more files in the field {FIELD_NAME!r}."


async def receive_files(request: Request, upload: Upload, idle_seconds: float) -> None:
    """Write the request's files into ``upload``, or raise ``RequestError``."""
    content_type, options = parse_options_header(request.headers.get("content-type"))
    if content_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise RequestError(415, USAGE)
    upload.check_size(int(request.headers.get("content-length", 0)))
    writer = _PartWriter(upload)
    chunks = request.stream()
    try:
        parser = writer.make_parser(options[b"boundary"])
        while chunk := await asyncio.wait_for(anext(chunks), idle_seconds):
            upload.add_bytes(len(chunk))
            parser.write(chunk)
    except TimeoutError:
        raise RequestError(408, f"No data arrived for {idle_seconds:g} seconds.") from None
    except (FormParserError, ClientDisconnect):
        writer.is_complete = False
    except OSError as error:
        raise RequestError(507, f"The upload cannot be stored: {error.strerror}.") from None
    finally:
        writer.close_file()
    if not writer.is_complete:
        raise RequestError(400, f"The request's body is malformed or truncated. {USAGE}")
    if not upload.files:
        raise RequestError(422, USAGE)


class _PartWriter:
    """The callbacks of the multipart parser."""

    def __init__(self, upload: Upload) -> None:
        self.is_complete = False
        self._upload = upload
        self._header_name = self._header_value = self._disposition = b""
        self._stream: BinaryIO | None = None

    def make_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._append_header_name,
                "on_header_value": self._append_header_value,
                "on_header_end": self._finish_header,
                "on_headers_finished": self._open_file,
                "on_part_data": self._write_data,
                "on_part_end": self.close_file,
                "on_end": self._finish_body,
            },
        )

    def close_file(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _finish_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _open_file(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        if options.get(b"name") != FIELD_NAME.encode() or b"filename" not in options:
            raise RequestError(422, f"Got a part that is not a file in {FIELD_NAME!r}. {USAGE}")
        self._stream = self._upload.create_file(options[b"filename"].decode(errors="replace"))

    def _write_data(self, data: bytes, start: int, end: int) -> None:
        if self._stream:
            self._stream.write(data[start:end])

    def _finish_body(self) -> None:
        self.is_complete = True
