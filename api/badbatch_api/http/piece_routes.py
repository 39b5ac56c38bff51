"""The `/v1/pieces` routes, with which a client sends only what the service lacks of a file."""

import hashlib
import io
from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from badbatch.contract.pieces import PIECE_BYTES, PIECES
from badbatch_api.http.auth import CurrentService, Owner
from badbatch_api.http.errors import Refusal
from badbatch_api.http.form import DIGEST, MAX_PIECES
from badbatch_api.http.streams import receive_body
from badbatch_api.protocol import Message

EXAMPLE = hashlib.sha256(b"").hexdigest()

Digest = Annotated[
    str, Path(pattern=DIGEST, description="Its SHA-256, in hex.", examples=[EXAMPLE])
]
_BYTES = {"type": "string", "format": "binary", "description": "The piece.", "examples": ["@xaa"]}
_BODY = {"required": True, "content": {"application/octet-stream": {"schema": _BYTES}}}

router = APIRouter(prefix=PIECES, tags=["large files"])


class Digests(Message):
    """Names pieces of a file."""

    digests: list[Annotated[str, Field(pattern=DIGEST)]] = Field(
        max_length=MAX_PIECES, examples=[[EXAMPLE]]
    )
    """The SHA-256 of each, in hex."""


@router.post("/missing")
def missing_pieces(asked: Digests, owner: Owner, service: CurrentService) -> Digests:
    """Which of these pieces you have yet to send. A file is cut after every 8 MiB."""
    missing = service.files.missing(owner, asked.digests)
    if missing and not service.has_room_for((len(missing) - 1) * PIECE_BYTES):
        raise Refusal.of("disk_full")
    return Digests(digests=missing)


@router.put("/{digest}", status_code=204, openapi_extra={"requestBody": _BODY})
async def upload_piece(
    digest: Digest, request: Request, owner: Owner, service: CurrentService
) -> None:
    """Send one piece. It is kept for a day, or for as long as a job of yours has it."""
    if not await run_in_threadpool(service.has_room_for, 0):
        raise Refusal.of("disk_full")
    body = io.BytesIO()
    await receive_body(request, body.write)

    def keep(data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != digest:
            remedy = "If the file changed while it was being sent, send a copy that stays as it is."
            raise Refusal.of("bad_digest", remedy=remedy)
        service.files.keep_loose(owner, digest, data)

    await run_in_threadpool(keep, body.getvalue())
