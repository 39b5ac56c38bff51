"""Puts the user's code on `sys.path`: what `--code` names, and what a bundle embeds."""

import ast
import atexit
import importlib
import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from badbatch.errors import BadInput
from badbatch.sites import python_files
from badbatch.user_code.sources import Source, read_source
from badbatch.user_code.zips import unzip, visible_entries

logger = logging.getLogger(__name__)

# The folder for a bundle's own modules. On `sys.path` it comes after the code given with `--code`
# and before all else. A spawned trial process inherits that path, and finds both by this name.
_EMBEDDED = "badbatch-embedded"


def make_importable(paths: Iterable[str], scratch: Path) -> None:
    """Puts each `.py` file, folder or zip on `sys.path`, and the working folder at its end."""
    before = set(sys.path)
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
        elif path.suffix == ".py" or _is_python(path):
            # The file is found before an installed module of its name, and its neighbours after.
            folder.mkdir()
            (folder / f"{path.name.removesuffix('.py')}.py").write_bytes(path.read_bytes())
            sys.path.insert(0, str(folder))
            sys.path.append(str(path.parent))
        else:
            raise BadInput(
                "bad_code",
                f"{path.name} is not a Python file, a folder or an intact zip.",
                "Give the .py file that defines the model's class, or its project's folder.",
            )
    sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    for root in list(itertools.takewhile(lambda entry: entry not in before, sys.path)):
        _import_adapters(Path(root))


def make_embedded_importable(sources: Iterable[Source]) -> None:
    """Makes a bundle's own modules importable, after any that were given with `--code`."""
    folder = next((Path(each) for each in sys.path if Path(each).name == _EMBEDDED), None)
    if folder is None:
        folder = Path(tempfile.mkdtemp(), _EMBEDDED)
        atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
        sys.path.insert(0, str(folder))
    for source in sources:
        (folder / source.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / source.file).write_text(source.text, encoding="utf-8")
    sys.path_importer_cache.pop(str(folder), None)  # an import may have cached it as missing
    importlib.invalidate_caches()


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


def _import_adapters(folder: Path) -> None:
    """Imports the files that call `register_adapter`, since no pickle would import them."""
    for file in sorted(folder.glob("*.py")):
        if re.search(rb"^(badbatch\.)?register_adapter\(", file.read_bytes(), re.MULTILINE):
            logger.debug("Importing %s, since it registers an adapter", file)
            try:
                importlib.import_module(file.stem)
            except Exception as error:
                message = f"Importing {file.name} raised {type(error).__name__}: {error}"
                raise BadInput("bad_code", message, "Fix that file, or leave it out.") from error


def _add_folder(folder: Path) -> None:
    """Puts a folder on `sys.path`. It may be a project, a package, or hold one project folder."""
    entries = visible_entries(folder)
    roots = [folder, folder / "src"]
    if len(entries) == 1:
        roots += [entries[0], entries[0] / "src"]
    sys.path[:0] = [str(root) for root in roots if root.is_dir()]
    sys.path.append(str(folder.parent))
