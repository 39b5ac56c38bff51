"""Add the secret of a shared link, and each report's fingerprint, to find jobs by."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("share", sa.String(48)))
    op.add_column("jobs", sa.Column("fingerprint", sa.String(64)))
    op.create_index("jobs_by_share", "jobs", ["share"], unique=True)
    op.create_index("jobs_by_fingerprint", "jobs", ["owner", "fingerprint"])
    jobs = sa.table("jobs", sa.column("id"), sa.column("report", sa.JSON), sa.column("fingerprint"))
    # In Python, since PostgreSQL cannot look into a report that holds a NUL anywhere.
    for job_id, report in op.get_bind().execute(sa.select(jobs.c.id, jobs.c.report)).all():
        if report and (found := report.get("fingerprint")):
            op.execute(jobs.update().where(jobs.c.id == job_id).values(fingerprint=found[:64]))
