"""The tokens, URLs and switches that each service command reads from the environment.

The errors here never quote a token or a URL, since a URL may hold a password.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from badbatch.contract.errors import BadInput
from badbatch_api.environment import EnvironmentSettings, expecting, variable
from badbatch_api.limits import Limits

TOKEN = variable("token")
WORKER_TOKEN = variable("worker_token")
BROKER_URL = variable("broker_url")
DATABASE_URL = variable("database_url")
STORAGE_URL = variable("storage_url")
ALLOW_UNSANDBOXED = variable("allow_unsandboxed")
HEALTH_FILE = variable("health_file")


def _check_token(token: str, info: ValidationInfo) -> str:
    if not re.fullmatch(r"[!-~]+", token):
        name = variable(str(info.field_name))
        raise BadInput(
            "bad_setting",
            f"{name} has characters that an HTTP header cannot carry.",
            "Use printable ASCII with no spaces, such as the output of `openssl rand -hex 24`.",
        )
    return token


def _check_broker_url(url: str) -> str:
    if not url.startswith(("redis://", "rediss://")):
        raise BadInput(
            "bad_setting",
            f"{BROKER_URL} is not a Redis URL.",
            "Give one such as redis://:PASSWORD@HOST:6379/0.",
        )
    return url


def _check_storage_url(url: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/[\w.=-]+)*/?", url, re.ASCII):
        raise BadInput(
            "bad_setting",
            f"{STORAGE_URL} is not the URL of an S3 bucket.",
            "Give s3://BUCKET/PREFIX, with the keys and any endpoint in the AWS_* variables.",
        )
    return url


def _with_driver(url: str) -> str:
    """Returns a PostgreSQL URL in the form that SQLAlchemy needs, which names the driver."""
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgres", "postgresql", "postgresql+psycopg"):
        raise BadInput(
            "bad_setting",
            f"{DATABASE_URL} is not a PostgreSQL URL.",
            "Give one such as postgresql://USER:PASSWORD@HOST/DATABASE, or unset it for SQLite.",
        )
    return f"postgresql+psycopg://{rest}"


Token = Annotated[str | None, AfterValidator(_check_token), Field(repr=False)]


class DatabaseSettings(EnvironmentSettings):
    """What `badbatch token` reads. Without a URL, the database is SQLite in the data folder."""

    database_url: Annotated[str | None, AfterValidator(_with_driver), Field(repr=False)] = None


class StorageSettings(DatabaseSettings):
    """What `badbatch move-data` reads. Without a URL, the files are in the data folder."""

    storage_url: Annotated[str | None, AfterValidator(_check_storage_url)] = None


class WorkerSettings(EnvironmentSettings):
    """What `badbatch worker` needs to reach the API and the queue."""

    worker_token: Token = None
    broker_url: Annotated[str | None, AfterValidator(_check_broker_url), Field(repr=False)] = None


class ServeSettings(WorkerSettings, StorageSettings):
    """What `badbatch serve` reads, apart from its `Limits`."""

    token: Token = None
    # Any other value keeps the sandbox required, so that a typing error cannot lift it.
    allow_unsandboxed: Annotated[bool, BeforeValidator(lambda text: text == "1")] = False


class MonitoringSettings(EnvironmentSettings):
    """How a process of the service logs, and how a worker shows that it is alive."""

    log_format: Annotated[Literal["text", "json"], expecting("text or json")] = "text"
    health_file: Path | None = None


@dataclass(frozen=True)
class ServiceConfig:
    """What a service runs with: its flags and settings, with a value made for each unset one."""

    data: Path
    token: str = field(repr=False)
    worker_token: str = field(repr=False)
    broker_url: str = field(repr=False)
    database_url: str | None = field(repr=False)
    limits: Limits
    needs_sandbox: bool  # other hosts can reach it, and the operator has not opted out
    storage_url: str | None = None

    def __post_init__(self) -> None:
        if self.token == self.worker_token:
            raise BadInput(
                "bad_setting",
                f"{TOKEN} and {WORKER_TOKEN} are the same, so a user could act as a worker.",
                "Give each its own value.",
            )

    @property
    def has_embedded_broker(self) -> bool:
        return self.broker_url.startswith("sqla+")

    @property
    def uses_data_folder(self) -> bool:
        return self.has_embedded_broker or not (self.database_url and self.storage_url)
