"""Reads the user's modules as text, for a bundle or the pytest file to embed."""

import ast
import copy
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from badbatch.bundle.user_code.names import Import, imported_name
from badbatch.bundle.user_code.opened_files import opened_files
from badbatch.bundle.user_code.parsed_script import text_around
from badbatch.bundle.user_code.pickling import MAIN
from badbatch.contract.errors import BadInput
from badbatch.hooks.sites import is_users

_OPTIONALLY = 'with __import__("contextlib").suppress(ImportError):'  # `try` needs more lines
_CODING = re.compile(r"\A((?:.*\n)??[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")


@dataclass(frozen=True)
class SourceFile:
    """The text of one of the user's files."""

    file: str  # relative to the folder that it is imported from: "pkg/model.py"
    text: str

    @property
    def is_code(self) -> bool:
        return self.file.endswith(".py")


def imported_sources() -> list[SourceFile]:
    """Returns the user's modules that this process has imported, and the files they opened."""
    sources = (
        source_of(name, getattr(module, "__dict__", {}).get("__file__"))
        for name, module in sorted(sys.modules.copy().items())
        if name not in MAIN
    )
    opened = (SourceFile(x.file, x.text) for x in opened_files() if not x.why_it_stays)
    return [*filter(None, sources), *opened]


def write_sources(sources: Iterable[SourceFile], folder: Path) -> None:
    for source in sources:
        (folder / source.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / source.file).write_bytes(source.text.encode(errors="surrogateescape"))


def source_of(module: str, file: object) -> SourceFile | None:
    """Returns the module's source, or None unless it is a Python file of the user's own."""
    if not (isinstance(file, str) and file.endswith(".py") and is_users(file)):
        return None
    if not os.path.isfile(file):
        return None
    stem = module.replace(".", "/") + ("/__init__" if file.endswith("__init__.py") else "")
    return SourceFile(f"{stem}.py", without_badbatch(read_source(Path(file))))


def read_source(file: Path) -> str:
    """Returns a Python file's text. Its `coding` line is changed to UTF-8, in which it is saved."""
    try:
        return _as_utf8(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        message = f"{file.name} is not valid Python here: {error}."
        raise BadInput("bad_code", message, "Fix that file, or leave it out.") from error


@functools.cache  # a job asks for each of a project's files several times, and parsing is slow
def _as_utf8(data: bytes) -> str:
    ast.parse(text := importlib.util.decode_source(data))
    return _CODING.sub(r"\1utf-8", text)


@functools.cache
def without_badbatch(text: str) -> str:
    """Takes out what the code does with badbatch as it is imported. Lines keep their numbers.

    Decorators and top-level calls are blanked, and so is an import that only they needed. Any other
    use stays as written, with an import that may fail: only code that runs then needs badbatch.
    """
    if "badbatch" not in text:
        return text
    tree, lines = ast.parse(text), text.split("\n")
    imports = {node: found for node in ast.walk(tree) if (found := _our_aliases(node))}
    ours = {imported_name(alias) for aliases in imports.values() for alias in aliases}

    def is_ours(node: ast.expr) -> bool:
        while isinstance(node, ast.Call | ast.Attribute):
            node = node.func if isinstance(node, ast.Call) else node.value
        return isinstance(node, ast.Name) and node.id in ours

    calls = [node for node in tree.body if isinstance(node, ast.Expr) and is_ours(node.value)]
    decorators = [x for node in ast.walk(tree) for x in getattr(node, "decorator_list", ())]
    decorators = list(filter(is_ours, decorators))
    gone = {part for node in (*calls, *decorators) for part in ast.walk(node)}
    used = {"*", *(x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and x not in gone)}

    replacements: dict[ast.stmt, str] = dict.fromkeys(calls, "")
    for node, aliases in imports.items():
        assert isinstance(node, Import)
        others = copy.copy(node)
        others.names = [alias for alias in node.names if alias not in aliases]
        plain = [ast.unparse(others)] if others.names else []
        if used.isdisjoint(map(imported_name, aliases)):
            replacements[node] = "".join(plain)
        elif node in tree.body and not node.col_offset and ";" not in lines[node.lineno - 1]:
            node.names = aliases
            replacements[node] = f"{_OPTIONALLY} {'; '.join([*plain, ast.unparse(node)])}"
    # From the end, so that the columns of an earlier statement on the same line stay right.
    for node in sorted(replacements, key=lambda x: (x.lineno, x.col_offset), reverse=True):
        _replace(lines, node, replacements[node])
    for decorator in decorators:
        for number in range(decorator.lineno - 1, decorator.end_lineno):
            lines[number] = ""
    return "\n".join(lines)


def _our_aliases(node: ast.AST) -> list[ast.alias]:
    """Returns what the node imports of badbatch, if it is an import."""
    if not isinstance(node, Import) or (isinstance(node, ast.ImportFrom) and node.level):
        return []
    home = getattr(node, "module", None)
    return [x for x in node.names if (home or x.name).partition(".")[0] == "badbatch"]


def _replace(lines: list[str], node: ast.stmt, statement: str) -> None:
    first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
    before, after = text_around(node, lines)
    if before or ";" in after:
        statement = statement or "pass"
    lines[first : last + 1] = [before + statement + after, *[""] * (last - first)]
