"""Tells which code is the user's, and finds the module and line that a frame is in."""

import dis
import functools
import inspect
import itertools
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

Frames = Iterable[tuple[FrameType, int]]

STEP_FILE = "<the replayed step>"  # the file name of the code that a trial executes

_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_CODE_AT: dict[str, CodeType] = {}  # the function of each line that has been a site


@dataclass(frozen=True)
class Site:
    module: str = ""  # the path within the model; "" for the root or the loss
    line: str | None = None  # "model.py:31"


def site_of(frames: Frames, modules: Mapping[int, str]) -> Site:
    """Returns the module and line of a stack, innermost frame first. `modules` is by id."""
    module, places, has_line = None, dict[tuple[str, int], CodeType](), False
    for frame, line in frames:
        if is_ours(file := (code := frame.f_code).co_filename):
            continue
        places.setdefault((file, line), code)
        has_line = has_line or is_users(file)
        if module is None and code.co_varnames[:1] == ("self",):
            module = modules.get(id(locals_of(frame).get("self")))
        if has_line and module is not None:  # on a GPU, `run` asks this for each checked call
            break
    if (place := place_of(places)) is None:
        return Site(module or "")
    _CODE_AT[name := _name_of(place)] = places[place]
    return Site(module or "", name)


def statement_at(line: str | None) -> str:
    """Describes a site's line in a way that survives a move: by the names that it uses."""
    if line is None or line not in _CODE_AT:
        return ""
    code, wanted, number = _CODE_AT[line], int(line.rpartition(":")[2]), None
    starts, names = dict(dis.findlinestarts(code)), defaultdict[int | None, set[str]](set)
    for each in dis.get_instructions(code):
        number = starts.get(each.offset, number)
        if each.opcode in dis.hasname or each.opcode in dis.haslocal:
            names[number].update(each.argval if type(each.argval) is tuple else [each.argval])
    own = names[wanted]
    twins = sum(x == own for at, x in names.items() if at is not None and at < wanted)
    return " ".join([*sorted(own), str(twins)])


def line_of(places: Iterable[tuple[str, int]]) -> str | None:
    """Returns the place that `place_of` picks, as "model.py:31"."""
    place = place_of(places)
    return place and _name_of(place)


def line_in(frames: Frames) -> str | None:
    return line_of((frame.f_code.co_filename, line) for frame, line in frames)


def _name_of(place: tuple[str, int]) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"


def place_of(places: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """Returns the innermost line of the user's code, or else of a library other than torch."""
    file, line = min(places, key=lambda place: _distance(place[0]), default=(_OURS, 0))
    return (file, line) if is_outside_torch(file) else None


def stack() -> Iterator[tuple[FrameType, int]]:
    """Yields the running frames, the innermost first, up to where a replay began.

    A function must not keep them in a variable: that cycle would hold the tensors of each.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != STEP_FILE:
        yield frame, frame.f_lineno
        frame = frame.f_back


def callers() -> list[FrameType]:
    """Returns the running frames that are not ours, the innermost first."""
    return [frame for frame, _ in stack() if not is_ours(frame.f_code.co_filename)]


def locals_of(frame: FrameType) -> dict[str, Any]:
    values = frame.f_locals
    copied = dict(values)
    # Before Python 3.13 the frame keeps this dict, and so each value that the function drops.
    if type(values) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        values.clear()
    return copied


def python_files(root: Path) -> Iterator[Path]:
    """Yields the Python files under a folder, outside hidden folders and environments."""
    for folder, inner, names in os.walk(root):
        if "pyvenv.cfg" in names or "conda-meta" in inner:
            inner.clear()
            continue
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__")))
        files = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from filter(Path.is_file, files)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_outside_torch(file: str) -> bool:
    """Returns whether it is the user's, or of a library that builds on torch."""
    return _distance(file) < 2


def is_users(file: str) -> bool:
    return _distance(file) == 0


@functools.cache
def _distance(file: str) -> int:
    """Returns 0 for the user's code, 1 for their libraries, 2 for torch, Python and badbatch."""
    parts = file.replace(os.altsep or os.sep, os.sep).split(os.sep)  # `Path` is ten times slower
    folders = parts[:-1]
    if file.startswith((_OURS, STEP_FILE, "<frozen", "<string>")):
        return 2
    # The names of generated code change with each compile, and would make one failure seem many.
    generated = ("<eval_with_key>", os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "\0")
    if file.startswith(generated) or f"{os.sep}torchinductor_" in os.path.dirname(file):
        return 2
    if _INSTALLED.intersection(folders):
        package = next(b for a, b in itertools.pairwise(parts) if a in _INSTALLED)
        return 2 if package in ("torch", "triton", "_pytest", "pluggy") else 1
    return 2 if file.startswith(_STANDARD) else 0
