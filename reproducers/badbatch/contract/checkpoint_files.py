"""Finds the files that make up a checkpoint which is a folder, or is saved in shards."""

import json
import re
from pathlib import Path
from typing import Any

from badbatch.contract.errors import BadInput

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

DCP_METADATA = ".metadata"  # of `torch.distributed.checkpoint`

INDEX = ".index.json"
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")


def files_of(path: Path) -> list[Path]:
    """Returns all that is read for this path, and so not a trainer's optimizer or logs."""
    if (path / DCP_METADATA).is_file():
        return [path / DCP_METADATA, *sorted(path.glob("*.distcp"))]
    configs = (CONFIG, "generation_config.json", ADAPTER_CONFIG, f"*{INDEX}")
    described = [file for name in configs for file in path.glob(name)] if path.is_dir() else []
    return [*described, *weight_files(path)]


def weight_files(path: Path) -> list[Path]:
    """Returns the weights of a folder, those that an index lists, or all shards of a shard."""
    if (path / DCP_METADATA).is_file():
        return [path]  # its files can be read only together
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if not each.name.startswith("."))
        kinds = ("*.safetensors", "*model*.bin", "*" if len(files) == 1 else "*-of-*")
        found = next(filter(None, ([x for x in files if x.match(kind)] for kind in kinds)), [])
        if not found:
            message = f"The folder {path.name} holds no .safetensors or pytorch_model.bin file."
            raise BadInput("missing_file", message, "Give the folder that `save_pretrained` wrote.")
        return _whole(found)
    if not path.is_file():
        raise BadInput("missing_file", f"There is no file at {path}.", "Check the path.")
    if path.name.endswith(INDEX):
        names = {Path(str(name)).name for name in read_json(path).get("weight_map", {}).values()}
        return _whole(
            [path.with_name(name) for name in sorted(names) if path.with_name(name).exists()]
        ) or weight_files(path.parent)
    if shard := _SHARD.fullmatch(path.name):
        alike = (
            x
            for x in sorted(path.parent.iterdir())
            if (other := _SHARD.fullmatch(x.name)) and other.groups() == shard.groups()
        )
        return _whole(list(alike))
    return [path]


def has_siblings(path: Path) -> bool:
    """Returns whether a file of this name is read together with others in its folder."""
    return path.name.endswith(INDEX) or _SHARD.fullmatch(path.name) is not None


def base_of_adapter(path: Path) -> Path | None:
    """Returns the folder of a PEFT adapter's base model, or None if this is no adapter."""
    if not (path / ADAPTER_CONFIG).is_file() or (path / CONFIG).exists():
        return None
    base = str(read_json(path / ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if not (base and Path(base, CONFIG).is_file()):
        raise BadInput(
            "no_model",
            f"{path.name} holds only an adapter, and its base model {base!r} is no folder here.",
            f"Give the base model as `--model`, and the adapter as `--state {path.name}`.",
        )
    return Path(base).absolute()


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        message = f"{path.name} cannot be read as a JSON object ({error})."
        raise BadInput("unreadable_file", message, "Save or copy it again.") from error


def _whole(files: list[Path]) -> list[Path]:
    """Returns the files, unless their names show that a shard is missing."""
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file.name))]
    if shards and len(shards) < (count := int(shards[0][2])):
        message = f"Only {len(shards)} of the {count} shards of {shards[0][1]} are there."
        raise BadInput("missing_file", message, "Put all of them in one folder.")
    return files
