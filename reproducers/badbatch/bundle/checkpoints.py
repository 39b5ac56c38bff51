"""Loads what `save_pretrained` writes: a whole model, weights in shards, or a PEFT adapter."""

import atexit
import importlib
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from badbatch.bundle.file_reader import missing_module
from badbatch.bundle.user_code.zips import unzip, visible_entries
from badbatch.bundle.weights import comma_list, weights_in
from badbatch.contract.checkpoint_files import ADAPTER_CONFIG, CONFIG, read_json, weight_files
from badbatch.contract.errors import BadInput


def unpacked(path: Path) -> list[Path]:
    """Returns the path, or the folders in it if it is a zip of folders, as an upload is."""
    if not _is_zip_of_files(path):
        return [path]
    unzip(path, folder := _until_exit() / path.stem)
    entries = visible_entries(folder)
    return entries if entries and all(map(Path.is_dir, entries)) else [folder]


def is_adapter(path: Path) -> bool:
    return (path / ADAPTER_CONFIG).is_file()


def merged_weights(paths: Iterable[Path], read: Callable[[Path], Any]) -> Any:
    """Returns the one checkpoint, or the weights of all in one dict."""
    files = list(dict.fromkeys(file for path in paths for file in weight_files(path)))
    files = [_consolidated(each) if each.is_dir() else each for each in files]
    if len(files) == 1:
        return read(files[0])
    merged: dict[str, Any] = {}
    for file in files:
        weights = weights_in(read(file))
        if twice := [name for name in weights if name in merged]:
            raise BadInput(
                "ambiguous_weights",
                f"{file.name} has weights that an earlier file holds too: {comma_list(twice, 3)}.",
                "Give only the checkpoint that the failing run used.",
            )
        merged |= weights
    return merged


def _consolidated(folder: Path) -> Path:
    """Returns a plain checkpoint with all that `torch.distributed.checkpoint` wrote to a folder."""
    from torch.distributed.checkpoint import CheckpointException
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    file = _until_exit() / f"{folder.name}.pt"
    try:
        dcp_to_torch_save(folder, file)
    except (Exception, CheckpointException) as error:
        reason = str(error).strip().rpartition("\n")[2][:500]
        message = f"The distributed checkpoint {folder.name} cannot be read ({reason})."
        raise BadInput("bad_weights", message, "Put the files of all ranks in it.") from error
    return file


def _until_exit() -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Path(folder)


def pretrained(folder: Path) -> Any:
    """Returns the transformers model in a folder. Nothing is downloaded."""
    if not (folder / CONFIG).is_file():
        remedy = "Give the folder that `save_pretrained` wrote. Weights alone go to `--state`."
        raise BadInput("no_model", f"The folder {folder.name} has no {CONFIG}.", remedy)
    weight_files(folder)
    name = str(next(iter(read_json(folder / CONFIG).get("architectures") or ()), "AutoModel"))
    if not (kind := getattr(_imported("transformers", folder), name, None)):
        raise BadInput(
            "missing_class",
            f"{folder.name} holds a {name}, which the installed transformers does not have.",
            f"Upgrade it, or give `--model package.module:factory --state {folder.name}`.",
        )
    model, loading = _loaded(
        folder,
        lambda: kind.from_pretrained(folder, local_files_only=True, output_loading_info=True),
    )
    if missing := sorted(loading["missing_keys"]):  # transformers has filled them at random
        message = f"{folder.name} lacks weights of its model: {comma_list(missing, 8)}."
        raise BadInput("bad_weights", message, "Save or copy it again.")
    return model


def with_adapter(model: Any, folder: Path) -> Any:
    peft, is_training = _imported("peft", folder), model.training
    weight_files(folder)  # or PEFT would look for them on the hub
    adapted = _loaded(
        folder,
        lambda: peft.PeftModel.from_pretrained(
            model, str(folder), is_trainable=True, torch_device="cpu"
        ),
    )
    return adapted.train(is_training)


def _imported(package: str, folder: Path) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise missing_module(error, folder.name) from error


def _loaded(folder: Path, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        remedy = "Check that `from_pretrained` opens it with the packages that are installed here."
        raise BadInput(
            "bad_weights", f"{folder.name} cannot be loaded ({reason}).", remedy
        ) from error


def _is_zip_of_files(path: Path) -> bool:
    """Returns whether it is a plain zip, and not one that `torch.save` or NumPy has written."""
    try:
        with path.open("rb") as stream:
            names = zipfile.ZipFile(stream).namelist() if stream.read(2) == b"PK" else []
    except (OSError, zipfile.BadZipFile):
        return False
    return bool(names) and not any(name.endswith(("data.pkl", ".npy")) for name in names)
