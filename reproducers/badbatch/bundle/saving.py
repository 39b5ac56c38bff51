"""Writes a bundle that replays on a machine which has never seen the project."""

import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from badbatch.bundle.packing import tensors_of
from badbatch.bundle.record import Record
from badbatch.bundle.versions import versions_of
from badbatch.bundle.wrappers import unwrapped
from badbatch.errors import BadInput
from badbatch.step.backends import changed_flags
from badbatch.step.placement import tensors_in
from badbatch.step.step import KEYS, grad_mode
from badbatch.user_code.code_dependencies import Survey
from badbatch.user_code.pickling import Pickler, as_module

_CALL = 'Call `badbatch.save("bundle.pt", model, inputs)`, with any other keys by name.'


def save(
    path: str | os.PathLike[str] | Mapping[str, Any],
    model: Any = None,
    inputs: Any = None,
    *,
    notes: Iterable[str] = (),
    **keys: Any,
) -> Path:
    """Saves a model and its batch, with the code and the package versions that they need.

    `keys` are a bundle's other keys, such as `targets` and `loss_fn`, and `notes` appear in the
    report. `save(bundle, path)` works too, as with `torch.save`.
    """
    if isinstance(path, Mapping):
        path, stored = model, {**path, **keys}
    else:
        stored = {"model": model, "inputs": inputs, **keys}
    _check(path, stored)
    stored = {**_current_modes(stored), **stored, "model": unwrapped(stored["model"])}
    survey = _surveyed(stored)
    _check_readable([stored, survey.globals])
    if survey.globals:
        stored["globals"] = {**survey.globals, **stored.get("globals", {})}
    sources, packages = survey.modules()
    said = [notes] if isinstance(notes, str) else map(str, notes)
    record = Record(
        tuple(sources),
        survey.script(),
        versions_of(packages),
        (*said, *survey.notes),
        survey.has_bytecode,
    )
    batch = tensors_of([stored["inputs"], stored.get("targets")])
    slices = {id(each) for each in batch if _is_slice(each)}

    class ForRecord(Pickler):
        has_source = staticmethod(survey.has_source)

        def reducer_override(self, value: Any) -> Any:
            if id(value) in slices:
                return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(2)
            return super().reducer_override(value)

    assert not isinstance(path, Mapping)
    return write(stored, Path(path), record, ForRecord)


def write(
    stored: Mapping[str, Any], path: Path, record: Record | None, pickler: type[Pickler] = Pickler
) -> Path:
    """All or nothing: a reader never finds half a file at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            torch.save(stored, stream, pickle_module=as_module(pickler))
        if record:
            record.append_to(partial)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _current_modes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that this thread's own settings supply, where they are not the default."""
    needs_gradients = stored.get("backward") or stored.get("step")
    modes = {"grad_mode": None if needs_gradients else grad_mode(), "backends": changed_flags()}
    return {key: value for key, value in modes.items() if value}


def _check_readable(value: Any) -> None:
    for device in {tensor.device for tensor in tensors_in(value) if tensor.is_cuda}:
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise BadInput(
                "dead_device",
                f"The tensors on {device} cannot be read after this error: "
                f"{str(error).splitlines()[0]}.",
                "Run the script with `badbatch run`, or wrap its loop in `badbatch.capture(model)`."
                " Both keep a copy from before the step.",
            ) from None


def _is_slice(tensor: torch.Tensor) -> bool:
    """`torch.save` would write all that it was cut from, which may be the whole data set."""
    is_dense = type(tensor) is torch.Tensor and tensor.is_contiguous()
    return is_dense and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes


def _check(path: Any, stored: Mapping[str, Any]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise BadInput("bad_path", f"The path to save to is a {type(path).__name__}.", _CALL)
    if unknown := [f"`{key}`" for key in stored if key not in KEYS]:
        message = f"A bundle has no key {' or '.join(unknown)}."
        raise BadInput("bad_bundle", message, f"Its keys are: {', '.join(KEYS)}.")
    for key in ("model", "inputs"):
        if stored.get(key) is None:
            raise BadInput(f"no_{key}", f"The bundle has no `{key}`.", _CALL)
    if stored.get("loss_fn") is not None and "targets" not in stored:
        raise BadInput("no_targets", "The bundle has a `loss_fn` and no `targets`.", "Add them.")


def _surveyed(stored: Mapping[str, Any]) -> Survey:
    survey = Survey()
    for key, value in stored.items():
        try:
            survey.add(value)
        except Exception as error:
            raise BadInput(
                "unpicklable",
                f"The bundle's `{key}` cannot be pickled ({type(error).__name__}: {error}).",
                "Remove that part, or give the model as a factory with its `state_dict`.",
            ) from error
    if isinstance(stored["model"], str):
        survey.add_factory(stored["model"])
    return survey
