"""Opens and migrates the database, and gives the one lock that all replicas share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from badbatch.contract.errors import BadInput
from badbatch_api.settings import DATABASE_URL
from badbatch_api.store.tables import facts

SQLITE_FILE = "jobs.db"
LOG_BYTES = 4 << 20  # the size that SQLite's write-ahead log keeps; see `erasing.py`

_PRAGMAS = (
    "busy_timeout = 30000",
    "journal_mode = WAL",  # pollers and the one writer never wait for each other
    "synchronous = FULL",
    "secure_delete = ON",
    f"journal_size_limit = {LOG_BYTES}",
    "wal_autocheckpoint = 256",  # pages, so that three quarters of the log are always free
)
# The timeout takes the lock from a replica that froze, or lost its network, while it held it.
_POSTGRESQL_LOCK = (
    "SELECT set_config('idle_in_transaction_session_timeout', '10s', true),"
    " pg_advisory_xact_lock(hashtext('badbatch'))"
)


def open_database(data: Path, url: str | None = None) -> sa.Engine:
    """Opens PostgreSQL at `url`, or else SQLite in `data`, and applies any missing migrations."""
    return _open_postgresql(url) if url else _open_sqlite(data)


def is_sqlite(database: sa.Engine) -> bool:
    return database.dialect.name == "sqlite"


@contextlib.contextmanager
def exclusively(database: sa.Engine) -> Iterator[sa.Connection]:
    """Yields a transaction that overlaps with no other like it, in any process. Keep it short."""
    with database.begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite(database) else _POSTGRESQL_LOCK)
        yield connection


def read_fact(connection: sa.Connection, name: str) -> str | None:
    value: str | None = connection.scalar(sa.select(facts.c.value).filter_by(name=name))
    return value


def write_fact(connection: sa.Connection, name: str, value: str) -> None:
    connection.execute(facts.delete().where(facts.c.name == name))
    connection.execute(facts.insert().values(name=name, value=value))


def unusable_folder(data: Path, reason: object) -> BadInput:
    remedy = "Give --data a folder that you can write to."
    return BadInput("bad_data_folder", f"Jobs cannot be kept in {data}: {reason}.", remedy)


def _open_sqlite(data: Path) -> sa.Engine:
    # With no cap on connections, a reader never waits for one that a writer holds.
    database = sa.create_engine(
        sa.URL.create("sqlite", database=str(data / SQLITE_FILE)), max_overflow=-1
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
    with exclusively(database) as connection:  # replicas may start together
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return database


def _tune_sqlite(connection: sa.engine.interfaces.DBAPIConnection, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.cursor().execute(f"PRAGMA {pragma}")
