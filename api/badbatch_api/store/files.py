"""`FileStore`: keeps each file of a job as a list of pieces, which one owner's files share.

A piece is one object in the storage, under a random key: no key is made from a request's text, and
none is used twice. Owners never share one, since the time saved would show what others have.
"""

import contextlib
import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from badbatch.contract.errors import BadInput
from badbatch.contract.pieces import PIECE_BYTES
from badbatch_api.store.database import exclusively
from badbatch_api.store.holds import PieceState, hand_over, release, release_where
from badbatch_api.store.storage import Storage, StorageDown
from badbatch_api.store.tables import holds, pieces

FOLDER = "pieces"
DRAFT_SECONDS = 3600.0  # since its last piece; only a killed API leaves a draft to expire
LOOSE_SECONDS = 86_400.0  # for an upload that was cut to go on
DELETES_PER_ROUND = 500

_LOOSE = "loose:"
_STORED = pieces.c.state == PieceState.STORED.value

log = logging.getLogger(__name__)


class MissingPiece(Exception):
    """A piece was never sent, or has been dropped since."""


@dataclass(frozen=True)
class Piece:
    key: str
    size: int


@dataclass(frozen=True)
class StoredFile:
    storage: Storage
    pieces: Sequence[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def identity(self) -> str:
        """Equal for two files only if they have the same owner and the same bytes."""
        return hashlib.sha256("\n".join(piece.key for piece in self.pieces).encode()).hexdigest()

    def blocks(self, start: int = 0) -> Iterator[bytes]:
        for piece in self.pieces:
            yield from self.storage.read(piece.key, max(start, 0), piece.size)
            start -= piece.size

    def read(self) -> bytes:
        return b"".join(self.blocks())


class FileStore:
    def __init__(
        self, database: sa.Engine, storage: Storage, clock: Callable[[], float] = time.time
    ) -> None:
        self.database, self.storage, self.now = database, storage, clock

    def of_job(self, job_id: str) -> dict[str, StoredFile]:
        """Returns a job's files by path."""
        with self.database.connect() as connection:
            found = _pieces_by_path(connection, job_id)
        return {path: StoredFile(self.storage, each) for path, each in found.items()}

    def missing(self, owner: str, digests: Collection[str]) -> list[str]:
        """Returns the digests of the pieces that were never sent, or that the storage has lost."""
        with self.database.connect() as connection:
            known = _known(connection, owner, digests)
        lost = self.storage.lost({piece.key: piece.size for piece in known.values()})
        return [x for x in dict.fromkeys(digests) if x not in known or known[x].key in lost]

    def keep_loose(self, owner: str, digest: str, data: bytes) -> None:
        """Stores a piece that a later job will name by its digest."""
        with contextlib.closing(Draft(self, owner)) as draft:
            draft.append("", data)
            with exclusively(self.database) as connection:
                draft.give(connection, _loose(owner, digest), self.now() + LOOSE_SECONDS)

    def expire(self, is_disk_full: bool = False) -> None:
        """Ends the holds whose time is up. On a full disk, loose pieces make room too."""
        is_over = sa.func.max(holds.c.expires_at) < self.now()
        if is_disk_full:
            is_over |= holds.c.holder.startswith(_LOOSE)
        query = sa.select(holds.c.holder).where(holds.c.expires_at.is_not(None))
        query = query.group_by(holds.c.holder).having(is_over).limit(DELETES_PER_ROUND)
        with exclusively(self.database) as connection:
            release(connection, connection.scalars(query).all())

    def delete_dropped(self) -> None:
        """Deletes the pieces that nothing holds. After an outage, a later call finds them again."""
        query = sa.select(pieces.c.key).where(pieces.c.state == PieceState.DROPPED.value)
        try:
            while True:
                with self.database.connect() as connection:
                    keys = connection.scalars(query.limit(DELETES_PER_ROUND)).all()
                if not keys:
                    return
                self.storage.delete(keys)
                with self.database.begin() as connection:
                    connection.execute(pieces.delete().where(pieces.c.key.in_(keys)))
        except (StorageDown, sa.exc.OperationalError) as error:
            log.warning("deleted files wait for the next sweep: %s", error)


class Draft:
    """The files of one request, until `give` hands them to a job or `close` drops them."""

    def __init__(self, files: FileStore, owner: str) -> None:
        self._files, self._owner = files, owner
        self._holder = f"draft:{secrets.token_hex(16)}"
        self._pieces: dict[str, list[Piece]] = {}  # by path
        self._named: set[str] = set()  # the digests of loose pieces, which a job takes over

    def size(self, path: str) -> int:
        return sum(piece.size for piece in self._pieces[path])

    def append(self, path: str, data: bytes) -> None:
        """Adds a piece to a file. It is written unless the storage has the owner's copy of it."""
        digest = hashlib.sha256(data).hexdigest()
        with exclusively(self._files.database) as connection:
            known = _known(connection, self._owner, [digest]).get(digest)
            piece = known or Piece(f"{FOLDER}/{secrets.token_hex(16)}", len(data))
            if not known:
                row = {"key": piece.key, "size": piece.size, "owner": self._owner, "digest": digest}
                connection.execute(pieces.insert(), row | {"state": PieceState.WRITING.value})
            self._hold(connection, path, [piece])
        if not known or self._files.storage.size(piece.key) != piece.size:
            self._files.storage.write(piece.key, [data])

    def assemble(self, path: str, digests: Sequence[str]) -> None:
        """Makes a file of pieces that the owner has sent before."""
        with exclusively(self._files.database) as connection:
            known = _known(connection, self._owner, digests)
            if known.keys() != {*digests}:
                raise MissingPiece
            listed = [known[digest] for digest in digests]
            if any(piece.size != PIECE_BYTES for piece in listed[:-1]):
                remedy = f"Cut the file after every {PIECE_BYTES:,} bytes."
                raise BadInput("bad_part", "Only a file's last piece may be short.", remedy)
            self._hold(connection, path, listed)
        self._named.update(digests)

    def copy(self, path: str, job_id: str, its_path: str) -> None:
        """Makes a file of the pieces of an earlier job's file."""
        with exclusively(self._files.database) as connection:
            if not (found := _pieces_by_path(connection, job_id).get(its_path)):
                raise MissingPiece
            self._hold(connection, path, found)

    def give(self, connection: sa.Connection, holder: str, expires_at: float | None = None) -> None:
        """Hands over the files, in the caller's exclusive transaction."""
        held = sum(map(len, self._pieces.values()))
        if hand_over(connection, self._holder, holder, expires_at) != held:
            raise MissingPiece
        release(connection, [_loose(self._owner, digest) for digest in self._named])

    def close(self) -> None:
        """Drops what was not given. If the database is down, the holds expire instead."""
        database, own = self._files.database, holds.c.holder == self._holder
        with contextlib.suppress(sa.exc.OperationalError):
            with database.connect() as connection:
                if not connection.scalar(sa.select(sa.exists().where(own))):
                    return
            with exclusively(database) as connection:
                release_where(connection, own)
            self._files.delete_dropped()

    def _hold(self, connection: sa.Connection, path: str, added: Sequence[Piece]) -> None:
        held = self._pieces.setdefault(path, [])
        expires_at = self._files.now() + DRAFT_SECONDS
        insert = holds.insert().values(holder=self._holder, path=path, expires_at=expires_at)
        rows = [{"position": at, "key": piece.key} for at, piece in enumerate(added, len(held))]
        connection.execute(insert, rows)
        held += added


def _loose(owner: str, digest: str) -> str:
    return f"{_LOOSE}{digest}:{owner}"


def _known(connection: sa.Connection, owner: str, digests: Iterable[str]) -> dict[str, Piece]:
    query = sa.select(pieces.c.digest, pieces.c.key, pieces.c.size).order_by(pieces.c.key)
    query = query.where(pieces.c.owner == owner, pieces.c.digest.in_({*digests}), _STORED)
    return {digest: Piece(key, size) for digest, key, size in connection.execute(query)}


def _pieces_by_path(connection: sa.Connection, job_id: str) -> dict[str, list[Piece]]:
    query = sa.select(holds.c.path, pieces.c.key, pieces.c.size).order_by(holds.c.position)
    query = query.where(holds.c.holder == job_id, holds.c.key == pieces.c.key)
    found: dict[str, list[Piece]] = {}
    for path, key, size in connection.execute(query):
        found.setdefault(path, []).append(Piece(key, size))
    return found
