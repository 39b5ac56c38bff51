"""Loads a checkpoint's weights into a model, and names each one that does not fit."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from badbatch.bundle.wrappers import COMPILED, PARALLEL, unwrapped
from badbatch.contract.errors import BadInput
from badbatch.hooks import internals

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
MAX_NAMED = 8


def is_weights(value: Any) -> bool:
    """Returns whether the value looks like a `state_dict`."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    parts = [part for key, part in value.items() if not key.endswith("_extra_state")]
    return any(map(torch.is_tensor, parts)) and not any(isinstance(p, Mapping) for p in parts)


def weights_in(checkpoint: Any) -> Mapping[str, Any]:
    """Returns the `state_dict` that a checkpoint is, or holds under one of its keys."""
    if isinstance(checkpoint, torch.nn.Module):
        weights: Mapping[str, Any] = unwrapped(checkpoint).state_dict()
        return weights
    if not isinstance(checkpoint, Mapping):
        message = f"The weights are a {type(checkpoint).__name__}, not a dict of tensors."
        raise BadInput("bad_weights", message, "Save `model.state_dict()`.")
    holding = [
        key
        for key, part in checkpoint.items()
        if is_weights(part) or isinstance(part, torch.nn.Module)
    ]
    usual = [key for key in holding if key in WEIGHT_KEYS]
    if len(usual or holding) == 1:
        return weights_in(checkpoint[(usual or holding)[0]])
    if not holding and (is_weights(checkpoint) or not checkpoint):
        return checkpoint
    if len(checkpoint) == 1 and isinstance(inner := next(iter(checkpoint.values())), Mapping):
        return weights_in(inner)  # as `{"app": {"model": ..., "optim": ...}}`
    key = next(iter(usual or holding), "KEY")
    raise BadInput(
        "ambiguous_weights",
        "It is not clear where the checkpoint's weights are. "
        f"Its keys are: {comma_list(checkpoint)}.",
        f'Pick them with `torch.save(checkpoint[{key!r}], "weights.pt")`, and give that file as '
        "`--state`.",
    )


def load_weights(model: Any, checkpoint: Any) -> Mapping[str, Any]:
    """Loads the checkpoint into the model, and returns the weights under the model's names."""
    if not isinstance(model, torch.nn.Module):
        message = f"The model is a {type(model).__name__}, which takes no weights."
        raise BadInput("bad_weights", message, "Give a module, or leave the weights out.")
    own = model.state_dict()
    weights = _with_models_names(_without_prefix(weights_in(checkpoint), own), own)
    weights = _with_tied_weights(weights, own)
    try:
        _adopt(model, weights)
        # Names and shapes are not checked first, since a model's hooks may convert an older layout.
        model.load_state_dict(weights)
    except (RuntimeError, TypeError, AttributeError) as error:
        mismatch = _describe_mismatch(weights, own) or " ".join(str(error).split())[:1000]
        raise BadInput(
            "bad_weights",
            f"The weights do not fit the model. {mismatch}",
            "Give the weights that were saved from this model, or check its `model_kwargs`.",
        ) from error
    return weights


def comma_list(items: Any, most: int = 20) -> str:
    """Joins items for a message, and counts those past the first `most`."""
    names = [" ".join(str(each).split())[:200] for each in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest or "none"


def _adopt(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Has each parameter without values use the checkpoint's memory, so that nothing is copied."""
    for name, own in model.named_parameters():
        given = weights.get(name)
        if type(own) is torch.nn.Parameter and type(given) is torch.Tensor:
            layouts = ((x.shape, x.dtype, x.layout) for x in (own, given))
            if len(set(layouts)) == 1 and own.is_meta and given.is_cpu:
                adopted = torch.nn.Parameter(given.detach(), own.requires_grad)
                vars(adopted).update(vars(own))
                torch.utils.swap_tensors(own, adopted)


def _without_prefix(weights: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Takes the model's weights out of those of a module around it, such as a `LightningModule`."""
    if not own or own.keys() & weights.keys():
        return weights
    first = next(iter(own))
    prefixes = (name.removesuffix(first) for name in weights if name.endswith(f".{first}"))
    fitting = [prefix for prefix in prefixes if all(prefix + name in weights for name in own)]
    if len(fitting) > 1:
        raise BadInput(
            "ambiguous_weights",
            f"The checkpoint holds this model more than once, under: {comma_list(fitting)}",
            "Save the one that failed with `torch.save(module.state_dict(), path)`, and give that.",
        )
    if not fitting:
        return weights
    inside = (name for name in weights if name.startswith(fitting[0]))
    return {name.removeprefix(fitting[0]): weights[name] for name in inside}


def _with_models_names(weights: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Renames weights that differ from the model's only by `module.` or `_orig_mod.`.

    Those may stand anywhere in a name, and a layer of the model may itself be called `module`.
    """

    def unprefixed(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in (PARALLEL, COMPILED))

    names = {unprefixed(name): name for name in own}
    renamed = {k if k in own else names.get(unprefixed(k), k): v for k, v in weights.items()}
    unchanged = renamed.keys() == weights.keys() or len(renamed) < len(weights)
    return weights if unchanged else renamed


def _with_tied_weights(weights: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the other names of each tied weight, since safetensors stores only one."""
    places = {
        name: (each.data_ptr(), each.shape, each.stride())
        for name, each in own.items()
        if torch.is_tensor(each)
        and not torch.nn.parameter.is_lazy(each)
        and internals.has_values(each)
        and each.numel()
    }
    given = {place: weights[name] for name, place in places.items() if name in weights}
    tied = {name: given[at] for name, at in places.items() if name not in weights and at in given}
    if not tied:
        return weights
    whole = copy.copy(weights) if isinstance(weights, dict) else dict(weights)  # with its metadata
    whole.update(tied)
    return whole


def _describe_mismatch(weights: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    def shape(value: Any) -> list[int] | None:
        known = torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
        return list(value.shape) if known else None

    mismatch = {
        "Missing": [name for name in own if name not in weights],
        "Not in the model": [name for name in weights if name not in own],
        "Of another shape": [
            f"{name} is {shape(weights[name])} for {shape(each)}"
            for name, each in own.items()
            if name in weights and shape(each) not in (None, shape(weights[name]))
        ],
    }
    return " ".join(
        f"{how}: {comma_list(names, MAX_NAMED)}." for how, names in mismatch.items() if names
    )
