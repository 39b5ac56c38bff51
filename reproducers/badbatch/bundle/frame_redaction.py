"""Redacts the DataFrames of a batch, whose pickled parts mean nothing to a user."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from badbatch.batch.tree import Node
from badbatch.integrations import pandas
from badbatch.search.search import Stopped

Setter = Callable[[Any], None]


def blank_in_place(node: Node, still_fails: Callable[[], bool]) -> Iterator[str]:
    """Blanks a frame's labels and text, and yields the name of each part that has to stay.

    Its numbers are left to the caller, who zeroes them. After a stop, every part is blanked.
    """
    for name, original, blank, put in _parts(node.value):
        put(blank)
        try:
            is_needed = not still_fails()
        except Stopped:
            continue
        if is_needed:
            put(original)
            yield f"`{node.path}{name}`"


def _parts(frame: Any) -> Iterator[tuple[str, Any, Any, Setter]]:
    """Yields each part's name, its value, a blank one, and the function that sets it."""
    if not pandas.is_indexed_by_position(frame):
        yield ".index", frame.index, range(len(frame)), functools.partial(setattr, frame, "index")
    if frame.attrs:
        yield ".attrs", frame.attrs, {}, functools.partial(setattr, frame, "attrs")
    for number, (name, column) in enumerate(frame.items()):
        if column.dtype.kind not in "biuf":
            blank = ["x" * len(each) if isinstance(each, str) else None for each in column]
            yield f"[{name!r}]", column.array, blank, functools.partial(frame.isetitem, number)
