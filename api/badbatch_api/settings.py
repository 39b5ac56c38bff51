"""The service's settings, which come from `BADBATCH_*` environment variables."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from badbatch.errors import BadInput
from badbatch_api.limits import Limits

TOKEN = "BADBATCH_TOKEN"
WORKER_TOKEN = "BADBATCH_WORKER_TOKEN"
BROKER_URL = "BADBATCH_BROKER_URL"
DATABASE_URL = "BADBATCH_DATABASE_URL"
ALLOW_UNSANDBOXED = "BADBATCH_ALLOW_UNSANDBOXED"
HEALTH_FILE = "BADBATCH_HEALTH_FILE"
LOG_FORMAT = "BADBATCH_LOG_FORMAT"


@dataclass(frozen=True)
class Settings:
    data: Path
    token: str = field(repr=False)
    worker_token: str = field(repr=False)
    broker_url: str = field(repr=False)
    database_url: str | None = field(repr=False)
    limits: Limits
    needs_sandbox: bool  # other hosts can reach it, and the operator has not opted out

    def __post_init__(self) -> None:
        if self.token == self.worker_token:
            raise BadInput(
                "bad_setting",
                f"{TOKEN} and {WORKER_TOKEN} are the same, so a user could act as a worker.",
                "Give each its own value.",
            )


def read_token(variable: str) -> str | None:
    token = os.environ.get(variable)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise BadInput(
            "bad_setting",
            f"{variable} has characters that an HTTP header cannot carry.",
            "Use printable ASCII with no spaces, such as the output of `openssl rand -hex 24`.",
        )
    return token or None


def read_database_url() -> str | None:
    """The URL for SQLAlchemy, which must be told the driver."""
    if not (url := os.environ.get(DATABASE_URL)):
        return None
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgres", "postgresql", "postgresql+psycopg"):
        raise BadInput(
            "bad_setting",
            f"{DATABASE_URL} is not a PostgreSQL URL.",
            "Give one such as postgresql://USER:PASSWORD@HOST/DATABASE, or unset it for SQLite.",
        )
    return f"postgresql+psycopg://{rest}"


def read_broker_url() -> str | None:
    url = os.environ.get(BROKER_URL)
    if url and not url.startswith(("redis://", "rediss://")):
        raise BadInput(
            "bad_setting",
            f"{BROKER_URL} is not a Redis URL.",
            "Give one such as redis://:PASSWORD@HOST:6379/0.",
        )
    return url or None
