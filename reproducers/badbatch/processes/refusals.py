"""Records what the barrier has refused, and tells whether that may have caused an error."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

_FILE = "refusals.jsonl"
_DENIAL = re.compile(
    r"(?i)permission denied|not permitted|connection refused|connection ?error|read-?only"
    r"|cross-device|cannot be opened|unable to (open|create)"
)


@dataclass(frozen=True)
class Refusal:
    action: Literal["change", "reach"]
    target: str  # a path, or a peer such as "10.0.0.7:443"

    def __str__(self) -> str:
        return f"{self.action} {self.target}"


def record(refusal: Refusal, scratch: Path) -> None:
    with (scratch / _FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(astuple(refusal)) + "\n")


def recorded(scratch: Path) -> list[Refusal]:
    file = scratch / _FILE
    lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
    return [Refusal(*json.loads(line)) for line in lines]


def behind(error: BaseException, scratch: Path) -> Refusal | None:
    """Returns the refusal that may have caused the error. In doubt, it blames the last one."""
    if not (refusals := recorded(scratch)):
        return None
    chain = list(_chain(error))
    text = "\n".join(f"{type(each).__name__} {each}" for each in chain)
    words = set(re.split(r"[\s'\"/,]+|[.:](?:\s|$)", text))
    if named := [each for each in refusals if Path(each.target).name in words]:
        return named[-1]
    is_of_program = any(isinstance(each, subprocess.CalledProcessError) for each in chain)
    return refusals[-1] if is_of_program or _DENIAL.search(text) else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
