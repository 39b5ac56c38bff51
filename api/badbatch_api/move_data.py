"""Runs `badbatch move-data`, which copies a data folder to a bucket, and its jobs to PostgreSQL.

The service changes over in the last transaction, so a move that was cut can simply be run again.
"""

from pathlib import Path

import sqlalchemy as sa

from badbatch.contract.errors import BadInput
from badbatch.output.progress import ProgressLine
from badbatch_api.settings import DATABASE_URL, STORAGE_URL, StorageSettings
from badbatch_api.store import pairing
from badbatch_api.store.database import (
    SQLITE_FILE,
    exclusively,
    open_database,
    read_fact,
    write_fact,
)
from badbatch_api.store.files import FOLDER
from badbatch_api.store.holds import PieceState
from badbatch_api.store.storage import Storage
from badbatch_api.store.tables import holds, jobs, pieces, tokens

ROWS_AT_ONCE = 200
_MOVED_FROM = "moved_from"


def move_data(data: Path) -> str:
    """Returns what to tell the operator."""
    settings = StorageSettings()
    if not settings.storage_url:
        remedy = "Set it to s3://BUCKET/PREFIX, with the keys in the AWS_* variables."
        raise BadInput("bad_setting", f"{STORAGE_URL} is not set.", remedy)
    if not (data / (SQLITE_FILE if not settings.database_url else "")).exists():
        remedy = f"Give the --data and the {DATABASE_URL} that `badbatch serve` has."
        raise BadInput("bad_data_folder", f"There are no jobs in {data}.", remedy)
    folder, bucket = Storage.folder(data.resolve()), Storage.bucket(settings.storage_url)
    with pairing.locked_folder(data), pairing.naming_faults(bucket):
        target = source = open_database(data, settings.database_url)
        if settings.database_url and (data / SQLITE_FILE).exists() and _takes_rows(target):
            source = open_database(data)
        elif pairing.is_paired(target, bucket):
            return f"Nothing was moved: the database already keeps its files in {bucket.name}."
        pairing.pair(source, folder)
        sizes = _stored_sizes(source)
        lost = folder.lost(sizes)
        size = _copy_pieces({key: sizes[key] for key in sizes.keys() - lost}, folder, bucket)
        mark = pairing.new_mark(bucket)
        with exclusively(target) as connection:
            if source is not target:
                _copy_rows(source, connection)
                write_fact(connection, _MOVED_FROM, folder.name)
            pairing.set_mark(connection, mark)
    # Not the whole folder: without Redis, the service still keeps its queue there.
    moved = {FOLDER, *(key.partition("/")[0] for key in sizes)}
    if source is not target:
        source.dispose()  # SQLite then removes the other files that it keeps beside this one
        moved.add(SQLITE_FILE)
    unused = ", ".join(str(data / name) for name in sorted(moved))
    lines = [f"Jobs: {_job_count(target):,}. Their {size:,} bytes are now in {bucket.name}."]
    lines += [f"Left out, since it is missing or cut short: {data / key}" for key in sorted(lost)]
    lines.append(f"Start `badbatch serve` with the same variables. Then you can delete {unused}.")
    return "\n".join(lines)


def _takes_rows(database: sa.Engine) -> bool:
    """Returns whether it has no job, and never got a folder's. Deleted jobs must not come back."""
    with database.connect() as connection:
        return not (read_fact(connection, _MOVED_FROM) or _job_count(database))


def _job_count(database: sa.Engine) -> int:
    with database.connect() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(jobs)).scalar_one()


def _stored_sizes(database: sa.Engine) -> dict[str, int]:
    query = sa.select(pieces.c.key, pieces.c.size).filter_by(state=PieceState.STORED.value)
    with database.connect() as connection:
        return {row.key: row.size for row in connection.execute(query)}


def _copy_pieces(sizes: dict[str, int], folder: Storage, bucket: Storage) -> int:
    """Copies those that the bucket lacks, and returns the bytes of all."""
    total, done = sum(sizes.values()), 0
    with ProgressLine.on_stderr(quiet=False) as line:
        for key, size in sizes.items():
            line.say("copying", f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB", done / max(total, 1))
            if bucket.size(key) != size:
                bucket.write(key, folder.read(key, 0, size))
            done += size
    return total


def _copy_rows(source: sa.Engine, target: sa.Connection) -> None:
    try:
        with source.connect() as connection:
            for table in (tokens, jobs, pieces, holds):
                for rows in connection.execute(table.select()).mappings().partitions(ROWS_AT_ONCE):
                    target.execute(table.insert(), [dict(row) for row in rows])
    except sa.exc.IntegrityError as error:
        message = "PostgreSQL already has a token of the same name as one in the data folder."
        raise BadInput("token_exists", message, "Revoke it, or give an empty database.") from error
