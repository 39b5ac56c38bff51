"""Rewrites a script so that an excerpt can be cut from it. Every line keeps its number."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from badbatch.bundle.user_code.parsed_script import text_around

MAX_DEPTH = 3  # `self.trainer.model`


def returning_loss(source: str, line: int) -> str:
    """Turns `loss.backward()` or `accelerator.backward(loss)` at `line` into `return (loss)`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(owner, "backward" | "manual_backward"), args)):
                last = node.end_lineno or node.lineno
                if node.lineno <= line <= last:
                    lines = source.split("\n")
                    start, _ = text_around(node, lines)
                    loss = ast.unparse(args[0] if args else owner)
                    blanks = "\n" * (last - node.lineno)
                    lines[node.lineno - 1 : last] = [f"{start}return ({loss}{blanks})"]
                    return "\n".join(lines)
    return source


def with_attributes_as_names(
    source: str, values: Mapping[str, Any], parts_of: Callable[[str, Any], Mapping[str, Any]]
) -> tuple[str, dict[str, Any]]:
    """Turns `self.model` into `self_model`, and adds its value, for each part of `parts_of`."""
    named = dict(values)
    for _ in range(MAX_DEPTH):
        lines, added = [bytearray(line, "utf-8") for line in source.split("\n")], {}
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Attribute(ast.Name(owner) as left, part) if owner in named:
                    parts, name = parts_of(owner, named[owner]), f"{owner}_{part}"
                    text, dot = lines[left.lineno - 1], left.end_col_offset or 0
                    is_adjacent = text[dot:].startswith(f".{part}".encode())
                    if part in parts and is_adjacent and name not in named:
                        text[dot], added[name] = ord("_"), parts[part]
        if not added:
            break
        source, named = b"\n".join(lines).decode(), named | added
    return source, named
