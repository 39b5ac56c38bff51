"""Finds the statements of a script that set a name without training, from its text alone.

This gives the slicer its recipes when a plain pickle is loaded with its script as `--code`.
"""

import ast
import builtins
import logging
from collections.abc import Iterator
from dataclasses import replace

from badbatch.bundle.user_code.names import Assignment, Definition, Import, ReadTime, binds, changes
from badbatch.bundle.user_code.parsed_script import (
    ParsedScript,
    Statement,
    import_of,
    statements_in,
)
from badbatch.bundle.user_code.slicer import Recipe

logger = logging.getLogger(__name__)

_PARSING_METHODS = ("parse_args", "parse_known_args")
_TRAINING_METHODS = ("backward", "fit", "step", "train")
_SETUP_METHODS = (
    *("add_argument", "set_defaults"),
    *("update", "append", "extend", "add", "setdefault"),
)


class SetupStatements:
    """Gives a name its value by running the statements that set it again. A loop is never run."""

    def __init__(self, script: ParsedScript) -> None:
        self.script = script
        self.reads_options = False  # whether a recipe parses the command line
        self._nodes = list(_setup_nodes(script.tree.body))

    def recipe_for(self, name: str, when: ReadTime) -> Recipe:
        if when == "init" and not self._is_cheap(name):
            logger.debug("Left out `%s` for an `__init__`: computing it may load data", name)
            return Recipe()
        statements = []
        for node in (node for node in self._nodes if name in _names_set_by(node)):
            if isinstance(node, Import):
                statements.append(Statement(node.lineno, ast.unparse(import_of(name, node))))
            elif isinstance(node, Definition) or not self._may_train(node, set()):
                statements.append(self._with_default_options(node))
            else:
                logger.debug("Left out line %d, which sets `%s`: it may train", node.lineno, name)
        if statements or hasattr(builtins, name):
            return Recipe(statements)
        return Recipe(needs=["*"])  # only a `from module import *` can still bind it

    def gap_in(self, name: str, seen: frozenset[str] = frozenset()) -> int | None:
        """Returns a line that the name's value depends on, and that does not run as written."""
        taken = [node for node in self._nodes if name in _names_set_by(node)]
        taken = [x for x in taken if isinstance(x, Definition) or not self._may_train(x, set())]
        running = {inner for node in taken for inner in (node, *statements_in(node))}
        for node in _statements_setting(name, self.script.tree):
            if node not in running or "required=True" in ast.unparse(node):
                return node.lineno
        assignments = (node for node in taken if not isinstance(node, Definition))
        reads = {read for node in assignments for read, _ in self.script.statement(node).reads}
        gaps = (self.gap_in(read, seen | {name}) for read in sorted(reads - seen - {name}))
        return next(filter(None, gaps), None)

    def _may_train(self, node: ast.stmt, seen: set[str]) -> bool:
        """Returns whether it calls a training method, itself or through the script's functions."""
        for called in (each.func for each in ast.walk(node) if isinstance(each, ast.Call)):
            if isinstance(called, ast.Attribute) and called.attr in _TRAINING_METHODS:
                return True
            if isinstance(called, ast.Name) and called.id not in seen:
                seen.add(called.id)
                bindings = self.script.bindings[called.id]
                functions = (each for each in bindings if isinstance(each, ast.FunctionDef))
                if any(self._may_train(each, seen) for each in functions):
                    return True
        return False

    def _is_cheap(self, name: str) -> bool:
        """Returns whether the name is assigned without any call or attribute access."""
        bindings = (each for each in self.script.bindings[name] if isinstance(each, ast.Assign))
        nodes = (node for each in bindings for node in ast.walk(each))
        return not any(isinstance(node, ast.Call | ast.Attribute) for node in nodes)

    def _with_default_options(self, node: ast.stmt) -> Statement:
        """Makes `argparse` use its defaults, since `sys.argv` holds badbatch's own arguments."""
        statement = self.script.statement(node)
        text = statement.text
        for method in _PARSING_METHODS:
            self.reads_options |= f".{method}()" in text
            text = text.replace(f".{method}()", f".{method}([])")
        if any(_method_called(each) == "add_argument" for each in (node, *statements_in(node))):
            text = text.replace("required=True", "required=False")
        return replace(statement, text=text)


def _setup_nodes(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the set-up statements at the top level and under `if __name__ == "__main__"`.

    An `if` or `try` that holds nothing else is taken whole. Any other block but a loop gives only
    its definitions and imports.
    """
    for node in body:
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            yield from _setup_nodes(node.body)
        elif isinstance(node, ast.If | ast.Try) and all(map(_is_setup, statements_in(node))):
            yield node
        elif isinstance(node, ast.If | ast.Try | ast.With):
            yield from (s for s in statements_in(node) if isinstance(s, Definition | Import))
        elif _is_setup(node):
            yield node


def _statements_setting(name: str, tree: ast.Module) -> Iterator[ast.stmt]:
    """Yields the simple statements that set a global: at any depth, or after `global name`."""
    functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    sharing = (
        function
        for function in functions
        if any(isinstance(x, ast.Global) and name in x.names for x in statements_in(function))
    )
    for node in (node for scope in (tree, *sharing) for node in statements_in(scope)):
        is_call = isinstance(node, ast.Expr)
        sets = _method_called(node) in _SETUP_METHODS if is_call else isinstance(node, Assignment)
        if sets and name in _names_set_by(node):
            yield node


def _is_setup(node: ast.stmt) -> bool:
    plain = Definition | Import | Assignment | ast.Pass | ast.If
    return isinstance(node, plain) or _method_called(node) in _SETUP_METHODS


def _names_set_by(node: ast.stmt) -> Iterator[str]:
    """Yields the names that it binds or modifies, as `config.width = 4` modifies `config`."""
    yield from binds(node)
    if isinstance(node, ast.If | ast.Try):
        yield from (name for each in statements_in(node) for name in _names_set_by(each))
    yield from (each.id for each in changes(node) if isinstance(each, ast.Name))


def _method_called(node: ast.stmt) -> str | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr=method))):
            return method
    return None
