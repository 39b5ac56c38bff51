"""Turns a folder that cannot take the results into an error that says so."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from badbatch.errors import BadInput


@contextlib.contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Makes the folder, and blames it for any `OSError` of the block."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        message = f"The results cannot be written to {out.absolute()}: {error.strerror}."
        raise BadInput("bad_output", message, "Choose another folder with `-o`.") from error
