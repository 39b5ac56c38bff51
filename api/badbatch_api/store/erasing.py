"""Gets a deleted job's text out of the database's files, and keeps room in them for deleting.

Neither database overwrites a row where it lay, so the tables are rewritten after a deletion.
"""

import contextlib
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import OperationalError

from badbatch_api.store.database import LOG_BYTES, is_sqlite, read_fact, write_fact
from badbatch_api.store.tables import facts

MAX_REWRITTEN_BYTES = 512 << 20  # requests wait for a rewrite, and a longer one could cost leases
SECONDS_BETWEEN_PER_SECOND = 100  # so that they wait for at most 1% of the time
SPARE_PAGES = 512

_DELETION = "last_deletion"
_CACHE_BYTES = 2 << 20  # what SQLite keeps of a transaction in memory


def note_deletion(connection: sa.Connection) -> None:
    write_fact(connection, _DELETION, secrets.token_hex(8))


class Eraser:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database.execution_options(isolation_level="AUTOCOMMIT")
        self._not_before = 0.0

    def erase_deleted(self) -> None:
        """Rewrites the tables if any replica has deleted a job since they last were."""
        with self._database.connect() as connection:
            deletion, start = read_fact(connection, _DELETION), time.monotonic()
            if not deletion or start < self._not_before:
                return
            rewrite = _rewrite_sqlite if is_sqlite(self._database) else _rewrite_postgresql
            try:
                rewrite(connection)
            finally:
                now = time.monotonic()
                self._not_before = now + (now - start) * SECONDS_BETWEEN_PER_SECOND
            connection.execute(facts.delete().filter_by(name=_DELETION, value=deletion))

    def keep_room(self) -> None:
        """Makes SQLite's files larger than they need be, so that a deletion needs no new block.

        Room that is set aside anywhere else may be taken by another writer once it is freed.
        """
        if is_sqlite(self._database):
            later = contextlib.suppress(OperationalError, TimeoutError)  # the next call tries again
            with self._database.connect() as connection, later:
                _keep_spare_pages(connection)
                if _file(connection, "-wal").stat().st_size < LOG_BYTES:
                    _fill_log(connection)


def _rewrite_postgresql(connection: sa.Connection) -> None:
    if connection.scalar(sa.text("SELECT pg_total_relation_size('jobs')")) > MAX_REWRITTEN_BYTES:
        return
    # Every request would queue behind a rewrite that waits for a backup.
    connection.exec_driver_sql("SET lock_timeout = '1s'")
    try:
        connection.exec_driver_sql("VACUUM FULL jobs, holds, pieces")
    finally:
        connection.exec_driver_sql("RESET lock_timeout")


def _rewrite_sqlite(connection: sa.Connection) -> None:
    # `secure_delete` has zeroed the row, but not a copy that was left when it once moved.
    file = _file(connection)
    if file.stat().st_size <= min(MAX_REWRITTEN_BYTES, shutil.disk_usage(file).free // 4):
        connection.exec_driver_sql("VACUUM")
        _keep_spare_pages(connection)
    _fill_log(connection)


def _keep_spare_pages(connection: sa.Connection) -> None:
    if connection.exec_driver_sql("PRAGMA freelist_count").scalar_one() < SPARE_PAGES // 2:
        page = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
        with _zeros(connection, SPARE_PAGES * page):
            connection.execute(facts.delete().filter_by(name="zeros"))
            connection.connection.commit()


def _fill_log(connection: sa.Connection) -> None:
    """Empties the write-ahead log, and overwrites it with a transaction that is never committed."""
    # Every writer would queue behind a checkpoint that waits for a backup.
    usual = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    connection.exec_driver_sql("PRAGMA busy_timeout = 1000")
    try:
        is_busy, *_ = connection.exec_driver_sql("PRAGMA wal_checkpoint(RESTART)").one()
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {usual}")
    if is_busy:
        raise TimeoutError("another program is reading the database")
    # On a full disk this fails, but only past the end of the log.
    with contextlib.suppress(OperationalError), _zeros(connection, LOG_BYTES + _CACHE_BYTES):
        pass


@contextlib.contextmanager
def _zeros(connection: sa.Connection, size: int) -> Iterator[None]:
    """Writes a row of zeros, and rolls it back unless the block commits."""
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    try:
        connection.execute(facts.insert().values(name="zeros", value=sa.func.zeroblob(size)))
        yield
    finally:
        connection.connection.rollback()


def _file(connection: sa.Connection, suffix: str = "") -> Path:
    return Path(f"{connection.engine.url.database}{suffix}")
