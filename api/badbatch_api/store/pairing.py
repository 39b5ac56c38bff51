"""Checks that a storage is the one that holds a database's files.

An empty object there is named after a value in the database. Without that check, a replica with
the wrong settings would accept jobs whose files no other can read.
"""

import contextlib
import fcntl
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from badbatch.contract.errors import BadInput
from badbatch_api.settings import STORAGE_URL
from badbatch_api.store.database import exclusively, read_fact, unusable_folder, write_fact
from badbatch_api.store.files import FOLDER
from badbatch_api.store.holds import PieceState
from badbatch_api.store.storage import Storage, StorageDown
from badbatch_api.store.tables import holds, jobs, pieces

_MARK = "storage_mark"
_WITHOUT_FILES = sa.select(jobs.c.id, jobs.c.owner).where(
    ~sa.exists().where(holds.c.holder == jobs.c.id)
)
_MOVE = "To move a data folder's jobs to a bucket, run `badbatch move-data`."


@contextlib.contextmanager
def locked_folder(data: Path) -> Iterator[None]:
    """Makes the data folder if need be, and keeps every other service out of it."""
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data / "serve.lock").open("ab")
    except OSError as error:
        raise unusable_folder(data, error.strerror) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another `badbatch serve` is using {data}."
            raise BadInput("data_in_use", message, "Stop it, or give another --data.") from None
        yield


@contextlib.contextmanager
def naming_faults(storage: Storage) -> Iterator[None]:
    """Turns a storage's error into one that says which setting to check."""
    try:
        yield
    except (OSError, StorageDown) as error:
        if storage.is_local:
            raise unusable_folder(Path(storage.name), getattr(error, "strerror", error)) from error
        raise BadInput(
            "no_storage",
            f"The bucket {storage.name} cannot be used: {str(error).rstrip('.')}.",
            "Check that it exists, and AWS_ENDPOINT_URL and the keys in the other AWS_* variables.",
        ) from error


def pair(database: sa.Engine, storage: Storage) -> None:
    """Pairs a new database with the storage, or raises if it is paired with another."""
    with naming_faults(storage):
        if not _mark(database):
            _pair_first(database, storage)
        if not is_paired(database, storage):
            raise BadInput(
                "wrong_storage",
                f"The files of this database's jobs are not in {storage.name}.",
                f"Give every API the same {STORAGE_URL}, or one API its old --data. {_MOVE} If the "
                f"files are lost for good, make the empty file {storage.name}/{_mark(database)}.",
            )
        if storage.is_local:
            _adopt_whole_files(database, Path(storage.name))


def is_paired(database: sa.Engine, storage: Storage) -> bool:
    mark = _mark(database)
    return mark is not None and storage.size(mark) is not None


def new_mark(storage: Storage) -> str:
    storage.write(mark := f"{FOLDER}/mark-{secrets.token_hex(8)}", [])
    return mark


def set_mark(connection: sa.Connection, mark: str) -> None:
    write_fact(connection, _MARK, mark)


def _mark(database: sa.Engine) -> str | None:
    with database.connect() as connection:
        return read_fact(connection, _MARK)


def _pair_first(database: sa.Engine, storage: Storage) -> None:
    with database.connect() as connection:
        if not storage.is_local and connection.execute(_WITHOUT_FILES).first():
            message = f"The files of this database's jobs are not in {storage.name}."
            raise BadInput("wrong_storage", message, _MOVE)
    mark = new_mark(storage)
    with exclusively(database) as connection:
        if is_first := not read_fact(connection, _MARK):  # replicas may start together
            set_mark(connection, mark)
    if not is_first:
        storage.delete([mark])


def _adopt_whole_files(database: sa.Engine, data: Path) -> None:
    """Migrates a folder of revision 0003 or older: a file in jobs/ID becomes a piece, in place."""
    with exclusively(database) as connection:
        if not (old_jobs := connection.execute(_WITHOUT_FILES).all()):
            return  # then any folder with one of the names below is the user's
        for job_id, owner in old_jobs:
            folder = data / "jobs" / job_id
            for file in filter(Path.is_file, folder.rglob("*")):
                key, path = file.relative_to(data).as_posix(), file.relative_to(folder).as_posix()
                piece = {"key": key, "owner": owner, "size": file.stat().st_size}
                connection.execute(pieces.insert(), piece | {"state": PieceState.STORED.value})
                connection.execute(
                    holds.insert().values(holder=job_id, path=path, position=0, key=key)
                )
        for cut in data.glob("incoming/*"):  # the id of an upload that a crash cut short
            if not connection.scalar(sa.select(jobs.c.id).filter_by(id=cut.name)):
                shutil.rmtree(data / "jobs" / cut.name, ignore_errors=True)
        # `uploads` has only hard links, which would keep a deleted job's bytes on the disk.
        for name in ("incoming", "uploads"):
            shutil.rmtree(data / name, ignore_errors=True)
