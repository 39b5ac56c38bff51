"""The log of the API and of a worker: our own events, and only warnings from libraries."""

import json
import logging
import os
from datetime import datetime, timezone

from badbatch.errors import BadInput
from badbatch_api.settings import LOG_FORMAT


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
    style = os.environ.get(LOG_FORMAT) or "text"
    if style not in ("text", "json"):
        raise BadInput("bad_setting", f"{LOG_FORMAT} cannot be {style!r}.", "Give text or json.")
    handler = logging.StreamHandler()
    if style == "json":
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
