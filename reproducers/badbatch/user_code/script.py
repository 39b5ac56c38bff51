"""Stands in for the script that saved a bundle, without running its training."""

import ast
import importlib.machinery
import linecache
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from badbatch.errors import BadInput
from badbatch.user_code.outline import (
    Definition,
    Import,
    Outline,
    Piece,
    bound_by,
    globals_of,
    import_of,
    laid_out,
    statements,
)
from badbatch.user_code.pickling import MAIN
from badbatch.user_code.sources import Source, read_source, without_badbatch

_PARSING = ("parse_args", "parse_known_args")
_TRAINING = ("backward", "fit", "step", "train")
_SETTING_UP = ("add_argument", "set_defaults", "update", "append", "extend", "add", "setdefault")


class Script:
    """Becomes this process's `__main__` on first use, and defines what is asked of it."""

    def __init__(self, candidates: Iterable[Path] = ()) -> None:
        self.source: Source | None = None  # all that has run
        self.notes: list[str] = []
        self._candidates = list(candidates)
        self._excerpts: dict[Path, _Excerpt] = {}
        self._module = types.ModuleType("__main__")
        # With this name in its spec, `multiprocessing` does not run the file in a new process.
        self._module.__spec__ = importlib.machinery.ModuleSpec("__main__", None)

    @property
    def scope(self) -> dict[str, object]:
        sys.modules.update(dict.fromkeys(MAIN, self._module))
        return vars(self._module)

    def run(self, source: Source) -> None:
        """For an excerpt that is ready, as `badbatch.save` embeds it."""
        self._remember(source)
        try:
            self._execute(source.file, source.text)
        except ImportError:
            raise
        except (Exception, SystemExit) as error:
            raise _unusable(source.file, error) from error

    def define(self, name: str, builds: bool = False) -> bool:
        """Runs the statements that `name` needs. False if none of the given files binds it."""
        if name in self.scope:
            return True
        if (file := self._file_with(name)) is None:
            return False
        excerpt = self._excerpts[file]
        self._candidates = [file]  # there was only one `__main__`
        excerpt.builds |= builds
        errors = []
        for piece in excerpt.new_pieces(name):
            try:
                self._execute(file.name, laid_out([*excerpt.outline.futures(), piece]))
            except (Exception, SystemExit) as error:
                # Only a method that the replay never calls may have needed it.
                errors.append(error)
                self.notes.append(f"{file.name}:{piece[0]} was left out, as it raised {error!r}.")
            else:
                excerpt.pieces.append(piece)
        self._remember(Source(file.name, laid_out(excerpt.pieces)))
        note = f"The options of {file.name} have their defaults in this replay."
        if excerpt.reads_options and note not in self.notes:
            self.notes.append(note)
        if errors and name not in self.scope:
            first = errors[0]
            raise first if isinstance(first, ImportError) else _unusable(file.name, first)
        return name in self.scope

    def _file_with(self, name: str) -> Path | None:
        for file in self._candidates:
            if file not in self._excerpts:
                try:
                    self._excerpts[file] = _Excerpt(without_badbatch(read_source(file)))
                except BadInput:
                    if len(self._candidates) == 1:  # among many, it is likely a bystander
                        raise
        bindings = {
            file: self._excerpts[file].outline.bindings[name]
            for file in self._candidates
            if file in self._excerpts
        }
        defining = [f for f, b in bindings.items() if any(isinstance(s, Definition) for s in b)]
        if len(defining) > 1:
            raise BadInput(
                "ambiguous_code",
                f"`__main__.{name}` is defined in {' and '.join(f.name for f in defining)}.",
                f"Give the script that saved the bundle first, as in `--code {defining[0].name}`.",
            )
        return next(iter(defining or (file for file in bindings if bindings[file])), None)

    def _remember(self, source: Source) -> None:
        self.source = source
        linecache.cache[source.file] = (0, None, source.text.splitlines(True), source.file)

    def _execute(self, file: str, text: str) -> None:
        self.scope["__file__"] = file
        exec(compile(text, file, "exec", dont_inherit=True), self.scope)


