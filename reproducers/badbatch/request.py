"""What a user asks for. The command line and the HTTP API share these names and checks."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from badbatch.errors import BadInput

StrPath = str | os.PathLike[str]

DEFAULT_BUDGET = 600.0
DEFAULT_OUT = "badbatch-out"
FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?", re.ASCII)
_AXIS = re.compile(r"(\w+)=(.+)")
# A comma also separates dimensions, so one inside a quoted key must not split its path.
_DIM = re.compile(r"\s*((?:inputs|targets).*?):(-?\d+)\s*(?:,|$)")


@dataclass(frozen=True)
class Options:
    """The choices that are not files. Constructing one checks them."""

    model_kwargs: dict[str, Any] = field(default_factory=dict)
    device: str = "auto"
    axis: tuple[str, ...] = ()
    budget: float = DEFAULT_BUDGET
    expect: str = "failure"
    redact: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", tuple(self.axis))
        if not _DEVICE.fullmatch(self.device):
            raise _bad("device", self.device, "auto, cpu, cuda or cuda:N")
        if not (isinstance(self.budget, int | float) and 0 < self.budget < math.inf):
            raise _bad("budget", self.budget, "a number of seconds above 0")
        if self.expect not in ("failure", "fixed"):
            raise _bad("expect", self.expect, "failure or fixed")
        for text in self.axis:
            parse_axis(text)


@dataclass(frozen=True)
class Request:
    """One job for the engine. Every path is absolute."""

    bundle: str
    out: str
    code: tuple[str, ...] = ()  # .py files, folders and zips
    model: str | None = None  # a path, or "module:factory"
    state: str | None = None
    log: str | None = None
    options: Options = field(default_factory=Options)
    resume: dict[str, list[tuple[int, int]]] | None = None  # `Progress.best` of an earlier run

    @classmethod
    def of(
        cls,
        bundle: StrPath,
        *,
        out: StrPath = DEFAULT_OUT,
        code: StrPath | Iterable[StrPath] = (),
        model: StrPath | None = None,
        model_kwargs: dict[str, Any] | None = None,
        state: StrPath | None = None,
        log: StrPath | None = None,
        device: object = "auto",  # its name, or a `torch.device`
        axis: str | Iterable[str] = (),
        budget: float = DEFAULT_BUDGET,
        expect: str = "failure",
        redact: bool = False,
    ) -> "Request":
        """From the flags as a user gives them: relative paths, and one value or several."""
        if not isinstance(bundle, str | os.PathLike):
            message = f"The bundle is a {type(bundle).__name__}, and must be a file's path."
            raise BadInput("bad_path", message, "For live objects, call `badbatch.shrink`.")
        try:
            kwargs = parse_model_kwargs(json.dumps(model_kwargs or {}))
        except (TypeError, ValueError):
            raise _bad("model_kwargs", model_kwargs, "only what JSON can hold") from None
        axes = (axis,) if isinstance(axis, str) else tuple(axis)
        sources = [code] if isinstance(code, str | os.PathLike) else code
        return cls(
            bundle=os.path.abspath(bundle),
            out=os.path.abspath(out),
            code=tuple(os.path.abspath(path) for path in sources),
            model=model if isinstance(model, str) and FACTORY.fullmatch(model) else _path(model),
            state=_path(state),
            log=_path(log),
            options=Options(kwargs, str(device), axes, budget, expect, bool(redact)),
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Request":
        fields = json.loads(text)
        return cls(
            **fields | {"code": tuple(fields["code"]), "options": Options(**fields["options"])}
        )


def parse_model_kwargs(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise _bad("model_kwargs", text, 'a JSON object, such as {"classes": 20}')
    return value


def parse_axis(text: str) -> tuple[str, list[tuple[str, int]]]:
    """Splits `NAME=PATH:DIM,...` into the name and its (path, dimension) pairs."""
    match = _AXIS.fullmatch(text)
    if not match or _DIM.sub("", match[2]):
        raise _bad("axis", text, "NAME=PATH:DIM,..., such as batch=inputs[0]:0,targets:0")
    return match[1], [(path, int(dim)) for path, dim in _DIM.findall(match[2])]


def _path(given: StrPath | None) -> str | None:
    return os.path.abspath(given) if given else None


def _bad(name: str, value: object, expected: str) -> BadInput:
    return BadInput("bad_option", f"`{name}` cannot be {value!r:.200}.", f"Give {expected}.")
