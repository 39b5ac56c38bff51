"""Takes a script apart, so that some of its definitions can run without the rest."""

import ast
import copy
import symtable
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom
Piece = tuple[int, str]  # source, and the line where it belongs
When = Literal["defined", "built", "called"]  # "built" is in an `__init__`

_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")


class Outline:
    def __init__(self, text: str) -> None:
        self.tree, self._lines = ast.parse(text), text.split("\n")
        self.bindings: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in statements(self.tree):
            for name in dict.fromkeys(bound_by(statement)):
                self.bindings[name].append(statement)

    def piece(self, statement: ast.stmt) -> Piece:
        """The statement as it was written, moved to the margin."""
        first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        lines = self._lines[first - 1 : statement.end_lineno]
        lines[-1] = lines[-1].encode()[: statement.end_col_offset].decode()
        margin = lines[0][: statement.col_offset]
        if margin.strip():  # it follows a `;` or a `:`
            return first, ast.unparse(statement)
        return first, "\n".join(line.removeprefix(margin) for line in lines)

    def futures(self) -> list[Piece]:
        nodes = (each for each in self.tree.body if isinstance(each, ast.ImportFrom))
        return [self.piece(each) for each in nodes if each.module == "__future__"]


def statements(node: ast.AST) -> Iterator[ast.stmt]:
    """All that run in the scope of `node`, however deep in its blocks."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, Definition | ast.expr):
            yield from statements(child)


def bound_by(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, Definition):
        yield statement.name
    elif isinstance(statement, Import):
        yield from map(_bound_name, statement.names)
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        names = (node for each in targets for node in ast.walk(each) if isinstance(node, ast.Name))
        yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def import_of(name: str, statement: Import) -> Import:
    """The part of `statement` that binds `name`."""
    part = copy.copy(statement)
    part.names = [alias for alias in statement.names if _bound_name(alias) == name]
    return part


def globals_of(statement: ast.stmt) -> Iterator[tuple[str, When]]:
    """The globals that a statement reads, and when it does."""

    def read(table: symtable.SymbolTable, when: When) -> Iterator[tuple[str, When]]:
        for symbol in table.get_symbols():
            if symbol.is_global() and (symbol.is_referenced() or symbol.is_declared_global()):
                yield symbol.get_name(), when
        for inner in table.get_children():
            runs_later = inner.get_type() == "function" and inner.get_name() not in _COMPREHENSIONS
            later: When = "built" if inner.get_name() == "__init__" else "called"
            yield from read(inner, later if runs_later and when == "defined" else when)

    return read(symtable.symtable(ast.unparse(statement), "script", "exec"), "defined")


def laid_out(pieces: Iterable[Piece]) -> str:
    """Each piece on its own line number, so that tracebacks agree with the user's file."""
    lines: list[str] = []
    previous = 0
    for first, text in sorted(dict.fromkeys(pieces), key=lambda piece: piece[0]):
        if first == previous:
            lines[-1] += f"; {text}"
        else:
            lines += [""] * (first - 1 - len(lines)) + text.split("\n")
        previous = first
    return "\n".join(lines) + "\n"


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
