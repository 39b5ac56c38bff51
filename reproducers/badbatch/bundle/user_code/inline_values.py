"""Writes and reads the values that stand in a script's source, as literals or inline pickles."""

import ast
import contextlib
import io
import pickle
from collections.abc import Mapping
from typing import Any

from badbatch.bundle.literals import literal
from badbatch.bundle.user_code.parsed_script import ParsedScript, text_around
from badbatch.bundle.user_code.pickling import Pickler

MAX_LITERAL_ITEMS = 16


def is_literal(value: Any) -> bool:
    """Returns whether the value is short, and its literal needs no import."""
    if type(value) in (tuple, list):
        return len(value) <= MAX_LITERAL_ITEMS and all(map(is_literal, value))
    finite = type(value) is float and abs(value) < float("inf")
    return finite or type(value) in (bool, int, str, type(None))


def inline_pickle(pickled: bytes) -> str:
    """Returns an expression that unpickles these bytes, and needs no import statement."""
    return f"__import__('pickle').loads({pickled!r})"


def inline_values(text: str) -> dict[str, Any]:
    """Returns the globals that a script sets once, to a literal or an inline pickle."""
    values = {}
    for name, node in _assignments(ParsedScript(text)).items():
        # Any other expression is code. An inline pickle may not open here, and is then left alone.
        with contextlib.suppress(Exception):
            match node:
                case ast.Call(args=[ast.Constant(bytes(pickled))]):
                    if ast.unparse(node) == ast.unparse(ast.parse(inline_pickle(pickled))):
                        values[name] = pickle.loads(pickled)
                case _:
                    values[name] = ast.literal_eval(node)
    return values


def with_inline_values(text: str, values: Mapping[str, Any]) -> str:
    """Returns the script with new values for some of its `inline_values`, on the same lines."""
    nodes, lines = _assignments(ParsedScript(text)), text.split("\n")
    # From the end, so that the columns of an earlier assignment on the same line stay right.
    for name in sorted(values, key=lambda n: (nodes[n].lineno, nodes[n].col_offset), reverse=True):
        node = nodes[name]
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        source = _expression_for(values[name])
        if last > first:
            source = "(" + source + "\n" * (last - first) + ")"
        before, after = text_around(node, lines)
        lines[first : last + 1] = (before + source + after).split("\n")
    return "\n".join(lines)


def read_by_definitions(text: str) -> set[str]:
    """Returns the expressions that a script reads as it runs, such as `config.width`.

    A default argument or a class attribute reads its value then. What only the body of a function
    reads is not included, unless the script calls that function as it runs.
    """
    script, found, called = ParsedScript(text), set[str](), set[str]()

    def visit(node: ast.AST, enters_functions: bool) -> None:
        match node:
            case ast.Name(ctx=ast.Store()):
                return
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.Expr():
                # It may modify a value, as `sizes["a"] = 1` does, so all of that value counts.
                found.update(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        if _is_path(node):
            found.add(ast.unparse(node))
            return
        calls = [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", ())
        names = {each.id for call in calls for each in ast.walk(call) if isinstance(each, ast.Name)}
        for name in names - called:
            called.add(name)
            for binding in script.bindings[name]:
                visit(binding, True)
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for child in ast.iter_child_nodes(node):
            if enters_functions or not (is_function and isinstance(child, ast.stmt)):
                visit(child, enters_functions)

    visit(script.tree, False)
    return found


def _assignments(script: ParsedScript) -> dict[str, ast.expr]:
    """Returns the right side of each top-level `name = ...` that alone binds its name."""
    found = {}
    for node in script.tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=value):
                if value and script.bindings[name] == [node]:
                    found[name] = value
    return found


def _expression_for(value: Any) -> str:
    if is_literal(value):
        return literal(value)
    Pickler(stream := io.BytesIO(), protocol=4).dump(value)
    return inline_pickle(stream.getvalue())


def _is_path(node: ast.AST) -> bool:
    """Returns whether the expression is a name, with any attributes and constant subscripts."""
    match node:
        case ast.Attribute(inner) | ast.Subscript(inner, ast.Constant()):
            return _is_path(inner)
    return isinstance(node, ast.Name)