class _Excerpt:
    """The statements of a script that some names depend on. A loop is never among them."""

    def __init__(self, text: str) -> None:
        self.outline = Outline(text)
        self.pieces: list[Piece] = self.outline.futures()
        self.reads_options = False
        self.builds = False  # the replay calls a factory, and so each `__init__`
        self._statements = list(_setup(self.outline.tree.body))
        self._names: set[str] = set()

    def new_pieces(self, name: str) -> list[Piece]:
        return sorted(set(self._pieces_for(name)) - set(self.pieces))

    def _pieces_for(self, name: str) -> Iterator[Piece]:
        if name in self._names:
            return
        self._names.add(name)
        setting = (each for each in self._statements if name in _set_by(each))
        chosen = [s for s in setting if isinstance(s, Definition) or not self._trains(s, set())]
        if not chosen and not hasattr(sys.modules["builtins"], name):
            yield from self._pieces_for("*")
        for statement in chosen:
            if isinstance(statement, Import):
                yield statement.lineno, ast.unparse(import_of(name, statement))
                continue
            # Unpickling calls no `__init__`, and what one reads may be the whole data set.
            for read, when in globals_of(statement):
                if when != "built" or self.builds or self._is_cheap(read):
                    yield from self._pieces_for(read)
            yield self._with_default_options(statement)

    def _trains(self, statement: ast.stmt, seen: set[str]) -> bool:
        """Whether it may train, by itself or through the script's functions."""
        calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
        for called in calls:
            if isinstance(called, ast.Attribute) and called.attr in _TRAINING:
                return True
            if isinstance(called, ast.Name) and called.id not in seen:
                seen.add(called.id)
                bindings = self.outline.bindings[called.id]
                if any(self._trains(f, seen) for f in bindings if isinstance(f, ast.FunctionDef)):
                    return True
        return False

    def _is_cheap(self, name: str) -> bool:
        bindings = (each for each in self.outline.bindings[name] if isinstance(each, ast.Assign))
        nodes = (node for each in bindings for node in ast.walk(each))
        return not any(isinstance(node, ast.Call | ast.Attribute) for node in nodes)

    def _with_default_options(self, statement: ast.stmt) -> Piece:
        """The command line here is ours, and the script's own is not known."""
        line, text = self.outline.piece(statement)
        for method in _PARSING:
            self.reads_options |= f".{method}()" in text
            text = text.replace(f".{method}()", f".{method}([])")
        if any(
            _method_called(each) == "add_argument" for each in (statement, *statements(statement))
        ):
            text = text.replace("required=True", "required=False")
        return line, text


def _unusable(file: str, error: BaseException) -> BadInput:
    return BadInput(
        "bad_code",
        f"What the bundle needs from {file} raised {error!r}.",
        "Save with `badbatch.save`, which keeps the values that the script computed.",
    )


def _setup(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Statements that only prepare: those at the top, under the main guard, and in plain blocks."""
    for statement in body:
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            yield from _setup(statement.body)
        elif isinstance(statement, ast.If | ast.Try) and all(map(_prepares, statements(statement))):
            yield statement
        elif isinstance(statement, ast.If | ast.Try | ast.With):
            yield from (s for s in statements(statement) if isinstance(s, Definition | Import))
        elif _prepares(statement):
            yield statement


def _prepares(statement: ast.stmt) -> bool:
    plain = Definition | Import | ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Pass | ast.If
    return isinstance(statement, plain) or _method_called(statement) in _SETTING_UP


def _set_by(statement: ast.stmt) -> Iterator[str]:
    """The names that it binds, or whose values it fills in."""
    yield from bound_by(statement)
    if isinstance(statement, ast.If | ast.Try):
        yield from (name for each in statements(statement) for name in _set_by(each))
    filled = list(statement.targets) if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        filled = [statement.value.func]
    for each in filled:
        if isinstance(each, ast.Attribute | ast.Subscript) and isinstance(each.value, ast.Name):
            yield each.value.id


def _method_called(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr=method))):
            return method
    return None
