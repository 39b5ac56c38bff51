"""Starts a user's script in a process of ours, as `python` would start it."""

import builtins
import importlib.util
import os
import shlex
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path

from badbatch.contract.errors import BadInput
from badbatch.processes.child import python_command

ExceptHook = Callable[[type[BaseException], BaseException, types.TracebackType | None], object]


@dataclass(frozen=True)
class Script:
    name: str  # a file, or a module
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Script":
        """Reads what would follow `python` on a command line."""
        is_module = words[0] == "-m"
        name, *arguments = words[1:] if is_module else words
        return cls(name, tuple(arguments), is_module)

    @property
    def words(self) -> list[str]:
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]

    def __str__(self) -> str:
        return shlex.join(self.words)

    def command(self, host: str, *own: object) -> list[str]:
        """Returns a command that calls `main` of the module `host`, with `own` and the script."""
        return python_command(host, *own, *self.words)

    def execute(self) -> None:
        """Runs the script as this process's `__main__`."""
        sys.argv = [self.name, *self.arguments]
        module = types.ModuleType("__main__")
        vars(module).update(__builtins__=builtins, __cached__=None)
        code = (_module_code if self.is_module else _script_code)(self.name, module)
        sys.modules["__main__"] = module
        exec(code, vars(module))


@dataclass(frozen=True)
class Program:
    """Any other command: a launcher, a console script or a shell."""

    words: list[str]

    def __str__(self) -> str:
        return shlex.join(self.words)


def error_behind(leaving: SystemExit) -> Exception | None:
    """Returns the script's error, where a launcher such as Hydra exits while it handles that."""
    context = leaving.__context__
    return context if leaving.code and isinstance(context, Exception) else None


def print_traceback(error: BaseException, hook: ExceptHook | None = None) -> None:
    """Prints the error as Python would have, without the frames of badbatch and its hooks."""
    whole, entries, is_ours = error.__traceback__, [], False
    entry = whole
    while entry:
        module = str(entry.tb_frame.f_globals.get("__name__"))
        is_ours = module.startswith("badbatch.") or (is_ours and module == "torch._ops")
        entries += [] if is_ours else [entry]
        entry = entry.tb_next
    theirs = None
    for each in reversed(entries):
        theirs = types.TracebackType(theirs, each.tb_frame, each.tb_lasti, each.tb_lineno)
    (hook or sys.excepthook)(type(error), error.with_traceback(theirs), theirs)
    error.__traceback__ = whole


class NoSuchModule(BadInput):
    """`-m` names a module that cannot be found."""


def _script_code(path: str, module: types.ModuleType) -> types.CodeType:
    file = module.__file__ = os.path.abspath(path)
    module.__loader__ = SourceFileLoader("__main__", file)
    _search_first(os.path.dirname(os.path.realpath(path)))
    return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)


def _module_code(name: str, module: types.ModuleType) -> types.CodeType:
    _search_first(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the package is there, and one of its own imports is not
        spec = None
    code: types.CodeType | None = spec and spec.loader.get_code(spec.name)  # type: ignore[assignment, union-attr]
    if not (spec and code):
        remedy = f"Check that `python -m {name}` finds it from here."
        raise NoSuchModule("missing_file", f"There is no module {name} to run.", remedy)
    vars(module).update(
        __spec__=spec, __file__=spec.origin, __loader__=spec.loader, __package__=spec.parent
    )
    sys.argv[0] = str(spec.origin)
    return code


def _search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
