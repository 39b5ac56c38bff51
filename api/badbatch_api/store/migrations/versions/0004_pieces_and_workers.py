"""Add what replicas share: the pieces of files, the live workers, and facts about the service.

The files of earlier jobs get their rows from `store/pairing.py`, which knows the data folder.
"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "pieces",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("owner", sa.String(200), nullable=False),
        sa.Column("digest", sa.String(64)),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
    )
    op.create_index("pieces_by_digest", "pieces", ["owner", "digest"])
    op.create_index("pieces_by_state", "pieces", ["state"])
    op.create_table(
        "holds",
        sa.Column("holder", sa.Text, primary_key=True),
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double),
    )
    op.create_index("holds_by_key", "holds", ["key"])
    op.create_index("holds_by_expiry", "holds", ["expires_at"])
    op.create_table(
        "workers",
        sa.Column("id", sa.String(100), primary_key=True),
        sa.Column("device", sa.String(16), nullable=False),
        sa.Column("confined", sa.Boolean, nullable=False),
        sa.Column("seen_at", sa.Double, nullable=False),
    )
    op.create_table(
        "facts",
        sa.Column("name", sa.String(32), primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
