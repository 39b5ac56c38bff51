"""The log of the API and of a worker: our own events, and only warnings from libraries."""

import logging


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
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
