"""`Request`: the files and the options of one job, as they are sent to the engine."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from badbatch.contract.checkpoint_files import base_of_adapter
from badbatch.contract.errors import BadInput
from badbatch.contract.options import Options

StrPath = str | os.PathLike[str]

DEFAULT_OUT = "badbatch-out"
FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


@dataclass(frozen=True)
class Request:
    """One job for the engine. Every path is absolute."""

    bundle: str
    out: str
    code: tuple[str, ...] = ()  # .py files, folders and zips
    model: str | None = None  # a path, or "module:factory"
    state: tuple[str, ...] = ()  # checkpoints, shards and adapters
    log: str | None = None
    options: Options = field(default_factory=Options)
    resume: dict[str, list[tuple[int, int]]] | None = None  # `Progress.best` of an earlier run
    verbose: bool = False  # the engine sends its log records; only a local run asks for them

    @classmethod
    def of(
        cls,
        bundle: StrPath,
        *,
        out: StrPath = DEFAULT_OUT,
        code: StrPath | Iterable[StrPath] = (),
        model: StrPath | None = None,
        state: StrPath | Iterable[StrPath] | None = None,
        log: StrPath | None = None,
        **options: Any,
    ) -> "Request":
        """Builds a request from a user's arguments, whose paths may be relative."""
        if not isinstance(bundle, str | os.PathLike):
            message = f"The bundle is a {type(bundle).__name__}, and must be a file's path."
            raise BadInput("bad_path", message, "For live objects, call `badbatch.shrink`.")
        named = model if isinstance(model, str) and FACTORY.fullmatch(model) else _path(model)
        weights = _paths(state or ())
        if named and (base := base_of_adapter(Path(named))):
            named, weights = str(base), (*weights, named)
        return cls(
            bundle=os.path.abspath(bundle),
            out=os.path.abspath(out),
            code=_paths(code),
            model=named,
            state=weights,
            log=_path(log),
            options=Options.from_arguments(**options),
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Request":
        fields = json.loads(text)
        paths = {name: tuple(fields[name]) for name in ("code", "state")}
        return cls(**fields | paths | {"options": Options(**fields["options"])})


def _paths(given: StrPath | Iterable[StrPath]) -> tuple[str, ...]:
    return tuple(map(os.path.abspath, [given] if isinstance(given, str | os.PathLike) else given))


def _path(given: StrPath | None) -> str | None:
    return os.path.abspath(given) if given else None
