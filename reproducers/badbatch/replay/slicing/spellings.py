"""Lists the ways to write a call of an operator, as a person would first and verbatim last.

A way is only a proposal: it is used if the program still fails in the same way.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from badbatch.bundle.literals import literal, refuse
from badbatch.hooks import internals
from badbatch.replay.slicing.program import Operation, Value

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floor_divide": "//",
    "remainder": "%",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "pow": "**",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "mm": "@",
    "bmm": "@",
}
# The public name of an operator, with its arguments as the schema names them.
_PUBLIC = {
    "rsub": "{other} - {self}",
    "neg": "-{self}",
    "bitwise_not": "~{self}",
    "_to_copy": "{self}.to({dtype})",
    "_softmax": "{self}.softmax({dim})",
    "_log_softmax": "{self}.log_softmax({dim})",
    "view": "{self}.reshape({size})",
    "_unsafe_view": "{self}.reshape({size})",
    "embedding": "F.embedding({indices}, {weight})",
    "_embedding_bag": "F.embedding_bag({indices}, {weight}, {offsets})",
    "_embedding_bag_forward_only": "F.embedding_bag({indices}, {weight}, {offsets})",
    "nll_loss_forward": "F.nll_loss({self}, {target}, ignore_index={ignore_index})",
    "nll_loss2d_forward": "F.nll_loss({self}, {target}, ignore_index={ignore_index})",
    "binary_cross_entropy": "F.binary_cross_entropy({self}, {target})",
    "_ctc_loss": "F.ctc_loss({log_probs}, {targets}, {input_lengths}, {target_lengths}, {blank})",
    "one_hot": "F.one_hot({self}, {num_classes})",
    "constant_pad_nd": "F.pad({self}, {pad}, value={value})",
    **{f"reflection_pad{n}d": 'F.pad({self}, {padding}, mode="reflect")' for n in (1, 2, 3)},
    **{f"replication_pad{n}d": 'F.pad({self}, {padding}, mode="replicate")' for n in (1, 2, 3)},
}
_USUAL = (", ignore_index=-100", ", value=0.0", ", value=0")


def spellings(operation: Operation, names: Mapping[Value, str], output: int) -> Iterator[str]:
    """Yields expressions for one output of the call."""
    assert operation.operator
    args, kwargs = operation.arguments({value: _Name(name) for value, name in names.items()})
    parameters, defaults = internals.signature(operation.operator)
    named = {**defaults, **dict(zip(parameters, args, strict=False)), **kwargs}
    listed = [*map(_argument, args), *(f"{name}={_argument(x)}" for name, x in kwargs.items())]
    name, which = operation.name, f"[{output}]" if operation.returns_several else ""
    if operation.operator.namespace == "aten":
        if not output:
            yield from _idioms(name, named, listed)
        if args and isinstance(args[0], _Name) and _reads_well_as_method(name):
            yield f"{args[0]}.{name}({', '.join(listed[1:])}){which}"
        for prefix, module in (("torch", torch), ("F", torch.nn.functional)):
            if hasattr(module, name):
                yield f"{prefix}.{name}({', '.join(listed)}){which}"
    path = str(operation.operator).removesuffix(".default")
    yield f"torch.ops.{path}({', '.join(listed)}){which}"


class _Name(str):
    """A variable, which is written without quotes."""


def _argument(value: Any) -> str:
    return literal(value, lambda part: str(part) if isinstance(part, _Name) else refuse(part))


def _reads_well_as_method(name: str) -> bool:
    return hasattr(torch.Tensor, name) and name not in ("addmm", "addmv", "baddbmm", "where")


def _idioms(name: str, named: Mapping[str, Any], listed: list[str]) -> Iterator[str]:
    texts = {key: _argument(value) for key, value in named.items()}
    if name in _INFIX and len(listed) == 2:
        yield f" {_INFIX[name]} ".join(listed)
    elif name in _PUBLIC and not (name == "view" and "size" not in texts):
        text = _PUBLIC[name].format_map(texts)
        yield next((f"{text[: -len(x) - 1]})" for x in _USUAL if text.endswith(f"{x})")), text)
    elif name in ("index", "index_put_"):
        at = ", ".join(":" if each is None else each for each in named["indices"])
        yield f"{texts['self']}[{at}]" + (f" = {texts['values']}" if "values" in texts else "")
    elif name in ("select", "slice"):
        dim = named["dim"]
        before, after = ([":"] * dim, []) if dim >= 0 else (["..."], [":"] * (-1 - dim))
        at = texts["index"] if name == "select" else _range(named)
        yield f"{texts['self']}[{', '.join([*before, at, *after])}]"


def _range(named: Mapping[str, Any]) -> str:
    start, end, step = named["start"] or "", named["end"], named["step"]
    stop = "" if end is None or end >= 2**62 else end
    return f"{start}:{stop}" if step == 1 else f"{start}:{stop}:{step}"
