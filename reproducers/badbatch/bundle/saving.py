"""Saves a bundle with the code that it needs, so that it replays without the project."""

import functools
import io
import os
import sys
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch

from badbatch.bundle.masking import masked_record
from badbatch.bundle.packing import tensors_of
from badbatch.bundle.record import Capture, Record, add_files
from badbatch.bundle.step.backends import changed_flags
from badbatch.bundle.step.placement import reachable_tensors
from badbatch.bundle.step.step import KEYS, grad_mode, require_targets
from badbatch.bundle.user_code.live_values import LiveValues
from badbatch.bundle.user_code.needed_files import names_a_file, needed_files_of_saved
from badbatch.bundle.user_code.needed_modules import needed_modules
from badbatch.bundle.user_code.parsed_script import script_text
from badbatch.bundle.user_code.pickling import MAIN, PickledCall, Pickler, as_module
from badbatch.bundle.user_code.registered_rules import named_rules
from badbatch.bundle.user_code.slicer import Slicer
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.bundle.versions import versions_of
from badbatch.bundle.wrappers import compiled_parts, unwrapped
from badbatch.contract.errors import BadInput
from badbatch.secrets.patterns import masked_bytes

_NAMELESS = "The rule for {} stayed behind. Define its check at the top level of a file."
_HOW_TO_CALL = 'Call `badbatch.save("bundle.pt", model, inputs)`, with any other keys by name.'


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
    _check_arguments(path, stored)
    assert not isinstance(path, Mapping)
    texts = [notes] if isinstance(notes, str) else map(str, notes)
    return save_with(Path(path), stored, texts, Capture())


def save_with(
    path: Path, stored: Mapping[str, Any], notes: Iterable[str], capture: Capture
) -> Path:
    """Saves a bundle's dict, with a record of its code, its notes and what capture saw."""
    stored, record, pickler = _prepared(stored, notes, capture)
    return write(stored, path, record, pickler, finds_files=True)


def saved_in_memory(
    stored: Mapping[str, Any], notes: Iterable[str], capture: Capture
) -> Callable[[Path], Path]:
    """Returns a function that does the slow part of `save_with`, and reads no live object."""
    stored, record, pickler = _prepared(stored, notes, capture)
    torch.save(stored, saved := io.BytesIO(), pickle_module=as_module(pickler))
    return lambda path: _placed(lambda x: x.write(saved.getbuffer()), path, record, True)


def _prepared(
    stored: Mapping[str, Any], notes: Iterable[str], capture: Capture
) -> tuple[Mapping[str, Any], Record, type[Pickler]]:
    compiled = {**compiled_parts(stored["model"]), **(stored.get("compiled") or {})}
    stored = {**_current_modes(stored), **stored, "model": unwrapped(stored["model"])}
    stored |= {"compiled": compiled} if compiled else {}
    rules = [(target, check) for target, check in named_rules() if check]
    notes = [*notes, *(_NAMELESS.format(target) for target, check in named_rules() if not check)]
    live = LiveValues()
    script = _sliced_script(stored, live, [name for rule in rules for name in rule])
    if live.globals:
        stored["globals"] = {**live.globals, **stored.get("globals", {})}
    _check_readable(stored)
    sources, packages = needed_modules(live.modules, script)
    record = Record(
        tuple(sources),
        script,
        versions_of(packages),
        (*notes, *live.notes),
        live.has_bytecode,
        capture,
        tuple(rules),
    )
    record = masked_record(record, live.secrets)
    batch = tensors_of([stored["inputs"], stored.get("targets")])
    slices = {id(each) for each in batch if _is_slice(each)}

    class BundlePickler(Pickler):
        has_source = staticmethod(live.has_source)

        def reducer_override(self, value: Any) -> Any:
            if id(value) in slices:
                return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(2)
            return super().reducer_override(value)

    return stored, record, BundlePickler


def write(
    stored: Mapping[str, Any],
    path: Path,
    record: Record | None,
    pickler: type[Pickler] = Pickler,
    finds_files: bool = False,
) -> Path:
    """Writes the dict and its record to `path` atomically, so no reader finds half a file."""
    dump = functools.partial(torch.save, stored, pickle_module=as_module(pickler))
    return _placed(dump, path, record, finds_files)


