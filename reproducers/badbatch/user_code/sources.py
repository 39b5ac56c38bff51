"""Reads the user's modules as text, for a bundle or the pytest file to embed."""

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from badbatch.errors import BadInput
from badbatch.sites import is_users
from badbatch.user_code.opened_files import OpenedFile, opened_files
from badbatch.user_code.pickling import MAIN

_CODING = re.compile(r"\A((?:.*\n)??[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")


@dataclass(frozen=True)
class Source:
    """The text of one of the user's files."""

    file: str  # relative to the folder that it is imported from: "pkg/model.py"
    text: str

    @property
    def is_code(self) -> bool:
        return self.file.endswith(".py")


def imported_sources() -> list[Source]:
    """Returns the user's modules that this process has imported, and the files they opened."""
    sources = (
        source_of(name, getattr(module, "__dict__", {}).get("__file__"))
        for name, module in sorted(sys.modules.copy().items())
        if name not in MAIN
    )
    return [*filter(None, sources), *travelling(opened_files())]


def travelling(opened: Iterable[OpenedFile]) -> list[Source]:
    return [Source(each.file, each.text) for each in opened if not each.why_it_stays]


def write_sources(sources: Iterable[Source], folder: Path) -> None:
    for source in sources:
        (folder / source.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / source.file).write_bytes(source.text.encode(errors="surrogateescape"))


def source_of(module: str, file: object) -> Source | None:
    """Returns the module's source, or None unless it is a Python file of the user's own."""
    if not (isinstance(file, str) and file.endswith(".py") and is_users(file)):
        return None
    if not os.path.isfile(file):
        return None
    stem = module.replace(".", "/") + ("/__init__" if file.endswith("__init__.py") else "")
    return Source(f"{stem}.py", without_badbatch(read_source(Path(file))))


def read_source(file: Path) -> str:
    """Returns a Python file's text. Its `coding` line is changed to UTF-8, in which it is saved."""
    data = file.read_bytes()
    try:
        try:
            text = importlib.util.decode_source(data)
        except (SyntaxError, UnicodeDecodeError):
            text = importlib.util.decode_source(data.decode("latin-1").encode())
        ast.parse(text)
    except (SyntaxError, ValueError) as error:
        message = f"{file.name} is not valid Python here: {error}."
        raise BadInput("bad_code", message, "Fix that file, or leave it out.") from error
    return _CODING.sub(r"\1utf-8", text)


def without_badbatch(text: str) -> str:
    """Blanks imports of badbatch, and its uses at import time. Other lines keep their numbers."""
    if "badbatch" not in text:
        return text
    tree, lines, ours = ast.parse(text), text.split("\n"), set[str]()

    def blank(node: ast.stmt, instead: str = "") -> None:
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before = lines[first].encode()[: node.col_offset].decode()
        after = lines[last].encode()[node.end_col_offset :].decode()
        if before or ";" in after:
            instead = instead or "pass"
        # Padded, so that a later statement on this line keeps its columns.
        width = (node.end_col_offset or 0) - node.col_offset if after and first == last else 0
        lines[first : last + 1] = [before + instead.ljust(width) + after, *[""] * (last - first)]

    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = getattr(node, "module", None)
            gone = [a for a in node.names if (home or a.name).partition(".")[0] == "badbatch"]
            if gone:
                ours |= {(alias.asname or alias.name).partition(".")[0] for alias in gone}
                node.names = [alias for alias in node.names if alias not in gone]
                blank(node, ast.unparse(node) if node.names else "")

    def is_ours(node: ast.AST) -> bool:
        return any(isinstance(each, ast.Name) and each.id in ours for each in ast.walk(node))

    for node in tree.body:
        if isinstance(node, ast.Expr) and is_ours(node):
            blank(node)
    for node in ast.walk(tree):
        for decorator in filter(is_ours, getattr(node, "decorator_list", ())):
            for number in range(decorator.lineno - 1, decorator.end_lineno):
                lines[number] = ""
    return "\n".join(lines)
