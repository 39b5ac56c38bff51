"""Finds the user's modules that a pickle needs, by following their imports."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator

from badbatch.bundle.user_code.pickling import MAIN
from badbatch.bundle.user_code.sources import SourceFile, source_of


def needed_modules(
    names: Iterable[str], script: SourceFile | None
) -> tuple[list[SourceFile], set[str]]:
    """Returns the source of the user's modules, and the names of the installed ones.

    It starts from `names` and the script's imports, and follows the imports of the user's modules.
    """
    pending = [*names, *(_imported_modules(script.text, "") if script else ())]
    sources, seen = {}, {"", *MAIN}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        if source := source_of(name, _file_of(name)):
            sources[name] = source
            package = os.path.dirname(source.file).replace("/", ".")
            pending += _imported_modules(source.text, package)
    return [sources[name] for name in sorted(sources)], seen - sources.keys() - {"", *MAIN}


def absolute_module(node: ast.ImportFrom, package: str) -> str:
    """Returns the full name of the module that a `from` import in `package` refers to."""
    return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


def _imported_modules(text: str, package: str) -> Iterator[str]:
    """Yields each name that may be a module. For `from a import b`, that is `a` and `a.b`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = absolute_module(node, package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _file_of(name: str) -> str | None:
    """Returns a module's file without importing it. One that `forward` imports may be unloaded."""
    if name in sys.modules:
        file: str | None = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        return file
    parent = name.rpartition(".")[0]
    if not parent or parent in sys.modules:
        with contextlib.suppress(ImportError, ValueError, AttributeError):
            spec = importlib.util.find_spec(name)
            return spec.origin if spec else None
    return None
