"""Keeps the rules that the user has registered, so that a bundle can name them."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

REGISTERED: list[tuple[str, Callable[..., Any]]] = []  # each with the name of its target


def named_rules() -> Iterator[tuple[str, str | None]]:
    """Yields each target, and its check as "module:name". A lambda or a local one has no name."""
    for target, check in REGISTERED:
        name, found = f"{check.__module__}:{check.__qualname__}", None
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            found = pkgutil.resolve_name(name)
        yield target, name if found is check else None