def _placed(
    dump: Callable[[IO[bytes]], object], path: Path, record: Record | None, finds_files: bool
) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            dump(stream)
        if record:
            replace(record, secrets=_held_by_pickle(record.secrets, partial)).append_to(partial)
        if record and finds_files:
            _add_needed_files(partial, record)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _add_needed_files(path: Path, record: Record) -> None:
    sources = [*record.sources, *filter(None, [record.script])]
    search_path = [Path(each or ".").absolute() for each in sys.path]
    roots = [x for x in search_path if any((x / each.file).is_file() for each in sources)]
    if names_a_file((each.text for each in sources), [*roots, Path.cwd()]):
        add_files(path, needed_files_of_saved(path, search_path))


def with_zeros_for(blank: Collection[int]) -> type[Pickler]:
    """Returns a pickler that writes the tensors of these ids as calls of `torch.zeros`."""

    class BlankingPickler(Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) not in blank:
                return super().reducer_override(value)
            zeros = functools.partial(torch.zeros, dtype=value.dtype), (tuple(value.shape),)
            if not isinstance(value, torch.nn.Parameter):
                return zeros
            arguments = PickledCall(*zeros), value.requires_grad
            return torch.nn.Parameter, arguments, vars(value) or None

    return BlankingPickler


def _held_by_pickle(secrets: Collection[str], path: Path) -> tuple[str, ...]:
    """Returns the secrets that the file holds anyway. To list any other would leak it."""
    if not secrets:
        return ()
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(x for x in archive.namelist() if x.endswith("/data.pkl")))
    return tuple(each for each in secrets if masked_bytes(pickled, [each]) != pickled)


def _current_modes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that this thread's own settings supply, where they are not the default."""
    needs_gradients = stored.get("backward") or stored.get("step")
    modes = {"grad_mode": None if needs_gradients else grad_mode(), "backends": changed_flags()}
    return {key: value for key, value in modes.items() if value}


def _check_readable(value: Any) -> None:
    """Raises if a tensor is on a GPU that an earlier CUDA error has made unreadable."""
    for device in {tensor.device for tensor in reachable_tensors(value) if tensor.is_cuda}:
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
    """Returns whether it is a small view of a large storage, which `torch.save` writes whole."""
    is_dense = type(tensor) is torch.Tensor and tensor.is_contiguous()
    return is_dense and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes


def _check_arguments(path: Any, stored: Mapping[str, Any]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise BadInput("bad_path", f"The path to save to is a {type(path).__name__}.", _HOW_TO_CALL)
    if unknown := [f"`{key}`" for key in stored if key not in KEYS]:
        message = f"A bundle has no key {' or '.join(unknown)}."
        raise BadInput("bad_bundle", message, f"Its keys are: {', '.join(KEYS)}.")
    for key in ("model", "inputs"):
        if stored.get(key) is None:
            raise BadInput(f"no_{key}", f"The bundle has no `{key}`.", _HOW_TO_CALL)
    require_targets(stored)


def _sliced_script(
    stored: Mapping[str, Any], live: LiveValues, named: Iterable[str]
) -> SourceFile | None:
    """Returns the part of the running script that the bundle needs, or None if it needs none.

    `named` holds more that it needs, as "module:name".
    """
    slicer = Slicer(live.recipe_for)
    for key, value in stored.items():
        try:
            for name in live.names_needed_by(value):
                slicer.select(name)
        except Exception as error:
            raise BadInput(
                "unpicklable",
                f"The bundle's `{key}` cannot be pickled ({type(error).__name__}: {error}).",
                "Remove that part, or give the model as a factory with its `state_dict`.",
            ) from error
    slicer.builds_model = isinstance(stored["model"], str)
    for name in [*named, stored["model"]] if slicer.builds_model else named:
        module, _, inner = name.partition(":")
        live.modules |= {module} if "::" not in name else set()
        if module in MAIN:
            slicer.select(inner.partition(".")[0])
    if not slicer.statements:
        return None
    return SourceFile(live.file, script_text([*live.script.future_imports(), *slicer.statements]))
