"""Pickles an object as compressed text for the pytest file, with chosen tensors left out."""

import base64
import io
import mmap
import pickle
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from badbatch.bundle.user_code import pickling
from badbatch.hooks import internals


def unpack(packed: bytes, tensors: Any = None) -> Any:
    """Unpickles what `pack` wrote. A tensor that was left out comes from `tensors`, or is zeros."""
    made = dict(tensors or {})

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            name, shape, dtype, is_parameter, requires_grad, data = key
            if name not in made:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype))
                if size := tensor.nbytes:  # mapped zeros take no memory until they are written
                    memory = bytearray(data) or mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
                    tensor = torch.frombuffer(memory, dtype=tensor.dtype).view(shape)
                made[name] = torch.nn.Parameter(tensor, False) if is_parameter else tensor
                made[name].requires_grad_(requires_grad)
            return made[name]

    return Unpickler(io.BytesIO(zlib.decompress(base64.b85decode(packed)))).load()


def pack(value: Any, blank: Collection[int] = (), names: Mapping[int, str] | None = None) -> bytes:
    """Returns the object's pickle, compressed and in base 85.

    A tensor whose id is in `blank` is unpacked as zeros. One whose id is in `names` is left out,
    and must be given to `unpack` under that name.
    """
    keys: dict[int, tuple[Any, ...]] = {}

    def key_for(tensor: torch.Tensor) -> tuple[Any, ...]:
        if id(tensor) not in keys:
            name = (names or {}).get(id(tensor))
            keys[id(tensor)] = (
                name or len(keys),
                tuple(tensor.shape),
                str(tensor.dtype).removeprefix("torch."),
                isinstance(tensor, torch.nn.Parameter),
                tensor.requires_grad,
                b"" if name or id(tensor) in blank else _bytes_of(tensor),
            )
        return keys[id(tensor)]

    return base64.b85encode(zlib.compress(_pickled(value, key_for)))


def own_name(number: int) -> str:
    """Names a tensor by its place in `tensors_of`, for a process that has the same object."""
    return f"own {number}"


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Returns the plain tensors in the object's pickle, which are those that `pack` can omit."""
    found: dict[int, torch.Tensor] = {}
    _pickled(value, lambda tensor: id(found.setdefault(id(tensor), tensor)))
    return list(found.values())


def _bytes_of(tensor: torch.Tensor) -> bytes:
    # `contiguous` would leave a single value its stride, and such a view cannot be read as bytes.
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def _pickled(value: Any, key_for: Callable[[torch.Tensor], object]) -> bytes:
    """Pickles the value, with `key_for(tensor)` in place of each plain tensor."""
    alive = []  # a tensor that a `__getstate__` makes must stay alive, or its id is used again

    class Pickler(pickling.Pickler):
        def persistent_id(self, each: Any) -> object:
            plain = type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_quantized
            if not (plain and internals.has_values(each)):
                return None
            alive.append(each)
            return key_for(each)

    stream = io.BytesIO()
    Pickler(stream, protocol=4).dump(value)
    return stream.getvalue()
