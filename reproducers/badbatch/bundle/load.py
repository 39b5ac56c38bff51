"""From the files of a request to a bundle, or to one clear message about what is wrong."""

import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from badbatch.bundle import code
from badbatch.bundle.bundle import KEYS, Bundle, calling_for
from badbatch.bundle.files import Reader, missing_module
from badbatch.bundle.record import Record
from badbatch.bundle.redirect import Redirect
from badbatch.bundle.script import Script
from badbatch.bundle.step import seed_everything
from badbatch.bundle.versions import mismatches
from badbatch.bundle.weights import WEIGHT_KEYS, is_weights, listed, load_weights
from badbatch.bundle.wrappers import unwrap_parts, unwrapped
from badbatch.errors import BadInput
from badbatch.request import FACTORY, Request

_SAVE = 'Save it as `torch.save({"model": model, "inputs": inputs}, path)`'
_ALONE = "If these are the inputs alone, add"


def load(request: Request, device: torch.device | str = "cpu") -> Bundle:
    """The user's code must be installed first. Where it asks for a GPU, it gets `device`."""
    redirect = Redirect(device)
    with redirect.active():
        return replace(_read(request), redirect=redirect)


def _read(request: Request) -> Bundle:
    reader = Reader(Script(code.possible_scripts(request.code)))
    stored = reader.read(Path(request.bundle))
    if request.model:
        stored = _with_model(stored, _model_from(request.model, reader))
    _check_keys(stored)
    if request.options.model_kwargs:
        stored = {**stored, "model_kwargs": request.options.model_kwargs}
    if request.state:
        stored = {**stored, "state_dict": reader.read(Path(request.state))}
    elif stored.get("state_dict") is None and "model_state_dict" in stored:
        stored = _renamed(stored, "model_state_dict", "state_dict")
    if "globals" in stored:
        if not isinstance(stored["globals"], Mapping):
            raise _bad_key("globals", stored["globals"], "a dict of the script's values")
        reader.script.scope.update(stored["globals"])
    if isinstance(model := stored["model"], str) and model.startswith("__main__:"):
        reader.script.define(model.partition(":")[2].partition(".")[0], builds=True)
    bundle, record = assemble(stored), reader.record or Record()
    return replace(
        bundle,
        gpu_storages=frozenset(reader.gpu_storages),
        versions=record.versions,
        notes=(*record.notes, *mismatches(record.versions), *reader.script.notes, *_unused(stored)),
        script=reader.script.source,
        record=reader.record,
    )


def assemble(stored: Mapping[str, Any]) -> Bundle:
    """Builds the model that a bundle's dict describes."""
    vars(sys.modules["__main__"]).update(stored.get("globals") or {})
    if isinstance(stored["model"], str):
        model = _from_factory(stored["model"], stored.get("model_kwargs") or {})
    else:
        model = unwrapped(stored["model"])
        unwrap_parts(model)
        stored = {**stored, "model": model}
    _check_values(model, stored)
    if stored.get("state_dict") is not None:
        stored = {**stored, "state_dict": load_weights(model, stored["state_dict"])}
    bundle = Bundle(stored, model, calling_for(model, stored))
    if stored.get("autocast") and bundle.autocast not in (torch.float16, torch.bfloat16):
        raise _bad_key("autocast", stored["autocast"], '"float16" or "bfloat16"')
    return bundle


def _model_from(given: str, reader: Reader) -> Any:
    file, _, factory = given.rpartition(":")
    if file.endswith(".py") and not Path(given).exists():
        raise BadInput(
            "bad_factory",
            f"`--model` takes a module's name before the colon, and {Path(file).name} is a file.",
            f"Give `--code {file} --model {Path(file).stem}:{factory}`.",
        )
    if FACTORY.fullmatch(given):
        return given
    model = reader.read(Path(given))
    if not isinstance(model, Mapping):
        return model
    if callable(model.get("model")):
        return model["model"]
    raise BadInput(
        "no_model",
        f"The file given as `--model` holds no model. Its keys are: {listed(model)}.",
        f"If these are weights, give `--model package.module:factory --state {Path(given).name}`.",
    )


