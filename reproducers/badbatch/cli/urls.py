"""Gives a command local paths in place of the URLs among its arguments."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from badbatch.contract.request import DEFAULT_OUT
from badbatch.contract.urls import is_url

if TYPE_CHECKING:
    from badbatch.output.results.remote_folder import RemoteFolder


def add_out_flag(parser: argparse.ArgumentParser) -> None:
    help = "a folder, or a URL such as s3://BUCKET/RUN; default: %(default)s"
    parser.add_argument("-o", "--out", default=DEFAULT_OUT, metavar="DIR", help=help)


@contextlib.contextmanager
def local_out(
    arguments: argparse.Namespace, kind: str, replaces: Collection[str] = ()
) -> Iterator["RemoteFolder | None"]:
    """Replaces a URL in `out` with a folder that is copied there, and waits for that at the end."""
    if not is_url(arguments.out):
        yield None
        return
    from badbatch.output.results import courier

    folder, remote = courier.start(arguments.out, kind, replaces)
    arguments.out = str(folder)
    try:
        yield remote
    finally:
        is_copied = courier.wait(folder)
    if not is_copied:
        sys.exit(2)


@contextlib.contextmanager
def local_inputs(arguments: argparse.Namespace, names: Collection[str]) -> Iterator[None]:
    """Replaces each URL in these arguments with a download, which lasts until the block ends."""
    given = vars(arguments)

    def local(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(local, value)]
        if not is_url(value):
            return value
        from badbatch.client.fetching import fetch
        from badbatch.output.progress import ProgressLine

        folder = downloads.enter_context(tempfile.TemporaryDirectory(prefix="badbatch-"))
        with ProgressLine.on_stderr(arguments.json) as line:
            return str(fetch(value, Path(folder), line))

    with contextlib.ExitStack() as downloads:
        given |= {name: local(given[name]) for name in names}
        yield
