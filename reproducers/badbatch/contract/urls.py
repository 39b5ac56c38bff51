"""Tells a URL from a path, and opens one with fsspec. Only the user's own command does that."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from badbatch.contract.errors import BadbatchError, BadInput

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_QUERY_OR_LOGIN = re.compile(r"\?[^\s'\"]+|(?<=://)[^/\s]*@")


def is_url(place: object) -> bool:
    return isinstance(place, str) and re.match(r"[a-z][a-z0-9+]+://", place) is not None


def refuse_url(out: "str | os.PathLike[str] | None") -> None:
    """As a path, a URL would name a local folder, and the results would be lost with the host."""
    if is_url(out):
        message = f"`out` is the URL {shown(str(out))}, and must be a folder."
        raise BadInput(
            "bad_output", message, "The commands take a URL, as in `badbatch run -o URL`."
        )


def open_url(url: str) -> tuple["AbstractFileSystem", str]:
    """Returns its file system, and its path there."""
    from fsspec.core import url_to_fs

    try:
        system, path = url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        message = f"{shown(url)} needs a package that is not installed. {error}".rstrip(".") + "."
        raise BadInput("missing_package", message, "For s3://, run `pip install s3fs`.") from error
    return system, path.rstrip("/")


def shown(text: str) -> str:
    """Leaves out the parts of any URL in the text that may hold a signature or a password."""
    return _QUERY_OR_LOGIN.sub("", text)


@contextlib.contextmanager
def blaming(url: str, verb: str) -> Iterator[None]:
    """Turns an error of the block into one that says that `url` cannot be `verb`."""
    try:
        yield
    except BadbatchError:
        raise
    except Exception as error:  # each file system's library raises its own kinds
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else str(error)
        raise BadInput(
            "bad_url",
            shown(f"{url} cannot be {verb}: {reason.rstrip('.') or type(error).__name__}."),
            "Check the URL and your credentials. For s3://, those are the usual AWS_* variables.",
        ) from error
