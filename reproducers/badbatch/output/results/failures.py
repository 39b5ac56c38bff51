"""Appends to `failures.jsonl`, which has a line for each failing step of all of a job's ranks."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from badbatch.output.results.files import FAILURES, is_ours

_ROOM = 600  # spaces at a line's end, for what is known only later


@dataclass(frozen=True)
class Line:
    file: Path
    start: int
    length: int

    def rewrite(self, fields: Mapping[str, Any]) -> None:
        """Overwrites the line in place, as others may follow it. Too long a text is dropped."""
        if len(text := _encoded(fields)) <= self.length:
            with self.file.open("r+b") as stream:
                stream.seek(self.start)
                stream.write(text.ljust(self.length))


def append(folder: Path, fields: Mapping[str, Any]) -> Line | None:
    """Adds a line. Returns None, and writes nothing, where the user has a file of that name."""
    file = folder / FAILURES
    if os.path.lexists(file) and not is_ours(file):
        return None
    text = _encoded(fields) + b" " * _ROOM
    with file.open("ab", buffering=0) as stream:  # one write, so that two ranks never mix
        stream.write(text + b"\n")
        return Line(file, stream.tell() - len(text) - 1, len(text))


def _encoded(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": 1, **fields}).encode()
