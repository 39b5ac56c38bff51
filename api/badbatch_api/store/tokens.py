"""Creates, finds and revokes named tokens. Only digests are stored, so a backup reveals none."""

import hashlib
import re
import secrets
import time
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from badbatch.contract.errors import BadInput
from badbatch_api.store.tables import jobs, tokens

Role = Literal["user", "worker"]

_NAME = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)
_OWNERS = sa.select(tokens.c.name, tokens.c.role, tokens.c.created_at)
_BY_DIGEST = _OWNERS.where(tokens.c.digest == sa.bindparam("digest"))


@dataclass(frozen=True)
class TokenOwner:
    name: str  # a user's jobs belong to this name, so they outlive the token
    role: Role
    created_at: float = 0.0


class TokenStore:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database

    def create(self, name: str, role: Role) -> str:
        token = secrets.token_hex(24)
        insert = tokens.insert().values(
            name=_checked(name), role=role, digest=_digest(token), created_at=time.time()
        )
        try:
            with self._database.begin() as connection:
                connection.execute(insert)
        except sa.exc.IntegrityError:
            remedy = "Choose another name, or revoke that token first."
            raise BadInput("token_exists", f"{name} already has a token.", remedy) from None
        return token

    def revoke(self, name: str) -> None:
        """Ends a token, and the links that its user has shared. Their jobs stay."""
        delete = tokens.delete().where(tokens.c.name == _checked(name)).returning(tokens.c.role)
        with self._database.begin() as connection:
            role = connection.execute(delete).scalar()
            if role is None:
                remedy = "`badbatch token list` shows the names."
                raise BadInput("no_such_token", f"No token is called {name}.", remedy)
            if role == "user":
                connection.execute(jobs.update().where(jobs.c.owner == name).values(share=None))

    def owners(self) -> list[TokenOwner]:
        with self._database.connect() as connection:
            return [TokenOwner(*row) for row in connection.execute(_OWNERS.order_by(tokens.c.name))]

    def owner(self, token: str) -> TokenOwner | None:
        with self._database.connect() as connection:
            row = connection.execute(_BY_DIGEST, {"digest": _digest(token)}).first()
        return TokenOwner(*row) if row else None


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        remedy = "Use up to 64 letters, digits and _ . @ -, starting with a letter or a digit."
        raise BadInput("bad_name", f"A token cannot be called {name!r:.80}.", remedy)
    return name


def _digest(token: str) -> str:
    # A token is 192 random bits, so it needs neither a salt nor a slow hash.
    return hashlib.sha256(token.encode()).hexdigest()
