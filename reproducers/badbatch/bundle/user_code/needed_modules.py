"""Finds the user's modules that a pickle needs, by following their imports."""

import ast
import contextlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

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
    built = _installed_with_binaries({_top(name) for name in sources}, seen)
    sources = {name: source for name, source in sources.items() if _top(name) not in built}
    return [sources[name] for name in sorted(sources)], seen - sources.keys() - {"", *MAIN}


def absolute_module(node: ast.ImportFrom, package: str) -> str:
    """Returns the full name of the module that a `from` import in `package` refers to."""
    return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


def _installed_with_binaries(packages: set[str], needed: set[str]) -> set[str]:
    """Returns those that need compiled code, and are installed as with `pip install -e` or `-t`.

    A copy of their source alone would not import, and would hide the installation that does.
    """
    files = (_file_of(name) or "" for name in needed if _top(name) in packages)
    binaries = [x for x in files if x.endswith(tuple(EXTENSION_SUFFIXES))]
    binaries += torch.ops.loaded_libraries
    inits = {name: Path(_file_of(name) or "") for name in packages}
    built = {
        name
        for name, init in inits.items()
        if init.stem == "__init__"
        and any(Path(x).resolve().is_relative_to(init.parent.resolve()) for x in binaries)
    }
    return built and built & importlib.metadata.packages_distributions().keys()


def _top(module: str) -> str:
    return module.partition(".")[0]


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
