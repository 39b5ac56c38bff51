"""Builds a `Bundle` from the files of a request, or says what is wrong with them."""

import contextlib
import pkgutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from badbatch.bundle import checkpoints, mapping
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.file_reader import FileReader, missing_module
from badbatch.bundle.record import Record
from badbatch.bundle.secret_values import secrets_in_objects
from badbatch.bundle.step.placement import reachable_tensors
from badbatch.bundle.step.runtime import seed_everything
from badbatch.bundle.step.step import KEYS, Step, bad_key, parse_step
from badbatch.bundle.user_code.install import possible_scripts
from badbatch.bundle.user_code.main_module import MainModule
from badbatch.bundle.versions import version_notes
from badbatch.bundle.weights import WEIGHT_KEYS, comma_list, is_weights, load_weights
from badbatch.bundle.wrappers import compiled_parts, unwrap_parts, unwrapped
from badbatch.contract.errors import BadInput
from badbatch.contract.request import FACTORY, Request
from badbatch.hooks import compiling, internals
from badbatch.hooks.redirect import Redirect
from badbatch.secrets.patterns import masked

_HOW_TO_SAVE = 'Save it as `torch.save({"model": model, "inputs": inputs}, path)`'
_IF_INPUTS_ALONE = "If these are the inputs alone, add"


def load(request: Request, redirect: Redirect | None = None) -> Bundle:
    """Reads the request's files. The user's code must be importable first.

    If that code asks for a CUDA device, it gets the device of `redirect`, by default the CPU.
    """
    redirect = redirect or Redirect("cpu")
    reader = FileReader(MainModule(possible_scripts(request.code)))
    compiled_code: dict[str, Any] = {}

    def note(_: Any, compiled: Any) -> Any:
        compiled_code["code"] = {}
        return compiled

    with redirect.active(), compiling.wrapping(note):
        stored = _read(request, reader)
        try:
            step = assemble(stored, reader.gpu_storages)
        except BadInput as error:  # a factory's error may quote its arguments
            message = masked(error.message, secrets_in_objects(stored))
            raise BadInput(error.code, message, error.remedy) from error
    step = _with_compiled(step, compiled_code)
    unused = {key: value for key, value in stored.items() if key not in KEYS}
    record = reader.record or Record()
    notes = [*record.notes, *version_notes(record.versions), *reader.main.notes]
    if unused:
        notes.append(f"The replay does not use these keys of the bundle: {comma_list(unused)}.")
    given = stored.get("globals") or ()
    gaps = {name: why for name, why in reader.main.gaps.items() if name not in given}
    notes += (f"`{name}` may differ from your run's: {why}." for name, why in gaps.items())
    script = reader.main.source
    return Bundle(step, unused, tuple(notes), script, reader.record, redirect.used, gaps)


def _read(request: Request, reader: FileReader) -> Mapping[str, Any]:
    """Returns the bundle's dict, with `--model`, `--state` and `--model-kwargs` applied."""
    stored = reader.read(Path(request.bundle))
    if request.model:
        stored = _with_model(stored, _model_from(request.model, reader))
    _check_keys(stored, Path(request.bundle).name)
    if request.options.model_kwargs:
        stored = {**stored, "model_kwargs": request.options.model_kwargs}
    states = [path for given in request.state for path in checkpoints.unpacked(Path(given))]
    adapters = list(filter(checkpoints.is_adapter, states))
    if weights := [path for path in states if path not in adapters]:
        stored = {**stored, "state_dict": checkpoints.merged_weights(weights, reader.read)}
    elif stored.get("state_dict") is None and "model_state_dict" in stored:
        stored = _renamed(stored, "model_state_dict", "state_dict")
    if "globals" in stored:
        if not isinstance(stored["globals"], Mapping):
            raise bad_key("globals", stored["globals"], "a dict of the script's values")
        reader.main.scope.update(stored["globals"])
    if isinstance(model := stored["model"], str) and model.startswith("__main__:"):
        reader.main.define(model.partition(":")[2].partition(".")[0], builds_model=True)
    for adapter in adapters:  # it changes the layers, so the bundle holds the model as it then is
        model = checkpoints.with_adapter(assemble(stored).model, adapter)
        built_from = ("state_dict", "model_kwargs")
        stored = {key: x for key, x in stored.items() if key not in built_from} | {"model": model}
    return dict(stored)


def assemble(stored: Mapping[str, Any], gpu_storages: Collection[int] = ()) -> Step:
    """Builds the model that a bundle's dict describes, and returns its step."""
    vars(sys.modules["__main__"]).update(stored.get("globals") or {})
    if isinstance(stored["model"], str):
        if step := _on_checkpoint(stored, gpu_storages):
            return step
        model = _from_factory(stored["model"], stored.get("model_kwargs") or {})
        compiled = {}  # the factory compiles it again
    else:
        compiled, model = compiled_parts(stored["model"]), unwrapped(stored["model"])
        unwrap_parts(model)
        stored = {**stored, "model": model}
    if stored.get("state_dict") is not None:
        stored = {**stored, "state_dict": load_weights(model, stored["state_dict"])}
    return _with_compiled(parse_step(model, stored, gpu_storages), compiled)


