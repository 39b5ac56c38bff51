"""Tells which names a statement reads, binds and changes, from its text alone."""

import ast
import functools
import symtable
from collections.abc import Iterator
from typing import Literal

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom
Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign

ReadTime = Literal["definition", "init", "call"]
"""When a statement reads a name: as it runs, inside an `__init__`, or inside another function."""

_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")


@functools.lru_cache(maxsize=4096)
def reads_with_times(node: ast.stmt | ast.expr) -> tuple[tuple[str, ReadTime], ...]:
    """Returns the names that it takes from the scope that it stands in."""

    def within(table: symtable.SymbolTable, when: ReadTime) -> Iterator[tuple[str, ReadTime]]:
        for symbol in table.get_symbols():
            if symbol.is_global() and (symbol.is_referenced() or symbol.is_declared_global()):
                yield symbol.get_name(), when
        for inner in table.get_children():
            runs_later = inner.get_type() == "function" and inner.get_name() not in _COMPREHENSIONS
            later: ReadTime = "init" if inner.get_name() == "__init__" else "call"
            yield from within(inner, later if runs_later and when == "definition" else when)

    if isinstance(node, Import | ast.Nonlocal):
        return ()
    found = [*within(symtable.symtable(ast.unparse(node), "script", "exec"), "definition")]
    updated = binds(node) if isinstance(node, ast.AugAssign) else ()
    return (*found, *((name, "definition") for name in updated))


def reads(node: ast.stmt | ast.expr) -> set[str]:
    return {name for name, _ in reads_with_times(node)}


def binds(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, Import):
        yield from map(imported_name, node.names)
    elif isinstance(node, Assignment):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from stored_in(target)


def stored_in(node: ast.AST) -> Iterator[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return (name.id for name in names if isinstance(name.ctx, ast.Store))


def changes(node: ast.stmt) -> Iterator[ast.expr]:
    """Yields what a simple statement may change in place: `x` for `x[0] = 1` or `x.clamp_(0)`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner))):
            yield owner
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
            parts = (x for x in ast.walk(node) if isinstance(x, ast.Subscript | ast.Attribute))
            yield from (part.value for part in parts if isinstance(part.ctx, ast.Store))


def root_name(node: ast.expr) -> str | None:
    """Returns `model` for `model.layers[0].weight`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
