"""Runs one launch in Triton's interpreter, and shows each of its accesses to a `Memory`.

Nothing here outlasts the launch, so the same process can also compile kernels for a GPU.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter, jit

from badbatch.guards.kernels import arithmetic
from badbatch.guards.kernels.launches import Launch
from badbatch.guards.kernels.memory import Extent, Memory, Origin
from badbatch.hooks.redirect import replaced

Handle = interpreter.TensorHandle
_NOTHING = Origin()
_CODES: set[Any] = set()  # of the kernels, as the interpreter has rewritten them
_RESHAPES = ("create_broadcast", "create_expand_dims", "create_reshape", "create_trans")
# For each kind of access: its verb, and the positions of its pointer and its mask.
_ACCESSES = {
    "create_masked_load": ("reads", 0, 1),
    "create_masked_store": ("writes", 0, 2),
    "create_atomic_rmw": ("updates", 1, 3),
    "create_atomic_cas": ("updates", 0, None),
}


def interpret(launch: Launch, memory: Memory) -> None:
    """Runs every program of the grid. A lane that is out of bounds reads 0 and writes nothing."""
    builder, kernel = interpreter.interpreter_builder, _rewritten(launch.function)
    executor = interpreter.GridExecutor(kernel, [*launch.arguments], launch.grid)
    given = [*launch.arguments.values()]
    on_host, _ = executor._init_args_hst(given, {})
    with _language(memory), np.errstate(all="ignore"):
        values = {
            name: value if name in executor.constexprs else _converted(name, value)
            for name, value in zip(launch.arguments, on_host, strict=True)
        }
        builder.set_grid_dim(*(grid := (*launch.grid, 1, 1)[:3]))
        for index in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*index)
            _call(launch.function, **values)
    if any(getattr(each, "is_cuda", False) for each in given):
        executor._restore_args_dev(given, on_host, {}, {})


def is_kernel(code: Any) -> bool:
    return code in _CODES


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    kernel: Callable[..., Any] = interpreter.InterpretedFunction(function).rewrite()
    _CODES.add(kernel.__code__)
    return kernel


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with replaced(arithmetic.library_calls(function)):
        return _rewritten(function)(*args, **kwargs)


def _converted(name: str, value: Any) -> Any:
    if type(value) is float:  # a GPU gets it as a tensor, and the interpreter would leave it
        return tl.tensor(Handle(np.array([value], np.float32), tl.float32), tl.float32)
    converted = interpreter._implicit_cvt(value)
    if isinstance(value, torch.Tensor):
        converted.handle.attr["origin"] = Origin(frozenset([Extent.of(name, value)]))
    return converted


@contextlib.contextmanager
def _language(memory: Memory) -> Iterator[None]:
    """Does what `TRITON_INTERPRET=1` would have done, had it been set before the import."""

    def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(kernel.fn, *args, **kwargs)

    builder = interpreter.interpreter_builder
    kinds = (jit.JITFunction, interpreter.InterpretedFunction)
    stand_ins: list[Any] = [(kind, "__call__", call) for kind in kinds]
    members = [(name, x) for name, x in vars(tl.tensor).items() if isinstance(x, kinds)]
    stand_ins += [(tl.tensor, name, _as_method(x)) for name, x in members]
    for name in (each for each in dir(builder) if each.startswith("create_")):
        method = arithmetic.with_bfloat16(name, getattr(builder, name))
        stand_ins.append((builder, name, functools.partial(_build, name, method, memory)))
    stand_ins.append((builder, "create_assume", lambda _: None))  # a hint, which no GPU checks
    stand_ins.append((builder, "get_bf16", arithmetic.bfloat16))
    # Older releases call `int` on an array of one value, which newer releases of NumPy refuse.
    stand_ins.append((tl.tensor, "__index__", lambda x: int(x.handle.data.item())))
    with _interpreters_builtins(), replaced(stand_ins):
        yield


@contextlib.contextmanager
def _interpreters_builtins() -> Iterator[None]:
    """Lets the interpreter patch `triton.language`, and undoes that, which before 3.6 it cannot."""
    classes = [each for each in vars(tl.core).values() if isinstance(each, type)]
    before = {owner: dict(vars(owner)) for owner in (tl, tl.core, tl.math, *classes)}
    sees_both = eval("lambda: None", {"tl": tl, "core": tl.core})  # it patches what this sees
    try:
        interpreter._patch_lang(sees_both)
        yield
    finally:
        for owner, members in before.items():
            _restore(owner, members)


def _restore(owner: Any, members: dict[str, Any]) -> None:
    for name, value in [*vars(owner).items()]:
        if name in members and value is not members[name]:
            setattr(owner, name, members[name])
        elif name not in members and not inspect.ismodule(value):  # an import must stay
            delattr(owner, name)


def _as_method(kernel: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: kernel(*args, **kwargs)


def _build(name: str, method: Callable[..., Any], memory: Memory, *args: Any, **kwargs: Any) -> Any:
    """Runs one operation of a kernel, and gives its result an origin."""
    if name in _ACCESSES:
        return _access(name, method, memory, [*args], kwargs)
    result = method(*args, **kwargs)
    if (
        type(result) is not Handle
        or result.data.dtype.kind not in "iu"
        or result.attr.get("origin")
    ):
        return result
    origins = [x.attr["origin"] for x in args if type(x) is Handle and "origin" in x.attr]
    if origins and name != "create_load":
        origin = functools.reduce(_merged, origins)
        places = origin.places
        if places is not None and places.size > 1 and name in _RESHAPES:
            origin = replace(origin, places=method(Handle(places, tl.int64), *args[1:]).data)
        elif places is not None and places.shape != result.data.shape:
            origin = replace(origin, places=places.reshape(()) if places.size == 1 else None)
        result.attr["origin"] = origin
    return result


def _merged(one: Origin, other: Origin) -> Origin:
    loaded = [each for each in (one, other) if each.loaded_from]
    places = loaded[0].places if loaded and loaded[0].places is loaded[-1].places else None
    return Origin(one.extents | other.extents, one.loaded_from | other.loaded_from, places)


def _access(
    name: str, method: Callable[..., Any], memory: Memory, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    verb, pointer_at, mask_at = _ACCESSES[name]
    pointer = args[pointer_at]
    origin, shape = pointer.attr.get("origin", _NOTHING), pointer.data.shape
    mask = np.ones(shape, bool) if mask_at is None else args[mask_at].data.astype(bool)
    width = max(1, pointer.get_element_ty().primitive_bitwidth // 8)
    allowed = memory.allowed(verb, pointer.data, width, np.broadcast_to(mask, shape), origin)
    if mask_at is not None:
        args[mask_at] = Handle(np.ascontiguousarray(allowed), tl.int1)
    elif not allowed.all():
        return args[1]  # as if the comparison had held, so that a lock is not waited for
    result = method(*args, **kwargs)
    if verb == "reads" and len(origin.extents) == 1 and result.data.dtype.kind in "iu":
        (extent,) = origin.extents
        places = (pointer.data.astype(np.int64) - extent.start) // extent.itemsize
        result.attr["origin"] = Origin(frozenset(), origin.extents, np.where(allowed, places, -1))
    return result
