"""Writes a value as Python source. Text is always escaped, and so stays text."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

import torch

_WRITTEN_AS_PRINTED = (bool, int, type(None), torch.dtype, torch.layout, torch.memory_format)


def refuse(value: Any) -> NoReturn:
    raise TypeError(f"a {type(value).__name__} has no literal")


def literal(value: Any, other: Callable[[Any], str] = refuse) -> str:
    """Writes plain values and containers. `other` writes any other part, or raises `TypeError`."""
    kind = type(value)
    if kind in _WRITTEN_AS_PRINTED:
        return str(value)
    if kind is float:
        return number_literal(value)
    if kind in (str, bytes):
        return json.dumps(value) if kind is str and value.isascii() else ascii(value)
    if kind is dict:
        pairs = (f"{literal(key, other)}: {literal(x, other)}" for key, x in value.items())
        return f"{{{', '.join(pairs)}}}"
    if kind not in (list, tuple):
        return other(value)
    items = ", ".join(literal(item, other) for item in value)
    if kind is list:
        return f"[{items}]"
    return f"({items},)" if len(value) == 1 else f"({items})"


def number_literal(value: Any) -> str:
    """Writes a Python or NumPy number.

    NumPy prints the fewest digits that read back the same in the value's own type.
    """
    text = str(value)
    return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}.get(text, text)


def long_text(text: str) -> str:
    """Writes a file's text, in triple quotes if its characters allow."""
    if "'''" not in text and text.endswith("\n") and text.replace("\n", "").isprintable():
        return f"r'''{text}'''"
    return literal(text)


def pattern_literal(text: str) -> str:
    """Writes a regular expression, as a raw string if it has a backslash."""
    quote = "'" if '"' in text else '"'
    is_raw = "\\" in text and quote not in text and text.isprintable()
    return f"r{quote}{text}{quote}" if is_raw else literal(text)


def docstring(text: str) -> str:
    def escaped(char: str) -> str:
        plain = char == "\n" or (char.isprintable() and char != "\\")
        return char if plain else repr(char)[1:-1]

    return '"""' + "".join(map(escaped, text)).replace('"""', r"\"\"\"") + '\n"""'
