"""Receives large bodies in bounded memory and without blocking the event loop."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from badbatch_api.http.errors import Refusal
from badbatch_api.store.files import Draft, FileStore

BLOCK_BYTES = 1 << 20  # large enough that switching threads costs little next to the copy


@dataclass(frozen=True)
class PartHeaders:
    name: str
    filename: str | None
    media_type: str


Write = Callable[[bytes], object]
OpenPart = Callable[[PartHeaders], AbstractContextManager[Write]]


@contextlib.asynccontextmanager
async def drafting(files: FileStore, owner: str) -> AsyncIterator[Draft]:
    draft = Draft(files, owner)
    try:
        yield draft
    finally:
        await run_in_threadpool(draft.close)


async def receive_body(request: Request, write: Write) -> None:
    chunks: list[bytes] = []
    size = 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size >= BLOCK_BYTES:
            await run_in_threadpool(write, b"".join(chunks))
            chunks, size = [], 0
    await run_in_threadpool(write, b"".join(chunks))


async def receive_form(request: Request, open_part: OpenPart) -> None:
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise Refusal.of("not_a_form")
    try:
        splitter = _Splitter(parameters[b"boundary"], open_part)
        await receive_body(request, splitter.parser.write)
    except FormParserError as error:
        raise Refusal.of("bad_form", f"The form is malformed: {error}.") from error
    # The parser itself accepts a body that stops short of its closing boundary.
    if not splitter.complete:
        raise Refusal.of("cut_off")


class _Splitter:
    """Receives the multipart parser's callbacks, and writes each part to its own stream."""

    def __init__(self, boundary: bytes, open_part: OpenPart) -> None:
        self._open_part = open_part
        self._part = contextlib.ExitStack()
        self._field = self._value = b""
        self._headers: dict[bytes, bytes] = {}
        self.complete = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._extend_field,
                "on_header_value": self._extend_value,
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_data,
                "on_part_data": self._write,
                "on_part_end": self._part.close,
                "on_end": self._end,
            },
        )

    def _extend_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def _extend_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        self._headers[self._field.lower()] = self._value
        self._field = self._value = b""

    def _begin_data(self) -> None:
        _, parameters = parse_options_header(self._headers.get(b"content-disposition"))
        name, filename = (
            parameters.get(key, b"").decode(errors="replace") for key in (b"name", b"filename")
        )
        media_type = self._headers.get(b"content-type", b"").decode(errors="replace")
        self._headers = {}
        part = self._open_part(PartHeaders(name, filename or None, media_type))
        self._sink = self._part.enter_context(part)

    def _write(self, data: bytes, start: int, end: int) -> None:
        self._sink(data[start:end])

    def _end(self) -> None:
        self.complete = True
