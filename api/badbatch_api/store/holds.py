"""Counts who needs each piece. A piece is dropped in the transaction that ends its last hold.

A holder is a job, or else has an expiry: a transfer under way, or a piece that waits for its job.
Every function here runs inside `exclusively`, so no piece gains a hold while it is being dropped.
"""

from collections.abc import Sequence
from enum import Enum

import sqlalchemy as sa

from badbatch_api.store.tables import holds, pieces

HOLDERS_AT_ONCE = 1000  # a statement has room for only so many parameters

Condition = sa.ColumnElement[bool]


class PieceState(str, Enum):
    WRITING = "writing"  # its row comes before its object, so a crash leaves nothing unknown
    STORED = "stored"
    DROPPED = "dropped"  # its row goes after its object, for the same reason


def release(connection: sa.Connection, holders: Sequence[str]) -> None:
    for first in range(0, len(holders), HOLDERS_AT_ONCE):
        release_where(connection, holds.c.holder.in_(holders[first : first + HOLDERS_AT_ONCE]))


def release_where(connection: sa.Connection, which: Condition) -> None:
    released = sa.select(holds.c.key).where(which)
    is_still_held = sa.exists().where(holds.c.key == pieces.c.key, ~which)
    unheld = pieces.update().where(pieces.c.key.in_(released), ~is_still_held)
    connection.execute(unheld.values(state=PieceState.DROPPED.value))
    connection.execute(holds.delete().where(which))


def hand_over(connection: sa.Connection, giver: str, taker: str, expires_at: float | None) -> int:
    """Gives one holder's finished files to another, in place of any with the same paths.

    Returns the number of holds.
    """
    given = holds.c.holder == giver
    paths = connection.scalars(sa.select(holds.c.path).where(given).distinct()).all()
    release_where(connection, (holds.c.holder == taker) & holds.c.path.in_(paths))
    written = pieces.update().where(pieces.c.key.in_(sa.select(holds.c.key).where(given)))
    connection.execute(written.values(state=PieceState.STORED.value))
    handed = holds.update().where(given).values(holder=taker, expires_at=expires_at)
    return connection.execute(handed).rowcount