def _with_model(stored: Any, model: Any) -> Mapping[str, Any]:
    """The file holds a bundle, a checkpoint with the batch in it, or the inputs alone."""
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


def _unused(stored: Mapping[str, Any]) -> list[str]:
    keys = [key for key in stored if key not in KEYS]
    return [f"The replay does not use these keys of the bundle: {listed(keys)}."] if keys else []


def _check_keys(stored: Any) -> None:
    if not isinstance(stored, Mapping):
        other = "Save the batch too, and give this file as" if callable(stored) else _ALONE
        raise BadInput(
            "not_a_bundle",
            f"The file holds a {type(stored).__name__}, not a dict with a model and its inputs.",
            f"{_SAVE}. {other} `--model`.",
        )
    found = f"Its keys are: {listed(stored)}."
    if stored.get("model") is None:
        remedy = f"{_SAVE}, or name the model with `--model`."
        raise BadInput("no_model", f"The bundle has no `model`. {found}", remedy)
    if is_weights(stored["model"]):
        message = f"The bundle's `model` holds weights, and no model to load them into. {found}"
        raise BadInput("no_model", message, "Add `--model package.module:factory`.")
    if stored.get("inputs") is None:
        likely = (key for key in stored if key not in (*KEYS, *WEIGHT_KEYS))
        batch = next((f"saved[{key!r}]" for key in likely if _is_batch(stored[key])), "inputs")
        remedy = f'Name the batch: `torch.save({{**saved, "inputs": {batch}}}, path)`.'
        raise BadInput("no_inputs", f"The bundle has no `inputs`. {found}", remedy)


def _is_batch(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value
    holds = isinstance(value, Mapping | list | tuple) and any(map(torch.is_tensor, parts))
    return holds or (torch.is_tensor(value) and value.ndim > 0)


def _check_values(model: Any, stored: Mapping[str, Any]) -> None:
    method, rng_state = stored.get("method"), stored.get("rng_state")
    if method and not (isinstance(method, str) and callable(getattr(model, method, None))):
        raise _bad_key("method", method, f"the name of a method of {type(model).__name__}")
    if not (callable(model) or method or stored.get("step")):
        raise _bad_key("model", model, 'a module, a callable or "package.module:factory"')
    for key in ("loss_fn", "step"):
        if stored.get(key) is not None and not callable(stored[key]):
            raise _bad_key(key, stored[key], "a callable")
    if stored.get("loss_fn") is not None and "targets" not in stored:
        raise BadInput("no_targets", "The bundle has a `loss_fn` and no `targets`.", "Add them.")
    if rng_state is not None:
        try:
            torch.Generator().set_state(rng_state)
        except (RuntimeError, TypeError):
            raise _bad_key("rng_state", rng_state, "what `torch.get_rng_state()` returns") from None
    if (state := stored.get("cuda_rng_state")) is not None and not _is_cuda_rng_state(state):
        raise _bad_key("cuda_rng_state", state, "what `torch.cuda.get_rng_state()` returns")


def _is_cuda_rng_state(state: Any) -> bool:
    """A seed and an offset of 8 bytes each. Old releases put 800 bytes of filler before them."""
    return torch.is_tensor(state) and state.dtype is torch.uint8 and state.shape in ((16,), (816,))


def _from_factory(name: str, kwargs: Mapping[str, Any]) -> Any:
    if not FACTORY.fullmatch(name):
        raise _bad_key("model", name, 'a module, a callable or "package.module:factory"')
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


def _bad_key(key: str, value: Any, expected: str) -> BadInput:
    shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
    return BadInput("bad_bundle", f"The bundle's `{key}` is {shown[:200]}.", f"Give {expected}.")
