"""Sends a stored file as a response, a piece at a time."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Send

from badbatch_api.store.files import StoredFile
from badbatch_api.store.storage import StorageDown

log = logging.getLogger(__name__)


def attachment(name: str) -> dict[str, str]:
    """These bytes came from an upload, or from running one, so a browser must only save them."""
    disposition = f'attachment; filename="{name}"'
    return {"Content-Disposition": disposition, "X-Content-Type-Options": "nosniff"}


class Download(StreamingResponse):
    """Reads its first block at once, so that an outage can still be answered with a status."""

    media_type = "application/octet-stream"

    def __init__(self, blocks: Iterator[bytes], headers: Mapping[str, str], status: int = 200):
        super().__init__(itertools.chain([next(blocks, b"")], blocks), status, headers)

    @classmethod
    def of(cls, file: StoredFile, request: Request, headers: Mapping[str, str]) -> "Download":
        """Heeds `Range: bytes=N-`, with which a download that was cut goes on."""
        asked = re.fullmatch(r"bytes=([0-9]{1,18})-", request.headers.get("range", ""))
        start = int(asked[1]) if asked and int(asked[1]) < file.size else 0
        headers = {**headers, "Content-Length": str(file.size - start)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{file.size - 1}/{file.size}"
        return cls(file.blocks(start), headers, 206 if start else 200)

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except (StorageDown, FileNotFoundError) as error:
            # The server closes an unfinished answer, so the client cannot take it for the whole.
            log.error("a download was cut short: %s", error)
