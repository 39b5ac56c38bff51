"""Parses a script into its top-level statements, with the names that each one binds and reads."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from badbatch.bundle.user_code.names import (
    Definition,
    Import,
    ReadTime,
    binds,
    imported_name,
    reads_with_times,
)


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
            for name in dict.fromkeys(binds(node)):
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
            kept = set(_lines_within_strings(node))
            numbered = enumerate(lines, first)
            text = "\n".join(x if at in kept else x.removeprefix(indent) for at, x in numbered)
        return Statement(first, text, reads_with_times(node))

    def future_imports(self) -> list[Statement]:
        nodes = (each for each in self.tree.body if isinstance(each, ast.ImportFrom))
        return [self.statement(each) for each in nodes if each.module == "__future__"]


def _lines_within_strings(node: ast.stmt) -> Iterator[int]:
    """Yields the lines whose indentation may be part of a value. That of a docstring is not."""
    docstrings = {each.value for each in ast.walk(node) if isinstance(each, ast.Expr)}
    for each in ast.walk(node):
        if isinstance(each, ast.Constant | ast.JoinedStr) and each not in docstrings:
            yield from range(each.lineno + 1, (each.end_lineno or 0) + 1)


def statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """Yields the statements in the scope of `node`, including those in its `if`s and loops."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, Definition | ast.expr):
            yield from statements_in(child)


def text_around(node: ast.stmt | ast.expr, lines: list[str]) -> tuple[str, str]:
    """Returns what precedes the node on its first line, and what follows it on its last."""
    first, last = lines[node.lineno - 1], lines[(node.end_lineno or node.lineno) - 1]
    # The tree counts columns in bytes.
    return first.encode()[: node.col_offset].decode(), last.encode()[node.end_col_offset :].decode()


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
