"""Finds the code that live objects need in order to be unpickled elsewhere, and no other."""

import ast
import contextlib
import importlib.util
import inspect
import io
import linecache
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from badbatch.user_code.outline import (
    Definition,
    Import,
    Outline,
    Piece,
    When,
    globals_of,
    import_of,
    laid_out,
)
from badbatch.user_code.pickling import MAIN, Pickler, name_in_main
from badbatch.user_code.sources import Source, source_of, without_badbatch

# An unpickled object is not built again. So what only an `__init__` reads, often a whole data
# set, is worth carrying only if it is as small as a setting.
MAX_SETTING_BYTES = 1 << 16


class Survey:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}  # values of the script's that its functions read
        self.notes: list[str] = []
        self.has_bytecode = False
        self._modules: set[str] = set()
        self._builds = False  # the replay calls a factory, and so each `__init__`
        self._main = vars(sys.modules["__main__"])
        self._file, text = _script_of(self._main)
        self._outline = Outline(without_badbatch(text))
        self._pieces: dict[str, list[Piece]] = {}
        self._seen: set[tuple[str, When]] = set()

    def add(self, value: Any) -> None:
        """Raises if it cannot be pickled."""
        self._follow(self._pickled(value, _Sink(), with_tensors=False))

    def add_factory(self, factory: str) -> None:
        module, _, name = factory.partition(":")
        self._modules.add(module)
        self._builds = True
        if module in MAIN:
            self._need(name.partition(".")[0], "defined")

    def has_source(self, name: str) -> bool:
        return self._definition(name) is not None

    def script(self) -> Source | None:
        pieces = [piece for each in self._pieces.values() for piece in each]
        return Source(self._file, laid_out(self._outline.futures() + pieces)) if pieces else None

    def modules(self) -> tuple[list[Source], set[str]]:
        """The user's modules with those that they import, and the names of all the others."""
        script = self.script()
        pending = [*self._modules, *(_imports(script.text, "") if script else ())]
        sources, seen = {}, {"", *MAIN}
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            pending.append(name.rpartition(".")[0])
            if source := source_of(name, _file_of(name)):
                sources[name] = source
                pending += _imports(source.text, os.path.dirname(source.file).replace("/", "."))
        return [sources[name] for name in sorted(sources)], seen - sources.keys() - {"", *MAIN}

    def _pickled(self, value: Any, sink: Any, with_tensors: bool) -> list[Any]:
        """Returns the classes, functions and modules that were met."""
        met: list[Any] = []

        class Surveyor(Pickler):
            has_source = staticmethod(self.has_source)

            def persistent_id(self, each: Any) -> str | None:
                return "storage" if torch.is_storage(each) and not with_tensors else None

            def reducer_override(self, each: Any) -> Any:
                is_code = isinstance(each, type | types.FunctionType | types.ModuleType)
                met.append(each if is_code else type(each))
                return super().reducer_override(each)

        Surveyor(sink, protocol=4).dump(value)
        return list({id(each): each for each in met}.values())

    def _follow(self, met: list[Any]) -> None:
        for each in met:
            self.has_bytecode |= each is types.CodeType
            self._modules.add(each.__name__ if inspect.ismodule(each) else each.__module__ or "")
            if (name := name_in_main(each)) and self.has_source(name):
                self._need(name, "defined")

    def _need(self, name: str, when: When) -> None:
        if (name, when) in self._seen or name in self._pieces or name not in self._main:
            return
        self._seen.add((name, when))
        when = "called" if when == "built" and self._builds else when
        bindings = self._outline.bindings.get(name, [])
        imports = [import_of(name, each) for each in bindings if isinstance(each, Import)]
        if definition := self._definition(name):
            self._pieces[name] = [self._outline.piece(definition)]
            for read in globals_of(definition):
                self._need(*read)
        elif imports and len(imports) == len(bindings) and _agree(imports):
            self._pieces[name] = [(each.lineno, self._absolute(each)) for each in imports]
        elif not name.startswith("__"):
            try:
                self._carry(name, when, bindings or self._outline.bindings.get("*", []))
            except Exception as error:
                if when != "built":
                    self.notes.append(f"The script's `{name}` could not be saved: {error}")

    def _carry(self, name: str, when: When, bindings: list[ast.stmt]) -> None:
        """Takes a value as it is now, since what computed it may be the training itself."""
        value, line = self._main[name], bindings[0].lineno if bindings else 0
        if line and _is_literal(value):
            self._pieces[name] = [(line, f"{name} = {value!r}")]
        elif when == "defined":  # needed before the pickle can be opened
            stream = io.BytesIO()
            self._follow(self._pickled(value, stream, with_tensors=True))
            loads = f"__import__('pickle').loads({stream.getvalue()!r})"
            self._pieces[name] = [(line or 1, f"{name} = {loads}")]
        else:
            is_optional = when == "built"
            sink = _Sink(MAX_SETTING_BYTES if is_optional else sys.maxsize)
            if is_optional and torch.is_tensor(value) and value.nbytes > MAX_SETTING_BYTES:
                return
            met = self._pickled(value, sink, with_tensors=is_optional)
            self.globals[name] = value
            self._follow(met)

    def _definition(self, name: str) -> ast.stmt | None:
        """Of several, the one that the live object came from, or failing that the last."""
        value = self._main.get(name)
        if not callable(value) or getattr(value, "__qualname__", None) != name:
            return None
        # An assignment defines a class too, where it calls `namedtuple` or the like.
        is_made_here = isinstance(value, type) and value.__module__ in MAIN
        kinds = Definition | ast.Assign if is_made_here else Definition
        found = [each for each in self._outline.bindings[name] if isinstance(each, kinds)]
        parts = vars(value).values() if isinstance(value, type) else [inspect.unwrap(value)]
        codes = [each.__code__ for each in parts if inspect.isfunction(each)]
        lines = [c.co_firstlineno for c in codes if os.path.basename(c.co_filename) == self._file]
        found.sort(key=lambda each: any(each.lineno <= n <= (each.end_lineno or 0) for n in lines))
        return found[-1] if found else None

    def _absolute(self, statement: Import) -> str:
        if isinstance(statement, ast.ImportFrom):
            home = _home_of(statement, self._main.get("__package__") or "")
            statement = ast.ImportFrom(home, statement.names, 0)
        return ast.unparse(statement)


