"""What the guard's rules say of themselves, as `tests/guards/test_table.py` stores it."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

FILE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class KnownRule:
    """The fields of a `guards.table.Rule` that need no torch."""

    operators: list[str]
    precondition: str
    cuda_texts: list[str]
    files: list[str]
    reached_by: list[str]
    until: list[int] | None


@functools.cache
def known_rules() -> list[KnownRule]:
    return [KnownRule(**fields) for fields in json.loads(FILE.read_text(encoding="utf-8"))]
