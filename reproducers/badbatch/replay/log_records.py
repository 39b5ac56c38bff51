"""Carries log records from the process that made them to the one that shows them."""

import logging
from collections.abc import Callable

LogEntry = tuple[int, str, str]  # the level, the logger's name and the message


def forward_to(send: Callable[[LogEntry], None]) -> None:
    """Gives every record of badbatch's loggers in this process to `send`, and to nothing else."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send((record.levelno, record.name, record.getMessage()))

    logger = logging.getLogger("badbatch")
    logger.handlers[:], logger.propagate = [Forwarder()], False
    logger.setLevel(logging.DEBUG)
