"""Who is calling, and the service that they may use."""

import secrets
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from badbatch_api import settings
from badbatch_api.http.errors import Refusal
from badbatch_api.service import Service

DEFAULT_OWNER = "default"


class TokenGate:
    """Checks the bearer token. It is middleware because FastAPI reads a body before it runs
    a route's dependencies, and a stranger must not get that far."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._settings = app, service.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, answer = scope.get("path", ""), self._app
        if path.startswith("/v1/"):
            if _bears(scope, self._settings.token):
                scope.setdefault("state", {})["owner"] = DEFAULT_OWNER
            else:
                answer = _unauthorized(f"{settings.TOKEN}, or the one that `serve` printed")
        elif path.startswith("/internal/") and not _bears(scope, self._settings.worker_token):
            answer = _unauthorized(settings.WORKER_TOKEN)
        await answer(scope, receive, send)


def _bears(scope: Scope, token: str) -> bool:
    scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
    same = secrets.compare_digest(given.strip().encode(), token.encode())
    return same and scheme.lower() == "bearer"


def _unauthorized(which: str) -> ASGIApp:
    return Refusal(
        401,
        "unauthorized",
        "The token is missing or wrong.",
        f"Send `Authorization: Bearer TOKEN` with the server's {which}.",
        {"WWW-Authenticate": "Bearer"},
    ).response()


# The scheme checks nothing here. It gives /docs its Authorize button.
async def _owner(
    request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> str:
    return str(request.state.owner)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Owner = Annotated[str, Depends(_owner)]
TheService = Annotated[Service, Depends(_service)]
