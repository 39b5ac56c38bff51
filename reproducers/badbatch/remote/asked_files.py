"""Finds the file of the project that a failed job could not open, so that it can be sent too.

The client runs none of the code, so only the job can show which files are really opened.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from badbatch.data_files import files_under, why_it_stays
from badbatch.errors import BadInput
from badbatch.request import Request

_NOT_FOUND = re.compile(r"FileNotFoundError|No such file")


@dataclass(frozen=True)
class AskedFile:
    code: str  # the path of `Request.code` that it goes with
    name: str  # relative to that folder, or to the folder of that file
    path: Path


def asked_file(message: str, request: Request) -> AskedFile | None:
    """Returns the file that the error names. Raises `BadInput` if that must not be sent."""
    found = _named(message, request) if _NOT_FOUND.search(message) else ()
    asked, root = max(found, key=lambda each: len(each[0].name), default=(None, Path()))
    if asked and (reason := why_it_stays(asked.path, root)):
        raise BadInput(
            "missing_resource",
            f"The code opens {asked.name}, which was not sent, since {reason}.",
            "Run it without `--server`, or give `--code` as a zip that holds the file.",
        )
    return asked


def _named(message: str, request: Request) -> Iterator[tuple[AskedFile, Path]]:
    for code in map(Path, request.code):
        own = code if code.is_dir() else code.parent
        for root in dict.fromkeys([own, Path.cwd()] if own.is_relative_to(Path.cwd()) else [own]):
            for file in () if code.suffix == ".zip" else files_under(root):
                name = file.relative_to(root).as_posix()
                if re.search(rf"""[/'" ]{re.escape(name)}(['" ]|$)""", message):
                    yield AskedFile(str(code), name, file), root
