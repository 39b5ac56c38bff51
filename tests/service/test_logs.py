"""What a worker's log shows of Celery's errors."""

import subprocess
import sys

import pytest

# Celery polls the embedded broker, and the exception arrives in the middle of a query.
WORKER = """
import pathlib, sqlalchemy
from celery.exceptions import WorkerShutdown
from badbatch_api import broker, logs

logs.log_to_stderr()
app = broker.connect(broker.embedded_url(pathlib.Path.cwd()))

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "do_execute")
def interrupt(cursor, statement, *_):
    if "ORDER BY kombu_message" in statement:
        print("interrupted")
        raise {}

quiet = dict.fromkeys(("without_gossip", "without_heartbeat", "without_mingle"), True)
app.WorkController(pool_cls="solo", **quiet).start()
"""


@pytest.mark.parametrize(("error", "is_logged"), [("WorkerShutdown(0)", False), ("KeyError", True)])
def test_a_stop_during_a_poll_is_not_logged_as_a_crash(error, is_logged, tmp_path):
    command = [sys.executable, "-c", WORKER.format(error)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "interrupted" in done.stdout
    assert ("Traceback" in done.stderr) == is_logged, done.stderr
