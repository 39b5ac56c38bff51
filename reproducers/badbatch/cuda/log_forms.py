"""Turns a log that was saved as JSON lines, or as a notebook, back into what was printed."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_TEXT_KEYS = {"log", "message", "msg", "text", "textPayload", "data", "line", "MESSAGE"}
_TEXT_KEYS |= {"exc_info", "exception", "stack_trace", "traceback"}
# A whole object, or one string of a list that is spread over lines, as in a notebook's file.
_JSON = re.compile(r'^[ \t]*(\[?\{".*\}\]?|"(?:[^"\\\n]|\\.)*"),?\r?$', re.MULTILINE)
_ECHO = re.compile(r'^ +"evalue": .*', re.MULTILINE)  # of the traceback's last line

_CELL = re.compile(r"(?:Cell In ?|Input In )\[(\d+)\]|<ipython-input-(\d+)-\w+> in ")
_FILE = re.compile(r"File (\S+?):\d+, in ([\w.<>]+)|(\S+\.py) in ([\w<>]+)")
_ARROW = re.compile(r"-*> +(\d{1,9}) (.*)")


def from_json(block: str) -> str:
    def printed(found: re.Match[str]) -> str:
        try:
            value = json.loads(found[1])
        except (ValueError, RecursionError):
            return found[0]
        return (
            "\n".join(text.rstrip("\n") for text in _texts(value, type(value) is str)) or found[0]
        )

    return _JSON.sub(printed, _ECHO.sub("", block))


def from_ipython(lines: Iterable[str]) -> Iterator[str]:
    """Writes each frame of IPython's tracebacks as Python does."""
    file = function = None
    for line in lines:
        if cell := _CELL.match(line):
            file, function = f"cell {cell[1] or cell[2]}", "<module>"
        elif frame := _FILE.match(line):
            file, function = frame[1] or frame[3], frame[2] or frame[4]
        elif file and (arrow := _ARROW.match(line)):
            yield from (f'  File "{file}", line {arrow[1]}, in {function}', f"    {arrow[2]}")
            file = None
        else:
            yield line


def _texts(value: Any, is_text: bool) -> Iterator[str]:
    if isinstance(value, str) and is_text:
        yield value
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item, is_text))
    elif isinstance(value, dict):
        yield from (text for key, x in value.items() for text in _texts(x, key in _TEXT_KEYS))
