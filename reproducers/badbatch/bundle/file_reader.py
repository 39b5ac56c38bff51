"""Loads a pickle, `torch.save`, safetensors or NumPy file onto the CPU, whatever its name."""

import contextlib
import functools
import importlib
import io
import pickle
import types
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from badbatch.bundle import compression, mapping
from badbatch.bundle.record import Record, record_in
from badbatch.bundle.user_code.install import make_embedded_importable
from badbatch.bundle.user_code.main_module import MainModule
from badbatch.bundle.user_code.pickling import MAIN, globals_read
from badbatch.bundle.user_code.zips import check_unpacked
from badbatch.bundle.versions import require_same_python
from badbatch.contract.errors import BadInput
from badbatch.hooks.redirect import replaced

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_USUAL_IMPORTS = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "math": "math",
}


class _HasJoblibArrays(Exception):
    """The pickle has arrays between its instructions, which only joblib's unpickler can read."""


@dataclass
class FileReader:
    """Loads the files of one request, and sets up the code that they embed or name."""

    main: MainModule = field(default_factory=MainModule)
    gpu_storages: set[int] = field(default_factory=set)  # addresses of those saved from a GPU
    record: Record | None = None  # of the first file that has one
    _dill_functions: list[types.FunctionType] = field(default_factory=list)

    def read(self, path: Path) -> Any:
        """Returns the object in the file, whose format is told from its first bytes."""
        if not path.is_file():
            raise BadInput("missing_file", f"There is no file at {path}.", "Check the path.")
        if not path.stat().st_size:
            raise BadInput("empty_file", f"{path.name} is empty.", "Save it again.")
        try:
            with compression.opened(path) as stream, mapping.mapping():
                is_large = stream.name == str(path) and path.stat().st_size >= mapping.LEAST_BYTES
                value = self._load(stream, path if is_large else None)
            self._supply_dill_globals()
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            raise _load_error(path.name, error) from error
        return value

    def _load(self, stream: IO[bytes], large: Path | None) -> Any:
        """Reads any of the formats. `large` is the file's path, if it is worth mapping."""
        start = stream.read(32)
        stream.seek(0)
        if compression.is_safetensors(start):
            import safetensors.torch

            library = safetensors.torch
            tensors = library.load_file(large) if large else library.load(stream.read())
            return dict(sorted(tensors.items()))
        if start.startswith(b"PK"):
            return self._load_zip(stream, large)
        if start.startswith(b"\x93NUMPY"):
            return _as_tensor(np.load(stream, allow_pickle=True))
        if _LEGACY_MAGIC in start:
            return self._torch_load(stream)
        try:
            return self._unpickler()(stream).load()
        except _HasJoblibArrays:
            stream.seek(0)
            return self._load_joblib(stream)

    def _load_joblib(self, stream: IO[bytes]) -> Any:
        pickles = importlib.import_module("joblib.numpy_pickle")
        own = pickles.NumpyUnpickler.find_class

        def find_class(unpickler: Any, module: str, name: str) -> Any:
            with _explaining_imports(module, name):
                return self._find(module, name, functools.partial(own, unpickler))

        with replaced([(pickles.NumpyUnpickler, "find_class", find_class)]):
            return pickles.load(stream)

    def _load_zip(self, stream: IO[bytes], large: Path | None) -> Any:
        with zipfile.ZipFile(stream) as archive:
            # Declared sizes are enough here: neither torch nor NumPy reads past them.
            entries = archive.infolist()
            growth = sum(entry.file_size for entry in entries) - stream.seek(0, io.SEEK_END)
            check_unpacked(growth, "A compressed file")
            record = record_in(archive)
        names = [entry.filename for entry in entries]
        stream.seek(0)
        if all(name.endswith(".npy") for name in names):
            with np.load(stream, allow_pickle=True) as arrays:
                named = {name: _as_tensor(array) for name, array in arrays.items()}
            is_positional = list(named) == [f"arr_{number}" for number in range(len(named))]
            return tuple(named.values()) if is_positional else named
        if any(name.partition("/")[2] == "constants.pkl" for name in names):
            raise BadInput(
                "torchscript",
                "The file holds a TorchScript model, which cannot be replayed.",
                "Give the model that it was made from, as a pickle or a factory with `--state`.",
            )
        if record and not self.record:
            if record.has_bytecode:
                require_same_python(record.versions)
            self.record = record
            make_embedded_importable(record.sources)
            if record.script:
                self.main.run(record.script)
        is_plain = not any(each.compress_type for each in entries if "/data/" in each.filename)
        return self._torch_load(large if large and is_plain else stream)

    def _torch_load(self, file: IO[bytes] | Path) -> Any:
        module = types.ModuleType("pickle")
        vars(module).update(Unpickler=self._unpickler(), load=pickle.load)
        mapped = isinstance(file, Path)
        return torch.load(file, self._to_host, module, weights_only=False, mmap=mapped)

    def _to_host(self, storage: Any, location: str) -> Any:
        if location != "cpu" and storage.nbytes():  # all empty storages have one address
            self.gpu_storages.add(storage.data_ptr())
        return storage

    def _unpickler(self) -> type[pickle.Unpickler]:
        reader = self

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if module == "joblib.numpy_pickle":
                    raise _HasJoblibArrays
                with _explaining_imports(module, name):
                    return reader._find(module, name, super().find_class)

        return Unpickler

    def _find(self, module: str, name: str, as_usual: Callable[[str, str], Any]) -> Any:
        """Returns the class or function that a pickle names, defining it if it is the script's."""
        match module, name:
            case "torch.storage", "_load_from_bytes":
                # Plain pickle nests a `torch.save` for each tensor, which no map_location reaches.
                return lambda blob: self._torch_load(io.BytesIO(blob))
            case "torch._C", "Generator":
                return torch.Generator  # which a `Redirect` may have replaced
            case ("__builtin__", "__main__") | ("__main__", "__dict__"):  # as dill writes them
                return self.main.scope
            case "__builtin__", "NoneType":
                return type(None)
        if module in MAIN:
            self.main.define(name.partition(".")[0])
        found = as_usual(module, name)
        if (module, name) != ("dill._dill", "_create_function"):
            return found

        def create_function(*parts: Any) -> Any:
            self._dill_functions.append(function := found(*parts))
            return function

        return create_function

    def _supply_dill_globals(self) -> None:
        """Gives the script's functions the globals that they read, which dill does not save."""
        while self._dill_functions:
            function = self._dill_functions.pop()
            if function.__module__ not in MAIN or function.__name__ == "__init__":
                continue
            scope = function.__globals__
            for name in set(globals_read(function.__code__)) - scope.keys():
                with contextlib.suppress(BadInput, ImportError):  # it may never be called
                    self.main.define(name)
                if name in self.main.scope:
                    scope[name] = self.main.scope[name]
                elif name in _USUAL_IMPORTS:
                    scope[name] = importlib.import_module(_USUAL_IMPORTS[name])


