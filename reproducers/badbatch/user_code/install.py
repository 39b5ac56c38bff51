"""Makes the user's code importable."""

import ast
import atexit
import importlib
import importlib.util
import itertools
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from badbatch.errors import BadInput
from badbatch.sites import python_files
from badbatch.user_code.sources import Source, read_source

# Of one compressed file. A worker hands its BADBATCH_MAX_UNPACKED down as a plain number.
MAX_UNPACKED_BYTES = int(os.environ.get("BADBATCH_UNPACKED_BYTES", 16 << 30))
MAX_ZIP_ENTRIES = 50_000
_CHUNK_BYTES = 1 << 20

# On `sys.path` this folder follows the given code and precedes all else. A spawned trial process
# inherits that path, and with it the place of both.
_EMBEDDED = "badbatch-embedded"


def install(paths: Iterable[str], scratch: Path) -> None:
    """Each path is a `.py` file, a folder or a zip. The working folder is searched last."""
    before = set(sys.path)
    sys.path.insert(0, str(scratch / _EMBEDDED))
    for number, path in enumerate(map(Path, paths)):
        if not path.exists():
            raise BadInput("missing_file", f"There is no code at {path}.", "Check the path.")
        folder = scratch / f"code{number}"
        if path.is_dir():
            _add_folder(path)
        elif zipfile.is_zipfile(path):
            _unzip(path, folder)
            _add_folder(folder)
        elif path.suffix == ".py" or _is_python(path):
            # The file itself outranks an installed module of its name. Its neighbours do not.
            folder.mkdir()
            (folder / f"{path.name.removesuffix('.py')}.py").write_bytes(path.read_bytes())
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
    for root in list(itertools.takewhile(lambda entry: entry not in before, sys.path)):
        _import_adapters(Path(root))


def embed(sources: Iterable[Source]) -> None:
    """Makes a bundle's own modules importable, after any that were given to `install`."""
    folder = next((Path(each) for each in sys.path if Path(each).name == _EMBEDDED), None)
    if folder is None:
        folder = Path(tempfile.mkdtemp(), _EMBEDDED)
        atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
        sys.path.insert(0, str(folder))
    for source in sources:
        (folder / source.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / source.file).write_text(source.text, encoding="utf-8")
    sys.path_importer_cache.pop(str(folder), None)  # it may have been noted as missing
    importlib.invalidate_caches()


def possible_scripts(paths: Iterable[str]) -> list[Path]:
    """The installed files that may have been `__main__`: those given singly, or else all."""
    names = [Path(each).name for each in sys.path]
    roots = map(Path, sys.path[: names.index(_EMBEDDED)] if _EMBEDDED in names else ())
    files = dict.fromkeys(file for root in roots for file in python_files(root))
    single = {Path(each).name.removesuffix(".py") for each in paths if Path(each).is_file()}
    return list({file.name: file for file in files if file.stem in single}.values() or files)


def _is_python(path: Path) -> bool:
    """A script may have any name."""
    try:
        tree = ast.parse(read_source(path))
    except BadInput:
        return False
    return any(isinstance(node, ast.ClassDef | ast.FunctionDef) for node in ast.walk(tree))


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
    """Writes plain files only, and counts the bytes that come out, whatever the zip declares."""
    folder.mkdir()
    written = 0
    try:
        with zipfile.ZipFile(path) as archive:
            if len(entries := archive.infolist()) > MAX_ZIP_ENTRIES:
                message = f"{path.name} has more than {MAX_ZIP_ENTRIES:,} entries."
                raise BadInput("too_large", message, "Zip only the model's own code.")
            for entry in (entry for entry in entries if not entry.is_dir()):
                target = _target(entry, folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(entry) as packed, target.open("wb") as plain:
                    while chunk := packed.read(_CHUNK_BYTES):
                        if (written := written + len(chunk)) > MAX_UNPACKED_BYTES:
                            raise too_large(path.name, MAX_UNPACKED_BYTES)
                        plain.write(chunk)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise BadInput(
            "bad_code", f"{path.name} cannot be unpacked: {error}.", "Zip the folder again."
        ) from error


def _target(entry: zipfile.ZipInfo, folder: Path) -> Path:
    name = PureWindowsPath(entry.filename)  # knows both separators, and drives
    if name.anchor or ".." in name.parts:
        raise ValueError(f"{entry.filename!r:.200} lies outside its folder")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # `zipfile` inflates these a block at a time, and one block can fill the memory.
        raise ValueError("it is compressed with another method than deflate")
    return folder.joinpath(*name.parts)


def too_large(name: str, limit: int) -> BadInput:
    message = f"{name} unpacks to more than {limit:,} bytes."
    remedy = "Give it uncompressed. On a service, BADBATCH_MAX_UNPACKED sets this limit."
    return BadInput("too_large", message, remedy)
