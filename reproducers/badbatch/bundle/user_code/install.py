"""Puts the user's code on `sys.path`: what `--code` names, and what a bundle embeds."""

import ast
import atexit
import importlib.util
import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

from badbatch.bundle.user_code.data_files import SUFFIXES, files_under
from badbatch.bundle.user_code.sources import SourceFile, read_source, write_sources
from badbatch.bundle.user_code.zips import unzip, visible_entries
from badbatch.contract.errors import BadInput
from badbatch.hooks.sites import python_files

logger = logging.getLogger(__name__)

# The folder for a bundle's own modules. On `sys.path` it comes after the code given with `--code`
# and before all else. A spawned trial process inherits that path, and finds both by this name.
_EMBEDDED = "badbatch-embedded"
_REGISTERS = re.compile(rb"^@?(badbatch\.)?register_(adapter|rule)\(", re.MULTILINE)

REGISTERING: list[str] = []  # the modules that were imported for their adapters and rules


def make_importable(paths: Iterable[str], scratch: Path) -> None:
    """Puts each `.py` file, folder or zip on `sys.path`, and the working folder at its end."""
    before, working, data = set(sys.path), os.getcwd(), []
    sys.path.insert(0, str(scratch / _EMBEDDED))
    for number, path in enumerate(map(Path, paths)):
        if not path.exists():
            raise BadInput("missing_file", f"There is no code at {path}.", "Check the path.")
        folder = scratch / f"code{number}"
        if path.is_dir():
            _add_folder(path)
        elif zipfile.is_zipfile(path):
            unzip(path, folder)
            _add_folder(folder)
            _work_beside_data(_top_of(folder))
        elif path.suffix == ".py" or _is_python(path):
            # The file is found before an installed module of its name, and its neighbours after.
            folder.mkdir()
            (folder / f"{path.name.removesuffix('.py')}.py").write_bytes(path.read_bytes())
            sys.path.insert(0, str(folder))
            sys.path.append(str(path.parent))
            sys.meta_path.insert(0, _AtHome(path))
        elif path.suffix in SUFFIXES:
            data.append(path)
        else:
            raise BadInput(
                "bad_code",
                f"{path.name} is not a Python file, a folder or an intact zip.",
                "Give the .py file that defines the model's class, or its project's folder.",
            )
    if data:
        _put_beside_code(data, scratch)
    sys.path.append(working)
    importlib.invalidate_caches()
    for root in list(itertools.takewhile(lambda entry: entry not in before, sys.path)):
        _import_registering(Path(root))


def make_embedded_importable(sources: Iterable[SourceFile]) -> None:
    """Makes a bundle's own modules importable, after any that were given with `--code`."""
    if not any(Path(each).name == _EMBEDDED for each in sys.path):
        keep_at_home(())
    folder = next(Path(each) for each in sys.path if Path(each).name == _EMBEDDED)
    write_sources(sources, folder)
    _work_beside_data(folder)
    sys.path_importer_cache.pop(str(folder), None)  # an import may have cached it as missing
    importlib.invalidate_caches()


def keep_at_home(roots: Iterable[str]) -> None:
    """Puts these folders on `sys.path`, ahead of the copies of modules that a bundle embeds."""
    folder = Path(tempfile.mkdtemp(), _EMBEDDED)
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    sys.path[:0] = [*roots, str(folder)]


def find_files_at_home(paths: Iterable[str]) -> None:
    """Has a spawned process import `--code` files from where they lie, as its parent does."""
    sys.meta_path[:0] = [_AtHome(path) for path in map(Path, paths) if path.is_file()]


@dataclass(frozen=True)
class _AtHome:
    """Imports a file from where it lies, so that it finds the files beside its `__file__`."""

    file: Path

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_ours = self.file.name == f"{name}.py"
        return importlib.util.spec_from_file_location(name, self.file) if is_ours else None


def possible_scripts(paths: Iterable[str]) -> list[Path]:
    """Returns the files that may be the script: those given by name, or else all given code."""
    names = [Path(each).name for each in sys.path]
    roots = map(Path, sys.path[: names.index(_EMBEDDED)] if _EMBEDDED in names else ())
    files = dict.fromkeys(file for root in roots for file in python_files(root))
    single = {Path(each).name.removesuffix(".py") for each in paths if Path(each).is_file()}
    return list({file.name: file for file in files if file.stem in single}.values() or files)


def _is_python(path: Path) -> bool:
    """Returns whether the file parses and defines something. A script need not end in `.py`."""
    try:
        tree = ast.parse(read_source(path))
    except BadInput:
        return False
    return any(isinstance(node, ast.ClassDef | ast.FunctionDef) for node in ast.walk(tree))


def _import_registering(folder: Path) -> None:
    """Imports the files that register an adapter or a rule, since no pickle would import them."""
    for file in sorted(folder.glob("*.py")):
        if _REGISTERS.search(file.read_bytes()):
            logger.debug("Importing %s, since it registers something", file)
            REGISTERING.append(file.stem)
            try:
                importlib.import_module(file.stem)
            except Exception as error:
                message = f"Importing {file.name} raised {type(error).__name__}: {error}"
                raise BadInput("bad_code", message, "Fix that file, or leave it out.") from error


def _put_beside_code(files: list[Path], scratch: Path) -> None:
    """Copies files that the code opens to each folder of ours that holds some of that code."""
    (scratch / _EMBEDDED).mkdir(exist_ok=True)
    for folder in [*map(_top_of, scratch.glob("code*")), scratch / _EMBEDDED]:
        for file in files:
            shutil.copyfile(file, folder / file.name)
    _work_beside_data(scratch / _EMBEDDED)


def _work_beside_data(folder: Path) -> None:
    """Moves to code that came with data files, which it may open by a relative path.

    It stays where the working folder has any of them, as the user's own project does.
    """
    names = [each.relative_to(folder) for each in files_under(folder) if each.name[0] != "."]
    if names and not any(map(Path.exists, names)):
        os.chdir(folder)


def _top_of(folder: Path) -> Path:
    entries = visible_entries(folder)
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _add_folder(folder: Path) -> None:
    """Puts a folder on `sys.path`. It may be a project, a package, or hold one project folder."""
    entries = visible_entries(folder)
    roots = [folder, folder / "src"]
    if len(entries) == 1:
        roots += [entries[0], entries[0] / "src"]
    sys.path[:0] = [str(root) for root in roots if root.is_dir()]
    sys.path.append(str(folder.parent))
