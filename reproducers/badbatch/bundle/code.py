"""Makes the user's code importable, and finds the part of it that a bundle used."""

import ast
import importlib
import itertools
import os
import re
import sys
import tokenize
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from badbatch.errors import BadInput
from badbatch.sites import is_users


@dataclass(frozen=True)
class Source:
    """A module of the user's, as a reproducer embeds it."""

    file: str  # relative to the folder that it is imported from: "pkg/model.py"
    text: str


def install(paths: Iterable[str], scratch: Path) -> None:
    """Each path is a `.py` file, a folder or a zip. The working folder is searched last."""
    before = set(sys.path)
    for number, path in enumerate(map(Path, paths)):
        if not path.exists():
            raise BadInput("missing_file", f"There is no code at {path}.", "Check the path.")
        folder = scratch / f"code{number}"
        if path.is_dir():
            _add_folder(path)
        elif zipfile.is_zipfile(path):
            _unzip(path, folder)
            _add_folder(folder)
        elif path.suffix == ".py":
            # The file itself outranks an installed module of its name. Its neighbours do not.
            folder.mkdir()
            (folder / path.name).write_bytes(path.read_bytes())
            sys.path.insert(0, str(folder))
            sys.path.append(str(path.parent))
        else:
            raise BadInput(
                "bad_code",
                f"{path.name} is not a Python file, a folder or a whole zip.",
                "Give the .py file that defines the model's class, or its project's folder.",
            )
    sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    for folder in list(itertools.takewhile(lambda entry: entry not in before, sys.path)):
        _import_adapters(Path(folder))


def imported_sources() -> list[Source]:
    """The user's modules that this process has imported, and no other file of theirs."""
    sources = []
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and is_users(file)
            and os.path.isfile(file)
        ):
            stem = name.replace(".", "/") + ("/__init__" if file.endswith("__init__.py") else "")
            with tokenize.open(file) as stream:
                sources.append(Source(f"{stem}.py", without_badbatch(stream.read())))
    return sources


def without_badbatch(text: str) -> str:
    """Blanks imports of badbatch, and top-level calls of it. Every other line keeps its number."""
    if "badbatch" not in text:
        return text
    tree, lines, ours = ast.parse(text), text.split("\n"), set[str]()

    def blank(node: ast.stmt) -> None:
        first, last = node.lineno - 1, node.end_lineno or node.lineno
        indent = lines[first][: node.col_offset]
        lines[first:last] = [indent and f"{indent}pass", *[""] * (last - first - 1)]

    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            homes = (getattr(node, "module", None) or alias.name for alias in node.names)
            if all(home.partition(".")[0] == "badbatch" for home in homes):
                ours |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
                blank(node)
    for node in tree.body:
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        if isinstance(node, ast.Expr) and names & ours:
            blank(node)
    return "\n".join(lines)


def _import_adapters(folder: Path) -> None:
    """No pickle names a file that only registers an adapter, so nothing else would import it."""
    for file in sorted(folder.glob("*.py")):
        if re.search(rb"^(badbatch\.)?register_adapter\(", file.read_bytes(), re.MULTILINE):
            try:
                importlib.import_module(file.stem)
            except Exception as error:
                message = f"Importing {file.name} raised {type(error).__name__}: {error}"
                raise BadInput("bad_code", message, "Fix that file, or leave it out.") from error


def _add_folder(folder: Path) -> None:
    """Users give the project, or the package itself, or a zip with one folder at its top."""
    entries = [entry for entry in folder.iterdir() if entry.name != "__MACOSX"]
    roots = [folder, folder / "src"]
    if len(entries) == 1:
        roots += [entries[0], entries[0] / "src"]
    sys.path[:0] = [str(root) for root in roots if root.is_dir()]
    sys.path.append(str(folder.parent))


def _unzip(path: Path, folder: Path) -> None:
    folder.mkdir()
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, RuntimeError, NotImplementedError, OSError) as error:
        raise BadInput(
            "bad_code", f"{path.name} cannot be unpacked: {error}.", "Zip the folder again."
        ) from error
