"""Writes a value into a script's source, as a literal or as an inline pickle."""

from typing import Any

MAX_LITERAL_ITEMS = 16


def is_literal(value: Any) -> bool:
    """Returns whether the value is short, and its `repr` is Python that gives the same value."""
    if type(value) in (tuple, list):
        return len(value) <= MAX_LITERAL_ITEMS and all(map(is_literal, value))
    finite = type(value) is float and abs(value) < float("inf")
    return finite or type(value) in (bool, int, str, type(None))


def inline_pickle(pickled: bytes) -> str:
    """Returns an expression that unpickles these bytes, and needs no import statement."""
    return f"__import__('pickle').loads({pickled!r})"
