"""Add named tokens, idempotency keys, and the candidate that a job resumes from."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_index("tokens_by_digest", "tokens", ["digest"], unique=True)
    op.add_column("jobs", sa.Column("best", sa.JSON))
    op.add_column("jobs", sa.Column("idempotency_key", sa.String(255)))
    op.create_index("jobs_by_key", "jobs", ["owner", "idempotency_key"], unique=True)
