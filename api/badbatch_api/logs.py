"""Sets up logging for the API or a worker: our own events, and only warnings from libraries."""

import json
import logging
from datetime import datetime, timezone

from celery.exceptions import WorkerShutdown

from badbatch_api.settings import MonitoringSettings


class JsonLines(logging.Formatter):
    """Formats a record as a line of JSON. If it starts with `job %s`, that id becomes a field."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if str(record.msg).startswith("job %s") and isinstance(record.args, tuple):
            entry["job_id"] = str(record.args[0])
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    if MonitoringSettings().log_format == "json":
        handler.setFormatter(JsonLines())
    handler.addFilter(_shorten_outages)
    handler.addFilter(_is_not_caused_by_shutdown)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, handlers=[handler]
    )
    for package in ("badbatch_api", "badbatch_worker"):
        logging.getLogger(package).setLevel(logging.INFO)


def _is_not_caused_by_shutdown(record: logging.LogRecord) -> bool:
    """Drops Celery's record of a crash if it was only the worker being stopped.

    The stop signal may interrupt a query of the embedded broker. Its clean-up then raises another
    error, which Celery logs as unrecoverable, though the worker stops as it should.
    """
    error = record.exc_info[1] if record.exc_info and record.name == "celery.worker" else None
    while error and not isinstance(error, WorkerShutdown):
        error = error.__context__
    return error is None


def _shorten_outages(record: logging.LogRecord) -> bool:
    """Removes the tracebacks from Celery's records of a broker outage, which a worker survives."""
    if record.name.startswith(("celery.worker.consumer", "celery.worker.request", "kombu")):
        record.exc_info = None
    return True
