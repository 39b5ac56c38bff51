"""Picks the functions of ours that the file must carry, and the imports that it needs."""

import ast
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from badbatch.bundle.user_code.names import binds, reads

# Read as text: importing the helpers would import pytest.
_SUPPORT = (
    "output/pytest_file/helpers.py",
    "bundle/step/runtime.py",
    "bundle/packing.py",
    "hooks/redirect.py",
)
_IMPORTS = {
    **{x: f"from collections.abc import {x}" for x in ("Callable", "Iterable", "Iterator")},
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "F": "import torch.nn.functional as F",
}


def _names_in(code: str) -> set[str]:
    return {name for statement in ast.parse(code).body for name in reads(statement)}


@functools.cache
def _definitions() -> dict[str, str]:
    found = {}
    for file in _SUPPORT:
        text = (Path(__file__).parents[2] / file).read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(each.lineno for each in (node, *node.decorator_list))
                source = "\n".join(text.splitlines()[first - 1 : node.end_lineno])
                found[node.name] = re.sub(r"  # (type|noqa): .*", "", source)
    return found


def support_for(code: str) -> list[str]:
    """Returns the source of each support function that `code` calls, directly or not."""
    definitions, needed, pending = _definitions(), set[str](), [code]
    while pending:
        names = _names_in(pending.pop()) & definitions.keys() - needed
        needed |= names
        pending += (definitions[name] for name in names)
    return [source for name, source in definitions.items() if name in needed]


def imports_for(code: list[str], given: Sequence[str] = ()) -> str:
    """Returns the imports in isort's order: those `given`, and those of what else `code` reads."""
    nodes = [*ast.parse("\n".join(given)).body, *ast.parse("\n".join(code)).body]
    free = _names_in("\n".join(code)) - {name for node in nodes for name in binds(node)}
    lines = [*given, *(f"import {x}" for x in free & {"pytest", "torch", *sys.stdlib_module_names})]
    lines += [line for name, line in _IMPORTS.items() if name in free]
    plain, named = set[str](), defaultdict[str, set[str]](set)
    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.ImportFrom):
            named[str(node.module)].update(map(ast.unparse, node.names))
        else:
            plain.add(ast.unparse(node))
    merged = (f"from {x} import {', '.join(sorted(names))}" for x, names in sorted(named.items()))
    groups = groupby(sorted([*sorted(plain), *merged], key=_group), _group)
    return "\n\n".join("\n".join(group) for _, group in groups)


def _group(line: str) -> int:
    package = line.split()[1].partition(".")[0]
    return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2