def _with_compiled(step: Step, more: Mapping[str, Any]) -> Step:
    compiled = {**more, **(step.stored.get("compiled") or {})}
    return replace(step, stored={**step.stored, "compiled": compiled}) if compiled else step


def _on_checkpoint(stored: Mapping[str, Any], gpu_storages: Collection[int]) -> Step | None:
    """Builds a large model without parameters of its own. None if it cannot be built that way."""

    def without_values(module: Any, name: str, given: torch.nn.Parameter) -> Any:
        is_plain = type(given) is torch.nn.Parameter and not given.is_meta
        return (
            torch.nn.Parameter(given.detach().to("meta"), given.requires_grad) if is_plain else None
        )

    if sum(each.nbytes for each in _dense(stored.get("state_dict"))) < mapping.LEAST_BYTES:
        return None
    with contextlib.suppress(BadInput):  # the usual way says what is wrong
        with torch.nn.modules.module.register_module_parameter_registration_hook(without_values):
            model = _from_factory(stored["model"], stored.get("model_kwargs") or {})
        weights = load_weights(model, stored["state_dict"])
        if not any(each.is_meta for each in reachable_tensors(model)):
            return parse_step(model, {**stored, "state_dict": weights}, gpu_storages)
    return None


def _dense(value: Any) -> list[torch.Tensor]:
    return [each for each in reachable_tensors(value) if internals.has_values(each)]


def _model_from(given: str, reader: FileReader) -> Any:
    """Returns what `--model` names: a factory's name as it is, or the model at a path."""
    file, _, factory = given.rpartition(":")
    if file.endswith(".py") and not Path(given).exists():
        raise BadInput(
            "bad_factory",
            f"`--model` takes a module's name before the colon, and {Path(file).name} is a file.",
            f"Give `--code {file} --model {Path(file).stem}:{factory}`.",
        )
    if FACTORY.fullmatch(given):
        return given
    if (path := checkpoints.unpacked(Path(given))[0]).is_dir():
        return checkpoints.pretrained(path)
    model = reader.read(path)
    if not isinstance(model, Mapping):
        return model
    if callable(model.get("model")):
        return model["model"]
    raise BadInput(
        "no_model",
        f"{Path(given).name} holds no model. Its keys are: {comma_list(model)}.",
        f"If these are weights, give `--model package.module:factory --state {Path(given).name}`.",
    )


def _with_model(stored: Any, model: Any) -> Mapping[str, Any]:
    """Adds the model to `stored`, which is a bundle, a checkpoint, or the inputs alone."""
    if not isinstance(stored, Mapping):
        return {"model": model, "inputs": stored}
    has_weights = any(is_weights(stored.get(key)) for key in WEIGHT_KEYS)
    if "inputs" not in stored and not has_weights and not callable(stored.get("model")):
        return {"model": model, "inputs": stored}
    if is_weights(stored.get("model")) and stored.get("state_dict") is None:
        stored = _renamed(stored, "model", "state_dict")
    return {**stored, "model": model}


def _renamed(stored: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    return {**{key: value for key, value in stored.items() if key != old}, new: stored[old]}


def _check_keys(stored: Any, name: str) -> None:
    if not isinstance(stored, Mapping):
        other = (
            "Save the batch too, and give this file as" if callable(stored) else _IF_INPUTS_ALONE
        )
        raise BadInput(
            "not_a_bundle",
            f"{name} holds a {type(stored).__name__}, not a dict with a model and its inputs.",
            f"{_HOW_TO_SAVE}. {other} `--model`.",
        )
    found = f"Its keys are: {comma_list(stored)}."
    if stored.get("model") is None:
        remedy = f"{_HOW_TO_SAVE}, or name the model with `--model`."
        raise BadInput("no_model", f"The bundle has no `model`. {found}", remedy)
    if is_weights(stored["model"]):
        message = f"The bundle's `model` holds weights, and no model to load them into. {found}"
        raise BadInput("no_model", message, "Add `--model package.module:factory`.")
    if stored.get("inputs") is None:
        likely = (key for key in stored if key not in (*KEYS, *WEIGHT_KEYS))
        batch = next(
            (f"saved[{key!r}]" for key in likely if _looks_like_batch(stored[key])), "inputs"
        )
        remedy = f'Name the batch: `torch.save({{**saved, "inputs": {batch}}}, path)`.'
        raise BadInput("no_inputs", f"The bundle has no `inputs`. {found}", remedy)


def _looks_like_batch(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value
    holds = isinstance(value, Mapping | list | tuple) and any(map(torch.is_tensor, parts))
    return holds or (torch.is_tensor(value) and value.ndim > 0)


def _from_factory(name: str, kwargs: Mapping[str, Any]) -> Any:
    if not FACTORY.fullmatch(name):
        raise bad_key("model", name, 'a module, a callable or "package.module:factory"')
    seed_everything(0)  # weights that no `state_dict` sets are the same in every process
    try:
        return pkgutil.resolve_name(name)(**kwargs)
    except ImportError as error:
        raise missing_module(error, f"the factory `{name}`") from error
    except (Exception, SystemExit) as error:
        raise BadInput(
            "bad_factory",
            f"The factory `{name}` raised {type(error).__name__}: {error}",
            "Check its name, and the arguments given as `model_kwargs`.",
        ) from error