class _Sink:
    """Discards a pickle, and ends one that grows too long."""

    def __init__(self, room: int = sys.maxsize) -> None:
        self._room = room

    def write(self, data: bytes) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise OverflowError("it is too large")


def _script_of(main: dict[str, Any]) -> tuple[str, str]:
    """A notebook's text is every cell that it has run, which IPython keeps as `In`."""
    if file := main.get("__file__"):
        name, cells = os.path.basename(file), ["".join(linecache.getlines(file, main))]
    else:
        name, cells = "notebook.py", main["In"] if isinstance(main.get("In"), list) else []
    return name, "\n".join(filter(_parses, cells))


def _parses(text: str) -> bool:
    try:
        return bool(ast.parse(text).body)
    except (SyntaxError, ValueError, TypeError):
        return False


def _agree(imports: list[Import]) -> bool:
    """False for alternatives, such as an import and its fallback."""
    plain = all(isinstance(each, ast.Import) and not each.names[0].asname for each in imports)
    return plain or len(set(map(ast.unparse, imports))) == 1


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= 16 and all(map(_is_literal, value))
    finite = type(value) is float and abs(value) < float("inf")
    return finite or type(value) in (bool, int, str, type(None))


def _imports(text: str, package: str) -> Iterator[str]:
    """Also names that turn out to be no module, since `from a import b` does not tell."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                home = _home_of(node, package)
                yield from (home, *(f"{home}.{alias.name}" for alias in node.names))


def _home_of(node: ast.ImportFrom, package: str) -> str:
    return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


def _file_of(name: str) -> str | None:
    """Imports nothing. A module that only `forward` imports may not have been loaded yet."""
    if name in sys.modules:
        file: str | None = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        return file
    parent = name.rpartition(".")[0]
    if not parent or parent in sys.modules:
        with contextlib.suppress(ImportError, ValueError, AttributeError):
            spec = importlib.util.find_spec(name)
            return spec.origin if spec else None
    return None
