"""Picks the functions of ours that the file must carry, and the imports that it needs."""

import ast
import functools
import re
import sys
from pathlib import Path

from badbatch.bundle.user_code.names import reads

# Read as text: importing the helpers would import pytest.
_SUPPORT = (
    "output/pytest_file/helpers.py",
    "bundle/step/runtime.py",
    "bundle/packing.py",
    "hooks/redirect.py",
)
_NAMES = {
    "collections.abc": ("Callable", "Iterable", "Iterator"),
    "pathlib": ("Path",),
    "typing": ("Any",),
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


def imports_for(code: list[str]) -> str:
    used = _names_in("\n".join(code))
    standard = [f"import {name}" for name in sorted(used & sys.stdlib_module_names)]
    standard += [
        f"from {module} import {', '.join(names)}"
        for module, offered in _NAMES.items()
        if (names := [name for name in offered if name in used])
    ]
    libraries = [f"import {name}" for name in ("pytest", "torch") if name in used]
    if "F" in used:
        libraries.append("import torch.nn.functional as F")
    return "\n\n".join("\n".join(group) for group in (standard, libraries) if group)