def _as_tensor(array: Any) -> Any:
    """Converts numeric arrays to tensors, also inside a dict or an array of objects."""
    if isinstance(array, dict):
        return {key: _as_tensor(part) for key, part in array.items()}
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == object:
        return [*map(_as_tensor, array)] if array.ndim else _as_tensor(array.item())
    if array.dtype.kind not in "biufc":
        return array
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def missing_module(error: ImportError, needed_by: str) -> BadInput:
    """Returns the error to show for a failed import."""
    package = (error.name or "").partition(".")[0]
    if not isinstance(error, ModuleNotFoundError) or not package:
        return BadInput(
            "missing_package",
            f"An import for {needed_by} failed: {error}",
            "Install the package versions that the bundle was saved with.",
        )
    return BadInput(
        "missing_module",
        f"The module `{error.name}` cannot be imported, and {needed_by} needs it.",
        f"If it is your own code, add it with `--code {package}.py` or its folder (the part `code` "
        f"over HTTP). If it is a package, install `{package}` where the replay runs.",
    )


def _load_error(name: str, error: BaseException) -> BadInput:
    """Returns the error to show for a file that could not be loaded."""
    if isinstance(error, ImportError):
        return missing_module(error, name)
    reason = f"{type(error).__name__}: {error}"[:500].rstrip(": ")
    damaged = ("PytorchStreamReader", "unexpected EOF", "pickle data was truncated")
    broken = compression.DAMAGE | zipfile.BadZipFile
    if isinstance(error, broken) or any(text in reason for text in damaged):
        return BadInput("cut_off_file", f"{name} is cut off or damaged.", "Save or copy it again.")
    return BadInput(
        "unreadable_file",
        f"{name} cannot be loaded ({reason}).",
        "Check that it is the right file. `torch.save` writes a bundle as "
        '`{"model": model, "inputs": inputs}`, and weights as `model.state_dict()`.',
    )


@contextlib.contextmanager
def _explaining_imports(module: str, name: str) -> Iterator[None]:
    """Turns the errors of looking a name up into messages that say which code to give."""
    try:
        yield
    except BadInput:
        raise
    except ImportError as error:
        raise missing_module(error, f"`{module}.{name}`") from error
    except AttributeError as error:
        raise BadInput(
            "missing_class",
            f"The bundle names `{module}.{name}`, which cannot be found.",
            "Give the file that defines it with `--code` (the part `code` over HTTP).",
        ) from error
    except (Exception, SystemExit) as error:
        remedy = "Fix that module, so that it can be imported without running the training."
        if isinstance(error, FileNotFoundError):
            remedy = (
                "Add that file with `--code`, in its project's folder, or open it only in training."
            )
        message = f"Importing `{module}` raised {type(error).__name__}: {error}"
        raise BadInput("bad_code", message, remedy) from error
