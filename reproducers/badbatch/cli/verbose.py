"""The `-v` flag, which prints the library's log to stderr."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator


def add_verbose_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="log each decision to stderr, such as why an axis was refused",
    )


@contextlib.contextmanager
def logging_to_stderr(verbose: bool) -> Iterator[None]:
    """With `verbose`, prints every record of the logger `badbatch` until the block ends."""
    if not (verbose and sys.stderr):
        yield
        return
    from badbatch.output.progress import is_interactive

    # On a terminal the cursor is at the end of the progress line, so a record erases that first.
    # The next change of progress draws the line again, below the record.
    erase = "\r\x1b[K" if is_interactive(sys.stderr) else ""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(f"{erase}%(name)s: %(message)s"))
    logger = logging.getLogger("badbatch")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
