"""Writes values as Python source. Text always goes through `repr`, and so stays text."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from badbatch.batch.tree import Node
from badbatch.bundle.packing import pack, tensors_of
from badbatch.hooks import internals

MAX_LISTED = 2048  # values of one tensor that are written out
WIDTH = 88


@dataclass
class Literals:
    """Writes values as source. One that has no literal is pickled, and becomes `PACKED[n]`."""

    device: str = "cpu"
    packed: list[bytes] = field(default_factory=list)

    def of_node(self, node: Node) -> str:
        value, children = node.value, node.children
        if type(value) is dict and children:
            pairs = (f"{self.of(key)}: {self.of_node(child)}" for key, child in children.items())
            return bracketed("{", pairs, "}")
        if type(value) in (list, tuple) and children:
            return self._sequence(type(value), map(self.of_node, children.values()))
        names = {id(leaf.value): leaf.path.removeprefix(node.path) for leaf in node.leaves()}
        return self._object(value, names) if node.adapter else self.of(value)

    def of(self, value: Any) -> str:
        if type(value) in (list, tuple):
            return self._sequence(type(value), map(self.of, value))
        if type(value) in (bool, int, float, str, bytes, type(None)):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({self.device!r})"
        if type(value) is torch.Tensor and (value.is_meta or internals.has_values(value)):
            return self._tensor(value)
        if (
            type(value) is np.ndarray
            and value.dtype.kind in "biuf"
            and 0 < value.size <= MAX_LISTED
        ):
            return bracketed("numpy.array(", [_listed(value), f"dtype={value.dtype.name!r}"], ")")
        return self._object(value, {})

    def blob(self, packed: bytes) -> str:
        self.packed.append(packed)
        return f"PACKED[{len(self.packed) - 1}]"

    def _sequence(self, kind: type, items: Iterable[str]) -> str:
        listed = list(items)
        if kind is tuple:
            return bracketed("(", listed, ",)" if len(listed) == 1 else ")")
        return bracketed("[", listed, "]")

    def _tensor(self, tensor: torch.Tensor) -> str:
        shape, dtype = list(tensor.shape), tensor.dtype
        typed = [] if dtype is torch.float32 else [f"dtype={dtype}"]
        typed += ["requires_grad=True"] if tensor.requires_grad else []
        if (
            tensor.is_quantized
            or tensor.is_complex()
            or (tensor.is_floating_point() and dtype.itemsize < 2)
        ):
            return f"unpack({self.blob(pack(tensor))})"
        if tensor.is_meta or not (places := tensor.ne(0).nonzero()).shape[0]:
            return bracketed("torch.zeros(", [str(shape), *typed], ")")
        values = (tensor.float() if dtype is torch.bfloat16 else tensor).numpy(force=True)
        if values.size > 16 and (values == values.flat[0]).all():
            return bracketed("torch.full(", [str(shape), _number(values.flat[0]), *typed], ")")
        if len(places) <= 16 < values.size // 4 and not tensor.requires_grad:
            cells = (f"{tuple(at)}: {_number(values[tuple(at)])}" for at in places.tolist())
            return bracketed(
                "zeros_but(", [str(shape), str(dtype), bracketed("{", cells, "}")], ")"
            )
        if values.size > MAX_LISTED:
            return f"unpack({self.blob(pack(tensor))})"
        implied = dtype in (torch.int64, torch.bool)
        return bracketed("torch.tensor(", [_listed(values), *typed[implied:]], ")")

    def _object(self, value: Any, known: dict[int, str]) -> str:
        """Writes an object as a pickle without its tensors, which follow as literals."""
        tensors = [] if torch.is_tensor(value) else tensors_of(value)
        names = {id(x): known.get(id(x)) or f"tensor {n}" for n, x in enumerate(tensors, 1)}
        blob = self.blob(pack(value, names=names))
        shown = (f"{names[id(x)].lstrip()!r}: {self._tensor(x.detach())}" for x in tensors)
        return bracketed("unpack(", [blob, bracketed("{", shown, "}")] if tensors else [blob], ")")


def bracketed(start: str, items: Iterable[str], end: str) -> str:
    """Writes items in brackets: on one line if that fits, and else one to a line."""
    listed = list(items)
    line = ", ".join(listed)
    if len(line) < WIDTH - 24 and "\n" not in line:
        return start + line + end
    body = "".join(f"{item},\n" for item in listed)
    return f"{start}\n{textwrap.indent(body, '    ')}{end.lstrip(',')}"


def text_literal(text: str) -> str:
    """Writes a long string, in triple quotes if its characters allow."""
    if "'''" not in text and text.endswith("\n") and text.replace("\n", "").isprintable():
        return f"r'''{text}'''"
    return repr(text)


def docstring(text: str) -> str:
    def escaped(char: str) -> str:
        plain = char == "\n" or (char.isprintable() and char != "\\")
        return char if plain else repr(char)[1:-1]

    return '"""' + "".join(map(escaped, text)).replace('"""', r"\"\"\"") + '\n"""'


def _listed(values: np.ndarray[Any, Any]) -> str:
    def nested(part: Any) -> str:
        return f"[{', '.join(map(nested, part))}]" if part.ndim else _number(part)

    return "\n".join(textwrap.wrap(nested(values), WIDTH - 12, break_on_hyphens=False))


def _number(value: Any) -> str:
    return str(value)  # NumPy prints the fewest digits that read back the same in that dtype
