"""Decides which files beside the user's code may travel with it, such as a vocabulary."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from badbatch.secrets.patterns import SECRET_FILE_NAME, environment_secrets, masked

MAX_BYTES = 1 << 20
SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt", ".csv", ".tsv", ".model")
MAX_LOOKED_AT = 5000  # entries of a project's folder


@dataclass(frozen=True)
class OpenedFile:
    path: str  # absolute
    file: str  # relative to the folder that the code is imported from, or to the working one
    text: str  # bytes that are not UTF-8 stand as surrogates
    why_it_stays: str | None = None  # if so, `text` is empty


def why_it_stays(file: Path, root: Path) -> str | None:
    """Returns why a file under `root` must not travel, or None if it may."""
    try:
        names = file.resolve().relative_to(root.resolve()).parts
        if any(map(SECRET_FILE_NAME.search, names)):
            return "it may hold a secret"
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            return "it is larger than 1 MB"
        text = file.read_bytes().decode(errors="replace")
        return "it may hold a secret" if masked(text, environment_secrets()) != text else None
    except ValueError:
        return "it links to a file outside the project"
    except OSError as error:
        return f"it cannot be read ({error.strerror})"


def files_under(root: Path) -> Iterator[Path]:
    """Yields the files that are not Python, the nearest first, outside any environment."""
    folders, looked_at = [root], 0
    for folder in folders:
        try:
            with os.scandir(folder) as found:
                entries = list(islice(found, max(0, MAX_LOOKED_AT - looked_at) // 2))
        except OSError:
            continue
        looked_at += len(entries)
        for entry in () if any(each.name == "pyvenv.cfg" for each in entries) else entries:
            if not entry.is_dir(follow_symlinks=False):
                yield from () if entry.name.endswith((".py", ".pyc")) else [Path(entry)]
            elif not entry.name.startswith((".", "__")):
                folders.append(Path(entry))
