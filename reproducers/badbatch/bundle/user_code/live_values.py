"""Saves the values that a running script's globals have now, and its definitions as source.

This gives the slicer its recipes in `badbatch.save`. No assignment is run again in the replay,
since what computed a value may be the training itself.
"""

import ast
import inspect
import io
import linecache
import logging
import os
import sys
import types
from typing import IO, Any

import torch

from badbatch.bundle.user_code.inline_values import inline_pickle, is_literal
from badbatch.bundle.user_code.names import Definition, Import, ReadTime
from badbatch.bundle.user_code.needed_modules import absolute_module
from badbatch.bundle.user_code.parsed_script import ParsedScript, Statement, import_of
from badbatch.bundle.user_code.pickling import MAIN, code_named_by_pickle, name_in_main
from badbatch.bundle.user_code.slicer import Recipe
from badbatch.bundle.user_code.sources import without_badbatch
from badbatch.secrets.literals import masked_source, secrets_in_source
from badbatch.secrets.patterns import process_secrets

logger = logging.getLogger(__name__)

# Unpickling calls no `__init__`. A global that only an `__init__` reads is often the data set,
# so it is saved only if it is small enough to be a setting.
MAX_SETTING_BYTES = 1 << 16


class LiveValues:
    """Gives a name its value from the running `__main__`, and collects what that takes."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}  # values to store under the bundle's `globals`
        self.notes: list[str] = []
        self.modules: set[str] = set()  # those that the pickled values come from
        self.has_bytecode = False
        self._main = vars(sys.modules["__main__"])
        self.file, text = _running_script(self._main)
        logger.debug("Took %s for the script, since it runs as `__main__`", self.file)
        self.script = ParsedScript(without_badbatch(text))
        self.secrets = process_secrets() | secrets_in_source(text)

    def has_source(self, name: str) -> bool:
        """Returns whether the script's text defines the class or function of this name."""
        return self._definition(name) is not None

    def names_needed_by(
        self, value: Any, stream: IO[bytes] | None = None, limit: int | None = None
    ) -> list[str]:
        """Returns the script's definitions that the value's pickle names, and notes its modules.

        Raises if the value cannot be pickled, or if its pickle is longer than `limit` bytes.
        """
        code = code_named_by_pickle(value, self.has_source, stream, limit)
        self.has_bytecode |= any(each is types.CodeType for each in code)
        self.modules |= {x.__name__ if inspect.ismodule(x) else x.__module__ or "" for x in code}
        return [name for name in map(name_in_main, code) if name and self.has_source(name)]

    def recipe_for(self, name: str, when: ReadTime) -> Recipe:
        if name not in self._main:
            return Recipe()
        if definition := self._definition(name):
            return Recipe([self.script.statement(definition)])
        bindings = self.script.bindings.get(name, [])
        imports = [import_of(name, each) for each in bindings if isinstance(each, Import)]
        if imports and len(imports) == len(bindings) and _can_all_run(imports):
            return Recipe([self._absolute_import(each) for each in imports])
        if name.startswith("__"):
            return Recipe()
        bindings = bindings or self.script.bindings.get("*", [])
        try:
            return self._current_value(name, when, bindings[0].lineno if bindings else 0)
        except Exception as error:
            logger.debug("Left out the global `%s`, which is read at %s: %r", name, when, error)
            if when != "init":
                self.notes.append(f"The script's `{name}` could not be saved: {error}")
            return Recipe()

    def _current_value(self, name: str, when: ReadTime, line: int) -> Recipe:
        """Writes the value into the script if it is a literal or a definition reads it.

        The script runs before the bundle is unpickled, so `globals` would come too late for those.
        """
        value = self._main[name]
        # The script's text is masked. In the pickle, a secret still serves the replay.
        if line and is_literal(value) and (when == "definition" or not self._is_secret(name)):
            return Recipe([Statement(line, f"{name} = {value!r}")])
        if when == "definition":
            needs = self.names_needed_by(value, stream := io.BytesIO())
            text = f"{name} = {inline_pickle(stream.getvalue())}"
            return Recipe([Statement(line or 1, text)], needs)
        limit = MAX_SETTING_BYTES if when == "init" else None
        if limit and torch.is_tensor(value) and value.nbytes > limit:  # spares a copy of it
            raise OverflowError(f"it is larger than {limit:,} bytes")
        needs = self.names_needed_by(value, limit=limit)
        self.globals[name] = value
        return Recipe(needs=needs)

    def _is_secret(self, name: str) -> bool:
        statement = f"{name} = {self._main[name]!r}"
        return masked_source(statement, self.secrets) != statement

    def _definition(self, name: str) -> ast.stmt | None:
        """Returns the statement that defined the live class or function.

        A notebook may define a name several times. The line numbers of the live code tell which
        definition it came from. Where they do not, the last is taken.
        """
        value = self._main.get(name)
        if not callable(value) or getattr(value, "__qualname__", None) != name:
            return None
        # An assignment defines a class too, where it calls `namedtuple` or the like.
        is_scripts_class = isinstance(value, type) and value.__module__ in MAIN
        kinds = Definition | ast.Assign if is_scripts_class else Definition
        found = [each for each in self.script.bindings[name] if isinstance(each, kinds)]
        parts = vars(value).values() if isinstance(value, type) else [inspect.unwrap(value)]
        codes = [each.__code__ for each in parts if inspect.isfunction(each)]
        lines = [c.co_firstlineno for c in codes if os.path.basename(c.co_filename) == self.file]
        found.sort(key=lambda each: any(each.lineno <= n <= (each.end_lineno or 0) for n in lines))
        return found[-1] if found else None

    def _absolute_import(self, node: Import) -> Statement:
        """Resolves a relative import, since the replay's `__main__` is in no package."""
        if isinstance(node, ast.Import):
            return Statement(node.lineno, ast.unparse(node))
        module = absolute_module(node, self._main.get("__package__") or "")
        return Statement(node.lineno, ast.unparse(ast.ImportFrom(module, node.names, 0)))


def _running_script(main: dict[str, Any]) -> tuple[str, str]:
    """Returns the file name and the text. A notebook's text is its cells, from IPython's `In`."""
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


def _can_all_run(imports: list[Import]) -> bool:
    """Returns False for imports of one name that are alternatives, such as one and its fallback."""
    plain = all(isinstance(each, ast.Import) and not each.names[0].asname for each in imports)
    return plain or len(set(map(ast.unparse, imports))) == 1
