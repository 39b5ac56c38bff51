"""From the files of a request to a bundle, or to one clear message about what is wrong."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from badbatch.bundle.bundle import Bundle, calling_for
from badbatch.bundle.files import Reader, missing_module
from badbatch.bundle.redirect import Redirect
from badbatch.bundle.step import seed_everything
from badbatch.errors import BadInput
from badbatch.request import FACTORY, Request

_SAVE = 'Save it as `torch.save({"model": model, "inputs": inputs}, path)`'


def load(request: Request, device: torch.device | str = "cpu") -> Bundle:
    """The user's code must be installed first. Where it asks for a GPU, it gets `device`."""
    redirect = Redirect(device)
    with redirect.active():
        return replace(_read(request), redirect=redirect)


def _read(request: Request) -> Bundle:
    reader = Reader()
    stored = reader.read(Path(request.bundle))
    if request.model:
        is_bundle = isinstance(stored, Mapping) and "inputs" in stored
        model = (
            request.model if FACTORY.fullmatch(request.model) else reader.read(Path(request.model))
        )
        stored = {**(stored if is_bundle else {"inputs": stored}), "model": model}
    _check_keys(stored)
    if request.options.model_kwargs:
        stored = {**stored, "model_kwargs": request.options.model_kwargs}
    if request.state:
        stored = {**stored, "state_dict": reader.read(Path(request.state))}
    return replace(assemble(stored), gpu_storages=frozenset(reader.gpu_storages))


def assemble(stored: Mapping[str, Any]) -> Bundle:
    """Builds the model that a bundle's dict describes."""
    model = stored["model"]
    if isinstance(model, str):
        model = _from_factory(model, stored.get("model_kwargs") or {})
    _check_values(model, stored)
    if stored.get("state_dict") is not None:
        _load_weights(model, stored["state_dict"])
    bundle = Bundle(stored, model, calling_for(model, stored))
    if stored.get("autocast") and bundle.autocast not in (torch.float16, torch.bfloat16):
        raise _bad_key("autocast", stored["autocast"], '"float16" or "bfloat16"')
    return bundle


def _check_keys(stored: Any) -> None:
    if not isinstance(stored, Mapping):
        raise BadInput(
            "not_a_bundle",
            f"The file holds a {type(stored).__name__}, not a dict with a model and its inputs.",
            f"{_SAVE}. If these are the inputs alone, add `--model`.",
        )
    for key in ("model", "inputs"):
        if stored.get(key) is None:
            found = ", ".join(map(str, list(stored)[:20])) or "none"
            remedy = f"{_SAVE}{', or name the model with `--model`' if key == 'model' else ''}."
            raise BadInput(
                f"no_{key}", f"The bundle has no `{key}`. Its keys are: {found}.", remedy
            )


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


def _load_weights(model: Any, state: Any) -> None:
    try:
        model.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise BadInput(
            "bad_weights",
            f"The weights do not fit the model. {' '.join(str(error).split())[:1000]}",
            "Give the weights that were saved from this model.",
        ) from error


def _bad_key(key: str, value: Any, expected: str) -> BadInput:
    shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
    return BadInput("bad_bundle", f"The bundle's `{key}` is {shown[:200]}.", f"Give {expected}.")
