"""The database's tables. A change needs a file in migrations/versions: a test compares the two."""

import sqlalchemy as sa

metadata = sa.MetaData()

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

pieces = sa.Table(
    "pieces",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),  # of its object in the storage
    sa.Column("owner", sa.String(200), nullable=False),
    sa.Column("digest", sa.String(64)),  # null for a whole file that an earlier release stored
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("state", sa.String(16), nullable=False),
    sa.Index("pieces_by_digest", "owner", "digest"),
    sa.Index("pieces_by_state", "state"),
)

# A holder's file is the pieces that it holds under that path, in the order of their positions.
holds = sa.Table(
    "holds",
    metadata,
    sa.Column("holder", sa.Text, primary_key=True),
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double),  # null if the holder is a job
    sa.Index("holds_by_key", "key"),
    sa.Index("holds_by_expiry", "expires_at"),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.String(100), primary_key=True),
    sa.Column("device", sa.String(16), nullable=False),
    sa.Column("confined", sa.Boolean, nullable=False),
    sa.Column("seen_at", sa.Double, nullable=False),
)

facts = sa.Table(
    "facts",
    metadata,
    sa.Column("name", sa.String(32), primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)
