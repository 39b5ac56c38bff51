"""A deleted job's text leaves the database's files."""

import random
import re
from pathlib import Path

import pytest
import sqlalchemy as sa

from badbatch.contract.report import Progress
from badbatch_api.http.examples import REPORT
from badbatch_api.protocol import Submission
from badbatch_api.store.database import open_database
from badbatch_api.store.erasing import Eraser
from badbatch_api.store.files import Draft, FileStore
from badbatch_api.store.jobs import JobStore
from badbatch_api.store.storage import Storage


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_only_the_text_of_the_jobs_that_remain_is_on_the_disk(request, tmp_path, kind):
    url = None
    if kind == "postgresql":
        url = request.getfixturevalue("postgres").new_database().replace(":", "+psycopg:", 1)
    database, draw = open_database(tmp_path, url), random.Random(0)
    store, files = JobStore(database, 30), FileStore(database, Storage.folder(tmp_path))
    Eraser(database).keep_room()

    def on_disk():
        paths = tmp_path.glob("jobs.db*")
        if url:
            with database.connect() as connection:
                connection.exec_driver_sql("CHECKPOINT")
                folder = "SELECT current_setting('data_directory') || '/base/' || oid"
                where = "FROM pg_database WHERE datname = current_database()"
                paths = Path(connection.scalar(sa.text(f"{folder} {where}"))).iterdir()
        return {x.decode() for each in paths for x in re.findall(rb"text-\d{3}", each.read_bytes())}

    jobs = {}
    for text in (f"text-{number:03}" for number in range(80)):
        (draft := Draft(files, "ada")).append(f"parts/code/{text}.py", b"")
        job, _ = store.add("ada", text, 100, Submission(name=text, bundle="bundle"), draft)
        jobs[text] = store.claim(job.id)
    for text, job in draw.sample([*jobs.items()], len(jobs)):
        store.renew(job.id, job.lease, Progress(phase="shrinking", cause=text))
        notes = [text] * draw.choice([1, 30, 3000])
        store.end(job.id, job.lease, REPORT.model_copy(update={"notes": notes}))
    for _ in range(2):
        for text in draw.sample([*jobs], 30):
            store.delete(jobs.pop(text).id, "ada")
        Eraser(database).erase_deleted()
        assert on_disk() == jobs.keys()
