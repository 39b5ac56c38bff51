"""Reads and writes pickled files. Every tensor is loaded on the host, wherever it was saved."""

import io
import pickle
import types
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from badbatch.errors import BadInput


@dataclass
class Reader:
    """Loads files, and remembers which of their tensors were on a GPU."""

    gpu_storages: set[int] = field(default_factory=set)

    def read(self, path: Path) -> Any:
        if not path.is_file():
            raise BadInput("missing_file", f"There is no file at {path}.", "Check the path.")
        if not path.stat().st_size:
            raise BadInput("empty_file", f"{path.name} is empty.", "Save it again.")
        try:
            return self._load(path)
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            raise unreadable(path.name, error) from error

    def _load(self, path: Path) -> Any:
        with path.open("rb") as stream:
            start = stream.read(32)
            stream.seek(0)
            if start.startswith(b"PK") or _LEGACY_MAGIC in start:
                if start.startswith(b"PK") and not zipfile.is_zipfile(path):
                    raise EOFError
                return self._torch_load(stream)
            return self._unpickler()(stream).load()

    def _torch_load(self, stream: Any) -> Any:
        module = types.ModuleType("pickle")
        vars(module).update(Unpickler=self._unpickler(), load=pickle.load)
        return torch.load(stream, self._to_host, pickle_module=module, weights_only=False)

    def _to_host(self, storage: Any, location: str) -> Any:
        if location != "cpu" and storage.nbytes():  # all empty storages have one address
            self.gpu_storages.add(storage.data_ptr())
        return storage

    def _unpickler(self) -> type[pickle.Unpickler]:
        reader = self

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                # Plain pickle nests a `torch.save` for each tensor, which no map_location reaches.
                if (module, name) == ("torch.storage", "_load_from_bytes"):
                    return lambda blob: reader._torch_load(io.BytesIO(blob))
                if (module, name) == ("torch._C", "Generator"):
                    return torch.Generator  # which a `Redirect` may have replaced
                return _imported(module, name, super().find_class)

        return Unpickler


_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def write(value: Any, path: Path) -> None:
    """With plain pickle where that works, so that plain `torch.load` needs nothing more."""
    try:
        torch.save(value, path)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        torch.save(value, path, pickle_module=cloudpickle)


def missing_module(error: ImportError, needed_by: str) -> BadInput:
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


def unreadable(name: str, error: BaseException) -> BadInput:
    if isinstance(error, ImportError):
        return missing_module(error, name)
    said = f"{type(error).__name__}: {error}"[:500].rstrip(": ")
    damaged = ("PytorchStreamReader", "unexpected EOF", "pickle data was truncated")
    if isinstance(error, EOFError) or any(text in said for text in damaged):
        return BadInput("cut_off_file", f"{name} is cut off or damaged.", "Save or copy it again.")
    return BadInput(
        "unreadable_file",
        f"{name} cannot be loaded ({said}).",
        'Save the bundle with `torch.save({"model": model, "inputs": inputs}, path)`.',
    )


def _imported(module: str, name: str, find: Callable[[str, str], Any]) -> Any:
    try:
        return find(module, name)
    except ImportError as error:
        raise missing_module(error, f"`{module}.{name}`") from error
    except AttributeError as error:
        raise BadInput(
            "missing_class",
            f"The bundle names `{module}.{name}`, which cannot be found ({error}).",
            "Give the file that defines it with `--code` (the part `code` over HTTP).",
        ) from error
    except (Exception, SystemExit) as error:
        raise BadInput(
            "bad_code",
            f"Importing `{module}` raised {type(error).__name__}: {error}",
            "Fix that module, so that it can be imported without running the training.",
        ) from error
