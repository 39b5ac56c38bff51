"""Decides which files beside the user's code may travel with it, such as a vocabulary."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

MAX_BYTES = 1 << 20
SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt", ".csv", ".tsv", ".model")
MAX_LOOKED_AT = 5000  # entries of a project's folder

_SECRET_NAME = re.compile(
    r"secret|credential|passw|netrc|kaggle|service.?account|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(^|[^a-z])(token|keys?|apikey|auth|env)($|[^a-z])|\.(pem|p12|pfx|jks|kdbx)$",
    re.IGNORECASE,
)
# A vocabulary maps these words to numbers, and a tokenizer has a `pad_token`: neither is a match.
_SECRET_TEXT = re.compile(
    rb"PRIVATE KEY|\b(hf_|gh[pousr]_|sk-|xox[bp]-|AKIA|AIza)[\w-]{16,}|://[^\s/:@]+:[^\s/@]+@"
    rb"|(passw(or)?d|secret|(api|access|secret|private)[_-]?key|(access|auth|api|hf|hub)[_-]?token"
    rb"""|(?<!\w)token)["']?[ \t]*[:=][ \t]*(?!["']?(null|none|true|false)\b|-?\d+\s*[,}]|[\[{])"""
    rb"""["']?[^\s"']{4}""",
    re.IGNORECASE,
)


def why_it_stays(file: Path, root: Path) -> str | None:
    """Returns why a file under `root` must not travel, or None if it may."""
    try:
        names = file.resolve().relative_to(root.resolve()).parts
        if any(name.startswith(".") or _SECRET_NAME.search(name) for name in names):
            return "it may hold a secret"
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            return "it is larger than 1 MB"
        return "it may hold a secret" if _SECRET_TEXT.search(file.read_bytes()) else None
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
