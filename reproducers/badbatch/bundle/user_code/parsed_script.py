"""Parses a script into its top-level statements, with the names that each one binds and reads."""

import ast
import copy
import symtable
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom

ReadTime = Literal["definition", "init", "call"]
"""When a statement reads a global: as it runs, inside an `__init__`, or inside another function."""

_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")


@dataclass(frozen=True, order=True)
class Statement:
    """The source of one top-level statement, without indentation."""

    line: int  # where it starts in the user's file
    text: str
    reads: tuple[tuple[str, ReadTime], ...] = field(default=(), compare=False)


class ParsedScript:
    """A script's syntax tree, and the statements that bind each global name."""

    def __init__(self, text: str) -> None:
        self.tree, self._lines = ast.parse(text), text.split("\n")
        self.bindings: dict[str, list[ast.stmt]] = defaultdict(list)
        for node in statements_in(self.tree):
            for name in dict.fromkeys(names_bound_by(node)):
                self.bindings[name].append(node)

    def statement(self, node: ast.stmt) -> Statement:
        """Returns the node's source as the user wrote it, with the globals that it reads."""
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        lines = self._lines[first - 1 : node.end_lineno]
        lines[-1] = lines[-1].encode()[: node.end_col_offset].decode()
        indent = lines[0][: node.col_offset]
        if indent.strip():  # it follows a `;` or a `:`
            text = ast.unparse(node)
        else:
            text = "\n".join(line.removeprefix(indent) for line in lines)
        return Statement(first, text, tuple(_globals_read_by(node)))

    def future_imports(self) -> list[Statement]:
        nodes = (each for each in self.tree.body if isinstance(each, ast.ImportFrom))
        return [self.statement(each) for each in nodes if each.module == "__future__"]


def statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """Yields the statements in the scope of `node`, including those in its `if`s and loops."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, Definition | ast.expr):
            yield from statements_in(child)


def names_bound_by(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, Import):
        yield from map(imported_name, node.names)
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (name for each in targets for name in ast.walk(each) if isinstance(name, ast.Name))
        yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def import_of(name: str, node: Import) -> Import:
    """Returns the import statement without the other names that it imports."""
    part = copy.copy(node)
    part.names = [alias for alias in node.names if imported_name(alias) == name]
    return part


def script_text(statements: Iterable[Statement]) -> str:
    """Joins statements into a script. Each keeps its line number, so tracebacks match the file."""
    lines: list[str] = []
    previous = 0
    for each in sorted(dict.fromkeys(statements), key=lambda each: each.line):
        if each.line == previous:
            lines[-1] += f"; {each.text}"
        else:
            lines += [""] * (each.line - 1 - len(lines)) + each.text.split("\n")
        previous = each.line
    return "\n".join(lines) + "\n"


def _globals_read_by(node: ast.stmt) -> Iterator[tuple[str, ReadTime]]:
    def reads(table: symtable.SymbolTable, when: ReadTime) -> Iterator[tuple[str, ReadTime]]:
        for symbol in table.get_symbols():
            if symbol.is_global() and (symbol.is_referenced() or symbol.is_declared_global()):
                yield symbol.get_name(), when
        for inner in table.get_children():
            runs_later = inner.get_type() == "function" and inner.get_name() not in _COMPREHENSIONS
            later: ReadTime = "init" if inner.get_name() == "__init__" else "call"
            yield from reads(inner, later if runs_later and when == "definition" else when)

    if not isinstance(node, Import):
        yield from reads(symtable.symtable(ast.unparse(node), "script", "exec"), "definition")


def imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
