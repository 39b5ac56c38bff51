"""Checks each request's bearer token, and gives the routes their caller and the service."""

import secrets
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from sqlalchemy.exc import OperationalError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from badbatch_api import settings
from badbatch_api.http.errors import Refusal, as_refusal
from badbatch_api.service import Service
from badbatch_api.store.tokens import Role, TokenOwner

DEFAULT_OWNER = "default"
_ROLES: dict[str, Role] = {"v1": "user", "internal": "worker"}  # by the first step of the path


class TokenGate:
    """Checks the bearer token.

    It is middleware because FastAPI reads a body before it runs a route's dependencies, and the
    body of a request without a valid token must not be read.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._configured = {
            service.config.token: TokenOwner(DEFAULT_OWNER, "user"),
            service.config.worker_token: TokenOwner(DEFAULT_OWNER, "worker"),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if role := _ROLES.get(scope.get("path", "")[1:].partition("/")[0]):
            try:
                scope.setdefault("state", {})["owner"] = await self._admit(scope, role)
            except (Refusal, OperationalError) as error:
                answer = as_refusal(error).response()
        await answer(scope, receive, send)

    async def _admit(self, scope: Scope, role: Role) -> str:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        owner = await self._token_owner(token.strip()) if scheme.lower() == "bearer" else None
        if not owner or owner.role != role:
            variable = settings.TOKEN if role == "user" else settings.WORKER_TOKEN
            raise Refusal.of(
                "unauthorized",
                remedy=f"Send `Authorization: Bearer TOKEN` with a {role}'s token: the server's "
                f"{variable}, or one from `badbatch token create`.",
            )
        if "\0" in scope["path"]:  # PostgreSQL cannot even compare such text
            raise Refusal(404, "not_found", "No path has a NUL in it.", "Check the URL.")
        return owner.name

    async def _token_owner(self, token: str) -> TokenOwner | None:
        for known, owner in self._configured.items():
            if secrets.compare_digest(token.encode(), known.encode()):
                return owner
        return await self._service.look_up(self._service.tokens.owner, token)


# The scheme checks nothing here. It puts the token into the OpenAPI description.
async def _owner(
    request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> str:
    return str(request.state.owner)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Owner = Annotated[str, Depends(_owner)]
CurrentService = Annotated[Service, Depends(_service)]
