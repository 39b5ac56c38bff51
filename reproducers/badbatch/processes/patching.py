"""Wraps a library's function for the length of a block. Blocks may overlap, in any threads."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Wrapper = Callable[[Any], Any]
"""Gets a function, and returns what stands in for it. It may be called again, so keeps no state."""


@dataclass
class _Patch:
    original: Any
    wrappers: dict[object, Wrapper] = field(default_factory=dict)  # of each block, as entered

    def composed(self) -> Any:
        function = self.original
        for wrapper in self.wrappers.values():
            function = wrapper(function)
        return function


_PATCHES: dict[tuple[Any, str], _Patch] = {}
_LOCK = threading.RLock()


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Wraps an attribute of a module or a class. The last block to end puts the original back."""
    block = object()
    with _LOCK:
        patch = _PATCHES.setdefault((owner, name), _Patch(getattr(owner, name)))
        patch.wrappers[block] = wrapper
        setattr(owner, name, patch.composed())
    try:
        yield
    finally:
        with _LOCK:
            del patch.wrappers[block]
            setattr(owner, name, patch.composed())
            if not patch.wrappers:
                del _PATCHES[owner, name]


def around(hook: Callable[..., Any]) -> Wrapper:
    """Returns a wrapper that calls `hook(original, *args, **kwargs)` in place of the original."""

    def wrapper(original: Any) -> Any:
        return functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))

    return wrapper
