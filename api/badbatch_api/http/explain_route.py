"""`POST /v1/explain`, which needs no job and no worker."""

import contextlib
import io
from collections.abc import Iterator

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from badbatch.contract.errors import BadInput
from badbatch.cuda.explaining.explanation import Explanation, explain
from badbatch.cuda.log import read_log
from badbatch_api.http.auth import Owner
from badbatch_api.http.parts import EXAMPLES, FILES
from badbatch_api.http.streams import PartHeaders, Write, receive_form
from badbatch_api.http.views import EXPLAIN

_LOG = {"type": "string", "format": "binary", "description": FILES["log"]}
_FORM = {"type": "object", "properties": {"log": _LOG | {"examples": [EXAMPLES["log"]]}}}
_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}

router = APIRouter(tags=["logs"])


@router.post(EXPLAIN, openapi_extra={"requestBody": _BODY})
async def explain_log(request: Request, _: Owner) -> Explanation:
    """What an error log means, and the command to run next. The log is not stored."""
    text = io.BytesIO()

    @contextlib.contextmanager
    def open_part(part: PartHeaders) -> Iterator[Write]:
        if part.name != "log":
            raise BadInput("bad_part", f"No part is called {part.name!r:.80}.", "Send only `log`.")
        yield text.write

    await receive_form(request, open_part)
    text.seek(0)
    return await run_in_threadpool(lambda: explain(read_log(text)))
