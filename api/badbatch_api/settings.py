"""The service's settings, which come from `BADBATCH_*` environment variables."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from badbatch.errors import BadInput

TOKEN = "BADBATCH_TOKEN"
WORKER_TOKEN = "BADBATCH_WORKER_TOKEN"
BROKER_URL = "BADBATCH_BROKER_URL"


@dataclass(frozen=True)
class Settings:
    data: Path
    token: str = field(repr=False)
    worker_token: str = field(repr=False)
    broker_url: str = field(repr=False)

    def __post_init__(self) -> None:
        if self.token == self.worker_token:
            raise BadInput(
                "bad_setting",
                f"{TOKEN} and {WORKER_TOKEN} are the same, so a user could act as a worker.",
                "Give each its own value.",
            )

    @property
    def database_url(self) -> str:
        return f"sqlite:///{self.data / 'jobs.db'}"


def read_token(variable: str) -> str | None:
    token = os.environ.get(variable)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise BadInput(
            "bad_setting",
            f"{variable} has characters that an HTTP header cannot carry.",
            "Use printable ASCII with no spaces, such as the output of `openssl rand -hex 24`.",
        )
    return token or None


def read_broker_url() -> str | None:
    url = os.environ.get(BROKER_URL)
    if url and not url.startswith(("redis://", "rediss://")):
        raise BadInput(
            "bad_setting",
            f"{BROKER_URL} is not a Redis URL.",
            "Give one such as redis://:PASSWORD@HOST:6379/0.",
        )
    return url or None
