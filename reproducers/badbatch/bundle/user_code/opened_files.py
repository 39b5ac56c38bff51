"""Notes the files that the user's code opens beside itself, so that they can travel with it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from badbatch.bundle.user_code.data_files import OpenedFile, why_it_stays
from badbatch.hooks.sites import is_users, stack

_found: dict[str, OpenedFile] = {}


def watch(on_file: Callable[[OpenedFile], None] = lambda _: None) -> None:
    """Starts noting. Python cannot take the hook out again, so call it in a process of our own."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened(arguments[0], arguments[2])):
            _found[opened.file] = opened
            on_file(opened)

    sys.addaudithook(hook)


def opened_files() -> list[OpenedFile]:
    return [_found[name] for name in sorted(_found)]


def _opened(path: Any, flags: int) -> OpenedFile | None:
    if isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR):
        return None
    name = os.path.abspath(os.fsdecode(path))
    if name.endswith((".py", ".pyc")) or not is_users(name):
        return None
    for frame, _ in stack():
        if frame.f_code is _read.__code__:  # our own look at the file
            return None
        if is_users(code := frame.f_code.co_filename):
            depth = str(frame.f_globals.get("__name__")).count(".") + code.endswith("__init__.py")
            folders = Path(code).absolute().parents
            # A job's temporary folder may lie in its working one, and holds no file of the user's.
            temporary = Path(os.environ.get("TMPDIR", name))
            is_ours = temporary.is_relative_to(Path.cwd()) and temporary in Path(name).parents
            own = folders[min(depth, len(folders) - 1)]
            return _read(Path(name), [own] if is_ours else [own, Path.cwd()])
    return None


def _read(file: Path, roots: list[Path]) -> OpenedFile | None:
    root = next((each for each in roots if file.is_relative_to(each) and each != each.parent), None)
    if not (root and file.is_file()) or (name := file.relative_to(root).as_posix()) in _found:
        return None
    if reason := why_it_stays(file, root):
        return OpenedFile(str(file), name, "", reason)
    return OpenedFile(str(file), name, file.read_bytes().decode(errors="surrogateescape"))
