"""The log of the API and of a worker: our own events, and only warnings from libraries."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("badbatch_api", "badbatch_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
