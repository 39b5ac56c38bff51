"""Appends to `failures.jsonl`, which has a line for each failing step of all of a job's ranks."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from badbatch.output.results.files import FAILURES, is_ours

_ROOM = 40  # for the bundle's name, which is known only once it has been written


@dataclass(frozen=True)
class Line:
    file: Path
    bundle_at: int  # the offset of that field's value

    def name_bundle(self, bundle: Path) -> None:
        name = json.dumps(os.path.relpath(bundle, self.file.parent)).encode()
        if len(name) <= _ROOM:
            with self.file.open("r+b") as stream:
                stream.seek(self.bundle_at)
                stream.write(name.ljust(_ROOM))


def append(folder: Path, fields: Mapping[str, Any]) -> Line | None:
    """Returns None, and writes nothing, where the user has a file of that name."""
    file = folder / FAILURES
    if os.path.lexists(file) and not is_ours(file):
        return None
    start = json.dumps({"version": 1, **fields})[:-1] + ', "bundle": '
    with file.open("ab", buffering=0) as stream:  # one write, so that two ranks never mix
        stream.write(f"{start}{'null':{_ROOM}}}}\n".encode())
        return Line(file, stream.tell() - _ROOM - len("}\n"))
