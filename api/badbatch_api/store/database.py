"""Defines the database's tables, and opens and migrates a database."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from badbatch.contract.errors import BadInput
from badbatch_api.settings import DATABASE_URL

metadata = sa.MetaData()

# A change here needs a file in migrations/versions. A test compares the two.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.String(24), primary_key=True),
    sa.Column("owner", sa.String(200), nullable=False),
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("submission", sa.JSON, nullable=False),
    sa.Column("cancel_requested", sa.Boolean, nullable=False, default=False),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("lease", sa.String(32)),
    sa.Column("lease_expires_at", sa.Double),
    sa.Column("progress", sa.JSON(none_as_null=True)),
    sa.Column("report", sa.JSON(none_as_null=True)),
    sa.Column("error", sa.JSON(none_as_null=True)),
    sa.Column("files", sa.JSON, nullable=False, default=[]),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("started_at", sa.Double),
    sa.Column("ended_at", sa.Double),
    sa.Column("best", sa.JSON(none_as_null=True)),
    sa.Column("idempotency_key", sa.String(255)),
    sa.Column("share", sa.String(48)),
    sa.Column("fingerprint", sa.String(64)),
    sa.Index("jobs_by_share", "share", unique=True),
    sa.Index("jobs_by_fingerprint", "owner", "fingerprint"),
    sa.Index("jobs_by_key", "owner", "idempotency_key", unique=True),
    sa.Index("jobs_by_owner", "owner", "id"),
    sa.Index("jobs_by_status", "status"),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("role", sa.String(16), nullable=False),
    sa.Column("digest", sa.String(64), nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Index("tokens_by_digest", "digest", unique=True),
)


def open_database(data: Path, url: str | None = None) -> sa.Engine:
    """Opens PostgreSQL at `url`, or else SQLite in `data`, and applies any missing migrations."""
    return _open_postgresql(url) if url else _open_sqlite(data)


def unusable_folder(data: Path, reason: object) -> BadInput:
    remedy = "Give --data a folder that you can write to."
    return BadInput("bad_data_folder", f"Jobs cannot be kept in {data}: {reason}.", remedy)


def _open_sqlite(data: Path) -> sa.Engine:
    # With no cap on connections, a reader never waits for one that a writer holds.
    database = sa.create_engine(
        sa.URL.create("sqlite", database=str(data / "jobs.db")), max_overflow=-1
    )
    sa.event.listen(database, "connect", _tune_sqlite)
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _migrated(database)
    except OSError as error:
        raise unusable_folder(data, error.strerror) from error
    except sa.exc.DBAPIError as error:
        raise unusable_folder(data, error.orig) from error


def _open_postgresql(url: str) -> sa.Engine:
    try:
        # The ping replaces connections that a restart of the server has broken.
        database = sa.create_engine(
            url, pool_size=10, pool_pre_ping=True, connect_args={"connect_timeout": 5}
        )
        return _migrated(database)
    except (sa.exc.DBAPIError, sa.exc.ArgumentError, ValueError) as error:
        # A parser's own message could quote the password.
        reason = str(getattr(error, "orig", "its URL is malformed")).partition("\n")[0]
        raise BadInput(
            "no_database",
            f"The database cannot be used: {reason}",
            f"Check that it is running, and the host, user and password in {DATABASE_URL}.",
        ) from error


def _migrated(database: sa.Engine) -> sa.Engine:
    config = Config()
    migrations = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    with database.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return database


def _tune_sqlite(connection: sa.engine.interfaces.DBAPIConnection, _: object) -> None:
    # With a write-ahead log, pollers and the one writer never wait for each other.
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "synchronous = FULL"):
        connection.cursor().execute(f"PRAGMA {pragma}")
