"""What the guard's rules say of themselves, as `tests/guards/test_table.py` stores it."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

FILE = Path(__file__).with_suffix(".json")
CPU_FILE = FILE.with_name("cpu_texts.json")  # the names of the rules behind each text of a CPU


@dataclass(frozen=True)
class KnownRule:
    """The fields of a `guards.table.Rule` that need no torch."""

    name: str
    operators: list[str]
    precondition: str
    cuda_texts: list[str]
    files: list[str]
    reached_by: list[str]
    until: list[int] | None


@functools.cache
def known_rules() -> list[KnownRule]:
    return [KnownRule(**fields) for fields in json.loads(FILE.read_text(encoding="utf-8"))]


def refused_on_cpu(error: str) -> list[KnownRule]:
    """Returns the rules whose operator raises this error on a CPU."""
    texts: dict[str, list[str]] = json.loads(CPU_FILE.read_text(encoding="utf-8"))
    names = {name for text in texts if text in without_numbers(error) for name in texts[text]}
    return [rule for rule in known_rules() if rule.name in names]


def without_numbers(text: str) -> str:
    """Puts # for each number, and for each shape such as `5x1` or `[5, 2]`."""
    text = re.sub(r"(?<![\w.])-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?(?:x\d+)*|nan|inf)\b", "#", text)
    return re.sub(r"\[#(?:, #)+\]", "[#]", text)
