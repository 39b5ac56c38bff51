"""The process of `badbatch run`: the user's script as `__main__`, guarded and recorded."""

import builtins
import importlib.util
import json
import os
import sys
import types
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path

import torch

from badbatch.capturing import blame
from badbatch.capturing.recorder import Recorder
from badbatch.capturing.writing import say, write, write_failure
from badbatch.guards.block import must_stop
from badbatch.guards.select import rules_for
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks.operators import Call
from badbatch.trees import map_tensors, tensors_in


def main() -> None:
    """Takes OUT RECEIPT (script|module) NAME [ARGS...]. RECEIPT learns of a failure's bundle."""
    out, receipt, kind, *sys.argv = sys.argv[1:]
    module = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __cached__=None)
    recorder = Recorder(None)
    watch = Watch(rules_for(None, None), _ViolationHandler(recorder, Path(out)))
    try:
        with watch.active(), recorder.active():
            code = (_module_code if kind == "module" else _script_code)(sys.argv[0], module)
            sys.modules["__main__"] = module
            exec(code, vars(module))
    except Exception as error:
        ours = error.__traceback__
        theirs = ours and ours.tb_next
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        if written := write_failure(recorder, error, Path(out)):
            # The script may have narrowed the visible GPUs, and so counts them in its own way.
            names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
            visible = {name: os.environ[name] for name in names if name in os.environ}
            fields = {"bundle": str(written.path), "device": written.device, "env": visible}
            Path(receipt).write_text(json.dumps(fields))
        sys.exit(1)


@dataclass
class _ViolationHandler:
    """Stops only a call that would kill the device. All others end as they would unguarded."""

    recorder: Recorder
    out: Path
    process: int = field(default_factory=os.getpid)
    warned: set[tuple[str, str, str | None]] = field(default_factory=set)

    def __call__(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        if must_stop(violation, call):
            raise violation
        place = violation.kind, violation.op, violation.line
        if place in self.warned or os.getpid() != self.process:
            return False
        is_limit = violation.kind.is_limit
        if is_limit or any(x.is_cuda for x in tensors_in(call.args)) or _host_accepts(call):
            say(f"warning: {violation}\nThe script goes on, unless this device refuses the call.")
            if not self.warned and (blamed := blame.for_running_operator(self.recorder)):
                write(self.recorder, blamed, self.out)
            self.warned.add(place)
        return False


def _host_accepts(call: Call) -> bool:
    try:
        args, kwargs = map_tensors(lambda x: x.detach().clone(), (call.args, dict(call.kwargs)))
        if "generator" in kwargs:
            kwargs["generator"] = None  # the script's own must not advance
        with torch.random.fork_rng([]):
            call.operator(*args, **kwargs)
    except Exception:
        return False
    return True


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
        say(f"There is no module {name} to run.\nCheck that `python -m {name}` finds it from here.")
        sys.exit(2)
    vars(module).update(
        __spec__=spec, __file__=spec.origin, __loader__=spec.loader, __package__=spec.parent
    )
    sys.argv[0] = str(spec.origin)
    return code


def _search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
