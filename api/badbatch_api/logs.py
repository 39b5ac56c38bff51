"""The log of the API and of a worker: our own events, and only warnings from libraries."""

import json
import logging
from datetime import datetime, timezone

from badbatch_api.settings import MonitoringSettings


class JsonLines(logging.Formatter):
    """A message about a job starts with `job %s`, and that id becomes a field."""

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
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, handlers=[handler]
    )
    for package in ("badbatch_api", "badbatch_worker"):
        logging.getLogger(package).setLevel(logging.INFO)


def _shorten_outages(record: logging.LogRecord) -> bool:
    # A worker outlasts an outage of its broker, so that is worth a line, not three tracebacks.
    if record.name.startswith(("celery.worker.consumer", "celery.worker.request", "kombu")):
        record.exc_info = None
    return True
