"""Turns every exception into a response of the form `{"error": {"code", "message", "remedy"}}`."""

import errno
import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from badbatch.client.remote.problem import Problem
from badbatch.contract.errors import BadbatchError, BadInput
from badbatch_api.protocol import Message
from badbatch_api.store.files import MissingPiece
from badbatch_api.store.storage import StorageDown

log = logging.getLogger(__name__)


class ErrorBody(Message):
    """The body of every refusal."""

    error: Problem


class Refusal(BadbatchError):
    """An error with its HTTP status. A plain `BadInput` is a 422."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        remedy: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(code, message, remedy)
        self.status, self.headers = status, headers

    def response(self) -> JSONResponse:
        problem = Problem(code=self.code, message=self.message, remedy=self.remedy)
        return JSONResponse(ErrorBody(error=problem).model_dump(), self.status, self.headers)


def handle_errors(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        return as_refusal(error).response()

    # Starlette logs a traceback for what reaches the handler for `Exception`. Expected errors are
    # registered by their own types, which keeps them out of the log.
    expected = (BadbatchError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, MissingPiece, StorageDown, OSError, OperationalError, Exception):
        app.add_exception_handler(kind, handle)


def as_refusal(error: Exception) -> Refusal:
    see_docs = "See /docs for the routes and what they take."
    match error:
        case Refusal():
            return error
        case BadInput():
            return Refusal(422, error.code, error.message, error.remedy)
        case RequestValidationError():
            faults = (f"`{fault['loc'][-1]}`: {fault['msg']}." for fault in error.errors())
            return Refusal(422, "bad_parameter", " ".join(faults), see_docs)
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Refusal(error.status_code, code, f"{error.detail}.", see_docs, error.headers)
        case ClientDisconnect():
            return Refusal(400, "cut_off", "The upload was cut off.", "Send it again.")
        case MissingPiece():
            remedy = "Ask again which pieces are missing, and send those."
            return Refusal(409, "missing_piece", "The server lacks a piece of a file.", remedy)
        case StorageDown():
            log.error("the bucket failed: %s", error)
            message = "The server's storage does not answer."
            return Refusal(503, "no_storage", message, "Try again soon.", {"Retry-After": "5"})
        case _ if _is_of_full_disk(error):
            log.error("the disk is full")
            return disk_full()
        case OperationalError():
            log.error("the database failed: %s", error.orig)
            message = "The server's database does not answer."
            return Refusal(503, "no_database", message, "Try again soon.", {"Retry-After": "5"})
        case OSError():
            log.error("a request failed", exc_info=error)
    return Refusal(500, "internal", "The server failed.", "Its log says why. Please report that.")


def _is_of_full_disk(error: Exception) -> bool:
    if isinstance(error, OperationalError):
        return "disk is full" in str(error.orig)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def disk_full() -> Refusal:
    return Refusal(507, "disk_full", "The server's disk is full.", "Delete old jobs.")
