"""The service's sizes and times. Each field is set by `BADBATCH_` and its name in capitals."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from badbatch.errors import BadInput

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Limits:
    max_upload: int = 8 << 30
    max_queued: int = 100  # for each owner
    stall_seconds: float = 60.0
    lease_seconds: float = 30.0  # outlasts a restart of the API, yet ends within a minute
    sweep_seconds: float = 5.0
    retention_days: float | None = None


def variable(field: str) -> str:
    return f"BADBATCH_{field.upper()}"


def read_limits() -> Limits:
    texts = {field.name: os.environ.get(variable(field.name)) for field in fields(Limits)}
    return Limits(**{name: _parse(name, text) for name, text in texts.items() if text})


def _parse(field: str, text: str) -> Any:
    kinds: dict[str, tuple[Callable[[str], float], str]] = {
        "max_upload": (parse_size, "a size, in bytes or such as 500MiB"),
        "max_queued": (int, "a whole number above 0"),
    }
    parse, wanted = kinds.get(field, (float, "a number above 0"))
    try:
        if 0 < (value := parse(text)) < math.inf:
            return value
    except (ValueError, OverflowError):
        pass
    raise BadInput("bad_setting", f"{variable(field)} cannot be {text!r}.", f"Give {wanted}.")


def parse_size(text: str) -> int:
    """Bytes, from such as "4096" or "8GiB"."""
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
